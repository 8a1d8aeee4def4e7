"""Submits a command for one machine and formats its result. Imports no numeric library."""

import json
import os
import pwd
import sys
from collections.abc import Iterator
from typing import Any

import click

from edge_asd.banks.results import (
    MAX_NOVEL_FRACTION,
    MIN_COVERED_S,
    BankResult,
    CalibrationSummary,
    ExportResult,
    IngestResult,
)
from edge_asd.cli.options import get_machine_option, load_config_from_options
from edge_asd.cli.segments import describe_spans
from edge_asd.config.schema import Config
from edge_asd.control.client import list_events, run_command, select_machine_id, send_command
from edge_asd.control.results import ActionResult, CommandResult, MultiImportResult, serialize_result
from edge_asd.errors import EdgeAsdError
from edge_asd.utils.formatting import format_duration
from edge_asd.utils.progress import report_audio_progress

RESPONSE_TIMEOUT_S = 20
_MAX_PRINTED_SPANS = 8


def select_event_machine(config: Config, event_id: str | None, is_required: bool = True) -> Config:
    """Return the config of the event's machine, unless --machine is given or the event is unknown.

    is_required: raise EdgeAsdError if the event is unknown and the config has several machines.
    """
    if not event_id or get_machine_option():
        return config
    if events := list_events(config, machine=None, event_id=event_id).events:
        return load_config_from_options(events[0].machine)
    if is_required and len(config.machines) > 1:
        raise EdgeAsdError(f"There is no event {event_id}. `edge-asd events` lists the events.")
    return config


def submit_bank_command(config: Config, command: str, **arguments: Any) -> CommandResult:
    """Execute a command without file input: in the daemon if it is running, otherwise in this process."""
    with report_audio_progress() as on_progress:
        return run_command(config, _build_request(config, command, **arguments), on_progress)


def submit_alarm_command(config: Config, command: str, **arguments: Any) -> CommandResult:
    """Execute a command in the daemon if it is running, otherwise on the saved alarm state."""
    return run_command(config, _build_request(config, command, **arguments))


def submit_daemon_command(config: Config, command: str, **arguments: Any) -> CommandResult:
    """Execute a command that requires the running daemon."""
    request = _build_request(config, command, **arguments)
    return send_command(config.state_dir, request, timeout_s=RESPONSE_TIMEOUT_S)


def _build_request(config: Config, command: str, by: str | None = None, **arguments: Any) -> dict[str, Any]:
    """by: the person behind a shared account. The account's name is stored in any case."""
    user = f"{by} ({_get_account_name()})" if by else _get_account_name()
    return {"command": command, "machine": select_machine_id(config), "by": user, **arguments}


def _get_account_name() -> str:
    """Return the account that invoked sudo, also as `sudo -u`, or else the process's own."""
    try:
        return os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container's user may have no entry.
        return f"uid {os.getuid()}"


def print_result(result: CommandResult, as_json: bool) -> None:
    """Print `result`, and exit with status 1 if any input was rejected."""
    assert isinstance(result, BankResult | MultiImportResult | ExportResult | ActionResult)
    notes: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()
    if isinstance(result, IngestResult | MultiImportResult):
        notes, errors = result.notes, result.problems
    if as_json:
        click.echo(json.dumps(serialize_result(result)))
    else:
        click.echo(f"{result.reason}.")
        for line in (*(_describe_bank_result(result) if isinstance(result, BankResult) else ()), *notes):
            click.echo(f"  {line}")
    for error in errors:
        click.echo(f"Error: {error}", err=True)
    if errors:
        sys.exit(1)


def _describe_bank_result(result: BankResult) -> Iterator[str]:
    if isinstance(result, IngestResult):
        yield from _describe_added_audio(result)
        if result.would_alarm_again:
            yield (
                "This event would probably alarm again, because it varies more than the learned audio shows. "
                "Mark its next event too, or record it with `edge-asd calibrate normal --minutes`."
            )
    if not result.calibration:
        yield "The bank has no normal audio yet. Next: `edge-asd calibrate normal`."
        return
    yield _describe_contents(result.calibration)
    if isinstance(result, IngestResult) and result.kind == "normal" and result.event_id is None:
        yield from _describe_quality(result.calibration, include_coverage=not result.new_sound)
        spans = result.calibration.segments, result.calibration.outliers, result.calibration.excluded
        yield from describe_spans(*spans, result.machine, _MAX_PRINTED_SPANS)


def _describe_added_audio(result: IngestResult) -> Iterator[str]:
    """Compare the scores of the added audio before and after the bank change."""
    if not result.new_sound:
        return
    before, after = result.new_sound["before"], result.new_sound["after"]
    if result.kind == "noise":
        if after.off < 0.5:
            yield "This audio resembles the running machine, so a stop will not be recognised. Was it off?"
    elif result.kind == "fault" or result.event_id is not None:
        yield f"Its score changed from {before.score:.1f} to {after.score:.1f}. The alarm threshold is 1."
        if result.kind == "fault" and after.score < 1:
            yield "It is too similar to the normal audio to alarm. Add more of it, or a clearer recording."
    elif before.over > MAX_NOVEL_FRACTION:
        yield (
            f"{before.over:.0%} of this audio was new to the bank: it scored above the threshold. "
            "If the machine was not healthy, run `edge-asd bank undo`."
        )
    else:
        yield "This audio already scored below the threshold. More of it improves the threshold estimate."


def _describe_contents(calibration: CalibrationSummary) -> str:
    modes = ", ".join(f"{name} {format_duration(length_s)}" for name, length_s in calibration.modes.items())
    parts = [f"{format_duration(calibration.normal_s)} of normal audio" + (f" ({modes})" if modes else "")]
    if calibration.noise_s:
        parts.append(f"{format_duration(calibration.noise_s)} of noise")
    parts += [f"the fault {name!r}" for name in calibration.faults]
    microphones = "two microphones" if calibration.channels > 1 else "one microphone"
    return f"The bank has {', '.join(parts)}, from {microphones}."


def _describe_quality(calibration: CalibrationSummary, include_coverage: bool) -> Iterator[str]:
    if calibration.recognises_off is False:
        yield (
            "Much of it resembles the noise reference, so a stop will not be recognised. "
            "If the machine was stopped, undo and record while it runs."
        )
    if calibration.repeated_s:
        yield f"Another {format_duration(calibration.repeated_s)} are excluded as silence or duplicates."
    if include_coverage and calibration.new_share is not None:
        if calibration.new_share > MAX_NOVEL_FRACTION:
            yield f"{calibration.new_share:.0%} of the last tenth was still new. Record more."
        elif calibration.covered:
            yield "The last tenth added nothing new: the recorded operating conditions are covered."
        else:
            yield (
                f"The last tenth added nothing new, but less than {format_duration(MIN_COVERED_S)} cannot "
                "show how the audio varies with temperature and load. Record more."
            )
    per_week = calibration.false_alarms_per_week
    budget = f"budget of {per_week:g} false alarm{'s' * (per_week != 1)} a week"
    if calibration.provisional:
        required = format_duration(calibration.needed_s)
        yield (
            "The threshold is provisional. "
            f"Alarms are enabled, but a {budget} requires {required} of normal audio."
        )
    else:
        yield f"There is enough normal audio for a {budget}."
