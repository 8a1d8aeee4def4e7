"""Detects a stopped machine from the close microphone's mel spectrum, independently of the model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edge_asd.audio.hops import HOP_SAMPLES, HopBuffer
from edge_asd.models.frontend.spectrum import build_mel_filters, compute_stft

_FRAME_SAMPLES = 500
_BAND_COUNT = 24
_MAX_SPECTRA = 2000
# Normal audio within _STOP_MARGIN_DB of the background noise is a stop, unless it exceeds
# _MAX_STOPPED_FRACTION of the calibration: then it is part of the machine's duty cycle.
_STOP_MARGIN_DB, _MAX_STOPPED_FRACTION = 2.0, 0.2
# The attenuations at which a running machine is recognized by its spectral shape.
_QUIET_GAINS_DB = np.arange(-40, -5, 3.0)
_MAX_SHAPES = 8
_MAX_SHAPE_ERROR_DB = 3.0


class WindowSpectrumStream:
    """Computes the mean mel spectrum of each window of a stream."""

    def __init__(self, window_s: float) -> None:
        self._hop_buffer, self._window_hops = HopBuffer(), max(1, int(window_s))
        self._hop_power = np.empty((0, _BAND_COUNT), np.float32)
        self._first_hop = 0

    def push_block(self, block: np.ndarray, start_s: np.ndarray) -> np.ndarray:
        """Return (n, bands) in dB for the windows that `block` completes, which begin at `start_s` (n,)."""
        if len(close_audio := self._hop_buffer.push_block(block[:, :1])):
            hops = close_audio.reshape(-1, HOP_SAMPLES)
            hops = hops - hops.mean(axis=1, keepdims=True)  # A DC offset leaks into the lowest band.
            power = np.abs(compute_stft(hops, _FRAME_SAMPLES, _FRAME_SAMPLES)) ** 2
            recent_power = self._hop_power[-self._window_hops :]
            self._first_hop += len(self._hop_power) - len(recent_power)
            self._hop_power = np.concatenate(
                [recent_power, power.mean(axis=1) @ build_mel_filters(_FRAME_SAMPLES, _BAND_COUNT, 30, 7200)]
            )
        rows = start_s.astype(int)[:, None] - self._first_hop + np.arange(self._window_hops)
        return 10 * np.log10(self._hop_power[rows].mean(axis=1) + 1e-12)


@dataclass(frozen=True)
class StopDetector:
    """Reference spectra (n, bands) in dB of the running machine, and of the background noise without it."""

    running: np.ndarray
    background: np.ndarray

    @staticmethod
    def fit(running: np.ndarray, background: np.ndarray) -> "StopDetector":
        """Remove stops from `running`: with one, a stopped or seized machine would classify as running."""
        running, background = (
            spectra[:: len(spectra) // _MAX_SPECTRA + 1] for spectra in (running, background)
        )
        excess = np.concatenate([_compute_excess(batch, background) for batch in np.array_split(running, 64)])
        stopped = excess < min(_STOP_MARGIN_DB**2, np.median(excess) / 9)
        return StopDetector(
            running[~stopped] if stopped.mean() <= _MAX_STOPPED_FRACTION else running, background
        )

    @property
    def is_reliable(self) -> bool:
        """False if the running machine can be indistinguishable from the background noise."""
        return bool(self.detect_stops(self.background[:: len(self.background) // 32 + 1]).mean() >= 0.5)

    def detect_stops(self, spectra: np.ndarray) -> np.ndarray:
        """Return bool (n,): True over 1 dB RMS from all running spectra, and twice as near the background.

        Only the level above the background counts, so noise quieter than at calibration is also a stop.
        A spectrum with the shape of the running machine is not a stop, however quiet it is.
        """
        running_distances = np.square(spectra[:, None] - self.running).mean(axis=2).min(axis=1)
        stopped = (_compute_excess(spectra, self.background) < running_distances / 4) & (
            running_distances > 1
        )
        if stopped.any():
            stopped[stopped] = ~self._detect_quiet_machine(spectra[stopped])
        return stopped

    def _detect_quiet_machine(self, spectra: np.ndarray) -> np.ndarray:
        """Return bool (n,): True if the attenuated machine explains the shape twice as well as any stop."""
        shapes = spectra - spectra.mean(axis=1, keepdims=True)
        quiet_errors, background_errors = (
            ((squared_norms - 2 * shapes @ templates.T).min(axis=1) + np.square(shapes).sum(axis=1))
            / _BAND_COUNT
            for templates, squared_norms in self._shape_templates
        )
        is_distinct = background_errors > np.maximum(4 * quiet_errors, _STOP_MARGIN_DB**2)
        return is_distinct & (quiet_errors < _MAX_SHAPE_ERROR_DB**2)

    @cached_property
    def _shape_templates(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The zero-mean spectra, and their squared norms, of the quiet machine and of the background."""
        running = self.running[:: len(self.running) // _MAX_SHAPES + 1]
        machine_powers = 10 ** ((running + _QUIET_GAINS_DB[:, None, None]) / 10)
        background_power = 10 ** (np.median(self.background, axis=0) / 10)
        quiet = 10 * np.log10(machine_powers + background_power).reshape(-1, _BAND_COUNT)
        shapes = [
            spectra - spectra.mean(axis=1, keepdims=True)
            for spectra in (np.concatenate([running, quiet]), self.background)
        ]
        return [(templates, np.square(templates).sum(axis=1)) for templates in shapes]


def _compute_excess(spectra: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return (n,): the mean squared level of each spectrum above its nearest background spectrum, in dB²."""
    return np.square(np.maximum(spectra[:, None] - background, 0)).mean(axis=2).min(axis=1)
