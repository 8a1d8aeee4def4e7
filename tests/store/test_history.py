"""Batching, retention, queries and failure handling of the SQLite history."""

import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.config.schema import StorageConfig
from edge_asd.errors import ConfigError
from edge_asd.publish.publisher import Publisher
from edge_asd.store import history_writer
from edge_asd.store.history import History
from edge_asd.store.history_writer import HistoryWriter
from tests.fixtures.broker import Broker, wait_until
from tests.fixtures.disk import TmpfsDisk
from tests.fixtures.payloads import (
    START_TIME,
    make_alarm,
    make_config,
    make_event,
    make_health,
    make_score,
    publish_initial_state,
    publish_payloads,
)
from tests.fixtures.publisher import open_history_writer


def write_history(directory, payloads, **storage):
    writer = HistoryWriter(directory, StorageConfig(**storage))
    for payload in payloads:
        writer.record_payload(payload)
        writer.flush_if_due()
    writer.close()
    return History(directory)


def test_reading_creates_no_files(tmp_path):
    history = History(tmp_path / "absent")
    assert (
        history.list_machines()
        == history.get_trend("pump")
        == history.list_events()
        == history.list_health_changes("pump")
        == []
    )
    assert not any(tmp_path.iterdir())


def test_scores_are_batched_and_changes_are_flushed_immediately(tmp_path, monkeypatch):
    writer, history = HistoryWriter(tmp_path, StorageConfig()), History(tmp_path)
    writer.save_value("state", 1)
    writer.flush_if_due()
    content = history.path.read_bytes()
    for second in range(50):
        writer.record_payload(make_score(offset_s=second))
        writer.save_value("state", 1)
        writer.flush_if_due()
    assert history.path.read_bytes() == content
    writer.record_payload(make_event("a"))
    writer.flush_if_due()
    assert history.get_event("a") and len(history.get_trend("pump")) == 50
    monkeypatch.setattr(history_writer, "FLUSH_INTERVAL_S", 0)
    writer.record_payload(make_score(offset_s=50))
    writer.flush_if_due()
    assert len(history.get_trend("pump")) == 51


@given(st.lists(st.tuples(st.floats(-1, 50), st.booleans(), st.integers(1, 200)), min_size=1, max_size=8))
def test_downsampling_preserves_peak_mean_and_off_fraction(tmp_path_factory, runs):
    windows = [(value, off) for value, off, seconds in runs for _ in range(seconds)]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "SECOND_RETENTION_S": 30,
            "MINUTE_RETENTION_S": 180,
            "SCORE_BATCH_SIZE": 400,
        }.items():
            patch.setattr(history_writer, name, value)
        scores = (make_score(value, second, off=off) for second, (value, off) in enumerate(windows))
        points = write_history(tmp_path_factory.mktemp("state"), scores).get_trend("pump")
    for point, next_point in zip(points, [*points[1:], None], strict=True):
        assert not next_point or point.time + point.span_s <= next_point.time
        point_windows = windows[int(point.time - START_TIME) :][: point.span_s]
        running_scores = [value for value, off in point_windows if not off]
        assert point.off_fraction == pytest.approx(1 - len(running_scores) / len(point_windows))
        assert point.peak == max(running_scores, default=None)
        assert point.mean == (
            pytest.approx(sum(running_scores) / len(running_scores), abs=1e-9) if running_scores else None
        )


def test_database_size_is_bounded(tmp_path, monkeypatch):
    for name, value in {
        "SECOND_RETENTION_S": 600,
        "MINUTE_RETENTION_S": 3600,
        "MAX_ROWS_BY_TABLE": {"events": 9, "health": 9},
    }.items():
        monkeypatch.setattr(history_writer, name, value)
    sizes = []
    for batch_index in range(6):
        payloads = [make_score(offset_s=(batch_index * 3000 + index) * 600) for index in range(3000)]
        payloads += [
            payload
            for index in range(15)
            for payload in (make_event(f"{batch_index}-{index}"), make_health())
        ]
        history = write_history(tmp_path, payloads, history_days=8)
        sizes.append(history.path.stat().st_size)
    assert sizes[-1] <= sizes[1] * 1.1
    assert len(history.list_events()) <= 10 and history.list_events()[-1].id == "5-14"
    assert len(history.get_trend("pump", max_points=100)) <= 111


