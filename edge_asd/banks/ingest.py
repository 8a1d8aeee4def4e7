"""Stages audio from files, live capture or an evidence clip, and rejects audio with microphone faults."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, takewhile
from typing import Any

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.hops import HopBuffer
from edge_asd.banks.context import BlockStream
from edge_asd.capture.process import CaptureError
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.monitor.dropouts import FREQUENT_DROPOUT_COUNT
from edge_asd.monitor.microphones import (
    DROPOUT_KINDS,
    MICROPHONE_ROLES,
    FaultDetector,
    MicrophoneFault,
    MicrophoneMonitor,
    compute_levels_dbfs,
)
from edge_asd.store.reference_audio import RecordingStager
from edge_asd.store.versions import Recording, RecordingKind
from edge_asd.utils.formatting import format_timestamp
from edge_asd.utils.progress import ProgressCallback

# A stop or a microphone fault is detected some time after its onset, so live audio is stored with this delay.
_WRITE_DELAY_S = 20
# A long recording survives a microphone fault of this duration, such as a loose plug.
_FAULT_TIMEOUT_S = 30
# A fault this early aborts the recording immediately, while the technician is still present.
_FAIL_FAST_S = 30
_STOPPED_REASON = "the machine is off"
NOISE_REFERENCE_REMEDY = (
    "If it was running, the noise reference is wrong: remove it with `edge-asd bank forget noise`."
)

BlockReader = Callable[[], Iterable[np.ndarray]]
"""Returns float32 (samples, channels) blocks at 16 kHz. Every call reads from the start."""


@dataclass(frozen=True)
class AudioSource:
    name: str
    channel_count: int
    duration_s: float
    read_blocks: BlockReader


class AudioIngestor:
    """Collects `recordings`, `problems` (errors of skipped inputs) and `notes` (warnings)."""

    def __init__(
        self,
        stager: RecordingStager,
        on_progress: ProgressCallback,
        window_s: float,
        kind: RecordingKind,
        label: str | None,
    ) -> None:
        self._stager, self._on_progress, self._window_s = stager, on_progress, window_s
        self._kind, self._label = kind, label
        self.recordings: list[Recording] = []
        self.problems: list[str] = []
        self.notes: list[str] = []

    def ingest_files(self, sources: Sequence[AudioSource], min_channel_count: int) -> None:
        total_s, completed_s = sum(source.duration_s for source in sources), 0.0

        def read_with_progress(source: AudioSource, position_s: float) -> Iterator[np.ndarray]:
            for block in source.read_blocks():
                position_s += len(block) / RATE_HZ
                self._on_progress("Storing", position_s, total_s, "")
                yield block

        for source in sources:
            try:
                if source.channel_count < min_channel_count:
                    raise InputError(
                        f"{source.name}: has 1 channel, but the calibration has 2 (close and far). "
                        "Record both microphones and set far_channel, or recalibrate with "
                        "`calibrate normal --replace`."
                    )
                read_blocks = partial(read_with_progress, source, completed_s)
                self.ingest_clip(read_blocks, source.channel_count, source.name)
            except InputError as error:
                self.problems.append(str(error))
            completed_s += source.duration_s

    def ingest_clip(
        self, read_blocks: BlockReader, channel_count: int, source: str, event_id: str | None = None
    ) -> None:
        """Stage one recording, or raise InputError. Audio above full scale is read twice, to rescale it."""
        meter = _InputMeter(1)
        recording = self._stage_recording(
            meter.process_blocks(read_blocks()), channel_count, source=source, event=event_id
        )
        if meter.peak > 1:
            meter = _InputMeter(2 ** math.ceil(math.log2(meter.peak)))
            blocks = meter.process_blocks(read_blocks())
            recording = self._stage_recording(
                blocks, channel_count, source=source, event=event_id, scale=meter.scale
            )
        if recording.duration_s < self._window_s:
            raise InputError(
                f"{source}: is too short: it lasts {recording.duration_s:.1f} s, expected at least "
                f"one window of {self._window_s:g} s."
            )
        for fault, fault_s in meter.fault_durations_s.items():
            message = (
                f"{source}: {fault.format_description(fault.channel)} for {fault_s} of its "
                f"{meter.duration_s} s. {fault.remedy}"
            )
            has_no_signal = fault.channel == 0 and fault.kind != "clipping"
            if has_no_signal and fault_s > meter.duration_s / 2 and self._kind != "noise":
                raise InputError(message)
            if fault_s > meter.duration_s / 20:
                # Each dropout is in ten windows, whose clicks would raise the threshold.
                if fault.channel == 0 and fault.kind in DROPOUT_KINDS and fault_s >= FREQUENT_DROPOUT_COUNT:
                    raise InputError(message)
                self.notes.append(message)
        self.recordings.append(recording)

    def ingest_stream(
        self, blocks: BlockStream, channels: Sequence[int], duration_s: float, is_stopped: Callable[[], bool]
    ) -> None:
        """Record for `duration_s`. Each contiguous segment is one recording, so no window spans a gap."""
        source = f"the card, {format_timestamp(time.time())}"
        chunks = self._filter_chunks(blocks, channels, math.ceil(duration_s), is_stopped)
        for first_chunk in chunks:
            if first_chunk is not None:
                later_chunks: Iterator[Any] = takewhile(lambda chunk: chunk is not None, chunks)
                recording = self._stage_recording(
                    chain([first_chunk], later_chunks), len(channels), source=source
                )
                if recording.duration_s >= self._window_s:
                    self.recordings.append(recording)

    def _filter_chunks(
        self, blocks: BlockStream, channels: Sequence[int], total_s: int, is_stopped: Callable[[], bool]
    ) -> BlockStream:
        """Yield the valid 1 s chunks, and None wherever audio is lost or excluded."""
        microphones, pending_chunks = MicrophoneMonitor(len(channels)), deque[np.ndarray]()
        excluded_s: Counter[str] = Counter()
        completed_s = fault_s = 0
        try:
            for chunk in split_into_chunks(blocks):
                if chunk is None:
                    yield from _drain_queue(pending_chunks)
                    yield None
                    continue
                microphones.check_chunk(chunk)
                fault = next(iter(microphones.faults.values()), None)
                fault_s = fault_s + 1 if fault else 0
                if fault:
                    exclusion_reason = fault.format_description(channels[fault.channel])
                    if completed_s < _FAIL_FAST_S or fault_s > _FAULT_TIMEOUT_S:
                        pending_chunks.clear()
                        raise CaptureError(f"{exclusion_reason}. {fault.remedy.rstrip('.')}")
                else:
                    exclusion_reason = _STOPPED_REASON if self._kind == "normal" and is_stopped() else ""
                if exclusion_reason:
                    excluded_s[exclusion_reason] += 1 + len(pending_chunks)
                    pending_chunks.clear()
                    yield None
                elif (dropout := microphones.blocking_fault) and dropout.kind in DROPOUT_KINDS:
                    excluded_s[dropout.format_description(channels[0])] += 1
                    yield from _drain_queue(pending_chunks)
                    yield None
                else:
                    pending_chunks.append(np.clip(np.nan_to_num(chunk), -1, 1))
                    yield from _drain_queue(pending_chunks, _WRITE_DELAY_S)
                completed_s += 1
                self._on_progress(
                    "Recording", completed_s, total_s, exclusion_reason or _format_levels(chunk)
                )
                if completed_s >= total_s:
                    break
        except CaptureError as error:
            if completed_s < _FAIL_FAST_S:
                raise EdgeAsdError(f"Nothing was recorded: {error}.") from None
            self.problems.append(f"The recording ended after {completed_s} of {total_s} s: {error}.")
        yield from _drain_queue(pending_chunks)
        if excluded_s[_STOPPED_REASON] >= completed_s:
            raise EdgeAsdError(f"Nothing was recorded: {_STOPPED_REASON}. {NOISE_REFERENCE_REMEDY}")
        self.notes += [f"{duration_s} s are excluded: {reason}." for reason, duration_s in excluded_s.items()]

    def _stage_recording(
        self, blocks: Iterable[np.ndarray], channel_count: int, **metadata: Any
    ) -> Recording:
        return self._stager.stage_audio(blocks, channel_count, kind=self._kind, label=self._label, **metadata)


class _InputMeter:
    """Divides audio by `scale`, and measures its peak and the duration of each microphone fault."""

    def __init__(self, scale: float) -> None:
        self.scale, self.peak, self.duration_s = scale, 0.0, 0
        self.fault_durations_s: Counter[MicrophoneFault] = Counter()

    def process_blocks(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the scaled blocks, clipped to [-1, 1]."""
        hop_buffer, detector = HopBuffer(), FaultDetector()
        for block in blocks:
            self.peak = max(self.peak, float(block.max()), -float(block.min()))
            # Floats far above full scale are not clipped, so normalize them for fault detection.
            hops = hop_buffer.push_block(block if self.peak < 2 else block / self.peak)
            for chunk in hops.reshape(-1, RATE_HZ, block.shape[1]):
                self.fault_durations_s.update(detector.detect_faults(chunk))
                self.duration_s += 1
            yield block if self.peak <= 1 and self.scale == 1 else np.clip(block / self.scale, -1, 1)


def split_into_chunks(blocks: BlockStream) -> BlockStream:
    """Yield (RATE_HZ, channels) chunks. A gap discards the incomplete chunk, and is yielded as None."""
    hop_buffer = HopBuffer()
    for block in blocks:
        if block is None:
            hop_buffer = HopBuffer()
            yield None
        else:
            yield from hop_buffer.push_block(block).reshape(-1, RATE_HZ, block.shape[1])


def _drain_queue(chunks: deque[np.ndarray], retained_count: int = 0) -> Iterator[np.ndarray]:
    while len(chunks) > retained_count:
        yield chunks.popleft()


def _format_levels(chunk: np.ndarray) -> str:
    levels = zip(MICROPHONE_ROLES, compute_levels_dbfs(chunk), strict=False)
    return ", ".join(f"{role} {level_dbfs:.0f} dBFS" for role, level_dbfs in levels)
