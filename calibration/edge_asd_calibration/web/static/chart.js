// SVG line charts. A point is [x, y] or [x, low, high]; null separates runs of points.
import { createElement, createSvg, renderChildren } from "./dom.js";

const MARGIN = { left: 42, right: 8, top: 14, bottom: 24 };

/** Linear up to the alarm threshold and logarithmic above, so a high peak does not hide a slow drift. */
export const compressScore = (score) => (score > 1 ? 1 + Math.log(score) / 2 : score);

export function createScale([minimum, maximum], [start, end], transform = (value) => value) {
  const offset = transform(minimum), factor = (end - start) / (transform(maximum) - offset);
  return (value) => +(start + (transform(value) - offset) * factor).toFixed(1);
}

/** Return about `count` round [value, label] pairs. */
export function computeTicks([minimum, maximum], count) {
  const roughStep = (maximum - minimum) / count, magnitude = 10 ** Math.floor(Math.log10(roughStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= roughStep);
  const ticks = [];
  for (let index = Math.ceil(minimum / step); index * step <= maximum; index++) {
    ticks.push([index * step, String(+(index * step).toPrecision(8))]);
  }
  return ticks;
}

function splitRuns(points) {
  const runs = [[]];
  for (const point of points) {
    if (point?.every((value) => value != null)) runs.at(-1).push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

const joinPoints = (run, scaleX, scaleY, column) => run.map((point) => `${scaleX(point[0])},${scaleY(point[column])}`).join("L");

export const createLine = (points, scaleX, scaleY) =>
  createSvg("path", { class: "mean", d: splitRuns(points).map((run) => `M${joinPoints(run, scaleX, scaleY, 1)}h0`).join("") });

export function createArea(points, scaleX, scaleY, className = "range") {
  const formatRun = (run) => `M${joinPoints(run, scaleX, scaleY, 1)}L${joinPoints(run.reverse(), scaleX, scaleY, 2)}Z`;
  return createSvg("path", { class: className, d: splitRuns(points).map(formatRun).join("") });
}

export class Chart {
  /** `describePosition(fraction)` returns the tooltip at that fraction of the x axis. */
  constructor(container, describePosition) {
    this.container = container;
    this.svg = createSvg("svg", { width: "100%", height: "100%" });
    this.cursor = createElement("div", { class: "cursor", hidden: "" });
    this.tooltip = createElement("div", { class: "tooltip", hidden: "" });
    container.append(this.svg, this.cursor, this.tooltip);
    new ResizeObserver(() => this.options && this.draw(this.options)).observe(container);
    container.addEventListener("pointermove", (event) => {
      const fraction = this.getFraction(event), text = describePosition(fraction);
      const [start, end] = [fraction, this.dragStart ?? fraction].sort((a, b) => a - b);
      this.cursor.style.cssText = `left: ${MARGIN.left + start * this.width}px; width: ${(end - start) * this.width}px`;
      this.tooltip.style.cssText = fraction > 0.5 ? `left: ${MARGIN.left + 8}px` : "right: 16px";
      this.tooltip.textContent = text;
      this.cursor.hidden = this.tooltip.hidden = !text;
    });
    container.addEventListener("pointerleave", () => {
      this.cursor.hidden = this.tooltip.hidden = true;
      this.dragStart = null;
    });
  }

  get width() {
    return this.container.clientWidth - MARGIN.left - MARGIN.right;
  }

  getFraction(event) {
    return Math.min(1, Math.max(0, (event.clientX - this.container.getBoundingClientRect().left - MARGIN.left) / this.width));
  }

  /** Call `listener(startFraction, endFraction)` after a horizontal drag. */
  addSelectionListener(listener) {
    this.container.addEventListener("pointerdown", (event) => (this.dragStart = event.button ? null : this.getFraction(event)));
    this.container.addEventListener("pointerup", (event) => {
      const end = this.getFraction(event), start = this.dragStart ?? end;
      this.dragStart = null;
      if (Math.abs(end - start) * this.width > 8) listener(Math.min(start, end), Math.max(start, end));
    });
  }

  /** Axes are {range, transform, getTicks(width)}. `createMarks(scaleX, scaleY, height)` returns SVG nodes. */
  draw(options) {
    const { x, y, createMarks, message } = (this.options = options);
    const { width } = this, height = this.container.clientHeight - MARGIN.top - MARGIN.bottom;
    if (width <= 0) return;
    const scaleX = createScale(x.range, [0, width], x.transform), scaleY = createScale(y.range, [height, 0], y.transform);
    const createLabel = (x, y, anchor, text) => createSvg("text", { x, y, "text-anchor": anchor }, text);
    renderChildren(this.svg, createSvg("g", { transform: `translate(${MARGIN.left} ${MARGIN.top})` },
      createSvg("g", { "aria-hidden": "true" },
        y.getTicks().map(([value, label]) => [
          createSvg("path", { class: "grid", d: `M0,${scaleY(value)}H${width}` }),
          createLabel(-8, scaleY(value) + 4, "end", label),
        ]),
        x.getTicks(width).map(([value, label]) => [
          createSvg("path", { class: "grid", d: `M${scaleX(value)},0V${height + 4}` }),
          createLabel(scaleX(value), height + 18, scaleX(value) > width - 16 ? "end" : "middle", label),
        ])),
      // The nested <svg> clips the marks.
      createSvg("svg", { width, height }, createMarks(scaleX, scaleY, height)),
      message && createLabel(width / 2, height / 2, "middle", message)));
  }
}
