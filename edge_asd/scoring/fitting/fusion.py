"""Fits the scales, weights and limits with which multi-view scoring fuses its components."""

from dataclasses import replace

import numpy as np

from edge_asd import views
from edge_asd.models.features import WindowFeatures
from edge_asd.scoring.index import FeatureIndex
from edge_asd.scoring.memory_bank import gather_entries
from edge_asd.scoring.scorer import Scorer, compute_excess, split_batches

# By component name: the weight in the score of a window, and in the evidence that accumulates over minutes.
# Background noise adds level and tones, but cannot remove a tone of the machine and rarely adds a steady
# modulation. A lasting change of background would accumulate too, so the second weight is 0 for the former.
_WEIGHTS = {
    views.LEVEL: (0.25, 0),
    views.PEAKS: (2, 0),
    views.FLUCTUATION: (0.25, 0),
    views.FLUX: (1, 0),
    views.LOST_TONE: (10, 8),
    views.NEW_TONE: (0.25, 0),
    views.TONE_LEVEL: (1, 0),
    views.ENVELOPE: (0.75, 2),
    views.NEW_RHYTHM: (0.5, 0.5),
    views.MODULATION: (0.75, 0),
    views.NEW_MODULATION: (1.5, 1),
}
# The spectrum of a healthy machine drifts with temperature and load, unlike its temporal structure. Until a
# calibration is _SETTLED_S long, it understates that drift, and these components are attenuated.
_SPECTRAL_COMPONENTS = (views.LEVEL, views.PEAKS, views.LOST_TONE, views.NEW_TONE, views.TONE_LEVEL)
_SETTLED_S = 3 * 3600
# Lower bounds of a normalized distance's std, which a small sample underestimates. A modulation distance
# averages over hundreds of bins, and varies less.
_MIN_STD, _MIN_MODULATION_STD = 0.2, 0.09
_MODULATION_COMPONENTS = (views.ENVELOPE, views.NEW_RHYTHM, views.MODULATION, views.NEW_MODULATION)
# Above 1, because a component that is unstable in normal audio mostly measures noise.
_STABILITY_EXPONENT = 1.75
# With this many windows, an estimate from the data and its prior have equal weight.
_PRIOR_WINDOW_COUNT = 60
# A component alarms by itself at this z-score, or at a multiple of a high quantile of its normal z-scores.
_MIN_LIMIT, _LIMIT_MARGIN, _LIMIT_QUANTILE = 11.5, 3, 0.98
_MIN_LEVEL_LIMIT = 11  # About 5 dB in one band, however short the calibration.


def _get_min_std(name: str) -> float:
    return _MIN_MODULATION_STD if name in _MODULATION_COMPONENTS else _MIN_STD


def _compute_stability(std: np.ndarray, min_std: np.ndarray | float) -> np.ndarray:
    return (min_std / np.hypot(std, min_std)) ** _STABILITY_EXPONENT


def _compute_prior_weight(window_count: int) -> float:
    return _PRIOR_WINDOW_COUNT / (_PRIOR_WINDOW_COUNT + window_count)


def fit_local_scales(
    index: FeatureIndex, entries: WindowFeatures, penalties: np.ndarray
) -> dict[str, np.ndarray]:
    """Return `Scorer.local_scales`, from the held-out comparison of the entries with each other."""
    batches = [
        index.compare_features(index.compensate_features(entries[rows], penalties[rows]), penalties[rows])
        for rows in split_batches(len(entries))
    ]
    prior_weight, local_scales = _compute_prior_weight(len(entries)), {}
    for parts in zip(*batches, strict=True):
        distances = np.hstack([part.distances for part in parts]) + np.float32(1e-9)
        neighbours = np.hstack([part.neighbours for part in parts])
        tolerance = np.hstack([np.broadcast_to(part.tolerance, part.distances.shape) for part in parts])
        log_scales = np.log(distances)
        log_scales += prior_weight * (np.median(log_scales, axis=1, keepdims=True) - log_scales)
        excess = compute_excess(distances, gather_entries(log_scales, neighbours).mean(axis=2), tolerance)
        squares = np.square(excess - np.median(excess, axis=1, keepdims=True))
        std = np.sqrt(gather_entries(squares, neighbours).mean(axis=2))
        stability = _compute_stability(std, _get_min_std(parts[0].name))
        local_scales[parts[0].name] = np.stack([log_scales, stability], axis=2).astype(np.float32, "C")
    return local_scales


def fit_fusion(scorer: Scorer, distances: np.ndarray, span_s: float) -> Scorer:
    """Return `scorer` with `centre`, `scale` and `weights` from held-out `distances` (n, components)."""
    names, trim_count = [name for name, _ in scorer.components], len(distances) // 10
    centre = np.sort(distances, axis=0)[trim_count : len(distances) - trim_count].mean(axis=0)
    scale = np.array([_get_min_std(name) for name in names])
    if not scorer.local_scales:
        scale *= np.abs(centre) + 1e-6
        scale /= _compute_stability(distances.std(axis=0), scale)
    scale[np.isin(names, _SPECTRAL_COMPONENTS)] /= min(span_s / _SETTLED_S, 1) ** 0.25
    weights = np.array([np.divide(_WEIGHTS.get(name, (1, 1)), names.count(name)) for name in names]).T
    return replace(scorer, centre=centre, scale=scale, weights=weights / weights.sum(axis=1, keepdims=True))


def fit_limits(scorer: Scorer, deviations: np.ndarray) -> np.ndarray:
    """Return `Scorer.limits`. deviations: (n, components), z-scores times stability of normal windows."""
    is_level = np.array([name == views.LEVEL for name, _ in scorer.components])
    min_limits = np.where(is_level, _MIN_LEVEL_LIMIT * _MIN_STD / scorer.scale, _MIN_LIMIT)
    limits = np.maximum(min_limits, _LIMIT_MARGIN * np.quantile(deviations, _LIMIT_QUANTILE, axis=0))
    # A small sample has not reached that quantile.
    return limits * (1 + _PRIOR_WINDOW_COUNT / 4 / len(deviations))
