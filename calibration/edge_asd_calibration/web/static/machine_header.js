// What the condition and commissioning pages share.
import { getEventPath, getMachinePath, requestJson, startPolling } from "./api.js";
import { createCommandButton, createShelveButton } from "./commands.js";
import { createElement, createLinkButton, createMutedText, getElement, renderChildren } from "./dom.js";
import { formatLabel, formatTime, joinParts } from "./format.js";
import { createBadge, getMachineName, watchMachines } from "./shell.js";

/** Return the reason for the machine's state, and whatever that state outranks. */
export const describeMachine = ({ reason, alarm, health }) => joinParts(
  formatLabel(reason),
  health && health.status !== "ok" && health.reason !== reason && `Monitor: ${health.reason}`,
  alarm?.event_id && alarm.acknowledged && `Acknowledged by ${alarm.acknowledged_by ?? "an operator"}`,
  alarm?.shelved_until && `Shelved until ${formatTime(alarm.shelved_until)}`,
  alarm?.shadow && "Shadow mode: no alarm is raised");

export function createEventButtons({ alarm }) {
  const eventId = alarm?.event_id ?? alarm?.unacknowledged_event_id;
  return eventId && [
    createLinkButton("Review", getEventPath(eventId)),
    alarm.unacknowledged_event_id && createCommandButton("Acknowledge", "acknowledge", alarm.unacknowledged_event_id, { isPrimary: true }),
  ];
}

/** Keep the page header current, and pass each status of the machine to `listener`. */
export function watchMachine(machineId, listener) {
  watchMachines(({ machines, daemon }) => {
    const machine = machines.find(({ id }) => id === machineId) ??
      { id: machineId, attention: "no_data", reason: daemon.error ?? "The service does not monitor this machine.", stale: true };
    renderChildren(getElement("machine-header"),
      createElement("div", null,
        createElement("div", { class: "toolbar" }, createElement("h1", null, getMachineName(machine)), createBadge(machine.attention)),
        createMutedText(joinParts(machine.display_name && machine.id, machine.location, describeMachine(machine)))),
      createElement("div", { class: "toolbar" }, createEventButtons(machine), !machine.stale && createShelveButton(machine)));
    listener?.(machine);
  });
}

/** Pass each response of /live to `render`. A failed request is passed as stale data. */
export function watchLiveAudio(machineId, render) {
  const renderError = (error) => render({ stale: true, error: error?.message, levels: [], checks: [], spectrum: null });
  const load = () => requestJson(`${getMachinePath(machineId)}/live`, { timeoutMs: 5000 });
  startPolling({ load, render, renderError, intervalMs: 1000 });
  document.addEventListener("visibilitychange", () => renderError(null));
}

export const createStaleNotice = ({ error }) => (error ? [createBadge("no_data"), " ", error] : "Waiting for audio…");
