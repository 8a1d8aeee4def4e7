// The zoomable score and indicator charts. The time range is kept in the URL.
import { buildUrl, getEventPath, getMachinePath, requestJson, startPolling } from "./api.js";
import { Chart, compressScore, computeTicks, createArea, createLine } from "./chart.js";
import { createLinkButton, createSvg, getElement, renderChildren } from "./dom.js";
import { DAY_S, formatFrequency, formatIsoTime, formatLabel, formatNumber, formatTime, joinParts } from "./format.js";
import { getBoxTime, watchMachines } from "./shell.js";

const MIN_SPAN_S = 60, MAX_SPAN_S = 400 * DAY_S;
const MAX_LIVE_POINTS = 90;
const MAX_LIVE_GAP_S = 5;
const TICK_STEPS_S = [10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10800, 21600, 43200, ...[1, 2, 4, 7, 14, 30, 61, 122].map((days) => days * DAY_S)];
// Key: [zoom factor, pan as a fraction of the span].
const KEY_STEPS = { "+": [0.5, 0], "=": [0.5, 0], "-": [2, 0], ArrowLeft: [1, -0.5], ArrowRight: [1, 0.5] };
const INDICATOR_LABELS = {
  level_db: "Level against calibration (dB)",
  level_dbfs: "Level (dBFS)",
  ...Object.fromEntries([63, 125, 250, 500, 1000, 2000, 4000, 8000].map((hz) => [`band_${hz}_hz_db`, `${formatFrequency(hz)} octave (dB)`])),
  crest_factor: "Crest factor",
  kurtosis: "Kurtosis",
  run_hours: "Run hours",
  starts: "Starts",
};

const machineId = document.body.dataset.machine;
const indicatorSelect = getElement("indicator");
const query = new URLSearchParams(location.search);
const clampSpan = (spanS) => Math.round(Math.min(MAX_SPAN_S, Math.max(MIN_SPAN_S, spanS)));
// With a null `untilS`, the view follows the present.
let view = { spanS: clampSpan(Number(query.get("span")) || DAY_S), untilS: Number(query.get("until")) || null };
let trend = null, livePoints = [], refreshTrend;

function getRange() {
  const untilS = view.untilS ?? getBoxTime();
  return [untilS - view.spanS, untilS];
}

const getTimeAt = (fraction) => getRange()[0] + fraction * view.spanS;
const getRangeQuery = () => ({ since: formatIsoTime(getRange()[0]), until: formatIsoTime(getRange()[1]) });

function setView(spanS, untilS) {
  view = { spanS: clampSpan(spanS), untilS: untilS && untilS < getBoxTime() - 2 ? Math.round(untilS) : null };
  history.replaceState(null, "", buildUrl(location.pathname, { span: view.spanS, until: view.untilS }));
  drawCharts();
  refreshTrend?.();
}

function stepView(key) {
  const [zoom, pan] = KEY_STEPS[key], spanS = clampSpan(view.spanS * zoom);
  setView(spanS, view.untilS || pan ? getTimeAt(0.5 + pan) + spanS / 2 : null);
}

function computeTimeTicks(width) {
  const [sinceS, untilS] = getRange();
  const stepS = TICK_STEPS_S.find((stepS) => (width * stepS) / view.spanS > 64) ?? TICK_STEPS_S.at(-1);
  const ticks = [], getZoneOffset = (timeS) => 60 * new Date(1000 * timeS).getTimezoneOffset();
  for (let localS = Math.ceil((sinceS - getZoneOffset(sinceS)) / stepS) * stepS; ; localS += stepS) {
    const timeS = localS + getZoneOffset(localS);
    if (timeS > untilS) return ticks;
    const format = localS % DAY_S ? { timeStyle: stepS < 60 ? "medium" : "short", hourCycle: "h23" } : { month: "short", day: "numeric" };
    ticks.push([timeS, new Date(1000 * timeS).toLocaleString(undefined, format)]);
  }
}

