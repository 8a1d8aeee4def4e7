"""A bank's recordings: 24-bit FLAC files at 16 kHz, named by their checksum."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import read_blocks
from edge_asd.errors import EdgeAsdError
from edge_asd.scoring.references import Reference
from edge_asd.store.banks import BankStore, CorruptDataError
from edge_asd.store.versions import Recording
from edge_asd.utils.files import commit_file, file_sha256, make_directory, make_partial_path

# Disk space that a calibration leaves for the history and the outbox.
MIN_FREE_BYTES = 50_000_000


def build_references(store: BankStore, recordings: Iterable[Recording]) -> list[Reference]:
    """Return the recordings as inputs for fitting. Their audio is read on demand."""
    return [
        Reference(
            recording.id,
            partial(_read_scaled_blocks, store, recording),
            recording.kind,
            recording.label,
            recording.approved,
            excluded=recording.excluded,
            included=recording.included,
            read_range=partial(_read_scaled_range, store, recording),
        )
        for recording in recordings
    ]


def verify_recording(store: BankStore, recording: Recording) -> Path:
    """Return the recording's path. Raise CorruptDataError if the file is missing or fails its checksum."""
    path = store.get_audio_path(recording.id)
    try:
        if file_sha256(path) == recording.sha256:
            return path
        problem = "damaged"
    except FileNotFoundError:
        problem = "missing"
    except PermissionError:
        raise EdgeAsdError(f"Permission denied: only the service's user may read {path}. Use sudo.") from None
    raise CorruptDataError(
        f"The recording {recording.source} of {store.machine_id} is {problem} ({path}). Restore it with "
        f"`edge-asd bank import`, or remove it with `edge-asd bank forget {recording.id}`."
    )


def _read_scaled_blocks(store: BankStore, recording: Recording) -> Iterator[np.ndarray]:
    for block in read_blocks(verify_recording(store, recording)):
        yield block if recording.scale == 1 else block * np.float32(recording.scale)


def _read_scaled_range(store: BankStore, recording: Recording, start: int, stop: int) -> np.ndarray:
    audio = read_excerpt(store, recording.id, start / RATE_HZ, (stop - start) / RATE_HZ)
    return np.empty((0, recording.channels), np.float32) if audio is None else audio * recording.scale


def read_excerpt(store: BankStore, recording_id: str, start_s: float, duration_s: float) -> np.ndarray | None:
    """Return float32 (samples, channels) without `scale` applied, or None if the file is unreadable."""
    try:
        with soundfile.SoundFile(os.fsencode(store.get_audio_path(recording_id))) as file:
            file.seek(round(start_s * RATE_HZ))
            return file.read(round(duration_s * RATE_HZ), "float32", always_2d=True)
    except soundfile.LibsndfileError:
        return None


class RecordingStager:
    """Stages recordings as hidden partial files, which pruning ignores. Uncommitted ones are deleted."""

    def __init__(self, store: BankStore, quota_bytes: float) -> None:
        self._store, self.quota_bytes = store, quota_bytes
        self._partial_paths: list[Path] = []
        self._staged_paths: dict[str, Path] = {}

    def __enter__(self) -> "RecordingStager":
        return self

    def __exit__(self, *exc_info: object) -> None:
        for path in self._partial_paths:
            path.unlink(missing_ok=True)

    def stage_audio(self, blocks: Iterable[np.ndarray], channel_count: int, **metadata: Any) -> Recording:
        """Encode float32 (samples, channels) blocks in [-1, 1]. `metadata` has the other Recording fields."""
        sample_count = 0
        with (
            self._create_partial_file() as (path, file),
            soundfile.SoundFile(
                file.fileno(),
                "w",
                RATE_HZ,
                channel_count,
                "PCM_24",
                format="FLAC",
                closefd=False,
                compression_level=0.375,
            ) as encoder,
        ):
            for block in blocks:
                self._check_space(path)
                encoder.write(block)
                sample_count += len(block)
        fields = {
            "sha256": file_sha256(path),
            "duration_s": sample_count / RATE_HZ,
            "channels": channel_count,
        }
        recording = Recording.model_validate(fields | metadata)
        self._staged_paths[recording.id] = path
        return recording

    def stage_file(self, chunks: Iterable[bytes], recording: Recording) -> None:
        """Copy a FLAC file from an export, and verify it against `recording`."""
        with self._create_partial_file() as (path, file):
            for chunk in chunks:
                self._check_space(path)
                file.write(chunk)
        if file_sha256(path) != recording.sha256:
            raise CorruptDataError(
                f"The export's recording {recording.source} is damaged (checksum mismatch). "
                "Copy the export again."
            )
        try:
            info = soundfile.info(os.fsencode(path))
            is_valid = (info.format, info.samplerate, info.channels) == ("FLAC", RATE_HZ, recording.channels)
            is_valid &= abs(info.duration - recording.duration_s) < 1 / RATE_HZ
        except soundfile.LibsndfileError:
            is_valid = False
        if not is_valid:
            raise CorruptDataError(
                f"The export's recording {recording.source} is not the expected "
                f"{recording.channels}-channel FLAC file of {recording.duration_s:g} s at {RATE_HZ} Hz."
            )
        self._staged_paths[recording.id] = path

    def commit_recordings(self, recordings: Iterable[Recording]) -> None:
        """Rename the staged files of `recordings` to their final paths."""
        for recording in recordings:
            if path := self._staged_paths.pop(recording.id, None):
                commit_file(path, self._store.get_audio_path(recording.id))

    @contextmanager
    def _create_partial_file(self) -> Iterator[tuple[Path, BinaryIO]]:
        make_directory(self._store.audio_directory, 0o700)
        path = make_partial_path(self._store.audio_directory)
        self._partial_paths.append(path)
        path.touch(0o600)
        with path.open("r+b") as file:
            yield path, file
        self.quota_bytes -= path.stat().st_size

    def _check_space(self, path: Path) -> None:
        if path.stat().st_size > self.quota_bytes:
            raise EdgeAsdError(
                f"The reference audio of {self._store.machine_id} would exceed storage.reference_max_mb. "
                "Increase it, or remove recordings with `edge-asd bank forget`."
            )
        if (free_bytes := shutil.disk_usage(path).free) < MIN_FREE_BYTES:
            raise EdgeAsdError(
                f"The disk of {self._store.directory} is full: {free_bytes / 1e6:.0f} MB are free, "
                f"expected at least {MIN_FREE_BYTES / 1e6:.0f} MB. Free some space."
            )
