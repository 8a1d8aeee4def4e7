"""Records the audio of events, within limits on total size and age.

<event>.flac          the clip, from before to after the event's start
<event>@<start>.flac  the parts, which cover the whole event for `mark normal`, and never displace a clip
"""

import io
import json
import logging
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import soundfile

from edge_asd.audio import RATE_HZ
from edge_asd.config.schema import StorageConfig
from edge_asd.errors import InputError
from edge_asd.store.file_ages import FileAges
from edge_asd.utils.files import atomic_write_bytes

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAINTENANCE_INTERVAL_S = 60  # Interval for pruning old clips and retrying a failed write.
MAX_QUEUED_CLIPS = 32  # Buffered while the disk is slow; 16 machines may alarm simultaneously.
PART_S = 30
_PART_SEPARATOR = "@"  # Does not occur in a quoted event id.
# Of storage.evidence_max_days. With the default, a weekend's downtime ages the clips.
_MAX_DOWNTIME_FRACTION = 1 / 8


class Clip(NamedTuple):
    """A 16 kHz FLAC file, close microphone first. `start` is the Unix time of its first sample."""

    path: Path
    start: float
    duration_s: float


def find_clip(state_dir: Path, event_id: str) -> Clip | None:
    return _read_clip_header(state_dir / "evidence" / f"{_quote_id(event_id)}.flac")


def find_parts(state_dir: Path, event_id: str) -> list[Clip]:
    """Return the event's readable parts in order of time. Contiguous parts have contiguous times."""
    parts = []
    for path in (state_dir / "evidence").glob(f"{_quote_id(event_id)}{_PART_SEPARATOR}*.flac"):
        with suppress(InputError):
            parts.append(_read_clip_header(path))
    return sorted(filter(None, parts), key=lambda part: part.start)


def _read_clip_header(path: Path) -> Clip | None:
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as flac:
            return Clip(path, json.loads(flac.comment)["start"], flac.frames / flac.samplerate)
    except FileNotFoundError:
        return None
    except (soundfile.SoundFileError, ValueError, KeyError) as error:
        raise InputError(f"{path}: the clip is damaged; expected FLAC with a start time") from error


def _quote_id(event_id: str) -> str:
    return quote(event_id, safe="")


class _PendingClip(NamedTuple):
    event_id: str
    start: float
    blocks: list[np.ndarray]
    target_samples: int  # The length of the complete clip.
    is_part: bool = False

    @property
    def file_name(self) -> str:
        suffix = f"{_PART_SEPARATOR}{self.start:.0f}" if self.is_part else ""
        return f"{_quote_id(self.event_id)}{suffix}.flac"


@dataclass
class _OpenEvent:
    id: str
    elapsed_s: float = 0
    next_sample_s: float = 0
    """After storage.evidence_event_s, the `elapsed_s` from which the next part is stored."""


@dataclass
class _PreRollBuffer:
    """One machine's most recent contiguous audio, and its clips that are still being recorded."""

    blocks: deque[np.ndarray] = field(default_factory=deque)
    sample_count: int = 0
    end_time: float = 0
    open_clips: list[_PendingClip] = field(default_factory=list)
    open_part: _PendingClip | None = None


