"""Commands to the real daemon, over its socket and over MQTT."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.banks.refit_process import NICENESS
from edge_asd.banks.results import IngestResult
from edge_asd.config.schema import Config
from edge_asd.control import requests, server
from edge_asd.control.client import send_command
from edge_asd.control.handler import CommandHandler
from edge_asd.control.local import LocalContext
from edge_asd.control.protocol import SOCKET_NAME, FramedConnection, open_socket_address
from edge_asd.control.results import deserialize_result, serialize_result
from edge_asd.errors import EdgeAsdError
from edge_asd.store.banks import BankStore
from tests.fixtures.broker import wait_until
from tests.fixtures.daemon import EDGE_ASD_COMMAND, DaemonProcess, write_audio
from tests.fixtures.pump import generate_faulty, generate_running
from tests.fixtures.recordings import run_edge_asd

PLAYBACK_SPEED = 15


@pytest.fixture
def card(sound_cards):
    card = sound_cards.add_card("vmic")
    card.play_audio(generate_running(), PLAYBACK_SPEED, loop=True)
    return card


@pytest.fixture
def daemon(tmp_path, calibrated_state_dir, sound_cards, card, broker):
    """A daemon that has not been started."""
    (directory := tmp_path / ("long" * 30)).mkdir()  # Exceeds the length limit of a socket address.
    machines = [{"id": "pump", "device": "vmic", "far_channel": 1}]
    mqtt = {"host": "127.0.0.1", "port": broker.port, "allow_commands": True}
    with DaemonProcess(directory, sound_cards.env, machines=machines, mqtt=mqtt) as daemon:
        daemon.copy_bank(calibrated_state_dir, "pump")
        yield daemon


@pytest.fixture
def store(daemon):
    return BankStore(daemon.state_dir, "pump")


def run_cli(daemon, *arguments, status=0):
    return run_edge_asd(*arguments, "--config", daemon.config_path, status=status)


def start_daemon(daemon):
    daemon.start().wait_for_log("health ok")


def get_pump_status(daemon):
    return daemon.get_status()["pump"]


def is_terminated(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_refit_process(daemon):
    def find_refit_process():
        try:
            processes = daemon.list_processes()
            return next((child for child in processes if "spawn_main" in " ".join(child.cmdline())), None)
        except psutil.NoSuchProcess:
            return None

    return wait_until(find_refit_process)


def connect_socket(state_dir):
    client_socket = socket.socket(socket.AF_UNIX)
    with open_socket_address(state_dir) as address:
        client_socket.connect(address)
    return client_socket


def test_alarm_commands_and_status_from_the_command_line(daemon):
    assert "No edge-asd is running" in run_cli(daemon, "test-alarm", status=3).stderr
    stopped_status = json.loads(run_cli(daemon, "status", "--json", status=3).stdout)
    assert not stopped_status["running"] and not stopped_status["machines"]["pump"]["health"]["ok"]
    start_daemon(daemon)
    assert "no open event" in run_cli(daemon, "acknowledge", status=1).stderr
    run_cli(daemon, "test-alarm", "10m")
    assert "no event 17" in run_cli(daemon, "acknowledge", "17", status=1).stderr
    run_cli(daemon, "acknowledge")
    event_id = get_pump_status(daemon)["alarm"]["event_id"]
    assert "test alarm" in run_cli(daemon, "mark", "normal", event_id, status=1).stderr
    assert [event["id"] for event in json.loads(run_cli(daemon, "events", "--json").stdout)] == [event_id]
    assert "with a unit" in run_cli(daemon, "shelve", "30", status=2).stderr
    assert "duration_s" in run_cli(daemon, "shelve", "400d", status=1).stderr
    assert json.loads(run_cli(daemon, "shelve", "2h", "--json").stdout)["reason"] == "pump: shelved for 2 h"
    assert "test, acknowledged, shelved until" in run_cli(daemon, "status").stdout
    run_cli(daemon, "shelve", "0")
    assert get_pump_status(daemon)["alarm"]["shelved_until"] is None

    # Without a config, a command applies to the daemon's only machine.
    assert "pump: acknowledged" in run_edge_asd("acknowledge", "--state", daemon.state_dir).stdout
    result = run_edge_asd("shelve", "1h", "--state", daemon.state_dir, "--machine", "fan", status=1)
    assert "It has: pump" in result.stderr

    for arguments in (
        ("status",),
        ("status", "--state", daemon.state_dir / "none"),
        ("bank", "list"),
        ("--help",),
    ):
        command = [sys.executable, "-X", "importtime", "-m", "edge_asd", *arguments]
        import_log = subprocess.run(command, env=daemon.env, capture_output=True, text=True).stderr
        assert " click\n" in import_log
        assert not any(f" {name}\n" in import_log for name in ("numpy", "scipy", "onnxruntime"))


def test_mqtt_marks_take_effect_and_can_be_undone(daemon, store, card, broker):
    subscriber = broker.subscribe()

    def publish_command(request_id, ok, **fields):
        broker.publish("edge-asd/box/pump/command", {"request_id": request_id, **fields})
        reply = subscriber.wait_for_payload("/reply", request_id=request_id)
        assert reply["ok"] == ok, reply["reason"]
        return reply["reason"]

    as_normal, as_fault = {"as": "normal"}, {"as": "fault"}
    start_daemon(daemon)
    assert "on the box" in publish_command("a", False, command="undo")
    card.play_audio(generate_faulty(), PLAYBACK_SPEED, loop=True)
    event_id = subscriber.wait_for_payload("/alarm", active=True)["event_id"]
    assert store.read_current_version().number == 2
    assert "'as' is required" in publish_command("b", False, command="mark")
    assert "'files' is unknown" in publish_command("c", False, command="mark", files=["a.wav"], **as_fault)

    publish_command("d", True, command="mark", event_id=event_id, note="new nozzle", **as_normal)
    subscriber.wait_for_payload("/event", id=event_id, change="cleared", mark="normal", note="new nozzle")
    publish_command("e", True, command="undo")
    subscriber.wait_for_payload("/alarm", active=True, count=2)
    assert daemon.history.get_event(event_id).mark is None

    publish_command("f", True, command="mark", name="worn", **as_fault)
    assert "known fault 'worn'" in publish_command("g", False, command="mark", event_id=event_id, **as_normal)
    card.play_audio(generate_running(), PLAYBACK_SPEED, loop=True)
    subscriber.wait_for_payload("/alarm", active=False, count=2)
    card.play_audio(generate_faulty(), PLAYBACK_SPEED, loop=True)
    subscriber.wait_for_payload("/alarm", active=True, count=3, resembles="worn")
    assert get_pump_status(daemon)["bank"] == store.read_current_version().number == 5


def test_files_and_exports_are_transferred_over_the_socket(daemon, store, tmp_path):
    start_daemon(daemon)
    valid_path = write_audio(tmp_path / "a.flac", generate_running(40, 5))
    truncated_path = write_audio(tmp_path / "b.flac", generate_running(40, 6))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100_000])
    arguments = ("calibrate", "normal", truncated_path, valid_path, "--mode", "idle", "--json")
    result = json.loads(run_cli(daemon, *arguments, status=1).stdout)
    assert result["calibration"]["modes"] == {"idle": 40} and "b.flac: is cut short" in result["problems"][0]
    assert get_pump_status(daemon)["bank"] == 3

    run_cli(daemon, "bank", "export", export_path := tmp_path / "backup.zip")
    run_cli(daemon, "bank", "undo", "--to", 0)
    wait_until(lambda: "not calibrated" in get_pump_status(daemon)["health"]["reason"])
    run_cli(daemon, "bank", "import", export_path)
    wait_until(lambda: get_pump_status(daemon)["health"]["ok"])
    assert store.read_current_version().recordings == store.read_version(3).recordings
    assert "wired as they were" in run_cli(daemon, "check").stdout
    assert daemon.log_path.read_text().count("Model ") == 1


def test_interrupted_calibration_changes_nothing(daemon, store, tmp_path):
    def list_partial_files():
        return list(store.audio_directory.glob(".*"))

    start_daemon(daemon)
    client = subprocess.Popen([*EDGE_ASD_COMMAND, "calibrate", "normal", "--minutes", "60"], env=daemon.env)
    wait_until(list_partial_files)
    assert get_pump_status(daemon)["health"]["status"] == "function_check"
    client.send_signal(signal.SIGINT)
    assert client.wait() == 1
    wait_until(lambda: get_pump_status(daemon)["health"]["ok"] and not list_partial_files())

    # A hung refit blocks neither scoring nor shutdown.
    path = write_audio(tmp_path / "normal.wav", generate_running(20, seed=5))
    client = subprocess.Popen([*EDGE_ASD_COMMAND, "calibrate", "normal", path], env=daemon.env)
    (refit_process := wait_for_refit_process(daemon)).suspend()
    score = get_pump_status(daemon)["score"]
    wait_until(lambda: get_pump_status(daemon)["score"] != score)
    assert daemon.stop() == 0
    assert client.wait() == 1 and store.read_current_version().number == 2
    wait_until(lambda: is_terminated(refit_process))


def test_changed_settings_rebuild_the_bank_even_if_a_refit_is_killed(daemon, store, card, broker):
    subscriber = broker.subscribe()
    daemon.write_config(scoring={"max_entries": 30})
    daemon.start()
    wait_for_refit_process(daemon).kill()
    subscriber.wait_for_payload("/health", ok=False, reason="rebuilding the bank from its reference audio")
    subscriber.wait_for_payload("/health", ok=True)
    assert daemon.log_path.read_text().count("rebuilding the bank for") == 2
    card.play_audio(generate_faulty(), PLAYBACK_SPEED, loop=True)
    subscriber.wait_for_payload("/alarm", active=True)
    assert store.read_current_version().number == 2 and len(list((store.directory / "fits").iterdir())) == 2


def test_refit_process_has_low_priority_and_exits_with_a_killed_daemon(daemon, store):
    # Opening a FIFO blocks, so this refit can never complete by itself.
    audio_path = store.get_audio_path(store.read_current_version().recordings[-1].id)
    audio_path.unlink()
    os.mkfifo(audio_path)
    daemon.write_config(scoring={"max_entries": 30})
    daemon.start()
    refit_process = wait_for_refit_process(daemon)
    wait_until(lambda: refit_process.nice() == min(19, os.nice(0) + NICENESS))
    daemon.kill()
    wait_until(lambda: is_terminated(refit_process))


def test_socket_is_restricted_to_the_group_and_survives_malformed_frames(daemon):
    start_daemon(daemon)
    assert (daemon.state_dir / SOCKET_NAME).stat().st_mode & 0o777 == 0o660
    for data in b"", b"GET / HTTP/1.1\r\n\r\n", b"\1\0\0\0\2[]", b"\1\0\0\0\1{", b"\0\0\0\0\1x":
        with connect_socket(daemon.state_dir) as client_socket:
            client_socket.sendall(data)
    with pytest.raises(EdgeAsdError, match="Unknown command 'reboot'"):
        send_command(daemon.state_dir, {"command": "reboot"})
    assert get_pump_status(daemon)["health"]["ok"] and "Traceback" not in daemon.log_path.read_text()

    if os.geteuid() == 0:
        daemon.state_dir.chmod(0o755)
        os.chown(daemon.state_dir / SOCKET_NAME, 0, 4242)
        for group_id, is_denied in (4242, False), (4243, True):
            code = (
                f"import os, socket; os.setgroups([]); os.setgid({group_id}); os.setuid(4244); "
                f"socket.socket(socket.AF_UNIX).connect({SOCKET_NAME!r})"
            )
            result = subprocess.run([sys.executable, "-c", code], cwd=daemon.state_dir, capture_output=True)
            assert (b"PermissionError" in result.stderr) == is_denied == bool(result.returncode)


def test_server_limits_concurrent_clients_and_disconnects_them_on_shutdown(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "_MAX_CLIENTS", 1)
    handler, request = CommandHandler(LocalContext(Config(state_dir=tmp_path))), {"command": "events"}
    with ExitStack() as stack:
        with server.serve_commands(handler):
            with connect_socket(tmp_path), pytest.raises(EdgeAsdError, match="did not respond"):
                send_command(tmp_path, request, timeout_s=0.3)
            assert send_command(tmp_path, request, timeout_s=20).events == ()
            idle_socket = stack.enter_context(connect_socket(tmp_path))
        idle_socket.settimeout(20)
        with FramedConnection(idle_socket) as connection, pytest.raises(ConnectionError):
            connection.receive_message()
    assert not (tmp_path / SOCKET_NAME).exists()


def test_result_with_an_undecodable_file_name_survives_serialization():
    result = IngestResult("pump", 1, "added", None, problems=(os.fsdecode(b"G\xdcT.wav: is empty."),))
    fields = json.loads(json.dumps(serialize_result(result)))
    assert deserialize_result(requests.Calibrate(), fields) == result


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers()
    | st.text()
    | st.sampled_from(["normal", "fault"]),
    lambda children: st.lists(children, max_size=2),
    max_leaves=3,
)
ARGUMENT_NAMES = st.sampled_from(["as", "duration_s", "event_id", "name", "note", "files", "to"])


@given(
    st.sampled_from(list(requests.LOCAL_COMMANDS)) | JSON_VALUES,
    st.dictionaries(ARGUMENT_NAMES, JSON_VALUES, max_size=3),
)
def test_mqtt_request_parses_to_a_remote_command_or_a_short_error(name, arguments):
    try:
        request = requests.parse_request({"command": name, **arguments}, requests.REMOTE_COMMANDS)
    except EdgeAsdError as error:
        assert len(str(error)) < 600
    else:
        assert type(request) is requests.REMOTE_COMMANDS[name]
        assert 0 <= getattr(request, "duration_s", 0) <= requests.MAX_SHELVE_S


@given(st.lists(st.binary() | st.dictionaries(st.text(), st.text()), max_size=5))
def test_frames_round_trip(messages):
    sender_socket, receiver_socket = socket.socketpair()
    with (
        sender_socket,
        receiver_socket,
        FramedConnection(sender_socket) as sender,
        FramedConnection(receiver_socket) as receiver,
    ):
        for message in messages:
            sender.send_message(message)
        assert [receiver.receive_message() for _ in messages] == messages
