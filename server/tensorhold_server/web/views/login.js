// Asks for a token.

import { h } from "../lib/dom.js";
import { lastRefusal, logIn } from "../lib/session.js";

export function loginView() {
  const input = h("input", { type: "password", ariaLabel: "Token", placeholder: "Token", required: true });
  function onsubmit(event) {
    event.preventDefault();
    logIn(input.value.trim());
  }
  queueMicrotask(() => input.focus());
  return [
    h(
      "form.card.login",
      { onsubmit },
      h("img", { src: "assets/icon.svg", alt: "" }),
      h("h1", "See inside your checkpoints"),
      h("p.muted", "Open the link that ", h("code", "tensorhold serve"), " printed, or paste a token."),
      input,
      h("button.primary", "Log in"),
      lastRefusal() && h("p.problem", { role: "alert" }, lastRefusal()),
      h("p.hint", "The server's log says where its token is. This browser forgets it with the last tab."),
    ),
  ];
}
