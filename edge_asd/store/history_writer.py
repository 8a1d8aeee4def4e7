"""Write access to the SQLite history: batched, bounded in size, and tolerant of disk failures."""

import itertools
import json
import logging
import math
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Collection, Hashable
from contextlib import closing, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

from edge_asd.config.schema import StorageConfig
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Condition, Event, Health, Score
from edge_asd.store import history_recovery as recovery
from edge_asd.store.conditions import (
    ADD_CONDITION_SQL,
    CONDITION_AGGREGATES_SQL,
    CONDITION_RESOLUTIONS_S,
    build_condition_row,
)
from edge_asd.store.history import REPAIR_ACTIONS, History, OperatorAction, connect_database
from edge_asd.store.history_schema import RESOLUTIONS_S, SCHEMA_VERSION, migrate_schema

log = logging.getLogger(__name__)

FLUSH_INTERVAL_S = 60
RETRY_INTERVAL_S = 5
SCORE_BATCH_SIZE = 5000  # A replay reaches this count long before FLUSH_INTERVAL_S elapses.
MAX_PENDING_WRITES = 20_000  # Limit for scores, and for other writes, buffered during a disk failure.
MAX_ROWS_BY_TABLE = {"events": 20_000, "health": 50_000, "actions": 20_000}
SECOND_RETENTION_S = 6 * 3600  # Of scores_1.
MINUTE_RETENTION_S = 7 * 86400  # Of scores_60 and conditions_60.
BACKUP_INTERVAL_S = 3600  # For saved values that change without an event or an action, such as run hours.
LOSS_REPORT_DURATION_S = 86400  # Of uninterrupted operation, so that every shift sees the report.

_SAVE_VALUE_SQL = "INSERT OR REPLACE INTO saved VALUES (?, ?)"
_ADD_TO_OUTBOX_SQL = "INSERT OR REPLACE INTO outbox VALUES (?, ?, ?, ?, ?)"
_ADD_HEALTH_SQL = "INSERT INTO health VALUES (?, ?, ?)"
_ADD_ACTION_SQL = "INSERT INTO actions VALUES (?, ?, ?, ?, ?, ?)"
_UPSERT_EVENT_SQL = """INSERT INTO events (id, machine, began, ended, repaired, payload)
    VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id)
    DO UPDATE SET ended = excluded.ended, repaired = excluded.repaired, payload = excluded.payload"""
# (table prefix, resolutions, the columns after `time` of a downsampled row)
_TIME_SERIES = (
    ("scores", RESOLUTIONS_S, "sum(windows), sum(off), sum(scored), sum(total), max(peak)"),
    ("conditions", CONDITION_RESOLUTIONS_S, CONDITION_AGGREGATES_SQL),
)
# A full write queue drops the lowest priority first. Events, actions and the outbox have priority 2.
_EVICTION_PRIORITIES = {ADD_CONDITION_SQL: 0, _ADD_HEALTH_SQL: 1, _SAVE_VALUE_SQL: 3}
_LOSS_KEY = "history-loss"


class HistoryLockedError(EdgeAsdError):
    """Another process holds the database lock, so the stored state cannot be read."""


class OutboxEntry(NamedTuple):
    """An undelivered message. `key` increases monotonically within a destination."""

    key: int
    machine: str
    kind: str
    payload: str


class _PendingWrite(NamedTuple):
    statement: str
    parameters: tuple[Any, ...]


