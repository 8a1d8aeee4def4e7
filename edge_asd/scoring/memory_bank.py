"""Nearest-neighbour search that selects a neighbour independently in each band (BEAM)."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

NEIGHBOUR_COUNT = 8
VARMIN_NEIGHBOUR_COUNT = 4
# Relative to each neighbour's squared distance. It limits extrapolation beyond the neighbours.
_RECONSTRUCTION_RIDGE = 0.1
QUERY_BATCH_SIZE = 64  # Bounds the size of the temporary (bands, queries, entries) array.
_HALF_WEIGHT_ERROR_DB = 4.0  # Predicted error at which a bin's weight is 0.5.


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale to unit L2 norm along the last axis."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-20)


def compute_error_weights(
    error_variance: np.ndarray, half_weight_error_db: float = _HALF_WEIGHT_ERROR_DB
) -> np.ndarray:
    """Return the weight of a squared difference between estimates with a total `error_variance` in dB²."""
    return 1 / (1 + error_variance / np.float32(half_weight_error_db**2))


@dataclass(frozen=True)
class MemoryBank:
    """The bank's entries for one view.

    entries: (bands, n, dim), relative to `centre` (bands, 1, dim) to limit float32 rounding error.
    offsets: (bands, n), subtracted from the distance to each entry, or None.
    error_variance: (bands, n, dim), the squared predicted errors of the entries, or None.
    """

    entries: np.ndarray
    centre: np.ndarray
    cosine: bool
    offsets: np.ndarray | None = None
    error_variance: np.ndarray | None = None

    @staticmethod
    def from_view(view: np.ndarray, cosine: bool, error_scale: np.ndarray | None = None) -> "MemoryBank":
        """view, error_scale: (n, bands, dim)."""
        entries = (normalize_vectors(view) if cosine else view).transpose(1, 0, 2)
        centre = entries.mean(axis=1, keepdims=True)
        variance = None if error_scale is None else np.square(error_scale).transpose(1, 0, 2).copy()
        return MemoryBank(np.ascontiguousarray(entries - centre), centre, cosine, error_variance=variance)

    @cached_property
    def _half_squared_norms(self) -> np.ndarray:
        return 0.5 * np.einsum("bnd,bnd->bn", self.entries, self.entries)[:, None]

    def _convert_to_distance(self, half_squared: np.ndarray) -> np.ndarray:
        # Between unit vectors, half the squared distance is 1 - cos.
        return half_squared if self.cosine else np.sqrt(2 * np.maximum(half_squared, 0))

    def _compute_partial_distances(self, queries: np.ndarray) -> np.ndarray:
        """Return (bands, queries, entries): half the squared distances, without the query norm term."""
        products = queries @ self.entries.transpose(0, 2, 1)
        return np.subtract(self._half_squared_norms, products, out=products)

    def _compute_distances(self, queries: np.ndarray) -> np.ndarray:
        query_terms = 0.5 * np.square(queries).sum(axis=2, keepdims=True)
        return self._convert_to_distance(self._compute_partial_distances(queries) + query_terms)

    def _prepare_queries(self, view: np.ndarray) -> np.ndarray:
        return (normalize_vectors(view) if self.cosine else view).transpose(1, 0, 2) - self.centre

    def find_neighbours(self, view: np.ndarray, penalties: np.ndarray | None = None) -> np.ndarray:
        """Return the indices (bands, n, NEIGHBOUR_COUNT) of the nearest entries, the nearest first.

        view: (n, bands, dim).
        penalties: (n, entries), factors for the squared distances; inf excludes an entry.
        The nearest entry is repeated if too few are allowed.
        """
        queries = self._prepare_queries(view)
        if self.offsets is not None:
            costs = self._compute_distances(queries) - self.offsets[:, None]
            if penalties is not None:
                costs[:, np.isinf(penalties)] = np.inf
        else:
            costs = self._compute_partial_distances(queries)
            if penalties is not None:
                costs += 0.5 * np.square(queries).sum(axis=2, keepdims=True)
                costs = np.maximum(costs, 1e-12, out=costs) * penalties
        rows = costs.reshape(-1, costs.shape[2])
        row_indices, indices = np.arange(len(rows)), np.empty((NEIGHBOUR_COUNT, len(rows)), np.intp)
        # For a few neighbours, repeated argmin is faster than argpartition, and it also sorts them.
        for rank in range(NEIGHBOUR_COUNT):
            nearest = rows.argmin(axis=1, out=indices[rank])
            if rank and (penalties is not None or rank >= rows.shape[1]):
                np.copyto(nearest, indices[0], where=np.isinf(rows[row_indices, nearest]))
            rows[row_indices, nearest] = np.inf
        return indices.T.reshape(*costs.shape[:2], NEIGHBOUR_COUNT)

    def get_entries(self, indices: np.ndarray) -> np.ndarray:
        """Return the entries (bands, n, k, dim) at `indices` (bands, n, k), without the centring."""
        return gather_entries(self.entries, indices) + self.centre[:, None]

    def compute_distances(
        self, view: np.ndarray, indices: np.ndarray, error_scale: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the distances (bands, n) to the best affine combination of the entries at `indices`.

        One index gives the nearest-neighbour distance. More interpolate between the calibrated conditions,
        such as speeds or mixtures of background noise, and average out the noise of single entries.
        view, error_scale: (n, bands, dim). indices: (bands, n, k).
        """
        differences = gather_entries(self.entries, indices) - self._prepare_queries(view)[:, :, None]
        if error_scale is not None and self.error_variance is not None:
            variance = gather_entries(self.error_variance, indices[..., :1])
            variance += np.square(error_scale).transpose(1, 0, 2)[:, :, None]
            differences *= np.sqrt(compute_error_weights(variance))
        residuals = _compute_residuals(differences) if indices.shape[2] > 1 else differences[:, :, 0]
        distances = self._convert_to_distance(0.5 * np.einsum("bnd,bnd->bn", residuals, residuals))
        if self.offsets is not None:
            distances -= gather_entries(self.offsets, indices)[..., 0]
        return distances

    def fit_varmin(self, exclusion_mask: np.ndarray) -> "MemoryBank":
        """Return a copy with offsets for sparse regions, scaled to minimize the variance of normal scores.

        exclusion_mask: bool (entries, entries), True for dependent pairs, including the diagonal.
        """
        count = min(VARMIN_NEIGHBOUR_COUNT, int((~exclusion_mask).sum(axis=1).min()))
        spacing, min_distances = np.empty((2, *self.entries.shape[:2]), np.float32)
        nearest = np.empty(spacing.shape, np.intp)
        for start in range(0, len(exclusion_mask), QUERY_BATCH_SIZE):
            rows = slice(start, start + QUERY_BATCH_SIZE)
            distances = np.where(exclusion_mask[rows], np.inf, self._compute_distances(self.entries[:, rows]))
            nearest[:, rows], min_distances[:, rows] = distances.argmin(axis=2), distances.min(axis=2)
            spacing[:, rows] = np.partition(distances, count - 1, axis=2)[:, :, :count].mean(axis=2)
        neighbour_spacing = np.take_along_axis(spacing, nearest, axis=1)
        neighbour_spacing -= neighbour_spacing.mean(axis=1, keepdims=True)
        variance = np.square(neighbour_spacing).mean(axis=1)
        covariance = (min_distances * neighbour_spacing).mean(axis=1)
        alpha = np.divide(covariance, variance, out=np.zeros_like(variance), where=variance > 1e-14)
        return replace(self, offsets=alpha[:, None] * spacing)


def gather_entries(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Index per-entry `values` (bands, entries, ...) with `indices` (bands or 1, n, k)."""
    band_offsets = values.shape[1] * np.arange(len(values))[:, None, None]
    return values.reshape(-1, *values.shape[2:]).take(indices + band_offsets, axis=0)


def _compute_residuals(differences: np.ndarray) -> np.ndarray:
    """Return the shortest combination (..., dim) of `differences` (..., k, dim) whose weights sum to 1."""
    gram = differences @ differences.swapaxes(-1, -2).copy()
    diagonal = np.einsum("...kk->...k", gram)
    diagonal *= 1 + _RECONSTRUCTION_RIDGE
    diagonal += 1e-9
    weights = np.linalg.solve(gram, np.ones((*gram.shape[:-1], 1), np.float32)).swapaxes(-1, -2)
    return (weights @ differences)[..., 0, :] / weights.sum(axis=-1)
