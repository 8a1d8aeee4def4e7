"""Starts the capture process, and reads its output with timeouts."""

import json
import os
import select
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from edge_asd.capture import child
from edge_asd.errors import ConfigError, EdgeAsdError

OPEN_TIMEOUT_S = 15.0  # Interpreter start-up and PortAudio's probe of every device, on a slow, loaded host.
KILL_TIMEOUT_S = 0.5
PIPE_BYTES = 1 << 19  # Fits one block of eight channels at 48 kHz.

# PortAudio opens every device to list it, so two processes that start concurrently would find devices busy.
_open_lock = threading.Lock()

_Self = TypeVar("_Self", bound="CaptureProcess")


class CaptureError(EdgeAsdError):
    """A device failure that may be transient."""


@dataclass(frozen=True)
class Device:
    name: str  # The value for the config key `device`.
    description: str
    channels: int
    rate_hz: int


class CaptureProcess:
    """A context manager that starts the process and reads its header. `label` begins each error message."""

    def __init__(self, label: str, *arguments: str) -> None:
        self._label, self._arguments = label, arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._is_killed = False

    def __enter__(self: _Self) -> _Self:
        with _open_lock, ExitStack() as stack:
            self._process = process = subprocess.Popen(
                [sys.executable, child.__file__, *self._arguments],
                bufsize=0,
                pipesize=PIPE_BYTES,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # ALSA prints warnings for every device that it probes.
                start_new_session=True,  # Only the parent receives Ctrl-C.
            )
            assert process.stdin and process.stdout
            stack.enter_context(process.stdin)
            self._descriptor = stack.enter_context(process.stdout).fileno()
            stack.callback(self.kill)
            if self._is_killed:
                self.kill()
            self._poll = select.poll()
            self._poll.register(self._descriptor, select.POLLIN)
            self.header = self._read_header()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def kill(self) -> None:
        """Kill the process, from any thread and at any time. A pending open or read raises CaptureError."""
        self._is_killed = True
        if self._process:
            self._process.kill()
            # A process that is blocked in the device driver survives SIGKILL. `subprocess` reaps it later.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(KILL_TIMEOUT_S)

    def _read_header(self) -> dict[str, Any]:
        line = bytearray()
        while not line.endswith(b"\n"):
            line += self.read_bytes(1, OPEN_TIMEOUT_S)
        header = json.loads(line)
        if "no_portaudio" in header:
            raise ConfigError(
                "Sound cards need the PortAudio library, which is not installed",
                remedy="On Debian, Ubuntu, Raspberry Pi OS and JetPack: sudo apt install libportaudio2",
            )
        if "error" in header:
            raise CaptureError(f"{self._label} {header['error']}")
        return header

    def read_bytes(self, size: int, timeout_s: float) -> bytearray:
        """Return exactly `size` bytes. Raise CaptureError at EOF, or after `timeout_s` without data."""
        data = bytearray(size)
        remaining = memoryview(data)
        while remaining:
            if not self._poll.poll(timeout_s * 1000):
                raise CaptureError(f"{self._label} has stalled")
            byte_count = os.readv(self._descriptor, [remaining])
            if not byte_count:
                raise CaptureError(f"{self._label} was lost")
            remaining = remaining[byte_count:]
        return data


def list_devices() -> list[Device]:
    """Return the input devices that are present and not in use."""
    with CaptureProcess("sound card enumeration") as process:
        inputs = process.header["inputs"]
    return [
        Device(name, info["name"], info["max_input_channels"], round(info["default_samplerate"]))
        for name, info in inputs.items()
    ]
