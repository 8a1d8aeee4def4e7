"""Reads the samples of an uncompressed WAV file, which need no decoding.

Through FFmpeg this takes 25 % longer plus 8 ms per file, and ALSA's S24_LE is misread as floats.
"""

import os
from collections.abc import Iterator

import numpy as np

from edge_asd.audio.containers import ContainerError, Part, PcmFormat

_READ_BYTES = 1 << 19  # Fits in the processor's cache.


class PcmReader:
    """Has the interface of PartDecoder."""

    def __init__(self, descriptor: int, part: Part, pcm_format: PcmFormat) -> None:
        self._descriptor, self._part, self._format = descriptor, part, pcm_format
        self.rate_hz, self.channel_count = pcm_format.rate_hz, pcm_format.channel_count
        self._frame_bytes = pcm_format.sample_bytes * pcm_format.channel_count

    def close(self) -> None:
        pass

    def measure_duration_s(self) -> float:
        return (self._part.end - self._part.start) // self._frame_bytes / self.rate_hz

    def iter_frames(self, start_s: float = 0) -> Iterator[tuple[int, np.ndarray]]:
        start = self._part.start + round(start_s * self.rate_hz) * self._frame_bytes
        read_bytes = _READ_BYTES // self._frame_bytes * self._frame_bytes
        for offset in range(start, self._part.end, read_bytes):
            size = min(read_bytes, self._part.end - offset)
            if len(data := os.pread(self._descriptor, size, offset)) < size:
                raise ContainerError("is cut short: it shrank while it was read")
            yield self.rate_hz, self._convert_samples(data).reshape(-1, self.channel_count)

    def _convert_samples(self, data: bytes) -> np.ndarray:
        sample_bytes = self._format.sample_bytes
        if self._format.is_float:
            return np.frombuffer(data, f"<f{sample_bytes}")
        if sample_bytes == 1:
            return (np.frombuffer(data, np.uint8).astype(np.int16) - 128) << 8
        if sample_bytes == 3:  # Each int32 overlaps the next sample by one byte, which the shift removes.
            return np.ndarray(len(data) // 3, "<i4", data + b"\0", strides=(3,)) << 8
        samples = np.frombuffer(data, f"<i{sample_bytes}")
        if not self._format.is_right_justified:
            return samples
        if samples.min() < -(2**23) or samples.max() >= 2**24:
            raise ContainerError(
                "has 24-bit samples in 4 bytes, but not in the low 3 bytes as `arecord -f S24_LE` writes "
                "them. Record with S24_3LE or S32_LE"
            )
        return samples << 8
