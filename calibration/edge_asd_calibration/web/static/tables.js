import { getEventPath, requestJson, startPolling } from "./api.js";
import { createElement, createPlaceholder, createTable, getElement, renderChildren } from "./dom.js";
import { createTime, formatDuration, formatLabel, formatNumber, joinParts, parseTime } from "./format.js";
import { createBadge } from "./shell.js";

export const formatEventDuration = (event) => (event.end ? formatDuration(parseTime(event.end) - parseTime(event.start)) : "Open");

/** The badge is filled while the event is open or unacknowledged, and outlined afterwards. */
export function createEventBadge(event) {
  const isPast = event.end && !event.awaits_acknowledgement;
  return createBadge(`${event.level}${isPast ? " past" : ""}`, event.test ? "Test" : formatLabel(event.level));
}

export const describeEventStatus = (event) => joinParts(
  event.awaits_acknowledgement ? "Unacknowledged" : event.resolved_at ? "Resolved" : event.acknowledged && "Acknowledged",
  event.mark && `Marked ${event.mark}`,
  ...["shelved", "suppressed", "shadow", "replay"].filter((flag) => event[flag]).map(formatLabel),
) || (event.end ? "Cleared" : "Open");

export function createEventTable(events, emptyText) {
  const rows = events.map((event) => [
    createEventBadge(event),
    createElement("a", { href: getEventPath(event.id) }, createTime(event.start)),
    createElement("strong", null, event.display_name || event.machine),
    formatLabel(event.description),
    formatEventDuration(event),
    formatNumber(event.peak_score),
    describeEventStatus(event),
  ]);
  const headings = ["Level", "Start", "Machine", "Diagnosis", "Duration", "Peak:", "Status"];
  return createElement("div", { class: "event-table" }, createTable(headings, rows, emptyText, (index) => events[index].id));
}

export function watchRecentEvents(machineId) {
  startPolling({
    load: () => requestJson("/events", { query: { machine: machineId, limit: 6 } }),
    render: ({ events }) => renderChildren(getElement("events"), createEventTable(events, "No events so far.")),
    renderError: (error) => renderChildren(getElement("events"), createPlaceholder(error.message)),
    intervalMs: 5000,
  });
}

export const createActionTable = (actions) => createTable(
  ["Time", "Command", "By:", "Details"],
  actions.map(({ time, command, by, details }) =>
    [createTime(time), formatLabel(command.replaceAll("_", " ")), by, details]),
  "No actions so far.");
