"""Compares the spectral peaks of a window with those of its nearest normal windows.

Noise can add peaks, but cannot remove one. A peak that all the neighbours share is attributed to the machine.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_asd import views
from edge_asd.scoring.memory_bank import MemoryBank, compute_error_weights, gather_entries

_SHARED_NEIGHBOUR_COUNT = 6
_FULL_WEIGHT_PROMINENCE_DB = 3  # A peak with this prominence in all neighbours has weight 1.
_DISTANCE_FLOOR_DB = 0.2  # Added to each distance, so that a band without peaks has a non-zero scale.
_HALF_WEIGHT_ERROR_DB = 1.2  # Predicted error at which a peak's weight is 0.5.
# The tones of a healthy machine vary with load and temperature by about this fraction of their prominence.
_TONE_TOLERANCE = 0.3
# A modulation line between two bins leaks this far below its peak into the next bins on either side.
_LEAKAGE_DB = (4, 12, 16, 19, 21)


class Comparison(NamedTuple):
    """One type of change in n windows.

    distances: (bands, n). neighbours: (bands or 1, n, k), the entries that they were measured against.
    tolerance: added to both a distance and its normal scale, so that much smaller changes have no effect.
    """

    name: str
    distances: np.ndarray
    neighbours: np.ndarray
    tolerance: np.ndarray | float = 0


def _compute_rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...d,...d->...", values, values) / np.float32(values.shape[-1]))


def _compact_entries(values: np.ndarray) -> np.ndarray:
    return values.swapaxes(0, 1).astype(np.float16, "C")


def _find_new_peaks(queries: np.ndarray, known_peaks: np.ndarray) -> np.ndarray:
    return np.maximum(queries - np.maximum(known_peaks, 0), 0)


def _add_leakage(peaks: np.ndarray) -> np.ndarray:
    """Widen `peaks` (bands, n, dim) by the spectral leakage that they would have between two bins."""
    spectra = peaks.swapaxes(0, 1).reshape(peaks.shape[1], -1)
    widened = spectra.copy()
    for offset, attenuation_db in enumerate(_LEAKAGE_DB, 1):
        skirts = spectra - attenuation_db
        np.maximum(widened[:, offset:], skirts[:, :-offset], out=widened[:, offset:])
        np.maximum(widened[:, :-offset], skirts[:, offset:], out=widened[:, :-offset])
    return widened.reshape(peaks.shape[1], len(peaks), -1).swapaxes(0, 1)


@dataclass(frozen=True)
class ToneBank:
    """prominences: of each bin of the fine spectrum. levels, error_scales: float16 (bands, entries, dim)."""

    prominences: MemoryBank
    levels: np.ndarray
    error_scales: np.ndarray | None

    @staticmethod
    def from_view(view: np.ndarray, levels: np.ndarray, error_scales: np.ndarray | None) -> "ToneBank":
        """Each argument is (entries, bands, dim), in dB."""
        compact_errors = None if error_scales is None else _compact_entries(error_scales)
        return ToneBank(MemoryBank.from_view(view, cosine=False), _compact_entries(levels), compact_errors)

    def compare_features(
        self,
        view: np.ndarray,
        levels: np.ndarray,
        error_scales: np.ndarray | None,
        penalties: np.ndarray | None,
    ) -> list[Comparison]:
        """Measure lost tones, new tones and the level of the shared tones, in features (n, bands, dim)."""
        indices = self.prominences.find_neighbours(view, penalties)[..., :_SHARED_NEIGHBOUR_COUNT]
        neighbours, queries = self.prominences.get_entries(indices), view.transpose(1, 0, 2)
        if self.error_scales is None:
            shared = neighbours.min(axis=2)
        else:
            # Noise may have masked a peak in one or two neighbours.
            upper_bounds = neighbours + gather_entries(self.error_scales, indices)
            shared = np.minimum(upper_bounds.min(axis=2), _select_rank(neighbours, 2))
        shared = np.maximum(shared, 0)
        median_levels = _select_rank(gather_entries(self.levels, indices).astype(np.float32), 3)
        level_weights = np.minimum(shared / _FULL_WEIGHT_PROMINENCE_DB, 1)
        changes = {
            views.LOST_TONE: np.maximum(shared - np.maximum(queries, 0), 0),
            views.NEW_TONE: _find_new_peaks(queries, neighbours.max(axis=2)),
            views.TONE_LEVEL: (levels.transpose(1, 0, 2) - median_levels) * level_weights,
        }
        if error_scales is not None:
            variance = np.square(error_scales).transpose(1, 0, 2)
            weights = np.sqrt(compute_error_weights(variance, _HALF_WEIGHT_ERROR_DB))
            changes = {name: change * weights for name, change in changes.items()}
        tolerance = _TONE_TOLERANCE * _compute_rms(shared)
        return [
            Comparison(name, _compute_rms(change) + _DISTANCE_FLOOR_DB, indices, tolerance)
            for name, change in changes.items()
        ]


def _select_rank(values: np.ndarray, rank: int) -> np.ndarray:
    """Return the order statistic `rank` along axis 2 of `values` (bands, n, k, dim)."""
    # An element-wise sorting network is much faster than np.sort on many short rows.
    rows = list(np.moveaxis(values, 2, 0))
    for first in range(rank + 1):
        for other in range(first + 1, len(rows)):
            rows[first], rows[other] = (
                np.minimum(rows[first], rows[other]),
                np.maximum(rows[first], rows[other]),
            )
    return rows[rank]


@dataclass(frozen=True)
class ModulationBank:
    """spectra: whole modulation spectra, as one band. prominences: float16 (bands, entries, dim), in dB."""

    spectra: MemoryBank
    prominences: np.ndarray

    @staticmethod
    def from_view(view: np.ndarray, levels: np.ndarray) -> "ModulationBank":
        """Each argument is (entries, bands, dim), in dB."""
        spectra = MemoryBank.from_view(levels.reshape(len(levels), 1, -1), cosine=False)
        return ModulationBank(spectra, _compact_entries(view))

    def compare_features(
        self, name: str, view: np.ndarray, levels: np.ndarray, penalties: np.ndarray | None
    ) -> list[Comparison]:
        """Measure the change of the whole spectrum `name`, and its new peaks, in features (n, bands, dim)."""
        spectra = levels.reshape(len(levels), 1, -1)
        indices = self.spectra.find_neighbours(spectra, penalties)
        known_peaks = _add_leakage(gather_entries(self.prominences, indices).astype(np.float32).max(axis=2))
        new_peaks = _compute_rms(_find_new_peaks(view.transpose(1, 0, 2), known_peaks)) + _DISTANCE_FLOOR_DB
        peak_name = views.NEW_RHYTHM if name == views.ENVELOPE else views.NEW_MODULATION
        return [
            Comparison(name, self.spectra.compute_distances(spectra, indices), indices),
            Comparison(peak_name, new_peaks, indices),
        ]
