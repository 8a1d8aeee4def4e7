"""The API of a real console, against the real daemon, a virtual card and a broker."""

import csv
import io
import os
import signal
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import soundfile

from edge_asd.messages import Alarm, Health, format_utc
from edge_asd.store.history import History, connect_database
from edge_asd_calibration.web.status import SharedValue, rank_attention
from edge_asd_calibration.web.users import ROLES
from tests.fixtures import pump
from tests.fixtures.broker import Broker, wait_until
from tests.fixtures.console import PASSWORD, ConsoleClient, add_users, start_console
from tests.fixtures.daemon import DaemonProcess
from tests.fixtures.history import DAY_S, fill_history
from tests.fixtures.sound_cards import VirtualSoundCards

NAME = "Feed <pump> & co"


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    """The calibrated "pump" on a card, and "old fan", which has 20 days of history and no card."""
    directory = tmp_path_factory.mktemp("plant")
    machines = [
        {"id": "pump", "device": "vmic", "far_channel": 1, "display_name": NAME},
        {"id": "old fan", "device": "missing"},
    ]
    with Broker(directory) as broker, VirtualSoundCards(directory) as cards:
        settings = {"mqtt": {"host": "127.0.0.1", "port": broker.port}, "web": {"url": "http://console.test"}}
        with DaemonProcess(directory, cards.env, machines=machines, **settings) as daemon:
            daemon.copy_bank(pump.calibrate_bank(tmp_path_factory.mktemp("bank")), "pump")
            fill_history(daemon.state_dir, "old fan", time.time(), 20, event_count=5, note="=Ölwechsel 50%")
            add_users(daemon.state_dir)
            card, subscriber, normal_audio = (
                cards.add_card("vmic"),
                broker.subscribe(),
                pump.generate_running(),
            )
            card.play_audio(normal_audio, speed=5, loop=True)
            daemon.start()
            with start_console(daemon.config_path) as url:
                clients = {role: ConsoleClient(url, role) for role in ROLES}
                wait_until(lambda: clients["viewer"].get_json("/api/machines/pump")["score"] is not None)
                yield SimpleNamespace(
                    url=url, daemon=daemon, card=card, subscriber=subscriber, audio=normal_audio, **clients
                )


def test_machines_are_listed_worst_first(plant):
    def list_attention():
        return [
            (item["id"], item["attention"]) for item in plant.viewer.get_json("/api/machines")["machines"]
        ]

    wait_until(lambda: list_attention() == [("old fan", "failure"), ("pump", "normal")])
    assert plant.viewer.get_json("/api/machines/pump")["display_name"] == NAME


@pytest.mark.parametrize(
    ("alarm_fields", "status", "expected"),
    [
        ({"active": True, "level": "alarm"}, "failure", "alarm"),
        ({"level": "warning"}, "failure", "failure"),
        ({"unacknowledged_event_id": "a"}, "ok", "unacknowledged"),
        ({"shelved_until": 1}, "ok", "shelved"),
        ({"shelved_until": 1}, "maintenance_required", "maintenance_required"),
        ({}, "ok", "off"),
    ],
)
def test_most_urgent_state_is_shown(alarm_fields, status, expected):
    alarm = Alarm(machine="a", time=0, **{"active": False} | alarm_fields)
    health = Health(machine="a", time=0, ok=status == "ok", status=status, reason="", state="off")
    assert rank_attention(alarm, health)[0] == expected


def test_concurrent_readers_share_one_status_query():
    calls = []
    shared = SharedValue(lambda: calls.append(time.sleep(0.05)), max_age_s=3600)
    with ThreadPoolExecutor(10) as executor:
        list(executor.map(lambda _: shared.get_value(), range(10)))
    assert len(calls) == 1


def test_browsers_share_one_live_stream(plant):
    def count_threads():
        return psutil.Process(plant.daemon.process.pid).num_threads()

    path = "/api/machines/pump/live"
    wait_until(lambda: not plant.viewer.get_json(path)["stale"])
    thread_count = count_threads()
    for client in (plant.operator, plant.engineer) * 5:
        live = client.get_json(path)
    wait_until(lambda: count_threads() <= thread_count + 1)
    expected_dbfs = 20 * np.log10(plant.audio.std(axis=0))
    np.testing.assert_allclose([level["rms_dbfs"] for level in live["levels"]], expected_dbfs, atol=3)
    assert [check["outcome"] for check in live["checks"]] == ["ok"] * 3

    def is_spectrum_in_normal_range():
        spectrum = plant.viewer.get_json(path)["spectrum"]
        level, low, high = (
            np.array(spectrum[f"{name}_db"]) for name in ("level", "normal_low", "normal_high")
        )
        return np.mean((low - 3 < level) & (level < high + 3)) > 0.9

    # The first spectra average less than 10 s of audio, and vary more than the calibration's.
    wait_until(is_spectrum_in_normal_range)


