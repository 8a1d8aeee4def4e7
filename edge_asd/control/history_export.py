"""The history as CSV tables, and an event's clip as an audio file. Only the clip loads NumPy."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_asd.config.schema import Config
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Event, Finding, format_utc
from edge_asd.monitor.descriptions import describe_event
from edge_asd.store.conditions import INDICATOR_FIELDS
from edge_asd.store.history import History
from edge_asd.utils.csv_output import encode_csv

if TYPE_CHECKING:
    from edge_asd.store.evidence import Clip

Row = dict[str, Any]
RowReader = Callable[[History, str, float | None, float | None], Iterator[Row]]
"""Receives the history, a machine id, and the start and end of the time range."""

_MACHINE_COLUMNS = ("machine", "display_name", "location")
_FINDING_COLUMNS = (
    "kind",
    "direction",
    "frequency_hz",
    "low_hz",
    "high_hz",
    "change_db",
    "change_percent",
    "ambient",
)
_LEADING_EVENT_COLUMNS = ("id", "start", "end", "duration_s", "level", "peak_score", "description")
# These describe the last message about an event, or are exported in another form.
_OMITTED_EVENT_FIELDS = {"time", "seq", "change", "active", "findings", "bands_hz", "nearest", "url"}
_EVENT_COLUMNS = (
    *_LEADING_EVENT_COLUMNS,
    *(f"finding_{name}" for name in _FINDING_COLUMNS),
    *(
        name
        for name in Event.model_fields
        if name not in {*_MACHINE_COLUMNS, *_LEADING_EVENT_COLUMNS, *_OMITTED_EVENT_FIELDS}
    ),
)
# The program generates these. Every other string is escaped.
_GENERATED_COLUMNS = {"time", "start", "end", "id", "event_id"}


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    read_machine_rows: RowReader
    """Its docstring is the help of the command `export NAME`."""

    def read_rows(
        self,
        config: Config,
        history: History,
        machine_ids: Iterable[str],
        since: float | None,
        until: float | None,
    ) -> list[Row]:
        rows: list[Row] = []
        for machine_id in machine_ids:
            labels = {"machine": machine_id} | config.get_labels(machine_id)
            rows += (row | labels for row in self.read_machine_rows(history, machine_id, since, until))
        return rows

    def encode_rows(self, rows: Iterable[Row]) -> bytes:
        text_columns = {column for column in self.columns if not column.endswith("_at")} - _GENERATED_COLUMNS
        return encode_csv(self.columns, rows, text_columns)


TABLES: dict[str, Table] = {}


def _register_table(name: str, *columns: str) -> Callable[[RowReader], RowReader]:
    def register_reader(read_rows: RowReader) -> RowReader:
        TABLES[name] = Table((*_MACHINE_COLUMNS, *columns), read_rows)
        return read_rows

    return register_reader


@_register_table("scores", "time", "duration_s", "mean_score", "peak_score", "off_fraction")
def _read_scores(
    history: History, machine_id: str, since: float | None, until: float | None
) -> Iterator[Row]:
    """Write the scores as CSV. A row covers 1 s for 6 hours, 1 min for 7 days, and then 10 min."""
    for point in history.get_trend(machine_id, since, until, max_points=sys.maxsize):
        values = {"mean_score": point.mean, "peak_score": point.peak, "off_fraction": point.off_fraction}
        rounded = {name: value and round(value, 3) for name, value in values.items()}
        yield {"time": format_utc(point.time), "duration_s": point.span_s, **rounded}


@_register_table("indicators", "time", "duration_s", "measured_s", "run_hours", "starts", *INDICATOR_FIELDS)
def _read_indicators(
    history: History, machine_id: str, since: float | None, until: float | None
) -> Iterator[Row]:
    """Write the condition indicators as CSV. A row covers 1 min for 7 days, and then 10 min."""
    for point in history.get_condition_trend(machine_id, since, until):
        yield {"time": format_utc(point.time), "duration_s": point.span_s, **point.values}


def _flatten_finding(finding: Finding) -> Row:
    values = finding.model_dump() | dict(zip(("low_hz", "high_hz"), finding.band_hz, strict=True))
    return {f"finding_{name}": value for name, value in values.items()}


@_register_table("events", *_EVENT_COLUMNS)
def _read_events(
    history: History, machine_id: str, since: float | None, until: float | None
) -> Iterator[Row]:
    """Write the events that overlap the time range as CSV, with their first finding and resolution."""
    for event in history.list_events(machine_id, since, until):
        yield {
            **event.model_dump(mode="json"),
            **(_flatten_finding(event.findings[0]) if event.findings else {}),
            "duration_s": None if event.end is None else round(event.end - event.start),
            "description": describe_event(event),
        }


@_register_table("health", "time", "status", "state", "reason")
def _read_health(
    history: History, machine_id: str, since: float | None, until: float | None
) -> Iterator[Row]:
    """Write the changes of health and run state as CSV, beginning with the one in effect at --since."""
    for change in history.list_health_changes(machine_id, since, until):
        yield change.model_dump(mode="json")


@_register_table("actions", "time", "command", "by", "event_id", "details")
def _read_actions(
    history: History, machine_id: str, since: float | None, until: float | None
) -> Iterator[Row]:
    """Write the audit trail of the operators' commands as CSV."""
    for action in history.list_actions(machine_id, since):
        if until is None or action.time <= until:
            yield asdict(action) | {"time": format_utc(action.time)}


def require_stored_machine(
    state_dir: Path, stored_ids: Collection[str], requested_id: str | None, content_name: str
) -> None:
    """Raise EdgeAsdError if `stored_ids` is empty or lacks `requested_id`."""
    if not stored_ids or (requested_id and requested_id not in stored_ids):
        raise EdgeAsdError(
            f"{state_dir} holds no {content_name} of {requested_id or 'any machine'}",
            f"Expected --machine to be one of: {', '.join(sorted(stored_ids))}."
            if stored_ids
            else "Select another state directory with --state or --config.",
        )


def require_clip(state_dir: Path, event: Event) -> Clip:
    from edge_asd.store.evidence import find_clip

    if not (clip := find_clip(state_dir, event.id)):
        reason = "it is a test alarm" if event.test else "it has expired, or storage.evidence was false"
        raise EdgeAsdError(f"Event {event.id} has no clip: {reason}.")
    return clip


def encode_clip(clip: Clip, as_wav: bool) -> bytes:
    """Return the clip as FLAC, or as WAV with the same samples and the comment that identifies a clip."""
    import soundfile

    content = clip.path.read_bytes()
    if not as_wav:
        return content
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as flac:
            audio, comment = flac.read(dtype="int32"), flac.comment
    except soundfile.SoundFileError as error:
        raise EdgeAsdError(f"{clip.path}: the clip is damaged ({error}).") from error
    buffer = io.BytesIO()
    with soundfile.SoundFile(buffer, "w", flac.samplerate, flac.channels, "PCM_24", format="WAV") as wav:
        wav.comment = comment
        wav.write(audio)
    return buffer.getvalue()
