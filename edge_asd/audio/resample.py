"""Streaming sample-rate conversion to 16 kHz."""

import numpy as np
import soxr

from edge_asd.audio import RATE_HZ


class Resampler:
    """Resamples float32 (samples, channels) blocks of any size."""

    def __init__(self, rate_hz: float, channels: int) -> None:
        self._channels = channels
        self._stream = None if rate_hz == RATE_HZ else soxr.ResampleStream(rate_hz, RATE_HZ, channels)

    def push_block(self, block: np.ndarray, last: bool = False) -> np.ndarray:
        block = np.ascontiguousarray(block, np.float32)
        return block if self._stream is None else self._stream.resample_chunk(block, last)

    def flush(self) -> np.ndarray:
        """Return the samples buffered in the filter, at the end of a recording."""
        return self.push_block(np.empty((0, self._channels), np.float32), last=True)
