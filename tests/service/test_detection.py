"""Detection behaviour of the daemon: in-process replays, checked against the history."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest

from edge_asd.api import Listener
from edge_asd.audio import RATE_HZ
from edge_asd.audio.synthetic import Machine
from edge_asd.config.load import load_config
from edge_asd.daemon.replay import replay_recordings
from edge_asd.monitor import drift
from edge_asd.monitor.machine import MachineMonitor
from edge_asd.store.evidence import find_clip
from edge_asd.store.history import History
from edge_asd_calibration.file_summary import FileSummary
from tests.fixtures import pump
from tests.fixtures.daemon import write_audio


@pytest.fixture
def replay_audio(tmp_path, calibrated_state_dir):
    """A function that replays its arguments as one recording, and returns the events and health changes."""
    shutil.copytree(calibrated_state_dir / "banks", tmp_path / "banks")

    def replay_segments(*segments):
        replay_recordings(
            load_config(state_dir=tmp_path), [write_audio(tmp_path / "audio.wav", np.concatenate(segments))]
        )
        return History(tmp_path).list_events(), History(tmp_path).list_health_changes("machine")

    return replay_segments


def summarize_replayed_file(state_dir):
    """Return what `score` reports for the recording that `replay_audio` wrote."""
    summary = FileSummary(state_dir / "audio.wav")
    for window in Listener.load(state=state_dir).score_file(summary.path):
        summary.add_window(window)
    return summary


def read_bank_files(state_dir):
    return {path: path.read_bytes() for path in (state_dir / "banks").rglob("*") if path.is_file()}


def patch_scores(monkeypatch, transform):
    """Apply `transform` to every score before the monitor processes it."""
    process_window = MachineMonitor.process_window
    monkeypatch.setattr(
        MachineMonitor,
        "process_window",
        lambda self, window, now: process_window(self, replace(window, score=transform(window.score)), now),
    )


def inject_microphone_fault(audio, channel, fault_mode):
    audio = audio.copy()
    samples, other_samples = audio[:, channel], audio[:, 1 - channel]
    audio[:, channel] = {
        "zeros": 0,
        "constant": 0.3,
        "clipping": (samples * 300).clip(-1, 1),
        "copy": other_samples,
    }[fault_mode]
    return audio


def test_fault_is_one_event_with_evidence_and_health_stays_ok(
    replay_audio, normal_audio, faulty_audio, tmp_path
):
    (event,), (health,) = replay_audio(normal_audio, faulty_audio, normal_audio)
    start = health.time - 10
    assert (event.level, event.replay) == ("alarm", True)
    assert 60 <= event.start - start <= 75
    assert 120 + 30 <= event.end - start <= 120 + 60
    assert event.bands_hz
    clip = find_clip(tmp_path, event.id)
    assert clip.start < start + 60 < clip.start + clip.duration_s - 20
    assert health.ok
    assert "provisional threshold" in health.reason


@pytest.mark.parametrize("duration_s", [1, 3])
def test_noise_burst_opens_no_event(replay_audio, duration_s):
    events, health = replay_audio(
        pump.add_noise_bursts(pump.generate_running(120), [15.5, 55.9, 95.1], duration_s)
    )
    assert events == []
    assert [change.ok for change in health] == [True]


def test_passing_vehicle_opens_no_event(replay_audio, normal_audio):
    """The engine noise rises to the machine's level and decays within 20 s, at both microphones."""
    engine_noise = Machine(8).generate_audio(20) * np.hanning(20 * RATE_HZ) ** 2
    audio = normal_audio.copy()
    audio[15 * RATE_HZ : 35 * RATE_HZ] += np.stack([np.roll(engine_noise, 25), engine_noise], axis=1)
    events, _ = replay_audio(audio)
    assert events == []


def test_intermittent_fault_raises_alarm(replay_audio, normal_audio, faulty_audio):
    is_on = np.arange(len(normal_audio))[:, None] // (6 * RATE_HZ) % 2
    events, _ = replay_audio(normal_audio[: 20 * RATE_HZ], np.where(is_on, faulty_audio, normal_audio))
    assert [event.level for event in events] == ["alarm"]


def test_periodic_impacts_raise_alarm(replay_audio, normal_audio):
    impacts = np.zeros_like(normal_audio)
    for start in range(15 * RATE_HZ, len(normal_audio), 5 * RATE_HZ):
        impacts[start : start + 1600] = np.random.default_rng(0).normal(0, 0.2, (1600, 1)) * [1, 0.12]
    events, _ = replay_audio(normal_audio + impacts)
    assert [event.level for event in events] == ["alarm"]


@pytest.mark.parametrize(("far_gain", "expected_patterns"), [(0.12, ["recurring"]), (1, [])])
def test_recurring_knock_opens_event_unless_it_is_ambient(
    replay_audio, tmp_path, far_gain, expected_patterns
):
    audio, rng = pump.generate_running(120), np.random.default_rng(0)
    for start in range(15 * RATE_HZ, len(audio), 22 * RATE_HZ):
        audio[start : start + 3200] += rng.normal(0, 0.25, (3200, 1)) * [1, far_gain]
    events, _ = replay_audio(audio)
    assert [event.pattern for event in events] == expected_patterns
    assert all(event.description and event.peak_score >= 1 for event in events)
    assert [alarm.pattern for alarm in summarize_replayed_file(tmp_path).alarms] == expected_patterns


