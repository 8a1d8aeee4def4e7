"""The daemon as a process: signals, restarts, disk failures and clock jumps."""

import os
import resource
import signal
import socket
import time
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from tests.fixtures.broker import wait_until
from tests.fixtures.daemon import build_patched_command

COMMAND_TOPIC = "edge-asd/box/pump/command"


@pytest.fixture
def card(sound_cards, normal_audio):
    card = sound_cards.add_card("vmic")
    card.play_audio(normal_audio, speed=40, loop=True)
    return card


@pytest.fixture
def notify_socket(daemon):
    """The receiving end of NOTIFY_SOCKET, as systemd would hold it."""
    name = f"edge-asd-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind("\0" + name)
        receiver.settimeout(60)
        daemon.env["NOTIFY_SOCKET"] = "@" + name
        yield receiver


def parse_unix_time(text):
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def test_open_event_survives_sigkill_and_clears(daemon, card, broker, subscriber, normal_audio, faulty_audio):
    card.play_audio(faulty_audio, speed=40, loop=True)
    daemon.start()
    event_id = subscriber.wait_for_payload("/alarm", active=True)["event_id"]
    broker.publish(COMMAND_TOPIC, {"command": "acknowledge"})
    subscriber.wait_for_payload("/reply", ok=True)
    capture_process = daemon.list_processes()[1]
    daemon.kill()
    subscriber.wait_for_payload("/online", online=False)
    wait_until(lambda: not capture_process.is_running() or capture_process.status() == psutil.STATUS_ZOMBIE)

    daemon.start()
    wait_until(lambda: subscriber.get_payloads("/online")[-1]["online"])
    daemon.wait_for_log("health ok", count=2)
    alarm = subscriber.get_payloads("/alarm")[-1]
    assert (alarm["active"], alarm["event_id"], alarm["acknowledged"], alarm["count"]) == (
        True,
        event_id,
        True,
        1,
    )
    card.play_audio(normal_audio, speed=40, loop=True)
    subscriber.wait_for_payload("/event", change="cleared")
    assert {event["id"] for event in subscriber.get_payloads("/event")} == {event_id}


def test_second_daemon_is_refused_and_stop_is_fast_and_reported(daemon, card, subscriber):
    daemon.start()
    subscriber.wait_for_payload("/health", ok=True)
    second_run = daemon.run_command("run", check=False)
    assert second_run.returncode == 1
    assert "already running" in second_run.stderr

    capture_process = daemon.list_processes()[1]
    capture_process.suspend()
    start_s = time.monotonic()
    assert daemon.stop() == 0
    assert time.monotonic() - start_s < 5
    assert not capture_process.is_running()
    subscriber.wait_for_payload("/online", online=False)
    last_health = subscriber.get_payloads("/health")[-1]
    assert (last_health["ok"], last_health["reason"]) == (False, "the service is stopped")


def test_reload_applies_valid_config_and_survives_invalid_one(daemon, card, subscriber, faulty_audio):
    card.play_audio(faulty_audio, speed=40, loop=True)
    daemon.start()
    event_id = subscriber.wait_for_payload("/alarm", active=True)["event_id"]
    valid_settings = dict(daemon.settings)
    for invalid_settings, expected_text in [
        ({"alarm": {"shadwo": True}}, "not reloaded"),
        ({"model": "missing"}, "failed to start"),
    ]:
        daemon.settings = valid_settings | invalid_settings
        daemon.write_config()
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_for_log(expected_text)
    daemon.wait_for_log("health ok", count=2)

    daemon.settings = valid_settings
    daemon.write_config(machines=[*valid_settings["machines"], {"id": "new", "device": "vmic"}])
    daemon.process.send_signal(signal.SIGHUP)
    assert "not calibrated" in subscriber.wait_for_payload("/new/health", status="failure")["reason"]
    daemon.wait_for_log("pump: health ok", count=3)
    assert daemon.get_status()["pump"]["alarm"]["event_id"] == event_id
    assert "cleared" not in {event["change"] for event in subscriber.get_payloads("/event")}
    assert len(daemon.list_processes()) == 2


