"""A state directory, a bank export and a model that release 0.1.0 (commit ae15d33) wrote must still open.

format-1.tar.xz was written by running generate_format_1.py with that release, on seeded synthetic audio:

state/         four bank versions (noise, normal, a fault, a marked event) with their audio and fit cache;
               the history of a daemon run that ended with a closed event and an open, acknowledged one;
               an evidence clip of both events
bank.zip       `bank export` of the last version
model/         a one-layer network, exported by edge_asd_export
expected.json  what that release read from these files, and its scores of probe.flac

Never regenerate it with later code. A new format gets an additional archive.
"""

import json
import subprocess
from pathlib import Path

import pytest

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import read
from edge_asd.config.load import load_config
from edge_asd.daemon.core import AudioChunk, Daemon
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.store.banks import BankStore
from edge_asd.store.evidence import find_clip
from edge_asd.store.history import History
from edge_asd.store.reference_audio import build_references, verify_recording
from edge_asd.store.versions import filter_by_kind
from tests.fixtures.broker import wait_until
from tests.fixtures.recordings import parse_json_lines, run_edge_asd

ARCHIVE_PATH = Path(__file__).with_name("format-1.tar.xz")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    subprocess.run(["tar", "--no-same-owner", "-xf", ARCHIVE_PATH, "-C", tmp_path], check=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def expected(working_directory):
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def store():
    return BankStore(Path("state"), "pump")


def run_command(*arguments):
    return parse_json_lines(run_edge_asd(*arguments, "--config", "config.yaml", "--json"))


def assert_contains(actual, expected):
    """Compare JSON values. `actual` may have additional keys, as later releases can add fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_same_verdicts(windows, expected_windows):
    assert len(expected_windows) > 0
    for window, expected_window in zip(windows, expected_windows, strict=True):
        # A bank is refitted from its audio, so the scores follow the current detector.
        assert (window["score"] >= 1) == (expected_window["score"] >= 1)
        assert (window["off"], window["resembles"]) == (expected_window["off"], expected_window["resembles"])


def test_all_bank_versions_and_recordings_are_readable(store, expected):
    assert_contains(run_command("bank", "list"), [expected["bank_list"]])
    assert [version.number for version in store.list_versions()] == [1, 2, 3, 4]
    recordings = store.read_current_version().recordings
    assert [recording.label for recording in recordings] == ["night", "full load", "worn", "leak"]
    for recording, reference in zip(recordings, build_references(store, recordings), strict=True):
        assert sum(map(len, reference.blocks())) == round(recording.duration_s * RATE_HZ)


def test_fit_cache_provides_its_summary_and_bank_gives_the_same_verdicts(store, expected):
    assert store.read_fit_summary(store.read_current_version()) == expected["fit_summary"]
    assert_same_verdicts(run_command("score", "probe.flac"), expected["scores"])


def test_history_and_evidence_clips_are_readable(expected):
    (events,) = run_command("events")
    assert_contains(events, expected["events"])
    closed_event, open_event = events
    assert (closed_event["mark"], closed_event["note"]) == ("fault", "seal replaced")
    assert closed_event["end"] is not None and open_event["end"] is None

    history = History(Path("state"))
    health_changes = [health.model_dump(mode="json") for health in history.list_health_changes("pump")]
    assert_contains(health_changes, expected["health"])
    assert_contains(history.get_trend("pump"), expected["trend"])
    for event in events:
        clip = find_clip(Path("state"), event["id"])
        assert [clip.start, clip.duration_s] == expected["clips"][event["id"]]
        assert len(read(clip.path)) == clip.duration_s * RATE_HZ


def test_stored_mark_can_be_undone_and_stored_clip_can_be_learned(store, expected):
    history, event_id = History(Path("state")), expected["events"][0]["id"]
    marked_recordings = store.read_current_version().recordings
    run_command("bank", "undo")
    assert store.read_current_version().recordings == store.read_version(3).recordings
    assert history.get_event(event_id).mark is None
    run_command("mark", "fault", event_id, "--name", "leak")
    assert history.get_event(event_id).mark == "fault"
    relearned, original = store.read_current_version().recordings[-1], marked_recordings[-1]
    assert (relearned.event, relearned.duration_s) == (original.event, original.duration_s)


def test_daemon_resumes_the_open_event_and_clears_it(store, expected):
    elapsed_s = 60

    def get_time():
        return Timestamp(expected["end_time"] + elapsed_s, elapsed_s)

    (normal_recording,) = filter_by_kind(store.read_current_version().recordings, "normal")
    normal_audio = read(verify_recording(store, normal_recording))[: 30 * RATE_HZ]
    with Daemon(load_config(Path("config.yaml")), get_time) as daemon:
        alarm = daemon.get_status()["machines"]["pump"]["alarm"]
        assert alarm["active"] and alarm["acknowledged"]
        assert (alarm["event_id"], alarm["count"]) == (
            expected["alarm"]["event_id"],
            expected["alarm"]["count"],
        )
        daemon.load_model_and_banks()
        wait_until(lambda: daemon.get_bank("pump"), 120)
        for chunk in normal_audio.reshape(-1, RATE_HZ, 1):
            elapsed_s += 1
            daemon.process_chunks([AudioChunk("pump", chunk, get_time())])
        status = daemon.get_status()["machines"]["pump"]
    assert status["bank"] == 4 and not status["alarm"]["active"]
    events = History(Path("state")).list_events()
    assert [event.id for event in events] == [event["id"] for event in expected["events"]]
    assert events[-1].end is not None


def test_bank_export_restores_the_same_recordings_and_verdicts(store, expected):
    run_command("bank", "import", "bank.zip", "--state", "restored")
    restored_version = BankStore(Path("restored"), "pump").read_current_version()
    assert restored_version.recordings == store.read_current_version().recordings
    assert_same_verdicts(run_command("score", "probe.flac", "--state", "restored"), expected["scores"])


def test_exported_model_loads_and_gives_the_same_verdicts(expected):
    windows = run_command("score", "probe.flac", "--model", "model")
    assert_same_verdicts(windows, expected["exported_model_scores"])
