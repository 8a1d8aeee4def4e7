"""Detects an input that has fallen to its preamplifier's hiss or to mains hum, against the calibration.

A stopped machine also lowers the level. But a room's noise is not white, and reaches both microphones.
"""

from functools import cache
from itertools import pairwise

import numpy as np
from scipy import fft

from edge_asd.audio import RATE_HZ
from edge_asd.audio.analysis import (
    BIN_WIDTH_HZ,
    SHORT_FRAME_SAMPLES,
    compute_difference_powers,
    compute_power_spectrum,
    convert_to_db,
    convert_to_power,
)
from edge_asd.monitor.integrity import SILENCE_RMS, iter_runs
from edge_asd.scoring.baseline import SpectrumBaseline

# The octave bands above the mains frequency, and below the cutoff of anti-aliasing filters and codecs.
_BAND_EDGES_HZ = (90, 180, 360, 710, 1400, 2800, 5600)
_BAND_EDGE_BINS = np.round(np.array(_BAND_EDGES_HZ) / BIN_WIDTH_HZ).astype(int)
_MIN_LOSS_DB = 12  # In half of the bands, below the quietest audio of the calibration.
# The far microphone records the machine, so it cannot lose this much while the close one loses nothing.
_CONCLUSIVE_FAR_LOSS_DB = 25
_SCREENING_POWER_RATIO = 0.5
_MAX_HISS_SPREAD_DB = 6  # Between the bands of white noise, including the error of the estimate.
_MIN_BAND_BINS = 80  # Limits that error to about 1 dB.
_MIN_INTERRUPTION_FRAMES = 2
_MAX_HISS_DBFS = -62  # Louder white noise is hiss only if the other microphone still has its signal.
_MAX_DELAY_SAMPLES = RATE_HZ // 20  # Microphones up to 17 m apart.
_MIN_CORRELATION_STDS = 6
_MIN_EXPECTED_NOISE_DBFS = -74  # 6 steps of a 16-bit converter.


class SignalLossDetector:
    def __init__(self, baseline: SpectrumBaseline) -> None:
        self.baseline = baseline
        quiet_power = convert_to_power(baseline.quiet_power_db)
        self._quiet_db, bin_count = _sum_bands_db(quiet_power), quiet_power.shape[1]
        difference_gains = np.square(2 * np.sin(np.pi / 2 * np.arange(bin_count) / bin_count))
        powers = np.column_stack([quiet_power.sum(axis=1), quiet_power @ difference_gains])
        self._min_powers = (_SCREENING_POWER_RATIO * powers).tolist()
        self._min_differences = convert_to_power(baseline.min_difference_db).tolist()
        floors_dbfs = np.median(baseline.quiet_power_db, axis=1) + 10 * np.log10(bin_count)
        self.noisy_channels = set(np.flatnonzero(floors_dbfs > _MIN_EXPECTED_NOISE_DBFS).tolist())
        """The channels that had broadband noise throughout the calibration."""

    def find_dead_channels(self, centered: np.ndarray, energies: list[float]) -> list[int]:
        """Return the channels that are dead for all or part of a second.

        centered: finite, (channels, RATE_HZ), without DC. energies: the sum of squares of each row.
        """
        centered = centered[: len(self._quiet_db)]
        has_calibrated_level, interrupted = True, []
        for channel, samples in enumerate(centered):
            differences = compute_difference_powers(samples).tolist()
            min_power, min_mean_difference = self._min_powers[channel]
            # This clears most chunks. Hum can have the calibrated level, but not its first difference.
            has_calibrated_level &= energies[channel] >= min_power * len(samples)
            has_calibrated_level &= sum(differences) >= min_mean_difference * len(differences)
            if _is_interrupted(samples, differences, self._min_differences[channel]):
                interrupted.append(channel)
        return interrupted if has_calibrated_level else self._find_lost_channels(centered.T) or interrupted

    def _find_lost_channels(self, chunk: np.ndarray) -> list[int]:
        bands_db = _sum_bands_db(compute_power_spectrum(chunk))
        losses_db = _select_upper_median(self._quiet_db[: len(bands_db)] - bands_db)
        if losses_db.max() < _MIN_LOSS_DB:
            return []
        # By how much each channel is lower than a stop would explain. The close one records the hall too.
        deficits_db = [0.0]
        if len(bands_db) == 2:
            if _are_correlated(chunk):
                return []
            deficits_db = [np.median(bands_db[1] - bands_db[0]), losses_db[1] - max(losses_db[0], 0)]
        return [
            channel
            for channel, deficit_db in enumerate(deficits_db)
            if losses_db[channel] >= _MIN_LOSS_DB
            and (
                (channel == 1 and deficit_db >= _CONCLUSIVE_FAR_LOSS_DB)
                or _is_hiss(chunk[:, channel], np.inf if deficit_db >= _MIN_LOSS_DB else _MAX_HISS_DBFS)
            )
        ]


