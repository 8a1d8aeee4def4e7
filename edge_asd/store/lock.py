"""The exclusive write lock of a state directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edge_asd.errors import EdgeAsdError
from edge_asd.utils.files import PARTIAL_SUFFIX


class StateLockedError(EdgeAsdError):
    """Another process holds the lock."""


@contextmanager
def lock_state_directory(state_dir: Path) -> Iterator[None]:
    """Create and lock `state_dir`, and delete partial files. The kernel unlocks it if the process dies."""
    state_dir.mkdir(mode=0o750, parents=True, exist_ok=True)
    # Locking the directory itself needs no write, so it works on a full or read-only disk.
    descriptor = os.open(state_dir, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateLockedError(
                f"Another edge-asd is already running on the state directory {state_dir}. "
                "Wait for it, stop it, or select another directory with --state."
            ) from None
        with suppress(OSError):
            for partial_path in state_dir.rglob(f".*{PARTIAL_SUFFIX}"):
                partial_path.unlink()
        try:
            yield
        finally:
            _restore_ownership(descriptor)
    finally:
        os.close(descriptor)


def _restore_ownership(state_descriptor: int) -> None:
    """Chown the tree to the directory's owner, so that the service can read what `sudo edge-asd` wrote."""
    state_stat = os.fstat(state_descriptor)
    if os.geteuid() != 0 or state_stat.st_uid == 0:
        return
    for _, directory_names, file_names, descriptor in os.fwalk(dir_fd=state_descriptor):
        for name in directory_names + file_names:
            with suppress(OSError):  # Some file systems do not support ownership.
                os.chown(name, state_stat.st_uid, state_stat.st_gid, dir_fd=descriptor, follow_symlinks=False)
