// The small pieces that all views are made of.

import { link } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { ago, count, isOdd, keyText, number, visible } from "../lib/format.js";

const HEALTH = {
  healthy: ["good", "healthy"],
  nan: ["bad", "NaN"],
  damaged: ["bad", "damaged"],
  unscanned: ["idle", "unscanned"],
};
const TYPING_MILLISECONDS = 150;

export const to = (parameters, ...content) => h("a", { href: link(parameters) }, content);

export const toTensor = ({ name, version }, key) => to({ name, version, key }, h("code", keyText(key)));

export const badge = (tone, text) => h(`span.badge.${tone}`, text);

export const health = (version) => badge(...HEALTH[version.health]);

export const place = (version) => [
  version.place === "disk" ? "disk" : badge(version.place === "lost" ? "bad" : "info", version.place),
  !version.durable && h("span.muted", " not durable"),
];

/** A listing has null for a metric that is NaN or infinite. */
export function metric(value) {
  if (value === undefined) return "";
  return value === null || isOdd(value) ? h("span.odd", value ? number(value) : "NaN or ∞") : number(value);
}

export function time(moment) {
  return h("time", { dateTime: moment, title: new Date(moment).toLocaleString() }, ago(moment));
}

export function keepTimesFresh() {
  setInterval(
    () => document.querySelectorAll("time").forEach((it) => (it.textContent = ago(it.dateTime))),
    2e4,
  );
}

export function card(title, tools, ...content) {
  return h(
    "section.card",
    { ariaLabel: title },
    h("div.head", h("h2", title), h("div.tools", tools)),
    content,
  );
}

/** The path to the view, which ends in its title. */
export function heading(trail, title, ...tools) {
  const crumbs = trail.map(([parameters, text]) => to(parameters, visible(text)));
  return h("div.heading", h("div", h("nav.trail", crumbs), h("h1", title)), h("div.tools", tools));
}

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

/** A column is [title, cell of a row, classes such as ".number.wide"]. A row with a link is all clickable. */
export function table(columns, rows, rowClass = () => "") {
  const head = columns.map(([title, , classes = ""]) => h(`th${classes}`, title));
  const body = rows.map((row) =>
    h(
      "tr",
      { className: rowClass(row), onclick: followRow },
      columns.map(([, cell, classes = ""]) => h(`td${classes}`, [cell(row)])),
    ),
  );
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export function followRow(event) {
  if (!event.target.closest("a, button") && getSelection().isCollapsed) {
    event.currentTarget.querySelector("a, button")?.click();
  }
}

export function pager(start, length, total, turnTo) {
  if (total <= length && !start) return null;
  const last = Math.max(Math.ceil(total / length) - 1, 0) * length;
  const button = (text, ariaLabel, target, disabled) =>
    h("button", { ariaLabel, disabled, onclick: () => turnTo(target) }, text);
  return h(
    "div.pager",
    h(
      "span.muted",
      `${count(Math.min(start + 1, total))}–${count(Math.min(start + length, total))} of ${count(total)}`,
    ),
    button("«", "First page", 0, !start),
    button("‹", "Previous page", Math.max(start - length, 0), !start),
    button("›", "Next page", start + length, start >= last),
    button("»", "Last page", last, start >= last),
  );
}

export function searchBox(placeholder, value, changed) {
  let timer;
  function oninput({ target }) {
    clearTimeout(timer);
    timer = setTimeout(() => target.isConnected && changed(target.value), TYPING_MILLISECONDS);
  }
  return h("input", {
    type: "search",
    placeholder,
    ariaLabel: placeholder,
    value,
    spellcheck: false,
    oninput,
  });
}

/** One of a few options, given as {value: text}. */
export function choice(options, chosen, changed) {
  const buttons = Object.entries(options).map(([value, text]) =>
    h("button", { value, ariaPressed: `${value === chosen}`, onclick: () => choose(value) }, text),
  );
  function choose(value) {
    buttons.forEach((button) => (button.ariaPressed = `${button.value === value}`));
    changed(value);
  }
  return h("div.choice", buttons);
}

/** A bar of shares from 0 to 1, each given as [class, share]. */
export function bar(...shares) {
  const parts = shares.map(([tone, share]) => {
    const part = h(`span.${tone}`);
    part.style.width = `${Math.min(Math.max(share || 0, 0), 1) * 100}%`;
    part.hidden = !share;
    return part;
  });
  return h("div.bar", parts);
}
