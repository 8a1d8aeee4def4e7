"""Model-independent measurements in physical units: power spectra, band levels and band envelopes.

Powers are relative to full scale: the bins of a spectrum sum to the mean square of the audio.
"""

from functools import cache

import numpy as np
from scipy import fft

from edge_asd.audio import RATE_HZ

BIN_WIDTH_HZ = 31.25
FINE_BIN_WIDTH_HZ = 4
ENVELOPE_BIN_WIDTH_HZ = 0.5
ENVELOPE_RATE_HZ = 1000
# Impacts are demodulated in these bands, as the resonance that they excite is unknown.
ENVELOPE_BANDS_HZ = ((20, 250), (250, 500), (500, 1000), (1000, 2000), (2000, 4000), (4000, 8000))
# The base-2 octave bands from 63 Hz to 8 kHz. The Nyquist frequency truncates the last one.
OCTAVE_EDGES_HZ = np.minimum(1000 * 2.0 ** np.arange(-4.5, 4), RATE_HZ / 2)
THIRD_OCTAVE_EDGES_HZ = np.minimum(1000 * 2.0 ** (np.arange(-13.5, 10) / 3), RATE_HZ / 2)
SHORT_FRAME_SAMPLES = RATE_HZ // 16
_MIN_POWER = 1e-30


def convert_to_db(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(np.maximum(power, _MIN_POWER))


def convert_to_power(level_db: np.ndarray) -> np.ndarray:
    return 10 ** (level_db.astype(np.float32) / 10)


@cache
def _build_window(frame_samples: int) -> np.ndarray:
    """Return a Hann window, scaled so that the one-sided spectrum sums to the mean square."""
    window = np.hanning(frame_samples + 1)[:-1]
    return (window * np.sqrt(2 / frame_samples / np.square(window).sum())).astype(np.float32)


def _compute_welch_power(signal: np.ndarray, frame_samples: int, overlap: bool) -> np.ndarray:
    """Convert (..., samples) to (..., frame_samples // 2), the mean periodogram without the Nyquist bin."""
    if overlap:
        all_frames = np.lib.stride_tricks.sliding_window_view(signal, frame_samples, axis=-1)
        frames = all_frames[..., :: frame_samples // 2, :]
    else:
        whole_samples = signal.shape[-1] // frame_samples * frame_samples
        frames = signal[..., :whole_samples].reshape(*signal.shape[:-1], -1, frame_samples)
    spectra = fft.rfft(frames * _build_window(frame_samples), overwrite_x=True)
    parts = spectra.view(spectra.real.dtype)[..., :-2]  # Real and imaginary parts alternate.
    squares = np.einsum("...fi,...fi->...i", parts, parts)
    return (squares[..., ::2] + squares[..., 1::2]) / frames.shape[-2]


def compute_power_spectrum(audio: np.ndarray) -> np.ndarray:
    """Convert (samples, channels) to (channels, 256): the power in bins of BIN_WIDTH_HZ, without DC."""
    channels = np.ascontiguousarray(audio.T)
    centered = channels - channels.mean(axis=1, keepdims=True)
    return _compute_welch_power(centered, round(RATE_HZ / BIN_WIDTH_HZ), overlap=False)


def compute_difference_powers(audio: np.ndarray) -> np.ndarray:
    """Convert whole seconds to the power of each short frame's first difference, which excludes hum."""
    frames = audio.reshape(-1, SHORT_FRAME_SAMPLES)
    differences = frames[:, 1:] - frames[:, :-1]
    return np.einsum("ij,ij->i", differences, differences) / differences.shape[1]


def compute_fine_spectrum(audio: np.ndarray, overlap: bool = False) -> np.ndarray:
    """Convert (samples,) to the power in bins of FINE_BIN_WIDTH_HZ. `overlap` doubles the frame count."""
    return _compute_welch_power(audio, RATE_HZ // FINE_BIN_WIDTH_HZ, overlap)


def sum_bands(fine_power: np.ndarray, edges_hz: np.ndarray) -> np.ndarray:
    """Convert fine spectra (..., bins) to (..., len(edges_hz) - 1). The last band ends at 8 kHz."""
    return np.add.reduceat(fine_power, np.ceil(edges_hz[:-1] / FINE_BIN_WIDTH_HZ).astype(int), axis=-1)


def compute_envelopes(audio: np.ndarray) -> np.ndarray:
    """Convert whole seconds (samples,) to (ENVELOPE_BANDS_HZ, n): instantaneous power at ENVELOPE_RATE_HZ."""
    duration_s = len(audio) // RATE_HZ
    spectrum = fft.rfft(audio, norm="forward")
    envelopes = []
    for low_hz, high_hz in ENVELOPE_BANDS_HZ:
        # Twice the bandwidth is the alias-free rate of the squared magnitude.
        decimation = max(1, 2 * (high_hz - low_hz) // ENVELOPE_RATE_HZ)
        sample_count = duration_s * ENVELOPE_RATE_HZ * decimation
        analytic = fft.ifft(
            spectrum[low_hz * duration_s : high_hz * duration_s], sample_count, norm="forward"
        )
        power = 2 * (np.square(analytic.real) + np.square(analytic.imag))
        envelopes.append(power.reshape(-1, decimation) @ np.full(decimation, 1 / decimation, np.float32))
    return np.stack(envelopes)


def compute_envelope_spectra(envelopes: np.ndarray) -> np.ndarray:
    """Convert 2 s or more of `compute_envelopes` to their power in bins of ENVELOPE_BIN_WIDTH_HZ."""
    centered = envelopes - envelopes.mean(axis=1, keepdims=True)
    # The square of a power can underflow in float32.
    return _compute_welch_power(
        centered.astype(np.float64), round(ENVELOPE_RATE_HZ / ENVELOPE_BIN_WIDTH_HZ), overlap=True
    )
