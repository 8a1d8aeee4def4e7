"""Decodes recordings to training clips in bounded memory.

A `Corpus` is decoded once to a file and read on demand. An `AudioPool` is a subsample held in memory.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, get_args

import numpy as np
import torch

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import find_audio, read_blocks
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.evaluation.naming import Role
from edge_asd.utils.progress import print_status, report_step_progress
from edge_asd_export.sources import Source, find_sources
from edge_asd_export.training import distributed
from edge_asd_export.workspace import SCRATCH_SUFFIX, compute_digest

MIN_CORPUS_CLIPS = 16  # Validating an export needs 8 clips for a bank and 8 to score.
MIN_REFERENCE_DURATION_S = 1.0
_MAX_LISTED_PROBLEMS = 5
_MAX_PROVENANCE_DIGESTS = 200
_MAX_POOL_CLIPS = 900  # Four hours, in blocks of `BLOCK_S`.
_BYTES_PER_SAMPLE = 4  # float32


@dataclass(frozen=True)
class ClipInfo:
    """A clip's location in the decoded file, and its labels. `digest` is a hash of its samples."""

    offset_bytes: int
    sample_count: int
    channels: int
    machine: str
    target: bool
    attribute: str | None
    digest: str = ""


@dataclass(frozen=True)
class ClipDataset(Sequence[np.ndarray]):
    """Clips in the decoded file at `path`. Each is float32, (samples, channels), truncated to `channels`."""

    path: Path
    info: list[ClipInfo]
    channels: int

    def __len__(self) -> int:
        return len(self.info)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, info=self.info[index])
        clip = self.info[index]
        values = np.fromfile(
            self.path, np.float32, clip.sample_count * clip.channels, offset=clip.offset_bytes
        )
        return values.reshape(clip.sample_count, clip.channels)[:, : self.channels]

    def select_clips(self, indices: Iterable[int]) -> "ClipDataset":
        return replace(self, info=[self.info[index] for index in indices])

    def group_by_machine(self) -> dict[str, list[int]]:
        """Return the clip indices of each machine."""
        indices_by_machine = defaultdict(list)
        for index, clip in enumerate(self.info):
            indices_by_machine[clip.machine].append(index)
        return dict(indices_by_machine)

    def select_machine(self, machine: str) -> "ClipDataset":
        """Return the clips of `machine` or, if it has none, those of its nearest parent directory."""
        indices_by_machine = self.group_by_machine()
        while machine and machine not in indices_by_machine:
            machine = machine.rpartition("/")[0]
        return self.select_clips(indices_by_machine.get(machine, []))

    def load_batch(
        self, indices: Iterable[int], sample_count: int, rng: np.random.Generator | None = None
    ) -> torch.Tensor:
        """Return float32, (batch, sample_count, channels), with each clip fitted by `crop_or_tile`."""
        indices = list(indices)
        batch = np.zeros((len(indices), sample_count, self.channels), np.float32)
        for window, index in zip(batch, indices, strict=True):
            audio = self[index]
            window[:, : audio.shape[1]] = crop_or_tile(audio, sample_count, rng)
        return torch.from_numpy(batch)


def crop_or_tile(audio: np.ndarray, sample_count: int, rng: np.random.Generator | None = None) -> np.ndarray:
    """Tile a short clip, as the daemon does. Crop a long one, at a random offset if `rng` is given."""
    if len(audio) < sample_count:
        return np.resize(audio, (sample_count, audio.shape[1]))
    start = rng.integers(len(audio) - sample_count + 1) if rng else 0
    return audio[start : start + sample_count]


