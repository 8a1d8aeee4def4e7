"""The tables of the SQLite history, as one migration per format. A released migration never changes."""

import sqlite3

# Each score is in exactly one of scores_1, scores_60 and scores_600, and is downsampled as it ages.
RESOLUTIONS_S = (1, 60, 600)

_CONDITION_COLUMNS = """machine, time, measured_s, run_hours, starts, level_dbfs, level_db,
    band_63_hz_db, band_125_hz_db, band_250_hz_db, band_500_hz_db, band_1000_hz_db, band_2000_hz_db,
    band_4000_hz_db, band_8000_hz_db, crest_factor, kurtosis"""

# rowid order is chronological. The time columns are not, if the clock has been stepped.
_MIGRATIONS = (
    (
        "CREATE TABLE scores_1 (machine, time, windows, off, scored, total, peak)",
        "CREATE TABLE scores_60 (machine, time, windows, off, scored, total, peak)",
        "CREATE TABLE scores_600 (machine, time, windows, off, scored, total, peak)",
        # scores_1 has no index, which would add one page per machine to every write.
        "CREATE INDEX scores_60_of_machine ON scores_60 (machine)",
        "CREATE INDEX scores_600_of_machine ON scores_600 (machine)",
        "CREATE TABLE machines (id PRIMARY KEY)",
        "CREATE TABLE events (id UNIQUE, machine, began, ended, payload)",
        "CREATE TABLE health (machine, time, payload)",
        "CREATE INDEX health_of_machine ON health (machine)",
        "CREATE TABLE outbox (destination, key, machine, kind, payload, UNIQUE (destination, key))",
        "CREATE TABLE saved (key PRIMARY KEY, value)",
    ),
    (
        "ALTER TABLE events ADD COLUMN repaired",  # The time of the event's repair, or NULL.
        "CREATE TABLE actions (machine, time, command, operator, event_id, details)",
        f"CREATE TABLE conditions_60 ({_CONDITION_COLUMNS})",
        f"CREATE TABLE conditions_600 ({_CONDITION_COLUMNS})",
        "CREATE INDEX conditions_60_of_machine ON conditions_60 (machine, time)",
        "CREATE INDEX conditions_600_of_machine ON conditions_600 (machine, time)",
        # Without the time, a trend of one hour reads a year of rows.
        "DROP INDEX IF EXISTS scores_60_of_machine",
        "DROP INDEX IF EXISTS scores_600_of_machine",
        "CREATE INDEX scores_60_of_machine ON scores_60 (machine, time)",
        "CREATE INDEX scores_600_of_machine ON scores_600 (machine, time)",
    ),
)
SCHEMA_VERSION = len(_MIGRATIONS)


def migrate_schema(db: sqlite3.Connection, version: int) -> None:
    """Upgrade `db` from `version`, which is 0 for an empty database, within the caller's transaction."""
    for statements in _MIGRATIONS[version:]:
        for statement in statements:
            db.execute(statement)
    db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
