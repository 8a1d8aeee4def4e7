"""The `edge-asd` command line: the entry point and its command table."""

import os
from typing import Any

import click

from edge_asd.cli.group import CommandEntry, LazyGroup

COMMANDS = {
    "acknowledge": CommandEntry("edge_asd.cli.alarms:acknowledge_event", "Acknowledge an event."),
    "bank": CommandEntry("edge_asd.cli.bank:manage_banks", "List, undo, export and import bank versions."),
    "devices": CommandEntry("edge_asd.cli.devices:show_devices", "List the available capture devices."),
    "events": CommandEntry("edge_asd.cli.events:list_events", "List the most recent events."),
    "export": CommandEntry("edge_asd.cli.export:export_history", "Write the history as CSV, or a clip."),
    "mark": CommandEntry("edge_asd.cli.alarms:mark_event", "Label an event as normal or as a fault."),
    "resolve": CommandEntry("edge_asd.cli.alarms:resolve_event", "Close an event with its cause and action."),
    "run": CommandEntry("edge_asd.cli.run:run_daemon", "Monitor the machines and publish their alarms."),
    "schemas": CommandEntry("edge_asd.cli.schemas:write_schemas", "Print the MQTT payloads' JSON Schemas."),
    "shelve": CommandEntry("edge_asd.cli.alarms:shelve_alarm", "Suppress alarms for a duration."),
    "status": CommandEntry("edge_asd.cli.status:show_status", "Show the status of every machine."),
    "tags": CommandEntry("edge_asd.cli.tags:write_tags", "Write the tag list as CSV."),
    "test-alarm": CommandEntry("edge_asd.cli.alarms:raise_test_alarm", "Raise an alarm flagged as a test."),
    "watch": CommandEntry("edge_asd.cli.watch:watch_fleet", "Show all machines on the broker, live."),
}


class _RuntimeGroup(LazyGroup):
    def invoke(self, ctx: click.Context) -> Any:
        # The matrices are small, so one BLAS thread per core costs more than it saves. OpenBLAS reads this
        # variable when the command module imports NumPy, which precedes the group's callback.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        return super().invoke(ctx)


@click.group(cls=_RuntimeGroup, commands=COMMANDS, plugin_group="edge_asd.commands")
@click.version_option(package_name="edge-asd")
def main() -> None:
    """Acoustic anomaly detection for machine condition monitoring."""