def select_evenly(count: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices in range(count)."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int).tolist()


@dataclass(frozen=True)
class Corpus:
    """Clips by role. digest: a hash of the audio and its labels. problems: a message per skipped file."""

    normal: ClipDataset
    noise: ClipDataset
    clean: ClipDataset
    test: ClipDataset
    fault: ClipDataset
    digest: str = ""
    problems: list[str] = field(default_factory=list)

    def get_provenance(self) -> dict[str, Any]:
        """Return a manifest entry. `compare` uses "sample" to detect test clips that were in training."""
        indices = select_evenly(len(self.normal), _MAX_PROVENANCE_DIGESTS)
        clip_digests = [self.normal.info[index].digest for index in indices]
        return {"clips": len(self.normal), "digest": self.digest, "sample": " ".join(clip_digests)}


@dataclass(frozen=True)
class AudioPool:
    """Signals for the scene simulator. clips: float32, (samples,). problems: a message per skipped file."""

    clips: list[np.ndarray]
    problems: list[str]

    @property
    def digest(self) -> str:
        clip_digests = (hashlib.sha256(clip.data).digest() for clip in self.clips)
        return hashlib.sha256(b"".join(clip_digests)).hexdigest()[:16]


def load_corpus(
    recordings: Path,
    work_directory: Path,
    window_s: float = 10.0,
    channels: int | None = 1,
    *,
    extra_sources: Sequence[Source] = (),
    roles: Sequence[Role] = ("normal", "noise", "clean"),
) -> Corpus:
    """Decode the recordings that have one of `roles`. Raise EdgeAsdError if too few clips are normal.

    channels: the channel count required of each file. None also keeps the far channel, if every normal,
        test and fault clip has one.
    """

    def decode_and_validate() -> Corpus:
        extra_paths = {source.path.resolve() for source in extra_sources}  # These may be inside `recordings`.
        discovered = find_sources(recordings, work_directory / f".bank{SCRATCH_SUFFIX}")
        sources = [source for source in discovered if source.path.resolve() not in extra_paths]
        sources += extra_sources
        selected = [source for source in sources if source.role in roles]
        decoded_path = work_directory / f"audio{SCRATCH_SUFFIX}"
        corpus = _decode_corpus(selected, decoded_path, round(window_s * RATE_HZ), channels)
        _validate_clip_count(corpus, recordings, window_s)
        summary = ", ".join(f"{len(clips)} {role}" for role in roles if len(clips := getattr(corpus, role)))
        if unused_count := len(sources) - len(selected):
            summary += f". Unused test and fault files: {unused_count}"
        print_status(f"Clips: {summary}")
        _print_problems(corpus.problems)
        return corpus

    return distributed.run_on_rank_zero(decode_and_validate)


def load_audio_pool(path: Path | None) -> AudioPool:
    """Return the non-silent blocks of channel 0 of the files under `path`, or an empty pool for None.

    Beyond `_MAX_POOL_CLIPS`, the blocks are subsampled evenly.
    """
    if path is None:
        return AudioPool([], [])
    clips: list[np.ndarray] = []
    block_count, stride = 0, 1

    def add_source(source: Source) -> None:
        nonlocal block_count, stride
        for block in read_blocks(source.path, 1):
            if block.any():
                if block_count % stride == 0:
                    clips.append(block[:, 0].copy())
                block_count += 1
            if len(clips) > _MAX_POOL_CLIPS:
                clips[:], stride = clips[::2], 2 * stride

    problems = _read_sources([Source(file_path, "normal") for file_path in find_audio([path])], add_source)
    _print_problems(problems)
    if not clips:
        raise EdgeAsdError(f"{path} contains no usable audio: every file is silent or unreadable.")
    return AudioPool(clips, problems)


def _read_sources(sources: Sequence[Source], read_source: Callable[[Source], None]) -> list[str]:
    """Call `read_source` on each source, and return the message of each InputError that it raises."""
    problems = []
    with report_step_progress("Reading", len(sources)) as update_progress:
        for completed_count, source in enumerate(sources, 1):
            try:
                read_source(source)
            except InputError as error:
                problems.append(str(error))
            update_progress(completed_count)
    return problems


def _print_problems(problems: Sequence[str]) -> None:
    for problem in problems:
        print_status(f"Skipped: {problem}")


def _validate_clip_count(corpus: Corpus, recordings: Path, window_s: float) -> None:
    if len(corpus.normal) >= MIN_CORPUS_CLIPS:
        return
    causes = corpus.problems[:_MAX_LISTED_PROBLEMS]
    if unlisted_count := len(corpus.problems) - len(causes):
        causes.append(f"{unlisted_count} more files are unusable.")
    raise EdgeAsdError(
        f"Too few clips: {recordings} has {len(corpus.normal)} usable normal clips, and {MIN_CORPUS_CLIPS} "
        f"are required ({MIN_CORPUS_CLIPS * window_s:g} s in total, if the recordings are long)."
        + "".join(f"\n  {cause}" for cause in causes)
    )


def _decode_corpus(sources: list[Source], path: Path, window_samples: int, channels: int | None) -> Corpus:
    info_by_role: dict[str, list[ClipInfo]] = {role: [] for role in get_args(Role)}
    with path.open("wb") as file:

        def add_source(source: Source) -> None:
            clip_info = _split_recording(source, _append_recording(source, file, channels), window_samples)
            info_by_role[source.role] += _hash_non_silent_clips(source, ClipDataset(path, clip_info, 2))

        problems = _read_sources(sources, add_source)
    common_channels = min(
        (clip.channels for role in ("normal", "test", "fault") for clip in info_by_role[role]), default=1
    )
    datasets = {role: ClipDataset(path, info, common_channels) for role, info in info_by_role.items()}
    return Corpus(**datasets, digest=compute_digest(info_by_role), problems=problems)


def _append_recording(source: Source, file: BinaryIO, required_channels: int | None) -> ClipInfo:
    """Decode `source` to the end of `file`, and return it as one clip."""
    offset_bytes, sample_count, channels = file.tell(), 0, 1
    for block in read_blocks(source.path):
        block = np.ascontiguousarray(block[:, :required_channels] * np.float32(source.scale))
        sample_count, channels = sample_count + len(block), block.shape[1]
        # A noise library is mono even if the machines have two microphones.
        if channels < (required_channels or 1) and not _is_reference(source):
            raise InputError(f"{source.path}: has one channel, and this model needs two: close and far.")
        file.write(block.data)
    file.flush()
    return ClipInfo(offset_bytes, sample_count, channels, source.machine, source.target, source.attribute)


def _hash_non_silent_clips(source: Source, clips: ClipDataset) -> list[ClipInfo]:
    """Return the clips whose channel 0 is not constant, with `digest` set."""
    non_silent = [
        replace(info, digest=hashlib.sha256(audio.data).hexdigest()[:12])
        for info, audio in zip(clips.info, clips, strict=True)
        if np.ptp(audio[:, 0]) > 0
    ]
    if not non_silent:
        raise InputError(f"{source.path}: contains only digital silence.")
    return non_silent


def _split_recording(source: Source, recording: ClipInfo, window_samples: int) -> list[ClipInfo]:
    """Split a recording of two windows or more into clips. References are short, so their clips overlap."""
    is_reference = _is_reference(source)
    min_duration_s = MIN_REFERENCE_DURATION_S if is_reference else window_samples / RATE_HZ / 2
    if recording.sample_count < min_duration_s * RATE_HZ:
        raise InputError(
            f"{source.path}: is too short: it lasts {recording.sample_count / RATE_HZ:.2f} s, "
            f"and a clip needs {min_duration_s:g} s{'' if is_reference else ', which is half a window'}."
        )
    if recording.sample_count < 2 * window_samples:
        return [recording]
    hop_samples = window_samples // 5 if is_reference else window_samples
    frame_bytes = _BYTES_PER_SAMPLE * recording.channels
    return [
        replace(
            recording, offset_bytes=recording.offset_bytes + start * frame_bytes, sample_count=window_samples
        )
        for start in range(0, recording.sample_count - window_samples + 1, hop_samples)
    ]


def _is_reference(source: Source) -> bool:
    return source.role in ("noise", "clean")
