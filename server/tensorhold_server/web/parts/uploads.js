// The saves under way, and the ranks that each is waiting for.

import { get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, counted, size, visible } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { bar, card, time } from "./widgets.js";

const POLL_SECONDS = 2;
const MOST_SEATS = 512;
const MOST_RUNS = 20;
const MOST_UPLOADS = 50;

function seats({ world_size, awaited }, missing) {
  if (world_size > MOST_SEATS) return bar(["good", 1 - missing / world_size]);
  const isAwaited = (rank) => awaited.some(([first, last]) => first <= rank && rank <= last);
  const seat = (_, rank) => h(isAwaited(rank) ? "span.awaited" : "span", { title: `rank ${rank}` });
  return h("div.seats", Array.from({ length: world_size }, seat));
}

function standing(ranks) {
  const missing = ranks.awaited.reduce((sum, [first, last]) => sum + last - first + 1, 0);
  const runs = ranks.awaited
    .slice(0, MOST_RUNS)
    .map(([first, last]) => (first < last ? `${first}–${last}` : first));
  const who = `rank${missing > 1 ? "s" : ""} ${runs.join(", ")}${ranks.awaited.length > MOST_RUNS ? " and more" : ""}`;
  const state = missing
    ? `Waiting for ${who} to ${ranks.arrived ? "finish" : "arrive"}`
    : "Waiting for the server";
  const done = `${count(ranks.world_size - missing)} of ${count(ranks.world_size)} ${ranks.arrived ? "done" : "here"}`;
  const since = time(new Date(ranks.since * 1000).toISOString());
  return [seats(ranks, missing), h("p", h("strong", state), h("span.muted", ` · ${done} · began `, since))];
}

function upload({ name, what, nbytes, packs, ranks }) {
  const details = [
    visible(what),
    nbytes && `about ${size(nbytes)}`,
    packs && `${counted(packs, "pack")} so far`,
  ];
  return h(
    "li",
    h("p", h("code", visible(name)), h("span.muted", ` · ${details.filter(Boolean).join(" · ")}`)),
    ranks && standing(ranks),
  );
}

/** Of one name or of all. Unless `always`, it takes no room while there is none. */
export function uploadsPanel(life, { name, always } = {}) {
  return panel(life, {
    async load({ signal }) {
      const { uploads } = await get(url("uploads", null, { prefix: name }), signal);
      return uploads.filter((it) => !name || it.name === name);
    },
    draw(uploads) {
      if (!uploads.length) return always && card("Uploads in progress", null, h("p.note", "None just now."));
      const list = h("ul.uploads", uploads.slice(0, MOST_UPLOADS).map(upload));
      const more =
        uploads.length > MOST_UPLOADS && h("p.hint", `And ${count(uploads.length - MOST_UPLOADS)} more.`);
      return card("Uploads in progress", null, list, more);
    },
    follows: name ?? true,
    again: () => POLL_SECONDS,
    discreet: !always,
  });
}
