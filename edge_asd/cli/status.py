"""`edge-asd status`. Imports no numeric library."""

import json
import sys
from dataclasses import replace
from typing import Any

import click
from rich.text import Text

from edge_asd.cli.options import config_options, get_machine_option, json_option
from edge_asd.cli.output import Cell, print_table
from edge_asd.cli.results import RESPONSE_TIMEOUT_S
from edge_asd.config.schema import Config
from edge_asd.control.client import get_status
from edge_asd.control.results import MachineStatus, StatusResult, serialize_result
from edge_asd.errors import DaemonNotRunningError, EdgeAsdError
from edge_asd.store.banks import BankStore, list_machine_ids
from edge_asd.store.versions import filter_by_kind

_STATE_COLORS = {"alarm": "red", "failure": "red", "normal": "green", "ok": "green"}


@click.command("status")
@json_option
@config_options(model=False)
def show_status(config: Config, as_json: bool) -> None:
    """Show the status of every machine. The exit status is 3 if the service is not running."""
    try:
        is_running, status = True, get_status(config.state_dir, timeout_s=RESPONSE_TIMEOUT_S)
    except DaemonNotRunningError:
        machine_ids = list_machine_ids(config)
        machines = {machine_id: _read_offline_status(config, machine_id) for machine_id in machine_ids}
        is_running, status = False, StatusResult(model=None, backend=None, broker=None, machines=machines)
    if selected_id := get_machine_option():
        if selected_id not in status.machines:
            raise EdgeAsdError(
                f"--machine {selected_id!r} is unknown to the service. It has: {', '.join(status.machines)}."
            )
        status = replace(status, machines={selected_id: status.machines[selected_id]})
    if as_json:
        click.echo(json.dumps({"running": is_running, **serialize_result(status)}))
    else:
        click.echo(_format_heading(status) if is_running else f"No service runs on {config.state_dir}.")
        rows = [_format_row(machine_id, machine) for machine_id, machine in status.machines.items()]
        print_table([("MACHINE", "STATE", "SCORE", "ALARM", "BANK", "HEALTH"), *rows])
    sys.exit(0 if is_running else DaemonNotRunningError.exit_code)


def _read_offline_status(config: Config, machine_id: str) -> MachineStatus:
    """Report a failure instead of the last stored health, which is stale while the daemon is stopped."""
    bank_version, reason = None, "the service is not running"
    try:
        version = BankStore(config.state_dir, machine_id).read_current_version()
        bank_version = version.number if filter_by_kind(version.recordings, "normal") else None
        reason += "" if bank_version else "; not calibrated"
    except EdgeAsdError as error:
        reason += f"; {error}"
    labels = config.get_labels(machine_id)
    health = {"ok": False, "status": "failure", "reason": reason}
    return MachineStatus(
        state="unknown",
        health=health,
        bank=bank_version,
        display_name=labels.get("display_name"),
        location=labels.get("location"),
    )


def _format_heading(status: StatusResult) -> str:
    model = f"Model {status.model} on {status.backend}" if status.model else "The model is loading"
    broker = {None: "no broker", True: "broker connected", False: "broker NOT connected"}[status.broker]
    warning = f"\nWarning: {status.backend_warning}" if status.backend_warning else ""
    return f"{model}, {broker}.{warning}"


def _format_row(machine_id: str, machine: MachineStatus) -> tuple[Cell, ...]:
    score = "-" if machine.score is None else f"{machine.score:.2f}"
    bank = f"{machine.bank}{', provisional' if machine.provisional else ''}" if machine.bank else "-"
    health = machine.health or {"ok": False, "status": "function_check", "reason": "starting"}
    health_cell = _style_state(health["status"], "" if health["ok"] else f": {health['reason']}")
    labels = ", ".join(filter(None, (machine.display_name, machine.location)))
    name = f"{machine_id} ({labels})" if labels else machine_id
    return name, machine.state, score, _format_alarm(machine.alarm), bank, health_cell


def _format_alarm(alarm: dict[str, Any] | None) -> Cell:
    if not alarm:
        return "-"
    details = [f" {alarm['event_id']}" if alarm["event_id"] else ""]
    details += [flag for flag in ("test", "acknowledged", "shadow") if alarm[flag]]
    if alarm.get("state") == "suppressed_by_design":
        details.append("suppressed since the machine stopped")
    if not alarm["event_id"] and (event_id := alarm.get("unacknowledged_event_id")):
        details.append(f"{event_id} has cleared and awaits acknowledgement")
    if alarm.get("description"):
        details.append(alarm["description"])
    if alarm["resembles"]:
        details.append(f"like {alarm['resembles']}")
    if shelved_until := alarm["shelved_until"]:
        details.append(f"shelved until {shelved_until[:16].replace('T', ' ')} UTC")
    return _style_state(alarm["level"], ", ".join(details))


def _style_state(state: str, suffix: str) -> Text:
    """Return an alarm level or health status in its colour, followed by an unstyled `suffix`."""
    return Text.assemble((state.replace("_", " "), _STATE_COLORS.get(state, "yellow")), suffix)
