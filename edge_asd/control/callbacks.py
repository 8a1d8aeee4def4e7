"""The I/O of a command's client. The daemon cannot open a user's files, so their content is streamed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from edge_asd.errors import EdgeAsdError
from edge_asd.utils.progress import ProgressCallback


def ignore_progress(stage: str, completed_s: float, total_s: float, note: str) -> None:
    pass


def _reject_file_read(file_index: int) -> Iterator[bytes]:
    raise EdgeAsdError(f"The command needs input file {file_index}, but the client provides no files.")


def _discard_output(chunk: bytes) -> None:
    pass


@dataclass(frozen=True)
class ClientCallbacks:
    """An exception from any callback cancels the command."""

    on_progress: ProgressCallback = ignore_progress
    read_file: Callable[[int], Iterator[bytes]] = _reject_file_read
    """Yields the input file with the given index, from its start. Raises InputError if it is invalid."""
    write_output: Callable[[bytes], object] = _discard_output