/** Return the rows of `series` as points, with null at each gap. */
function listPoints({ time, span_s }, ...columns) {
  return time.flatMap((startS, index) => {
    const point = [startS + span_s[index] / 2, ...columns.map((column) => column[index])];
    return time[index + 1] - startS > 1.5 * span_s[index] ? [point, null] : [point];
  });
}

function describePosition(fraction) {
  if (!trend) return "";
  const timeS = getTimeAt(fraction), { scores, indicators } = trend;
  const findIndex = ({ time, span_s }) => time.findIndex((startS, index) => startS <= timeS && timeS < startS + span_s[index]);
  const containsTime = (startS, endS) => Math.abs(timeS - Math.min(endS ?? Infinity, Math.max(startS, timeS))) < view.spanS / 200;
  const scoreIndex = findIndex(scores), name = indicatorSelect.value;
  return [
    formatTime(timeS),
    `Score ${formatNumber(scores.mean[scoreIndex])}, peak ${formatNumber(scores.peak[scoreIndex])}`,
    `${INDICATOR_LABELS[name]}: ${formatNumber(indicators.values[name][findIndex(indicators)], 1)}`,
    ...listSpans().filter(([, startS, endS]) => containsTime(startS, endS)).map(([state]) => formatLabel(state.replaceAll("_", " "))),
    ...trend.events.filter((event) => containsTime(event.start, event.end)).slice(0, 2).map(describeEvent),
    ...trend.repairs.filter((repair) => containsTime(repair.time, repair.time)).map(describeRepair),
  ].join("\n");
}

const describeEvent = (event) => `${event.test ? "Test" : formatLabel(event.level)}: ${event.description}`;
const describeRepair = (repair) => `Repair: ${joinParts(repair.action, repair.root_cause)}`;
const listSpans = () => Object.entries({ stopped: trend.stops, ...trend.health, ok: [] })
  .flatMap(([state, spans]) => spans.map((span) => [state, ...span]));

function createSpan(className, [startS, endS], scaleX, height, minWidth = 1) {
  // An event that has just begun keeps its minimum width at the right edge.
  const x = Math.max(-minWidth, Math.min(scaleX(startS), startS < getRange()[1] ? scoreChart.width - minWidth : Infinity));
  return createSvg("rect", { class: className, x, width: Math.max(minWidth, scaleX(endS ?? getBoxTime()) - x), height });
}

function createAnnotations(scaleX, height, hasLinks) {
  // The event list is the keyboard's route to these pages.
  const createLink = (id, label, mark) => hasLinks && createSvg("a", { href: getEventPath(id), "aria-label": label, tabindex: -1 }, mark);
  return [
    listSpans().map(([state, ...span]) => createSpan(`span ${state === "stopped" ? "off" : "failure"}`, span, scaleX, height)),
    trend.events.map((event) => [
      createSpan(`span ${event.level}`, [event.start, event.end], scaleX, height),
      createLink(event.id, describeEvent(event), createSpan(`marker ${event.level}`, [event.start, event.end], scaleX, 10, 6)),
    ]),
    trend.repairs.map((repair) => [
      createSvg("path", { class: "limit", d: `M${scaleX(repair.time)},0V${height}` }),
      createLink(repair.id, describeRepair(repair), createSvg("path", { class: "marker", d: `M${scaleX(repair.time)},12l7,7l-7,7l-7,-7Z` })),
    ]),
  ];
}

function drawScores(x) {
  const { scores } = trend, storedUntilS = (scores.time.at(-1) ?? 0) + (scores.span_s.at(-1) ?? 0);
  // The history is written once a minute, so the polled scores cover the time since then.
  const recentPoints = view.untilS ? [] : livePoints.filter((point) => !point || point[0] > storedUntilS);
  const values = [...scores.mean, ...scores.peak, ...recentPoints.map((point) => point?.[1])].filter((value) => value != null);
  const range = [Math.min(0, ...values), 1.3 * Math.max(1, ...values)];
  const tickValues = range[1] > 12 ? [0, 1, 3, 10, 30, 100, 1000] : [0, 0.5, 1, 2, 5, 10];
  scoreChart.draw({
    x,
    y: { range, transform: compressScore, getTicks: () => tickValues.filter((value) => value < range[1]).map((value) => [value, String(value)]) },
    message: !values.length && "No scores in this range",
    createMarks: (scaleX, scaleY, height) => [
      createArea(listPoints(scores, scores.mean, scores.peak), scaleX, scaleY),
      createAnnotations(scaleX, height, true),
      Object.entries({ Alarm: 1, ...(trend.warning_score < 1 && { Warning: trend.warning_score }) }).map(([label, score]) => [
        createSvg("path", { class: "limit", d: `M0,${scaleY(score)}H${scaleX(x.range[1])}` }),
        createSvg("text", { x: score < 1 ? 48 : 4, y: scaleY(score) - 3 }, label),
      ]),
      createLine([...listPoints(scores, scores.mean), null, ...recentPoints], scaleX, scaleY),
    ],
  });
}

