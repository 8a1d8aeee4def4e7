// The progress and result of a machine's latest bank change.
import { refreshAll, requestJson, startPolling } from "./api.js";
import { createCommandButton } from "./commands.js";
import { createElement, createMutedText, getElement, renderChildren } from "./dom.js";
import { formatDuration, formatLabel, formatTime, joinParts } from "./format.js";

const JOB_LABELS = { calibrate: "Calibration", exclude: "Segment change", forget: "Removal", revert: "Restore" };

function createJobNotice(job) {
  const { reason, notes = [], problems = [] } = job.result ?? {};
  const progress = job.total_s > 0 && `${formatDuration(job.completed_s)} of ${formatDuration(job.total_s)}`;
  return createElement("div", { class: `notice ${job.error || problems.length ? "warning" : ""}` },
    createElement("strong", { role: "status" }, `${JOB_LABELS[job.command] ?? formatLabel(job.command)} ${job.state}`),
    createMutedText(joinParts(job.by, formatTime(job.started))),
    job.state === "running" && [
      createElement("progress", { "aria-label": "Progress", max: job.total_s || null, value: progress && job.completed_s }),
      createElement("p", null, joinParts(formatLabel(job.stage), progress, job.note)),
      job.cancel_requested ? "Cancelling…" : createCommandButton("Cancel", "cancel", job.id),
    ],
    [job.error, reason, ...problems, ...notes].map((text) => text && createElement("p", null, text)));
}

export function watchJobs(machineId, isRelevant = () => true) {
  let previousState;
  startPolling({
    load: () => requestJson("/jobs", { query: { machine: machineId } }),
    render([job]) {
      renderChildren(getElement("job"), job && isRelevant(job) && createJobNotice(job));
      const state = job ? job.id + job.state : "", hasChanged = state !== (previousState ?? state);
      previousState = state;
      if (hasChanged) refreshAll();
    },
    renderError: (error) => renderChildren(getElement("job"), previousState && createMutedText(`Progress unknown. ${error.message}`)),
    intervalMs: 1500,
  });
}
