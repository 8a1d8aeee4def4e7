"""History access that gives way to the daemon, which commits an alarm before it publishes it."""

import sqlite3
import threading
import time
from pathlib import Path
from typing import Any

from edge_asd.errors import EdgeAsdError
from edge_asd.store.history import History

_CHECK_INTERVAL_INSTRUCTIONS = 20_000  # Of SQLite's virtual machine: about 1 ms.
_MAX_RESTARTS = 20
_RESTART_DELAY_S = 0.1


class YieldingHistory(History):
    """A read blocks the daemon's commit, so a query is aborted when a write begins, and then restarted."""

    # A process's connections share one file lock, so overlapping reads would never release it.
    _lock = threading.Lock()

    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir)
        self._journal_path = self.path.with_name(f"{self.path.name}-journal")
        self._may_abort = self._is_aborted = False

    def _open_database(self) -> sqlite3.Connection:
        db = super()._open_database()
        db.set_progress_handler(self._abort_if_writing, _CHECK_INTERVAL_INSTRUCTIONS)
        return db

    def _abort_if_writing(self) -> bool:
        """The rollback journal is empty or missing outside a write transaction."""
        try:
            self._is_aborted = self._may_abort and self._journal_path.stat().st_size > 0
        except OSError:
            return False
        return self._is_aborted

    def _read_rows(self, query: str, parameters: Any = (), min_version: int = 1) -> list[Any]:
        with self._lock:
            restart_count = 0
            while True:
                # The limit covers a journal that a killed writer has left.
                self._may_abort, self._is_aborted = restart_count < _MAX_RESTARTS, False
                try:
                    return super()._read_rows(query, parameters, min_version)
                except EdgeAsdError:
                    if not self._is_aborted:
                        raise
                restart_count += 1
                time.sleep(_RESTART_DELAY_S)
