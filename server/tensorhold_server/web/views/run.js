// One name: where it went wrong, its timeline and its versions.

import { amend, wholeNumber } from "../lib/address.js";
import { get, url } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, counted, size, stepAndVersion, visible } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { firstNan } from "../parts/faults.js";
import { call, curl, snippets } from "../parts/snippets.js";
import { isFaulty, metricNames, metricOf, timeline } from "../parts/timeline.js";
import { uploadsPanel } from "../parts/uploads.js";
import { card, choice, heading, health, metric, pager, place, table, time, to } from "../parts/widgets.js";

const PAGE = 25;
const MOST_METRICS = 4;
const LISTED_AT_ONCE = 10_000;

async function allVersions(name, signal) {
  let [versions, keep] = [[], null];
  for (let after = 0; after !== null;) {
    const page = await get(url("versions", name, { after, limit: LISTED_AT_ONCE }), signal);
    [versions, keep, after] = [versions.concat(page.versions), page.keep, page.next];
  }
  return { versions, keep };
}

function rule({ last, every, best }) {
  const parts = [
    last && `the last ${counted(last, "step")}`,
    every && `multiples of ${count(every)}`,
    best && `the ${best[2]} with ${best[1]} ${visible(best[0])}`,
  ];
  return `keeps ${parts.filter(Boolean).join(", ")}`;
}

function columnsFor(versions) {
  const diff = ({ name, version }) =>
    version > versions[0].version && to({ view: "diff", name, version }, "Diff");
  return [
    ["Version", ({ name, version }) => to({ name, version }, h("strong", `v${version}`))],
    ["Step", (it) => count(it.step), ".number"],
    ["Health", health],
    ...metricNames(versions, MOST_METRICS).map((name, at) => [
      visible(name),
      (it) => metric(metricOf(it, name)),
      at ? ".number.wide" : ".number",
    ]),
    ["Size", (it) => size(it.nbytes), ".number.wide"],
    ["Place", place, ".wide"],
    ["Saved", (it) => time(it.created), ".number.wide"],
    ["", diff, ".number.wide"],
  ];
}

/** A card with `show(versions)`, which lists a page of them, newest first. */
function versionList(at) {
  const body = h("div");
  let [only, start, all] = [at.only ?? "all", wholeNumber(at.start), []];

  function show(versions = all) {
    all = versions;
    const listed = (only === "faulty" ? all.filter(isFaulty) : all).toReversed();
    const page = listed.slice(start, start + PAGE);
    fill(
      body,
      page.length
        ? table(columnsFor(all), page, (it) => (isFaulty(it) ? "faulty" : ""))
        : h("p.note", "None."),
      pager(start, PAGE, listed.length, (target) => change(only, target)),
    );
  }

  function change(...state) {
    [only, start] = state;
    amend({ only: only === "all" ? null : only, start: start || null });
    show();
  }

  const tools = choice({ all: "All", faulty: "Faulty" }, only, (chosen) => change(chosen, 0));
  return Object.assign(card("Versions", tools, body), { show });
}

export function runView(at, life) {
  const { name } = at;
  const [summary, charts, zoom] = [h("span.muted"), h("div"), {}];
  const [alarm, list, lines] = [firstNan(life), versionList(at), snippets()];
  const parts = [alarm, uploadsPanel(life, { name }), card("Timeline", null, charts), list];

  function draw({ versions, keep }) {
    const total = size(versions.reduce((sum, it) => sum + it.nbytes, 0));
    const about = [
      counted(versions.length, "version"),
      total,
      `latest is ${stepAndVersion(versions.at(-1))}`,
    ];
    fill(summary, [...about, ...(keep ? [rule(keep)] : [])].join(" · "));
    alarm.show(versions);
    fill(charts, timeline(versions, zoom));
    list.show(versions);
    const healthy = (isFaulty(versions.at(-1)) && versions.some((it) => it.health === "healthy")) || null;
    lines.show(
      [`versions = ${call("versions", [name])}`, `state = ${call("load", [name], { healthy })}`],
      [curl(url("versions", name, { limit: LISTED_AT_ONCE }))],
    );
    return parts;
  }

  const body = panel(life, {
    load: ({ signal }) => allVersions(name, signal),
    draw,
    follows: name,
    again: ({ versions }) => versions.some((it) => it.health === "unscanned") && 1,
  });
  return [heading([[{}, "Names"]], visible(name), summary), body, lines];
}
