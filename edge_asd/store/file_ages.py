"""File ages that do not depend on the correctness of the wall clock."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from edge_asd.utils.files import atomic_write_bytes

SAVE_INTERVAL_S = 3600
# A larger difference between the wall clock and the monotonic clock means that the wall clock was set.
_CLOCK_STEP_S = 60


class FileAges:
    """A file's age is the time since its mtime, minus the steps of the wall clock in that time.

    While the process runs, the monotonic clock reveals each step. Between two runs, downtime and a step are
    indistinguishable: an interval of up to `max_downtime_s` counts as downtime, and any other as a step.
    """

    def __init__(self, path: Path, max_downtime_s: float) -> None:
        """path: the file that stores the steps."""
        self._path, self._max_downtime_s = path, max_downtime_s
        self._steps_s: dict[str, float] = {}  # The sum of the steps since each file was written.
        self._last_unix_s: float | None = None
        self._last_monotonic_s: float | None = None
        self._saved_steps_s: dict[str, float] | None = None
        self._saved_at_s = 0.0
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(path.read_bytes())
            steps_s = {name: float(step_s) for name, step_s in stored["steps_s"].items()}
            self._last_unix_s, self._steps_s = float(stored["time"]), steps_s

    def compute_ages_s(self, mtimes: Mapping[str, float]) -> dict[str, float]:
        """Return the age of each file, given the mtimes of all files by name."""
        unix_s, monotonic_s = time.time(), time.monotonic()
        if self._last_unix_s is None:
            self._last_unix_s = min(unix_s, max(mtimes.values(), default=unix_s))
        step_s = unix_s - self._last_unix_s
        if self._last_monotonic_s is None:
            is_step = not 0 <= step_s <= self._max_downtime_s
        else:
            step_s -= monotonic_s - self._last_monotonic_s
            is_step = abs(step_s) > _CLOCK_STEP_S
        self._steps_s = {name: self._steps_s.get(name, 0) + is_step * step_s for name in mtimes}
        self._last_unix_s, self._last_monotonic_s = unix_s, monotonic_s
        return {name: unix_s - mtime - self._steps_s[name] for name, mtime in mtimes.items()}

    def reset_age(self, path: Path) -> None:
        """Call this after writing `path`. Its mtime may come from another clock, as on a file server."""
        self._steps_s[path.name] = time.time() - path.stat().st_mtime

    def save_if_due(self) -> None:
        """Save a change immediately, and the time of the last run every SAVE_INTERVAL_S."""
        if not self._steps_s and not self._saved_steps_s:
            return
        if self._steps_s != self._saved_steps_s or time.monotonic() - self._saved_at_s > SAVE_INTERVAL_S:
            content = json.dumps({"time": self._last_unix_s, "steps_s": self._steps_s}).encode()
            with suppress(OSError):  # The next call retries. A stale file makes no file older.
                atomic_write_bytes(self._path, content)
                self._saved_steps_s, self._saved_at_s = dict(self._steps_s), time.monotonic()
