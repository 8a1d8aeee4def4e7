"""Spectra of recent audio, for comparing anomalies or runs with each other. Computed only on demand."""

from collections.abc import Iterable

import numpy as np

from edge_asd.models.frontend.spectrum import build_mel_filters, compute_stft

_FRAME_SAMPLES, _HOP_SAMPLES = 1000, 500
_BAND_COUNT = 24


def compute_band_powers(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """Return the mel spectra (seconds, channels, frames, bands) of consecutive chunks (samples, channels)."""
    seconds = [chunk.T - chunk.mean(axis=0)[:, None] for chunk in chunks]
    # The frames overlap the chunk boundaries, so that an impulse has the same power wherever it falls.
    audio = np.concatenate([seconds[0][:, _HOP_SAMPLES:0:-1], *seconds], axis=1)
    power = np.abs(compute_stft(audio, _FRAME_SAMPLES, _HOP_SAMPLES)) ** 2
    power = power.reshape(len(audio), len(seconds), -1, power.shape[-1]).swapaxes(0, 1)
    return power @ build_mel_filters(_FRAME_SAMPLES, _BAND_COUNT, 30, 7200) + 1e-12


def compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))
