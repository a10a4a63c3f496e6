// A name's metrics and size across its versions.

import { go } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { number, size, stepAndVersion, visible } from "../lib/format.js";
import { chart, linear, plotted, timeAxis } from "./chart.js";

const MOST_CHARTS = 11;

export const metricOf = (version, name) =>
  Object.hasOwn(version.metrics, name) ? version.metrics[name] : undefined;

/** Those of the latest version come first. */
export function metricNames(versions, most) {
  const names = new Set();
  for (let at = versions.length - 1; at >= 0 && names.size < most; at--) {
    Object.keys(versions[at].metrics).forEach((name) => names.add(name));
  }
  return [...names].slice(0, most);
}

export const isFaulty = (version) => version.health === "nan" || version.health === "damaged";

export function timeline(versions, group) {
  const { xs, by } = timeAxis(versions);
  const flags = versions.map(isFaulty);
  const pick = (index) => go({ name: versions[index].name, version: versions[index].version });

  function one(title, ys, text, more) {
    const describe = (index) => `${text(ys[index])} at ${stepAndVersion(versions[index])}`;
    return chart({ title, xs, ys, describe, flags, pick, group, ...more });
  }

  const sizes = versions.map((it) => it.nbytes);
  const sizeScale = { ...linear(sizes), text: size, range: (_, least, most) => [0, most * 1.15 || 1] };
  const charts = metricNames(versions, MOST_CHARTS).map((name) =>
    one(
      visible(name),
      versions.map((it) => plotted(metricOf(it, name))),
      number,
    ),
  );
  return [
    h("div.charts", charts, one("size", sizes, size, { yScale: sizeScale })),
    h("p.hint", `By ${by}. Red marks NaN or damage. Click to open a version, drag to zoom.`),
  ];
}
