"""The spectra of a machine's normal audio, in physical units and independent of the model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.analysis import (
    FINE_BIN_WIDTH_HZ,
    OCTAVE_EDGES_HZ,
    compute_envelope_spectra,
    convert_to_db,
    convert_to_power,
    sum_bands,
)

SEGMENT_S = 10
MIN_SEGMENT_S = 2  # One frame of the envelope spectrum.
MINIMUM, MEAN, MAXIMUM = range(3)
"""The rows of an OperatingPoint's statistics."""

# Semitone bands separate two speeds of one machine. Each spans at least three bins, to limit its variance.
_SIGNATURE_EDGES_HZ = np.unique(
    np.geomspace(OCTAVE_EDGES_HZ[0], RATE_HZ / 2, 91) // (3 * FINE_BIN_WIDTH_HZ) * (3 * FINE_BIN_WIDTH_HZ)
)
# A fault usually adds sound, so missing sound is the stronger evidence of a different operating point.
_DEFICIT_WEIGHT = 2
# A peak may move by this fraction between two recordings at one speed: the slip of an induction motor.
FREQUENCY_TOLERANCE = 0.015
PEAK_HALF_WIDTH_BINS = 2  # The main lobe of the Hann window.
PEAK_FRAME_SAMPLES = 10  # Of an envelope: the duration over which an impact's peak power is averaged.


def compute_signature_db(fine_power: np.ndarray) -> np.ndarray:
    """Convert fine spectra (..., bins) to the band levels that identify an operating point."""
    return convert_to_db(sum_bands(fine_power, _SIGNATURE_EDGES_HZ))


def widen_peaks(spectra: np.ndarray) -> np.ndarray:
    """Return (..., bins): the maximum of `spectra` within FREQUENCY_TOLERANCE of each bin."""
    bins = np.arange(bin_count := spectra.shape[-1])
    half_widths = np.maximum(PEAK_HALF_WIDTH_BINS, FREQUENCY_TOLERANCE * bins).astype(int)
    bounds = np.stack([bins - half_widths, bins + half_widths + 1], axis=1).clip(0, bin_count - 1)
    return np.maximum.reduceat(spectra, bounds.ravel(), axis=-1)[..., ::2]


def smooth_envelopes(envelopes: np.ndarray) -> np.ndarray:
    """Convert (bands, n) to the mean of every PEAK_FRAME_SAMPLES."""
    return envelopes.reshape(len(envelopes), -1, PEAK_FRAME_SAMPLES).mean(axis=2)


def measure_envelopes(envelopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the envelope spectra (bands, bins) and the peak and median power (2, bands), all linear."""
    frames = smooth_envelopes(envelopes)
    return compute_envelope_spectra(envelopes), np.stack([frames.max(axis=1), np.median(frames, axis=1)])


@dataclass(frozen=True)
class OperatingPoint:
    """Similar segments of the close microphone's normal audio, such as those at one speed. All in dB.

    spectrum_db: (3, bins), the MINIMUM, MEAN and MAXIMUM over the segments of the fine spectrum.
    envelope_db: (3, bands, bins), the same of the envelope spectra. Both minima are of `widen_peaks`.
    peak_db: (3, 2, bands), the same of the envelopes' peak and median power.
    band_std_db: (bands,), the standard deviation of the third-octave levels.
    """

    label: str | None
    spectrum_db: np.ndarray
    envelope_db: np.ndarray
    peak_db: np.ndarray
    band_std_db: np.ndarray

    @cached_property
    def octave_power(self) -> np.ndarray:
        return sum_bands(convert_to_power(self.spectrum_db[MEAN]), OCTAVE_EDGES_HZ)


@dataclass(frozen=True)
class SpectrumBaseline:
    """power_db: (channels, 256), the mean of `compute_power_spectrum` in dBFS.

    quiet_power_db: the same of the quietest 5 % of seconds, or of the noise references where that is lower.
    level_dbfs: (channels, 3), the 5th, 50th and 95th percentiles of the RMS level of 1 s, without DC.
    min_difference_db: (channels,), the lowest `compute_difference_powers` of quiet normal or noise audio.
    """

    power_db: np.ndarray
    quiet_power_db: np.ndarray
    level_dbfs: np.ndarray
    min_difference_db: np.ndarray
    operating_points: list[OperatingPoint]

    @cached_property
    def _signatures_db(self) -> np.ndarray:
        mean_db = np.stack([point.spectrum_db[MEAN] for point in self.operating_points])
        return compute_signature_db(convert_to_power(mean_db))

    def find_operating_point(self, fine_power: np.ndarray) -> OperatingPoint:
        """Return the operating point that is nearest to a fine spectrum of the close microphone."""
        excess_db = compute_signature_db(fine_power) - self._signatures_db
        # The square root lets many matching bands outweigh a large change in a few.
        distances = np.sqrt(np.maximum(excess_db, -_DEFICIT_WEIGHT * excess_db)).sum(axis=1)
        return self.operating_points[int(distances.argmin())]