def test_fault_in_short_runs_is_one_event_with_running_peak(replay_audio, faulty_audio, tmp_path):
    stopped_audio = pump.generate_stopped(20)
    (event,), _ = replay_audio(*[stopped_audio, faulty_audio[: 24 * RATE_HZ]] * 6, stopped_audio)
    windows = Listener.load(state=tmp_path).score(faulty_audio, RATE_HZ)
    running_peak = max(window.score for window in windows)
    assert (event.level, event.end) == ("alarm", None)
    assert max(point.peak or 0 for point in History(tmp_path).get_trend("machine")) <= 1.1 * running_peak
    summary = summarize_replayed_file(tmp_path)
    assert len(summary.alarms) == 1
    assert summary.peak.score <= 1.1 * running_peak


def test_clipping_from_the_start_is_only_a_sensor_fault(replay_audio, normal_audio):
    events, health = replay_audio(inject_microphone_fault(normal_audio, 0, "clipping"))
    assert events == []
    assert "is clipping" in health[-1].reason


@pytest.mark.parametrize("coast_down_s", [0, 40])
def test_stop_changes_run_state_without_event_or_bank_update(replay_audio, tmp_path, coast_down_s):
    initial_files = read_bank_files(tmp_path)
    knots_s = [20, 20.1 + coast_down_s, 90, 105]
    level_db = np.interp(np.arange(160 * RATE_HZ) / RATE_HZ, knots_s, [0, -40, -40, 0])
    events, health = replay_audio(pump.generate_running(160, gain=10 ** (level_db / 20)))
    assert events == []
    assert [(change.ok, change.state) for change in health] == [
        (True, "running"),
        (True, "off"),
        (True, "running"),
    ]
    assert read_bank_files(tmp_path) == initial_files


def test_sustained_level_drop_raises_alarm(replay_audio):
    events, _ = replay_audio(
        pump.generate_running(90, gain=np.where(np.arange(90 * RATE_HZ) < 30 * RATE_HZ, 1, 0.4))
    )
    assert [event.level for event in events] == ["alarm"]


@pytest.mark.parametrize(
    ("fault_mode", "expected_text"),
    [("zeros", "is silent"), ("constant", "constant value"), ("clipping", "is clipping"), ("copy", "a copy")],
)
@pytest.mark.parametrize("channel", [0, 1])
def test_microphone_fault_degrades_health_and_only_close_clipping_opens_event(
    replay_audio, normal_audio, channel, fault_mode, expected_text
):
    events, health = replay_audio(
        normal_audio[: 15 * RATE_HZ],
        inject_microphone_fault(normal_audio[: 45 * RATE_HZ], channel, fault_mode),
        normal_audio[: 30 * RATE_HZ],
    )
    health_during_fault = [change for change in health if change.time < health[0].time + 50][-1]
    expected_events = [("clipping", "alarm")] if (channel, fault_mode) == (0, "clipping") else []
    assert [(event.pattern, event.level) for event in events] == expected_events
    assert health_during_fault.status == ("maintenance_required" if channel else "failure")
    assert expected_text in health_during_fault.reason
    assert f"channel {1 if fault_mode == 'copy' else channel}" in health_during_fault.reason
    assert health[-1].ok


@pytest.mark.parametrize("fault_mode", ["zeros", "copy"])
def test_fault_is_detected_without_far_microphone(replay_audio, normal_audio, faulty_audio, fault_mode):
    (event,), health = replay_audio(
        normal_audio[: 20 * RATE_HZ],
        inject_microphone_fault(np.concatenate([normal_audio, faulty_audio]), 1, fault_mode),
    )
    assert event.level == "alarm"
    assert event.start - health[0].time >= 70
    assert "only the close one is scored" in health[-1].reason


def test_open_close_input_is_sensor_fault_not_stop(replay_audio, normal_audio):
    audio = normal_audio.copy()
    audio[:, 0] = np.random.default_rng(0).normal(0, 1e-4, len(normal_audio))
    events, health = replay_audio(normal_audio[: 15 * RATE_HZ], audio[: 30 * RATE_HZ])
    assert events == []
    assert (health[-1].status, health[-1].state) == ("failure", "unknown")
    assert "close microphone (channel 0) is more than 30 dB below" in health[-1].reason


def test_intermittent_dropouts_open_no_event(replay_audio, normal_audio):
    audio = normal_audio.copy()
    for start in range(0, len(normal_audio), 7 * RATE_HZ):
        audio[start : start + RATE_HZ, 0] = 0
    events, health = replay_audio(normal_audio[: 15 * RATE_HZ], audio)
    assert events == []
    assert [change.status for change in health[-2:]] == ["out_of_specification", "failure"]


def test_nan_score_fails_health_and_keeps_alarm(replay_audio, normal_audio, faulty_audio, monkeypatch):
    """The alarm stays active, and the health status is failure, while the model returns NaN."""
    window_counter = itertools.count()
    patch_scores(monkeypatch, lambda score: np.nan if 30 < next(window_counter) <= 36 else score)
    (event,), health = replay_audio(faulty_audio[: 40 * RATE_HZ], normal_audio, normal_audio)
    assert [change.status for change in health] == ["ok", "failure", "ok"]
    assert "NaN" in health[1].reason
    assert event.end - health[2].time >= 30


def test_drift_is_reported_without_bank_update(replay_audio, normal_audio, tmp_path, monkeypatch):
    monkeypatch.setattr(drift, "INTERVAL_S", 5)
    patch_scores(monkeypatch, lambda _: 0.6)
    initial_files = read_bank_files(tmp_path)
    events, health = replay_audio(normal_audio)
    assert events == []
    assert health[-1].status == "maintenance_required"
    assert "drifted" in health[-1].reason
    assert read_bank_files(tmp_path) == initial_files