def test_trend_zooms_from_weeks_to_minutes(plant):
    path, now = "/api/machines/old%20fan/trend", time.time()
    weeks = plant.viewer.get_json(path, since=format_utc(now - 30 * DAY_S), points=200)
    assert 100 < len(weeks["scores"]["mean"]) <= 221 and len(weeks["events"]) == 5
    assert 20 <= len(weeks["stops"]) <= 21 and len(weeks["health"]["failure"]) >= 3
    minutes = plant.viewer.get_json(path, since=format_utc(now - 3600), until=format_utc(now - 3300))
    assert set(minutes["scores"]["span_s"]) == {1} and len(minutes["scores"]["time"]) in (300, 301)


@pytest.mark.parametrize(
    ("filters", "expected_total", "expected_indices"),
    [
        ({"limit": 2, "offset": 1}, 5, [3, 2]),
        ({"level": "warning"}, 2, [3, 1]),
        ({"search": "ÖLwechsel 50%", "mark": "none", "status": "unresolved", "limit": 1}, 5, [4]),
        ({"search": "payload_"}, 0, []),
        ({"search": "peak_score"}, 0, []),
        ({"status": "open"}, 0, []),
    ],
)
def test_event_filters(plant, filters, expected_total, expected_indices):
    page = plant.viewer.get_json("/api/events", machine="old fan", **filters)
    assert page["total"] == expected_total
    assert [event["id"] for event in page["events"]] == [f"{index}-old fan" for index in expected_indices]


def test_csv_equals_that_of_the_command_line(plant):
    expected = plant.daemon.run_command("export", "events", "--machine", "old fan").stdout
    content = plant.viewer.get("/api/export/events.csv", params={"machine": "old fan"}).content.decode()
    assert content.splitlines() == expected.splitlines() and "'=Ölwechsel" in content


@pytest.mark.parametrize(
    ("filters", "expected_indices"),
    [
        ({"level": "warning"}, [1, 3]),
        ({"search": "2-old", "mark": "none"}, [2]),
        ({"mark": "fault"}, []),
        ({"status": "resolved"}, []),
    ],
)
def test_event_csv_applies_the_filters_of_the_list(plant, filters, expected_indices):
    response = plant.viewer.get("/api/export/events.csv", params={"machine": "old fan", **filters})
    assert response.status_code == 200
    event_ids = [row["id"] for row in csv.DictReader(io.StringIO(response.content.decode()))]
    assert event_ids == [f"{index}-old fan" for index in expected_indices]
    assert plant.viewer.get("/api/export/actions.csv", params=filters).status_code == 422


def test_event_is_reviewed_from_its_mqtt_link(plant):
    operator = plant.operator
    plant.card.play_audio(pump.generate_faulty(), speed=15, loop=True)
    message = plant.subscriber.wait_for_payload("pump/event", active=True)
    plant.card.wait_for_playback(15)
    path = f"/api/events/{message['id']}"
    peak_score = operator.get_json(path)["event"]["peak_score"]
    # The stored peak is that of the event's last change. Lower it, in case the peak has not risen since.
    with closing(connect_database(History(plant.daemon.state_dir).path, 10)) as db:
        db.execute("UPDATE events SET payload = json_set(payload, '$.peak_score', 1) WHERE ended IS NULL")
    wait_until(
        lambda: any(
            event["peak_score"] >= peak_score
            for event in operator.get_json("/api/events", machine="pump", status="open")["events"]
        )
    )
    plant.card.play_audio(plant.audio, speed=5, loop=True)
    assert message["url"] == f"http://console.test/events/{message['id']}"
    wait_until(lambda: operator.get_json(path)["clip"])
    comparison = operator.get_json(f"{path}/comparison")
    assert comparison["normal"]["audio_uri"].startswith("data:audio/mpeg") and comparison["bands"]
    assert soundfile.info(io.BytesIO(operator.get(f"{path}/clip?format=wav").content)).channels == 2

    operator.post_json(f"{path}/acknowledge")
    plant.subscriber.wait_for_payload("pump/event", acknowledged_by="operator (web)")
    assert operator.post(f"{path}/resolve", json={"by": "someone else"}).status_code == 422
    operator.post_json(f"{path}/resolve", cause="<b>bearing</b>", action="replaced")
    job = operator.wait_for_job(operator.post_json(f"{path}/mark", verdict="fault", name="worn"))
    assert job["result"]["calibration"]["faults"] == ["worn"] and operator.get_json(path)["can_undo"]
    assert operator.wait_for_job(operator.post_json("/api/machines/pump/undo"))["state"] == "succeeded"
    details = operator.get_json(path)
    assert (details["event"]["mark"], details["event"]["root_cause"]) == (None, "<b>bearing</b>")
    assert [(action["command"], action["by"]) for action in details["actions"]] == [
        (command, "operator (web)") for command in ("acknowledge", "resolve", "mark", "unmark")
    ]
    assert operator.get_json("/api/machines/pump/trend")["repairs"][0]["id"] == message["id"]


