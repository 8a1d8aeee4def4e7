import { getMachinePath, requestJson, startPolling } from "./api.js";
import { compressScore, createArea, createLine, createScale } from "./chart.js";
import { createElement, createGauge, createMutedText, createPlaceholder, createSvg, getElement, renderChildren } from "./dom.js";
import { formatCount, formatNumber, joinParts } from "./format.js";
import { createEventButtons, describeMachine } from "./machine_header.js";
import { createBadge, getMachineName, needsAttention, watchMachines } from "./shell.js";
import { watchRecentEvents } from "./tables.js";

const GAUGE_MAX_SCORE = 1.5;
const filterInput = getElement("machine-filter");
let overview = null, sparklines = new Map();

function createSparkline(scores = []) {
  const scaleX = createScale([0, 59], [0, 300]);
  const scaleY = createScale([0, Math.max(1.2, ...scores)], [56, 0], compressScore);
  const points = scores.map((score, index) => (score == null ? null : [index, Math.max(0, score), 0]));
  return createSvg("svg", { class: "sparkline", viewBox: "0 0 300 56", preserveAspectRatio: "none", role: "img", "aria-label": "Peak score over the last hour" },
    createArea(points, scaleX, scaleY),
    createSvg("path", { class: "limit", d: `M0,${scaleY(1)}H300` }),
    createLine(points, scaleX, scaleY));
}

function createCard(machine) {
  const score = machine.state === "off" ? null : machine.score;
  const buttons = createEventButtons(machine);
  return createElement("article", { class: `card ${machine.attention}`, "data-key": machine.id },
    createElement("header", null,
      createElement("h2", null, createElement("a", { href: getMachinePath(machine.id) }, getMachineName(machine))),
      createMutedText(machine.location || machine.id),
      createBadge(machine.attention)),
    createElement("p", null,
      createElement("span", { class: "score" }, formatNumber(score)),
      createElement("span", { class: "muted" }, " score · alarm at 1")),
    createGauge((score ?? 0) / GAUGE_MAX_SCORE, 1 / GAUGE_MAX_SCORE),
    createSparkline(machine.stale ? [] : sparklines.get(machine.id)),
    createElement("p", { class: !needsAttention(machine) && "muted" }, describeMachine(machine)),
    buttons && createElement("div", { class: "toolbar" }, buttons));
}

function renderOverview() {
  if (!overview) return;
  const { machines, daemon } = overview, filterText = filterInput.value.trim().toLowerCase();
  const attentionCount = machines.filter(needsAttention).length;
  getElement("summary").textContent = joinParts(
    formatCount(machines.length, "machine"),
    daemon.running ? `${attentionCount || "none"} ${attentionCount > 1 ? "need" : "needs"} attention` : "no live data",
    "graphs show the last hour");
  const cards = machines
    .filter(({ id, display_name, location }) => joinParts(id, display_name, location).toLowerCase().includes(filterText))
    .map(createCard);
  renderChildren(getElement("machines"), cards.length ? cards : createPlaceholder("No machines to show."));
}

function setSparklines(scoresById) {
  sparklines = new Map(Object.entries(scoresById));
  renderOverview();
}

filterInput.addEventListener("input", renderOverview);
watchMachines((latest) => {
  overview = latest;
  renderOverview();
});
startPolling({ load: () => requestJson("/sparklines"), render: setSparklines, renderError: () => setSparklines({}), intervalMs: 60000 });
watchRecentEvents();
