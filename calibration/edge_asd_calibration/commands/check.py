"""`edge-asd check`."""

import json
import sys
from collections.abc import Sequence

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from edge_asd.cli.options import config_options, json_option
from edge_asd.config.schema import Config
from edge_asd.monitor.microphones import MICROPHONE_ROLES, compute_levels_dbfs
from edge_asd_calibration.check.capture import MachineCapture
from edge_asd_calibration.check.runner import run_checks

_OUTCOME_COLORS = {"ok": "green", "warning": "yellow", "failed": "red"}
_METER_WIDTH, _METER_RANGE_DB = 30, 90


@click.command("check")
@click.option(
    "--seconds",
    "duration_s",
    type=click.IntRange(1, 300),
    default=10,
    metavar="N",
    help="The capture duration. Default: 10.",
)
@json_option
@config_options()
def check_installation(config: Config, duration_s: int, as_json: bool) -> None:
    """Test the microphones, the model and the broker.

    Run it while the machine runs; the service may be running too. It shows live levels, so tapping a
    microphone identifies its channel. The exit status is 1 if any check fails.
    """
    console = Console(stderr=True)
    with Live(console=console, transient=True, auto_refresh=False) as live:

        def update_meters(captures: Sequence[MachineCapture]) -> None:
            if console.is_terminal:
                live.update(Text(_format_meters(captures, duration_s), no_wrap=True), refresh=True)

        results = run_checks(config, duration_s, update_meters)
    passed = all(result.outcome != "failed" for result in results)
    if as_json:
        click.echo(json.dumps({"ok": passed, "checks": [result.to_json() for result in results]}))
    else:
        for result in results:
            outcome = click.style(f"{result.outcome:8}", _OUTCOME_COLORS[result.outcome])
            click.echo(f"{outcome}{result.subject}: {result.message}")
            if result.remedy:
                click.echo(f"{'':8}{result.remedy}")
    sys.exit(0 if passed else 1)


def _format_meters(captures: Sequence[MachineCapture], duration_s: int) -> str:
    lines = [f"Recording, {max(len(capture.chunks) for capture in captures)} of {duration_s} s"]
    id_width = max(len(capture.machine.id) for capture in captures)
    for capture in captures:
        for chunk in capture.chunks[-1:]:
            for role, level_dbfs in zip(MICROPHONE_ROLES, compute_levels_dbfs(chunk), strict=False):
                fraction = min(1, 1 + level_dbfs / _METER_RANGE_DB) if level_dbfs > -_METER_RANGE_DB else 0
                bar = ("#" * round(_METER_WIDTH * fraction)).ljust(_METER_WIDTH, ".")
                lines.append(f"{capture.machine.id:{id_width}}  {role:5} {bar} {level_dbfs:4.0f} dBFS")
    return "\n".join(lines)
