import { buildUrl, requestJson, startPolling } from "./api.js";
import { createLinkButton, createPlaceholder, getElement, renderChildren } from "./dom.js";
import { formatCount } from "./format.js";
import { getMachineName, watchMachines } from "./shell.js";
import { createEventTable } from "./tables.js";

const PAGE_SIZE = 50;
const SEARCH_DELAY_MS = 250;
const form = getElement("filters"), pageQuery = new URLSearchParams(location.search);
let offset = Math.max(0, parseInt(pageQuery.get("offset")) || 0), inputTimer;

function addMachineOption(id, label) {
  const select = form.elements.machine;
  const option = [...select.options].find(({ value }) => value === id) ?? select.appendChild(new Option(label, id));
  if (option.textContent !== label) option.textContent = label;
}

function readQuery() {
  const { from, to, ...filters } = Object.fromEntries(new FormData(form));
  const convertDate = (date, time) => date && new Date(`${date}T${time}`).toJSON();
  return { ...filters, since: convertDate(from, "00:00"), until: convertDate(to, "23:59:59.999") };
}

function renderEvents({ total, events }) {
  const shownRange = total > events.length && events.length ? `${offset + 1}–${offset + events.length} of ` : "";
  renderChildren(getElement("summary"), shownRange + formatCount(total, "event"));
  renderChildren(getElement("events"), createEventTable(events, "No events match these filters."));
  getElement("newer").disabled = offset === 0;
  getElement("older").disabled = offset + PAGE_SIZE >= total;
  getElement("older").parentElement.hidden = !offset && total <= PAGE_SIZE;
  const query = readQuery(), { machine, since, until } = query;
  const actionsLink = createLinkButton("Audit trail CSV", buildUrl("/api/export/actions.csv", { machine, since, until }));
  renderChildren(getElement("exports"),
    createLinkButton("Events CSV", buildUrl("/api/export/events.csv", query)),
    Object.assign(actionsLink, { title: "All actions of the selected machine and dates" }));
}

function showPage(newOffset) {
  offset = Math.max(0, newOffset);
  history.replaceState(null, "", buildUrl("/events", { ...Object.fromEntries(new FormData(form)), offset: offset || null }));
  refreshEvents();
}

if (pageQuery.get("machine")) addMachineOption(pageQuery.get("machine"), pageQuery.get("machine"));
for (const field of form.elements) field.value = pageQuery.get(field.name) ?? "";
watchMachines(({ machines }) => {
  for (const machine of [...machines].sort((a, b) => getMachineName(a).localeCompare(getMachineName(b)))) {
    addMachineOption(machine.id, getMachineName(machine));
  }
});
const refreshEvents = startPolling({
  load: () => requestJson("/events", { query: { ...readQuery(), limit: PAGE_SIZE, offset } }),
  render: renderEvents,
  renderError(error) {
    renderChildren(getElement("summary"), "The events could not be loaded.");
    renderChildren(getElement("events"), createPlaceholder(error.message));
  },
  intervalMs: 5000,
});
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  clearTimeout(inputTimer);
  inputTimer = setTimeout(() => showPage(0), SEARCH_DELAY_MS);
});
getElement("newer").addEventListener("click", () => showPage(offset - PAGE_SIZE));
getElement("older").addEventListener("click", () => showPage(offset + PAGE_SIZE));
