"""`edge-asd export`: the history as CSV, and an event's clip as an audio file."""

import sys
from pathlib import Path

import click

from edge_asd.cli.options import config_options, get_machine_option, time_range_options
from edge_asd.config.schema import Config
from edge_asd.control.history_export import TABLES, Table, encode_clip, require_clip, require_stored_machine
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import format_utc
from edge_asd.store.history import History
from edge_asd.utils.files import atomic_write, chown_to_sudo_user


@click.group("export")
def export_history() -> None:
    """Write the history as CSV, or the clip of an event as an audio file."""


def _validate_output_path(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.exists() and not (path.is_file() and path.suffix.lower() in suffixes):
        message = f"{path} exists. Expected a new file, or one ending in {' or '.join(suffixes)}."
        raise click.BadParameter(message, param_hint="--out")


def _write_file(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
        chown_to_sudo_user(file)


def _select_machine_ids(config: Config, history: History) -> list[str]:
    stored_ids, requested_id = history.list_machines(), get_machine_option()
    require_stored_machine(config.state_dir, stored_ids, requested_id, "history")
    return [requested_id] if requested_id else stored_ids


def _add_table_command(name: str, table: Table) -> None:
    @export_history.command(name, help=table.read_machine_rows.__doc__)
    @click.option(
        "--out",
        "output_path",
        type=click.Path(path_type=Path, dir_okay=False, readable=False, allow_dash=True),
        default="-",
        metavar="FILE",
        help="Default: standard output.",
    )
    @time_range_options
    @config_options(model=False)
    def write_table(config: Config, output_path: Path, since: float | None, until: float | None) -> None:
        if not (is_stdout := str(output_path) == "-"):
            _validate_output_path(output_path, (".csv",))
        history = History(config.state_dir)
        rows = table.read_rows(config, history, _select_machine_ids(config, history), since, until)
        if is_stdout:
            sys.stdout.buffer.write(table.encode_rows(rows))
        else:
            _write_file(output_path, table.encode_rows(rows))
            click.echo(f"Wrote {click.format_filename(output_path)}: rows {len(rows)}")


for _name, _table in TABLES.items():
    _add_table_command(_name, _table)


@export_history.command("clip")
@click.argument("event_id", metavar="EVENT")
@click.option(
    "--out",
    "output_path",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    metavar="FILE",
    help="A name ending in .flac or .wav. Default: EVENT.flac.",
)
@config_options(model=False, machine=False)
def write_clip(config: Config, event_id: str, output_path: Path | None) -> None:
    """Write the audio around the start of EVENT: 16 kHz, 24 bits, close microphone first.

    The audio can contain speech, so the file is not world-readable.
    """
    if output_path and output_path.suffix.lower() not in (".flac", ".wav"):
        raise click.BadParameter(f"{output_path} must end in .flac or .wav.", param_hint="--out")
    if not (event := History(config.state_dir).get_event(event_id)):
        raise EdgeAsdError(
            f"{config.state_dir} holds no event {event_id!r}", "`edge-asd events` lists the ids."
        )
    clip = require_clip(config.state_dir, event)
    output_path = output_path or Path(clip.path.name)
    _validate_output_path(output_path, (".flac", ".wav"))
    _write_file(output_path, encode_clip(clip, as_wav=output_path.suffix.lower() == ".wav"))
    name = click.format_filename(output_path)
    click.echo(f"Wrote {name}: {clip.duration_s:.0f} s from {format_utc(clip.start)}")
