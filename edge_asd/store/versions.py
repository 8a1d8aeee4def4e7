"""The stored form of a bank version: a list of recordings, from which the fit for a model is derived."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from edge_asd.utils.formatting import Span, merge_spans, replace_unprintable

FORMAT = 2
MAX_SPANS = 1000
MAX_RECORDINGS = 50_000
_MAX_NAME_LENGTH = 64

# A "peer" is normal audio of the machine that an imported fault comes from. It has the fault's label.
RecordingKind = Literal["normal", "noise", "fault", "peer"]


def _validate_name(text: str) -> str:
    name = text.strip()
    if not name or len(name) > _MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"expected 1 to {_MAX_NAME_LENGTH} printable characters")
    return name


def _validate_spans(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    if not all(0 <= start_s < end_s for start_s, end_s in spans):
        raise ValueError("expected pairs of seconds with 0 <= start < end")
    return tuple(merge_spans(spans))


Name = Annotated[str, AfterValidator(_validate_name)]
# Converted on reading, because an imported recording may contain terminal escapes.
PrintableText = Annotated[str, AfterValidator(replace_unprintable)]
Spans = Annotated[
    tuple[Span, ...], Field(max_length=MAX_SPANS, fail_fast=True), AfterValidator(_validate_spans)
]


class StoredModel(BaseModel):
    """Base class of the models whose field names are keys on disk."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Recording(StoredModel):
    """One FLAC file at 16 kHz. Encoding is deterministic, so identical audio has the same id."""

    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    kind: RecordingKind
    label: Name | None = Field(None, description="Name of the operating mode or of the fault")
    source: PrintableText = Field(description="Human-readable origin")
    event: PrintableText | None = Field(None, description="Id of the event whose evidence clip is the origin")
    duration_s: float = Field(ge=0)
    channels: Literal[1, 2]
    scale: float = Field(1.0, ge=1, description="Gain to apply on reading, as FLAC is limited to full scale")
    excluded: Spans = Field((), description="Spans in seconds that are left out of the calibration")
    included: Spans = Field((), description="Spans in seconds that are normal even if they are outliers")

    @property
    def active_spans(self) -> tuple[Span, ...]:
        """The spans in seconds that are not excluded."""
        return subtract_spans([(0, self.duration_s)], self.excluded)

    @property
    def active_s(self) -> float:
        return sum(end_s - start_s for start_s, end_s in self.active_spans)

    @property
    def id(self) -> str:
        return self.sha256[:16]

    @property
    def identity(self) -> tuple[str | None, ...]:
        """The deduplication key. Audio occurs once per bank, except that a peer occurs once per fault."""
        return (self.id, self.label) if self.kind == "peer" else (self.id,)

    @property
    def approved(self) -> bool:
        """Whether this is an event that an operator marked as normal."""
        return self.kind == "normal" and self.event is not None

    @property
    def name(self) -> str:
        return self.label or self.kind

    @property
    def role(self) -> str:
        """The kind and label for messages, such as "fault 'worn'"."""
        return f"{self.kind} {self.label!r}" if self.label else self.kind


Recordings = tuple[Recording, ...]


class Version(StoredModel):
    """An immutable bank version. Number 0 is the empty bank before the first calibration."""

    format: int = 1
    number: int = 0
    time: float = 0
    change: str = "empty"
    undo_to: int | None = None
    recordings: Recordings = ()


def get_required_format(recordings: Iterable[Recording]) -> int:
    """Return 2 if `recordings` have spans, which a release of format 1 would silently ignore."""
    return 2 if any(recording.excluded or recording.included for recording in recordings) else 1


def subtract_spans(spans: Iterable[Span], removed_spans: Iterable[Span]) -> tuple[Span, ...]:
    remaining = tuple(spans)
    for removed_start, removed_end in removed_spans:
        remaining = tuple(
            part
            for start, end in remaining
            for part in ((start, min(end, removed_start)), (max(start, removed_end), end))
            if part[0] < part[1]
        )
    return remaining


def filter_by_kind(recordings: Recordings, *kinds: RecordingKind) -> Recordings:
    return tuple(recording for recording in recordings if recording.kind in kinds)


def remove_orphaned_peers(recordings: Recordings) -> Recordings:
    """Return `recordings` without the peers whose label matches no fault."""
    fault_labels = {fault.label for fault in filter_by_kind(recordings, "fault")}
    return tuple(
        recording for recording in recordings if recording.kind != "peer" or recording.label in fault_labels
    )


def sum_duration_s(recordings: Recordings, kind: RecordingKind) -> float:
    return sum(recording.active_s for recording in filter_by_kind(recordings, kind))


def get_channel_count(recordings: Recordings) -> int:
    """Return the channel count of a bank that is fitted to `recordings`."""
    return min((recording.channels for recording in filter_by_kind(recordings, "normal")), default=1)
