// Values as text for people.

const UNITS = ["B", "kB", "MB", "GB", "TB", "PB"];
const AGES = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];
const SPELLED = new Map([
  ["NaN", "NaN"],
  ["Infinity", "∞"],
  ["-Infinity", "-∞"],
]);
const grouped = new Intl.NumberFormat("en");
const relative = new Intl.RelativeTimeFormat("en");

/** Control and formatting characters would hide, or turn the text around them about. */
export function visible(text) {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (found) => {
    const code = found.codePointAt(0).toString(16);
    return code.length > 4 ? `\\U${code.padStart(8, "0")}` : `\\u${code.padStart(4, "0")}`;
  });
}

export const keyText = (key) => (key ? visible(key) : "(no key)");

export const count = (value) => (value == null ? "–" : grouped.format(value));

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** JSON has NaN and infinity as text. */
export const isOdd = (value) => SPELLED.has(value);

export function number(value, digits = 4) {
  if (value == null) return "–";
  if (typeof value !== "number") return SPELLED.get(value) ?? String(value);
  const magnitude = Math.abs(value);
  if (Number.isSafeInteger(value) && magnitude < 1e7) return String(value);
  if (magnitude >= 1e-4 && magnitude < 1e6) return String(Number(value.toPrecision(digits)));
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

export function size(bytes) {
  let [value, unit] = [Number(bytes), 0];
  for (; value >= 999.5 && unit < UNITS.length - 1; unit++) value /= 1000;
  return `${Number(value.toPrecision(3))} ${UNITS[unit]}`;
}

export const percent = (share) => (isOdd(share) ? number(share) : `${number(share * 100, 3)}%`);

export const shape = (lengths) => (lengths.length ? lengths.join(" × ") : "scalar");

export const form = (tensor) => `${tensor.dtype} [${shape(tensor.shape)}]`;

export function ago(moment) {
  const seconds = (Date.now() - new Date(moment)) / 1000;
  const [unit, length] = AGES.find(([, least]) => seconds >= least) ?? [];
  return unit ? relative.format(-Math.floor(seconds / length), unit) : "just now";
}

export function stepAndVersion({ step, version }) {
  return step === null ? `version ${version}` : `step\u00a0${count(step)} (version\u00a0${version})`;
}
