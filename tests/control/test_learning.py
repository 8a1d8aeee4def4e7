"""Marks on events, and known faults."""

import time

import numpy as np
import pytest

from edge_asd.audio import RATE_HZ
from edge_asd.audio.synthetic import MACHINE_RMS, Machine, generate_fault, simulate_two_microphones
from edge_asd.config.load import load_config
from edge_asd.config.schema import DEFAULT_MACHINE
from edge_asd.control.alarm_commands import build_state_key
from edge_asd.daemon.replay import replay_recordings
from edge_asd.monitor.machine import MachineMonitor
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.store.evidence import find_clip
from edge_asd.store.history import History
from edge_asd.store.history_writer import HistoryWriter
from tests.fixtures.pump import generate_running, generate_stopped


def generate_anomaly(duration_s, seed, kind="bearing", gain=1.0):
    """Return the pump with a fault. Every seed uses a different segment of the same fault signal."""
    fault = generate_fault(kind, 120)[seed * 10 * RATE_HZ :][: duration_s * RATE_HZ]
    source = Machine(3).generate_audio(duration_s, seed) + gain * MACHINE_RMS * fault
    return simulate_two_microphones(source, 20, seed)


@pytest.fixture
def event_id(cli):
    audio = np.concatenate([generate_running(20, seed=5), generate_anomaly(35, 1)])
    replay_recordings(load_config(state_dir=cli.state_dir), [cli.write_audio("shift.wav", audio)])
    (event,) = cli.run_json("events")
    return event["id"]


@pytest.fixture
def subthreshold_gain(cli):
    """A fault gain at which the score is just below the threshold."""
    gains = 0.7 ** np.arange(6, 30)
    return next(gain for gain in gains if max(cli.compute_scores(generate_anomaly(12, 1, gain=gain))) < 0.9)


def test_normal_mark_suppresses_the_same_anomaly_until_undone(cli, event_id):
    same_anomaly, other_anomaly = generate_anomaly(30, 6), generate_anomaly(15, 7, "leak")
    assert cli.store.read_current_version().number == 2
    scores_before = cli.compute_scores(same_anomaly)
    result = cli.run_json("mark", "normal", "--note", "new\nnozzle <i>")
    assert (result["event_id"], result["version"]) == (event_id, 3)
    assert max(cli.compute_scores(same_anomaly)) < 1 < min(scores_before)
    assert min(cli.compute_scores(other_anomaly)) > 1
    event = History(cli.state_dir).get_event(event_id)
    assert (event.mark, event.note) == ("normal", "new\nnozzle <i>")
    assert cli.run_json("mark", "normal", event_id)["version"] == 3

    cli.run("bank", "undo")
    assert cli.compute_scores(same_anomaly) == scores_before
    assert History(cli.state_dir).get_event(event_id).mark is None


def replay_audio(cli, *parts):
    replay_recordings(
        load_config(state_dir=cli.state_dir), [cli.write_audio("shift.wav", np.concatenate(parts))]
    )


def test_normal_mark_learns_the_whole_event_without_its_stop(cli):
    parts = generate_anomaly(45, 1), generate_stopped(15), generate_anomaly(45, 2, "leak")
    replay_audio(cli, generate_running(20, seed=5), *parts)
    assert len(cli.run_json("events")) == 1
    assert cli.run_json("mark", "normal")["would_alarm_again"] is False
    assert all(max(cli.compute_scores(generate_anomaly(12, 8, kind))) < 1 for kind in ("bearing", "leak"))
    assert all(window["off"] for window in cli.score_windows(generate_stopped(12, seed=7)))
    assert cli.store.read_current_version().recordings[-1].excluded


