// The names, with search.

import { amend } from "../lib/address.js";
import { get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, size, visible } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { call, curl, snippets } from "../parts/snippets.js";
import { uploadsPanel } from "../parts/uploads.js";
import { badge, heading, health, metric, place, searchBox, table, time, to } from "../parts/widgets.js";

const PAGE = 50;

function metrics({ latest }) {
  const pairs = Object.entries(latest.metrics).slice(0, 2);
  return pairs.map(([name, value]) => h("span.pair", h("span.muted", `${visible(name)} `), metric(value)));
}

const COLUMNS = [
  ["Name", ({ name }) => to({ name }, h("strong", visible(name))), ".key"],
  ["Health", (it) => (it.with_nan ? badge("bad", `NaN in ${count(it.with_nan)}`) : health(it.latest))],
  ["Versions", (it) => count(it.versions), ".number.wide"],
  ["Step", (it) => count(it.latest.step), ".number"],
  ["Metrics", metrics, ".wide"],
  ["Size", (it) => size(it.latest.nbytes), ".number.wide"],
  ["Place", (it) => place(it.latest), ".wide"],
  ["Saved", (it) => time(it.latest.created), ".number.wide"],
];

function nothing(contains) {
  if (contains) return h("p.note", "No name has this text.");
  const line = h("code", 'tensorhold.save(model.state_dict(), "th://run7", step=0)');
  return h("div.note", h("p", "Nothing is stored yet. A save shows up here as it lands:"), h("p", line));
}

export function namesView(at, life) {
  const lines = snippets();
  let { contains = "", after } = at;

  function moveTo(changes) {
    ({ contains, after } = { contains, ...changes });
    amend({ contains: contains || null, after });
    list.reload();
  }

  const list = panel(life, {
    load({ signal }) {
      const target = url("search", null, { contains: contains || null, after, limit: PAGE });
      lines.show([`names = ${call("names", [])}`], [curl(target)]);
      return get(target, signal);
    },
    draw: ({ names, next }) => [
      names.length ? table(COLUMNS, names) : nothing(contains),
      (after || next) &&
        h(
          "div.pager",
          h("button", { disabled: !after, onclick: () => moveTo({}) }, "« First"),
          h("button", { disabled: !next, onclick: () => moveTo({ after: next }) }, "Next ›"),
        ),
    ],
    follows: true,
    again: ({ names }) => names.some((it) => it.latest.health === "unscanned") && 1,
  });
  const search = searchBox("Search names", contains, (text) => moveTo({ contains: text }));
  return [heading([], "Names", search), h("section.card", list), uploadsPanel(life), lines];
}
