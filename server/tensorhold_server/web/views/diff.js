// What differs between two versions, largest change first.

import { amend, go, wholeNumber } from "../lib/address.js";
import { url, work } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, form, keyText, number, percent, stepAndVersion, visible } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { call, curl, snippets } from "../parts/snippets.js";
import {
  badge,
  bar,
  card,
  choice,
  heading,
  pager,
  searchBox,
  table,
  to,
  toTensor,
} from "../parts/widgets.js";

const PAGE = 50;
const ORDERS = { relative: "Relative", absolute: "Absolute", tree: "Tree" };
const TONES = {
  changed: "info",
  retyped: "warn",
  reshaped: "warn",
  added: "good",
  removed: "bad",
  unchanged: "idle",
};
/** A change's bar is logarithmic, from empty at this power of ten to full at 100%. */
const LEAST_POWER = -5;

const leafText = (leaf) => (leaf.dtype ? form(leaf) : visible(leaf.value));

function what(change) {
  const sides = [...new Set([change.old, change.new].filter(Boolean).map(leafText))];
  return [
    change.status !== "changed" && badge(TONES[change.status], change.status),
    change.nonfinite > 0 && badge("bad", `${count(change.nonfinite)} NaN or ∞`),
    h(sides.length === 1 && change.new?.dtype ? "span.muted.wide" : "span.muted", sides.join(" → ")),
  ];
}

function relative({ relative: share, nonfinite }) {
  if (share === undefined) return null;
  const length = 1 - Math.log10(Number(share)) / LEAST_POWER;
  return h("div.change", bar([nonfinite ? "bad" : "accent", length]), percent(share));
}

function columnsFor(diff) {
  function key(change) {
    const [side, version] = change.new ? [change.new, diff.new] : [change.old, diff.old];
    const rank = change.rank && h("span.muted", ` of rank ${change.rank}`);
    return [side.dtype ? toTensor(version, change.key) : h("code", keyText(change.key)), rank];
  }
  return [
    ["Key", key, ".key"],
    ["Relative", relative, ".number"],
    ["Largest", (it) => (it.largest === undefined ? "" : number(it.largest)), ".number.wide"],
    ["Differing", (it) => (it.differing === undefined ? "" : count(it.differing)), ".number.wide"],
    ["", what, ".what"],
  ];
}

/** A form with `show(diff)`, which fills in the versions that the server chose. */
function chooser(at) {
  const text = (ariaLabel, value) => h("input", { ariaLabel, value, required: true, spellcheck: false });
  const whole = (ariaLabel, value = "") =>
    h("input", { type: "number", min: 1, ariaLabel, value, placeholder: "version" });
  const inputs = {
    old: text("Old name", at.old ?? at.name),
    old_version: whole("Old version", at.old_version),
    name: text("New name", at.name),
    version: whole("New version", at.version),
  };
  function onsubmit(event) {
    event.preventDefault();
    const given = Object.fromEntries(
      Object.entries(inputs).map(([name, input]) => [name, input.value || null]),
    );
    go({ view: "diff", ...given, old: given.old === given.name ? null : given.old });
  }
  const side = (title, ...pair) => h("div.side", h("span.muted", title), pair);
  const sides = [side("Old", inputs.old, inputs.old_version), side("New", inputs.name, inputs.version)];
  const element = h("form.card.chooser", { onsubmit }, sides, h("button.primary", "Compare"));
  element.show = (diff) => {
    inputs.old_version.value ||= diff.old.version;
    inputs.version.value ||= diff.new.version;
  };
  return element;
}

export function diffView(at, life) {
  const { name } = at;
  const [lines, sides] = [snippets(), chooser(at)];
  const asked = { old: at.old, old_version: at.old_version, version: at.version };
  const order = Object.hasOwn(ORDERS, at.order) ? at.order : "relative";
  const state = { order, contains: at.contains, after: wholeNumber(at.after) || null };

  function change(changes) {
    amend(Object.assign(state, { after: null }, changes));
    body.reload();
  }

  function draw(diff) {
    // Later pages must be of the same two versions, whatever has been committed since.
    Object.assign(asked, { old_version: diff.old.version, version: diff.new.version });
    sides.show(diff);
    const options = { old_version: diff.old.version, version: diff.new.version, order: state.order };
    lines.show(
      [`diff = ${call("diff", at.old ? [at.old, name] : [name], options)}`],
      [curl(url("diff", name, { ...asked, ...state }))],
    );
    const link = (it) =>
      to({ name: it.name, version: it.version }, at.old && `${visible(it.name)} `, stepAndVersion(it));
    const counts = Object.entries(diff.counts).filter(([, amount]) => amount);
    return [
      h(
        "div.counts",
        h("span", link(diff.old), " → ", link(diff.new)),
        counts.map(([status, amount]) => badge(TONES[status], `${count(amount)} ${status}`)),
      ),
      diff.changes.length
        ? table(columnsFor(diff), diff.changes, (it) => (it.nonfinite ? "faulty" : ""))
        : h("p.note", counts.length ? "Nothing differs." : "No key has this text."),
      pager(state.after ?? 0, PAGE, diff.total, (after) => change({ after: after || null })),
    ];
  }

  const body = panel(life, {
    load: (task) => work("diff", name, { ...asked, ...state, limit: PAGE }, task),
    draw,
  });
  const tools = [
    searchBox("Search keys", at.contains ?? "", (text) => change({ contains: text || null })),
    choice(ORDERS, order, (chosen) => change({ order: chosen })),
  ];
  return [
    heading(
      [
        [{}, "Names"],
        [{ name }, name],
      ],
      "Diff",
    ),
    sides,
    card("Changes", tools, body),
    lines,
  ];
}
