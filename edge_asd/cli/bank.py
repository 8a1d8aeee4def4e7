"""`edge-asd bank`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from edge_asd.banks.listing import list_fault_names, serialize_versions
from edge_asd.banks.results import read_spans
from edge_asd.cli.options import config_options, json_option
from edge_asd.cli.output import print_table
from edge_asd.cli.results import print_result, select_event_machine, submit_bank_command
from edge_asd.cli.segments import ClockTime, describe_spans
from edge_asd.config.schema import Config
from edge_asd.control import client
from edge_asd.control.requests import MAX_EVENT_ID_LENGTH
from edge_asd.errors import EdgeAsdError
from edge_asd.store.banks import BankStore, list_machine_ids
from edge_asd.store.versions import Recording, Version, sum_duration_s
from edge_asd.utils.files import atomic_write, chown_to_sudo_user
from edge_asd.utils.formatting import format_duration, format_timestamp
from edge_asd.utils.progress import report_audio_progress

_ARCHIVE_PATH = click.Path(path_type=Path, dir_okay=False, readable=False)
_SPAN_HELP = (
    "RECORDING is an ID or a file name. START and END are times in it, such as 7:30. "
    "`edge-asd bank segments` lists the intervals, and `edge-asd bank undo` reverts the change."
)
_RECORDING_HEADER = ("ID", "KIND", "LENGTH", "CHANNELS", "FROM")
_VERSION_HEADER = ("VERSION", "TIME", "NORMAL", "NOISE", "FAULTS", "CHANGE")


@click.group("bank")
def manage_banks() -> None:
    """List, undo, export and import bank versions."""


@manage_banks.command("list")
@click.option("--recordings", "show_recordings", is_flag=True, help="List the current version's recordings.")
@json_option
@config_options(model=False)
def list_versions(config: Config, show_recordings: bool, as_json: bool) -> None:
    """List the bank versions per machine. The last version is active."""
    stores = [BankStore(config.state_dir, machine_id) for machine_id in list_machine_ids(config)]
    versions_by_machine = {store.machine_id: store.list_versions() for store in stores}
    if as_json:
        click.echo(json.dumps({key: serialize_versions(value) for key, value in versions_by_machine.items()}))
    else:
        for machine_id, versions in versions_by_machine.items():
            if not versions:
                click.echo(f"{machine_id}: not calibrated in {config.state_dir}")
            elif show_recordings:
                click.echo(f"{machine_id}, version {versions[-1].number}:")
                print_table([_RECORDING_HEADER, *map(_format_recording_row, versions[-1].recordings)])
            else:
                click.echo(f"{machine_id}:")
                print_table([_VERSION_HEADER, *map(_format_version_row, versions)])
    for store in stores:
        store.read_current_version()  # Raises CorruptDataError if the active version is corrupt.


def _format_version_row(version: Version) -> tuple[str, ...]:
    durations_s = (sum_duration_s(version.recordings, "normal"), sum_duration_s(version.recordings, "noise"))
    return (
        str(version.number),
        format_timestamp(version.time),
        *(format_duration(duration_s) if duration_s else "-" for duration_s in durations_s),
        ", ".join(list_fault_names(version)) or "-",
        version.change,
    )


def _format_recording_row(recording: Recording) -> tuple[str, ...]:
    duration = format_duration(recording.duration_s)
    if recording.excluded:
        duration = f"{format_duration(recording.active_s)} of {duration}"
    return recording.id, recording.role, duration, str(recording.channels), recording.source


@manage_banks.command("undo")
@click.option("--to", "target_version", type=int, metavar="VERSION", help="Revert to this version.")
@json_option
@config_options()
def undo_change(config: Config, target_version: int | None, as_json: bool) -> None:
    """Revert the last change. Repeat to revert earlier changes."""
    print_result(submit_bank_command(config, "revert", to=target_version), as_json)


@manage_banks.command("forget")
@click.argument("selector", metavar="WHAT")
@json_option
@config_options()
def forget_recordings(config: Config, selector: str, as_json: bool) -> None:
    """Remove recordings. WHAT is a mode, a fault, an event, a file, a recording ID, or `noise`."""
    if selector.isprintable() and len(selector) <= MAX_EVENT_ID_LENGTH:
        config = select_event_machine(config, selector, is_required=False)
    print_result(submit_bank_command(config, "forget", what=selector), as_json)


@manage_banks.command("segments")
@json_option
@config_options(model=False)
def list_segments(config: Config, as_json: bool) -> None:
    """List where the normal audio changes, its outliers, and the excluded intervals."""
    machine_ids = list_machine_ids(config)
    machine_id = machine_ids[0] if len(machine_ids) == 1 else config.get_single_machine().id
    store = BankStore(config.state_dir, machine_id)
    version = store.read_current_version()
    if not sum_duration_s(version.recordings, "normal"):
        raise EdgeAsdError(f"{store.machine_id} is not calibrated in {config.state_dir}.")
    if "segments" not in (summary := store.read_fit_summary(version) or {}):
        raise EdgeAsdError(f"The bank of {store.machine_id} has no current fit. Run `edge-asd bank rebuild`.")
    spans = read_spans(summary, version.recordings)
    if as_json:
        segments, outliers, excluded = spans
        fields = {
            "segments": [asdict(segment) for segment in segments],
            "outliers": [asdict(outlier) for outlier in outliers],
            "excluded": [asdict(span) for span in excluded],
        }
        click.echo(json.dumps({"machine": store.machine_id, "version": version.number, **fields}))
    else:
        lines = "\n".join(describe_spans(*spans, store.machine_id))
        click.echo(lines or f"{store.machine_id}: the normal audio has no change point and no outlier.")


def _add_span_command(name: str, help_text: str) -> None:
    @manage_banks.command(name, help=f"{help_text}\n\n{_SPAN_HELP}")
    @click.argument("recording")
    @click.argument("start_s", metavar="START", type=ClockTime())
    @click.argument("end_s", metavar="END", type=ClockTime())
    @click.option("--through", "last_recording", metavar="RECORDING", help="END is in this later recording.")
    @json_option
    @config_options()
    def change_span(config: Config, as_json: bool, **arguments: Any) -> None:
        print_result(submit_bank_command(config, "exclude", include=name == "include", **arguments), as_json)


_add_span_command("exclude", "Leave an interval of the normal audio out of the calibration.")
_add_span_command("include", "Count an excluded interval or an outlier as normal.")


@manage_banks.command("rebuild")
@json_option
@config_options()
def rebuild_bank(config: Config, as_json: bool) -> None:
    """Refit the bank for this model now. The service does this automatically."""
    print_result(submit_bank_command(config, "rebuild"), as_json)


@manage_banks.command("export")
@click.argument("archive_path", type=_ARCHIVE_PATH, metavar="FILE")
@click.option(
    "--fault",
    "fault_names",
    multiple=True,
    metavar="NAME",
    help="Export only this fault, for other machines.",
)
@click.option("--force", is_flag=True, help="Overwrite FILE if it exists.")
@json_option
@config_options(model=False)
def export_banks(
    config: Config, archive_path: Path, fault_names: tuple[str, ...], force: bool, as_json: bool
) -> None:
    """Write every machine's reference audio to the zip archive FILE."""
    if archive_path.exists() and not (force and archive_path.is_file()):
        raise EdgeAsdError(
            f"{archive_path} exists. Use another name, or overwrite a regular file with --force."
        )
    with atomic_write(archive_path, 0o600) as archive_file:
        result = client.export_banks(config, fault_names, archive_file.write)
        chown_to_sudo_user(archive_file)
    reason = f"{result.reason} to {click.format_filename(archive_path)}"
    print_result(replace(result, file=str(archive_path), reason=reason), as_json)


@manage_banks.command("import")
@click.argument("archive_path", type=_ARCHIVE_PATH, metavar="FILE")
@click.option(
    "--from",
    "source_machine_id",
    metavar="ID",
    help="Import this machine of the archive, under the local ID.",
)
@json_option
@config_options()
def import_banks(config: Config, archive_path: Path, source_machine_id: str | None, as_json: bool) -> None:
    """Restore banks from an export, or add the faults that it contains."""
    from edge_asd.control.transfer import import_archive  # Defers NumPy, which `bank list` does not need.

    with report_audio_progress() as on_progress:
        result = import_archive(config, archive_path, source_machine_id, on_progress)
    print_result(result, as_json)
