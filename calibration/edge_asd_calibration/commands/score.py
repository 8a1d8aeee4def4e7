"""`edge-asd score`."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click

from edge_asd.api import Listener, Window
from edge_asd.audio.files import find_audio
from edge_asd.cli.options import config_options, json_option
from edge_asd.config.schema import Config
from edge_asd.errors import InputError
from edge_asd.utils.formatting import format_clock
from edge_asd.utils.parallel import get_core_count, parallel_flat_map
from edge_asd_calibration.commands.options import report_option
from edge_asd_calibration.file_summary import FileSummary

_MAX_PATH_WIDTH = 60


@click.command("score")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(readable=False))
@json_option
@report_option
@config_options()
def score_recordings(config: Config, paths: tuple[str, ...], as_json: bool, report_path: Path | None) -> None:
    """Score recordings against the bank.

    PATH is a WAV, FLAC, OGG, MP3 or M4A file, or a directory of them. A score of 0 is typical and 1 is the
    alarm threshold. Files are scored independently, with the daemon's microphone checks, and no state is
    modified. --json prints one line per window.
    """
    listener, audio_paths = Listener.from_config(config), find_audio(paths)
    # Rows are printed as files finish, so this table has fixed column widths instead of using print_table.
    path_width = min(_MAX_PATH_WIDTH, max(4, *(len(str(path)) for path in audio_paths)))
    if not as_json:
        click.echo(f"{'FILE':{path_width}}   LENGTH  MEDIAN    PEAK  RESULT")
    summaries, errors = [], []
    max_workers = get_core_count(listener.model.backend)
    for result in parallel_flat_map(partial(_score_file, listener, as_json), audio_paths, max_workers):
        if isinstance(result, str):
            sys.stdout.write(result)
            continue
        sys.stdout.flush()
        if isinstance(result, InputError):
            errors.append(str(result))
            click.echo(f"Error: {result}", err=True)
            continue
        if not as_json:
            click.echo(_format_row(result, path_width))
        if report_path:
            summaries.append(result)
    if report_path:
        from edge_asd_calibration.report.scores import write_score_report  # Defers matplotlib.

        write_score_report(report_path, config, listener, summaries, errors)
    if errors:
        sys.exit(1)


def _score_file(listener: Listener, as_json: bool, path: Path) -> Iterator[str | FileSummary | InputError]:
    """Yield one JSON line per window if `as_json`, and then the file's summary or its error."""
    summary = FileSummary(path)
    try:
        for window in listener.score_file(path):
            summary.add_window(window)
            if as_json:
                yield _format_json_line(path, window)
        yield summary
    except InputError as error:
        yield error


def _format_json_line(path: Path, window: Window) -> str:
    fields = {
        "file": str(path),
        "start_s": window.start_s,
        "end_s": window.end_s,
        "score": round(window.score, 5) if window.scored else None,
        "alarm": window.alarm,
        "level": window.level,
        "off": window.off,
        "steady": window.steady,
        "view": window.view if window.scored else None,
        "bands_hz": window.bands_hz,
        "resembles": window.resembles,
        "sensor_fault": window.sensor_fault,
    }
    return json.dumps(fields) + "\n"


def _format_row(summary: FileSummary, path_width: int) -> str:
    scores = (
        f"{summary.median_score:7.2f} {summary.peak.score:7.2f}" if summary.peak else f"{'-':>7} {'-':>7}"
    )
    color = (
        "red" if summary.alarms else "yellow" if summary.exceeds_threshold or summary.sensor_faults else None
    )
    name, length = click.format_filename(summary.path), format_clock(summary.duration_s)
    return f"{name:{path_width}} {length:>8} {scores}  {click.style(summary.description, color)}"
