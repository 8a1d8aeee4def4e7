"""acknowledge, shelve, resolve and events, from the command line and by MQTT, with and without the daemon."""

import json
import os
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest

from edge_asd.config.load import load_config
from edge_asd.daemon.core import Daemon
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.store.history import History
from edge_asd.store.history_writer import HistoryWriter, OutboxEntry
from tests.fixtures.daemon import DaemonProcess
from tests.fixtures.disk import TmpfsDisk
from tests.fixtures.payloads import make_event
from tests.fixtures.recordings import run_edge_asd

DAY_S = 86_400


class Box:
    """Two machines. The pump has the open event "open", and the fan the cleared event "past"."""

    def __init__(self, directory, state_dir, broker):
        self.config_path, self.state_dir = directory / "config.yaml", state_dir
        self.history, self.broker = History(state_dir), broker
        self.settings = {
            "box": "box",
            "state_dir": str(state_dir),
            "machines": [{"id": "pump"}, {"id": "fan", "close_channel": 1}],
            "mqtt": {"host": "127.0.0.1", "port": broker.port, "allow_commands": True},
        }
        self.config_path.write_text(json.dumps(self.settings))
        self.config, now = load_config(self.config_path), time.time()
        open_event = make_event("open", start=now, active=True, awaits_acknowledgement=True)
        past_times = {"start": now - 10 * DAY_S, "end": now - 9 * DAY_S}
        with self.open_writer() as writer:
            writer.record_payload(
                make_event("past", machine="fan", awaits_acknowledgement=True, **past_times)
            )
            writer.record_payload(open_event)
            tracker_state = {"open": open_event.model_dump(mode="json"), "level": "alarm", "active": True}
            writer.save_value("monitor/pump", {"format": 1, "events": tracker_state})
            writer.save_value("monitor/fan", {"format": 1, "events": {}})
            writer.save_value("event_seq", 7)

    def open_writer(self):
        return HistoryWriter(self.state_dir, self.config.storage)

    @contextmanager
    def run_daemon(self):
        """Run a daemon without audio in this process."""
        with Daemon(self.config, lambda: Timestamp(time.time(), time.monotonic())) as daemon:
            daemon.process_chunks([])
            yield daemon

    def run_command(self, *arguments, status=0):
        return run_edge_asd(*arguments, "--config", self.config_path, status=status)

    def run_json(self, *arguments):
        return json.loads(self.run_command(*arguments, "--json").stdout)

    def list_actions(self):
        return [(row["command"], row["by"], row["event_id"]) for row in self.run_json("events", "--actions")]


@pytest.fixture
def box(tmp_path, broker, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "alice")
    return Box(tmp_path, tmp_path / "state", broker)


@pytest.fixture(params=["running", "stopped"])
def running_or_stopped_box(request, box):
    if request.param == "stopped":
        yield box
    else:
        with box.run_daemon():
            yield box


def test_commands_record_user_and_time_and_need_no_machine(running_or_stopped_box):
    box, start = running_or_stopped_box, time.time() - 1
    assert box.run_command("events").stdout.count("awaits acknowledgement") == 2
    assert box.run_json("acknowledge", "past", "--by", "Bob")["machine"] == "fan"
    assert "already by Bob (alice)" in box.run_command("acknowledge", "past").stdout
    box.run_command("shelve", "2h", "--machine", "pump")
    box.run_command("shelve", "1h", "--machine", "fan")
    box.run_command("shelve", "0", "--machine", "fan")
    past_event, open_event = box.history.list_events()
    assert (past_event.acknowledged_by, open_event.shelved_by) == ("Bob (alice)", "alice")
    assert start < past_event.acknowledged_at <= open_event.shelved_at <= time.time()
    assert box.list_actions() == [
        ("acknowledge", "Bob (alice)", "past"),
        ("shelve", "alice", "open"),
        ("shelve", "alice", None),
        ("unshelve", "alice", None),
    ]
    assert "acknowledged by Bob (alice)" in box.run_command("events").stdout
    assert "for 2 h" in box.run_command("events", "--actions", "--machine", "pump").stdout