function drawIndicator(x) {
  const column = trend.indicators.values[indicatorSelect.value], values = column.filter((value) => value != null);
  const range = values.length ? [Math.min(...values) - 1, Math.max(...values) + 1] : [-1, 1];
  indicatorChart.draw({
    x,
    y: { range, getTicks: () => computeTicks(range, 5) },
    message: !values.length && "No indicators in this range",
    createMarks: (scaleX, scaleY, height) =>
      [createAnnotations(scaleX, height, false), createLine(listPoints(trend.indicators, column), scaleX, scaleY)],
  });
}

function drawCharts() {
  getElement("trend-range").textContent = `${formatTime(getRange()[0])} – ${view.untilS ? formatTime(view.untilS) : "now"}`;
  for (const button of document.querySelectorAll("[data-span]")) {
    button.setAttribute("aria-pressed", !view.untilS && Number(button.dataset.span) === view.spanS);
  }
  renderChildren(getElement("exports"), ["scores", "indicators", "events", "health"].map((name) =>
    createLinkButton(`${formatLabel(name)} CSV`, buildUrl(`/api/export/${name}.csv`, { machine: machineId, ...getRangeQuery() }))));
  if (!trend) return;
  const x = { range: getRange(), getTicks: computeTimeTicks };
  drawScores(x);
  drawIndicator(x);
}

function setTrendError(message) {
  getElement("trend-error").textContent = message && `The trend is out of date. ${message}`;
  for (const { container } of [scoreChart, indicatorChart]) container.classList.toggle("stale", Boolean(message));
}

const [scoreChart, indicatorChart] = ["score-chart", "indicator-chart"].map((id) => {
  const chart = new Chart(getElement(id), describePosition);
  chart.addSelectionListener((start, end) => setView((end - start) * view.spanS, getTimeAt(end)));
  chart.container.addEventListener("keydown", (event) => {
    if (!(event.key in KEY_STEPS) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    stepView(event.key);
  });
  return chart;
});

indicatorSelect.append(...Object.entries(INDICATOR_LABELS).map(([name, label]) => new Option(label, name)));
indicatorSelect.addEventListener("change", drawCharts);
getElement("trend").addEventListener("click", ({ target: { dataset } }) => {
  if (dataset.span) setView(Number(dataset.span), null);
  if (dataset.step) stepView(dataset.step);
});

watchMachines(({ machines }) => {
  const machine = machines.find(({ id }) => id === machineId), timeS = getBoxTime();
  if (timeS - livePoints.at(-1)?.[0] > MAX_LIVE_GAP_S) livePoints.push(null);
  livePoints = [...livePoints.slice(-MAX_LIVE_POINTS), [timeS, machine?.state === "off" ? null : machine?.score]];
  if (!view.untilS && view.spanS <= 3600) drawCharts();
  // The first request waits for the box's time.
  refreshTrend ??= startPolling({
    load: () => requestJson(`${getMachinePath(machineId)}/trend`, {
      query: { ...getRangeQuery(), points: Math.min(1000, Math.max(200, Math.round(scoreChart.width / 2))) },
    }),
    render(latest) {
      trend = latest;
      setTrendError("");
      drawCharts();
    },
    renderError: (error) => setTrendError(error.message),
    intervalMs: 20000,
  });
});