class HistoryWriter(History):
    """The caller must hold the state lock. Any thread may queue a write; one thread at a time may flush.

    Nothing is written to a database whose saved values and outbox have not been read. The constructor
    raises HistoryLockedError if another process prevents that for `lock_timeout_s`.
    """

    _busy_timeout_s = 1.0  # Short, because the wait blocks scoring.

    def __init__(self, state_dir: Path, storage: StorageConfig, lock_timeout_s: float = 20) -> None:
        super().__init__(state_dir)
        self.problem: str | None = None
        """Why writes fail. None after a successful flush."""
        self._reader = History(state_dir)  # For listings, which may wait for a slow flush.
        self._damaged_path = self.path.with_suffix(".damaged")
        self._backup_path = state_dir / "state-backup.json"
        coarsest_retention_s = storage.history_days * 86400 - MINUTE_RETENTION_S
        retentions_s = SECOND_RETENTION_S, MINUTE_RETENTION_S, coarsest_retention_s
        self._retentions_s = dict(zip(RESOLUTIONS_S, retentions_s, strict=True))
        self._lock = threading.Lock()
        self._pending_scores: deque[tuple[Any, ...]] = deque(maxlen=MAX_PENDING_WRITES)
        self._pending_writes: dict[Hashable, _PendingWrite] = {}  # A write replaces one with the same key.
        self._flushing_writes: dict[Hashable, _PendingWrite] = {}
        self._unique_keys = itertools.count()
        self._machine_ids: set[str] = set()
        self._saved_json = recovery.read_backup(self._backup_path)
        self._backup_json = dict(self._saved_json)
        self._backup_due_s = 0.0
        self._outbox: dict[tuple[str, int], OutboxEntry] = {}
        self._load_error: Exception | None = None
        self._is_salvage_pending = False
        self._flushed_at_s = 0.0
        self._loss_reported_since_s = time.monotonic()
        self._failing_since_s: float | None = None
        self._load_state(lock_timeout_s)
        self.flush()

    def __enter__(self) -> "HistoryWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def loss_report(self) -> str | None:
        """The health reason after a recovery from damage. It persists across restarts."""
        return self.get_value(_LOSS_KEY)

    def record_payload(self, payload: Score | Condition | Health | Event) -> None:
        """Queue `payload`. An event replaces the stored event with the same id, except its mark and note."""
        machine = payload.machine
        self._machine_ids.add(machine)
        if isinstance(payload, Score):
            is_scored = not payload.off and payload.score is not None and math.isfinite(payload.score)
            score = payload.score if is_scored else None
            with self._lock:
                self._pending_scores.append(
                    (machine, int(payload.time), 1, payload.off, is_scored, score, score)
                )
        elif isinstance(payload, Condition):
            self._queue_write(next(self._unique_keys), ADD_CONDITION_SQL, *build_condition_row(payload))
        elif isinstance(payload, Health):
            row = (machine, payload.time, payload.model_dump_json())
            self._queue_write(next(self._unique_keys), _ADD_HEALTH_SQL, *row)
        else:
            self._queue_event(self.merge_stored_mark(payload))

    def record_action(self, action: OperatorAction) -> None:
        self._queue_write(next(self._unique_keys), _ADD_ACTION_SQL, *astuple(action))

    def merge_stored_mark(self, event: Event) -> Event:
        """Return `event` with the stored mark and note as defaults, unless its change is "marked"."""
        stored = None
        with suppress(EdgeAsdError):  # An unreadable history must not block an alarm.
            stored = None if event.change in ("started", "marked") else self.get_event(event.id)
        if not stored:
            return event
        return event.model_copy(update={"mark": event.mark or stored.mark, "note": event.note or stored.note})

    def get_event(self, event_id: str) -> Event | None:
        key = "event", event_id
        with self._lock:
            pending = self._pending_writes.get(key) or self._flushing_writes.get(key)
        return Event.model_validate_json(pending.parameters[-1]) if pending else super().get_event(event_id)

    def list_events(
        self,
        machine: str | None = None,
        start: float | None = None,
        end: float | None = None,
        limit: int | None = None,
    ) -> list[Event]:
        """Include the changes that are not yet committed, as on a full disk."""
        pending = [Event.model_validate_json(row[-1]) for row in self._list_pending_rows(_UPSERT_EVENT_SQL)]
        events = {event.id: event for event in self._reader.list_events(machine, start, end, limit)}
        is_truncated = len(events) == limit
        for event in pending:
            # An update of a stored event that `limit` excludes does not make it the newest.
            if event.id in events or not (is_truncated and self._reader.get_event(event.id)):
                events[event.id] = event
        return [
            event
            for event in events.values()
            if machine in (None, event.machine)
            and (end is None or event.start <= end)
            and (start is None or event.end is None or event.end >= start)
        ][-(limit or 0) :]

    def list_actions(
        self,
        machine: str | None = None,
        start: float | None = None,
        limit: int | None = None,
        event_id: str | None = None,
    ) -> list[OperatorAction]:
        """Include the actions that are not yet committed."""
        pending = [
            action
            for action in itertools.starmap(OperatorAction, self._list_pending_rows(_ADD_ACTION_SQL))
            if machine in (None, action.machine)
            and (start is None or action.time >= start)
            and event_id in (None, action.event_id)
        ]
        stored = self._reader.list_actions(machine, start, limit, event_id)
        # A concurrent flush can put an action in both lists.
        return list(dict.fromkeys([*stored, *pending]))[-(limit or 0) :]

    def save_value(self, key: str, value: Any) -> None:
        """Persist a JSON-serializable value across restarts. An unchanged value causes no write."""
        value_json = json.dumps(value)
        if self._saved_json.get(key) != value_json:
            with self._lock:
                self._saved_json[key] = value_json
            self._queue_write(("saved", key), _SAVE_VALUE_SQL, key, value_json)

    def get_value(self, key: str) -> Any:
        return json.loads(self._saved_json.get(key, "null"))

    def read_outbox(self, destination: str) -> list[OutboxEntry]:
        """Return the undelivered messages of `destination`, oldest first."""
        with self._lock:
            return sorted(entry for key, entry in self._outbox.items() if key[0] == destination)

    def add_to_outbox(self, destination: str, entry: OutboxEntry) -> None:
        with self._lock:
            self._outbox[destination, entry.key] = entry
        self._queue_write(("outbox", destination, entry.key), _ADD_TO_OUTBOX_SQL, destination, *entry)

    def remove_from_outbox(self, destination: str, key: int) -> None:
        with self._lock:
            self._outbox.pop((destination, key), None)
            pending_insert = self._pending_writes.pop(("outbox", destination, key), None)
        if not pending_insert:
            statement = "DELETE FROM outbox WHERE destination = ? AND key = ?"
            self._queue_write(("outbox", destination, key), statement, destination, key)

    def flush_if_due(self) -> None:
        """Flush changes immediately, and scores after FLUSH_INTERVAL_S or at SCORE_BATCH_SIZE."""
        self._expire_loss_report()
        elapsed_s = time.monotonic() - self._flushed_at_s
        if self._failing_since_s:
            is_due = elapsed_s > RETRY_INTERVAL_S
        else:
            min_score_count = 1 if elapsed_s > FLUSH_INTERVAL_S else SCORE_BATCH_SIZE
            is_due = bool(self._pending_writes) or len(self._pending_scores) >= min_score_count
        if is_due:
            self.flush()

    def flush(self) -> None:
        """Commit all pending writes in one transaction. On failure, requeue them and set `problem`."""
        with self._lock:
            writes = self._flushing_writes = self._pending_writes
            self._pending_writes, saved_json = {}, dict(self._saved_json)
            scores, self._pending_scores = self._pending_scores, deque(maxlen=MAX_PENDING_WRITES)
        try:
            self._commit_batch(writes.values(), scores)
        except (sqlite3.DatabaseError, OSError) as error:
            with self._lock:
                self._pending_writes, self._flushing_writes = writes | self._pending_writes, {}
                scores.extend(self._pending_scores)
                self._pending_scores = scores
            if recovery.is_corruption(error) and self._quarantine_database(error):
                self.flush()
            else:
                self._record_failure(error)
        else:
            if self.problem:
                log.info("%s is writable again", self.path)
            self.problem = self._failing_since_s = None
            self._flushing_writes = {}
            if any(write.statement in (_UPSERT_EVENT_SQL, _ADD_ACTION_SQL) for write in writes.values()):
                self._backup_due_s = 0
            self._update_backup(saved_json)
        self._flushed_at_s = time.monotonic()

    def commit(self) -> None:
        """Flush, or discard the pending writes and raise EdgeAsdError."""
        self.flush()
        if self._failing_since_s:
            self._pending_writes.clear()
            reason = self.problem or "history cannot be written: database is locked"
            raise EdgeAsdError(f"{self.path}: {reason}. Nothing was changed.")

    def close(self) -> None:
        self._backup_due_s = 0
        if self._pending_writes or self._pending_scores:
            self.flush()
        if self._failing_since_s and (self._pending_writes or self._pending_scores):
            counts = len(self._pending_writes), len(self._pending_scores)
            log.error("%d changes and %d scores are lost: they cannot be written to %s", *counts, self.path)

    def _load_state(self, lock_timeout_s: float) -> None:
        """Read the saved values and the outbox. Values that the database has lost come from the backup."""
        try:
            saved_rows, outbox_rows = self._read_state_rows(lock_timeout_s)
        except (sqlite3.DatabaseError, OSError) as error:
            if _is_locked(error):
                raise HistoryLockedError(
                    f"{self.path} is locked by another process, such as an open sqlite3 session"
                ) from error
            if recovery.is_corruption(error):
                tables = "saved", "outbox"
                self._adopt_rows(*(list(recovery.salvage_rows(self.path, table)) for table in tables))
            self._load_error = error  # The flush quarantines a corrupt file, and reports other errors.
        else:
            if saved_rows:  # The database is authoritative, also if it was restored from an older copy.
                self._saved_json.clear()
            self._adopt_rows(saved_rows, outbox_rows)

    def _read_state_rows(self, lock_timeout_s: float) -> tuple[list[Any], list[Any]]:
        if not self.path.exists():
            if self._backup_json:
                log.warning("%s is missing: the alarm state is restored from its backup", self.path)
            return [], []
        with closing(connect_database(self.path, lock_timeout_s)) as db:
            db.execute("BEGIN")
            if not self._read_version(db):
                if self._backup_json:
                    raise sqlite3.DatabaseError("the file is empty")
                return [], []
            # Damage in a table that is only appended to would otherwise surface in a report, weeks later.
            if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("the integrity check failed")
            saved_rows = db.execute("SELECT * FROM saved").fetchall()
            outbox_rows = db.execute("SELECT * FROM outbox").fetchall()
        if not all(recovery.is_valid_json(row[-1]) for row in saved_rows + outbox_rows):
            raise sqlite3.DatabaseError("a stored value is not JSON")
        return saved_rows, outbox_rows

    def _adopt_rows(self, saved_rows: list[Any], outbox_rows: list[Any]) -> None:
        self._saved_json |= {key: value for key, value in saved_rows if recovery.is_valid_json(value)}
        for destination, *columns in outbox_rows:
            if recovery.is_valid_json((entry := OutboxEntry(*columns)).payload):
                self._outbox[destination, entry.key] = entry

    def _update_backup(self, saved_json: dict[str, str]) -> None:
        if time.monotonic() >= self._backup_due_s and saved_json != self._backup_json:
            with suppress(OSError):  # The next flush retries.
                recovery.write_backup(self._backup_path, saved_json)
                self._backup_json, self._backup_due_s = saved_json, time.monotonic() + BACKUP_INTERVAL_S

    def _expire_loss_report(self) -> None:
        if self.loss_report:
            is_expired = time.monotonic() - self._loss_reported_since_s > LOSS_REPORT_DURATION_S
            if is_expired or not self._damaged_path.exists():
                self.save_value(_LOSS_KEY, None)

    def _list_pending_rows(self, statement: str) -> list[tuple[Any, ...]]:
        with self._lock:
            writes = self._flushing_writes | self._pending_writes
        return [write.parameters for write in writes.values() if write.statement == statement]

    def _record_failure(self, error: Exception) -> None:
        self._failing_since_s = self._failing_since_s or time.monotonic()
        if _is_locked(error) and time.monotonic() - self._failing_since_s < FLUSH_INTERVAL_S:
            return  # A reader, such as `report`, holds the database lock temporarily.
        if not self.problem:
            log.error("Cannot write %s: %s", self.path, error)
        self.problem = f"history cannot be written: {getattr(error, 'strerror', None) or error}"
        if self._load_error:
            self.problem += f"; restore access to {self.path.name}, then reload the service"

    def _queue_write(self, key: Hashable, statement: str, *parameters: Any) -> None:
        with self._lock:
            writes = self._pending_writes
            writes[key] = _PendingWrite(statement, parameters)
            if self.problem and len(writes) > MAX_PENDING_WRITES:
                del writes[min(writes, key=lambda key: _EVICTION_PRIORITIES.get(writes[key].statement, 2))]

    def _queue_event(self, event: Event) -> None:
        repaired_at = event.resolved_at if event.action in REPAIR_ACTIONS else None
        row = event.id, event.machine, event.start, event.end, repaired_at, event.model_dump_json()
        self._queue_write(("event", event.id), _UPSERT_EVENT_SQL, *row)

    def _commit_batch(self, writes: Collection[_PendingWrite], scores: Collection[tuple[Any, ...]]) -> None:
        if not self.path.exists():
            self.path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            self.path.touch(mode=0o640)
            self._load_error = None
        if self._load_error:
            raise self._load_error.with_traceback(None)
        with closing(connect_database(self.path, self._busy_timeout_s)) as db:
            # A rollback journal, because a WAL database cannot be read on a full or read-only disk.
            db.execute("PRAGMA journal_mode = TRUNCATE")
            db.execute("PRAGMA temp_store = MEMORY")
            db.execute("BEGIN IMMEDIATE")
            version = self._read_version(db)
            # Only an actual write detects a full or read-only disk, and a migration always writes.
            if version < SCHEMA_VERSION or not (writes or scores):
                migrate_schema(db, version)
            if not version:
                self._restore_database(db)
            for write in writes:
                db.execute(write.statement, write.parameters)
            db.executemany("INSERT INTO scores_1 VALUES (?, ?, ?, ?, ?, ?, ?)", scores)
            db.executemany("INSERT OR IGNORE INTO machines VALUES (?)", zip(list(self._machine_ids)))
            self._apply_retention(db)
            db.execute("COMMIT")
        self._is_salvage_pending = False

    def _restore_database(self, db: sqlite3.Connection) -> None:
        """Fill the new database that replaces a deleted or quarantined one."""
        with self._lock:
            saved_rows = list(self._saved_json.items())
            outbox_rows = [
                (destination, *entry)
                for (destination, key), entry in self._outbox.items()
                if ("outbox", destination, key) not in self._pending_writes
            ]
        db.executemany(_SAVE_VALUE_SQL, saved_rows)
        db.executemany(_ADD_TO_OUTBOX_SQL, outbox_rows)
        if self._is_salvage_pending:
            recovery.copy_salvaged_rows(self._damaged_path, db)

    def _apply_retention(self, db: sqlite3.Connection) -> None:
        """Downsample or delete old rows. Age is measured in rows, so a forward clock step deletes nothing."""
        machine_count = max(1, db.execute("SELECT count(*) FROM machines").fetchone()[0])
        for prefix, resolutions_s, aggregates_sql in _TIME_SERIES:
            for resolution_s, coarser_s in itertools.zip_longest(resolutions_s, resolutions_s[1:]):
                table = f"{prefix}_{resolution_s}"
                max_rows = machine_count * self._retentions_s[resolution_s] // resolution_s
                if not (cutoff_rowid := _find_cutoff_rowid(db, table, max_rows)):
                    continue
                if coarser_s:
                    db.execute(
                        f"""INSERT INTO {prefix}_{coarser_s} SELECT machine, time / {coarser_s} * {coarser_s},
                            {aggregates_sql} FROM {table}
                            WHERE rowid <= {cutoff_rowid} GROUP BY 1, 2 ORDER BY min(rowid)"""
                    )
                db.execute(f"DELETE FROM {table} WHERE rowid <= {cutoff_rowid}")
        for table, max_rows in MAX_ROWS_BY_TABLE.items():
            if cutoff_rowid := _find_cutoff_rowid(db, table, max_rows):
                db.execute(f"DELETE FROM {table} WHERE rowid <= {cutoff_rowid}")

    def _quarantine_database(self, error: Exception) -> bool:
        """Rename the damaged file and report the loss. Return False if it cannot be replaced."""
        if self._is_salvage_pending:  # The new file is damaged too, and must not overwrite the first.
            return False
        try:
            self.path.replace(self._damaged_path)
        except OSError:
            return False
        self._is_salvage_pending, self._loss_reported_since_s = True, time.monotonic()
        lost_data = "past scores, events and undelivered messages may be missing"
        if not self._saved_json:
            lost_data = f"any open event and shelving are lost, and {lost_data}"
        name = self._damaged_path.name
        log.error("%s is damaged (%s) and was renamed to %s: %s", self.path, error, name, lost_data)
        self.save_value(_LOSS_KEY, f"the history was damaged: {lost_data} (delete {name} to clear this)")
        return True


def _is_locked(error: Exception) -> bool:
    """Python 3.10 exposes no SQLite error code."""
    return isinstance(error, sqlite3.OperationalError) and "locked" in str(error)


def _find_cutoff_rowid(db: sqlite3.Connection, table: str, max_rows: int) -> int | None:
    """Return the last rowid to delete, or None until `table` exceeds `max_rows` by 5 %.

    The margin batches the deletions, which reduces flash wear.
    """
    query = f"SELECT (SELECT min(rowid) FROM {table}), (SELECT max(rowid) FROM {table})"
    first_rowid, last_rowid = db.execute(query).fetchone()
    return last_rowid - max_rows if first_rowid and last_rowid - first_rowid >= max_rows * 1.05 else None
