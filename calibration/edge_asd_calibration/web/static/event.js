import { buildUrl, getEventPath, getMachinePath, hasRole, requestJson, startPolling } from "./api.js";
import { createCommandButton, createShelveButton } from "./commands.js";
import { createElement, createFacts, createLinkButton, createMutedText, createPlaceholder, createTable, getElement, renderChildren } from "./dom.js";
import { formatBand, formatChange, formatFrequency, formatLabel, formatNumber, formatTime, joinParts, parseTime } from "./format.js";
import { watchJobs } from "./jobs.js";
import { createPlayer } from "./player.js";
import { watchMachines } from "./shell.js";
import { createActionTable, createEventBadge, describeEventStatus, formatEventDuration } from "./tables.js";

const eventPath = getEventPath(document.body.dataset.event);
let details = null, machines = [], loadedClipKey;

function renderHeader() {
  if (!details) return;
  const { event, clip, can_undo } = details;
  const machine = machines.find(({ id }) => id === event.machine);
  const startS = parseTime(event.start), spanS = Math.max(3600, 3 * (parseTime(event.end ?? event.time) - startS));
  const trendUrl = buildUrl(getMachinePath(event.machine), { span: Math.round(spanS), until: event.end && Math.round(startS + (2 * spanS) / 3) });
  renderChildren(getElement("event-header"),
    createElement("div", null,
      createElement("div", { class: "toolbar" }, createElement("h1", null, machine?.display_name || event.display_name || event.machine), createEventBadge(event)),
      createMutedText(joinParts(machine?.location ?? event.location, formatTime(event.start), describeEventStatus(event)))),
    createElement("div", { class: "toolbar" },
      createLinkButton("Trend", trendUrl),
      event.awaits_acknowledgement && createCommandButton("Acknowledge", "acknowledge", event.id, { isPrimary: true }),
      machine && createShelveButton(machine),
      clip && !event.test && createCommandButton("Mark…", "mark", event.id),
      can_undo && createCommandButton("Undo mark", "undo", event.machine),
      createCommandButton("Resolve…", "resolve", event.id)));
}

function renderDiagnosis({ description, findings }) {
  const rows = findings.map((finding) => [
    createElement("strong", null, `${formatLabel(finding.kind)}, ${finding.direction}`),
    finding.frequency_hz != null && formatFrequency(finding.frequency_hz),
    formatBand(finding.band_hz),
    finding.change_percent == null ? formatChange(finding.change_db) : `${formatNumber(finding.change_percent, 1)} %`,
    finding.ambient ? "Also at the far microphone" : "Close microphone",
  ]);
  renderChildren(getElement("diagnosis"),
    createElement("p", { class: "lead" }, formatLabel(description)),
    rows.length > 0 && createTable(["Finding", "Frequency or rate", "Band:", "Change:", "Heard at"], rows));
}

function renderFacts(event) {
  const describeAction = (user, time) => time && joinParts(user, formatTime(time));
  renderChildren(getElement("details"), createFacts({
    Start: formatTime(event.start),
    End: event.end ? `${formatTime(event.end)} (${formatEventDuration(event)})` : "Still open",
    "Peak score": formatNumber(event.peak_score),
    Pattern: formatLabel(event.pattern),
    "Level change": event.level_change_db != null && formatChange(event.level_change_db),
    "Changed bands": [...new Set(event.bands_hz.map(formatBand))].join(", "),
    Resembles: event.resembles,
    Acknowledged: describeAction(event.acknowledged_by, event.acknowledged_at),
    Shelved: describeAction(event.shelved_by, event.shelved_at),
    Marked: event.mark && joinParts(formatLabel(event.mark), describeAction(event.marked_by, event.marked_at)),
    Note: event.note,
    Resolved: describeAction(event.resolved_by, event.resolved_at),
    "Root cause": event.root_cause,
    Action: event.action && formatLabel(event.action),
    "Resolution note": event.resolution_note,
    Id: event.id,
  }));
}

async function loadComparison({ event, clip, nearest_normal }) {
  const container = getElement("comparison");
  const showMessage = (text) => container.replaceChildren(createPlaceholder(text));
  if (!hasRole("operator")) return showMessage("Audio and spectrograms need the operator role.");
  if (!clip) return showMessage(event.end ? "This event has no stored clip." : "No clip is stored yet.");
  renderChildren(getElement("downloads"), ["flac", "wav"].map((format) =>
    createLinkButton(`Download ${format.toUpperCase()}`, buildUrl(`/api${eventPath}/clip`, { format }))));
  if (!container.querySelector("audio")) showMessage("Loading the audio…");
  try {
    const comparison = await requestJson(`${eventPath}/comparison`);
    container.replaceChildren(
      createPlayer("This event", comparison.bands.length > 0 && "Brackets mark the changed bands", comparison.event, comparison),
      comparison.normal ? createPlayer("Nearest normal", nearest_normal, comparison.normal, comparison)
        : createElement("div", null, createPlaceholder("The bank has no normal audio to compare.")));
  } catch (error) {
    showMessage(error.message);
    loadedClipKey = null;
  }
}

function renderEvent(latest) {
  if (!details) watchJobs(latest.event.machine, (job) => ["mark", "undo"].includes(job.command) && (!job.ended || parseTime(job.ended) >= firstJobTimeS));
  details = latest;
  getElement("event-error").textContent = "";
  renderHeader();
  renderDiagnosis(details.event);
  renderFacts(details.event);
  renderChildren(getElement("actions"), createActionTable(details.actions));
  const clipKey = JSON.stringify(details.clip);
  if (clipKey !== loadedClipKey && [...document.querySelectorAll("audio")].every((audio) => audio.paused)) {
    loadedClipKey = clipKey;
    loadComparison(details);
  }
}

// Jobs that ended before the page was opened may belong to another event.
let firstJobTimeS = Infinity;
watchMachines((overview) => {
  machines = overview.machines;
  if (overview.time) firstJobTimeS = Math.min(firstJobTimeS, parseTime(overview.time));
  renderHeader();
});
startPolling({
  load: () => requestJson(eventPath),
  render: renderEvent,
  renderError: (error) => (getElement("event-error").textContent = `This page is out of date. ${error.message}`),
  intervalMs: 3000,
});
