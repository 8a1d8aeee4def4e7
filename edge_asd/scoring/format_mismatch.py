"""Rejects a recording whose bandwidth or bit depth, not its machine, makes it differ from the bank."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge_asd.audio import RATE_HZ
from edge_asd.audio.analysis import BIN_WIDTH_HZ, compute_power_spectrum, convert_to_db, convert_to_power
from edge_asd.audio.arrays import BlockValidator
from edge_asd.errors import InputError
from edge_asd.scoring.bank import Bank

# An excerpt is checked at the start of each interval. Two are checked before the first window ends.
_EXCERPT_SAMPLES, _INTERVAL_SAMPLES = RATE_HZ, 6 * RATE_HZ
_BAND_BINS = 8
_BAND_WIDTH_HZ = _BAND_BINS * BIN_WIDTH_HZ
_PASSBAND_BANDS = 4  # The step must hold for all of these below the cutoff, which a new tone does not.
_BAND_COUNT = 30  # Up to 7.5 kHz. Above that, converters and resamplers differ in their roll-off.
# An anti-aliasing filter or a codec falls by more than this within _TRANSITION_BANDS, and stays there. The
# sound of a machine does not.
_MIN_CUTOFF_STEP_DB = 18
_TRANSITION_BANDS = 3
_MIN_LOSS_DB = 10
# A bank is band-limited only if it falls by _MIN_BANK_STEP_DB to an empty stopband. A fault can add sound
# above a machine's own roll-off, so both limits exclude any spectrum that a microphone delivers unfiltered.
_MIN_BANK_STEP_DB = 30
_MAX_STOPBAND_DB = -117  # Per bin: 3 dB above the noise of dithered 16-bit samples.
_MIN_STOPBAND_DB = -135  # Lower levels are spectral leakage, whose slope must not count as a step.
_MIN_STOPBAND_EXCESS_DB = 6
_MIN_DEPTH_SAMPLES, _MAX_DEPTH_SAMPLES = 32, 4096
_MIN_NOISY_BANDS = 2


def create_format_validator(name: object, bank: Bank | None) -> BlockValidator | None:
    """Return the validator for one recording. Its errors begin with `name`."""
    if not bank or not bank.baseline:
        return None
    return _FormatValidator(name, bank.baseline.power_db[0], bank.baseline.quiet_power_db[0]).validate_block


class _FormatValidator:
    """Checks the close microphone. The excerpts do not depend on the sizes of the blocks."""

    def __init__(self, name: object, mean_db: np.ndarray, quiet_db: np.ndarray) -> None:
        self._name = name
        self._mean_db, self._quiet_db = (_average_bands(convert_to_power(db)) for db in (mean_db, quiet_db))
        self._bank_cutoff_index = _find_bank_cutoff_index(self._mean_db)
        self._excerpt = np.empty((_EXCERPT_SAMPLES, 1), np.float32)
        self._sample_count, self._had_mismatch = 0, False

    def validate_block(self, source_block: np.ndarray, rate_hz: float, block: np.ndarray) -> None:
        start, end = self._sample_count, self._sample_count + len(block)
        self._sample_count = end
        for excerpt_start in range(start - start % _INTERVAL_SAMPLES, end, _INTERVAL_SAMPLES):
            low, high = max(start, excerpt_start), min(end, excerpt_start + _EXCERPT_SAMPLES)
            if low < high:
                self._excerpt[low - excerpt_start : high - excerpt_start] = block[
                    low - start : high - start, :1
                ]
                if high == excerpt_start + _EXCERPT_SAMPLES:
                    source_index = len(source_block) * (low - start) // len(block)
                    self._check_excerpt(source_block[source_index:, 0][:_MAX_DEPTH_SAMPLES], rate_hz)

    def _check_excerpt(self, source_samples: np.ndarray, rate_hz: float) -> None:
        """A format is constant, so a mismatch must show in two consecutive excerpts."""
        mismatch = self._find_mismatch(source_samples, rate_hz)
        if mismatch and self._had_mismatch:
            raise InputError(f"{self._name}: {mismatch}, or calibrate on recordings of the same kind.")
        self._had_mismatch = bool(mismatch)

    def _find_mismatch(self, source_samples: np.ndarray, rate_hz: float) -> str | None:
        level_db = _average_bands(compute_power_spectrum(self._excerpt)[0])
        if cutoff_hz := _find_cutoff_hz(level_db, self._mean_db, self._quiet_db):
            return (
                "has a lower bandwidth than the calibration: it has no sound above about "
                f"{cutoff_hz / 1000:.1f} kHz. Record at {RATE_HZ} Hz or more without compression"
            )
        bit_depth = _measure_bit_depth(source_samples) if len(source_samples) >= _MIN_DEPTH_SAMPLES else None
        if bit_depth and self._has_quantization_noise(level_db, bit_depth, rate_hz):
            return (
                f"has a lower bit depth than the calibration: the quantization noise of its {bit_depth} bits "
                "masks the machine's quiet bands. Record with 24 bits"
            )
        if (index := self._bank_cutoff_index) is not None and _has_stopband_sound(level_db, index):
            return (
                "has a higher bandwidth than the calibration, which has no sound above about "
                f"{_convert_to_cutoff_hz(index) / 1000:.1f} kHz. Convert it to the calibration's format"
            )
        return None

    def _has_quantization_noise(self, level_db: np.ndarray, bit_depth: int, rate_hz: float) -> bool:
        """Return whether some bands exceed the bank's level, by about as much as quantization explains."""
        noise_db = convert_to_db(np.array(4.0 ** (1 - bit_depth) / 12 * BIN_WIDTH_HZ / (rate_hz / 2)))
        # A bank with 16 bits can have bands at its own noise level, so only a lower level proves a mismatch.
        is_noisy = noise_db > self._mean_db + (3 if bit_depth >= 16 else -6)
        is_noisy &= np.arange(1, _BAND_COUNT + 1) * _BAND_WIDTH_HZ < 0.45 * rate_hz
        if is_noisy.sum() < _MIN_NOISY_BANDS:
            return False
        excess_db = (level_db - self._mean_db)[is_noisy]
        predicted_db = convert_to_db(1 + convert_to_power(noise_db - self._mean_db[is_noisy]))
        # Dither triples the noise. More than that is sound, which must be scored.
        return bool(np.median(excess_db - predicted_db / 2) > 0 and np.median(excess_db - predicted_db) < 6)


