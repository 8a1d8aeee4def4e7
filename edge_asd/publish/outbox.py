"""A persistent, bounded FIFO queue of the changes that the broker has not yet acknowledged."""

import logging
import threading
from collections import Counter
from collections.abc import Container

from edge_asd.store.history_writer import HistoryWriter, OutboxEntry

log = logging.getLogger(__name__)

MAX_ENTRIES = 10_000


class Outbox:
    """An entry is added, flushed by the history writer, released, sent, and removed when acknowledged."""

    def __init__(self, history_writer: HistoryWriter, destination: str) -> None:
        self._history_writer, self._destination = history_writer, destination
        self._lock = threading.RLock()
        self._entries = {entry.key: entry for entry in history_writer.read_outbox(destination)}
        self._count_by_kind = Counter(entry.kind for entry in self._entries.values())
        self._last_added_key = self.last_released_key = max(self._entries, default=0)
        self.overflowed = False
        """True from the first dropped entry until the outbox is empty."""

    def __len__(self) -> int:
        return len(self._entries)

    def add_entry(self, machine: str, kind: str, payload: str) -> None:
        with self._lock:
            if len(self._entries) >= MAX_ENTRIES:
                self._evict_entry()
            self._last_added_key += 1
            entry = OutboxEntry(self._last_added_key, machine, kind, payload)
            self._entries[entry.key] = entry
            self._count_by_kind[kind] += 1
            self._history_writer.add_to_outbox(self._destination, entry)

    def release_entries(self) -> None:
        """Make all entries added so far available to `peek_entry`."""
        self.last_released_key = self._last_added_key

    def peek_entry(self, excluded: Container[tuple[str, str]] = ()) -> OutboxEntry | None:
        """Return the oldest released entry whose (machine, kind) is not in `excluded`."""
        with self._lock:
            entries = (
                entry for entry in self._entries.values() if (entry.machine, entry.kind) not in excluded
            )
            oldest = next(entries, None)
        return oldest if oldest and oldest.key <= self.last_released_key else None

    def get_pending_kinds(self) -> set[tuple[str, str]]:
        """Return the (machine, kind) pairs that have an entry."""
        with self._lock:
            return {(entry.machine, entry.kind) for entry in self._entries.values()}

    def remove_entry(self, entry: OutboxEntry) -> None:
        with self._lock:
            if self._entries.pop(entry.key, None):
                self._count_by_kind[entry.kind] -= 1
                self._history_writer.remove_from_outbox(self._destination, entry.key)
                self.overflowed = self.overflowed and bool(self._entries)

    def _evict_entry(self) -> None:
        """Drop the oldest entry of the most frequent kind, so that flapping health cannot evict events."""
        kind = self._count_by_kind.most_common(1)[0][0]
        self.remove_entry(next(entry for entry in self._entries.values() if entry.kind == kind))
        if not self.overflowed:
            log.error("The outbox is full (%d entries): dropping the oldest %s messages", MAX_ENTRIES, kind)
        self.overflowed = True
