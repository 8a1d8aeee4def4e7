"""Removes two harmless changes from a window before it is scored: motor slip and microphone gain drift."""

from collections.abc import Mapping
from functools import cache

import numpy as np
from scipy import sparse

from edge_asd import views
from edge_asd.models.features import WindowFeatures
from edge_asd.models.frontend import modulation
from edge_asd.models.frontend.embedded import BAND_COUNT, FINE_BIN_COUNT, MEL_COUNT, compute_band_edges_hz

# Microphone sensitivity drifts with temperature, humidity and age. Gain is compensated up to this limit.
MAX_DRIFT_DB = 2.0
# Interquartile range of the spectral difference at which half of the gain is compensated.
_HALF_COMPENSATION_IQR_DB = 1.5
# The slip of an induction motor varies by about 2 % with its load. One step is under half a fine bin.
SPEED_RATIOS = 1 + 0.0025 * np.arange(-10, 11)
_UNIT_RATIO_INDEX = len(SPEED_RATIOS) // 2
# A speed change must explain this fraction of the mismatch, or of the energy of the template's peaks.
_MIN_ALIGNMENT_GAIN = 0.15
_MODULATION_NOISE_DB = 1.5  # Lower peaks of a modulation template are estimation noise.
_MEL_VIEWS = (views.LEVEL, views.PEAKS, views.FLUCTUATION, views.FLUX)
_BIN_CENTRES_HZ = {
    views.LEVEL: compute_band_edges_hz(MEL_COUNT + 2)[1:-1],
    views.TONES: compute_band_edges_hz(FINE_BIN_COUNT + 2)[1:-1],
    views.ENVELOPE: modulation.ENVELOPE_RATES_HZ,
    views.MODULATION: modulation.BAND_RATES_HZ,
}


@cache
def _get_interpolation_taps(axis: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and Catmull-Rom weights (ratios, 4, bins) that read `axis` at each speed ratio."""
    centres_hz = _BIN_CENTRES_HZ[axis]
    positions = np.interp(np.outer(SPEED_RATIOS, centres_hz), centres_hz, np.arange(len(centres_hz)))
    starts = positions.astype(np.intp)
    basis = np.array([[0, -1, 2, -1], [2, 0, -5, 3], [0, 1, 4, -3], [0, 0, -1, 1]]) / 2
    weights = basis @ ((positions - starts)[:, None] ** np.arange(4)[:, None])
    indices = np.clip(starts[:, None] + np.arange(-1, 3)[:, None], 0, len(centres_hz) - 1)
    return indices, weights.astype(np.float32)


@cache
def _get_interpolation_matrix(axis: str) -> sparse.csr_array:
    """Return the taps as a matrix (ratios * bins, bins)."""
    indices, weights = (taps.swapaxes(1, 2).ravel() for taps in _get_interpolation_taps(axis))
    return sparse.csr_array(
        (weights, indices.astype(np.int32), np.arange(0, len(indices) + 1, 4, dtype=np.int32))
    )


def _resample_spectra(values: np.ndarray, axis: str, ratio_indices: np.ndarray) -> np.ndarray:
    """Read each window of `values` (n, ...) at its own speed ratio."""
    indices, weights = (taps[ratio_indices, None] for taps in _get_interpolation_taps(axis))
    spectra = values.reshape(len(values), -1, 1, indices.shape[-1])
    return (np.take_along_axis(spectra, indices, axis=3) * weights).sum(axis=2).reshape(values.shape)


def _correlate_speeds(spectra: np.ndarray, templates: np.ndarray, axis: str, band_count: int) -> np.ndarray:
    """Return (n, ratios, band_count): inner products of `templates` (n, bins) with resampled `spectra`."""
    resampled = (_get_interpolation_matrix(axis) @ spectra.T).reshape(
        len(SPEED_RATIOS), band_count, -1, len(spectra)
    )
    return np.einsum("rbdn,bdn->nrb", resampled, templates.T.reshape(resampled.shape[1:]).copy())


def compensate_speed(features: WindowFeatures, templates: Mapping[str, np.ndarray]) -> WindowFeatures:
    """Resample each window's spectra to the speed of its `templates`, the peaks of similar normal windows.

    A window has one speed, but each band is resampled only if that improves its match: a speed change moves
    tones and modulation rates, and leaves resonances and mains hum in place.
    """
    correlations, template_energy, mismatch = [], 0.0, 0.0
    for name, template in templates.items():
        band_count, shape = BAND_COUNT, (len(features), -1, len(_BIN_CENTRES_HZ[name]))
        spectra, template = (
            features.views[name].reshape(shape).mean(axis=1),
            template.reshape(shape).mean(axis=1),
        )
        if name == views.TONES:
            differences = spectra - template
        else:
            band_count, template = 1, np.maximum(template - _MODULATION_NOISE_DB, 0)
            differences = (spectra - template) * (template > 0)
        correlations.append(_correlate_speeds(spectra, template, name, band_count))
        template_energy += np.square(template).sum(axis=1)
        mismatch += np.square(differences).sum(axis=1)
    gains = np.concatenate(correlations, axis=2)
    gains = np.maximum(gains - gains[:, _UNIT_RATIO_INDEX, None], 0)
    ratio_indices = gains.sum(axis=2).argmax(axis=1)
    gains = gains[np.arange(len(gains)), ratio_indices]
    rows = np.flatnonzero(gains.sum(axis=1) > _MIN_ALIGNMENT_GAIN * np.minimum(template_energy, mismatch))
    if not len(rows):
        return features
    boundaries = np.cumsum([correlation.shape[2] for correlation in correlations])[:-1]
    is_improved = dict(zip(templates, np.split(gains[rows] > 0, boundaries, axis=1), strict=True))

    def resample_view(name: str, values: np.ndarray) -> np.ndarray:
        if name not in templates and name not in _MEL_VIEWS:  # A fused model's embedding is not a spectrum.
            return values
        mask = is_improved.get(name, is_improved[views.TONES])[..., None]
        selected, result = values[rows].reshape(*mask.shape[:2], -1), values.copy()
        resampled = _resample_spectra(
            selected, name if name in templates else views.LEVEL, ratio_indices[rows]
        )
        result[rows] = np.where(mask, resampled, selected).reshape(-1, *values.shape[1:])
        return result

    groups = (
        {name: resample_view(name, values) for name, values in group.items()}
        for group in (features.views, features.levels, features.error_scales)
    )
    return WindowFeatures(features.start_s, *groups)


def compensate_gain(features: WindowFeatures, template_db: np.ndarray) -> WindowFeatures:
    """Subtract each window's median gain relative to `template_db` (n, mels), a similar normal spectrum."""
    differences = features.views[views.LEVEL].reshape(template_db.shape) - template_db
    lower, median, upper = np.sort(differences)[:, np.arange(1, 4) * MEL_COUNT // 4].T
    # Noise shifts the spectrum non-uniformly. Compensating it would mask changes in the machine's tones.
    uniformity = 1 / (1 + ((upper - lower) / _HALF_COMPENSATION_IQR_DB) ** 4)
    gain_db = (uniformity * np.clip(median, -MAX_DRIFT_DB, MAX_DRIFT_DB))[:, None, None]
    compensated = {name: features.views[name] - gain_db for name in (views.LEVEL, views.PEAKS)}
    levels = features.levels | {views.TONES: features.levels[views.TONES] - gain_db}
    return WindowFeatures(features.start_s, features.views | compensated, levels, features.error_scales)
