"""Detects sensor faults: inputs that are dead, clipping, duplicated, interrupted or frozen."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from edge_asd.monitor.delay import DelayTimer
from edge_asd.monitor.integrity import SILENCE_RMS, GapDetector, RepeatDetector
from edge_asd.monitor.signal_loss import SignalLossDetector
from edge_asd.scoring.bank import Bank

FaultKind = Literal[
    "silent", "constant", "clipping", "faint", "duplicate", "invalid", "gaps", "frozen", "no_signal"
]

MICROPHONE_ROLES = ("close", "far")
CLOSE_CHANNEL, FAR_CHANNEL = 0, 1
CLIPPING_LEVEL = 0.98  # Resampling adds ripple to a clipped waveform.
CLIPPING_FRACTION = 0.01
DUPLICATE_RESIDUAL = 1e-4  # The signals of two microphones in a room never match to within 40 dB.
# An open input still has a noise floor, which would be classified as a stopped machine. A working close
# microphone also picks up the ambient noise, so it is never 30 dB below the far one.
FAINT_POWER_RATIO = 1e-3
# An impulse can cause these briefly, and must be scored like any other audio.
TRANSIENT_KINDS: tuple[FaultKind, ...] = ("clipping", "faint")
TRANSIENT_ON_DELAY_S = 4
# One dropout can overlap two chunks. It is not scored, but it is no persistent fault of the close microphone.
DROPOUT_KINDS: tuple[FaultKind, ...] = ("gaps", "frozen")
DROPOUT_ON_DELAY_S = 2
# Indexed by channel. Every switch between one and two microphones loses a window, so an intermittent
# far microphone is dropped immediately and restored only after a long delay.
FAULT_ON_DELAYS_S = (1, 0)
FAULT_OFF_DELAYS_S = (2, 15)

_SYMPTOMS_AND_REMEDIES: dict[FaultKind, tuple[str, str]] = {
    "silent": ("is silent", "Check its cable, its power and the mute switch."),
    "constant": ("gives a constant value", "Check its cable and its power."),
    "clipping": ("is clipping", "Lower the gain or move it away, then calibrate again."),
    "faint": ("is more than 30 dB below the far one", "Check its cable, its power and its gain."),
    "duplicate": ("is a copy of the close one", "Check the wiring, and that the card records in stereo."),
    "invalid": ("gives NaN or infinite samples", "Check the card and its driver."),
    "gaps": ("has gaps filled with zeros", "Check the card's cable, its USB hub and the CPU load."),
    "frozen": ("repeats a frozen buffer", "Reconnect the card, and check its driver."),
    "no_signal": (
        "gives only hiss or hum, far below its calibrated level (either its cable or power has failed, "
        "or the machine has stopped in a quiet hall: then run `calibrate noise`)",
        "If the machine is running, check the microphone's cable and power.",
    ),
}


@dataclass(frozen=True)
class MicrophoneFault:
    channel: int  # CLOSE_CHANNEL or FAR_CHANNEL
    kind: FaultKind

    def format_description(self, card_channel: int) -> str:
        symptom = _SYMPTOMS_AND_REMEDIES[self.kind][0]
        return f"the {MICROPHONE_ROLES[self.channel]} microphone (channel {card_channel}) {symptom}"

    @property
    def remedy(self) -> str:
        return _SYMPTOMS_AND_REMEDIES[self.kind][1]


class _ChannelStatistics(NamedTuple):
    centered: np.ndarray
    """(channels, samples), with the DC offsets removed."""
    dc_offsets: list[float]
    energies: list[float]
    """The sum of squares of each row of `centered`."""

    @property
    def levels_dbfs(self) -> list[float]:
        sample_count = self.centered.shape[1]
        return [10 * math.log10(max(energy / sample_count, 1e-12)) for energy in self.energies]


def _compute_statistics(audio: np.ndarray) -> _ChannelStatistics:
    centered = np.array(audio.T, order="C")
    with np.errstate(invalid="ignore", over="ignore"):
        dc_offsets = centered.sum(axis=1) / len(audio)
        centered -= dc_offsets[:, None]
        return _ChannelStatistics(centered, dc_offsets.tolist(), [float(row @ row) for row in centered])


def compute_levels_dbfs(audio: np.ndarray) -> list[float]:
    """Return the RMS level of each channel, excluding its DC offset. audio: (samples, channels)."""
    return _compute_statistics(audio).levels_dbfs


class FaultDetector:
    """Finds the faults in each of a stream's consecutive chunks, without debouncing."""

    def __init__(self) -> None:
        # A card's buffer holds both channels, so the costly search for its period needs only one.
        self._detectors = [
            (GapDetector(), RepeatDetector(uses_correlation=role == "close")) for role in MICROPHONE_ROLES
        ]
        self._loss_detector: SignalLossDetector | None = None
        self.levels_dbfs: list[float] = []
        """The level of each channel in the last chunk."""

    def detect_faults(self, chunk: np.ndarray, bank: Bank | None = None) -> list[MicrophoneFault]:
        """Return at most one fault per channel, close first. chunk: float32, (RATE_HZ, channels).

        bank: enables the checks against the calibration.
        """
        loss_detector = self._get_loss_detector(bank)
        statistics = _compute_statistics(chunk)
        self.levels_dbfs = statistics.levels_dbfs
        kinds = {fault.channel: fault.kind for fault in _classify_faults(chunk, statistics)}
        for channel, (gap_detector, repeat_detector) in enumerate(self._detectors[: chunk.shape[1]]):
            if kinds.get(channel) == "invalid":
                continue
            samples = np.ascontiguousarray(chunk[:, channel], np.float32)
            expects_noise = loss_detector is not None and channel in loss_detector.noisy_channels
            has_gap, is_frozen = (
                gap_detector.check_samples(samples),
                repeat_detector.check_samples(samples, expects_noise),
            )
            # A dropout of the card affects both channels, and is no fault of the far microphone.
            if (has_gap or is_frozen) and kinds.get(CLOSE_CHANNEL) not in DROPOUT_KINDS:
                kinds.setdefault(channel, "gaps" if has_gap else "frozen")
        if loss_detector and CLOSE_CHANNEL not in kinds:
            centered = statistics.centered[: 1 if FAR_CHANNEL in kinds else None]
            for channel in loss_detector.find_dead_channels(centered, statistics.energies):
                kinds[channel] = "no_signal"
        return [MicrophoneFault(channel, kind) for channel, kind in sorted(kinds.items())]

    def _get_loss_detector(self, bank: Bank | None) -> SignalLossDetector | None:
        if not bank or not bank.baseline:
            return None
        if not self._loss_detector or self._loss_detector.baseline is not bank.baseline:
            self._loss_detector = SignalLossDetector(bank.baseline)
        return self._loss_detector


