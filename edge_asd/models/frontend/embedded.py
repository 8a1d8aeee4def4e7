"""The embedded model's front end. Training runs the same code on torch tensors, through `ArrayOps`.

The features of each one-second hop are computed once, independently. A window pools the features of its hops.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy import fft

from edge_asd.audio import RATE_HZ
from edge_asd.audio.hops import HOP_SAMPLES
from edge_asd.models.frontend.spectrum import build_hann_window

Array = Any  # A NumPy array or a torch tensor.

BAND_COUNT, MEL_COUNT, FINE_BIN_COUNT, FRAME_COUNT = 8, 64, 512, 64
# Resamplers roll off above _HIGH_HZ, and a score must not depend on the recording's original sample rate.
_LOW_HZ, _HIGH_HZ = 20, 7300
# Like the mel scale, the frequency scale is linear below this frequency and logarithmic above it.
_KNEE_HZ = 600
FRAME_SAMPLES = 512
FRAME_STEP_SAMPLES = (HOP_SAMPLES - FRAME_SAMPLES) // (FRAME_COUNT - 1)
_LONG_FRAME_SAMPLES = HOP_SAMPLES // 4
_LONG_FRAME_BIN_COUNT = _HIGH_HZ * _LONG_FRAME_SAMPLES // RATE_HZ + 1
_POWER_FLOOR = 1e-10
_DB_PER_LOG_UNIT = 10 / math.log(10)
# A transient is attributed to the machine if it recurs in this fraction of a window's hops.
_PEAK_HOP_FRACTION = 0.3


class ArrayOps:
    """The operations whose APIs differ between NumPy and torch."""

    xp: Any = np

    def convert_constant(self, values: np.ndarray) -> Array:
        return values

    def split_frames(self, audio: Array) -> Array:
        sample_stride = audio.strides[-1]
        shape = (*audio.shape[:-1], FRAME_COUNT, FRAME_SAMPLES)
        strides = (*audio.strides[:-1], FRAME_STEP_SAMPLES * sample_stride, sample_stride)
        return as_strided(audio, shape, strides)

    def rfft(self, frames: Array) -> Array:
        return fft.rfft(frames, overwrite_x=True)

    def compute_power(self, spectra: Array) -> Array:
        return np.square(np.abs(spectra))

    def select_largest(self, values: Array, count: int) -> Array:
        """Return the `count` largest values along axis 1."""
        return np.sort(values, axis=1)[:, -count:]


NUMPY_OPS = ArrayOps()


@cache
def compute_band_edges_hz(count: int) -> np.ndarray:
    return np.geomspace(_KNEE_HZ + _LOW_HZ, _KNEE_HZ + _HIGH_HZ, count) - _KNEE_HZ


def _build_filters(frame_samples: int, count: int) -> np.ndarray:
    """Return unit-sum triangular filters (bins, count), widened by half a bin so that none is empty."""
    bins_hz, edges_hz = fft.rfftfreq(frame_samples, 1 / RATE_HZ), compute_band_edges_hz(count + 2)
    margins_hz = np.array([-0.5, 0, 0.5]) * bins_hz[1]
    triangles = [np.interp(bins_hz, edges_hz[i : i + 3] + margins_hz, [0, 1, 0]) for i in range(count)]
    filters = np.stack(triangles, axis=1)
    return (filters / filters.sum(axis=0)).astype(np.float32)


@cache
def _get_mel_filters() -> np.ndarray:
    return _build_filters(FRAME_SAMPLES, MEL_COUNT)


@cache
def _get_fine_filter_blocks() -> list[tuple[slice, np.ndarray]]:
    """Return the non-zero blocks of the sparse filter matrix, each with its range of input bins."""
    filters = _build_filters(_LONG_FRAME_SAMPLES, FINE_BIN_COUNT)[:_LONG_FRAME_BIN_COUNT]
    blocks = []
    for block in np.split(filters, 16, axis=1):
        rows = np.flatnonzero(block.any(axis=1))
        blocks.append((bins := slice(rows[0], rows[-1] + 1), block[bins].copy()))
    return blocks


@cache
def _get_long_frame_window() -> np.ndarray:
    # Long frames do not overlap, so a window function wider than Hann discards less of the signal.
    return np.sqrt(build_hann_window(_LONG_FRAME_SAMPLES))


def _apply_fine_filters(power: Array, ops: ArrayOps) -> Array:
    rows = power.reshape(-1, _LONG_FRAME_BIN_COUNT)
    blocks = [rows[:, bins] @ ops.convert_constant(filters) for bins, filters in _get_fine_filter_blocks()]
    return ops.xp.concatenate(blocks, axis=1).reshape(*power.shape[:-1], FINE_BIN_COUNT)


def power_to_db(power: Array, ops: ArrayOps = NUMPY_OPS) -> Array:
    return _DB_PER_LOG_UNIT * ops.xp.log(
        power + _POWER_FLOOR
    )  # NumPy vectorizes log on more CPUs than log10.


def compute_log_mel(audio: Array, ops: ArrayOps = NUMPY_OPS) -> Array:
    """Convert (..., HOP_SAMPLES) to (..., FRAME_COUNT, MEL_COUNT), in dB."""
    spectra = ops.rfft(ops.split_frames(audio) * ops.convert_constant(build_hann_window(FRAME_SAMPLES)))
    power = ops.compute_power(spectra).reshape(-1, spectra.shape[-1]) @ ops.convert_constant(
        _get_mel_filters()
    )
    return power_to_db(power, ops).reshape(*spectra.shape[:-1], MEL_COUNT)


def compute_fine_spectra(audio: Array, ops: ArrayOps = NUMPY_OPS) -> dict[str, Array]:
    """Return the high-resolution spectra of audio (hops, channels, HOP_SAMPLES).

    fine: (hops, channels, FINE_BIN_COUNT), the power.
    pair, for two channels: (hops, 4, bins), both powers and the cross spectrum's real and imaginary parts.
    """
    window = ops.convert_constant(_get_long_frame_window())
    frames = audio.reshape(*audio.shape[:2], -1, _LONG_FRAME_SAMPLES) * window
    spectra = ops.rfft(frames)[..., :_LONG_FRAME_BIN_COUNT]
    power = ops.compute_power(spectra).mean(axis=2)
    if audio.shape[1] == 1:
        return {"fine": _apply_fine_filters(power, ops)}
    cross_spectrum = (spectra[:, 0] * spectra[:, 1].conj()).mean(axis=1)
    pair = ops.xp.stack([power[:, 0], power[:, 1], cross_spectrum.real, cross_spectrum.imag], axis=1)
    return {"fine": _apply_fine_filters(power, ops), "pair": pair}


def compute_hop_statistics(frames: Array, ops: ArrayOps = NUMPY_OPS) -> Array:
    """Reduce (..., FRAME_COUNT, MEL_COUNT) in dB to (..., 4, MEL_COUNT): mean power, max, mean, variance."""
    xp = ops.xp
    mean = frames.mean(axis=-2)
    power = xp.exp(frames * (1 / _DB_PER_LOG_UNIT)).mean(axis=-2)
    variance = ((frames - mean[..., None, :]) ** 2).mean(axis=-2)
    return xp.stack([power, xp.amax(frames, axis=-2), mean, variance], axis=-2)


def pool_hop_statistics(statistics: Array, ops: ArrayOps = NUMPY_OPS) -> Array:
    """Pool (windows, hops, ..., 4, MEL_COUNT) to (windows, ..., 3, MEL_COUNT).

    The three rows are the level, peaks and fluctuation views, in dB.
    """
    power, maximum, mean, variance = (statistics[..., row, :] for row in range(4))
    peaks = ops.select_largest(maximum, max(1, round(_PEAK_HOP_FRACTION * maximum.shape[1]))).mean(axis=1)
    variance = (variance + (mean - mean.mean(axis=1)[:, None]) ** 2).mean(axis=1)
    views = [power_to_db(power.mean(axis=1), ops), peaks, power_to_db(variance + 0.1, ops)]
    return ops.xp.stack(views, axis=-2)


def build_window_inputs(hop_features: Mapping[str, Array], ops: ArrayOps = NUMPY_OPS) -> dict[str, Array]:
    """Return the window network's inputs, from dual-channel hop features (windows, hops, ...)."""
    xp = ops.xp
    fine, pair = hop_features["fine"], hop_features["pair"].sum(axis=1) / hop_features["pair"].shape[1]
    close, far, real, imaginary = (pair[:, row] for row in range(4))
    coherence = (real / (close + _POWER_FLOOR)) * (real / (far + _POWER_FLOOR))
    coherence = coherence + (imaginary / (close + _POWER_FLOOR)) * (imaginary / (far + _POWER_FLOOR))
    # The fraction of a channel's power that the best linear prediction from the other channel leaves.
    residual = (1.001 - coherence).clip(min=0.001)
    spectra = xp.stack([close, far, close * residual, far * residual, real, imaginary], axis=1)
    filtered = _apply_fine_filters(spectra, ops)
    # The direct path has a consistent phase across neighbouring bins; reverberation does not.
    direct_power = xp.hypot(filtered[:, 4], filtered[:, 5])
    direct_power = direct_power + 0.01 * xp.sqrt(filtered[:, 0]) * xp.sqrt(filtered[:, 1])
    # Weighting by the inverse far-channel power favours the hops with the least noise.
    weights = 1 / (fine[:, :, 1] + _POWER_FLOOR)
    low_noise_power = (fine[:, :, 0] * weights).sum(axis=1) / weights.sum(axis=1)
    powers = [filtered[:, :4], direct_power[:, None], low_noise_power[:, None]]
    powers += [xp.amin(fine, axis=1), xp.amax(fine, axis=1)]
    hidden = hop_features["hidden"]
    half_width = hidden.shape[2] // 2
    return {
        "fine": power_to_db(xp.concatenate(powers, axis=1), ops),
        "views": pool_hop_statistics(hop_features["summaries"], ops).reshape(len(fine), -1, MEL_COUNT),
        "hidden": xp.concatenate([hidden.mean(axis=1), xp.amax(hidden[:, :, half_width:], axis=1)], axis=1),
    }


def compute_dual_channel_features(
    frames: Array, denoised: Array, hidden: Array, ops: ArrayOps = NUMPY_OPS
) -> dict[str, Array]:
    """Return hop features from the hop network's input `frames` and its outputs `denoised` and `hidden`."""
    all_frames = ops.xp.concatenate([frames, denoised[:, None]], axis=1)
    return {"summaries": compute_hop_statistics(all_frames, ops), "hidden": hidden}
