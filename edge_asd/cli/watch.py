"""`edge-asd watch`."""

import json
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import click
from rich.console import Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from edge_asd.cli.options import config_options, json_option
from edge_asd.cli.output import print_table
from edge_asd.config.schema import Config, MqttConfig
from edge_asd.errors import ConfigError
from edge_asd.publish.connection import BrokerError
from edge_asd.publish.fleet import FleetMonitor, FleetRow
from edge_asd.utils.formatting import format_timestamp

_REFRESH_INTERVAL_S = 1.0
_SCORE_WAIT_S = 1.5  # Scores are not retained, and are published once per second.
_MAX_CELL_LENGTH = 300
_HEADER = ("BOX", "MACHINE", "CONDITION", "SCORE", "DETAIL")
_CONDITION_COLORS = {
    "alarm": "red",
    "offline": "magenta",
    "unhealthy": "magenta",
    "warning": "yellow",
    "ok": "green",
}


@click.command("watch")
@config_options(state=False, machine=False, model=False)
@click.option("--host", help="The broker. Overrides mqtt.host.")
@click.option("--port", type=click.IntRange(1, 65535), help="Overrides mqtt.port.")
@click.option("--once", is_flag=True, help="Print all machines and exit. The default without a terminal.")
@json_option
def watch_fleet(config: Config, host: str | None, port: int | None, once: bool, as_json: bool) -> None:
    """Show all boxes and machines on the broker in a live table, sorted by severity."""
    mqtt = config.mqtt.model_copy(update={"host": host or config.mqtt.host, "port": port or config.mqtt.port})
    if not mqtt.host:
        raise ConfigError("mqtt.host is not set. Give --host, or a --config that sets mqtt.host.")
    if sys.stdout.isatty() and not (once or as_json):
        with suppress(KeyboardInterrupt):
            _show_live_table(mqtt)
        return
    with FleetMonitor(mqtt) as fleet:
        fleet.receive_messages(0)
        fleet.receive_messages(_SCORE_WAIT_S)
        rows = fleet.get_rows()
    if as_json:
        click.echo(json.dumps([_serialize_row(row) for row in rows]))
        return
    click.echo(_format_totals(rows, mqtt))
    if rows:
        print_table([_HEADER, *map(_format_cells, rows)])


def _show_live_table(mqtt: MqttConfig) -> None:
    # Constructed outside the retry loop: an invalid setting ends the command, but an outage does not.
    fleet: FleetMonitor | None = FleetMonitor(mqtt)
    with Live(screen=True, auto_refresh=False) as live:
        while True:
            try:
                with fleet or FleetMonitor(mqtt) as fleet:
                    fleet.receive_messages(0)
                    while True:
                        live.update(_render_screen(fleet.get_rows(), mqtt, live.console.height), refresh=True)
                        fleet.receive_messages(_REFRESH_INTERVAL_S)
            except BrokerError as error:
                fleet = None
                # Replaces the table, because stale rows would look current.
                live.update(Text(f"{error}\nTrying again.", "bold red"), refresh=True)
                time.sleep(2 * _REFRESH_INTERVAL_S)


def _render_screen(rows: list[FleetRow], mqtt: MqttConfig, line_count: int) -> Group:
    columns = [Column(name, no_wrap=True, max_width=24) for name in _HEADER[:-1]]
    table = Table(*columns, Column(_HEADER[-1], no_wrap=True, ratio=1), box=None, pad_edge=False, expand=True)
    visible_rows = rows[: max(1, line_count - 3)]
    for row in visible_rows:
        table.add_row(*map(Text, _format_cells(row)), style=_CONDITION_COLORS.get(row.condition))
    omitted_count = len(rows) - len(visible_rows)
    overflow = f"and {omitted_count} more, which --once lists. " if omitted_count else ""
    totals = Text(_format_totals(rows, mqtt), "bold", no_wrap=True)
    return Group(totals, table, Text(f"{overflow}Ctrl-C exits.", "dim"))


def _format_totals(rows: list[FleetRow], mqtt: MqttConfig) -> str:
    if not rows:
        return (
            f"No box has published to this broker, or this user has no read access to {mqtt.topic_prefix}/#."
        )
    counts = ", ".join(f"{count} {name}" for name, count in Counter(row.condition for row in rows).items())
    return f"Boxes: {len({row.box for row in rows})}, machines: {len(rows)} ({counts})"


def _format_cells(row: FleetRow) -> tuple[str, ...]:
    alarm, health = row.alarm, row.health
    details = []
    if alarm and alarm.active:
        since = f" since {format_timestamp(alarm.since)}" if alarm.since else ""
        details.append(f"{'' if row.online else 'was in '}{'test ' * alarm.test}alarm{since}")
        if alarm.acknowledged:
            details.append("acknowledged")
        if alarm.description:
            details.append(alarm.description)
        elif alarm.resembles:
            details.append(f"resembles {alarm.resembles}")
    elif alarm and alarm.state == "suppressed_by_design":
        details.append("open event, suppressed since the machine stopped")
    elif alarm and alarm.state == "returned_unacknowledged":
        details.append("cleared event awaits acknowledgement")
    if row.online and not (health and health.ok):
        details.append(health.reason if health else "no health has been published")
    if health and health.replay:
        details.append("replay")
    score = "" if row.score is None else f"{row.score:5.2f}"
    return tuple(map(_sanitize_cell, (row.box, row.machine, row.condition, score, ", ".join(details))))


def _sanitize_cell(text: str) -> str:
    """Any broker client can publish `text`, so terminal escape sequences must not pass through."""
    return "".join(character if character.isprintable() else " " for character in text[:_MAX_CELL_LENGTH])


def _serialize_row(row: FleetRow) -> dict[str, Any]:
    payloads = {"alarm": row.alarm, "health": row.health}
    return row._asdict() | {
        name: payload and json.loads(payload.to_bytes()) for name, payload in payloads.items()
    }
