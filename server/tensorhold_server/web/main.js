// Shows the view that the address asks for.

import * as address from "./lib/address.js";
import { follow } from "./lib/live.js";
import { findToken, isNeeded, logIn, logOut, onTokenChange, token } from "./lib/session.js";
import { keepTimesFresh } from "./parts/widgets.js";
import { diffView } from "./views/diff.js";
import { loginView } from "./views/login.js";
import { namesView } from "./views/names.js";
import { runView } from "./views/run.js";
import { serverView } from "./views/server.js";
import { tensorView } from "./views/tensor.js";
import { versionView } from "./views/version.js";

const byId = (id) => document.getElementById(id);
let shown = new AbortController();

function viewFor({ view, name, version, key }) {
  if (!token()) return loginView;
  if (view === "server") return serverView;
  if (!name) return namesView;
  if (view === "diff") return diffView;
  if (key !== undefined) return tensorView;
  return version === undefined ? runView : versionView;
}

function show() {
  const at = address.current();
  if (at.token) {
    address.amend({ token: null });
    return logIn(at.token);
  }
  shown.abort();
  shown = new AbortController();
  const view = viewFor(at);
  byId("menu").hidden = !token();
  byId("to-names").ariaCurrent = view === serverView ? null : "page";
  byId("to-server").ariaCurrent = view === serverView ? "page" : null;
  document.title = [at.key, at.name, "Tensorhold"].filter(Boolean).join(" · ");
  document.querySelector("main").replaceChildren(...view(at, shown.signal));
}

function showConnection(state) {
  byId("connection").className = byId("connection").textContent = state;
}

await findToken();
onTokenChange(show);
addEventListener("hashchange", () => {
  show();
  scrollTo(0, 0);
});
// A canvas does not follow the style sheet by itself.
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
byId("log-out").addEventListener("click", () => logOut());
byId("log-out").hidden = !isNeeded;
keepTimesFresh();
show();
follow(showConnection);