def test_resolve_closes_the_event_and_stores_a_repair_without_learning(running_or_stopped_box):
    box = running_or_stopped_box
    output = box.run_command("resolve", "open", "--cause", "worn [b]bearing", "--action", "replaced").stdout
    assert "calibrate normal --replace" in output and "a new event opens" in output
    (repair,) = box.history.list_repairs("pump")
    assert (repair.id, repair.root_cause, repair.resolved_by) == ("open", "worn [b]bearing", "alice")
    assert repair.end and repair.acknowledged and not repair.active and repair.mark is None
    assert not (box.state_dir / "banks").exists()

    assert "calibrate" not in box.run_command("resolve", "open", "--note", "order\n17", "--by", "Bob").stdout
    (amended,) = box.history.list_repairs("pump")
    assert (amended.resolution_note, amended.root_cause) == ("order\n17", repair.root_cause)
    assert amended.resolved_at == repair.resolved_at
    assert "resolved by alice: worn [b]bearing, replaced" in box.run_command("events").stdout
    details = box.run_command("events", "open").stdout
    assert "order 17" in details and "Bob (alice)" in details

    assert "calibrate" not in box.run_command("resolve", "open", "--action", "inspected").stdout
    assert box.history.list_repairs("pump") == []


def test_invalid_commands_change_nothing(running_or_stopped_box):
    box = running_or_stopped_box
    events = box.history.list_events()
    for arguments, status, message in [
        (["resolve", "17"], 1, "no event 17"),
        (["events", "17"], 1, "no event 17"),
        (["resolve", "past", "--machine", "pump"], 1, "belongs to fan"),
        (["resolve", "open", "--action", "fixed"], 2, "'repaired'"),
        (["resolve", "open", "--cause", "\x1b[2J"], 1, "control characters"),
        (["resolve", "open", "--note", "x" * 1001], 1, "at most 1000"),
        (["acknowledge", "open", "--by", "a\nb"], 1, "'by'"),
        (["acknowledge", "--machine", "fan"], 1, "no open event"),
        (["acknowledge"], 78, "--machine"),
        (["events", "--since", "yesterday"], 2, "is not a time"),
    ]:
        assert message in box.run_command(*arguments, status=status).stderr
    assert box.history.list_events() == events and box.list_actions() == []


def test_events_since_includes_open_events_and_has_no_default_limit(box):
    with box.open_writer() as writer:
        for index in range(30):
            writer.record_payload(make_event(index, start=time.time() - 60, end=time.time(), replay=True))
    assert len(box.run_json("events")) == 20
    assert [event["id"] for event in box.run_json("events", "--since", "1d")][:2] == ["open", "0"]
    assert len(box.run_json("events", "--since", "2001-01-01")) == 32
    assert len(box.run_json("events", "--since", "2w", "--last", "3")) == 3
    assert [event["id"] for event in box.run_json("events", "--since", "2999-01-01")] == ["open"]
    assert box.run_command("events", "--since", "1d").stdout.count("alarm (replay)") == 30


def test_commands_of_a_stopped_daemon_are_published_once_at_its_start(box):
    subscriber = box.broker.subscribe()
    # Without a config, the event id identifies the machine.
    assert "when it starts" in run_edge_asd("acknowledge", "open", "--state", box.state_dir).stdout
    box.run_command("shelve", "1h", "--machine", "pump")
    box.run_command("resolve", "past", "--action", "none")
    with box.run_daemon():
        alarm = subscriber.wait_for_payload("pump/alarm")
        subscriber.wait_for_payload("fan/event", change="resolved")
    assert (alarm["event_id"], alarm["acknowledged_by"], alarm["state"]) == ("open", "alice", "shelved")
    with box.run_daemon():
        box.run_command("shelve", "0", "--machine", "pump")
        subscriber.wait_for_payload("pump/event", change="unshelved", active=True)
    changes = {event["seq"]: (event["id"], event["change"]) for event in subscriber.get_payloads("/event")}
    assert changes == {
        8: ("open", "acknowledged"),
        9: ("open", "shelved"),
        10: ("past", "acknowledged"),
        11: ("past", "resolved"),
        12: ("open", "unshelved"),
    }


def test_command_for_a_state_directory_without_alarm_state_fails(box, tmp_path):
    assert "No edge-asd is running" in box.run_command("test-alarm", "--machine", "fan", status=3).stderr
    assert "no alarm state" in run_edge_asd("shelve", "1h", "--state", box.state_dir, status=3).stderr
    run_edge_asd("shelve", "1h", "--state", tmp_path / "mistyped", status=3)
    assert not (tmp_path / "mistyped").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="chown requires root")
