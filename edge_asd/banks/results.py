"""Results of bank operations. Field names are the `--json` names. Imports no numeric library."""

from dataclasses import dataclass
from typing import Any

from edge_asd.store.versions import Recordings

MAX_NOVEL_FRACTION = 0.05  # Audio with a larger novel fraction is not yet covered by the bank.
MIN_COVERED_S = 1800  # A shorter calibration cannot show the drift with temperature and load.


@dataclass(frozen=True)
class ScoreSummary:
    """The scores of some audio against one bank. Windows in which the machine is stopped score 0."""

    score: float
    """The median score."""
    over: float
    """The fraction of windows at or above the threshold."""
    off: float
    """The fraction of windows in which the machine is stopped."""
    resembles: tuple[str, ...]
    """The known faults as which the audio would raise an alarm."""


@dataclass(frozen=True)
class AudioSpan:
    """A span of one recording. `reference` is the recording's id."""

    reference: str
    start_s: float
    end_s: float
    source: str


@dataclass(frozen=True)
class Outlier(AudioSpan):
    """A span of normal audio that lasts less than a minute, and resembles no other."""

    excluded: bool = False
    """Whether it is left out of the bank's entries."""


@dataclass(frozen=True)
class Segment:
    """The normal audio between two change points, as one span for each of its recordings."""

    spans: tuple[AudioSpan, ...]


@dataclass(frozen=True)
class CalibrationSummary:
    normal_s: float
    noise_s: float
    repeated_s: float
    """Normal audio that was not counted: silence, copies and loops."""
    modes: dict[str, float]
    """Seconds of normal audio by operating mode."""
    faults: list[str]
    channels: int
    recognises_off: bool | None
    """Whether stop detection works, or None without a noise reference."""
    false_alarms_per_week: float
    provisional: bool
    needed_s: float
    """The normal audio that a threshold needs in order not to be provisional."""
    new_share: float | None
    """The fraction of the last tenth of the normal audio that is unlike all earlier audio."""
    outliers: tuple[Outlier, ...]
    segments: tuple[Segment, ...] = ()
    """Empty if the sound does not change."""
    excluded: tuple[AudioSpan, ...] = ()
    """The audio that `bank exclude` has left out, and the stops in marked events."""
    covered: bool = False
    """Whether the normal audio is long enough to show slow variation, and its last tenth was not new."""


@dataclass(frozen=True)
class BankResult:
    """The state of a bank after an operation. `reason` describes the operation in one line."""

    machine: str
    version: int
    reason: str
    calibration: CalibrationSummary | None
    """None if the bank has no normal audio."""
    new_sound: dict[str, ScoreSummary] | None = None
    """The added audio, scored "before" and "after" the change. None if no version was created."""


@dataclass(frozen=True)
class IngestResult(BankResult):
    """The result of a calibration, a mark or an import."""

    kind: str | None = None
    """The kind of the added recordings. None if nothing was added, or if a whole bank was restored."""
    event_id: str | None = None
    problems: tuple[str, ...] = ()
    """Errors of the inputs that were skipped."""
    notes: tuple[str, ...] = ()
    """Warnings, which do not affect the exit status."""
    would_alarm_again: bool | None = None
    """After a mark as normal: whether a recurrence of the event is predicted to raise an alarm."""


@dataclass(frozen=True)
class ExportResult:
    machines: tuple[str, ...]
    reason: str
    file: str | None = None
    """Set by the client, which owns the output file."""


def read_spans(
    fit_summary: dict[str, Any], recordings: Recordings
) -> tuple[tuple[Segment, ...], tuple[Outlier, ...], tuple[AudioSpan, ...]]:
    """Return the segments, outliers and excluded spans of a fit to `recordings`."""
    sources = {recording.id: recording.source for recording in recordings}
    return (
        tuple(
            Segment(tuple(AudioSpan(**span, source=sources[span["reference"]]) for span in spans))
            for spans in fit_summary["segments"]
        ),
        tuple(Outlier(**span, source=sources[span["reference"]]) for span in fit_summary["outliers"]),
        tuple(
            AudioSpan(recording.id, *span, recording.source)
            for recording in recordings
            for span in recording.excluded
        ),
    )
