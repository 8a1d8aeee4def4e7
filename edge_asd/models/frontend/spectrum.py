"""The STFT and mel filters that all front ends share."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from edge_asd.audio import RATE_HZ


@cache
def build_hann_window(sample_count: int) -> np.ndarray:
    """Return the periodic Hann window, float32 (sample_count,)."""
    return np.hanning(sample_count + 1)[:-1].astype(np.float32)


def compute_stft(audio: np.ndarray, frame_samples: int, hop_samples: int) -> np.ndarray:
    """Convert (..., samples) to complex (..., frames, frame_samples // 2 + 1). Hann window, no padding."""
    frames = sliding_window_view(audio, frame_samples, axis=-1)[..., ::hop_samples, :]
    return fft.rfft(frames * build_hann_window(frame_samples), overwrite_x=True)


def compute_mel_edges_hz(count: int, low_hz: float, high_hz: float) -> np.ndarray:
    """Return `count` frequencies, evenly spaced on the HTK mel scale."""
    return np.geomspace(700 + low_hz, 700 + high_hz, count) - 700


@cache
def build_mel_filters(
    frame_samples: int, mel_count: int, low_hz: float = 0, high_hz: float = RATE_HZ / 2
) -> np.ndarray:
    """Return triangular filters with unit peak, float32 (bins, mel_count)."""
    bins_hz = fft.rfftfreq(frame_samples, 1 / RATE_HZ)
    edges_hz = compute_mel_edges_hz(mel_count + 2, low_hz, high_hz)
    triangles = [np.interp(bins_hz, edges_hz[i : i + 3], [0, 1, 0]) for i in range(mel_count)]
    return np.stack(triangles, axis=1).astype(np.float32)