def test_normal_mark_warns_if_the_event_is_too_varied_to_learn(cli):
    time_s = np.arange(70 * RATE_HZ) / RATE_HZ
    siren = 3 * MACHINE_RMS * np.sin(2 * np.pi * np.cumsum(300 * 1.8 ** (time_s // 14)) / RATE_HZ)
    replay_audio(cli, simulate_two_microphones(Machine(3).generate_audio(70, 1) + siren, 20, 1))
    assert "would probably alarm again" in cli.run("mark", "normal").stdout


def test_recalibration_keeps_marks_and_notes_in_the_history(cli, event_id):
    def read_mark():
        event = History(cli.state_dir).get_event(event_id)
        return event.mark, event.note

    cli.run("mark", "normal", "--note", "first")
    cli.run("mark", "normal", "--note", "new nozzle")
    cli.calibrate("normal", generate_running(60), "--replace")
    assert read_mark() == ("normal", "new nozzle")
    cli.run("bank", "undo")
    assert read_mark() == ("normal", "new nozzle")
    cli.run("bank", "undo")
    assert read_mark() == (None, "new nozzle")


def test_event_becomes_a_named_fault_without_its_pre_roll(cli, event_id):
    cli.run("calibrate", "fault", "--event", event_id, "--name", "worn bearing")
    assert 20 <= cli.store.read_current_version().recordings[-1].duration_s <= 30
    assert {window["resembles"] for window in cli.score_windows(generate_anomaly(15, 6))} == {"worn bearing"}
    normal_windows = cli.score_windows(generate_running(30))
    assert not any(window["resembles"] or window["score"] >= 1 for window in normal_windows)
    assert "fault" in cli.run("events").stdout
    assert "known fault" in cli.run("mark", "normal", event_id, status=1).stderr


def test_fault_mark_learns_the_occurrence_of_a_recurring_event(cli):
    audio, rng = generate_running(135, seed=5), np.random.default_rng(0)
    for start in range(15 * RATE_HZ, len(audio), 25 * RATE_HZ):
        audio[start : start + 3200] += rng.normal(0, 0.25, (3200, 1)) * [1, 0.12]
    replay_audio(cli, audio)
    (event,) = cli.run_json("events")
    assert event["pattern"] == "recurring"
    result = cli.run_json("mark", "fault", "--name", "knock")
    assert result["new_sound"]["before"]["score"] >= event["peak_score"] / 2
    assert cli.store.read_current_version().recordings[-1].duration_s <= 20
    assert not any(window["resembles"] for window in cli.score_windows(generate_running(60, seed=8)))
    assert cli.run_json("mark", "fault", "--name", "knock")["version"] == result["version"]


def test_fault_mark_omits_normal_audio_after_a_brief_event(cli):
    audio, rng, knock_times_s = generate_running(85, seed=5), np.random.default_rng(0), [20, 27]
    for start in np.multiply(knock_times_s, RATE_HZ):
        audio[start : start + 3200] += rng.normal(0, 0.25, (3200, 1)) * [1, 0.12]
    options = cli.write_config(storage={"evidence_after_s": 30})
    replay_recordings(load_config(options[1], state_dir=cli.state_dir), [cli.write_audio("shift.wav", audio)])
    (event,) = cli.run_json("events")
    assert event["pattern"] == "sustained"
    cli.run("mark", "fault", *options)
    assert not any(window["resembles"] for window in cli.score_windows(generate_running(60, seed=8)))
    # A window lasts 10 s, and the clip is trimmed to 1 s before the first knock.
    assert cli.store.read_current_version().recordings[-1].duration_s <= np.ptp(knock_times_s) + 11


def test_fault_mark_learns_the_occurrence_that_escalated_a_warning(cli):
    audio, rng = generate_running(135, seed=5), np.random.default_rng(0)
    for start in range(15 * RATE_HZ, len(audio), 25 * RATE_HZ):
        audio[start : start + 3200] += rng.normal(0, 0.25, (3200, 1)) * [1, 0.12]
    options = cli.write_config(alarm={"off_delay_s": 200})  # The warning outlasts four occurrences.
    config = load_config(options[1], state_dir=cli.state_dir)
    now = Timestamp(time.time(), 0)
    monitor = MachineMonitor(config.machines[0], None, now)
    monitor.events.update_level("warning", None, False, config.machines[0].alarm.on_delay_s, now)
    with HistoryWriter(cli.state_dir, config.storage) as writer:
        writer.save_value(build_state_key(DEFAULT_MACHINE, replay=True), monitor.dump_state(now))
    replay_recordings(config, [cli.write_audio("shift.wav", audio)])
    (event,) = cli.run_json("events")
    assert (event["pattern"], event["level"]) == ("sustained", "alarm")
    cli.run("mark", "fault", *options)
    assert not any(window["resembles"] for window in cli.score_windows(generate_running(60, seed=8)))
    assert cli.store.read_current_version().recordings[-1].duration_s <= 20


def test_normal_mark_can_be_changed_to_fault(cli, event_id):
    cli.run("mark", "normal")
    cli.run("mark", "fault")
    recordings = cli.store.read_current_version().recordings
    assert [recording.kind for recording in recordings if recording.event] == ["fault"]
    assert min(cli.compute_scores(generate_anomaly(15, 6))) > 1


def test_subthreshold_fault_is_learned_from_files(cli, subthreshold_gain):
    recurrence = generate_anomaly(20, 6, gain=subthreshold_gain)
    median_before = np.median(cli.compute_scores(recurrence))
    path = cli.write_audio("fault.wav", generate_anomaly(50, 1, gain=subthreshold_gain))
    summaries = cli.run_json("calibrate", "fault", path)["new_sound"]
    assert summaries["before"]["score"] < 1 and summaries["after"]["score"] > summaries["before"]["score"]
    assert median_before < 1 < np.median(cli.compute_scores(recurrence))
    assert max(cli.compute_scores(generate_running(30))) < 1


def test_subthreshold_fault_with_one_short_example_cannot_be_masked(cli, subthreshold_gain):
    cli.calibrate("fault", generate_anomaly(10, 1, gain=subthreshold_gain))
    audio = np.concatenate([generate_running(60), generate_anomaly(40, 6, gain=2 * subthreshold_gain)])
    assert "the new audio resembles it" in cli.calibrate("normal", audio, status=1).stderr
    cli.calibrate("normal", generate_anomaly(30, 6, "tone"))


def test_known_fault_is_rejected_as_the_noise_reference(cli):
    cli.calibrate("fault", generate_anomaly(20, 6))
    assert "stopped machine" in cli.calibrate("noise", generate_anomaly(20, 2), status=1).stderr


@pytest.mark.parametrize("command_name", ["mark", "calibrate"])
def test_change_that_masks_a_known_fault_is_rejected(cli, event_id, command_name):
    cli.calibrate("fault", generate_anomaly(20, 6), "--name", "worn")
    bank_files, command = cli.read_bank_files(), [command_name, "normal"]
    if command_name == "calibrate":
        command.append(cli.write_audio("anomaly.wav", generate_anomaly(60, 2)))
    assert "would mask the known fault 'worn'" in cli.run(*command, status=1).stderr
    assert cli.read_bank_files() == bank_files and History(cli.state_dir).get_event(event_id).mark is None

    cli.calibrate("normal", generate_running(20, seed=8))
    cli.run("bank", "forget", "worn")
    cli.run(*command)


def test_exported_fault_is_detected_on_another_machine(cli):
    cli.calibrate("fault", generate_anomaly(30, 1), "--name", "worn")
    cli.calibrate("fault", generate_anomaly(12, 2, "leak"), "--name", "leak")
    cli.run("bank", "export", export_path := cli.directory / "worn.zip", "--fault", "worn")

    other_cli, anomaly = cli.with_state("other"), 0.7 * generate_anomaly(15, 6)
    assert "not calibrated" in other_cli.run("bank", "import", export_path, status=1).stderr
    other_cli.calibrate("normal", 0.7 * generate_running(90, seed=11))
    scores_before = other_cli.compute_scores(anomaly)
    result = other_cli.run_json("bank", "import", export_path)
    assert result["calibration"]["faults"] == ["worn"] and result["calibration"]["normal_s"] == 90
    assert {window["resembles"] for window in other_cli.score_windows(anomaly)} == {"worn"}
    assert max(other_cli.compute_scores(0.7 * generate_running(30))) < 1
    assert other_cli.run_json("bank", "import", export_path)["version"] == result["version"]

    other_cli.run("bank", "forget", "worn")
    assert other_cli.compute_scores(anomaly) == scores_before
    assert len(other_cli.store.read_current_version().recordings) == 1


def test_invalid_mark_is_rejected_with_its_cause(cli, event_id):
    assert "no event 17" in cli.run("mark", "normal", 17, status=1).stderr
    options = cli.write_config(machines=[{"id": "a"}, {"id": "b"}])
    assert "--machine" in cli.run("mark", "normal", *options, status=78).stderr
    stderr = cli.run("mark", "fault", "--name", "a\x1b[2J", status=1).stderr
    assert "printable" in stderr and r"'a\x1b[2J'" in stderr
    find_clip(cli.state_dir, event_id).path.unlink()
    assert "has no clip" in cli.run("mark", "fault", status=1).stderr
    assert cli.store.read_current_version().number == 2


def test_event_id_selects_the_machine_and_marks_record_their_user(cli, event_id, monkeypatch):
    options = cli.write_config(machines=[{"id": "other"}, {"id": cli.store.machine_id, "close_channel": 1}])
    history = History(cli.state_dir)
    monkeypatch.setenv("SUDO_USER", "alice")
    cli.run("mark", "fault", event_id, "--note", "outer race", "--by", "Bob", *options)
    event = history.get_event(event_id)
    assert (event.mark, event.marked_by) == ("fault", "Bob (alice)") and event.marked_at
    cli.run("bank", "forget", event_id, *options)
    event = history.get_event(event_id)
    assert (event.mark, event.note, event.marked_by) == (None, "outer race", "alice")
    cli.run("calibrate", "fault", "--event", event_id, *options)
    assert [action.command for action in history.list_actions()] == ["mark", "unmark", "mark"]
