"""Derives the alarm threshold from a false-alarm budget and the tail of the held-out scores."""

import math
from dataclasses import dataclass

import numpy as np

WEEK_S = 7 * 86_400
# An alarm takes about this long (one window plus the on delay), so each such interval is one trial.
_TRIAL_S = 30
_TAIL_FRACTION = 0.25  # The upper fraction of the scores to which the tail is fitted.
# The threshold is provisional if the calibration is shorter than this fraction of the false-alarm interval.
_MIN_CALIBRATION_FRACTION = 1 / 50


@dataclass(frozen=True)
class Threshold:
    median: float
    level: float
    provisional: bool
    needed_s: float
    """The duration of normal audio that the false-alarm budget requires."""

    def normalize_scores(self, raw_scores: np.ndarray) -> np.ndarray:
        """Map `median` to 0 and `level` to 1."""
        return (raw_scores - self.median) / (self.level - self.median)


def compute_exceedance_probability(false_alarms_per_week: float) -> float:
    """Return the allowed probability that normal audio exceeds the threshold in one trial."""
    return min(false_alarms_per_week * _TRIAL_S / WEEK_S, _TAIL_FRACTION / 10)


def fit_threshold(
    held_out_scores: np.ndarray,
    normal_s: float,
    false_alarms_per_week: float,
    budget_fraction: float = 1,
    min_tail_scale: float = 0,
) -> Threshold:
    """Extrapolate an exponential tail to the level that uses `budget_fraction` of the false-alarm budget."""
    median, tail_start = np.quantile(held_out_scores, [0.5, 1 - _TAIL_FRACTION]).tolist()
    exceedances = held_out_scores[held_out_scores >= tail_start] - tail_start
    tail_scale = max(float(exceedances.mean()), min_tail_scale, 1e-6)
    probability = compute_exceedance_probability(budget_fraction * false_alarms_per_week)
    level = tail_start + tail_scale * math.log(_TAIL_FRACTION / probability)
    needed_s = _MIN_CALIBRATION_FRACTION * WEEK_S / false_alarms_per_week
    return Threshold(median, level, normal_s < needed_s, needed_s)
