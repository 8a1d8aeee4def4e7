"""Matched filters for known faults: each fault's feature shift, whitened by the normal covariance."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from edge_asd.models.features import WindowFeatures
from edge_asd.scoring.index import FeatureIndex
from edge_asd.scoring.scorer import compute_exclusion_mask
from edge_asd.scoring.threshold import compute_exceedance_probability

# Shrinkage of the normal covariance towards the identity, as there are fewer entries than features.
_SHRINKAGE = 0.5
_FOLD_COUNT = 10
_MIN_MODE_ENTRIES = 20
_POWER_ITERATION_COUNT = 8
_MAX_ENTRIES = 1000
# Shifts below about this many standard errors are attenuated, to avoid overfitting to one example.
_MIN_STANDARD_ERRORS = 2.5
# A filter's score is positive for this fraction of normal windows. More degrades the ranking of other faults.
_POSITIVE_SCORE_FRACTION = 0.02
# A window can match a fault only if the fault's shift explains this fraction of its excess energy.
_MIN_EXPLAINED_FRACTION = 0.2


@dataclass(frozen=True)
class FeatureScaler:
    """Standardizes feature vectors by the within-mode standard deviation of a bank's entries.

    centres: (modes, features). The between-mode variance is excluded, as it is much larger than a fault's.
    scale: (features,).
    """

    centres: np.ndarray
    scale: np.ndarray

    @staticmethod
    def fit(entries: np.ndarray) -> "FeatureScaler":
        modes = _cluster_modes(entries)
        unique_modes, centre_indices = np.unique(modes, return_inverse=True)
        centres = np.stack([entries[modes == mode].mean(axis=0) for mode in unique_modes])
        scale = (entries - centres[centre_indices]).std(axis=0)
        return FeatureScaler(centres, scale + np.float32(0.1 * np.median(scale) + 1e-9))

    def scale_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Standardize each row of `vectors` (n, features) relative to its nearest mode centre."""
        distances = [np.square((vectors - centre) / self.scale).sum(axis=1) for centre in self.centres]
        return (vectors - self.centres[np.argmin(distances, axis=0)]) / self.scale


def _cluster_modes(vectors: np.ndarray) -> np.ndarray:
    """Return each vector's operating mode (n,): clusters are bisected while that halves their variance."""
    centred = vectors - vectors.mean(axis=0)
    direction = centred[np.square(centred).sum(axis=1).argmax()]
    for _ in range(_POWER_ITERATION_COUNT):
        direction = centred @ direction @ centred
        direction /= np.linalg.norm(direction) + 1e-12
    projections = centred @ direction
    is_upper = projections > 0
    for _ in range(_POWER_ITERATION_COUNT):
        if min(is_upper.sum(), (~is_upper).sum()) < _MIN_MODE_ENTRIES:
            return np.zeros(len(vectors), int)
        is_upper = projections > (projections[is_upper].mean() + projections[~is_upper].mean()) / 2
    parts = vectors[~is_upper], vectors[is_upper]
    modes = np.zeros(len(vectors), int)
    if sum(len(part) * part.var(axis=0).sum() for part in parts) < np.square(centred).sum() / 2:
        modes[~is_upper] = _cluster_modes(parts[0])
        modes[is_upper] = modes.max() + 1 + _cluster_modes(parts[1])
    return modes


def compute_fault_shifts(index: FeatureIndex, fault: WindowFeatures, peers: WindowFeatures) -> np.ndarray:
    """Return (n, features): each fault window minus the mean of the nearest normal windows of its machine.

    peers: normal windows of the other machines that the fault may have been recorded on.
    """
    machine_vectors = [index.compute_entry_vectors()]
    scaler = FeatureScaler.fit(machine_vectors[0])
    fault_vectors = scaler.scale_vectors(index.compute_vectors(index.compensate_features(fault).views))
    if len(peers):
        machine_vectors.append(index.compute_vectors(index.compensate_features(peers).views))
    baselines, min_distances = [], []
    for normal in map(scaler.scale_vectors, machine_vectors):
        distances = np.square(normal).sum(axis=1) - 2 * fault_vectors @ normal.T
        is_near = distances <= np.quantile(distances, 1 / 2, axis=1, keepdims=True)
        baselines.append(is_near @ normal / is_near.sum(axis=1, keepdims=True))
        min_distances.append(distances.min(axis=1))
    return (fault_vectors - np.choose(np.argmin(min_distances, axis=0)[:, None], baselines)) * scaler.scale


