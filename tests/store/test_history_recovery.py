"""The history's migration, and its behaviour on a locked, unreadable or damaged database."""

import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from edge_asd.config.schema import StorageConfig
from edge_asd.errors import EdgeAsdError
from edge_asd.store import history_writer
from edge_asd.store.history import History, OperatorAction
from edge_asd.store.history_recovery import read_backup
from edge_asd.store.history_writer import HistoryLockedError, HistoryWriter, OutboxEntry
from tests.fixtures.disk import TmpfsDisk
from tests.fixtures.payloads import START_TIME, make_event, make_score

PAGE_BYTES = 4096
EVENT_COUNT = 100
ENTRY = OutboxEntry(1, "pump", "event", '{"id": "undelivered"}')
ACTION = OperatorAction("pump", START_TIME, "shelve", "alice")


def open_writer(directory, **options):
    return HistoryWriter(directory, StorageConfig(), **options)


def create_format_1_database(directory):
    with closing(sqlite3.connect(directory / "history.db")) as db:
        db.executescript(Path(__file__).with_name("history-1.sql").read_text())


def dump_database(directory):
    """Return the schema version, and the rows of each table with their rowids."""
    with closing(sqlite3.connect(directory / "history.db")) as db:
        tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = {table: db.execute(f"SELECT rowid, * FROM {table}").fetchall() for (table,) in tables}
        return db.execute("PRAGMA user_version").fetchone()[0], rows


@pytest.fixture
def database_path(tmp_path):
    with open_writer(tmp_path) as writer:
        writer.save_value("event_seq", 7)
        writer.add_to_outbox("json", ENTRY)
        for index in range(EVENT_COUNT):
            writer.record_payload(make_event(f"event-{index}"))
    return writer.path


def test_migration_preserves_every_row_of_format_1(tmp_path):
    create_format_1_database(tmp_path)
    history, (_, old_rows) = History(tmp_path), dump_database(tmp_path)
    assert history.list_actions() == history.list_repairs("pump") == []
    assert dump_database(tmp_path) == (1, old_rows)
    with open_writer(tmp_path) as writer:
        version, new_rows = dump_database(tmp_path)
        assert version == 2 and not writer.problem and not writer.loss_report
        old_rows["events"] = [(*row, None) for row in old_rows["events"]]
        assert {table: new_rows[table] for table in old_rows} == old_rows
        assert writer.read_outbox("json")[0].kind == "event" and writer.get_value("event_seq") == 1
        writer.record_payload(make_event("b", action="replaced", resolved_at=START_TIME + 5))
        writer.record_action(ACTION)
    assert [event.id for event in history.list_events()] == ["a", "b"]
    assert [event.id for event in history.list_repairs("pump")] == ["b"]
    assert history.list_repairs("pump", start=START_TIME + 6) == []
    assert history.list_actions() == [ACTION]
    assert history.get_trend("pump")[0].peak == 1.5 and history.list_health_changes("pump")[-1].ok


def test_migration_on_a_full_disk_changes_nothing_and_is_retried(tmp_path):
    with TmpfsDisk(tmp_path / "disk") as disk:
        create_format_1_database(disk.path)
        format_1_dump = dump_database(disk.path)
        with disk.inject_failure("full"):
            writer = open_writer(disk.path)
            assert "full" in writer.problem and writer.get_value("event_seq") == 1
            assert dump_database(disk.path) == format_1_dump
        writer.flush()
        assert not writer.problem and dump_database(disk.path)[0] == 2


def test_uncommitted_events_and_actions_are_listed(tmp_path):
    with TmpfsDisk(tmp_path / "disk") as disk, open_writer(disk.path) as writer:
        for event_id in "abc":
            writer.record_payload(make_event(event_id))
        writer.flush()
        with disk.inject_failure("full"):
            writer.record_payload(make_event("a", change="cleared", end=START_TIME + 1))
            writer.record_payload(make_event("d"))
            writer.record_payload(make_event("e", machine="fan"))
            writer.record_action(ACTION)
            writer.flush()
            assert writer.problem and not History(disk.path).get_event("d")
            assert [event.id for event in writer.list_events()] == list("abcde")
            assert [event.id for event in writer.list_events("pump", limit=2)] == list("cd")
            assert [event.id for event in writer.list_events(start=START_TIME + 2)] == list("bcde")
            assert writer.list_actions() == [ACTION] and writer.list_actions("fan") == []


def test_writer_waits_for_a_lock_and_never_reads_the_state_as_empty(database_path):
    content = database_path.read_bytes()
    with closing(sqlite3.connect(database_path, check_same_thread=False)) as db:
        db.execute("BEGIN EXCLUSIVE")
        with pytest.raises(HistoryLockedError, match=r"history\.db is locked"):
            open_writer(database_path.parent, lock_timeout_s=0)
        assert database_path.read_bytes() == content
        threading.Timer(0.2, db.rollback).start()
        writer = open_writer(database_path.parent)
    assert (writer.get_value("event_seq"), writer.read_outbox("json")) == (7, [ENTRY])