@pytest.mark.parametrize(
    ("invalid_settings", "expected_text"),
    [
        ({"model": "missing"}, "missing"),
        ({"mqtt": None, "machines": [{"running": {"topic": "plc"}}]}, "needs a broker"),
    ],
)
def test_invalid_config_exits_with_non_restarting_status(daemon, invalid_settings, expected_text):
    daemon.write_config(**invalid_settings)
    result = daemon.run_command("run", check=False)
    assert result.returncode == 78
    assert expected_text in result.stderr
    assert "Traceback" not in result.stderr


def test_watchdog_is_pinged_without_card_but_not_when_scoring_hangs(
    daemon, sound_cards, notify_socket, normal_audio
):
    patch_code = """
import time, edge_asd.daemon.core as core
core.score_batch = lambda blocks: time.sleep(600) if blocks else []"""
    daemon.start(program=build_patched_command(patch_code))
    assert notify_socket.recv(999) == b"READY=1"
    for _ in range(3):
        assert notify_socket.recv(999).startswith(b"WATCHDOG=1\nSTATUS=Machines: 1, health ok: 0")
    sound_cards.add_card("vmic").play_audio(normal_audio, loop=True)
    notify_socket.settimeout(3)
    with pytest.raises(TimeoutError):
        for _ in range(100):
            notify_socket.recv(999)
    assert daemon.process.poll() is None


def test_slow_model_load_is_reported_while_watchdog_is_pinged(daemon, card, subscriber, notify_socket):
    marker_path = daemon.config_path.with_name("built")
    patch_code = f"""
import os, time, edge_asd.daemon.core as core, edge_asd.daemon.live as live
live.MODEL_LOAD_WAIT_S, open_model = 0, core.open_model
def open_model_slowly(config):
    while not os.path.exists({str(marker_path)!r}):
        time.sleep(0.05)
    return open_model(config)
core.open_model = open_model_slowly"""
    daemon.start(program=build_patched_command(patch_code))
    subscriber.wait_for_payload("/health", status="function_check", reason="loading the model")
    assert [notify_socket.recv(999)[:10] for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    marker_path.touch()
    subscriber.wait_for_payload("/health", ok=True)


def test_alarms_are_published_while_disk_writes_fail(daemon, card, subscriber, faulty_audio):
    daemon.start()
    subscriber.wait_for_payload("/health", ok=True)
    process, unlimited = daemon.list_processes()[0], resource.RLIM_INFINITY
    process.rlimit(resource.RLIMIT_FSIZE, (0, unlimited))
    card.play_audio(faulty_audio, speed=40, loop=True)
    event_id = subscriber.wait_for_payload("/alarm", active=True)["event_id"]
    assert (
        "cannot be written" in subscriber.wait_for_payload("/health", status="maintenance_required")["reason"]
    )
    process.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    wait_until(lambda: daemon.history.get_event(event_id))


def test_clock_jumps_preserve_timers_and_event_order(
    daemon, card, broker, subscriber, normal_audio, faulty_audio
):
    library_path = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    if not library_path:
        pytest.skip("libfaketime is not installed")
    offset_path = daemon.config_path.with_name("clock")

    def set_clock(text):
        offset_path.with_suffix(".new").write_text(text)
        offset_path.with_suffix(".new").replace(offset_path)

    set_clock("-3000d")
    daemon.env |= {
        "LD_PRELOAD": str(library_path),
        "FAKETIME_TIMESTAMP_FILE": str(offset_path),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    card.play_audio(faulty_audio, speed=40, loop=True)
    daemon.start()
    assert (
        parse_unix_time(subscriber.wait_for_payload("/alarm", active=True)["time"])
        < time.time() - 2999 * 86_400
    )
    for clock_offset in "+0", "-5000d":
        subscriber.messages[:] = [
            message for message in subscriber.messages if not message.topic.endswith("/alarm")
        ]
        start_s = time.monotonic()
        broker.publish(COMMAND_TOPIC, {"command": "shelve", "duration_s": 2})
        subscriber.wait_for_payload("/alarm", active=False)
        set_clock(clock_offset)
        subscriber.wait_for_payload("/alarm", active=True)
        assert time.monotonic() - start_s >= 2
    card.play_audio(normal_audio, speed=40, loop=True)
    cleared = subscriber.wait_for_payload("/event", change="cleared")
    events = subscriber.get_payloads("/event")
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert {event["id"] for event in events} == {cleared["id"]}
    assert cleared["end"] >= cleared["start"]
    assert not any(health["status"] == "failure" for health in subscriber.get_payloads("/health"))
