"""Read access to the SQLite history: scores, indicators, events, health changes, actions and saved values."""

import json
import logging
import math
import operator
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from pydantic import ValidationError

from edge_asd.errors import ConfigError, EdgeAsdError
from edge_asd.messages import Event, Health, Time
from edge_asd.store.conditions import CONDITION_AGGREGATES_SQL, CONDITION_RESOLUTIONS_S, ConditionPoint
from edge_asd.store.history_schema import RESOLUTIONS_S, SCHEMA_VERSION

log = logging.getLogger(__name__)

_TREND_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600)
_PayloadT = TypeVar("_PayloadT", Event, Health)

# The values of `Event.action`. A repair is an action that can change the machine's sound.
RepairAction = Literal["repaired", "replaced", "adjusted", "lubricated", "cleaned"]
ResolutionAction = Literal[RepairAction, "inspected", "none"]
REPAIR_ACTIONS = get_args(RepairAction)


@dataclass(frozen=True)
class OperatorAction:
    """One row of the audit trail. `details` describes the command's arguments in one line."""

    machine: str
    time: Time
    command: str
    by: str
    event_id: str | None = None
    details: str = ""


EventStatus = Literal["open", "unacknowledged", "unresolved", "resolved"]
_STATUS_CONDITIONS = {
    None: "true",
    "open": "ended IS NULL",
    "unacknowledged": "json_extract(payload, '$.awaits_acknowledgement')",
    "unresolved": "json_extract(payload, '$.resolved_at') IS NULL",
    "resolved": "json_extract(payload, '$.resolved_at') IS NOT NULL",
}
_SEARCHED_FIELDS = (
    *("id", "machine", "display_name", "location", "description", "resembles"),
    *("note", "root_cause", "action", "resolution_note"),
)


class EventFilter(NamedTuple):
    """`mark` can be "none". `text` is a substring of _SEARCHED_FIELDS, and ignores the case of ASCII."""

    machine: str | None = None
    start: float | None = None
    end: float | None = None
    level: str | None = None
    status: EventStatus | None = None
    mark: str | None = None
    text: str = ""


class TrendPoint(NamedTuple):
    """Score statistics from `time` to `time + span_s`. `mean` and `peak` exclude machine-off windows."""

    time: float
    span_s: int
    mean: float | None
    peak: float | None
    off_fraction: float  # The fraction of windows in which the machine was off.


def connect_database(path: Path, timeout_s: float) -> sqlite3.Connection:
    """Open an existing database in autocommit mode. `timeout_s` limits the wait for its lock."""
    # Not mode=ro: after a power failure, the first connection must roll back the last transaction.
    uri = f"{path.absolute().as_uri()}?mode=rw"
    db = sqlite3.connect(uri, uri=True, timeout=timeout_s, isolation_level=None)
    db.text_factory = lambda text: text.decode(errors="replace")  # A damaged row must not fail the query.
    return db


def _parse_payloads(payload_type: type[_PayloadT], rows: Iterable[Any]) -> list[_PayloadT]:
    """Skip invalid rows: SQLite has no checksums, so it does not detect damage within a value."""
    payloads = []
    for (payload_json,) in rows:
        try:
            payloads.append(payload_type.model_validate_json(payload_json))
        except ValidationError:
            log.warning("Skipping a damaged %s row of the history: %.80r", payload_type.kind, payload_json)
    return payloads


def _build_time_bounds(start: float | None, end: float | None) -> dict[str, float]:
    return {"start": -math.inf if start is None else start, "end": math.inf if end is None else end}


def _build_trend_points(rows: list[Any]) -> list[TrendPoint]:
    """Merge overlapping rows: at the boundary of two tables, an interval is only partly downsampled."""
    merged_rows: list[list[Any]] = []
    for time, span_s, peak, *sums in rows:
        if merged_rows and time < (previous := merged_rows[-1])[0] + previous[1]:
            previous[2] = max((value for value in (previous[2], peak) if value is not None), default=None)
            previous[3:] = map(operator.add, previous[3:], sums)
        else:
            merged_rows.append([time, span_s, peak, *sums])
    return [
        TrendPoint(
            time, span_s, total / scored_count if scored_count else None, peak, off_count / window_count
        )
        for time, span_s, peak, window_count, off_count, scored_count, total in merged_rows
    ]


