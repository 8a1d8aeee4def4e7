"""The normal windows of a bank, and the comparison of new windows with them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edge_asd import views
from edge_asd.models.features import Views, WindowFeatures
from edge_asd.scoring.compensation import compensate_gain, compensate_speed
from edge_asd.scoring.memory_bank import MemoryBank, gather_entries, normalize_vectors
from edge_asd.scoring.spectral_peaks import Comparison, ModulationBank, ToneBank

_TEMPLATE_NEIGHBOUR_COUNT = 4
# RMS changes in dB that a healthy machine shows with temperature and load, however steady its calibration.
_TOLERANCES_DB = {views.LEVEL: 2.0, views.PEAKS: 2.0, views.FLUCTUATION: 0.5, views.FLUX: 0.5}
# Part of each tolerance is for changes of background noise, which a second microphone removes.
_DENOISED_TOLERANCE_FACTOR = 0.5
# The two-microphone network does not remove background noise from these components, or only in part.
UNDENOISED_COMPONENTS = (views.ENVELOPE, views.NEW_RHYTHM, views.MODULATION, views.NEW_MODULATION, views.FLUX)


@dataclass(frozen=True)
class FeatureIndex:
    """The entries of each view. Only the embedded model's multi-view features have tones and modulation.

    interpolate: measure distances to a combination of the nearest entries, not to the nearest one.
    """

    memory_banks: dict[str, MemoryBank]
    tone_bank: ToneBank | None
    modulation_banks: dict[str, ModulationBank]
    interpolate: bool

    @staticmethod
    def from_features(features: WindowFeatures, cosine: bool, interpolate: bool) -> "FeatureIndex":
        dense_views, levels, error_scales = dict(features.views), features.levels, features.error_scales
        tone_bank = None
        if (tones := dense_views.pop(views.TONES, None)) is not None:
            tone_bank = ToneBank.from_view(tones, levels[views.TONES], error_scales.get(views.TONES))
        modulation_banks = {
            name: ModulationBank.from_view(dense_views.pop(name), levels[name])
            for name in (views.ENVELOPE, views.MODULATION)
            if name in dense_views
        }
        memory_banks = {
            name: MemoryBank.from_view(view, cosine, error_scales.get(name))
            for name, view in dense_views.items()
        }
        return FeatureIndex(memory_banks, tone_bank, modulation_banks, interpolate)

    @cached_property
    def _level_spectra(self) -> np.ndarray:
        """(entries, mels), in dB."""
        bank = self.memory_banks[views.LEVEL]
        return flatten_views([(bank.entries + bank.centre).swapaxes(0, 1)])

    @cached_property
    def _shape_bank(self) -> MemoryBank:
        return MemoryBank.from_view(_remove_mean_level(self._level_spectra), cosine=False)

    @cached_property
    def _typical_error_db(self) -> float:
        """The median error that the two-microphone network predicts for the level; 0 for one microphone."""
        bank = self.memory_banks.get(views.LEVEL)
        if bank is None or bank.error_variance is None:
            return 0
        return float(np.median(np.sqrt(bank.error_variance).mean(axis=(0, 2))))

    def compute_reliability(self, features: WindowFeatures) -> np.ndarray | float:
        """Return (n,) factors for UNDENOISED_COMPONENTS: below 1 in more noise than at calibration."""
        if not self._typical_error_db:
            return 1
        error_db = features.error_scales[views.LEVEL].mean(axis=(1, 2))
        return np.square(np.minimum(self._typical_error_db / error_db, 1))

    def compensate_features(
        self, features: WindowFeatures, penalties: np.ndarray | None = None
    ) -> WindowFeatures:
        """Remove slip and gain drift, relative to the entries with the most similar coarse spectrum."""
        if not self.tone_bank:
            return features
        shapes = _remove_mean_level(flatten_views([features.views[views.LEVEL]]))
        indices = self._shape_bank.find_neighbours(shapes, penalties)[..., :_TEMPLATE_NEIGHBOUR_COUNT]
        neighbours = {views.TONES: self.tone_bank.prominences.get_entries(indices)} | {
            name: gather_entries(bank.prominences, indices).astype(np.float32)
            for name, bank in self.modulation_banks.items()
        }
        templates = {name: values.mean(axis=2).swapaxes(0, 1) for name, values in neighbours.items()}
        return compensate_gain(compensate_speed(features, templates), self._level_spectra[indices[0, :, 0]])

    def compare_features(
        self, features: WindowFeatures, penalties: np.ndarray | None = None
    ) -> list[Comparison]:
        """Compare compensated `features` with the entries. penalties: see `MemoryBank.find_neighbours`."""
        query_views, levels, error_scales = features.views, features.levels, features.error_scales
        comparisons = []
        for name, bank in self.memory_banks.items():
            view = query_views[name]
            indices = bank.find_neighbours(view, penalties)[..., : None if self.interpolate else 1]
            distances = bank.compute_distances(view, indices, error_scales.get(name))
            tolerance = _TOLERANCES_DB.get(name, 0) * view.shape[2] ** 0.5
            comparisons.append(Comparison(name, distances, indices, tolerance))
        if self.tone_bank:
            name = views.TONES
            comparisons += self.tone_bank.compare_features(
                query_views[name], levels[name], error_scales.get(name), penalties
            )
        for name, modulation_bank in self.modulation_banks.items():
            comparisons += modulation_bank.compare_features(name, query_views[name], levels[name], penalties)
        if error_scales:
            return [
                item._replace(tolerance=_DENOISED_TOLERANCE_FACTOR * item.tolerance) for item in comparisons
            ]
        return comparisons

    def compute_entry_vectors(self) -> np.ndarray:
        """Return (entries, features): the concatenated views of the entries."""
        banks = [*self.memory_banks.values(), *([self.tone_bank.prominences] if self.tone_bank else [])]
        entries = [bank.entries + bank.centre for bank in banks]
        if envelope_bank := self.modulation_banks.get(views.ENVELOPE):
            entries.append(envelope_bank.prominences)
        return flatten_views(values.swapaxes(0, 1) for values in entries)

    def compute_vectors(self, query_views: Views) -> np.ndarray:
        """Return (n, features) for compensated views, comparable with `compute_entry_vectors`."""
        dense_views = [
            normalize_vectors(query_views[name]) if bank.cosine else query_views[name]
            for name, bank in self.memory_banks.items()
        ]
        peak_names = (views.TONES, views.ENVELOPE) if self.tone_bank else ()
        return flatten_views([*dense_views, *(query_views[name] for name in peak_names)])


def _remove_mean_level(spectra: np.ndarray) -> np.ndarray:
    return (spectra - spectra.mean(axis=1, keepdims=True))[:, None]


def flatten_views(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate views (n, bands, dim) to (n, features)."""
    return np.concatenate([view.reshape(len(view), -1) for view in arrays], axis=1)
