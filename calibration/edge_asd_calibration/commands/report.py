"""`edge-asd report`."""

import json
from pathlib import Path

import click

from edge_asd.cli.options import config_options, get_machine_option, json_option, time_range_options
from edge_asd.config.schema import Config
from edge_asd_calibration.commands.options import ReportPath
from edge_asd_calibration.report.history import write_history_report


@click.command("report")
@click.option(
    "--out", "output_path", required=True, type=ReportPath(), metavar="FILE", help="The HTML file to write."
)
@time_range_options
@click.option(
    "--clips",
    "max_clips",
    default=200,
    show_default=True,
    type=click.IntRange(0),
    metavar="N",
    help="Embed audio and spectrograms for the newest N events with evidence. 0 excludes all audio.",
)
@json_option
@config_options()
def write_report(
    config: Config, output_path: Path, since: float | None, until: float | None, max_clips: int, as_json: bool
) -> None:
    """Write the history as one HTML file that opens offline.

    It shows the score trend, condition indicators, repairs, health and calibration per machine, and compares
    event audio with normal audio. By default it covers all stored history of all machines.
    """
    counts = write_history_report(output_path, config, get_machine_option(), since, until, max_clips)
    if as_json:
        click.echo(json.dumps({"file": str(output_path), **counts}))
    else:
        counts_text = ", ".join(f"{name} {count}" for name, count in counts.items())
        click.echo(f"Wrote {click.format_filename(output_path)}: {counts_text}")
