// Where NaN is: the first version of a name that has it, and the tensors of a version.

import { work } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, counted, form, percent, stepAndVersion } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { button } from "./neighbours.js";
import { card, pager, table, to, toTensor } from "./widgets.js";

const PAGE = 8;

const ofRank = ({ rank }) => rank && h("span.muted", ` of rank ${rank}`);

function culprit(life, version) {
  return panel(life, {
    load: (task) => work("stats", version.name, { version: version.version, nan: true, limit: 1 }, task),
    draw: ({ tensors: [first], total }) =>
      first &&
      h(
        "p",
        "In ",
        toTensor(version, first.key),
        ofRank(first),
        ` (${count(first.nans)} of ${counted(first.count, "element")})`,
        total > 1 && ` and ${counted(total - 1, "more tensor")}`,
        ".",
      ),
  });
}

/** An element with `show(versions)`, which is empty while none has NaN. */
export function firstNan(life) {
  const element = h("div.panel");
  let shown;
  element.show = (versions) => {
    const at = versions.findIndex((it) => it.health === "nan");
    const before = versions.slice(0, Math.max(at, 0));
    const [first, good] = [versions[at], before.findLast((it) => it.health === "healthy")];
    const unscanned = before.filter((it) => it.health === "unscanned").length;
    if (shown === (shown = `${first?.id} ${good?.id} ${unscanned}`)) return;
    if (!first) return fill(element);
    const { name, version } = first;
    const text = h(
      "div",
      h("h2", "First NaN at ", to({ name, version }, stepAndVersion(first))),
      culprit(life, first),
      good &&
        h(
          "p.muted",
          "The last healthy one before it is ",
          to({ name, version: good.version }, stepAndVersion(good)),
          ".",
        ),
      unscanned > 0 && h("p.muted", `${counted(unscanned, "earlier version")} not yet scanned.`),
    );
    const diff = good && button("What changed", { view: "diff", name, version, old_version: good.version });
    fill(element, h("section.alarm", text, diff));
  };
  return element;
}

export function tensorsWithNan(life, version) {
  const columns = [
    ["Key", (it) => [toTensor(version, it.key), ofRank(it)], ".key"],
    ["Tensor", form, ".wide"],
    ["NaN", (it) => h("span.odd", count(it.nans)), ".number"],
    ["Share", (it) => percent(it.nans / it.count), ".number"],
  ];
  let after = 0;
  function turnTo(start) {
    after = start;
    body.reload();
  }
  const body = panel(life, {
    load: (task) =>
      work("stats", version.name, { version: version.version, nan: true, after, limit: PAGE }, task),
    draw: ({ tensors, total }) => [table(columns, tensors), pager(after, PAGE, total, turnTo)],
  });
  return card("Tensors with NaN", null, body);
}
