"""Checksums, and file operations that are atomic and durable across a power failure."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path, mode: int = 0o640) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` when the block exits without an exception.

    A killed writer leaves a hidden file ending in PARTIAL_SUFFIX, which the state lock's holder deletes.
    """
    partial_path = make_partial_path(path.parent)
    try:
        with open(partial_path, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        commit_file(partial_path, path)
    except OSError as error:
        if error.filename == str(partial_path):
            error.filename = str(path)
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def atomic_write_bytes(path: Path, content: bytes, mode: int = 0o640) -> None:
    with atomic_write(path, mode) as file:
        file.write(content)


def chown_to_sudo_user(file: IO[bytes]) -> None:
    """Make the user who invoked sudo the owner of a private file, so that they can read and copy it."""
    if os.geteuid() == 0 and "SUDO_UID" in os.environ:
        with suppress(OSError):  # FAT, as on a USB drive, has no file ownership.
            os.fchown(file.fileno(), int(os.environ["SUDO_UID"]), -1)


def chown_to_parent_owner(path: Path) -> None:
    """As root, give `path` the owner of its directory, which in the state directory is the service."""
    if os.geteuid() == 0:
        parent_stat = path.parent.stat()
        with suppress(OSError):  # Some file systems have no file ownership.
            os.chown(path, parent_stat.st_uid, parent_stat.st_gid, follow_symlinks=False)


def make_directory(path: Path, mode: int = 0o750) -> None:
    """Create a directory and its parents, and fsync each new directory entry."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(mode, exist_ok=True)
        chown_to_parent_owner(path)  # The daemon needs access even if `sudo edge-asd` is killed later.
        _fsync_path(path.parent)


def make_partial_path(directory: Path) -> Path:
    """Return a unique hidden path in `directory` for a file that is still being written."""
    return directory / f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}"


def commit_file(partial_path: Path, path: Path) -> None:
    """Rename a complete file to `path`. The content is fsynced before the directory entry."""
    _fsync_path(partial_path)
    partial_path.replace(path)
    _fsync_path(path.parent)


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
