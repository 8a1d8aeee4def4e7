"""Decodes one part of a file with FFmpeg. Importing this module loads about 30 MB of libraries."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
from av.audio.plane import AudioPlane

from edge_asd.audio.containers import ContainerError, Part

_OPTIONS = {
    # Playlists and other formats that refer to further files or addresses are excluded twice: they are not
    # listed, and no protocol is. The only input is the file object.
    "format_whitelist": "wav,w64,aiff,caf,au,flac,ogg,mp3,aac,mov,matroska,asf",
    "protocol_whitelist": "none",
}
_WAV_OPTIONS = {"ignore_length": "1"}  # The part ends with the samples, whatever its header declares.
# By default, PyAV 17 (the last for Python 3.10) rejects tags that are not UTF-8. PyAV 19 has no option.
_METADATA_OPTIONS = (
    {"metadata_errors": "replace"} if hasattr(av.container.Container, "metadata_errors") else {}
)
_BUFFER_BYTES = 1 << 16
_DURATION_TOLERANCE_S = 0.25  # A lossy codec drops its delay and its padding.
_SEEK_PREROLL_S = 1  # After a seek, an MP3 decoder needs several frames to refill its bit reservoir.
_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class _PartFile:
    """A read-only file object for the byte range of a part."""

    def __init__(self, descriptor: int, part: Part) -> None:
        self._descriptor, self._start, self._size = descriptor, part.start, part.end - part.start
        self._position = 0
        self.error: OSError | None = None
        """A read error, which is stored because PyAV prints the exceptions of its callbacks."""

    def read(self, size: int) -> bytes:
        if (size := min(size, self._size - self._position)) <= 0:
            return b""
        try:
            data = os.pread(self._descriptor, size, self._start + self._position)
        except OSError as error:
            self.error = error
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_CUR: self._position, os.SEEK_END: self._size}.get(whence, 0)
        self._position = min(max(0, origin + offset), 2**62)
        return self._position

    def tell(self) -> int:
        return self._position


class PartDecoder:
    """Reads a part once. Raises ContainerError or OSError."""

    def __init__(self, descriptor: int, part: Part) -> None:
        self._part, self._file = part, _PartFile(descriptor, part)
        options = _OPTIONS | (_WAV_OPTIONS if part.format_name == "wav" else {})
        try:
            self._container: Any = av.open(
                self._file,  # type: ignore[call-overload]
                "r",
                format=part.format_name,
                container_options=options,
                buffer_size=_BUFFER_BYTES,
                **_METADATA_OPTIONS,
            )
        except av.FFmpegError as error:
            raise self._file.error or ContainerError(
                f"is damaged, or is not WAV, FLAC, OGG, MP3 or M4A audio ({error.strerror})"
            ) from None
        streams = self._container.streams.audio
        if not streams or not streams[0].codec_context or not streams[0].codec_context.sample_rate:
            self._container.close()
            raise ContainerError("has no audio stream that can be decoded")
        self._stream, self._codec = streams[0], streams[0].codec_context
        self._codec.options = {"err_detect": "crccheck+explode"} if self._codec.name == "flac" else {}
        self._codec.thread_count = 1
        self._position_s = 0.0
        self.rate_hz: int = self._codec.sample_rate
        self.channel_count: int = self._codec.layout.nb_channels

    def close(self) -> None:
        self._container.close()

    def measure_duration_s(self) -> float:
        """Return the duration without decoding. This consumes the packets."""
        packets, stream = self._container.demux(self._stream), self._stream
        with self._translate_errors():
            if (
                self._part.format_name in ("flac", "aiff", "mov")
                and stream.duration
                and not stream.start_time
            ):
                return float(stream.duration * stream.time_base)
            return float(sum(packet.duration or 0 for packet in packets) * stream.time_base)

    def iter_frames(self, start_s: float = 0) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (rate_hz, samples) from `start_s` on. samples: (frames, channels), float or signed int."""
        with self._translate_errors():
            frames = self._decode_frames()
            if start_s > _SEEK_PREROLL_S and (first_frame := next(frames, None)):
                frames = self._seek_frames(first_frame.time or 0, start_s)
            for frame in frames:
                skipped_count = max(0, round((start_s - self._position_s) * frame.sample_rate))
                self._position_s += frame.samples / frame.sample_rate
                if skipped_count < frame.samples:
                    yield frame.sample_rate, self._get_samples(frame)[skipped_count:]
        if not start_s:
            self._check_duration()

    def _seek_frames(self, origin_s: float, start_s: float) -> Iterator[Any]:
        """Yield frames from shortly before `start_s`. origin_s: the timestamp of the part's first frame."""
        timestamp = int((origin_s + start_s - _SEEK_PREROLL_S) / self._stream.time_base)
        self._container.seek(timestamp, stream=self._stream)
        for index, frame in enumerate(self._decode_frames()):
            if not index:
                self._position_s = (frame.time or 0) - origin_s
            yield frame

    def _decode_frames(self) -> Iterator[Any]:
        next_pts, is_flac = None, self._part.format_name == "flac"
        for packet in self._container.demux(self._stream):
            if is_flac and packet.pts is not None:
                # FLAC frames are numbered, and the parser drops those whose header is damaged.
                if next_pts is not None and packet.pts > next_pts:
                    raise ContainerError(f"is damaged after {self._position_s:.0f} s (a frame is missing)")
                next_pts = packet.pts + packet.duration
            try:
                frames = self._codec.decode(packet)
            except av.InvalidDataError:
                # Where MP3 files without a Xing tag are joined, an ID3 tag precedes a frame.
                if self._container.format.name != "mp3" or not re.search(b"ID3|TAG", bytes(packet)):
                    raise
            else:
                yield from frames

    def _get_samples(self, frame: Any) -> np.ndarray:
        sample_format, channel_count = frame.format, frame.layout.nb_channels
        dtype = _DTYPES[sample_format.name.removesuffix("p")]
        # Not `frame.planes`, which reads beyond FFmpeg's array of planes if there are 8 or more.
        plane_count = channel_count if sample_format.is_planar else 1
        planes: list[Any] = [AudioPlane(frame, index) for index in range(plane_count)]
        if sample_format.is_planar:
            samples = np.array([np.frombuffer(plane, dtype, frame.samples) for plane in planes]).T
        else:
            samples = np.frombuffer(planes[0], dtype, frame.samples * channel_count)
        if dtype == "u1":
            samples = (samples.astype(np.int16) - 128) << 8
        elif dtype == "i8":
            samples = (samples >> 32).astype(np.int32)
        return samples.reshape(-1, channel_count)

    def _check_duration(self) -> None:
        """Compare with the declared duration, in the formats where a truncation has no other symptom."""
        container = self._container
        if self._part.format_name == "caf":
            expected_s = self._stream.frames / self.rate_hz
        elif self._part.format_name in ("asf", "matroska") and len(container.streams) == 1:
            expected_s = ((container.duration or 0) - (container.start_time or 0)) / av.time_base
        else:
            return
        if self._position_s < expected_s - _DURATION_TOLERANCE_S:
            raise ContainerError(
                f"is cut short: it contains {self._position_s:.1f} s; expected {expected_s:.1f} s"
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise self._file.error or ContainerError(
                f"is cut short or damaged after {self._position_s:.0f} s ({error.strerror})"
            ) from None
        if self._file.error:
            raise self._file.error
