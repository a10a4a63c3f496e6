// A version's tree. Each container loads a page of its entries when it is opened.

import { get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, counted, keyText, number, shape, size, visible } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { badge, followRow, pager, toTensor } from "./widgets.js";

const PAGE = 100;
const OPEN_UP_TO = 12;
const COLUMNS = [
  ["Key", ""],
  ["Type", ".wide"],
  ["Shape", ""],
  ["Size", ".number.wide"],
  ["Norm", ".number.wide"],
  ["Largest", ".number.wide"],
];

const cells = (values) => values.map((value, at) => h(`span${COLUMNS[at][1]}`, value));

function row(depth, entry, content) {
  const element = h(`div.row${entry.with_nan ? ".faulty" : ""}`, { onclick: followRow }, content);
  element.style.setProperty("--depth", depth);
  return element;
}

function tensorRow(version, entry, label, depth) {
  const { stats } = entry;
  const link = toTensor(version, entry.key ?? "");
  link.firstChild.textContent = label;
  const flags = [
    stats?.nans > 0 && badge("bad", `${count(stats.nans)} NaN`),
    stats?.infinities > 0 && badge("warn", `${count(stats.infinities)} ∞`),
  ];
  const largest = stats?.min == null ? null : Math.max(-Number(stats.min), Number(stats.max));
  const figures = stats ? [number(stats.norm), number(largest)] : ["…", "…"];
  return row(
    depth,
    entry,
    cells([[link, flags], entry.dtype, shape(entry.shape), size(entry.nbytes ?? 0), ...figures]),
  );
}

function containerRow(tree, entry, label, depth, startsOpen) {
  const below = h("div");
  const button = h(
    "button.bare.twisty",
    { onclick: () => open(!tree.opened.get(entry.key)) },
    h("code", label),
  );
  let life;

  function open(isOpen) {
    tree.opened.set(entry.key, isOpen);
    button.ariaExpanded = `${isOpen}`;
    life?.abort();
    life = new AbortController();
    const signal = AbortSignal.any([tree.life, life.signal]);
    below.replaceChildren(isOpen ? level({ ...tree, life: signal }, { key: entry.key }, depth + 1) : "");
  }

  open(tree.opened.get(entry.key) ?? startsOpen);
  const flag = entry.with_nan && badge("bad", `${count(entry.with_nan)} with NaN`);
  const holds = entry.tensors ? counted(entry.tensors, "tensor") : counted(entry.children, "value");
  const content = [[button, flag], "", h("span.muted", holds), entry.nbytes ? size(entry.nbytes) : ""];
  return [row(depth, entry, cells(content)), below];
}

function level(tree, parameters, depth) {
  const { name, version } = tree.version;
  let after = 0;

  function draw(page) {
    const isLone = !page.node.children && !parameters.contains;
    const prefix = parameters.key === undefined ? 0 : parameters.key.length + 1;
    const entries = isLone ? [page.node] : page.entries;
    // The first container of a small top starts open, as does one that is all that its parent holds.
    const first =
      entries.length <= (depth ? 1 : OPEN_UP_TO) && entries.find((it) => it.tensors && it.children);
    const rows = entries.map((entry) => {
      const label = keyText(entry.key?.slice(prefix));
      if (entry.dtype) return tensorRow(tree.version, entry, label, depth);
      if (entry.children) return containerRow(tree, entry, label, depth, entry === first);
      return row(depth, entry, [h("span", h("code", label)), h("code.value", visible(entry.value))]);
    });
    function turnTo(start) {
      after = start;
      element.reload();
    }
    return [
      rows.length ? rows : h("p.note", "No key has this text."),
      pager(after, PAGE, page.total, turnTo),
    ];
  }

  const element = panel(tree.life, {
    async load({ signal, partial }) {
      for (;;) {
        const page = await get(
          url("tree", name, { version, ...parameters, stats: true, after, limit: PAGE }),
          signal,
        );
        const { node, entries, total } = page;
        if (page.measuring === null) return { node, entries, total };
        partial({ node, entries, total });
      }
    },
    draw,
  });
  return element;
}

/** With `contains`, it is a flat list of the leaves whose keys have that text. */
export function tree(life, version, contains) {
  const head = h("div.row.titles", cells(COLUMNS.map(([title]) => title)));
  return h("div.tree", head, level({ life, version, opened: new Map() }, { contains: contains || null }, 0));
}
