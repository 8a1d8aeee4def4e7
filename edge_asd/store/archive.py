"""Bank exports: a zip file of FLAC recordings and their index. It has no fit, so it is model-independent."""

import io
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Annotated, Any

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.store.versions import FORMAT, MAX_RECORDINGS, Recording, Recordings, StoredModel, filter_by_kind
from edge_asd.utils.bounded_json import MAX_JSON_BYTES, check_json_limits, parse_json_object

CONTENTS_FILE = "bank.json"
# Calibration accepts samples up to 1e6, and rounds the peak after resampling up to a power of two.
MAX_SCALE = 2**21
MAX_DURATION_S = 366 * 86_400
MAX_TEXT_LENGTH = 4096  # PATH_MAX, because a source is usually a path.
MAX_MEMBER_COUNT = 150_000
# FLAC of digital silence deflates to about a third. Other audio does not deflate.
MAX_COMPRESSION_RATIO = 20
_MAX_QUOTED_LENGTH = 80
_CHUNK_BYTES = 1 << 20


def _validate_imported_recording(recording: Recording) -> Recording:
    for name, value, limit in (
        ("scale", recording.scale, MAX_SCALE),
        ("duration_s", recording.duration_s, MAX_DURATION_S),
        ("the length of source", len(recording.source), MAX_TEXT_LENGTH),
        ("the length of event", len(recording.event or ""), MAX_TEXT_LENGTH),
    ):
        if value > limit:
            raise ValueError(f"{name} is {value:g}, expected at most {limit}")
    return recording


def _remove_duplicates(recordings: Recordings) -> Recordings:
    return tuple({recording.identity: recording for recording in recordings}.values())


ImportedRecordings = Annotated[
    tuple[Annotated[Recording, AfterValidator(_validate_imported_recording)], ...],
    Field(max_length=MAX_RECORDINGS, fail_fast=True),
]
"""Recordings from an untrusted source. Validation stops at the first error, to bound its memory."""


class Contents(StoredModel):
    format: int = 1
    faults_only: bool = False
    machines: dict[str, Recordings]


def _get_member_name(machine_id: str, recording: Recording) -> str:
    return f"{machine_id}/{recording.kind}/{recording.id}.flac"


def write_archive(output: IO[bytes], contents: Contents, paths: Mapping[tuple[str, str], Path]) -> None:
    """Write an export to `output`, which need not be seekable.

    paths: maps (machine id, recording id) to the FLAC file.
    """
    index = contents.model_dump_json(indent=1).encode()
    try:
        check_json_limits(index)
    except ValueError as error:
        raise EdgeAsdError(
            f"This export could not be imported: its {CONTENTS_FILE} {error}. "
            "Export one machine at a time, with --machine."
        ) from None
    with zipfile.ZipFile(output, "w") as archive:
        # Use ZipInfo's default date: zip cannot represent 1970, the date of a device without a clock.
        archive.writestr(zipfile.ZipInfo(CONTENTS_FILE), index)
        for machine_id, recordings in contents.machines.items():
            members = {_get_member_name(machine_id, recording): recording for recording in recordings}
            for name, recording in members.items():
                path, member = paths[machine_id, recording.id], zipfile.ZipInfo(name)
                member.file_size = path.stat().st_size
                with path.open("rb") as source, archive.open(member, "w") as target:
                    shutil.copyfileobj(source, target, _CHUNK_BYTES)


class _BoundedZipFile(io.BufferedReader):
    """Limits the central directory, which ZipFile reads in one call and expands to 500 bytes per member."""

    def read(self, size: int | None = -1) -> bytes:
        if (size or 0) > MAX_JSON_BYTES:
            raise _InvalidExportError(
                f"its zip directory has {size} bytes, expected at most {MAX_JSON_BYTES}"
            )
        data = super().read(size)
        if (member_count := data.count(b"PK\1\2")) > MAX_MEMBER_COUNT:
            raise _InvalidExportError(f"has {member_count} files, expected at most {MAX_MEMBER_COUNT}")
        return data


class _InvalidExportError(Exception):
    pass


