// The disk and the memory in use, and the uploads in progress.

import { get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { counted, size } from "../lib/format.js";
import { panel } from "../lib/panel.js";
import { curl, snippets } from "../parts/snippets.js";
import { uploadsPanel } from "../parts/uploads.js";
import { bar, card, heading } from "../parts/widgets.js";

const POLL_SECONDS = 3;

function gauge(title, amount, meter, note) {
  return h("div.gauge", h("p", h("strong", title), h("span", amount)), meter, h("p.muted", note));
}

function storage({ versions, nbytes, disk }) {
  const held = `${counted(versions, "version")} of ${size(nbytes)} in all`;
  if (!disk) return gauge("Bucket", size(nbytes), null, `${held}. Bytes that they share are stored once.`);
  const { stored, free, total } = disk;
  const meter = bar(["accent", stored / total], ["idle", (total - free - stored) / total]);
  return [
    gauge("Stored", `${size(stored)}, and ${size(free)} free of ${size(total)}`, meter, held),
    h("p.hint", "Unchanged bytes are stored once. Grey is all else on this disk."),
  ];
}

function memory({ devices, no_gpu }) {
  const gauges = devices.map(({ name, used, budget, versions }) =>
    gauge(
      name,
      `${size(used)} of ${size(budget)}`,
      bar(["accent", used / budget]),
      counted(versions, "version"),
    ),
  );
  return [gauges, no_gpu && h("p.hint", `No GPU: ${no_gpu}`)];
}

export function serverView(_, life) {
  const part = (route, draw, again) =>
    panel(life, { load: ({ signal }) => get(url(route), signal), draw, follows: true, again });
  const lines = snippets();
  lines.show(
    ["devices = client.devices()"],
    ["storage", "devices", "uploads"].map((route) => curl(url(route))),
  );
  return [
    heading([], "Server"),
    h(
      "div.columns",
      card("Disk", null, part("storage", storage)),
      card(
        "Memory",
        null,
        part("devices", memory, () => POLL_SECONDS),
      ),
    ),
    uploadsPanel(life, { always: true }),
    lines,
  ];
}