def test_files_written_under_sudo_belong_to_the_service(box):
    os.chown(box.state_dir, 4321, 4321)
    box.run_command("acknowledge", "open")
    assert {path.stat().st_uid for path in box.state_dir.iterdir()} == {4321}


def test_mqtt_commands_record_their_origin(box):
    subscriber = box.broker.subscribe()

    def send_command(request_id, machine_id, **fields):
        box.broker.publish(f"edge-asd/box/{machine_id}/command", {"request_id": request_id, **fields})
        return subscriber.wait_for_payload("/reply", request_id=request_id)

    with box.run_daemon():
        subscriber.wait_for_payload("pump/alarm", active=True)
        assert send_command("1", "pump", command="acknowledge")["ok"]
        assert "belongs to pump" in send_command("2", "fan", command="resolve", event_id="open")["reason"]
        fields = {"event_id": "open", "cause": "loose guard", "action": "repaired", "by": "Bob"}
        assert "calibrate" in send_command("3", "pump", command="resolve", **fields)["reason"]
        event = subscriber.wait_for_payload("/event", change="resolved")
        subscriber.wait_for_payload("pump/alarm", state="normal")
    assert (event["acknowledged_by"], event["resolved_by"]) == ("MQTT", "Bob (MQTT)")
    assert (event["root_cause"], event["action"]) == ("loose guard", "repaired")
    assert box.list_actions() == [("acknowledge", "MQTT", "open"), ("resolve", "Bob (MQTT)", "open")]


def test_full_disk_hides_no_event_and_fails_a_command_that_cannot_be_stored(tmp_path, broker):
    with TmpfsDisk(tmp_path / "disk") as disk:
        box = Box(tmp_path, disk.path, broker)
        with disk.inject_failure("full"):
            assert "Nothing was changed" in box.run_command("acknowledge", "open", status=1).stderr
            with box.run_daemon():
                event_id = box.run_json("test-alarm", "1h", "--machine", "fan")["event_id"]
                box.run_command("acknowledge", event_id)
                assert not box.history.get_event(event_id)
                events = box.run_json("events")
        assert [(event["id"], event["acknowledged"]) for event in events][1:] == [
            ("open", False),
            (event_id, True),
        ]


def test_damaged_history_keeps_the_open_event_and_its_shelving(box):
    box.run_command("shelve", "1h", "--machine", "pump")
    box.history.path.write_bytes(b"garbage" * 1000)
    with box.run_daemon() as daemon:
        status = daemon.get_status()["machines"]["pump"]
    assert (status["alarm"]["event_id"], status["alarm"]["state"]) == ("open", "shelved")
    assert "the history was damaged" in status["health"]["reason"] and not status["health"]["ok"]
    assert [event.id for event in box.history.list_events()] == ["open"]


def test_open_event_without_an_alarm_state_is_cleared(box):
    subscriber = box.broker.subscribe()
    with box.open_writer() as writer:
        writer.save_value("monitor/pump", None)
    with box.run_daemon():
        subscriber.wait_for_payload("/event", id="open", change="cleared", awaits_acknowledgement=True)
    assert box.history.get_event("open").end


def test_daemon_waits_for_a_locked_history_and_delivers_its_outbox(box, tmp_path, sound_cards):
    subscriber = box.broker.subscribe()
    with box.open_writer() as writer:
        writer.add_to_outbox(
            "json", OutboxEntry(1, "pump", "event", make_event("x", seq=7).model_dump_json())
        )
    with closing(sqlite3.connect(box.history.path)) as db, DaemonProcess(tmp_path, **box.settings) as daemon:
        db.execute("BEGIN EXCLUSIVE")
        daemon.start().wait_for_log("history.db is locked")
        db.rollback()
        subscriber.wait_for_payload("pump/alarm", event_id="open")
        box.broker.publish("edge-asd/box/pump/command", {"command": "acknowledge"})
        subscriber.wait_for_payload("/event", change="acknowledged")
    assert [(event["id"], event["seq"]) for event in subscriber.get_payloads("/event")] == [
        ("x", 7),
        ("open", 8),
    ]
