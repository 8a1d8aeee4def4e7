"""Finds the recordings in a directory, a public data set or a bank export, with their roles and machines."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import soundfile

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import find_audio
from edge_asd.errors import EdgeAsdError
from edge_asd.evaluation.naming import Clip, Role, classify_files, describe_roles
from edge_asd.store.archive import extract_archive
from edge_asd.store.versions import Recording
from edge_asd.utils.progress import print_status

_ATTRIBUTE_PATTERN = re.compile(
    r"section_\d+_(?:source|target)_(?:train|test)_normal_\d+_(.+)", re.IGNORECASE
)


@dataclass(frozen=True)
class Source:
    """An audio file. role: "test" is held-out normal audio. machine: "" if there is only one."""

    path: Path
    role: Role
    machine: str = ""
    target: bool = False
    attribute: str | None = None
    scale: float = 1  # A bank divides audio that exceeds full scale by this factor before storing it.


def find_sources(recordings: Path, scratch_directory: Path) -> list[Source]:
    """Return the sources in `recordings`, and print their roles. A bank export is extracted.

    Unlabelled test clips are omitted, because they may be normal or anomalous.
    """
    if not recordings.exists():
        raise EdgeAsdError(f"{recordings} does not exist.")
    if recordings.is_file() and (recordings.suffix.lower() == ".zip" or zipfile.is_zipfile(recordings)):
        return _extract_bank_sources(recordings, scratch_directory)
    clips = classify_files(find_audio([recordings]), recordings)
    for line in describe_roles(clips, recordings):
        print_status(line)
    return [
        Source(clip.path, clip.role, clip.machine, clip.domain == "target", _parse_attribute(clip))
        for clip in clips
        if clip.role
    ]


def _extract_bank_sources(archive_path: Path, scratch_directory: Path) -> list[Source]:
    sources = []
    for machine, recording, audio_path in extract_archive(archive_path, scratch_directory):
        if recording.kind == "peer":  # Audio of another machine, imported with a shared fault.
            continue
        # An operating mode is treated as a machine label, because it is too coarse to replace clusters.
        mode_suffix = f"/{recording.label}" if recording.kind == "normal" and recording.label else ""
        paths = _write_active_spans(audio_path, recording) if recording.excluded else [audio_path]
        sources += [
            Source(path, recording.kind, machine + mode_suffix, scale=recording.scale) for path in paths
        ]
    return sources


def _write_active_spans(audio_path: Path, recording: Recording) -> Iterator[Path]:
    """Yield one file for each active span, so that an excluded fault is not trained as normal."""
    for start_s, end_s in recording.active_spans:
        path = audio_path.with_stem(f"{audio_path.stem}-{start_s:.0f}")
        start, stop = round(start_s * RATE_HZ), round(end_s * RATE_HZ)
        with soundfile.SoundFile(path, "w", RATE_HZ, recording.channels, "PCM_24") as file:
            for block in soundfile.blocks(audio_path, 60 * RATE_HZ, start=start, stop=stop, dtype="int32"):
                file.write(block)
        yield path


def _parse_attribute(clip: Clip) -> str | None:
    if clip.section and clip.section.startswith("id_"):  # DCASE 2020 labels only the machine ID.
        return clip.section
    match = _ATTRIBUTE_PATTERN.match(clip.path.stem)
    return f"{clip.section}_{match[1]}" if match and not match[1].lower().startswith("noattr") else None
