// A part of a view that loads its own data, and shows its own progress and errors.

import { Problem } from "./api.js";
import { fill, h } from "./dom.js";
import { visible } from "./format.js";
import { onChange } from "./live.js";

/** After a load it rests so many times as long, so a stream of commits costs the server little. */
const PAUSE_RATIO = 4;
const [LEAST_PAUSE, MOST_PAUSE] = [300, 5000]; // milliseconds
const RETRY_SECONDS = 3;

const fingerprint = (data) => JSON.stringify(data, (_, it) => (typeof it === "bigint" ? `${it}` : it));

function failure(error, discreet) {
  if (error.status === 403) return !discreet && h("p.note", "This token may not see this.");
  return h("p.problem", { role: "alert" }, visible(error.message));
}

/**
 * An element with `reload()`.
 *
 * - `load({signal, progress, partial})` gives the data, and `draw(data)` the elements.
 * - `follows` is the name whose commits reload it, or true for all names.
 * - `again(data)` may give the seconds after which to reload.
 * - One that is `discreet` takes no room while it loads, or if the token may not see it.
 */
export function panel(life, { load, draw, follows, again, discreet }) {
  const element = h("div.panel", !discreet && h("progress"));
  let loading, drawn, timer, stale;
  let restUntil = 0;

  function show(data) {
    if (drawn !== (drawn = fingerprint(data))) fill(element, draw(data));
  }

  function later(milliseconds) {
    clearTimeout(timer);
    const wake = () => (document.hidden ? later(LEAST_PAUSE) : run());
    timer = setTimeout(wake, Math.max(milliseconds, restUntil - performance.now()));
  }

  async function run() {
    clearTimeout(timer);
    loading?.abort();
    const mine = (loading = new AbortController());
    const began = performance.now();
    const progress = (share) => drawn ?? fill(element, h("progress", { value: share }));
    let seconds;
    stale = false;
    try {
      const data = await load({ signal: mine.signal, progress, partial: show });
      if (mine.signal.aborted) return;
      show(data);
      seconds = again?.(data);
    } catch (error) {
      if (mine.signal.aborted) return;
      if (!(error instanceof Problem)) reportError(error);
      // While the server is away, what it last said is worth more than an error.
      if (!(error.isPassing && drawn && element.ariaBusy !== "true")) {
        fill(element, failure(error, discreet));
        drawn = undefined;
      }
      if (error.isPassing) seconds = RETRY_SECONDS;
    }
    const now = performance.now();
    restUntil = now + Math.min(Math.max(PAUSE_RATIO * (now - began), LEAST_PAUSE), MOST_PAUSE);
    loading = element.ariaBusy = null;
    if (stale || seconds) later(stale ? 0 : seconds * 1000);
  }

  if (follows) {
    onChange((name) => {
      if (name !== null && follows !== true && follows !== name) return;
      if (loading) stale = true;
      else later(0);
    }, life);
  }
  life.addEventListener("abort", () => {
    clearTimeout(timer);
    loading?.abort();
  });
  element.reload = () => {
    element.ariaBusy = "true";
    run();
  };
  queueMicrotask(element.reload);
  return element;
}
