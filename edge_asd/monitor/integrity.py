"""Detects the faults of a capture path in one channel's samples: zero-filled gaps and a frozen buffer.

The samples have been resampled to 16 kHz, so a gap rings and a repetition is not bit-exact.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import fft

from edge_asd.audio import RATE_HZ

SILENCE_RMS = 2e-5  # -94 dBFS: above 16-bit dither, and below the self-noise of a working microphone.

# A gap is digital silence that begins abruptly. Sound in a room needs far more than the 1 ms of
# _EDGE_SAMPLES to decay, and so does the output of a lossy codec or a noise gate.
_EDGE_SAMPLES = 16
_MIN_GAP_SAMPLES, _LONG_GAP_SAMPLES = 12, 64  # The shortest gap is one USB packet, less the smoothing.
# The RMS before a gap, in quantization steps. A signal can stay near zero by chance, but only briefly.
_MIN_EDGE_STEPS, _MIN_LONG_GAP_EDGE_STEPS = 30, 5

_MAX_PERIOD_SAMPLES = 2 * RATE_HZ
# An anchor is the maximum of a block, so most anchors of a segment recur in its copy at any alignment.
_ANCHOR_BLOCK_SAMPLES = 128
_KEY_OFFSETS, _KEY_WEIGHTS = np.array([0, 3, 11, 29]), np.array([1, 2**0.5, 3**0.5, 5**0.5]) / 7
_PAIR_OFFSETS = np.array([[0], [1]])
_MATCH_OFFSETS = np.arange(128)
_MATCH_TOLERANCE = 2e-6  # The rounding error of the resampler.
# A period that is no whole number of samples, as from a card at 44.1 kHz, needs a costlier search.
_CORRELATION_INTERVAL_S, _CORRELATION_SAMPLES = 8, 16384
_MIN_PEAK_STDS = 6
_PROBE_SAMPLES = 2048
# The bins of two segments of noise differ by 5 dB, and those of a shifted copy by under 0.01 dB.
_MAX_REPEAT_DIFFERENCE_DB = 0.03
_MIN_REPEAT_BINS = 100  # About 12 spectral lines. A pure tone is periodic too, but has fewer.
_PHASES = 2 * np.pi * np.arange(_PROBE_SAMPLES) / _PROBE_SAMPLES
_BLACKMAN_HARRIS = np.cos(_PHASES[:, None] * np.arange(4)) @ [0.35875, -0.48829, 0.14128, -0.01168]
# The rounding error of a periodic 16-bit signal is periodic as well, and stays below this magnitude.
_MIN_BIN_MAGNITUDE = 3 * SILENCE_RMS * np.linalg.norm(_BLACKMAN_HARRIS)


class GapDetector:
    """Finds zero-filled gaps of 1 ms or more in consecutive chunks."""

    def __init__(self) -> None:
        self._tail = np.empty(0, np.float32)
        self._is_in_gap = False

    def check_samples(self, samples: np.ndarray) -> bool:
        """Return whether `samples`, float32 (n,), overlap a gap."""
        audio = np.concatenate([self._tail, samples])
        first_index, was_in_gap = len(self._tail), self._is_in_gap
        self._tail, self._is_in_gap = audio[-_EDGE_SAMPLES - _LONG_GAP_SAMPLES - 2 :].copy(), False
        # [1, 2, 1] removes the resampler's ringing, which is near the Nyquist frequency. Its gain is 4.
        smoothed = audio[1:] + audio[:-1]
        smoothed = smoothed[1:] + smoothed[:-1]
        has_gap = False
        for start, stop in iter_runs(np.abs(smoothed) < 4 * SILENCE_RMS, _MIN_GAP_SAMPLES):
            is_continued = was_in_gap and start < first_index <= stop + 2
            if is_continued or _is_abrupt(audio, smoothed, start, stop):
                has_gap |= stop > first_index
                self._is_in_gap = stop == len(smoothed)
        return has_gap


def iter_runs(mask: np.ndarray, min_length: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop index of each run of True with at least `min_length` elements."""
    if bytes([True]) * min_length in mask.tobytes():
        runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        yield from runs[runs[:, 1] - runs[:, 0] >= min_length].tolist()


def _is_abrupt(audio: np.ndarray, smoothed: np.ndarray, start: int, stop: int) -> bool:
    """Return whether the signal just before the silent run `smoothed[start:stop]` is far above silence."""
    if start < _EDGE_SAMPLES:
        return False
    edge = smoothed[start - _EDGE_SAMPLES : start]
    min_steps = _MIN_LONG_GAP_EDGE_STEPS if stop - start >= _LONG_GAP_SAMPLES else _MIN_EDGE_STEPS
    max_step = (float(edge @ edge) / _EDGE_SAMPLES) ** 0.5 / 4 / min_steps
    if max_step < SILENCE_RMS:
        return False
    # Coarser quantization, such as 8 bits, rounds a weak signal to runs of zeros.
    steps = np.abs(np.diff(audio))
    return bool(((steps > 0) & (steps < max_step)).any())


