import { getMachinePath, hasRole, requestJson, startPolling } from "./api.js";
import { createCommandButton } from "./commands.js";
import { createElement, createGauge, createMutedText, createTable, getElement, renderChildren } from "./dom.js";
import { createTime, formatCount, formatDuration, formatLabel, formatNumber, joinParts } from "./format.js";
import { watchJobs } from "./jobs.js";
import { createStaleNotice, watchLiveAudio, watchMachine } from "./machine_header.js";
import { createPlayer } from "./player.js";
import { createBadge, showToast } from "./shell.js";
import { createActionTable } from "./tables.js";

const METER_RANGE_DB = 90;
const CHECK_BADGES = { ok: ["normal", "OK"], warning: ["warning", "Warning"], failed: ["failure", "Failed"] };
const machineId = document.body.dataset.machine, machinePath = getMachinePath(machineId);

function renderMicrophones(live) {
  renderChildren(getElement("microphones"),
    live.stale && createElement("p", null, createStaleNotice(live)),
    live.levels.map(({ microphone, channel, rms_dbfs, peak_dbfs }) => createElement("div", null,
      createElement("div", { class: "level" },
        createElement("strong", null, `${formatLabel(microphone)} · channel ${channel}`),
        createMutedText(`${formatNumber(rms_dbfs, 1)} dBFS · peak ${formatNumber(peak_dbfs, 1)}`)),
      createGauge(1 + rms_dbfs / METER_RANGE_DB, 1 + peak_dbfs / METER_RANGE_DB))),
    live.checks.map(({ outcome, message, remedy }) => createElement("div", { class: "check" },
      createBadge(...CHECK_BADGES[outcome]), createElement("div", null, formatLabel(message), remedy && createMutedText(remedy)))));
}

const formatPosition = (timeS) => `${Math.floor(timeS / 60)}:${String(Math.floor(timeS % 60)).padStart(2, "0")}`;
const createForgetButton = (what, subject) => createCommandButton("Remove…", "forget", machineId, { body: { what }, subject });

function listSegmentCells({ reference, source, start_s, end_s, kind, kept, description }) {
  return [
    createBadge(kept && kind === "outlier" ? "warning" : kept ? "normal" : "normal past", kept ? "Kept" : "Dropped"),
    description,
    source,
    `${formatPosition(start_s)} – ${formatPosition(end_s)}`,
    createElement("div", { class: "toolbar end" },
      hasRole("operator") && createElement("button", { "data-reference": reference, "data-start": start_s, "data-title": description }, "Listen"),
      createCommandButton(kept ? "Drop" : "Keep", "segments", machineId, { body: { reference, start_s, end_s, keep: !kept } })),
  ];
}

function renderBank([{ versions, recordings, modes, segments }, actions]) {
  const active = versions.at(-1);
  const renderTable = (id, ...table) => renderChildren(getElement(id), createTable(...table));
  const alignRight = (child) => createElement("div", { class: "toolbar end" }, child);
  getElement("bank-error").textContent = "";
  getElement("bank-summary").textContent = active?.normal_s
    ? joinParts(`Bank version ${active.version}`, `${formatDuration(active.normal_s)} of normal sound`,
      `${formatDuration(active.noise_s)} of noise`, formatCount(active.faults.length, "known fault"))
    : "Not calibrated. Record the machine while it runs normally.";
  renderTable("segments", ["State", "Segment", "Recording", "Position", ""], segments.map(listSegmentCells), "No segments to review.");
  renderTable("modes", ["Mode", "Audio", ""], Object.entries(modes).map(([name, durationS]) =>
    [name, formatDuration(durationS), alignRight(createForgetButton(name, `Mode ${name}`))]), "No named modes. Name one when you calibrate.");
  renderTable("recordings", ["Kind", "Source", "Audio", ""], recordings.map(({ id, kind, label, source, duration_s }) =>
    [joinParts(formatLabel(kind), label), source, formatDuration(duration_s), alignRight(createForgetButton(id, `Recording ${source}`))]), "No recordings yet.");
  renderTable("versions", ["Version:", "Time", "Change", "Normal:", "Noise:", ""], [...versions].reverse().map((entry) => [
    entry.version, createTime(entry.time), entry.change, formatDuration(entry.normal_s), formatDuration(entry.noise_s),
    alignRight(entry === active ? createBadge("normal", "Active")
      : createCommandButton("Restore…", "revert", machineId, { body: { to: entry.version }, subject: `Version ${entry.version}: ${entry.change}` })),
  ]), "No versions yet.");
  renderChildren(getElement("actions"), createActionTable(actions));
}

getElement("segments").addEventListener("click", async ({ target: { dataset: { reference, start, title } } }) => {
  if (!reference) return;
  try {
    const excerpt = await requestJson(`${machinePath}/recordings/${encodeURIComponent(reference)}/excerpt`, { query: { start_s: start } });
    getElement("excerpt").replaceChildren(createPlayer(title, `from ${formatPosition(Number(start))}`, excerpt));
    getElement("excerpt-dialog").showModal();
  } catch (error) {
    showToast(error.message, true);
  }
});
getElement("excerpt-dialog").addEventListener("close", () => getElement("excerpt").replaceChildren());

watchMachine(machineId, ({ provisional }) => (getElement("provisional").hidden = !provisional));
watchLiveAudio(machineId, renderMicrophones);
watchJobs(machineId);
startPolling({
  load: () => Promise.all([requestJson(`${machinePath}/bank`), requestJson("/actions", { query: { machine: machineId, limit: 10 } })]),
  render: renderBank,
  renderError: (error) => (getElement("bank-error").textContent = `The bank could not be read. ${error.message}`),
  intervalMs: 15000,
});
