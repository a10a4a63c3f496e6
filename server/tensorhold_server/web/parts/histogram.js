// How a tensor's finite elements are spread.

import { fill, h } from "../lib/dom.js";
import { counted, number } from "../lib/format.js";
import { chart, linear, plain } from "./chart.js";
import { choice } from "./widgets.js";

const fromZero = (_, least, most) => [0, most * 1.05];
const SCALES = {
  linear: { ...plain, range: fromZero },
  // A count of 1 must still have a bar.
  log: {
    forth: (count) => count && 1 + Math.log10(count),
    back: (height) => height && 10 ** (height - 1),
    isWhole: true,
    range: fromZero,
  },
};

/** `show(histogram)` gives the element, whose scale `tools` switches. */
export function histogram() {
  const element = h("div");
  let [scale, shown] = ["linear", null];

  function show({ edges, counts }) {
    shown = { edges, counts };
    const xs = counts.map((_, bin) => edges[bin] / 2 + edges[bin + 1] / 2);
    const describe = (bin) =>
      `${counted(counts[bin], "element")} from ${number(edges[bin])} to ${number(edges[bin + 1])}`;
    const bars = () =>
      chart({ xs, ys: counts, xScale: linear(edges), yScale: SCALES[scale], describe, bars: true });
    fill(element, counts.length ? bars() : h("p.note", "It has no finite element."));
    return element;
  }

  const tools = choice({ linear: "Linear", log: "Log" }, scale, (chosen) => {
    scale = chosen;
    if (shown) show(shown);
  });
  return { show, tools };
}
