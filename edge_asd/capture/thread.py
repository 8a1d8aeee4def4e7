"""A thread that reads one device into a bounded queue of 1 s chunks, and reopens it after any error."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from edge_asd.audio.hops import HOP_SAMPLES, HopBuffer
from edge_asd.capture.process import CaptureError
from edge_asd.capture.stream import STALL_TIMEOUT_S, CaptureStream

LAG_THRESHOLD_S = 8.0
MAX_QUEUE_AGE_S = 30.0
# More than a device delivers in MAX_QUEUE_AGE_S. A faster source, such as a pipe, gets backpressure.
MAX_QUEUED_CHUNKS = 32
RATE_WINDOW_S = 30
MIN_RATE_RATIO = 0.75
RETRY_DELAYS_S = (0.5, 1.0, 2.0, 4.0)


class CapturedChunk(NamedTuple):
    audio: np.ndarray
    """float32 (HOP_SAMPLES, channels): the requested channels that the device has."""
    after_gap: bool
    arrival_s: float
    """Monotonic time."""


class CaptureThread:
    """A context manager that runs the thread. It calls `notify` after each chunk and each error."""

    def __init__(self, device: str, channels: Sequence[int], notify: Callable[[], None]) -> None:
        self.channels = sorted(channels)
        self.error_message: str | None = None
        self.has_new_error = False
        """Stays set until `pop_chunk` has returned None once, however soon the device recovers."""
        self.missing_channels: dict[int, str] = {}
        self._device, self._notify = device, notify
        self._queue: deque[CapturedChunk] = deque()
        self._condition = threading.Condition()
        self._is_closed = False
        self._stream: CaptureStream | None = None
        self._lagging_until_s = 0.0
        self._arrivals_s: deque[float] = deque(maxlen=RATE_WINDOW_S + 1)
        self._thread = threading.Thread(target=self._run_with_retries, name=f"capture {device}", daemon=True)

    def __enter__(self) -> "CaptureThread":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
            if self._stream:
                self._stream.kill()

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def is_lagging(self) -> bool:
        """Whether a chunk was queued for over LAG_THRESHOLD_S within the last MAX_QUEUE_AGE_S."""
        return time.monotonic() < self._lagging_until_s

    @property
    def is_rate_low(self) -> bool:
        """Whether the device, without stalling, delivers under MIN_RATE_RATIO of its nominal sample rate."""
        with self._condition:
            if len(self._arrivals_s) <= RATE_WINDOW_S:
                return False
            return self._arrivals_s[-1] - self._arrivals_s[0] > RATE_WINDOW_S / MIN_RATE_RATIO

    def pop_chunk(self) -> CapturedChunk | None:
        """Return the oldest chunk, or None if the queue is empty or there is a new error."""
        with self._condition:
            self._condition.notify()
            if self.has_new_error or not self._queue:
                self.has_new_error = False
                return None
            self.error_message = None
            return self._queue.popleft()

    def _run_with_retries(self) -> None:
        retry_count = 0
        while not self._is_closed:
            try:
                self._read_stream()
            except CaptureError as error:
                retry_count = retry_count + 1 if self.error_message else 0
                with self._condition:
                    self._queue.clear()
                    self._arrivals_s.clear()
                    self.error_message, self.has_new_error = str(error), True
                self._notify()
                delay_s = RETRY_DELAYS_S[min(retry_count, len(RETRY_DELAYS_S) - 1)]
                with self._condition:
                    self._condition.wait_for(lambda: self._is_closed, delay_s)

    def _read_stream(self) -> None:
        with self._condition:
            if self._is_closed:
                return
            stream = self._stream = CaptureStream(self._device, self.channels)
        with stream:
            self.missing_channels = stream.get_missing_channels()
            hop_buffer, after_gap, last_chunk_s = HopBuffer(), True, time.monotonic()
            for block in stream.read_blocks(allow_missing_channels=True):
                if block is None:
                    if time.monotonic() - last_chunk_s > STALL_TIMEOUT_S:
                        raise CaptureError(
                            f"sound card {self._device} overflows too often to deliver 1 s without a gap"
                        )
                    hop_buffer, after_gap = HopBuffer(), True
                    continue
                for audio in hop_buffer.push_block(block).reshape(-1, HOP_SAMPLES, block.shape[1]):
                    self._enqueue_chunk(audio, after_gap)
                    after_gap, last_chunk_s = False, time.monotonic()

    def _enqueue_chunk(self, audio: np.ndarray, after_gap: bool) -> None:
        with self._condition:
            while (
                len(self._queue) >= MAX_QUEUED_CHUNKS
                and self._get_queue_age_s() < MAX_QUEUE_AGE_S
                and not self._is_closed
            ):
                self._condition.wait(1)
            queue_age_s, now_s = self._get_queue_age_s(), time.monotonic()
            if queue_age_s > LAG_THRESHOLD_S:
                self._lagging_until_s = now_s + MAX_QUEUE_AGE_S
            if queue_age_s >= MAX_QUEUE_AGE_S:
                # Dropping one chunk at a time would never leave a contiguous window.
                self._queue.clear()
                after_gap = True
            self._queue.append(CapturedChunk(audio, after_gap, now_s))
            self._arrivals_s.append(now_s)
        self._notify()

    def _get_queue_age_s(self) -> float:
        return time.monotonic() - self._queue[0].arrival_s if self._queue else 0
