// One version: its facts, its tensors with NaN, and its tree.

import { amend } from "../lib/address.js";
import { get, url } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, keyText, size, visible } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { tensorsWithNan } from "../parts/faults.js";
import { button, neighbours } from "../parts/neighbours.js";
import { call, curl, snippets } from "../parts/snippets.js";
import { tree } from "../parts/tree.js";
import { card, facts, heading, health, metric, place, searchBox, time } from "../parts/widgets.js";

const MOST_METRICS = 40;

function summary(version) {
  const metrics = Object.entries(version.metrics).slice(0, MOST_METRICS);
  return facts([
    ["Health", health(version)],
    ["Tensors", count(version.tensor_count)],
    ["Size", size(version.nbytes)],
    ["Place", place(version)],
    ["Saved", time(version.created)],
    ...metrics.map(([name, value]) => [visible(name), metric(value)]),
  ]);
}

function treeCard(life, version, contains) {
  const body = h("div");
  let shown;
  function show(text) {
    shown?.abort();
    shown = new AbortController();
    fill(body, tree(AbortSignal.any([life, shown.signal]), version, text));
  }
  show(contains);
  const search = searchBox("Search keys", contains, (text) => {
    amend({ contains: text || null });
    show(text);
  });
  return card("Tree", search, body);
}

export function versionView(at, life) {
  const { name } = at;
  const [lines, below] = [snippets(), h("div.panel")];
  let [nans, contents] = [];

  function draw(page) {
    const { version } = page;
    const number = version.version;
    const title = `Version ${number}${version.step === null ? "" : `, step ${count(version.step)}`}`;
    const diff = button("Diff", page.older && { view: "diff", name, version: number });
    // The facts change as the scan ends or the version moves. The tree must stay as it was opened.
    if (!contents) fill(below, (contents = treeCard(life, version, at.contains ?? "")));
    if (!nans && version.health === "nan") below.prepend((nans = tensorsWithNan(life, version)));
    const damage = `It is damaged in ${version.faulty_keys.map(keyText).join(", ") || "its manifest"}.`;
    lines.show(
      [
        `state = ${call("load", [name], { version: number })}`,
        `stats = ${call("stats", [name], { version: number })}`,
      ],
      [
        curl(url("data", name, { version: number, format: "safetensors", lossy: true }), "state.safetensors"),
        curl(url("stats", name, { version: number })),
      ],
    );
    return [
      heading(
        [
          [{}, "Names"],
          [{ name }, name],
        ],
        title,
        diff,
        neighbours({ name }, page),
      ),
      summary(version),
      version.health === "damaged" && h("p.problem", damage),
    ];
  }

  const top = panel(life, {
    load: ({ signal }) => get(url("tree", name, { version: at.version, limit: 1 }), signal),
    draw,
    follows: name,
    again: ({ version }) => version.health === "unscanned" && 1,
  });
  return [top, below, lines];
}