@dataclass(frozen=True)
class FaultClassifier:
    """The last axis of each array has one column per label.

    filters: minus `offsets`, their responses have mean 0 and standard deviation 1 on held-out normal windows.
    max_normal_responses: the largest response to a normal window.
    directions: the fault shifts, normalized to unit length.
    normal_energy: the 95th percentile of the squared norm of normal windows.
    independent_count: the number of non-overlapping normal windows, which sets the degrees of freedom.
    """

    labels: list[str]
    scaler: FeatureScaler
    filters: np.ndarray
    offsets: np.ndarray
    max_normal_responses: np.ndarray
    directions: np.ndarray
    normal_energy: float
    independent_count: int

    @staticmethod
    def fit(
        index: FeatureIndex,
        origins: np.ndarray,
        guard_s: np.ndarray,
        examples: dict[str, tuple[np.ndarray, float]],
    ) -> "FaultClassifier":
        """examples: by label, the mean of `compute_fault_shifts` and its number of independent windows."""
        vectors = index.compute_entry_vectors()
        scaler, step = FeatureScaler.fit(vectors), len(origins) // _MAX_ENTRIES + 1
        entries = scaler.scale_vectors(vectors).astype(float)
        normal, origins = entries[::step], origins[::step]
        shifts = np.stack([shift / scaler.scale for shift, _ in examples.values()], axis=1).astype(float)
        error_variance = _MIN_STANDARD_ERRORS**2 / np.array([count for _, count in examples.values()])
        shifts *= shifts**2 / (shifts**2 + error_variance)

        held_out = np.empty((len(normal), len(examples)))
        for rows in np.array_split(np.arange(len(normal)), min(_FOLD_COUNT, len(normal))):
            excluded = compute_exclusion_mask(origins[rows], origins, guard_s).any(axis=0)
            training = normal[~excluded] if (~excluded).sum() > 2 else np.delete(normal, rows, axis=0)
            held_out[rows] = (normal[rows] - training.mean(axis=0)) @ _fit_discriminants(training, shifts)
        std = held_out.std(axis=0) + 1e-9
        filters, offsets = _fit_discriminants(normal, shifts) / std, held_out.mean(axis=0) / std
        return FaultClassifier(
            labels=list(examples),
            scaler=scaler,
            filters=filters,
            offsets=offsets,
            max_normal_responses=np.concatenate([held_out / std, entries @ filters]).max(axis=0) - offsets,
            directions=shifts / (np.linalg.norm(shifts, axis=0) + 1e-12),
            normal_energy=float(np.quantile(np.square(entries).sum(axis=1), 0.95)),
            independent_count=len(np.unique(np.stack([origins[:, 0], origins[:, 1] // 10]), axis=1).T),
        )

    def classify_vectors(
        self, vectors: np.ndarray, false_alarms_per_week: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's best label index and its score, each (n,). The score is -inf without a match."""
        scaled = self.scaler.scale_vectors(vectors)
        probability = compute_exceedance_probability(false_alarms_per_week / len(self.labels))
        degrees_of_freedom = max(self.independent_count - 2, 2)
        zero_level, threshold = -stdtrit(degrees_of_freedom, [_POSITIVE_SCORE_FRACTION, probability])
        threshold = np.maximum(threshold, np.maximum(zero_level, self.max_normal_responses) + 1)
        scores = (scaled @ self.filters - self.offsets - zero_level) / (threshold - zero_level)
        explained_energy = np.square(np.maximum(scaled @ self.directions, 0))
        excess_energy = np.square(scaled).sum(axis=1, keepdims=True) - self.normal_energy
        scores[explained_energy < _MIN_EXPLAINED_FRACTION * excess_energy] = -np.inf
        label_indices = np.where(
            scores.max(axis=1) < 1, scores.argmax(axis=1), (explained_energy * (scores >= 1)).argmax(axis=1)
        )
        return label_indices, scores[np.arange(len(label_indices)), label_indices]


def _fit_discriminants(normal: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return Fisher's discriminant for each column of `shifts`, solved in the smaller dual space."""
    normal = normal - normal.mean(axis=0)
    ridge = len(normal) * _SHRINKAGE / (1 - _SHRINKAGE) * np.eye(len(normal))
    filters = shifts - normal.T @ np.linalg.solve(normal @ normal.T + ridge, normal @ shifts)
    return filters / ((filters * shifts).sum(axis=0) + 1e-12)