def test_calibration_outlives_its_session_and_can_be_cancelled(plant):
    path, engineer = "/api/machines/pump", plant.engineer
    version = engineer.get_json(f"{path}/bank")["versions"][-1]["version"]
    job = engineer.post_json(f"{path}/calibrate", minutes=600)
    assert engineer.post(f"{path}/calibrate", json={"minutes": 1}).status_code == 409
    wait_until(lambda: engineer.get_json("/api/jobs")[0]["completed_s"])
    engineer.delete(f"/api/jobs/{job['id']}")
    assert engineer.wait_for_job(job)["state"] == "cancelled"

    plant.card.play_audio(plant.audio, speed=15, loop=True)
    with ConsoleClient(plant.url, "engineer") as client:
        job = client.post_json(f"{path}/calibrate", minutes=0.7, name="slow")
        client.delete("/api/session")
    assert engineer.wait_for_job(job)["result"]["version"] == version + 1
    plant.card.play_audio(plant.audio, speed=2, loop=True)
    bank = engineer.get_json(f"{path}/bank")
    assert bank["modes"] == {"slow": 42}
    recording = next(item for item in bank["recordings"] if item["kind"] == "normal")
    span = {"reference": recording["id"], "start_s": 20, "end_s": 40}
    assert engineer.get_json(f"{path}/recordings/{span['reference']}/excerpt")["duration_s"] == 10
    assert engineer.wait_for_job(engineer.post_json(f"{path}/segments", keep=False, **span))["result"]
    (dropped,) = [
        item for item in engineer.get_json(f"{path}/bank")["segments"] if item["kind"] == "excluded"
    ]
    assert dropped.items() >= (span | {"kept": False}).items()
    assert [(action["command"], action["by"]) for action in engineer.get_json("/api/actions", limit=2)] == [
        ("exclude", "engineer (web)"),
        ("calibrate", "engineer (web)"),
    ]
    assert zipfile.ZipFile(io.BytesIO(engineer.get("/api/backup?machine=pump").content)).testzip() is None


def test_hung_daemon_never_looks_normal(plant):
    plant.daemon.process.send_signal(signal.SIGSTOP)
    try:
        machine = wait_until(lambda: (item := plant.viewer.get_json("/api/machines/pump"))["stale"] and item)
    finally:
        plant.daemon.process.send_signal(signal.SIGCONT)
    assert (machine["attention"], machine["score"], machine["display_name"]) == ("no_data", None, NAME)
    wait_until(lambda: not plant.viewer.get_json("/api/machines/pump")["stale"])


def test_schemathesis_finds_no_server_error(plant, tmp_path):
    """It mostly targets "old fan", whose commands fail early because it has neither a bank nor audio."""
    plant.card.stop()
    client = ConsoleClient(plant.url, "engineer", PASSWORD)
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.machine_id" = "old fan"\n"path.event_id" = "0-old fan"\n'
    )
    cookie = "; ".join(f"{name}={value}" for name, value in client.cookies.items())
    command = [
        *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
        *("run", f"{plant.url}/api/openapi.json", "--seed", "1", "--phases", "fuzzing"),
        *("--max-examples", os.environ.get("EDGE_ASD_API_EXAMPLES", "10")),
        *("--checks", "not_a_server_error,response_schema_conformance,status_code_conformance"),
        *("--header", f"Cookie: {cookie}", "--header", f"X-CSRF-Token: {client.headers['X-CSRF-Token']}"),
        *("--exclude-operation-id", "sign_out"),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert client.get("/api/session").status_code == 200  # Otherwise, it has tested only the 401 response.
