"""The `MODEL.work` directory, which holds the checkpoints from which an interrupted run resumes."""

import fcntl
import glob
import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from edge_asd.errors import EdgeAsdError
from edge_asd.utils.files import PARTIAL_SUFFIX
from edge_asd_export.training import distributed

SCRATCH_SUFFIX = ".scratch"  # Marks files and directories that are not needed to resume.
_LOCK_FILE = "edge-asd-export.lock"


@contextmanager
def open_workspace(output_directory: Path, settings: Mapping[str, Any]) -> Iterator[Path]:
    """Lock `MODEL.work`, and yield its subdirectory for `settings`. `MODEL.work` is removed on success."""
    output_directory = output_directory.resolve()
    root = Path(f"{output_directory}.work")
    with ExitStack() as stack:
        distributed.run_on_rank_zero(lambda: stack.enter_context(_lock_workspace(root, output_directory)))
        work_directory = root / compute_digest(settings)
        distributed.run_on_rank_zero(lambda: work_directory.mkdir(exist_ok=True))
        yield work_directory


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def require_empty_directory(path: Path) -> None:
    """Raise unless `path` is absent or empty. A model takes hours to train, and banks depend on it."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise EdgeAsdError(f"{path} already exists. Choose another --out, or remove it first.")


@contextmanager
def _lock_workspace(root: Path, output_directory: Path) -> Iterator[None]:
    require_empty_directory(output_directory)
    if not (root / _LOCK_FILE).exists():
        require_empty_directory(root)
    root.mkdir(parents=True, exist_ok=True)
    with (root / _LOCK_FILE).open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EdgeAsdError(f"Another edge-asd-export is already writing {output_directory}.") from None
        _remove_temporary_files(root)
        staging_pattern = f".{glob.escape(output_directory.name)}.????????{PARTIAL_SUFFIX}"
        for staging_directory in output_directory.parent.glob(staging_pattern):
            shutil.rmtree(staging_directory)  # The incomplete export of a killed run.
        try:
            yield
        except BaseException:
            _remove_temporary_files(root)
            if not any(path.is_file() for path in root.glob("*/**/*")):
                shutil.rmtree(root)
            raise
        shutil.rmtree(root)


def _remove_temporary_files(root: Path) -> None:
    for path in [*root.glob(f"*/**/*{SCRATCH_SUFFIX}"), *root.glob(f"*/**/*{PARTIAL_SUFFIX}")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