class ArchiveReader:
    """Reads an export, whose limits it checks on opening. Member names are never used as paths."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._translate_errors(), ExitStack() as stack:
            file = stack.enter_context(_BoundedZipFile(io.FileIO(path)))
            self._zip = stack.enter_context(zipfile.ZipFile(file))
            # Some Windows tools write backslashes.
            self._members = {member.filename.replace("\\", "/"): member for member in self._zip.infolist()}
            self._prefix = self._find_prefix()
            self.contents = self._read_contents()
            self._check_audio_members()
            self._exit_stack = stack.pop_all()

    def __enter__(self) -> "ArchiveReader":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._exit_stack.close()

    def read_chunks(self, machine_id: str, recording: Recording) -> Iterator[bytes]:
        with self._translate_errors():
            yield from self._read_member(_get_member_name(machine_id, recording))

    def _find_prefix(self) -> str:
        """Return the directory of CONTENTS_FILE. It has one if the export was extracted and zipped again."""
        if CONTENTS_FILE in self._members:
            return ""
        names = [name for name in self._members if name.endswith(f"/{CONTENTS_FILE}")]
        if len(names) != 1:
            raise _InvalidExportError(
                f"is not from `edge-asd bank export`: it has {len(names)} files named {CONTENTS_FILE}, "
                "expected 1"
            )
        return names[0].removesuffix(CONTENTS_FILE)

    def _get_member(self, name: str) -> zipfile.ZipInfo:
        if not (member := self._members.get(self._prefix + name)):
            raise _InvalidExportError(f"is damaged: the file {_quote_value(name)} is missing")
        # zipfile does not limit the output of the other decompressors.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _InvalidExportError(
                f"{_quote_value(name)} has the compression method {member.compress_type}, "
                "expected 0 (stored) or 8 (deflate)"
            )
        return member

    def _read_member(self, name: str) -> Iterator[bytes]:
        with self._zip.open(self._get_member(name)) as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    def _read_contents(self) -> Contents:
        if (size_bytes := self._get_member(CONTENTS_FILE).file_size) > MAX_JSON_BYTES:
            raise _InvalidExportError(
                f"{CONTENTS_FILE} has {size_bytes} bytes, expected at most {MAX_JSON_BYTES}"
            )
        content = b"".join(self._read_member(CONTENTS_FILE))
        try:
            fields = parse_json_object(content)
        except ValueError as error:
            raise _InvalidExportError(f"{CONTENTS_FILE} {error}") from None
        if fields["format"] > FORMAT:
            raise _InvalidExportError(
                f"has format {_quote_value(fields['format'])}, expected at most {FORMAT}. Upgrade edge-asd"
            )
        machines = {
            machine_id: _validate_machine(machine_id, recordings)
            for machine_id, recordings in dict.items(fields["machines"])
        }
        return Contents.model_validate(fields | {"machines": machines})

    def _check_audio_members(self) -> None:
        size_bytes = sum(
            self._get_member(name).file_size
            for name in {
                _get_member_name(machine_id, recording)
                for machine_id, recordings in self.contents.machines.items()
                for recording in recordings
            }
        )
        if size_bytes > MAX_COMPRESSION_RATIO * self._path.stat().st_size + _CHUNK_BYTES:
            raise _InvalidExportError(
                f"its audio expands to {size_bytes} bytes, expected at most {MAX_COMPRESSION_RATIO} times "
                "the size of the export"
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except _InvalidExportError as error:
            raise InputError(f"{self._path}: {error}.") from None
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror or error}.") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError, TypeError, ValueError):
            raise InputError(
                f"{self._path}: is truncated or damaged, or is not from `edge-asd bank export`."
            ) from None


@cache
def _get_recordings_adapter() -> TypeAdapter[Recordings]:
    return TypeAdapter(ImportedRecordings)


def _validate_machine(machine_id: str, recordings: Any) -> Recordings:
    if not machine_id.isprintable():
        raise _InvalidExportError(
            f"has the machine id {_quote_value(machine_id)}, expected printable characters"
        )
    try:
        return _remove_duplicates(_get_recordings_adapter().validate_python(recordings))
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, (machine_id[:_MAX_QUOTED_LENGTH], *details["loc"])))
        problem = details["msg"].removeprefix("Value error, ")
        if not isinstance(details["input"], dict | list):
            problem += f" (found {_quote_value(details['input'])})"
        raise _InvalidExportError(f"{CONTENTS_FILE} is invalid at machines.{key}: {problem}") from None


def _quote_value(value: object) -> str:
    return ascii(value)[:_MAX_QUOTED_LENGTH]


def extract_archive(path: Path, output_directory: Path) -> list[tuple[str, Recording, Path]]:
    """Extract all recordings except peers. Return (machine id, recording, extracted file) tuples."""
    output_directory.mkdir(parents=True, exist_ok=True)
    extracted = []
    with ArchiveReader(path) as archive:
        for machine_id, recordings in archive.contents.machines.items():
            for recording in filter_by_kind(recordings, "normal", "noise", "fault"):
                output_path = output_directory / f"{recording.id}.flac"
                with output_path.open("wb") as file:
                    file.writelines(archive.read_chunks(machine_id, recording))
                extracted.append((machine_id, recording, output_path))
    return extracted
