"""One machine's bank on disk. A change writes its audio, then its fit, then the version file that commits it.

banks/<machine>/versions/<number>  the list of the version's recordings
               /audio/<id>.flac    shared by all versions; readable only by the service's user
               /fits/<key>         a cache, keyed by the list of recordings and the model fingerprint

`status` and `bank list` use this module, so NumPy is imported only when a fit is read.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from edge_asd.config.schema import Config
from edge_asd.errors import EdgeAsdError
from edge_asd.store.versions import FORMAT, Recordings, Version, get_required_format
from edge_asd.utils.files import atomic_write_bytes, make_directory

if TYPE_CHECKING:
    from edge_asd.scoring.bank import Bank

MAX_VERSIONS = 50
MAX_CACHED_FITS = 4
_FitT = TypeVar("_FitT")


class CorruptDataError(EdgeAsdError):
    """A stored file is missing, or does not match its checksum."""


def list_machine_ids(config: Config) -> list[str]:
    """Return the ids in `machines` or, if that key is unset, the ids of the banks in the state directory."""
    stored_ids = [] if "machines" in config.model_fields_set else _list_names(config.state_dir / "banks")
    return sorted(stored_ids) or [machine.id for machine in config.machines]


class BankStore:
    """Reading needs no lock. Writing needs the lock of the state directory."""

    def __init__(self, state_dir: Path, machine_id: str) -> None:
        self.machine_id = machine_id
        self.directory = state_dir / "banks" / machine_id
        self.audio_directory = self.directory / "audio"

    def get_audio_path(self, recording_id: str) -> Path:
        return self.audio_directory / f"{recording_id}.flac"

    def get_audio_size_bytes(self, recordings: Recordings) -> int:
        paths = {self.get_audio_path(recording.id) for recording in recordings}
        return sum(path.stat().st_size for path in paths if path.exists())

    def list_version_numbers(self) -> list[int]:
        return sorted(int(name) for name in _list_names(self.directory / "versions") if name.isdecimal())

    def read_version(self, number: int) -> Version:
        if not number:
            return Version()
        try:
            content = json.loads(_read_with_checksum(self._get_version_path(number)))
        except FileNotFoundError:
            raise EdgeAsdError(
                f"Bank version {number} of {self.machine_id} does not exist. "
                "`edge-asd bank list` shows the stored versions."
            ) from None
        if content["format"] > FORMAT:
            raise EdgeAsdError(
                f"The bank of {self.machine_id} has format {content['format']}, expected at most {FORMAT}. "
                "Upgrade edge-asd."
            )
        return Version.model_validate(content)

    def read_current_version(self) -> Version:
        return self.read_version(max(self.list_version_numbers(), default=0))

    def list_versions(self) -> list[Version]:
        """Return the versions with a valid checksum, oldest first."""
        versions = []
        for number in self.list_version_numbers():
            with suppress(CorruptDataError):
                versions.append(self.read_version(number))
        return versions

    def add_version(self, recordings: Recordings, change: str, undo_to: int | None) -> Version:
        number = max(self.list_version_numbers(), default=0) + 1
        version = Version(
            format=get_required_format(recordings),
            number=number,
            time=time.time(),
            change=change,
            undo_to=undo_to,
            recordings=recordings,
        )
        _write_with_checksum(self._get_version_path(number), version.model_dump_json().encode())
        return version

    def load_fit(self, recordings: Recordings, fingerprint: str) -> Bank | None:
        """Return the cached fit, or None if it is missing, corrupt or in another format."""
        from edge_asd.scoring.bank import Bank

        try:
            return Bank.from_bytes(_read_with_checksum(self._get_fit_path(recordings, fingerprint)))
        except (FileNotFoundError, EdgeAsdError):
            return None

    def save_fit(self, recordings: Recordings, bank: Bank) -> None:
        _write_with_checksum(self._get_fit_path(recordings, bank.fingerprint), bank.to_bytes())

    def read_fit_summary(self, version: Version) -> dict[str, Any] | None:
        """Return the summary of the newest cached fit of `version`, for any model."""
        from edge_asd.scoring.bank import Bank

        return self._parse_newest_fit(version, Bank.read_summary)

    def load_newest_fit(self, version: Version) -> Bank | None:
        """Return the newest cached fit of `version`, for any model."""
        from edge_asd.scoring.bank import Bank

        return self._parse_newest_fit(version, Bank.from_bytes)

    def prune_versions(self, max_bytes: float) -> None:
        """Delete the oldest versions, unreferenced audio and surplus fits.

        The current version and its undo target are retained even if their audio exceeds `max_bytes`.
        """
        versions, numbers = self.list_versions(), self.list_version_numbers()
        pinned = {versions[-1].number, versions[-1].undo_to} if versions else set()
        file_sizes = {
            name: (self.audio_directory / name).stat().st_size for name in _list_names(self.audio_directory)
        }
        retained_names: set[str] = set()
        for version in sorted(versions, key=lambda version: (version.number not in pinned, -version.number)):
            names = retained_names | {f"{recording.id}.flac" for recording in version.recordings}
            within_limit = (
                names == retained_names or sum(file_sizes.get(name, 0) for name in names) <= max_bytes
            )
            if version.number in pinned or (within_limit and version.number in numbers[-MAX_VERSIONS:]):
                retained_names = names
            else:
                self._get_version_path(version.number).unlink()
        corrupt_numbers = set(numbers) - {version.number for version in versions}
        for number in corrupt_numbers - set(numbers[-MAX_VERSIONS:]):
            self._get_version_path(number).unlink()
        # A corrupt version may reference any file, and that file may be the only copy of the audio.
        if not corrupt_numbers:
            for name in file_sizes.keys() - retained_names:
                (self.audio_directory / name).unlink()
        # Sort by key before mtime: after a clock jump, the newest fit can have the oldest mtime.
        current_key = _compute_cache_key(versions[-1].recordings if versions else ())
        fit_paths = sorted(self._list_fit_paths(), key=lambda path: not path.name.startswith(current_key))
        for path in fit_paths[MAX_CACHED_FITS:]:
            path.unlink()

    def _parse_newest_fit(self, version: Version, parse_fit: Callable[[bytes], _FitT]) -> _FitT | None:
        for path in self._list_fit_paths():
            if path.name.startswith(_compute_cache_key(version.recordings)):
                with suppress(EdgeAsdError):
                    return parse_fit(_read_with_checksum(path))
        return None

    def _list_fit_paths(self) -> list[Path]:
        """Return the paths of the cached fits, newest first."""
        paths = [self.directory / "fits" / name for name in _list_names(self.directory / "fits")]
        return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)

    def _get_version_path(self, number: int) -> Path:
        return self.directory / "versions" / f"{number:06}"

    def _get_fit_path(self, recordings: Recordings, fingerprint: str) -> Path:
        return self.directory / "fits" / f"{_compute_cache_key(recordings)}-{fingerprint[:24]}"


def _compute_cache_key(recordings: Recordings) -> str:
    fit_inputs = [
        (recording.sha256, recording.kind, recording.label, recording.approved, recording.scale)
        + ((recording.excluded, recording.included) if recording.excluded or recording.included else ())
        for recording in recordings
    ]
    return hashlib.sha256(json.dumps(fit_inputs).encode()).hexdigest()[:24]


def _write_with_checksum(path: Path, content: bytes) -> None:
    make_directory(path.parent)
    atomic_write_bytes(path, hashlib.sha256(content).hexdigest().encode() + b"\n" + content)


def _read_with_checksum(path: Path) -> bytes:
    checksum, _, content = path.read_bytes().partition(b"\n")
    if hashlib.sha256(content).hexdigest().encode() != checksum:
        raise CorruptDataError(
            f"{path} is damaged (checksum mismatch). `edge-asd bank undo` restores the last valid version."
        )
    return content


def _list_names(directory: Path) -> list[str]:
    """Return the entry names of `directory`, without hidden (partial) files."""
    try:
        return [path.name for path in directory.iterdir() if not path.name.startswith(".")]
    except FileNotFoundError:
        return []
