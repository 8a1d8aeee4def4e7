"""Finds brief intervals of a calibration that resemble no other part of it."""

from dataclasses import dataclass

import numpy as np

from edge_asd.scoring.bank import WINDOW_STRIDE
from edge_asd.scoring.fitting.duplicates import find_runs
from edge_asd.scoring.fitting.sampling import ReferenceWindows
from edge_asd.scoring.fitting.timeline import CalibrationTimeline
from edge_asd.scoring.scorer import compute_exclusion_mask
from edge_asd.utils.formatting import Span

# A sound that lasts a minute is an operating mode. Its measured duration can be one stride shorter.
MIN_MODE_S = 60 - WINDOW_STRIDE
_MIN_MARGIN_S, _MAX_MARGIN_S = 16, 70
_MAX_CANDIDATES = 64  # Bounds the time. More frequent outliers are part of the background noise.
# In a collection of this many recordings, a whole recording can be an outlier.
_MIN_COLLECTION_SIZE = 8


@dataclass(frozen=True)
class OutlierInterval:
    """The windows of one reference from `start_s` to `end_s`. is_excluded: they are no entries."""

    reference_index: int
    start_s: float
    end_s: float
    is_excluded: bool


def find_outliers(timeline: CalibrationTimeline, coreset: ReferenceWindows) -> list[OutlierInterval]:
    """Return the outliers in order of time. `coreset` contains the rare windows of the calibration."""
    scorer, times_s = timeline.scorer, timeline.get_times_s(coreset.origins)
    exclusion_mask = compute_exclusion_mask(coreset.origins, scorer.origins, scorer.guard_s)
    scores = timeline.score_windows(coreset, exclusion_mask)[0]
    outliers = []
    for _ in range(_MAX_CANDIDATES):
        if scores[row := scores.argmax()] < 1:
            break
        index = int(coreset.reference_indices[row])
        first_s, last_s, is_outlier = _measure_interval(timeline, index, times_s[row])
        scores[(times_s >= first_s) & (times_s <= last_s)] = 0
        start_s = float(first_s - timeline.offsets_s[index])
        end_s = float(start_s + last_s - first_s + timeline.window_s)
        reference = timeline.references[index]
        if is_outlier and not any(low_s < end_s and start_s < high_s for low_s, high_s in reference.included):
            # A user adds a short recording by itself, or names it, in order to add that operating mode.
            is_collection = np.count_nonzero(timeline.lengths_s) >= _MIN_COLLECTION_SIZE
            is_whole = end_s - start_s > timeline.lengths_s[index] - timeline.window_s
            is_excluded = not is_whole or (is_collection and not reference.label)
            outliers.append(OutlierInterval(index, start_s, end_s, bool(is_excluded)))
    return sorted(outliers, key=lambda outlier: (outlier.reference_index, outlier.start_s))


def remove_transitions(
    timeline: CalibrationTimeline, outliers: list[OutlierInterval], segments: list[Span]
) -> list[OutlierInterval]:
    """Return `outliers` without those that only mix the sounds on both sides of a change point."""

    def is_transition(outlier: OutlierInterval) -> bool:
        offset_s = timeline.offsets_s[outlier.reference_index]
        return outlier.end_s - outlier.start_s <= 2 * timeline.window_s and any(
            outlier.start_s < time_s - offset_s < outlier.end_s for time_s, _ in segments[1:]
        )

    return [outlier for outlier in outliers if not is_transition(outlier)]


def compute_outlier_mask(
    windows: ReferenceWindows, outliers: list[OutlierInterval], window_s: float
) -> np.ndarray:
    """Return bool (n,): True for the windows of the excluded `outliers`."""
    mask, start_s = np.zeros(len(windows), bool), windows.features.start_s
    for outlier in outliers:
        if outlier.is_excluded:
            is_inside = (start_s >= outlier.start_s - 0.5) & (start_s + window_s <= outlier.end_s + 0.5)
            mask |= is_inside & (windows.reference_indices == outlier.reference_index)
    return mask


def _measure_interval(timeline: CalibrationTimeline, index: int, time_s: float) -> tuple[float, float, bool]:
    """Return the first and last anomalous window's time around `time_s`, and whether they are an outlier."""
    window_s, offset_s = timeline.window_s, timeline.offsets_s[index]
    final_s = offset_s + timeline.lengths_s[index] - window_s
    # Hold out enough to contain a mode of MIN_MODE_S on either side, but leave as much for comparison.
    margin_s = np.clip((timeline.total_s - MIN_MODE_S) / 2 - window_s, _MIN_MARGIN_S, _MAX_MARGIN_S)
    low_s, high_s = max(offset_s, time_s - margin_s), min(final_s + 1e-3, time_s + margin_s)
    windows, times_s = timeline.read_windows(low_s, high_s)
    scores = timeline.score_windows(windows, timeline.mask_entries(low_s, high_s))[0]
    if not len(scores) or scores[row := np.abs(times_s - time_s).argmin()] < 1:
        return time_s, time_s, False
    start, stop = next(run for run in find_runs(scores >= min(1, scores[row] / 2)) if run[1] > row)
    first_s, last_s = float(times_s[start]), float(times_s[stop - 1])
    # A window is anomalous once the sound reaches about its centre, except at the ends of a recording.
    is_at_start, is_at_end = first_s - offset_s < WINDOW_STRIDE, final_s - last_s < WINDOW_STRIDE
    duration_s = last_s - first_s + (int(is_at_start) + int(is_at_end)) * window_s / 2
    is_truncated = (start == 0 and not is_at_start and first_s - low_s < WINDOW_STRIDE) or (
        stop == len(scores) and not is_at_end and high_s - last_s < WINDOW_STRIDE
    )
    is_outlier = duration_s < MIN_MODE_S and not is_truncated
    if is_outlier:  # It can also recur within the margin.
        is_outlier = (
            timeline.score_windows(windows[start:stop], timeline.mask_entries(first_s, last_s))[0].max() >= 1
        )
    return min(first_s, time_s), max(last_s, time_s), bool(is_outlier)
