"""Decodes audio files to blocks at 16 kHz. Every failure is an InputError that names the file."""

import os
import re
import stat
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.arrays import (
    BLOCK_S,
    BlockValidator,
    convert_to_blocks,
    validate_sample_rate,
)
from edge_asd.audio.channels import ChannelMap, select_channels, take_columns
from edge_asd.audio.containers import ContainerError, Part, PartScanner
from edge_asd.audio.pcm import PcmReader
from edge_asd.errors import InputError

if TYPE_CHECKING:
    from edge_asd.audio.decoder import PartDecoder

_AUDIO_SUFFIXES = {".wav", ".wave", ".bwf", ".rf64", ".w64", ".flac", ".ogg", ".oga", ".opus", ".mp3"}
_AUDIO_SUFFIXES |= {".aif", ".aiff", ".m4a", ".aac", ".wma", ".caf", ".mka"}


@dataclass(frozen=True)
class AudioInfo:
    path: Path
    rate_hz: int
    channels: int
    duration_s: float


def find_audio(paths: Iterable[Path | str]) -> list[Path]:
    """Return `paths` in order, each directory replaced by the audio files below it (2 before 10).

    A missing path, or a directory without audio files, stays in the list, so that reading it raises.
    """
    audio_paths: list[Path] = []
    for path in map(Path, paths):
        audio_paths += sorted(_walk_directory(path, frozenset()), key=_get_natural_sort_key) or [path]
    return audio_paths


def _walk_directory(directory: Path, ancestors: frozenset[str]) -> Iterator[Path]:
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # A symlink cycle.
        return
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except OSError:
        yield directory
        return
    for entry in entries:
        path = directory / entry.name
        if os.path.isdir(entry):  # noqa: PTH112 - never raises.
            yield from _walk_directory(path, ancestors | {real_path})
        elif path.suffix.lower() in _AUDIO_SUFFIXES:
            yield path


def _get_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def probe_audio(path: Path) -> AudioInfo:
    """Check the container without decoding, so corrupt compressed data and NaN samples are not detected.

    For joined recordings, the rate and the channel count are those of the first.
    """
    formats, duration_s = [], 0.0
    with _open_parts(path) as (descriptor, parts):
        for part in parts:
            with _open_decoder(path, descriptor, part) as decoder:
                formats.append((decoder.rate_hz, decoder.channel_count))
                duration_s += decoder.measure_duration_s()
    return AudioInfo(path, *formats[0], duration_s)


def read_blocks(
    path: Path,
    channels: int | None = None,
    channel_map: ChannelMap = None,
    validate_block: BlockValidator | None = None,
    start_s: float = 0,
) -> Iterator[np.ndarray]:
    """Yield float32 (samples, channels) at 16 kHz from `start_s` on, in constant memory.

    channels, channel_map: see `select_channels`. validate_block: see `convert_to_blocks`.
    """
    with closing(_decode_frames(path, start_s)) as frames:
        for (rate_hz, channel_count), group in groupby(frames, lambda item: (item[0], item[1].shape[1])):
            columns = select_channels(path, channel_count, channels, channel_map)
            channels = len(columns)  # Joined recordings must all have the channels of the first.
            # Resampling a second at a time keeps the samples in the processor's cache.
            arrays = _merge_arrays((take_columns(samples, columns) for _, samples in group), rate_hz)
            blocks = convert_to_blocks(path, arrays, rate_hz, validate_block=validate_block)
            yield from _merge_arrays(blocks, BLOCK_S * RATE_HZ)


def read(path: Path, channels: int | None = None) -> np.ndarray:
    """Return the concatenated output of `read_blocks`."""
    return _concatenate_blocks(path, list(read_blocks(path, channels)))


def read_span(path: Path, start_s: float, duration_s: float, channel_map: ChannelMap = None) -> np.ndarray:
    """Return a segment, clipped to the end of the file, without decoding the audio before it."""
    blocks, sample_count = [], round(duration_s * RATE_HZ)
    for block in read_blocks(path, channel_map=channel_map, start_s=max(0, start_s)):
        blocks.append(block)
        if sum(map(len, blocks)) >= sample_count:
            break
    return _concatenate_blocks(path, blocks)[:sample_count]


def _concatenate_blocks(path: Path, blocks: list[np.ndarray]) -> np.ndarray:
    if not blocks:
        raise InputError(f"{path}: contains no samples.")
    return _concatenate_arrays(blocks)


def _merge_arrays(arrays: Iterable[np.ndarray], min_length: int) -> Iterator[np.ndarray]:
    """Concatenate consecutive arrays of one dtype until they have `min_length` rows."""
    for _, group in groupby(arrays, lambda array: array.dtype):
        pending, length = [], 0
        for array in group:
            pending.append(array)
            if (length := length + len(array)) >= min_length:
                yield _concatenate_arrays(pending)
                pending, length = [], 0
        if pending:
            yield _concatenate_arrays(pending)


def _concatenate_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _decode_frames(path: Path, start_s: float) -> Generator[tuple[int, np.ndarray], None, None]:
    with _open_parts(path) as (descriptor, parts):
        for part in parts:
            if start_s and part is not parts[-1]:
                with _open_decoder(path, descriptor, part) as decoder:
                    if (duration_s := decoder.measure_duration_s()) <= start_s:
                        start_s -= duration_s
                        continue
            with _open_decoder(path, descriptor, part) as decoder:
                yield from decoder.iter_frames(start_s)
            start_s = 0


@contextmanager
def _open_parts(path: Path) -> Iterator[tuple[int, list[Part]]]:
    """Yield the file's descriptor and its non-empty parts. Errors within the block become an InputError."""
    try:
        _validate_regular_file(path)
        # FFmpeg never receives the name: the content determines the format, and no name is taken for a URL.
        with Path(path).open("rb", buffering=0) as file:
            if not (
                parts := [part for part in PartScanner(file.fileno()).iter_parts() if part.end > part.start]
            ):
                raise ContainerError("is empty: it has a header but no samples")
            yield file.fileno(), parts
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except ContainerError as error:
        raise InputError(f"{path}: {error}.") from None


@contextmanager
def _open_decoder(path: Path, descriptor: int, part: Part) -> Iterator["PartDecoder | PcmReader"]:
    decoder: PartDecoder | PcmReader
    if part.pcm_format:
        decoder = PcmReader(descriptor, part, part.pcm_format)
    else:
        from edge_asd.audio import decoder as ffmpeg  # Keeps FFmpeg out of a daemon that reads no file.

        decoder = ffmpeg.PartDecoder(descriptor, part)
    with closing(decoder):
        validate_sample_rate(path, decoder.rate_hz)
        yield decoder


def _validate_regular_file(path: Path) -> None:
    file_stat = Path(path).stat()
    if stat.S_ISDIR(file_stat.st_mode):
        os.scandir(path).close()  # Raises if the directory is unreadable rather than empty.
        raise InputError(f"{path}: this directory holds no WAV, FLAC, OGG, MP3 or M4A file.")
    if not stat.S_ISREG(file_stat.st_mode):
        raise InputError(f"{path}: is not a regular file. Save the audio to a file first.")
    if not file_stat.st_size:
        raise InputError(f"{path}: is empty (0 bytes).")
