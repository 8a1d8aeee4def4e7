"""Excludes a span of the normal audio from a bank, or includes it again. The audio stays in the store."""

from pathlib import PurePath

from edge_asd.banks.manager import BankManager
from edge_asd.banks.results import BankResult
from edge_asd.errors import EdgeAsdError
from edge_asd.store.versions import MAX_SPANS, Recording, Recordings, subtract_spans
from edge_asd.utils.formatting import Span, format_clock, format_duration, merge_spans
from edge_asd.utils.progress import ProgressCallback

Position = tuple[str, float]
"""A recording's id, source or file name, and an offset in it in seconds."""


def exclude_audio(
    manager: BankManager, start: Position, end: Position, include: bool, on_progress: ProgressCallback
) -> BankResult:
    """Create a version without the normal audio from `start` to `end` or, if `include`, with it."""
    with manager.lock_bank():
        current = manager.store.read_current_version()
        recordings = list(current.recordings)
        first, start_s = _resolve_position(current.recordings, start)
        last, end_s = _resolve_position(current.recordings, end)
        if (first, start_s) >= (last, end_s):
            raise EdgeAsdError(
                f"END is {format_clock(end[1])} of {recordings[last].source}, expected a time after START, "
                f"{format_clock(start[1])} of {recordings[first].source}."
            )
        duration_s = 0.0
        for index in range(first, last + 1):
            recording = recordings[index]
            span = start_s if index == first else 0.0, end_s if index == last else recording.duration_s
            is_selected = index in (first, last) or not recording.approved
            if recording.kind == "normal" and is_selected and span[0] < span[1]:
                recordings[index] = _update_spans(recording, span, include)
                duration_s += span[1] - span[0]
        verb = "included" if include else "excluded"
        if tuple(recordings) == current.recordings:
            raise EdgeAsdError(f"This audio is already {verb}. `edge-asd bank segments` lists the spans.")
        start_source = f" of {recordings[first].source}" if first != last else ""
        description = (
            f"{verb} {format_duration(duration_s)}, from {format_clock(start_s)}{start_source} "
            f"to {format_clock(end_s)} of {recordings[last].source}"
        )
        # Only added audio can mask a known fault.
        return manager.create_version(
            current.recordings, tuple(recordings), description, current.number, on_progress, validate=include
        )


def _resolve_position(recordings: Recordings, position: Position) -> tuple[int, float]:
    """Return the index in `recordings` and the offset. The recording's end has a tolerance of 1 s."""
    selector, offset_s = position
    indices = [
        index
        for index, recording in enumerate(recordings)
        if recording.kind == "normal"
        and (selector in (recording.id, recording.source) or PurePath(recording.source).name == selector)
    ]
    if len(indices) != 1:
        raise EdgeAsdError(
            f"{selector!r} matches {len(indices)} recordings of normal audio, expected 1. "
            "`edge-asd bank list --recordings` shows their IDs."
        )
    recording = recordings[indices[0]]
    if offset_s > recording.duration_s + 1:
        raise EdgeAsdError(
            f"The time is {format_clock(offset_s)}, expected at most {format_clock(recording.duration_s)}, "
            f"the length of {recording.source}."
        )
    return indices[0], recording.duration_s if offset_s > recording.duration_s - 1 else offset_s


def _update_spans(recording: Recording, span: Span, include: bool) -> Recording:
    """Including an excluded span only reverses the exclusion, so its outliers are still left out."""
    if include:
        excluded = subtract_spans(recording.excluded, [span])
        included = tuple(merge_spans([*recording.included, *subtract_spans([span], recording.excluded)]))
    else:
        excluded = tuple(merge_spans([*recording.excluded, span]))
        included = subtract_spans(recording.included, [span])
    if (span_count := max(len(excluded), len(included))) > MAX_SPANS:
        raise EdgeAsdError(f"{recording.source} would have {span_count} spans, expected at most {MAX_SPANS}.")
    return recording.model_copy(update={"excluded": excluded, "included": included})
