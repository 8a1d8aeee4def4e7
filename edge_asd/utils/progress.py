"""Progress on stderr: a bar on a terminal, and periodic lines elsewhere. Only torchrun's rank 0 prints."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edge_asd.utils.formatting import format_clock

ProgressCallback = Callable[[str, float, float, str], None]
"""Takes (stage, done_s, total_s, note). `total_s` is 0 for a stage of unknown length."""

_LOG_INTERVAL_S = 15


def print_status(text: str) -> None:
    if _is_rank_zero():
        print(text, file=sys.stderr, flush=True)


@contextmanager
def report_audio_progress() -> Iterator[ProgressCallback]:
    """Yield a callback for a job whose stages are measured in seconds of audio."""
    with _open_display("Starting", None) as display:

        def update_progress(stage: str, done_s: float, total_s: float, note: str = "") -> None:
            detail = f"{format_clock(done_s)} of {format_clock(total_s)}  {note}" if total_s else note
            display(stage, done_s, total_s, detail.rstrip())

        yield update_progress


@contextmanager
def report_step_progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Yield `update(done, note="")` for a job of `total` steps. Its completion stays in the output."""
    with _open_display(title, total) as display:

        def update_progress(done: int, note: str = "") -> None:
            display(f"{title}:", done, total, f"{done}/{total} {note}".rstrip())

        yield update_progress


@contextmanager
def _open_display(title: str, step_count: int | None) -> Iterator[ProgressCallback]:
    """Yield `display(stage, done, total, detail)`. Without `step_count`, the bar is erased on exit."""
    is_persistent = step_count is not None
    if not (sys.stderr.isatty() and _is_rank_zero()):
        last_log_s = time.monotonic()

        def log_progress(stage: str, done: float, total: float, detail: str) -> None:
            nonlocal last_log_s
            is_due = time.monotonic() - last_log_s > _LOG_INTERVAL_S
            if (total and is_due) or (is_persistent and done == total):
                last_log_s = time.monotonic()
                print_status(f"{stage} {detail}")

        yield log_progress
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        TextColumn("{task.fields[detail]}", markup=False),
        *([TimeRemainingColumn(elapsed_when_finished=True)] if is_persistent else []),
        console=Console(stderr=True),
        transient=not is_persistent,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(title, total=step_count, detail="")
        yield lambda stage, done, total, detail: bar.update(
            task, description=stage, completed=done, total=total or 1, detail=detail
        )


def _is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"
