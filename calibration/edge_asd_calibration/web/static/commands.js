// Runs the command of a <button data-command>, after its dialog `#COMMAND-dialog` if the page has one.
import { getEventPath, getMachinePath, hasRole, refreshAll, requestJson } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { formatLabel } from "./format.js";
import { showToast } from "./shell.js";

const EVENT_COMMANDS = ["acknowledge", "resolve", "mark"];
const ENGINEER_COMMANDS = ["revert", "forget", "segments", "cancel"];
const NUMERIC_FIELDS = ["duration_s", "minutes"];

/** `target` is the id of an event, job or machine. Returns false if the user's role is too low. */
export function createCommandButton(label, command, target, { body, subject, isPrimary } = {}) {
  return hasRole(ENGINEER_COMMANDS.includes(command) ? "engineer" : "operator") && createElement("button", {
    class: isPrimary && "primary",
    "data-command": command,
    "data-target": target,
    "data-body": body && JSON.stringify(body),
    "data-subject": subject,
  }, label);
}

export const createShelveButton = (machine) =>
  machine.alarm?.shelved_until
    ? createCommandButton("Unshelve", "unshelve", machine.id, { body: { duration_s: 0 } })
    : createCommandButton("Shelve…", "shelve", machine.id);

async function sendCommand({ command, target = document.body.dataset.machine, body = "{}" }, fields = {}) {
  if (command === "cancel") {
    await requestJson(`/jobs/${target}`, { method: "DELETE" });
  } else {
    const targetPath = (EVENT_COMMANDS.includes(command) ? getEventPath : getMachinePath)(target);
    const path = `${targetPath}/${command === "unshelve" ? "shelve" : command}`;
    const result = await requestJson(path, { method: "POST", body: { ...JSON.parse(body), ...fields } });
    showToast(result.reason ? formatLabel(result.reason) : "Started. It continues if you leave this page.");
  }
  refreshAll();
}

function readFields(form) {
  const readValue = ({ name, type, checked, value }) =>
    type === "checkbox" ? checked : NUMERIC_FIELDS.includes(name) ? Number(value) : value.trim();
  return Object.fromEntries([...form.querySelectorAll("[name]")].map((field) => [field.name, readValue(field)]));
}

/** Run `action` unless one is still pending on `element`. Disabling the element would drop the focus. */
async function runExclusively(element, action, showError) {
  if (element.isPending) return;
  element.isPending = true;
  await action().catch((error) => showError(error.message));
  element.isPending = false;
}

function openDialog(dialog, dataset) {
  const form = dialog.querySelector("form"), errorElement = form.querySelector(".error");
  errorElement.textContent = "";
  form.querySelector(".subject").textContent = dataset.subject ?? "";
  form.querySelector("[value=cancel]").onclick = () => dialog.close();
  form.onsubmit = (event) => {
    event.preventDefault();
    runExclusively(form, async () => {
      await sendCommand(dataset, readFields(form));
      dialog.close();
      form.reset();
    }, (message) => (errorElement.textContent = message));
  };
  dialog.showModal();
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-command]");
  if (!button) return;
  const dialog = getElement(`${button.dataset.command}-dialog`);
  if (dialog) openDialog(dialog, { ...button.dataset });
  else runExclusively(button, () => sendCommand(button.dataset), (message) => showToast(message, true));
});
