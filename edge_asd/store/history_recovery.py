"""Recovery from a damaged history: a backup of the saved values, and salvage of the readable rows."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from edge_asd.store.history import connect_database
from edge_asd.utils.files import atomic_write_bytes


def is_corruption(error: Exception) -> bool:
    """sqlite3 raises the base class DatabaseError for corruption, and a subclass for every other error."""
    return type(error) is sqlite3.DatabaseError


def is_valid_json(text: Any) -> bool:
    try:
        json.loads(text)
    except (TypeError, ValueError):
        return False
    return True


def write_backup(path: Path, saved_json: dict[str, str]) -> None:
    atomic_write_bytes(path, json.dumps(saved_json).encode())


def read_backup(path: Path) -> dict[str, str]:
    """Return the values that `write_backup` stored, or none if the file is missing or invalid."""
    try:
        saved_json = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
    return {key: value for key, value in saved_json.items() if is_valid_json(value)}


def salvage_rows(path: Path, table: str) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `table` that precede its first damaged page or follow its last one, in order."""
    with suppress(sqlite3.DatabaseError), closing(connect_database(path, timeout_s=1)) as db:
        db.execute("PRAGMA writable_schema = ON")  # Otherwise SQLite refuses all of a truncated file.
        query, last_rowid = f"SELECT rowid, * FROM {table} NOT INDEXED", 0
        with suppress(sqlite3.DatabaseError):
            for last_rowid, *row in db.execute(query):  # noqa: B007
                yield tuple(row)
            return
        trailing_rows = []
        with suppress(sqlite3.DatabaseError):
            for rowid, *row in db.execute(f"{query} ORDER BY rowid DESC"):
                if rowid <= last_rowid:
                    break
                trailing_rows.append(tuple(row))
        yield from reversed(trailing_rows)


def copy_salvaged_rows(path: Path, db: sqlite3.Connection) -> None:
    """Copy the readable rows of the damaged database `path` to `db`, except the saved values and outbox."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT IN ('saved', 'outbox')"
    for (table,) in db.execute(query).fetchall():
        column_count = len(db.execute(f"PRAGMA table_info({table})").fetchall())
        # A row of an earlier format lacks the last columns.
        rows = ((*row, *[None] * column_count)[:column_count] for row in salvage_rows(path, table))
        db.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * column_count)})", rows)
