// Buttons to the versions on either side.

import { link } from "../lib/address.js";
import { h } from "../lib/dom.js";

export function button(text, parameters) {
  return parameters ? h("a.button", { href: link(parameters) }, text) : h("button", { disabled: true }, text);
}

/** They keep the view, and so the tensor that it shows. */
export function neighbours(at, { older, newer }) {
  return h(
    "div.tools",
    button("‹ Older", older && { ...at, version: older }),
    button("Newer ›", newer && { ...at, version: newer }),
  );
}
