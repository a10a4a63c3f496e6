// A tensor as a picture. The server pools it into cells.

import { colour, fill, h } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { choice } from "./widgets.js";

const LAYERS = {
  mean: (map, row, column) => map.mean[row][column],
  largest: (map, row, column) => Math.max(-map.min[row][column], map.max[row][column]),
};
/** The colours end at this quantile, or a few outliers would leave all other cells blank. */
const QUANTILE = 0.995;

const rgb = (name) =>
  colour(name)
    .match(/\w\w/g)
    .map((pair) => parseInt(pair, 16));

function paint(canvas, map, layer) {
  const cells = map.mean.flatMap((line, row) => line.map((_, column) => [row, column]));
  const values = cells.map((cell) => Number(LAYERS[layer](map, ...cell) ?? 0));
  const sizes = Float64Array.from(values, Math.abs).filter(Number.isFinite).sort();
  const end = sizes[Math.floor(QUANTILE * sizes.length)] || sizes.at(-1) || 0;
  const [zero, low, high, nan, infinite] = ["heat-zero", "heat-low", "heat-high", "heat-nan", "text"].map(
    rgb,
  );
  const image = new ImageData(canvas.width, canvas.height);
  cells.forEach(([row, column], at) => {
    const share = Math.min(Math.abs(values[at]) / end || 0, 1);
    const mixed = zero.map((part, channel) => part + share * ((values[at] < 0 ? low : high)[channel] - part));
    image.data.set(
      [...(map.nans[row][column] ? nan : map.infinities[row][column] ? infinite : mixed), 255],
      4 * at,
    );
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return end;
}

function span(noun, edges, cell) {
  const [first, last] = [edges[cell], edges[cell + 1] - 1];
  return first < last ? `${noun}s ${first}–${last}` : `${noun} ${first}`;
}

function describe(map, layer, row, column) {
  const [nans, infinities] = [map.nans[row][column], map.infinities[row][column]];
  const found = [
    map.mean[row][column] !== null && number(LAYERS[layer](map, row, column)),
    nans && `${count(nans)} NaN`,
    infinities && `${count(infinities)} ∞`,
  ];
  const where = `${span("row", map.row_edges, row)}, ${span("column", map.column_edges, column)}`;
  return `${found.filter(Boolean).join(", ")} in ${where}`;
}

function picture(map, layer, pick) {
  const [height, width] = [map.mean.length, map.mean[0].length];
  const readout = h("span.readout");

  function cellAt({ offsetX, offsetY }) {
    const within = (share, length) => Math.min(Math.max(Math.floor(share * length), 0), length - 1);
    return [within(offsetY / canvas.clientHeight, height), within(offsetX / canvas.clientWidth, width)];
  }

  const canvas = h("canvas", {
    width,
    height,
    role: "img",
    ariaLabel: "Heat map",
    onmousemove: (event) => (readout.textContent = describe(map, layer, ...cellAt(event))),
    onmouseleave: () => (readout.textContent = ""),
    onclick(event) {
      const [row, column] = cellAt(event);
      pick(map.row_edges[row] * map.column_edges.at(-1) + map.column_edges[column]);
    },
  });
  const end = paint(canvas, map, layer);
  const has = (counts) => counts.some((line) => line.some(Boolean));
  const legend = h(
    "div.legend",
    layer === "mean" ? number(-end, 2) : "0",
    h(`span.ramp.${layer}`),
    number(end, 2),
    has(map.nans) && [h("span.swatch.nan"), "NaN"],
    has(map.infinities) && [h("span.swatch.infinite"), "∞"],
  );
  const extent = `${count(map.row_edges.at(-1))} × ${count(map.column_edges.at(-1))}`;
  return h("figure.heat", h("figcaption", h("span.muted", extent), readout), canvas, legend);
}

/** `show(map)` gives the element, whose layer `tools` switches. A click calls `pick` with a flat index. */
export function heatMap(pick) {
  const element = h("div");
  let [layer, shown] = ["mean", null];

  function show(map) {
    shown = map;
    fill(element, map.mean.length ? picture(map, layer, pick) : h("p.note", "It has no element."));
    return element;
  }

  const tools = choice({ mean: "Mean", largest: "Largest" }, layer, (chosen) => {
    layer = chosen;
    if (shown) show(shown);
  });
  return { show, tools };
}
