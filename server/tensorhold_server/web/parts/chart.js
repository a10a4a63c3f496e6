// Line and bar charts, on uPlot.

import { colour, h } from "../lib/dom.js";
import { number } from "../lib/format.js";

const LOG_RATIO = 100;
const DRAG_PIXELS = 4;
const FONT = "11px system-ui, sans-serif";

/** It has a plot while it is in the document, as wide as itself. */
class PlotBox extends HTMLElement {
  observer = new ResizeObserver(() => {
    const size = { width: this.clientWidth, height: this.clientHeight };
    if (this.plot) this.plot.setSize(size);
    else if (size.width) this.plot = this.make(size);
  });

  connectedCallback() {
    this.observer.observe(this);
  }

  disconnectedCallback() {
    this.observer.disconnect();
    this.plot?.destroy();
    this.plot = null;
  }
}
customElements.define("plot-box", PlotBox);

/** How values are put on an axis. uPlot has no ticks for the extremes of a float, so they are scaled. */
export function linear(values) {
  const peak = values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const unit = 10 ** Math.floor(Math.log10(peak)) || peak || 1;
  return { forth: (value) => value / unit, back: (value) => value * unit };
}

export const plain = { forth: (value) => value, back: (value) => value, isWhole: true };

/** Logarithmic if the values span many powers of ten, as they do when a run diverges. */
export function fitting(values) {
  const known = values.filter((value) => value !== null);
  const [least, most] = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0]));
  if (!(least > 0 && most / least > LOG_RATIO)) return linear(known);
  return { forth: Math.log10, back: (value) => 10 ** value, isWhole: true, isLog: true };
}

/** With as many digits as it takes to tell the ticks apart. */
function labels(ticks, scale) {
  if (scale.text) return ticks.map((tick) => scale.text(scale.back(tick)));
  for (let digits = 3; ; digits++) {
    const texts = ticks.map((tick) => number(scale.back(tick), digits));
    if (digits === 12 || new Set(texts).size === texts.length) return texts;
  }
}

function axis(scale, more) {
  const steps = Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((it) => it * 10 ** power)).flat();
  return {
    stroke: colour("muted"),
    font: FONT,
    grid: { stroke: colour("grid"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => labels(ticks, scale),
    ...(scale.isWhole && { incrs: steps }),
    ...more,
  };
}

/** Tint the stretch of each flagged point, from halfway to the point before to halfway to the next. */
function shade(plot, flags) {
  const { ctx, bbox } = plot;
  const at = (index) =>
    plot.valToPos(plot.data[0][Math.min(Math.max(index, 0), flags.length - 1)], "x", true);
  const inside = (x) => Math.min(Math.max(x, bbox.left), bbox.left + bbox.width);
  ctx.beginPath();
  flags.forEach((flagged, index) => {
    if (!flagged) return;
    const left = inside(Math.min((at(index - 1) + at(index)) / 2, at(index) - 1.5));
    const right = inside(Math.max((at(index) + at(index + 1)) / 2, at(index) + 1.5));
    ctx.rect(left, bbox.top, right - left, bbox.height);
  });
  ctx.save();
  ctx.fillStyle = colour("bad-band");
  ctx.fill();
  ctx.restore();
}

function markCurrent(plot, index) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.fillStyle = colour("muted");
  ctx.fillRect(plot.valToPos(plot.data[0][index], "x", true), bbox.top, devicePixelRatio, bbox.height);
  ctx.restore();
}

function pickOnClick(plot, pick) {
  let pressedAt;
  plot.over.addEventListener("mousedown", (event) => (pressedAt = event.clientX));
  plot.over.addEventListener("mouseup", (event) => {
    const index = plot.posToIdx(event.clientX - plot.over.getBoundingClientRect().left);
    if (!event.button && Math.abs(event.clientX - pressedAt) < DRAG_PIXELS) pick(index);
  });
}

/**
 * - `xs` ascend, and `ys` has null for a gap. `xScale` and `yScale` may have `text(value)` for the ticks.
 * - `describe(index)` is shown for the point under the cursor, and `pick(index)` is called on a click.
 * - `flags` tints points, and `current` marks one.
 * - Charts with one `group` object share their cursor, and keep their zoom in it.
 */
export function chart({ title, xs, ys, xScale = plain, yScale = fitting(ys), describe, ...more }) {
  const { bars, flags = [], current = -1, pick, group } = more;
  const readout = h("span.readout");
  const box = h("plot-box");
  const tell = (index) => (readout.textContent = index == null ? "" : describe(index));
  const data = [xs.map(xScale.forth), ys.map((y) => (y === null ? null : yScale.forth(y)))];
  const margin = bars || xs.length === 1 ? (data[0][1] - data[0][0] || 1) / (bars ? 2 : 1) : 0;
  const whole = [data[0][0] - margin, data[0].at(-1) + margin];
  const look = bars
    ? {
        paths: uPlot.paths.bars({ size: [0.86, 60] }),
        width: 0,
        fill: colour("accent"),
        points: { show: false },
      }
    : { width: 1.75, stroke: colour("accent"), points: { size: 5, fill: colour("accent"), space: 9 } };

  function range(_, min, max) {
    const isZoomed = min > data[0][0] || max < data[0].at(-1);
    return isZoomed ? [min, max] : whole;
  }

  // uPlot's own double click would open a version first.
  const zoomOut = h("button.bare", { hidden: true }, "Zoom out");
  zoomOut.onclick = () => {
    const plots = box.closest(".card").querySelectorAll("plot-box");
    plots.forEach(({ plot }) => plot.setScale("x", { min: whole[0], max: whole[1] }));
  };

  function noteZoom({ min, max }) {
    zoomOut.hidden = min <= whole[0] && max >= whole[1];
    if (group) group.zoom = zoomOut.hidden ? null : { min, max };
  }

  box.make = (size) => {
    const options = {
      ...size,
      padding: [10, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { dist: DRAG_PIXELS }, ...(group && { sync: { key: "group" } }) },
      scales: { x: { time: false, range }, y: yScale.range ? { range: yScale.range } : {} },
      axes: [axis(xScale, { size: 26, space: 60 }), axis(yScale, { size: 62, space: 28 })],
      series: [{}, look],
      hooks: {
        drawAxes: [(plot) => shade(plot, flags), (plot) => current < 0 || markCurrent(plot, current)],
        setScale: [(plot, key) => key === "x" && noteZoom(plot.scales.x)],
        setCursor: [(plot) => tell(plot.cursor.idx)],
      },
    };
    const plot = new uPlot(options, data, box);
    if (group?.zoom) plot.setScale("x", group.zoom);
    if (pick) pickOnClick(plot, pick);
    return plot;
  };
  const caption = h(
    "figcaption",
    h("span", title, yScale.isLog && h("span.muted", " log scale")),
    readout,
    zoomOut,
  );
  return h(`figure.chart${pick ? ".pickable" : ""}`, caption, box);
}

/** Steps if they ascend. A rollback, or a version without a step, leaves only the versions' numbers. */
export function timeAxis(versions) {
  const steps = versions.map((it) => (it.step === null ? NaN : Number(it.step)));
  const bySteps = steps.every((step, at) => (at ? step > steps[at - 1] : step >= 0));
  return bySteps ? { xs: steps, by: "step" } : { xs: versions.map((it) => it.version), by: "version" };
}

/** What a chart can show of a value from JSON. */
export const plotted = (value) => (value != null && Number.isFinite(Number(value)) ? Number(value) : null);
