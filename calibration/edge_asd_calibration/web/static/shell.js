// The parts of every page: the plant's status, the stale-data banner, notifications and sign-out.
import { requestJson, startPolling } from "./api.js";
import { createElement, getElement, renderChildren } from "./dom.js";
import { formatLabel, formatTime, parseTime } from "./format.js";

const POLL_INTERVAL_MS = 2000;
const STALE_AFTER_MS = 8000;
const TOAST_DURATION_MS = 10000;
const ATTENTION_LABELS = { failure: "Sensor failure", off: "Stopped", maintenance_required: "Maintenance", out_of_specification: "Out of spec" };
const pageTitle = document.title;
const listeners = [];
let overview = null, receivedMs = Date.now(), clockOffsetS = 0, toastTimer;

const getAttentionLabel = (attention) => ATTENTION_LABELS[attention] ?? formatLabel(attention.replaceAll("_", " "));
export const needsAttention = (machine) => !["normal", "off"].includes(machine.attention);
export const createBadge = (state, label = getAttentionLabel(state)) => createElement("span", { class: `badge ${state}` }, label);
export const getMachineName = (machine) => machine.display_name || machine.id;
/** Return the box's time in Unix seconds. On an offline network it can differ from the browser's. */
export const getBoxTime = () => Date.now() / 1000 + clockOffsetS;

/** Call `listener` with each response of /api/machines, or with a stale copy while none arrives. */
export function watchMachines(listener) {
  listeners.push(listener);
  if (overview) listener(overview);
}

export function showToast(text, isError = false) {
  const toast = Object.assign(getElement("toast"), { textContent: text, className: isError ? "alarm" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), TOAST_DURATION_MS);
}

function publishOverview(latest) {
  overview = latest;
  const { daemon, machines } = overview;
  const banners = [
    ["no_data", !daemon.running && `No live data. ${daemon.error}`],
    ["warning", daemon.broker === false && "The MQTT broker is disconnected, so alarms do not reach its subscribers."],
    ["maintenance_required", daemon.backend_warning],
  ];
  renderChildren(getElement("banners"),
    banners.map(([state, text]) => text && createElement("p", { class: `banner ${state}` }, text)));
  const counts = new Map();
  for (const { attention } of machines.filter(needsAttention)) counts.set(attention, (counts.get(attention) ?? 0) + 1);
  const badges = [...counts].map(([attention, count]) => createBadge(attention, `${getAttentionLabel(attention)}: ${count}`));
  renderChildren(getElement("plant-status"), badges);
  getElement("plant-status").hidden = !badges.length;
  document.title = badges.length ? `(${badges[0].textContent}) ${pageTitle}` : pageTitle;
  for (const listener of listeners) listener(overview);
}

function publishStaleOverview(reason) {
  const machines = (overview?.machines ?? []).map(({ id, display_name, location }) =>
    ({ id, display_name, location, attention: "no_data", reason, stale: true }));
  const error = `${reason} Last update: ${formatTime(receivedMs / 1000)}.`;
  publishOverview({ daemon: { running: false, error }, machines });
}

function checkDataAge() {
  const isOverdue = !document.hidden && Date.now() - receivedMs > STALE_AFTER_MS;
  if (isOverdue && overview?.daemon.running) publishStaleOverview("The status is out of date.");
}

startPolling({
  load: () => requestJson("/machines", { timeoutMs: STALE_AFTER_MS }),
  render(latest) {
    receivedMs = Date.now();
    clockOffsetS = parseTime(latest.time) - receivedMs / 1000;
    publishOverview(latest);
  },
  renderError: (error) => publishStaleOverview(error.message),
  intervalMs: POLL_INTERVAL_MS,
  pollsWhenHidden: true,
});
// A phone that wakes up shows the old page until its first request completes.
setInterval(checkDataAge, 1000);
document.addEventListener("visibilitychange", checkDataAge);

getElement("sign-out").addEventListener("click", () =>
  requestJson("/session", { method: "DELETE" }).then(() => location.assign("/login"), (error) => showToast(error.message, true)));