def _average_bands(power: np.ndarray) -> np.ndarray:
    """Convert the power of 256 bins to (_BAND_COUNT,) levels in dB per bin."""
    return convert_to_db(power.reshape(-1, _BAND_BINS).mean(axis=1)[:_BAND_COUNT])


def _find_cutoff_hz(level_db: np.ndarray, mean_db: np.ndarray, quiet_db: np.ndarray) -> float | None:
    """Return the frequency up to which the audio has the bank's sound, if it has none above."""
    change_db, loss_db = level_db - mean_db, level_db - quiet_db
    is_cutoff = (
        (_get_min_below(level_db) - _get_max_above(level_db) > _MIN_CUTOFF_STEP_DB)
        & (_get_min_below(change_db) - _get_max_above(change_db) > _MIN_CUTOFF_STEP_DB)
        & (_get_max_above(loss_db) < -_MIN_LOSS_DB)
        & (_get_min_below(loss_db) > -_MIN_LOSS_DB)
    )
    indices = np.flatnonzero(is_cutoff)
    return _convert_to_cutoff_hz(int(indices[-1])) if len(indices) else None


def _find_bank_cutoff_index(mean_db: np.ndarray) -> int | None:
    """Return the index of the cutoff above which the bank is empty, or None if it has the full bandwidth."""
    stopband_db = np.maximum(_get_max_above(mean_db), _MIN_STOPBAND_DB)
    step_db = _get_min_below(mean_db) - stopband_db
    indices = np.flatnonzero((stopband_db < _MAX_STOPBAND_DB) & (step_db > _MIN_BANK_STEP_DB))
    return int(indices[-1]) if len(indices) else None


def _has_stopband_sound(level_db: np.ndarray, cutoff_index: int) -> bool:
    """Return whether the level above the cutoff exceeds quantization noise and spectral leakage."""
    leakage_db = _get_min_below(level_db)[cutoff_index] - _MIN_BANK_STEP_DB
    threshold_db = max(leakage_db, _MAX_STOPBAND_DB + _MIN_STOPBAND_EXCESS_DB)
    return bool(_get_max_above(level_db)[cutoff_index] > threshold_db)


def _get_max_above(values: np.ndarray) -> np.ndarray:
    """Return the maximum of the stopband for each cutoff index."""
    return np.maximum.accumulate(values[::-1])[::-1][_PASSBAND_BANDS - 1 + _TRANSITION_BANDS :]


def _get_min_below(values: np.ndarray) -> np.ndarray:
    """Return the minimum of the last _PASSBAND_BANDS of the passband for each cutoff index."""
    return sliding_window_view(values[:-_TRANSITION_BANDS], _PASSBAND_BANDS).min(axis=1)


def _convert_to_cutoff_hz(cutoff_index: int) -> float:
    return (cutoff_index + _PASSBAND_BANDS) * _BAND_WIDTH_HZ


def _measure_bit_depth(samples: np.ndarray) -> int | None:
    """Return the bits that float `samples` use, whatever their file's format. None if over 24, or silent."""
    scaled = samples.astype(np.float64) * 2**23
    integers = scaled.astype(np.int64)
    if not (integers == scaled).all() or not (bits := int(np.bitwise_or.reduce(integers - integers[:1]))):
        return None
    return 25 - (bits & -bits).bit_length()