def _classify_faults(audio: np.ndarray, statistics: _ChannelStatistics) -> list[MicrophoneFault]:
    centered, dc_offsets, energies = statistics
    faults: list[MicrophoneFault] = []
    for channel, (dc_offset, energy) in enumerate(zip(dc_offsets, energies, strict=True)):
        kind: FaultKind
        if not math.isfinite(energy):
            kind = "invalid"
        elif energy < SILENCE_RMS**2 * len(audio):
            kind = "silent" if abs(dc_offset) < SILENCE_RMS else "constant"
        elif _is_clipping(audio[:, channel], mean_square=energy / len(audio) + dc_offset**2):
            kind = "clipping"
        elif (
            channel != CLOSE_CHANNEL
            and not faults
            and float(centered[0] @ centered[1]) ** 2 > (1 - DUPLICATE_RESIDUAL) * energies[0] * energy
        ):
            kind = "duplicate"
        else:
            continue
        faults.append(MicrophoneFault(channel, kind))
    if not faults and energies[0] < FAINT_POWER_RATIO * energies[-1]:
        return [MicrophoneFault(CLOSE_CHANNEL, "faint")]
    return faults


def _is_clipping(samples: np.ndarray, mean_square: float) -> bool:
    # The clipped samples alone would exceed this bound, so most audio needs no second pass.
    if mean_square < CLIPPING_FRACTION * CLIPPING_LEVEL**2 / 2:
        return False
    return bool(np.count_nonzero(np.abs(samples) >= CLIPPING_LEVEL) > CLIPPING_FRACTION * len(samples))


def _get_on_delay_s(fault: MicrophoneFault) -> int:
    if fault.kind in TRANSIENT_KINDS:
        return TRANSIENT_ON_DELAY_S
    if fault.kind in DROPOUT_KINDS and fault.channel == CLOSE_CHANNEL:
        return DROPOUT_ON_DELAY_S
    return FAULT_ON_DELAYS_S[fault.channel]


class MicrophoneMonitor:
    """Debounces the faults of consecutive chunks. An impulse may clip briefly without a sensor fault."""

    def __init__(self, channel_count: int) -> None:
        self._detector = FaultDetector()
        self._timers = [DelayTimer(0, off_delay_s) for off_delay_s in FAULT_OFF_DELAYS_S[:channel_count]]
        self.faults: dict[int, MicrophoneFault] = {}
        """The persistent faults, by channel."""
        self.blocking_fault: MicrophoneFault | None = None
        """The fault of the close microphone, persistent or not, that makes the last chunk unusable."""
        self.levels_dbfs: list[float] = []
        """The level of each channel in the last chunk."""

    @property
    def is_usable(self) -> bool:
        """Whether the last chunk can be scored."""
        return self.blocking_fault is None

    def check_chunk(self, chunk: np.ndarray, bank: Bank | None = None) -> None:
        """Check the next second of audio. chunk: float32, (samples, channels)."""
        chunk_faults = {fault.channel: fault for fault in self._detector.detect_faults(chunk, bank)}
        self.levels_dbfs = self._detector.levels_dbfs
        for channel, timer in enumerate(self._timers):
            fault = chunk_faults.get(channel)
            if fault:
                timer.on_delay_s = _get_on_delay_s(fault)
            if not timer.update_state(fault is not None):
                self.faults.pop(channel, None)
            elif fault:
                self.faults[channel] = fault
        close_fault = chunk_faults.get(CLOSE_CHANNEL)
        is_blocking = close_fault is not None and close_fault.kind not in TRANSIENT_KINDS
        self.blocking_fault = close_fault if is_blocking else self.faults.get(CLOSE_CHANNEL)
