"""Locates the recordings in a file from their containers' framing, which FFmpeg does not enforce.

FFmpeg stops silently at the end of a truncated file, and after the first of several joined with `cat`.
"""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

_SEARCH_BLOCK_BYTES = 1 << 20
_ID3V1_BYTES = 128
_WAV_MAGICS = (b"RIFF", b"RIFX", b"RF64", b"BW64")
_WAV_INTEGER, _WAV_FLOAT, _WAV_EXTENSIBLE = 1, 3, 0xFFFE
_PCM_SAMPLE_BYTES = {_WAV_INTEGER: (1, 2, 3, 4), _WAV_FLOAT: (4, 8)}
_MAX_WAV_CHUNKS = 1000
# Up to this much unidentified data after a WAV's samples is metadata. More is audio that was written after
# the last update of the header.
_MAX_WAV_TRAILER_BYTES = 1 << 16
_MAX_MP3_FRAME_BYTES = 2881
_REVERSED_BITS = bytes(int(f"{value:08b}"[::-1], 2) for value in range(256))
# The start of a file in the other formats. Each is too long to occur in audio data by chance.
_SIGNATURES = {
    "flac": b"fLaC\0\0\0\x22",
    "w64": b"riff\x2e\x91\xcf\x11\xa5\xd6\x28\xdb",
    "caf": b"caff\0\1\0\0",
    "asf": b"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
}


class ContainerError(Exception):
    """The message is a predicate of the file, such as "is cut short"."""


@dataclass(frozen=True)
class PcmFormat:
    """Interleaved little-endian samples."""

    rate_hz: int
    channel_count: int
    sample_bytes: int
    is_float: bool
    is_right_justified: bool
    """24 bits in the low bytes of 4, which is ALSA's S24_LE."""


@dataclass(frozen=True)
class Part:
    """The byte range of one recording, which is empty if it has no samples."""

    start: int
    end: int
    format_name: str | None
    """FFmpeg's name of the demuxer, or None if it has to be probed."""
    pcm_format: PcmFormat | None = None
    """Set if the range holds only uncompressed samples."""


