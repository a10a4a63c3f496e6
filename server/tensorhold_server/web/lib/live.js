// Tells the panels when the store may have changed. EventSource is of no use here: it sends no header.

import { request, url } from "./api.js";
import { onTokenChange, token } from "./session.js";

const RETRY_MILLISECONDS = 3000;
const changes = new EventTarget();

/** The listener gets the name of a commit, or null if any name may have changed. */
export function onChange(listener, signal) {
  changes.addEventListener("change", (event) => listener(event.detail), { signal });
}

const tell = (name) => changes.dispatchEvent(new CustomEvent("change", { detail: name }));

async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done;) {
    const whole = (rest + chunk.value).split("\n\n");
    rest = whole.pop();
    yield* whole;
  }
}

async function listen(signal, showState) {
  while (!signal.aborted) {
    let state = "offline";
    try {
      for await (const frame of frames(await request(url("events"), signal))) {
        showState("live");
        // Deletions and moves have no event. The stream's first frame and its pings make up for that.
        tell(frame.startsWith("event: commit") ? JSON.parse(frame.match(/\ndata: ([^\n]*)/)[1]).name : null);
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 403) state = "polling";
    }
    showState(state);
    await new Promise((done) => setTimeout(done, RETRY_MILLISECONDS));
    if (state === "polling") tell(null);
  }
}

/** Only a visible tab listens, because a browser has six connections to a server for all its tabs. */
export function follow(showState) {
  let listening = new AbortController();
  function restart() {
    listening.abort();
    listening = new AbortController();
    if (token() && !document.hidden) listen(listening.signal, showState);
  }
  onTokenChange(restart);
  document.addEventListener("visibilitychange", restart);
  restart();
}