def test_database_that_could_not_be_read_is_not_overwritten(database_path, caplog):
    moved_path = database_path.rename(database_path.with_name("moved"))
    database_path.mkdir()
    with open_writer(database_path.parent) as writer:
        assert writer.get_value("event_seq") == 7
        database_path.rmdir()
        content = moved_path.rename(database_path).read_bytes()
        writer.add_to_outbox("json", ENTRY._replace(payload="{}"))
    assert "reload the service" in writer.problem and "1 changes and 0 scores are lost" in caplog.text
    assert database_path.read_bytes() == content


def test_backup_follows_events_and_actions_but_not_every_counter(tmp_path):
    writer, backed_up_counts = open_writer(tmp_path), []
    for count in range(5):
        writer.save_value("count", count)
        if count == 2:
            writer.record_payload(make_event("a"))
        elif count == 4:
            writer.record_action(ACTION)
        writer.flush()
        backed_up_counts.append(read_backup(tmp_path / "state-backup.json")["count"])
    assert backed_up_counts == list("00224")


def overwrite_page(content, text):
    start = content.index(text) // PAGE_BYTES * PAGE_BYTES
    return content[:start] + b"\xff" * PAGE_BYTES + content[start + PAGE_BYTES :]


@pytest.mark.parametrize(
    ("damage", "min_event_count", "outbox"),
    [
        (lambda content: b"garbage" * 1000, 0, []),
        (lambda content: b"", 0, []),
        (lambda content: content[: -2 * PAGE_BYTES], EVENT_COUNT - 12, [ENTRY]),
        (lambda content: overwrite_page(content, b'"event-50"'), EVENT_COUNT - 8, [ENTRY]),
        (lambda content: overwrite_page(content, b"event_seq7"), EVENT_COUNT, [ENTRY]),
        (lambda content: content.replace(b"event_seq7", b"event_seq\xff"), EVENT_COUNT, [ENTRY]),
    ],
    ids=["garbage", "empty", "truncated", "events page", "saved page", "saved value"],
)
def test_damage_keeps_the_state_and_readable_rows_and_is_reported(
    database_path, caplog, damage, min_event_count, outbox
):
    directory, damaged_content = database_path.parent, damage(database_path.read_bytes())
    database_path.write_bytes(damaged_content)
    open_writer(directory).close()
    assert "history.db is damaged" in caplog.text
    assert (directory / "history.damaged").read_bytes() == damaged_content
    writer = open_writer(directory)
    assert not writer.problem and "the history was damaged" in writer.loss_report
    assert (History(directory).get_value("event_seq"), writer.read_outbox("json")) == (7, outbox)
    indices = [int(event.id.removeprefix("event-")) for event in writer.list_events()]
    assert len(indices) >= min_event_count and indices == sorted(indices)


@pytest.mark.parametrize("trigger", ["deletion", "timeout"])
def test_loss_report_names_a_lost_alarm_state_and_ends(tmp_path, monkeypatch, trigger):
    (tmp_path / "history.db").write_bytes(b"garbage" * 1000)
    writer = open_writer(tmp_path)
    writer.flush_if_due()
    assert "open event and shelving are lost" in writer.loss_report
    if trigger == "deletion":
        (tmp_path / "history.damaged").unlink()
    else:
        monkeypatch.setattr(history_writer, "LOSS_REPORT_DURATION_S", 0)
    writer.flush_if_due()
    assert not writer.loss_report and not open_writer(tmp_path).loss_report


def test_damage_during_operation_keeps_the_saved_values_and_the_outbox(database_path):
    history, writer = History(database_path.parent), open_writer(database_path.parent)
    database_path.write_bytes(b"garbage" * 1000)
    with pytest.raises(EdgeAsdError, match="damaged"):
        history.list_events()
    writer.record_payload(make_event("a", change="cleared"))
    writer.record_payload(make_score())
    writer.flush()
    assert not writer.problem and writer.loss_report
    assert history.get_value("event_seq") == 7 and history.get_event("a") and history.get_trend("pump")
    assert open_writer(database_path.parent).read_outbox("json") == [ENTRY]


def test_damaged_payload_does_not_hide_the_other_events(database_path, caplog):
    database_path.write_bytes(database_path.read_bytes().replace(b'"event-50"', b"\xff" * 10))
    assert len(History(database_path.parent).list_events()) == EVENT_COUNT - 1
    assert "damaged event row" in caplog.text
