"""Accumulates evidence for a faint, lasting change over minutes."""

import math
from collections import deque

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# The evidence must exceed its threshold in two thirds of the last three minutes of running time. A quantile,
# unlike a sum, cannot be raised by a short loud noise.
HORIZON_S = 180
_QUANTILE = 1 / 3
# Once it has, one third is enough, so that a fault near the threshold remains one event.
_HOLD_QUANTILE = 2 / 3
# The score is at most _RELEASE_FACTOR times the median of the last _RELEASE_S, so a repair soon clears it.
_RELEASE_S, _RELEASE_FACTOR = 20, 2
# Clear faults are ranked by their window scores, and not by how far they exceed this lower threshold.
_MAX_SCORE = 1.5
_MIN_SCORE = 0.5  # Lower scores are not reported, so that typical audio still scores 0.


def compute_sustained_levels(evidence: np.ndarray, window_count: int) -> np.ndarray:
    """Return the level that `evidence` (n,) sustains in each run of `window_count` consecutive windows."""
    return np.quantile(sliding_window_view(evidence, min(window_count, len(evidence))), _QUANTILE, axis=1)


class EvidenceAccumulator:
    """Converts per-window evidence, one value per second of running time, to a score with threshold 1."""

    def __init__(self, initial_score: float = 0) -> None:
        self._evidence = deque([initial_score] * HORIZON_S, maxlen=HORIZON_S)
        self._is_holding = False

    def add_evidence(self, evidence: float) -> float:
        """Return the accumulated score, or -inf if it is negligible."""
        self._evidence.append(evidence)
        values = list(self._evidence)
        recent_median = sorted(values[-_RELEASE_S:])[_RELEASE_S // 2]
        ordered = sorted(values)
        level = ordered[round(_QUANTILE * HORIZON_S)]
        if self._is_holding and ordered[round(_HOLD_QUANTILE * HORIZON_S)] >= 1:
            level = max(level, 1)
        self._is_holding = level >= 1
        score = min(level, _RELEASE_FACTOR * recent_median, _MAX_SCORE)
        return score if score >= _MIN_SCORE else -math.inf
