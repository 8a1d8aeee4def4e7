"""Normalizes the distances of all bands and views by the local density, and fuses them into raw scores."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge_asd.models.features import WindowFeatures
from edge_asd.scoring.index import UNDENOISED_COMPONENTS, FeatureIndex, flatten_views
from edge_asd.scoring.memory_bank import QUERY_BATCH_SIZE, gather_entries

# The raw score of a window in which one component reaches its limit; about the lowest alarm threshold.
_LIMIT_SCORE = 1.9
# Below this mean stability a window is in an unsteady operating mode, and its score is attenuated further.
# The long tail of such a mode would otherwise raise the threshold for all modes.
_UNSTABLE_MODE_STABILITY = 0.75


class Distances(NamedTuple):
    """values: (n, components), normalized if the scorer has local scales.

    stability: (n, components), in (0, 1]: lower where the nearest normal windows themselves vary much.
    nearest: (n, bands), the nearest entry in each band.
    """

    values: np.ndarray
    stability: np.ndarray
    nearest: np.ndarray


@dataclass(frozen=True)
class Scorer:
    """A component is one type of change in one band or, without an index, one output of the model.

    origins: (entries, 2), the reference index and start time in seconds of each entry.
    guard_s: (references,), the minimum difference in start time between independent windows.
    components: the name and band index of each component. Empty without an index.
    local_scales: by component name, (bands, entries, 2), empty to keep raw distances. For each entry, the log
        of its own held-out distance, and the stability near it, by which deviations are multiplied.
    centre, scale: (components,), standardize the distances by those of held-out normal windows.
    weights: (2, components), for multi-view scoring, which takes the weighted RMS of the positive z-scores.
        None to take the mean distance, as in the papers.
    limits: (components,), the z-score times stability that alarms by itself, so that a gross change in a
        single band, such as a loud new tone, is not averaged away.
    held_out_scores: (2, n), `fuse_distances` of normal windows against the entries independent of them.
    """

    origins: np.ndarray
    guard_s: np.ndarray
    index: FeatureIndex | None = None
    components: list[tuple[str, int]] = field(default_factory=list)
    local_scales: dict[str, np.ndarray] = field(default_factory=dict)
    centre: np.ndarray | float = 0
    scale: np.ndarray | float = 1
    weights: np.ndarray | None = None
    limits: np.ndarray | float = np.inf
    held_out_scores: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))

    def compensate_features(
        self, features: WindowFeatures, penalties: np.ndarray | None = None
    ) -> WindowFeatures:
        return self.index.compensate_features(features, penalties) if self.index else features

    def compute_distances(
        self, compensated: WindowFeatures, penalties: np.ndarray | None = None
    ) -> Distances:
        """penalties: (n, entries), see `MemoryBank.find_neighbours`."""
        if not self.index:
            outputs = flatten_views(compensated.views.values())
            return Distances(outputs, np.ones_like(outputs), np.zeros(outputs.shape, np.intp))
        parts, reliability = [], self.index.compute_reliability(compensated)
        for name, distances, neighbours, tolerance in self.index.compare_features(compensated, penalties):
            if self.local_scales:
                local_scales = gather_entries(self.local_scales[name], neighbours).mean(axis=2)
                log_scales, stability = local_scales[..., 0], local_scales[..., 1]
                excess = stability * compute_excess(distances, log_scales, tolerance)
                distances = 1 + (reliability * excess if name in UNDENOISED_COMPONENTS else excess)
            else:
                stability = np.ones_like(distances)
            parts.append((distances, stability, neighbours[..., 0]))
        return Distances(*(np.concatenate(arrays).T for arrays in zip(*parts, strict=True)))

    def compute_held_out_distances(self, features: WindowFeatures, penalties: np.ndarray) -> Distances:
        """Like `compute_distances`, for any number of uncompensated windows."""
        batches = [
            self.compute_distances(self.compensate_features(features[rows], penalties[rows]), penalties[rows])
            for rows in split_batches(len(features))
        ]
        return Distances(*map(np.concatenate, zip(*batches, strict=True)))

    def compute_z_scores(self, distances: Distances) -> np.ndarray:
        return (distances.values - self.centre) / self.scale

    def fuse_distances(self, distances: Distances) -> np.ndarray:
        """Return raw scores (2, n): of each window, and of its evidence for a faint, lasting change."""
        if self.weights is None:
            return np.tile(distances.values.mean(axis=1, dtype=float), (2, 1))
        z_scores = np.maximum(self.compute_z_scores(distances), 0, dtype=float)
        scores = np.sqrt(self.weights @ np.square(z_scores).T)
        scores[0] *= np.minimum(distances.stability @ self.weights[0] / _UNSTABLE_MODE_STABILITY, 1) ** 2
        fractions = (z_scores * distances.stability / self.limits).max(axis=1)
        scores[0] = np.maximum(scores[0], _LIMIT_SCORE * fractions * np.minimum(fractions, 1) ** 2)
        return scores


def compute_excess(
    distances: np.ndarray, log_scales: np.ndarray, tolerance: np.ndarray | float
) -> np.ndarray:
    """Return the fraction by which `distances` exceed their normal scale."""
    return (distances + tolerance) / (np.exp(log_scales) + tolerance) - 1


def split_batches(count: int) -> list[slice]:
    return [slice(start, start + QUERY_BATCH_SIZE) for start in range(0, count, QUERY_BATCH_SIZE)]


def compute_exclusion_mask(
    query_origins: np.ndarray, entry_origins: np.ndarray, guard_s: np.ndarray
) -> np.ndarray:
    """Return bool (queries, entries): True for pairs from one reference, less than its `guard_s` apart."""
    references, start_s = query_origins[:, :1], query_origins[:, 1:]
    query_guard_s, entry_start_s = guard_s[references.astype(int)], entry_origins[:, 1]
    return (
        (references == entry_origins[:, 0])
        & (start_s - query_guard_s < entry_start_s)
        & (entry_start_s < start_s + query_guard_s)
    )


def convert_to_penalties(exclusion_mask: np.ndarray) -> np.ndarray:
    return np.where(exclusion_mask, np.float32(np.inf), np.float32(1))