class History:
    """Safe to use while the daemon runs, and creates no file. `start` and `end` are Unix seconds."""

    _busy_timeout_s = 20.0  # Maximum wait for another process's database lock.

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "history.db"

    def list_machines(self) -> list[str]:
        return [machine for (machine,) in self._read_rows("SELECT id FROM machines ORDER BY id")]

    def get_trend(
        self,
        machine: str,
        start: float | None = None,
        end: float | None = None,
        max_points: int = 2000,
        min_step_s: float | None = None,
    ) -> list[TrendPoint]:
        """Return the scores in time order, downsampled to `max_points` with a tolerance of 10 %.

        min_step_s: by default derived from the duration that has scores, which takes a second query.
        """
        scores_query = " UNION ALL ".join(
            f"SELECT *, {resolution_s} AS step FROM scores_{resolution_s} "
            f"WHERE machine = :machine AND time > :start - {resolution_s} AND time <= :end"
            for resolution_s in RESOLUTIONS_S
        )
        parameters = {"machine": machine, **_build_time_bounds(start, end)}
        if min_step_s is None:  # Not from the time range: one row dated 1970 would inflate the step.
            duration_rows = self._read_rows(
                f"SELECT total(min(step, windows)) FROM ({scores_query})", parameters
            )
            min_step_s = duration_rows[0][0] / max_points if duration_rows else 0
        while True:
            step_s = next(
                (candidate_s for candidate_s in _TREND_STEPS_S if candidate_s >= min_step_s),
                math.ceil(min_step_s / 600) * 600,
            )
            rows = self._read_rows(
                f"""SELECT time / :step * :step, max(:step, max(step)), max(peak), sum(windows), sum(off),
                    sum(scored), total(total) FROM ({scores_query}) GROUP BY 1 ORDER BY 1""",
                parameters | {"step": step_s},
            )
            if len(rows) <= max_points * 1.1 + 1:
                return _build_trend_points(rows)
            # Sparse scores occupy more intervals than their total duration implies.
            min_step_s = step_s * len(rows) / max_points

    def get_condition_trend(
        self, machine: str, start: float | None = None, end: float | None = None, step_s: int = 1
    ) -> list[ConditionPoint]:
        """Return the condition indicators in time order, in intervals of at least `step_s`."""
        conditions_query = " UNION ALL ".join(
            f"SELECT *, {resolution_s} AS step FROM conditions_{resolution_s} "
            f"WHERE machine = :machine AND time > :start - {resolution_s} AND time <= :end"
            for resolution_s in CONDITION_RESOLUTIONS_S
        )
        rows = self._read_rows(
            f"""SELECT time / :step * :step, max(:step, max(step)), {CONDITION_AGGREGATES_SQL}
                FROM ({conditions_query}) GROUP BY 1 ORDER BY 1""",
            {"machine": machine, "step": step_s, **_build_time_bounds(start, end)},
            min_version=2,
        )
        return list(map(ConditionPoint.from_row, rows))

    def list_events(
        self,
        machine: str | None = None,
        start: float | None = None,
        end: float | None = None,
        limit: int | None = None,
    ) -> list[Event]:
        """Return the latest state of each event, oldest first. `limit` selects the newest events."""
        rows = self._read_rows(
            """SELECT payload FROM events WHERE (:machine IS NULL OR machine = :machine)
               AND began <= :end AND (ended IS NULL OR ended >= :start) ORDER BY rowid DESC LIMIT :limit""",
            {"machine": machine, "limit": -1 if limit is None else limit, **_build_time_bounds(start, end)},
        )
        return _parse_payloads(Event, reversed(rows))

    def search_events(self, event_filter: EventFilter, limit: int, offset: int) -> tuple[int, list[Event]]:
        """Return the number of matching events and one page of them, newest first."""
        paths = ", ".join(f"'$.{name}'" for name in _SEARCHED_FIELDS)
        rows = self._read_rows(
            f"""SELECT rowid FROM events WHERE (:machine IS NULL OR machine = :machine)
                AND began <= :end AND (ended IS NULL OR ended >= :start)
                AND CASE WHEN coalesce(:status, :level, :mark, :text) = '' THEN true
                WHEN json_valid(payload) THEN {_STATUS_CONDITIONS[event_filter.status]}
                AND (:level IS NULL OR json_extract(payload, '$.level') = :level)
                AND (:mark IS NULL OR coalesce(json_extract(payload, '$.mark'), 'none') = :mark)
                AND (:text = '' OR EXISTS (SELECT 1 FROM json_each(json_extract(payload, {paths}))
                     WHERE instr(lower(value), lower(:text)))) END
                ORDER BY rowid DESC""",
            event_filter._asdict() | _build_time_bounds(event_filter.start, event_filter.end),
        )
        rowids = ", ".join(str(rowid) for (rowid,) in rows[offset : offset + limit])
        page_rows = self._read_rows(
            f"SELECT payload FROM events WHERE rowid IN ({rowids}) ORDER BY rowid DESC"
        )
        return len(rows), _parse_payloads(Event, page_rows)

    def get_recent_peaks(self, end: float, minutes: int) -> dict[str, list[float | None]]:
        """Return each machine's peak score in each of the `minutes` before `end`, oldest first."""
        # A machine adds at most one row per second, so the older rows need not be read.
        rows = self._read_rows(
            """SELECT machine, (time - :start) / 60, round(max(peak), 3) FROM scores_1
               WHERE rowid > (SELECT max(rowid) FROM scores_1) - (SELECT count(*) FROM machines) * :duration
               AND time >= :start AND time < :start + :duration GROUP BY 2, 1""",
            {"start": int(end) - 60 * minutes, "duration": 60 * minutes},
        )
        peaks: dict[str, list[float | None]] = {}
        for machine, minute_index, peak in rows:
            peaks.setdefault(machine, [None] * minutes)[minute_index] = peak
        return peaks

    def get_event(self, event_id: str) -> Event | None:
        rows = self._read_rows("SELECT payload FROM events WHERE id = ?", (event_id,))
        return next(iter(_parse_payloads(Event, rows)), None)

    def list_repairs(self, machine: str, start: float | None = None, end: float | None = None) -> list[Event]:
        """Return the events that were resolved by a repair between `start` and `end`, in that order."""
        rows = self._read_rows(
            """SELECT payload FROM events WHERE machine = :machine AND repaired BETWEEN :start AND :end
               ORDER BY repaired""",
            {"machine": machine, **_build_time_bounds(start, end)},
            min_version=2,
        )
        return _parse_payloads(Event, rows)

    def list_actions(
        self,
        machine: str | None = None,
        start: float | None = None,
        limit: int | None = None,
        event_id: str | None = None,
    ) -> list[OperatorAction]:
        """Return the operators' commands, oldest first. `limit` selects the newest."""
        rows = self._read_rows(
            """SELECT * FROM actions WHERE (:machine IS NULL OR machine = :machine) AND time >= :start
               AND (:event_id IS NULL OR event_id = :event_id) ORDER BY rowid DESC LIMIT :limit""",
            {"machine": machine, "event_id": event_id, "limit": -1 if limit is None else limit}
            | _build_time_bounds(start, None),
            min_version=2,
        )
        return [OperatorAction(*row) for row in reversed(rows)]

    def list_health_changes(
        self, machine: str, start: float | None = None, end: float | None = None
    ) -> list[Health]:
        """Return the health changes in order, beginning with the one in effect at `start`."""
        rows = self._read_rows(
            """SELECT payload FROM health WHERE machine = :machine AND time <= :end AND (time >= :start
               OR rowid = (SELECT max(rowid) FROM health WHERE machine = :machine AND time < :start))
               ORDER BY rowid""",
            {"machine": machine, **_build_time_bounds(start, end)},
        )
        return _parse_payloads(Health, rows)

    def get_value(self, key: str) -> Any:
        """Return the value that `HistoryWriter.save_value` stored under `key`, or None."""
        rows = self._read_rows("SELECT value FROM saved WHERE key = ?", (key,))
        return json.loads(rows[0][0]) if rows else None

    def _open_database(self) -> sqlite3.Connection:
        return connect_database(self.path, self._busy_timeout_s)

    def _read_version(self, db: sqlite3.Connection) -> int:
        """Return the schema version, which is 0 for an empty database. Raises ConfigError if too new."""
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > SCHEMA_VERSION:
            raise ConfigError(
                f"{self.path} has format {version}; expected at most {SCHEMA_VERSION}. Upgrade edge-asd."
            )
        return version

    def _read_rows(self, query: str, parameters: Any = (), min_version: int = 1) -> list[Any]:
        """Return no rows if the schema is older than `min_version`: only the writer migrates it."""
        try:
            if not self.path.exists():
                return []
            with closing(self._open_database()) as db:
                has_tables = self._read_version(db) >= min_version
                return db.execute(query, parameters).fetchall() if has_tables else []
        except (sqlite3.OperationalError, PermissionError) as error:
            raise EdgeAsdError(f"Cannot read {self.path}: {error}. Retry as the service user.") from error
        except sqlite3.DatabaseError as error:
            raise EdgeAsdError(
                f"{self.path} is damaged ({error}). Start or reload the service, which recovers it."
            ) from error
