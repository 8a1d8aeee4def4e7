"""Amplitude modulation spectra, in 1 Hz bins. They do not depend on the gain or the overall level."""

from functools import cache

import numpy as np
from scipy import fft

from edge_asd.audio.hops import HOP_SAMPLES
from edge_asd.models.frontend.spectrum import build_hann_window

# Repetition rates of the high-pass envelope, which cover bearing defect frequencies.
ENVELOPE_RATES_HZ = np.arange(5, 485)
# Rates of the envelope in each carrier band, which cover shaft and blade-pass frequencies.
BAND_RATES_HZ = np.arange(1, 129)
_CARRIER_EDGES_HZ = (20, 500, 1000, 2000, 3000, 4000, 5000, 6000, 7000)
CARRIER_BAND_COUNT = len(_CARRIER_EDGES_HZ) - 1
_ENVELOPE_RATE_HZ = 1000
# Added to the unit-mean power envelope before the logarithm, so that its nulls do not dominate.
_ENVELOPE_OFFSET = 0.3
_TAPER_SAMPLES = 160


def _compute_power_spectra(envelopes: np.ndarray, rates_hz: np.ndarray) -> np.ndarray:
    """Uses no window function, which would attenuate the impacts near the ends of a hop."""
    return np.square(np.abs(fft.rfft(envelopes, overwrite_x=True)[..., rates_hz[0] : rates_hz[-1] + 1]))


def compute_envelope_power(audio: np.ndarray) -> np.ndarray:
    """Convert (hops, HOP_SAMPLES) to (hops, rates): the high-pass log envelope's power spectrum."""
    differences = np.empty_like(audio)
    np.subtract(audio[:, 1:], audio[:, :-1], out=differences[:, 1:])
    differences[:, 0] = differences[:, 1]
    step_samples = HOP_SAMPLES // _ENVELOPE_RATE_HZ
    rectified = np.abs(differences, out=differences).reshape(-1, step_samples)
    envelope = rectified @ np.ones(step_samples, np.float32)
    return _compute_power_spectra(np.log(envelope + 1e-7).reshape(len(audio), -1), ENVELOPE_RATES_HZ)


@cache
def _get_taper() -> np.ndarray:
    """Return a Tukey window. Without it, the wrap-around of strong low tones is a click in every band."""
    rise, fall = np.split(build_hann_window(2 * _TAPER_SAMPLES), 2)
    return np.concatenate([rise, np.ones(HOP_SAMPLES - 2 * _TAPER_SAMPLES, np.float32), fall])


def compute_band_modulation_power(audio: np.ndarray) -> np.ndarray:
    """Convert (hops, HOP_SAMPLES) to (hops, CARRIER_BAND_COUNT, rates): log envelope power spectra."""
    spectra = fft.rfft(audio * _get_taper(), overwrite_x=True)
    # The inverse transform of a band's bins is its analytic signal, decimated to _ENVELOPE_RATE_HZ.
    bands = np.zeros((len(audio), CARRIER_BAND_COUNT, _ENVELOPE_RATE_HZ), np.complex64)
    for index in range(CARRIER_BAND_COUNT):
        low_hz, high_hz = _CARRIER_EDGES_HZ[index : index + 2]
        bands[:, index, : high_hz - low_hz] = spectra[:, low_hz:high_hz]
    power = np.square(np.abs(fft.ifft(bands, overwrite_x=True)))
    power = power[..., ::2] + power[..., 1::2]
    power /= power.mean(axis=2, keepdims=True) + np.float32(1e-20)
    return _compute_power_spectra(np.log(power + np.float32(_ENVELOPE_OFFSET)), BAND_RATES_HZ)
