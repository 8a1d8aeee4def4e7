"""Change-point detection: splits a calibration where its sound changes, such as at the onset of a fault."""

import math

import numpy as np

from edge_asd.scoring.fitting.duplicates import find_runs
from edge_asd.scoring.fitting.outliers import MIN_MODE_S
from edge_asd.scoring.fitting.sampling import ReferenceWindows
from edge_asd.scoring.fitting.timeline import CalibrationTimeline
from edge_asd.utils.formatting import Span

_MAX_CANDIDATES, _MAX_PROBED_WINDOWS = 32, 96  # They bound the time.
_MIN_NOVEL_FRACTION = 0.6
_SETTLED_HISTORY_S = 180


def find_segments(timeline: CalibrationTimeline, is_outlier: np.ndarray) -> list[Span]:
    """Return the consecutive spans of the timeline between its change points; none if there is no change.

    A change point starts a minute or more that would alarm against all earlier audio, and either lasts to
    the end or never recurs. is_outlier: bool, for each of `timeline.windows`.
    """
    windows, times_s = timeline.windows[~is_outlier], timeline.times_s[~is_outlier]
    min_history_s = MIN_MODE_S - timeline.window_s
    cutoffs_s = np.maximum(times_s - MIN_MODE_S, min_history_s - timeline.window_s)
    scores = timeline.score_windows(windows, timeline.entry_times_s > cutoffs_s[:, None]).max(axis=0)
    runs = [run for run in find_runs((scores >= 1) & (times_s >= min_history_s)) if run[0]]
    runs.sort(key=lambda run: -scores[run[0] : run[1]].mean())
    change_times_s: list[float] = []
    for start, _ in sorted(runs[:_MAX_CANDIDATES]):
        if all(abs(times_s[start] - time_s) >= min_history_s for time_s in change_times_s):
            change_times_s += _confirm_change(timeline, windows, times_s, start)
    boundaries_s = [0.0]
    for time_s in sorted(change_times_s):
        if min(time_s - boundaries_s[-1], timeline.total_s - time_s) > 2 * timeline.window_s:
            boundaries_s.append(time_s)
    ends_s = [*boundaries_s[1:], timeline.total_s]
    return list(zip(boundaries_s, ends_s, strict=True)) if len(boundaries_s) > 1 else []


def _confirm_change(
    timeline: CalibrationTimeline, windows: ReferenceWindows, times_s: np.ndarray, start: int
) -> list[float]:
    """Return the start, and the end if any, of a new sound that is first sampled in row `start`; or []."""
    previous_s = times_s[start - 1]
    is_later = timeline.mask_entries(previous_s, math.inf)
    # Probe more densely near the start, in order to resolve a short segment in a long calibration.
    rows = (
        start - 1 + np.unique(np.geomspace(1, len(windows) - start, _MAX_PROBED_WINDOWS).round()).astype(int)
    )
    is_novel = timeline.score_windows(windows[rows], is_later).max(axis=0) >= 1
    count = _count_leading_rows(is_novel)
    is_permanent = count == len(rows)
    last_s, next_s = times_s[rows[count - 1]], times_s[rows[min(count, len(rows) - 1)]]
    if not count or next_s + is_permanent * timeline.window_s - previous_s < MIN_MODE_S:
        return []
    if not is_permanent:
        scores = timeline.score_windows(windows[rows[:count]], timeline.mask_entries(previous_s, next_s))
        if np.median(scores.max(axis=0)) < 1:
            # The new sound recurs. It is permanent if a faint change merely fell below 1 near the end.
            if last_s - previous_s < _MIN_NOVEL_FRACTION * (times_s[-1] - previous_s):
                return []
            is_permanent = True
    if is_permanent and previous_s < _SETTLED_HISTORY_S:
        # Anything differs from a short history. If that is a real difference, it holds in both directions.
        earlier_scores = timeline.score_windows(windows[:start], timeline.mask_entries(0, times_s[start]))
        if np.median(earlier_scores.max(axis=0)) < 1:
            return []
    onset_s = _locate_change(timeline, previous_s, times_s[start], is_later, starts_novel=False)
    if is_permanent:
        return [onset_s]
    end_s = _locate_change(timeline, last_s, next_s, is_later, starts_novel=True)
    return [onset_s, end_s] if end_s - onset_s >= MIN_MODE_S else []


def _count_leading_rows(mask: np.ndarray) -> int:
    """Return the length of the prefix of `mask` that is mostly True."""
    return int(np.cumsum([0, *(mask - _MIN_NOVEL_FRACTION)]).argmax())


def _locate_change(
    timeline: CalibrationTimeline, low_s: float, high_s: float, exclusion_mask: np.ndarray, starts_novel: bool
) -> float:
    """Return the time of the change between two sampled windows, by bisection."""
    window_s = timeline.window_s
    while high_s - low_s > window_s / 2:
        middle_s = (low_s + high_s) / 2
        windows, _ = timeline.read_windows(middle_s - window_s / 2, middle_s + window_s / 2)
        if not len(windows):  # Duplicate or excluded audio.
            break
        is_novel = np.median(timeline.score_windows(windows, exclusion_mask).max(axis=0)) >= 1
        low_s, high_s = (middle_s, high_s) if is_novel == starts_novel else (low_s, middle_s)
    # Err towards a longer new segment, so that excluding it removes all of the new sound.
    time_s = high_s + window_s / 2 if starts_novel else low_s + window_s / 2
    nearest_start_s = timeline.offsets_s[np.abs(timeline.offsets_s - time_s).argmin()]
    if abs(nearest_start_s - time_s) <= window_s:
        return float(nearest_start_s)
    offset_s = timeline.offsets_s[timeline.offsets_s <= time_s].max()
    return float(offset_s + round(time_s - offset_s))