class PartScanner:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._size = descriptor, os.fstat(descriptor).st_size

    def iter_parts(self) -> Iterator[Part]:
        """Yield at least one part, or raise ContainerError."""
        part, offset = self._scan_part(self._skip_tags(0))
        yield part
        while (offset := self._skip_tags(offset)) < self._size:
            part, offset = self._scan_part(offset)
            yield part

    def _scan_part(self, start: int) -> tuple[Part, int]:
        """Return the part at `start`, and the offset of the next one."""
        header = self._read_bytes(start, 16)
        if header[:4] in _WAV_MAGICS and header[8:12] == b"WAVE":
            return self._scan_wav(start, header[:4])
        format_name: str | None
        if header.startswith(b"OggS"):
            format_name, end = "ogg", self._scan_ogg(start)
        elif header[4:8] == b"ftyp":
            format_name, end = "mov", self._scan_mp4(start)
        elif header.startswith(b"FORM"):
            declared_end = start + 8 + int.from_bytes(header[4:8], "big")
            self._require_offset(declared_end - 8)  # Some writers include the chunk header in its size.
            format_name, end = "aiff", self._find_signature(header[8:12], declared_end + 8, lead_bytes=8)
        elif header.startswith(b"\x1a\x45\xdf\xa3"):
            format_name, end = (
                "matroska",
                self._find_signature(header, start + 1),
            )  # Its magic alone is too short.
        elif header[:1] == b"\xff" and (tagged_end := self._scan_mp3(start)):
            format_name, end = "mp3", tagged_end
        else:
            format_name = next(
                (name for name, magic in _SIGNATURES.items() if header.startswith(magic)), None
            )
            end = self._find_signature(_SIGNATURES[format_name], start + 1) if format_name else self._size
            if format_name == "w64":
                size = int.from_bytes(self._read_bytes(start + 16, 8), "little")
                self._require_offset(start + size - 8 if size < 2**62 else 0)  # Larger is a placeholder.
        return Part(start, end, format_name), end

    def _scan_wav(self, start: int, magic: bytes) -> tuple[Part, int]:
        order = ">" if magic == b"RIFX" else "<"
        chunks: dict[bytes, bytes] = {}
        offset = start + 12
        for _ in range(_MAX_WAV_CHUNKS):
            self._require_offset(offset + 8)
            chunk_id, size = struct.unpack(f"{order}4sI", self._read_bytes(offset, 8))
            offset += 8
            if chunk_id == b"data":
                break
            chunks[chunk_id] = self._read_bytes(offset, 26).ljust(26, b"\0")
            offset += size + size % 2
        if chunk_id != b"data" or b"fmt " not in chunks:
            raise ContainerError("is damaged: its WAV header has no format or no data chunk")
        if b"ds64" in chunks:
            size = int.from_bytes(chunks[b"ds64"][8:16], "little")
        end, next_start = self._find_wav_end(start, offset, size, order)
        if order == "<" and (pcm_format := _parse_pcm_format(chunks[b"fmt "])):
            end -= (end - offset) % (pcm_format.sample_bytes * pcm_format.channel_count)
            return Part(offset, end, None, pcm_format), next_start
        return Part(start, end if end > offset else start, "wav"), next_start

    def _find_wav_end(self, start: int, data_start: int, declared_bytes: int, order: str) -> tuple[int, int]:
        """Return the end of the samples, and the start of the next WAV file or else the file size."""
        end = data_start + declared_bytes
        if end <= self._size and self._is_wav_trailer(end, order):
            return end, self._find_wav_start(end)
        next_start = self._find_wav_start(data_start)
        if end <= next_start:
            is_finalized = declared_bytes and next_start - end <= _MAX_WAV_TRAILER_BYTES
            return end if is_finalized else next_start, next_start
        # A recorder that writes to a pipe cannot know the size, and declares about 2 or 4 GiB.
        is_placeholder = min(abs(declared_bytes - 2**31), abs(declared_bytes - 2**32)) <= 2**17
        # Some writers declare the size of the whole file.
        if not is_placeholder and declared_bytes > next_start - start:
            raise ContainerError(
                f"is cut short: it has {next_start - data_start} bytes of audio, "
                f"and its header declares {declared_bytes}"
            )
        return next_start, next_start

    def _is_wav_trailer(self, offset: int, order: str) -> bool:
        """Return whether the end of the file, a tag, a chunk or another WAV file is at `offset`."""
        header = self._read_bytes(offset, 9).removeprefix(b"\0")  # A chunk of odd size is padded.
        if len(header) < 8 or header.startswith((b"ID3", *_WAV_MAGICS)):
            return True
        chunk_id, size = struct.unpack_from(f"{order}4sI", header)
        return bool(re.fullmatch(rb"[\w ]{4}", chunk_id)) and offset + 8 + size <= self._size

    def _find_wav_start(self, offset: int) -> int:
        while (offset := self._find_signature(b"WAVE", offset + 8, lead_bytes=8)) < self._size:
            if self._read_bytes(offset, 4) in _WAV_MAGICS:
                break
            offset += 1
        return offset

    def _scan_ogg(self, start: int) -> int:
        """Verify the pages of one link of a chain, and return its end. The end-of-stream flag is optional."""
        offset, has_data_page = start, False
        while (header := self._read_bytes(offset, 27 + 255)).startswith(b"OggS"):
            self._require_offset(offset + 27)
            is_first_page, table_end = header[5] & 2, 27 + header[26]
            if is_first_page and has_data_page:
                return offset
            has_data_page |= not is_first_page
            page_bytes = table_end + sum(header[27:table_end])
            self._require_offset(offset + page_bytes)
            if not _has_valid_ogg_checksum(self._read_bytes(offset, page_bytes)):
                raise ContainerError(f"is damaged: the Ogg page at byte {offset} fails its checksum")
            offset += page_bytes
        if (next_page := self._find_signature(b"OggS", offset)) < self._size and next_page != self._skip_tags(
            offset
        ):
            raise ContainerError(f"is damaged: there is no Ogg page at byte {offset}")
        return next_page

    def _scan_mp4(self, start: int) -> int:
        offset = start
        while re.match(rb"....[\w ]{4}", header := self._read_bytes(offset, 16), re.DOTALL):
            size = int.from_bytes(header[:4], "big")
            size = int.from_bytes(header[8:], "big") if size == 1 else size
            if header[4:8] == b"ftyp" and offset > start:
                return offset
            if size < 8:  # 0 means that the box extends to the end of the file.
                break
            self._require_offset(offset := offset + size)
        return self._size

    def _scan_mp3(self, start: int) -> int | None:
        """Return the end that the first frame's Xing tag declares, or None if it declares none."""
        tag = re.search(
            rb"(?:Xing|Info)\0\0\0[\3\7\x0b\x0f]....(....)", self._read_bytes(start, 56), re.DOTALL
        )
        if not tag:
            return None
        end = start + int.from_bytes(tag[1], "big")
        self._require_offset(end - _MAX_MP3_FRAME_BYTES)  # Encoders differ in whether the tag's frame counts.
        next_header = self._read_bytes(self._skip_tags(end), 56)
        return end if end > start and re.match(rb"\xff.*(Xing|Info)", next_header, re.DOTALL) else self._size

    def _skip_tags(self, offset: int) -> int:
        """Return the offset after any ID3 tags at `offset`."""
        while (header := self._read_bytes(offset, 10)).startswith((b"ID3", b"TAG")):
            size = sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
            offset += _ID3V1_BYTES if header.startswith(b"TAG") else 10 + size
        return offset

    def _require_offset(self, offset: int) -> None:
        if offset > self._size:
            raise ContainerError(f"is cut short: it has {self._size} bytes, expected at least {offset}")

    def _find_signature(self, signature: bytes, offset: int, lead_bytes: int = 0) -> int:
        """Return the next offset of `signature` minus `lead_bytes`, or else the file size."""
        for block_start in range(offset, self._size, _SEARCH_BLOCK_BYTES):
            if (
                index := self._read_bytes(block_start, _SEARCH_BLOCK_BYTES + len(signature)).find(signature)
            ) >= 0:
                return block_start + index - lead_bytes
        return self._size

    def _read_bytes(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)


def _parse_pcm_format(chunk: bytes) -> PcmFormat | None:
    """Parse a WAV file's fmt chunk. Return None if the samples are compressed."""
    tag, channel_count, rate_hz, frame_bytes, bit_depth, subformat = struct.unpack("<HHI4xHH8xH", chunk)
    sample_bytes, remainder = divmod(frame_bytes, channel_count or 1)
    encoding = subformat if tag == _WAV_EXTENSIBLE else tag
    if not channel_count or remainder or sample_bytes not in _PCM_SAMPLE_BYTES.get(encoding, ()):
        return None
    is_right_justified = (tag, bit_depth, sample_bytes) == (_WAV_INTEGER, 24, 4)
    return PcmFormat(rate_hz, channel_count, sample_bytes, encoding == _WAV_FLOAT, is_right_justified)


def _has_valid_ogg_checksum(page: bytes) -> bool:
    """Ogg's CRC is zlib's with the bits reversed, and without the initial and final inversion."""
    content = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    checksum = zlib.crc32(content, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4, "big").translate(_REVERSED_BITS) == page[22:26]