def _is_interrupted(samples: np.ndarray, difference_powers: list[float], min_difference: float) -> bool:
    """Return whether a signal at its calibrated level gives way to hiss, as with a loose plug."""
    max_hiss_power = min_difference * 10 ** (-_MIN_LOSS_DB / 10)
    if min(difference_powers) >= max_hiss_power or max(difference_powers) < min_difference:
        return False
    return any(
        _is_hiss(samples[start * SHORT_FRAME_SAMPLES : stop * SHORT_FRAME_SAMPLES], _MAX_HISS_DBFS)
        for start, stop in iter_runs(np.array(difference_powers) < max_hiss_power, _MIN_INTERRUPTION_FRAMES)
    )


def _sum_bands_db(power: np.ndarray) -> np.ndarray:
    """Convert spectra (channels, 256) to (channels, bands)."""
    return convert_to_db(np.add.reduceat(power, _BAND_EDGE_BINS, axis=1)[:, :-1])


def _select_upper_median(values: np.ndarray) -> np.ndarray:
    """Return (channels,): the value that half of the bands reach. Hum and its harmonics fill the others."""
    return np.sort(values)[:, values.shape[1] // 2]


@cache
def _build_hann_window(sample_count: int) -> np.ndarray:
    """Return the window at unit energy, so that the mean power of a bin is the variance of white noise."""
    window = np.hanning(sample_count)
    return (window / np.linalg.norm(window)).astype(np.float32)


def _is_hiss(samples: np.ndarray, max_level_dbfs: float) -> bool:
    """Return whether the noise between the spectral lines of `samples` is white, or absent."""
    power = np.square(np.abs(fft.rfft(samples * _build_hann_window(len(samples)))))
    edges = [edge_hz * len(samples) // RATE_HZ for edge_hz in _BAND_EDGES_HZ]
    bands = [power[low:high] for low, high in pairwise(edges) if high - low >= _MIN_BAND_BINS]
    # The median of an exponential distribution is ln 2 times its mean.
    floors = np.array([np.median(band) for band in bands]) / np.log(2)
    floors_dbfs = convert_to_db(np.maximum(floors, SILENCE_RMS**2))
    return bool(np.ptp(floors_dbfs) < _MAX_HISS_SPREAD_DB and floors_dbfs.mean() < max_level_dbfs)


def _are_correlated(chunk: np.ndarray) -> bool:
    """Return whether one source reaches both channels, by GCC-PHAT, in which common hum has no weight."""
    spectra = fft.rfft(chunk.T * _build_hann_window(RATE_HZ))
    cross_spectrum = spectra[0] * spectra[1].conj()
    correlation = np.abs(fft.irfft(cross_spectrum * (1 / (np.abs(cross_spectrum) + 1e-20))))
    peak = max(correlation[:_MAX_DELAY_SAMPLES].max(), correlation[-_MAX_DELAY_SAMPLES:].max())
    # The window concentrates the correlation of unrelated noise near zero delay, doubling its variance.
    return bool(peak > _MIN_CORRELATION_STDS * (2 / RATE_HZ) ** 0.5)
