// One tensor: its statistics, histogram, heat map, history and values.

import { amend, wholeNumber } from "../lib/address.js";
import { get, url, work } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, form, keyText, number, size, stepAndVersion } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { heatMap } from "../parts/heat-map.js";
import { histogram } from "../parts/histogram.js";
import { history } from "../parts/history.js";
import { neighbours } from "../parts/neighbours.js";
import { call, curl, snippets, Source } from "../parts/snippets.js";
import { values } from "../parts/values.js";
import { card, facts, heading, table } from "../parts/widgets.js";

const BINS = 64;
const MOST_RANKS = 64;
const flagged = (amount) => (amount ? h("span.odd", count(amount)) : "0");
const FIGURES = [
  ["NaN", (it) => flagged(it.nans)],
  ["Infinite", (it) => flagged(it.infinities)],
  ["Zero", (it) => count(it.zeros)],
  ["Min", (it) => number(it.min)],
  ["Max", (it) => number(it.max)],
  ["Mean", (it) => number(it.mean)],
  ["Std", (it) => number(it.std)],
  ["L2 norm", (it) => number(it.norm)],
];

function byRank(tensors) {
  const columns = [["Rank", (it) => it.rank ?? 0], ...FIGURES.map((figure) => [...figure, ".number"])];
  return card(
    "Ranks that saved their own",
    h("span.muted", "All else here is rank 0's"),
    table(columns, tensors),
  );
}

function showLines(lines, { name, version }, tensor, slice) {
  const { key } = tensor;
  const index = slice && new Source(`numpy.s_[${slice.replaceAll(",", ", ")}]`);
  lines.show(
    [
      `values = ${call("load", [name], { version, keys: key, slice: index })}`,
      `stats = ${call("stats", [name], { version, keys: key, bins: BINS })}`,
      `history = ${call("history", [name, key ?? ""])}`,
    ],
    [
      curl(url("data", name, { version, key, slice, format: "text" })),
      curl(url("stats", name, { version, key, bins: BINS })),
      curl(url("history", name, { key })),
    ],
    slice ? ["numpy"] : [],
  );
}

function details(at, life, version, tensor) {
  const { name } = version;
  const chosen = { version: version.version, key: tensor.key };
  const [lines, spread] = [snippets(), histogram()];
  const corner = (at.from ?? "").split(",").map(wholeNumber);
  const grid = values(life, version, tensor, corner, (starts, slice) => {
    amend({ from: starts.some(Boolean) ? starts.join(",") : null });
    showLines(lines, version, tensor, slice);
  });
  const heat = heatMap(grid.moveTo);
  // The figures are mostly known already, and do not wait for the pictures, which read the tensor.
  const figures = panel(life, {
    load: (task) => work("stats", name, { ...chosen, limit: MOST_RANKS }, task),
    draw: ({ tensors }) => [
      facts(FIGURES.map(([title, figure]) => [title, figure(tensors[0])])),
      tensors.length > 1 && byRank(tensors),
    ],
  });
  const bins = panel(life, {
    load: (task) => work("stats", name, { ...chosen, bins: BINS, limit: 1 }, task),
    draw: ({ tensors }) => spread.show(tensors[0].histogram),
  });
  const cells = panel(life, { load: (task) => work("heat-map", name, chosen, task), draw: heat.show });
  return [
    figures,
    h("div.columns", card("Histogram", spread.tools, bins), card("Heat map", heat.tools, cells)),
    history(life, version, tensor.key ?? ""),
    grid,
    lines,
  ];
}

export function tensorView(at, life) {
  const { name, key } = at;
  const below = h("div.panel");
  let pinned = at.version;

  function draw(page) {
    const { version, node } = page;
    const trail = [
      [{}, "Names"],
      [{ name }, name],
      [{ name, version: version.version }, stepAndVersion(version)],
    ];
    const about = node.dtype && h("span.muted", `${form(node)} · ${size(node.nbytes ?? 0)}`);
    pinned = version.version;
    if (!below.firstChild) {
      fill(below, node.dtype ? details(at, life, version, node) : h("p.note", "It is not a tensor."));
    }
    return heading(trail, h("code", keyText(key)), about, neighbours({ name, key }, page));
  }

  const top = panel(life, {
    load: ({ signal }) => get(url("tree", name, { version: pinned, key: key || null, limit: 1 }), signal),
    draw,
    follows: name,
  });
  return [top, below];
}