class RepeatDetector:
    """Finds an input that repeats up to 2 s of audio. A machine is periodic too, but its noise is not."""

    def __init__(self, uses_correlation: bool = True) -> None:
        """uses_correlation: also find a period that is no whole number of samples."""
        self._uses_correlation = uses_correlation
        self._history = np.zeros(_MAX_PERIOD_SAMPLES + RATE_HZ, np.float32)
        self._anchors = np.empty(0, np.intp)
        self._chunk_count = 0
        self._lag: int | None = None

    def check_samples(self, samples: np.ndarray, expects_noise: bool = False) -> bool:
        """Return whether `samples`, float32 (RATE_HZ,), contain a copy of earlier audio.

        expects_noise: a working input has broadband noise, so that any exact copy of 8 ms is a fault.
        Otherwise the copy must reach the end of `samples`, and be no pure tone.
        """
        self._history[:_MAX_PERIOD_SAMPLES] = self._history[RATE_HZ:]
        self._history[_MAX_PERIOD_SAMPLES:] = samples
        self._chunk_count += 1
        exact_lag = self._find_exact_lag(samples)
        if exact_lag and expects_noise:
            return True
        self._lag = next((lag for lag in self._iter_candidate_lags(exact_lag) if self._is_copy(lag)), None)
        return self._lag is not None

    def _iter_candidate_lags(self, exact_lag: int | None) -> Iterator[int]:
        if self._lag:
            yield self._lag
        if exact_lag:
            yield exact_lag * math.ceil(_PROBE_SAMPLES / exact_lag)
        is_due = self._uses_correlation and self._chunk_count % _CORRELATION_INTERVAL_S == 0
        if is_due and (lag := self._find_correlated_lag()):
            yield lag

    def _find_exact_lag(self, samples: np.ndarray) -> int | None:
        """Return the shortest lag at which the audio before an anchor in `samples` has occurred before."""
        new_anchors = samples.reshape(-1, _ANCHOR_BLOCK_SAMPLES).argmax(axis=1)
        new_anchors += np.arange(_MAX_PERIOD_SAMPLES, len(self._history), _ANCHOR_BLOCK_SAMPLES)
        old_anchors = self._anchors[self._anchors >= RATE_HZ + len(_MATCH_OFFSETS)] - RATE_HZ
        self._anchors = np.concatenate([old_anchors, new_anchors])
        keys = _KEY_WEIGHTS @ self._history.take(self._anchors - _KEY_OFFSETS[:, None])
        order = keys.argsort()
        keys = keys.take(order)
        (indices,) = (keys[1:] - keys[:-1] < _MATCH_TOLERANCE / 4).nonzero()
        pairs = self._anchors.take(order.take(indices + _PAIR_OFFSETS))
        first, second = self._history.take(pairs)
        if not (is_candidate := np.abs(first - second) < _MATCH_TOLERANCE).any():
            return None
        earlier, later = np.sort(pairs[:, is_candidate & (pairs.max(axis=0) >= _MAX_PERIOD_SAMPLES)], axis=0)
        segments = self._history.take(later[:, None] - _MATCH_OFFSETS)
        errors = np.abs(segments - self._history.take(earlier[:, None] - _MATCH_OFFSETS))
        if not (is_equal := errors.max(axis=1) < _MATCH_TOLERANCE).any():
            return None
        # Silence and clipping also recur exactly, but are mostly constant.
        is_equal &= (np.abs(np.diff(segments)) > SILENCE_RMS).mean(axis=1) > 0.5
        return int((later - earlier)[is_equal].min()) if is_equal.any() else None

    def _find_correlated_lag(self) -> int | None:
        """Return the lag of a peak in the cross-correlation. Whitening (PHAT) keeps tones from dominating."""
        earlier = self._history[-_CORRELATION_SAMPLES - _PROBE_SAMPLES : -_PROBE_SAMPLES]
        probe = self._history[-_PROBE_SAMPLES:] * _BLACKMAN_HARRIS.astype(np.float32)
        cross_spectrum = fft.rfft(earlier) * fft.rfft(probe, _CORRELATION_SAMPLES).conj()
        correlation = fft.irfft(cross_spectrum * (1 / (np.abs(cross_spectrum) + 1e-20)))
        index = int(correlation[: -_PROBE_SAMPLES + 1].argmax())
        is_peak = correlation[index] > _MIN_PEAK_STDS / _CORRELATION_SAMPLES**0.5
        return _CORRELATION_SAMPLES - index if is_peak else None

    def _is_copy(self, lag: int) -> bool:
        """Compare magnitude spectra, which a shift by a fraction of a sample does not change."""
        if lag + _PROBE_SAMPLES > len(self._history):
            return False
        segments = np.stack([self._history[-_PROBE_SAMPLES:], self._history[-_PROBE_SAMPLES - lag : -lag]])
        magnitudes = np.abs(fft.rfft(segments * _BLACKMAN_HARRIS))
        latest, earlier = magnitudes[:, magnitudes.min(axis=0) > _MIN_BIN_MAGNITUDE]
        if len(latest) < _MIN_REPEAT_BINS:
            return False
        return bool((np.abs(20 * np.log10(latest / earlier)) < _MAX_REPEAT_DIFFERENCE_DB).mean() > 0.5)
