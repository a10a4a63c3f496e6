// The Python and curl lines that fetch what a view shows.

import { fill, h } from "../lib/dom.js";
import { visible } from "../lib/format.js";
import { card } from "./widgets.js";

/** Python source that is not to be quoted. */
export class Source {
  constructor(text) {
    this.text = text;
  }
}

function literal(value) {
  if (value instanceof Source) return value.text;
  if (typeof value === "boolean") return value ? "True" : "False";
  // Python reads each of JSON's escapes in the same way.
  return typeof value === "string" ? visible(JSON.stringify(value)) : String(value);
}

/** A call on the client. Options that are null or undefined are left out. */
export function call(method, values, options = {}) {
  const named = Object.entries(options).filter(([, value]) => value != null);
  const given = [...values.map(literal), ...named.map(([name, value]) => `${name}=${literal(value)}`)];
  return `client.${method}(${given.join(", ")})`;
}

/** A URL from `api.url` has no quote or bracket but those of an IPv6 host. */
export function curl(target, file) {
  return `curl -fsS -H "Authorization: Bearer $TENSORHOLD_TOKEN" ${file ? `-o ${file} ` : ""}'${target}'`;
}

function block(language, lines) {
  const code = h("code", lines.join("\n"));
  async function copy({ target }) {
    getSelection().selectAllChildren(code);
    // The clipboard's own API is absent on plain HTTP beyond loopback.
    const copied = await navigator.clipboard?.writeText(code.textContent).then(
      () => true,
      () => false,
    );
    target.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  }
  const button = h("button.bare", { ariaLabel: `Copy the ${language} lines`, onclick: copy }, "Copy");
  return h(
    `div.snippet.${language.toLowerCase()}`,
    h("div", h("span.muted", language), button),
    h("pre", code),
  );
}

/** A card with `show(pythonLines, curlLines, modulesToImport)`. */
export function snippets() {
  const body = h("div.snippets");
  const element = card("Fetch this", null, body);
  element.hidden = true;
  element.show = (python, shell, modules = []) => {
    const server = new URL(".", location).href.replace(/\/$/, "");
    const start = [
      `import ${[...modules, "tensorhold"].join(", ")}`,
      `client = tensorhold.Client(${literal(server)})`,
    ];
    const lines = [...start, ...python, ...shell].join("\n");
    // A redraw would drop the selection of someone who is copying.
    if (element.lines !== lines) fill(body, block("Python", [...start, ...python]), block("curl", shell));
    Object.assign(element, { lines, hidden: false });
  };
  return element;
}
