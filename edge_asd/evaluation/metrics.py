"""Binary classification metrics of anomaly scores.

Each function takes the scores of the normal clips, then those of the anomalous clips. Metrics are in [0, 1].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

_BOOTSTRAP_DRAW_COUNT, _BOOTSTRAP_BATCH_SIZE = 2000, 100


@dataclass(frozen=True)
class ScoreHistogram:
    """The counts of normal and anomalous clips at each distinct score, highest first: (..., bins)."""

    normal: np.ndarray
    anomalous: np.ndarray

    @classmethod
    def from_scores(cls, normal: ArrayLike, anomalous: ArrayLike) -> ScoreHistogram:
        normal, anomalous = np.ravel(normal), np.ravel(anomalous)
        bins, bin_indices = np.unique(-np.concatenate([normal, anomalous], dtype=float), return_inverse=True)
        if not len(normal) or not len(anomalous) or np.isnan(bins).any():
            raise ValueError(
                f"got {len(normal)} normal and {len(anomalous)} anomalous scores; "
                "expected at least one of each, and no NaN"
            )
        indices_by_class = np.split(bin_indices, [len(normal)])
        return cls(*(np.bincount(indices, minlength=len(bins)) for indices in indices_by_class))

    @cached_property
    def false_positives(self) -> np.ndarray:
        return self.normal.cumsum(-1)

    @cached_property
    def true_positives(self) -> np.ndarray:
        return self.anomalous.cumsum(-1)

    def compute_pauroc(self, max_fpr: float) -> np.ndarray:
        max_false_positives = max_fpr * self.false_positives[..., -1:]
        widths = np.clip(max_false_positives - (self.false_positives - self.normal), 0, self.normal)
        heights = self.true_positives - self.anomalous * (1 - widths / np.maximum(self.normal, 1e-300) / 2)
        return (widths * heights / max_false_positives).sum(-1) / self.true_positives[..., -1]

    def compute_pauc(self, max_fpr: float) -> np.ndarray:
        return 0.5 * (1 + (self.compute_pauroc(max_fpr) - max_fpr / 2) / (1 - max_fpr / 2))

    def compute_precision(self) -> np.ndarray:
        return self.true_positives / np.maximum(self.true_positives + self.false_positives, 1e-300)

    def compute_aupr(self) -> np.ndarray:
        return (self.anomalous * self.compute_precision()).sum(-1) / self.true_positives[..., -1]

    def compute_tpr(self, max_fpr: float) -> np.ndarray:
        """Return the true-positive rate at the lowest threshold whose false-positive rate is <= `max_fpr`."""
        is_within_limit = self.false_positives <= max_fpr * self.false_positives[..., -1:] + 1e-9
        return (self.anomalous * is_within_limit).sum(-1) / self.true_positives[..., -1]


def compute_roc_curve(normal: ArrayLike, anomalous: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the false-positive and the true-positive rates, from (0, 0) to (1, 1)."""
    histogram = ScoreHistogram.from_scores(normal, anomalous)
    false_positives, true_positives = histogram.false_positives, histogram.true_positives
    return np.r_[0, false_positives / false_positives[-1]], np.r_[0, true_positives / true_positives[-1]]


def compute_pr_curve(normal: ArrayLike, anomalous: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall values in ascending order, and the corresponding precision values."""
    histogram = ScoreHistogram.from_scores(normal, anomalous)
    return histogram.true_positives / histogram.true_positives[-1], histogram.compute_precision()


def compute_auc(normal: ArrayLike, anomalous: ArrayLike) -> float:
    """Return the fraction of correctly ordered (normal, anomalous) pairs. A tie counts 0.5."""
    return compute_pauroc(normal, anomalous, 1.0)


def compute_pauroc(normal: ArrayLike, anomalous: ArrayLike, max_fpr: float = 0.01) -> float:
    """Return the mean true-positive rate over false-positive rates up to `max_fpr`. Chance is max_fpr / 2."""
    return float(ScoreHistogram.from_scores(normal, anomalous).compute_pauroc(max_fpr))


def compute_pauc(normal: ArrayLike, anomalous: ArrayLike, max_fpr: float = 0.1) -> float:
    """Return DCASE's partial AUC: pAUROC rescaled so that chance is 0.5."""
    return float(ScoreHistogram.from_scores(normal, anomalous).compute_pauc(max_fpr))


def compute_aupr(normal: ArrayLike, anomalous: ArrayLike) -> float:
    """Return the average precision. Chance is the fraction of anomalous clips."""
    return float(ScoreHistogram.from_scores(normal, anomalous).compute_aupr())


def compute_confidence_intervals(
    histogram: ScoreHistogram, metrics: Sequence[Callable[[ScoreHistogram], np.ndarray]]
) -> list[tuple[float, float]]:
    """Return each metric's 95 % confidence interval.

    A plain bootstrap gives a zero-width interval whenever a few clips are perfectly separated. This one draws
    Dirichlet weights, and adds one pseudo-observation to each class: at the worst possible score for the
    lower bound, and at the best for the upper. For a proportion, that is the exact Clopper-Pearson interval.
    """
    rng = np.random.default_rng(0)
    lower_draws: list[list[np.ndarray]] = []
    upper_draws: list[list[np.ndarray]] = []
    for _ in range(_BOOTSTRAP_DRAW_COUNT // _BOOTSTRAP_BATCH_SIZE):
        normal, anomalous = (
            rng.standard_gamma(np.r_[1, counts, 0], (_BOOTSTRAP_BATCH_SIZE, len(counts) + 2))
            for counts in (histogram.normal, histogram.anomalous)
        )
        # Both pseudo-observations start in the highest bin. Each bound moves one of them to the lowest.
        for draws, weights in ((lower_draws, anomalous), (upper_draws, normal)):
            weights[:, [0, -1]] = weights[:, [-1, 0]]
            resampled = ScoreHistogram(normal, anomalous)
            draws.append([metric(resampled) for metric in metrics])
            weights[:, [0, -1]] = weights[:, [-1, 0]]
    low = np.quantile(np.hstack(lower_draws), 0.025, axis=1)
    high = np.quantile(np.hstack(upper_draws), 0.975, axis=1)
    return list(zip(low.clip(0, 1).tolist(), high.clip(0, 1).tolist(), strict=True))
