"""Selects a bank's entries: bounded sampling, coreset selection and SMOTE oversampling."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from edge_asd.models.features import WindowFeatures
from edge_asd.scoring.memory_bank import normalize_vectors

_MAX_SAMPLE_SIZE = 2000
# The uniform sample consists of runs of consecutive windows, which preserve the duration of events.
_RUN_LENGTH = 24
# Coreset selection needs only approximate distances, which a random projection preserves.
_PROJECTION_DIM = 64
_SMOTE_TARGET_RATIO = 0.2
_SMOTE_NEIGHBOUR_COUNT = 2


@dataclass(frozen=True)
class ReferenceWindows:
    """Window features, with the index of the reference that each window is from."""

    features: WindowFeatures = field(default_factory=WindowFeatures)
    reference_indices: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    def __len__(self) -> int:
        return len(self.reference_indices)

    def __getitem__(self, rows: np.ndarray | slice) -> "ReferenceWindows":
        return ReferenceWindows(self.features[rows], self.reference_indices[rows])

    @property
    def origins(self) -> np.ndarray:
        """(n, 2): the reference index and the start time in seconds."""
        return np.stack([self.reference_indices, self.features.start_s], axis=1)

    @staticmethod
    def from_features(features: WindowFeatures, reference_index: int) -> "ReferenceWindows":
        return ReferenceWindows(features, np.full(len(features), reference_index))

    @staticmethod
    def concatenate(parts: Sequence["ReferenceWindows"]) -> "ReferenceWindows":
        indices = np.concatenate([np.empty(0, int), *(part.reference_indices for part in parts)])
        return ReferenceWindows(WindowFeatures.concatenate([part.features for part in parts]), indices)


class WindowSampler:
    """Samples any number of windows in bounded memory and linear time.

    The coreset retains rare windows, for the bank's entries. The uniform sample is for statistics.
    """

    def __init__(self, max_entries: int) -> None:
        self._max_entries = max_entries
        self._candidates: list[ReferenceWindows] = []
        self._candidate_ordinals = [np.empty(0, int)]
        self._sample: list[ReferenceWindows] = []
        self._total_count = self._pending_count = 0
        self._run_stride = 1

    def add_windows(self, windows: ReferenceWindows) -> None:
        self._candidate_ordinals.append(ordinals := self._total_count + np.arange(len(windows)))
        self._sample.append(windows[ordinals // _RUN_LENGTH % self._run_stride == 0])
        self._candidates.append(windows)
        self._total_count += len(windows)
        self._pending_count += len(windows)
        while self._total_count > self._run_stride * _MAX_SAMPLE_SIZE:
            sample = self.get_uniform_sample()
            self._sample = [sample[np.arange(len(sample)) // _RUN_LENGTH % 2 == 0]]
            self._run_stride *= 2
        if self._pending_count > 3 * self._max_entries:
            coreset, ordinals = self._reduce_candidates(self._max_entries)
            self._candidates, self._candidate_ordinals, self._pending_count = [coreset], [ordinals], 0

    @property
    def is_complete(self) -> bool:
        """Whether the uniform sample contains every window."""
        return self._run_stride == 1

    def get_uniform_sample(self) -> ReferenceWindows:
        return ReferenceWindows.concatenate(self._sample)

    def select_coreset(self, max_size: int | None = None) -> ReferenceWindows:
        return self._reduce_candidates(max_size or self._max_entries)[0]

    def _reduce_candidates(self, size: int) -> tuple[ReferenceWindows, np.ndarray]:
        candidates = ReferenceWindows.concatenate(self._candidates)
        ordinals = np.concatenate(self._candidate_ordinals)
        rows = _select_coreset_rows(candidates.features, ordinals, size)
        return candidates[rows], ordinals[rows]


def _project_features(features: WindowFeatures) -> np.ndarray:
    """Return (n, _PROJECTION_DIM): a random projection in which all views have equal weight."""
    rng, total = np.random.default_rng(0), np.zeros((len(features), _PROJECTION_DIM), np.float32)
    for view in features.views.values():
        vectors = view.reshape(len(view), -1)
        projection = rng.standard_normal((vectors.shape[1], _PROJECTION_DIM), np.float32)
        projected = (vectors - vectors.mean(axis=0)) @ projection
        total += projected / (np.median(np.linalg.norm(projected, axis=1)) + 1e-12)
    return total


def _select_coreset_rows(features: WindowFeatures, ordinals: np.ndarray, size: int) -> np.ndarray:
    """Return sorted row indices: half evenly spaced over `ordinals`, the rest by farthest-point sampling."""
    if len(features) <= size:
        return np.arange(len(features))
    points = _project_features(features)
    squared_norms = np.square(points).sum(axis=1)
    grid = np.linspace(ordinals[0], ordinals[-1], (size + 1) // 2)
    uniform_rows = np.unique(np.searchsorted(ordinals, grid))
    min_distances = np.full(len(features), np.inf, np.float32)
    for step in range(size):
        row = uniform_rows[step] if step < len(uniform_rows) else min_distances.argmax()
        distances = squared_norms + squared_norms[row] - 2 * (points @ points[row])
        np.minimum(min_distances, distances, out=min_distances)
        min_distances[row] = -np.inf
    return np.flatnonzero(min_distances == -np.inf)


def sample_smote_pairs(
    vectors: np.ndarray, is_target: np.ndarray, exclusion_mask: np.ndarray, cosine: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Draw synthetic entries for a sparse target domain: parent rows (k, 2) and interpolation weights (k,).

    vectors: (n, dim). is_target: bool (n,). exclusion_mask: bool (n, n), pairs too close in time to be used.
    """
    rows = np.flatnonzero(is_target)
    is_allowed = ~exclusion_mask[np.ix_(rows, rows)]
    missing_count = int(_SMOTE_TARGET_RATIO * (len(vectors) - len(rows))) - len(rows)
    if missing_count <= 0 or not is_allowed.any():
        return np.empty((0, 2), np.intp), np.empty(0, np.float32)
    points = normalize_vectors(vectors[rows]) if cosine else vectors[rows]
    distances = np.array([np.square(points - point).sum(axis=1) for point in points])
    order = np.where(is_allowed, distances, np.inf).argsort(axis=1)
    rng = np.random.default_rng(0)
    anchors = rng.choice(np.flatnonzero(is_allowed.any(axis=1)), missing_count)
    ranks = rng.integers(np.minimum(_SMOTE_NEIGHBOUR_COUNT, is_allowed[anchors].sum(axis=1)))
    return rows[np.stack([anchors, order[anchors, ranks]], axis=1)], rng.random(missing_count, np.float32)


def oversample_view(view: np.ndarray, parents: np.ndarray, weights: np.ndarray, cosine: bool) -> np.ndarray:
    """Return `view` (n, bands, dim), followed by the synthetic entries from `sample_smote_pairs`."""
    view = normalize_vectors(view) if cosine else view
    anchors, neighbours = view[parents.T]
    return np.concatenate([view, anchors + weights[:, None, None] * (neighbours - anchors)])