def test_clock_steps_delete_nothing_and_preserve_event_order(tmp_path):
    times = {"a": START_TIME, "b": 100, "c": START_TIME + 10**9}
    payloads = [make_event(name, time=time, start=time) for name, time in times.items()]
    history = write_history(
        tmp_path, payloads + [make_score(offset_s=time - START_TIME) for time in times.values()]
    )
    assert [event.id for event in history.list_events()] == list("abc")
    assert [point.time for point in history.get_trend("pump")] == sorted(times.values())


def test_queries_filter_by_time_and_machine(tmp_path):
    special_id = "x'; DROP TABLE events; --"
    events = [
        make_event("a", end=START_TIME + 5),
        make_event("b", start=START_TIME + 20),
        make_event("c", machine=special_id),
    ]
    changes = [make_health(time=START_TIME + second, reason=str(second)) for second in (0, 10, 20, 30)]
    history = write_history(tmp_path, [*events, *changes, make_score(float("nan"))])
    assert history.list_machines() == ["pump", special_id]
    assert [event.id for event in history.list_events("pump", start=START_TIME + 10)] == ["b"]
    assert [event.id for event in history.list_events(limit=2)] == ["b", "c"]
    assert [
        health.reason for health in history.list_health_changes("pump", START_TIME + 15, START_TIME + 25)
    ] == ["10", "20"]
    assert history.list_health_changes("pump")[-1].reason == "30"
    assert history.get_trend("pump")[0].peak is None


def test_mark_persists_across_updates_until_cleared(tmp_path):
    writer = HistoryWriter(tmp_path, StorageConfig())
    writer.record_payload(make_event("a"))
    writer.record_payload(make_event("a", change="marked", mark="fault", note="bearing"))
    writer.flush()
    writer.record_payload(make_event("a", change="cleared"))
    assert (writer.get_event("a").mark, writer.get_event("a").note) == ("fault", "bearing")
    writer.record_payload(make_event("a", change="marked"))
    assert writer.get_event("a").mark is None


@pytest.mark.parametrize("failure_mode", ["full", "read-only"])
def test_alarms_are_published_during_disk_failure_and_history_recovers(tmp_path, monkeypatch, failure_mode):
    monkeypatch.setattr(history_writer, "RETRY_INTERVAL_S", 0)
    with TmpfsDisk(tmp_path / "disk") as disk, Broker(tmp_path) as broker:
        subscriber, config = broker.subscribe(), make_config(disk.path, broker.port)
        with open_history_writer(config) as writer:
            writer.save_value("open", "a")
        with disk.inject_failure(failure_mode):
            writer = open_history_writer(config)
            publisher = Publisher(config, writer)
            publisher.start()
            assert writer.get_value("open") == "a"
            publish_initial_state(publisher)
            publish_payloads(publisher, make_score(2), make_alarm(True), make_event("a"))
            subscriber.wait_for_payload("/alarm", active=True)
            assert publisher.problems[0].startswith("history cannot be written")
        wait_until(lambda: publisher.dispatch_pending() or not publisher.problems)
        publisher.close()
        writer.close()
        history = History(config.state_dir)
        assert history.get_event("a") and history.get_trend("pump")[0].peak == 2


def test_pending_writes_are_bounded_during_disk_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(history_writer, "MAX_PENDING_WRITES", 10)
    (tmp_path / "history.db").mkdir()
    writer = HistoryWriter(tmp_path, StorageConfig())
    writer.save_value("open", "a")
    for index in range(100):
        writer.record_payload(make_event(index))
        writer.record_payload(make_score(offset_s=index))
        writer.record_payload(make_health())  # Evicted before any event.
        writer.flush()
    writer.path.rmdir()
    writer.flush()
    history = History(tmp_path)
    assert (len(history.list_events()), len(history.get_trend("pump")), history.get_value("open")) == (
        9,
        10,
        "a",
    )


def test_reader_lock_delays_a_write_without_reporting_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr(HistoryWriter, "_busy_timeout_s", 0)
    monkeypatch.setattr(history_writer, "RETRY_INTERVAL_S", 0)
    writer = HistoryWriter(tmp_path, StorageConfig())
    with closing(sqlite3.connect(writer.path)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM events")
        writer.record_payload(make_event("a"))
        writer.flush_if_due()
        assert not writer.problem and not History(tmp_path).get_event("a")
    writer.flush_if_due()
    assert History(tmp_path).get_event("a")


def test_newer_format_is_rejected_and_not_modified(tmp_path):
    path = write_history(tmp_path, []).path
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    content = path.read_bytes()
    with pytest.raises(ConfigError, match="Upgrade"):
        HistoryWriter(tmp_path, StorageConfig())
    assert path.read_bytes() == content
