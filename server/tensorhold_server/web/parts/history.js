// One tensor's figures across the versions of its name.

import { go } from "../lib/address.js";
import { get, url } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, number, stepAndVersion } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { chart, plotted, timeAxis } from "./chart.js";
import { card, choice, to } from "./widgets.js";

const SAMPLE = 200;
const FIGURES = { norm: "Norm", mean: "Mean", std: "Std", min: "Min", max: "Max" };

export function history(life, { name, version }, key) {
  const element = h("div");
  const group = {};
  let [figure, sample, shown] = ["norm", SAMPLE, null];

  function plot({ points, isWhole }) {
    const { xs, by } = timeAxis(points);
    const ys = points.map((it) => plotted(it.stats?.[figure]));
    const flags = points.map((it) => it.stats?.nans > 0);
    const open = (point) => ({ name, version: point.version, key });
    function describe(index) {
      const { stats } = points[index];
      const found = stats
        ? number(stats[figure]) + (stats.nans ? `, ${count(stats.nans)} NaN` : "")
        : "absent";
      return `${found} at ${stepAndVersion(points[index])}`;
    }
    function showAll() {
      sample = 0;
      body.reload();
    }
    const [first, isSampled] = [points[flags.indexOf(true)], points.length === sample];
    const current = points.findIndex((it) => it.version === version);
    return [
      chart({ xs, ys, describe, flags, current, group, pick: (index) => go(open(points[index])) }),
      h(
        "p.hint",
        isWhole ? `By ${by}. ` : `By ${by}, still reading. `,
        first && [
          isSampled ? "It has NaN by " : "Its first NaN is at ",
          to(open(first), stepAndVersion(first)),
          ". ",
        ],
        isSampled && [
          `${sample} versions, evenly spread. `,
          h("button.bare", { onclick: showAll }, "Show all"),
        ],
      ),
    ];
  }

  function draw(data) {
    shown = data;
    fill(element, data.points.length ? plot(data) : h("progress"));
    return element;
  }

  const body = panel(life, {
    async load({ signal, partial }) {
      const isFirst = !shown?.isWhole || body.ariaBusy;
      let points = [];
      for (let after = 0; after !== null;) {
        const page = await get(url("history", name, { key, sample, after, wait: 0 }), signal);
        [points, after] = [points.concat(page.points), page.next];
        if (isFirst && after !== null) partial({ points, isWhole: false });
      }
      return { points, isWhole: true };
    },
    draw,
    follows: name,
  });
  const tools = choice(FIGURES, figure, (chosen) => {
    figure = chosen;
    if (shown) draw(shown);
  });
  return card("Across steps", tools, body);
}