class EvidenceRecorder:
    """Not thread-safe, and the caller must hold the state lock. A worker thread writes the files."""

    def __init__(self, state_dir: Path, storage: StorageConfig) -> None:
        self.problem: str | None = None
        self._directory, self._storage = state_dir / "evidence", storage
        self._pre_roll_samples = storage.evidence_before_s * RATE_HZ
        self._buffers: dict[str, _PreRollBuffer] = {}
        self._open_events: dict[str, _OpenEvent] = {}
        self._write_queue: deque[_PendingClip] = deque(maxlen=MAX_QUEUED_CLIPS)
        self._max_age_s = storage.evidence_max_days * 86400
        self._ages = FileAges(state_dir / "evidence-ages.json", self._max_age_s * _MAX_DOWNTIME_FRACTION)
        self._executor = ThreadPoolExecutor(1, "evidence")
        self._write_future: Future[None] = self._executor.submit(self._write_and_prune)
        self._submitted_at_s = time.monotonic()

    def push_block(self, machine: str, block: np.ndarray, end_time: float) -> None:
        """Append audio to the machine's pre-roll buffer and to its open clips.

        block: float32, (n_samples, n_channels), at 16 kHz.
        end_time: Unix time of the last sample.
        """
        if not self._storage.evidence:
            return
        if machine in self._buffers and self._buffers[machine].blocks[-1].shape[1:] != block.shape[1:]:
            self.mark_gap(machine)
        buffer = self._buffers.get(machine) or self._buffers.setdefault(machine, _PreRollBuffer())
        buffer.blocks.append(block.copy())
        buffer.sample_count += len(block)
        buffer.end_time = end_time
        while buffer.sample_count - len(buffer.blocks[0]) >= self._pre_roll_samples:
            buffer.sample_count -= len(buffer.blocks.popleft())
        for clip in list(buffer.open_clips):
            clip.blocks.append(buffer.blocks[-1])
            if sum(map(len, clip.blocks)) >= clip.target_samples:
                buffer.open_clips = [other for other in buffer.open_clips if other is not clip]
                self._write_queue.append(clip)
        if event := self._open_events.get(machine):
            start = end_time - len(block) / RATE_HZ
            part = buffer.open_part or _PendingClip(event.id, start, [], 0, is_part=True)
            part.blocks.append(buffer.blocks[-1])
            if (duration_s := sum(map(len, part.blocks)) / RATE_HZ) >= PART_S:
                self._queue_part(event, part)
                part = part._replace(start=part.start + duration_s, blocks=[])
            buffer.open_part = part

    def set_open_event(self, machine: str, event_id: str | None) -> None:
        """Record parts for `event_id` from the pre-roll on, until another id or None is set."""
        event = self._open_events.get(machine)
        if (event and event.id) == event_id or not self._storage.evidence_event_s:
            return
        self._close_part(machine)
        self._open_events.pop(machine, None)
        if event_id:
            self._open_events[machine] = _OpenEvent(event_id)
            if buffer := self._buffers.get(machine):
                start = buffer.end_time - buffer.sample_count / RATE_HZ
                buffer.open_part = _PendingClip(event_id, start, list(buffer.blocks), 0, is_part=True)

    def _close_part(self, machine: str) -> None:
        if (buffer := self._buffers.get(machine)) and (part := buffer.open_part):
            buffer.open_part = None
            if part.blocks:
                self._queue_part(self._open_events[machine], part)

    def _queue_part(self, event: _OpenEvent, part: _PendingClip) -> None:
        """Store the event's first storage.evidence_event_s, and then one part whenever its age doubles."""
        sample_count = sum(map(len, part.blocks))
        if event.elapsed_s < self._storage.evidence_event_s or event.elapsed_s >= event.next_sample_s:
            event.next_sample_s = 2 * event.elapsed_s
            if not self.problem and len(self._write_queue) < MAX_QUEUED_CLIPS // 2:
                self._write_queue.append(part._replace(target_samples=sample_count))
        event.elapsed_s += sample_count / RATE_HZ

    def mark_gap(self, machine: str) -> None:
        """End the open clips at lost audio: a discontinuity could be mistaken for a fault and learned."""
        self._close_part(machine)
        self._write_queue.extend(self._buffers.pop(machine, _PreRollBuffer()).open_clips)

    def start_clip(self, machine: str, event_id: str) -> None:
        if not (buffer := self._buffers.get(machine)):
            return
        post_roll_samples = self._storage.evidence_after_s * RATE_HZ
        blocks = list(buffer.blocks)
        blocks[0] = blocks[0][max(0, buffer.sample_count - self._pre_roll_samples) :]
        sample_count = min(buffer.sample_count, self._pre_roll_samples)
        start = buffer.end_time - sample_count / RATE_HZ
        clip = _PendingClip(event_id, start, blocks, sample_count + post_roll_samples)
        # Write the pre-roll immediately, because the machine fault may also cut power to the box.
        self._write_queue.append(clip._replace(blocks=blocks.copy()))
        if post_roll_samples:
            buffer.open_clips.append(clip)
        while self.problem and len(self._write_queue) > 4 + 2 * len(self._buffers):
            self._write_queue.popleft()  # A disk failure may last months, and a clip uses 5 MB of memory.
        self.write_if_due()

    def write_if_due(self) -> None:
        """Start the worker if it is idle, and clips are queued or MAINTENANCE_INTERVAL_S has elapsed."""
        elapsed_s = time.monotonic() - self._submitted_at_s
        is_due = (self._write_queue and not self.problem) or elapsed_s > MAINTENANCE_INTERVAL_S
        if is_due and self._write_future.done():
            self._write_future.result()
            self._write_future = self._executor.submit(self._write_and_prune)
            self._submitted_at_s = time.monotonic()

    def close(self, timeout_s: float = 2) -> None:
        for machine in list(self._buffers):
            self.mark_gap(machine)
        wait([self._executor.submit(self._write_and_prune)], timeout_s)
        self._executor.shutdown(wait=False)

    def _write_and_prune(self) -> None:
        try:
            self._prune_clips(0)
            while self._write_queue:
                self._write_clip(clip := self._write_queue[0])
                if self._write_queue[0] is clip:  # Newer clips may have evicted it during the write.
                    self._write_queue.popleft()
        except OSError as error:
            if not self.problem:
                log.error("Cannot write to %s: %s", self._directory, error)
            self.problem = f"evidence cannot be written: {error.strerror}"
        else:
            self.problem = None
        self._ages.save_if_due()

    def _write_clip(self, clip: _PendingClip) -> None:
        audio = np.concatenate(clip.blocks)[: clip.target_samples]
        encoded = io.BytesIO()
        with soundfile.SoundFile(encoded, "w", RATE_HZ, audio.shape[1], "PCM_24", format="FLAC") as flac:
            flac.comment = json.dumps({"version": FORMAT_VERSION, "start": clip.start})
            flac.write(np.nan_to_num(audio, copy=False))
        path, content = self._directory / clip.file_name, encoded.getvalue()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._prune_clips(len(content), clip):
            atomic_write_bytes(path, content, mode=0o600)
            self._ages.reset_age(path)

    def _prune_clips(self, required_bytes: int, new_clip: _PendingClip | None = None) -> bool:
        """Delete expired files, and the oldest until `required_bytes` fit. Return False if they cannot."""
        stats = {path.name: path.stat() for path in self._directory.glob("*.flac")}
        available_bytes = self._storage.evidence_max_mb * 1e6 - required_bytes
        if new_clip and new_clip.is_part:
            if available_bytes < sum(stats[name].st_size for name in stats if _PART_SEPARATOR not in name):
                return False
        elif available_bytes < 0:
            log.warning(
                "Discarding a clip of %.1f MB: storage.evidence_max_mb is %g",
                required_bytes / 1e6,
                self._storage.evidence_max_mb,
            )
            return False
        ages_s = self._ages.compute_ages_s({name: stat.st_mtime for name, stat in stats.items()})
        names = ages_s.keys() - {new_clip and new_clip.file_name}
        for name in sorted(names, key=lambda name: (_PART_SEPARATOR in name, ages_s[name])):
            available_bytes -= stats[name].st_size
            if available_bytes < 0 or ages_s[name] > self._max_age_s:
                (self._directory / name).unlink(missing_ok=True)
        return True
