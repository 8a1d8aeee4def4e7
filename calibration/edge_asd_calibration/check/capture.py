"""Captures all machines concurrently: through the daemon if it is running, otherwise from the devices."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.banks.ingest import split_into_chunks
from edge_asd.capture.cards import get_device_name, group_by_device
from edge_asd.capture.stream import CaptureStream
from edge_asd.config.schema import Config, MachineConfig
from edge_asd.control.client import stream_audio
from edge_asd.errors import EdgeAsdError

_MAX_GAP_COUNT = 5


@dataclass
class MachineCapture:
    """chunks: float32, (RATE_HZ, n_channels) per second, contiguous unless a gap went unreported."""

    machine: MachineConfig
    chunks: list[np.ndarray] = field(default_factory=list)
    error: Exception | None = None


_CaptureFunction = Callable[[Config, Sequence[MachineCapture], int], None]


def start_capture_threads(
    config: Config, captures: Sequence[MachineCapture], duration_s: int, daemon_running: bool
) -> list[threading.Thread]:
    """Return started threads that append to `captures` until `duration_s` is recorded or capture fails."""

    def capture_group(capture_audio: _CaptureFunction, group: Sequence[MachineCapture]) -> None:
        try:
            capture_audio(config, group, duration_s)
        except (EdgeAsdError, OSError) as error:
            for capture in group:
                capture.error = capture.error or error

    def start_thread(capture_audio: _CaptureFunction, group: Sequence[MachineCapture]) -> threading.Thread:
        thread = threading.Thread(target=capture_group, args=(capture_audio, group), daemon=True)
        thread.start()
        return thread

    if daemon_running:
        return [start_thread(_capture_from_daemon, [capture]) for capture in captures]
    captures_by_id = {capture.machine.id: capture for capture in captures}
    return [
        start_thread(partial(_capture_from_device, device), [captures_by_id[machine.id] for machine in group])
        for device, group in group_by_device(capture.machine for capture in captures).items()
    ]


def _capture_from_daemon(config: Config, captures: Sequence[MachineCapture], duration_s: int) -> None:
    (capture,) = captures
    machine = capture.machine

    def append_chunk(data: bytes) -> None:
        capture.chunks.append(np.frombuffer(data, np.float32).reshape(RATE_HZ, -1))

    result = stream_audio(config.state_dir, machine.id, duration_s, append_chunk)
    actual_device, expected_device = get_device_name(result.device), get_device_name(machine.device)
    if (actual_device, tuple(result.channels)) != (expected_device, machine.channels):
        raise EdgeAsdError(
            f"the service uses device {actual_device}, channels {list(result.channels)}, "
            f"but this config has device {expected_device}, channels {list(machine.channels)}",
            "Reload the service, or pass its --config.",
        )


def _capture_from_device(
    device: str, config: Config, captures: Sequence[MachineCapture], duration_s: int
) -> None:
    channels = sorted({channel for capture in captures for channel in capture.machine.channels})
    with CaptureStream(device, channels) as stream:
        missing_channels, gap_count = stream.get_missing_channels(), 0
        channels = [channel for channel in channels if channel not in missing_channels]
        for capture in captures:
            if missing := [channel for channel in capture.machine.channels if channel in missing_channels]:
                capture.error = EdgeAsdError(missing_channels[missing[0]])
        if not (captures := [capture for capture in captures if not capture.error]):
            return
        for chunk in split_into_chunks(stream.read_blocks(allow_missing_channels=True)):
            if chunk is None and (gap_count := gap_count + 1) > _MAX_GAP_COUNT:
                raise EdgeAsdError(
                    f"the card lost audio {gap_count} times, expected at most {_MAX_GAP_COUNT}",
                    "Reduce the CPU load of this computer.",
                )
            for capture in captures:
                if chunk is None:
                    capture.chunks.clear()
                else:
                    columns = [channels.index(channel) for channel in capture.machine.channels]
                    capture.chunks.append(chunk[:, columns])
            if len(captures[0].chunks) >= duration_s:
                return
