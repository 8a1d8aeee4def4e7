"""Statistics of a calibration: outlier rejection, held-out scores and coverage."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge_asd.scoring.bank import WINDOW_STRIDE, Bank
from edge_asd.scoring.fitting.duplicates import find_runs
from edge_asd.scoring.fitting.sampling import ReferenceWindows
from edge_asd.scoring.scorer import Scorer, compute_exclusion_mask, convert_to_penalties

_MAX_TRANSIENT_S = 4
# In robust standard deviations of the score.
_TRANSIENT_MARGIN, _MIN_OUTLIER_DEVIATION = 5, 12
# More frequent outliers are part of the background noise, which the threshold must allow for.
_MAX_OUTLIER_INTERVALS = 2
_COVERAGE_STEP_COUNT = 10


def compute_outlier_limit(scores: np.ndarray) -> float:
    """Return the upper fence of `scores`: values above it are extreme outliers."""
    median, upper_quartile = np.quantile(scores, [0.5, 0.75])
    return float(upper_quartile + 12 * (upper_quartile - median))


def compute_inlier_mask(scores: np.ndarray, origins: np.ndarray, window_s: float) -> np.ndarray:
    """Return bool (n,): False for transients too short to alarm, and for rare outlier intervals.

    Such windows would raise the threshold and reduce the sensitivity.
    """
    median = np.median(scores)
    deviations = np.maximum(scores - median, 0) / (1.5 * np.median(np.abs(scores - median)) + 1e-9)
    is_sustained = deviations <= 2 * _remove_transients(deviations, origins, window_s) + _TRANSIENT_MARGIN
    limit = max(compute_outlier_limit(deviations[is_sustained]), _MIN_OUTLIER_DEVIATION)
    is_outlier = is_sustained & (deviations > limit)
    interval_count = np.count_nonzero(np.diff(is_outlier, prepend=False) & is_outlier)
    return is_sustained & ~is_outlier if interval_count <= _MAX_OUTLIER_INTERVALS else is_sustained


def _remove_transients(deviations: np.ndarray, origins: np.ndarray, window_s: float) -> np.ndarray:
    """Apply a morphological opening wider than a transient. Shorter runs of windows are left unchanged."""
    width = math.ceil((window_s + _MAX_TRANSIENT_S) / WINDOW_STRIDE) + 1
    if len(deviations) < width:
        return deviations
    origin_steps = origins[width - 1 :] - origins[: 1 - width]
    is_contiguous = (origin_steps == (0, (width - 1) * WINDOW_STRIDE)).all(axis=1)
    eroded = np.where(is_contiguous, sliding_window_view(deviations, width).min(axis=1), -1)
    opened = sliding_window_view(np.pad(eroded, width - 1, constant_values=-1), width).max(axis=1)
    return np.where(opened < 0, deviations, opened)


def _compute_raw_scores(scorer: Scorer, windows: ReferenceWindows, exclusion_mask: np.ndarray) -> np.ndarray:
    penalties = convert_to_penalties(exclusion_mask)
    return scorer.fuse_distances(scorer.compute_held_out_distances(windows.features, penalties))


def score_held_out(bank: Bank, windows: ReferenceWindows, exclusion_mask: np.ndarray) -> np.ndarray:
    """Return (2, n): the score and the evidence of `windows` without the masked entries. 1 would alarm.

    exclusion_mask: bool (n, entries) or (entries,). A window for which it masks all entries gets 0.
    """
    scorer = bank.get_scorer()
    exclusion_mask = np.broadcast_to(exclusion_mask, (len(windows), len(scorer.origins)))
    scores, rows = np.zeros((2, len(windows))), np.flatnonzero(~exclusion_mask.all(axis=1))
    if len(rows):
        thresholds = bank.compute_threshold(), bank.compute_sustained_threshold(1, None)
        pairs = zip(thresholds, _compute_raw_scores(scorer, windows[rows], exclusion_mask[rows]), strict=True)
        scores[:, rows] = [threshold.normalize_scores(raw_scores) for threshold, raw_scores in pairs]
    return scores


def measure_approved_events(bank: Bank, sample: ReferenceWindows, window_s: float) -> dict[str, float]:
    """Return by reference name the longest time in seconds for which a recurrence would score 1 or more.

    An event always matches its own entries, so each window is scored without those that overlap it.
    """
    overlap_s = np.full(len(bank.references), window_s)
    exclusion_mask = compute_exclusion_mask(sample.origins, bank.get_scorer().origins, overlap_s)
    is_high = score_held_out(bank, sample, exclusion_mask)[0] >= 1
    return {
        bank.references[index]: WINDOW_STRIDE
        * max(
            (stop - start for start, stop in find_runs(is_high[sample.reference_indices == index])), default=0
        )
        for index in np.unique(sample.reference_indices)
    }


def compute_coverage(scorer: Scorer, sample: ReferenceWindows, normal_s: float) -> list[list[float]]:
    """Return pairs [elapsed seconds, fraction of that step's windows that differ from all earlier audio]."""
    queries, entries = sample.origins, scorer.origins
    is_later = (entries[:, 0] > queries[:, :1]) | (
        (entries[:, 0] == queries[:, :1]) & (entries[:, 1] > queries[:, 1:])
    )
    exclusion_mask = is_later | compute_exclusion_mask(queries, entries, scorer.guard_s)
    scores = _compute_raw_scores(scorer, sample, exclusion_mask)[0]
    median, percentile_95 = np.quantile(scorer.held_out_scores[0], [0.5, 0.95])
    is_novel = (scores > 2 * percentile_95 - median) | exclusion_mask.all(axis=1)
    steps = np.array_split(is_novel, min(_COVERAGE_STEP_COUNT, len(is_novel)))
    return [[normal_s * (index + 1) / len(steps), float(step.mean())] for index, step in enumerate(steps)]
