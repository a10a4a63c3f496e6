// A window on a tensor's elements.

import { get, getText, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { isOdd, number } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { card } from "./widgets.js";

const [ROWS, COLUMNS] = [10, 8];

/** How many positions of each axis are shown. A vector is wrapped into rows. */
function extents(shape) {
  const axes = shape.map((_, axis) => axis);
  const [across, down] = axes.filter((axis) => shape[axis] > 1).reverse();
  return axes.map((axis) =>
    axis === down ? ROWS : axis !== across ? 1 : down === undefined ? ROWS * COLUMNS : COLUMNS,
  );
}

function spansFrom(corner, shape) {
  return extents(shape).map((extent, axis) => {
    const start = Math.max(Math.min(corner[axis] ?? 0, shape[axis] - 1), 0);
    return [start, Math.min(start + extent, shape[axis])];
  });
}

function unravel(index, shape) {
  const after = (axis) => shape.slice(axis + 1).reduce((product, length) => product * length, 1);
  return shape.map((length, axis) => Math.floor(index / after(axis)) % length);
}

function cell(value) {
  const parts = [value].flat();
  const text =
    parts
      .map((part) => number(part, 5))
      .join(" + ")
      .replace("+ -", "− ") + (parts.length > 1 ? "j" : "");
  return h(parts.some(isOdd) ? "td.odd" : "td", { title: parts.join(", ") }, text);
}

function grid(data, spans, shape) {
  const elements = [data].flat(shape.length);
  if (!elements.length) return h("p.note", "It has no element.");
  const [across = [0, 1], down] = spans.filter((_, axis) => shape[axis] > 1).reverse();
  const width = Math.min(across[1] - across[0], COLUMNS);
  const titles = Array.from({ length: width }, (_, at) => h("th", down ? `${across[0] + at}` : `+${at}`));
  const rows = Array.from({ length: Math.ceil(elements.length / width) }, (_, row) =>
    h(
      "tr",
      h("th", `${down ? down[0] + row : across[0] + row * width}`),
      elements.slice(row * width, (row + 1) * width).map(cell),
    ),
  );
  return h("div.scroll", h("table.values", h("thead", h("tr", h("th"), titles)), h("tbody", rows)));
}

/** A card with `moveTo(flatIndex)`. `moved(corner, slice)` is told of each window. */
export function values(life, { name, version }, tensor, corner, moved) {
  const { shape } = tensor;
  const inputs = spansFrom(corner, shape).map(([value], axis) =>
    h("input", {
      type: "number",
      min: 0,
      max: Math.max(shape[axis] - 1, 0),
      value,
      ariaLabel: `Start on axis ${axis}`,
      onchange: () => body.reload(),
    }),
  );

  async function load({ signal }) {
    const spans = spansFrom(
      inputs.map((input) => Math.floor(input.valueAsNumber) || 0),
      shape,
    );
    spans.forEach(([start], axis) => (inputs[axis].value = start));
    const slice =
      spans.map((span, axis) => (tensor.whole_rows && !axis ? ":" : span.join(":"))).join(",") || null;
    const target = (format) => url("data", name, { version, key: tensor.key, slice, format });
    moved(
      spans.map(([start]) => start),
      slice,
    );
    try {
      const { data } = await get(target("json"), signal);
      if (data !== undefined) return { spans, data: tensor.whole_rows ? data.slice(...spans[0]) : data };
    } catch (error) {
      if (error.status !== 400) throw error;
    }
    // JSON lacks a few dtypes, and has a limit that all the rows of a LoD tensor may pass.
    return { text: await getText(target("text"), signal) };
  }

  const body = panel(life, {
    load,
    draw: (it) => (it.text ? h("pre.printed", it.text) : grid(it.data, it.spans, shape)),
  });
  const element = card("Values", inputs.length > 0 && [h("span.muted", "from"), inputs], body);
  element.moveTo = (index) => {
    unravel(index, shape).forEach((start, axis) => (inputs[axis].value = start));
    body.reload();
    element.scrollIntoView({ block: "nearest", behavior: "smooth" });
  };
  return element;
}
