import json

import numpy as np
import pytest

from edge_asd.audio import RATE_HZ
from tests.fixtures.daemon import write_audio


def test_replay_matches_score_command_and_delivers_before_exit(
    daemon, subscriber, normal_audio, faulty_audio, tmp_path
):
    audio_path = write_audio(
        tmp_path / "day.wav", np.concatenate([normal_audio[: 20 * RATE_HZ], faulty_audio, normal_audio])
    )
    daemon.run_command("run", "--publish", "--input", audio_path)
    subscriber.wait_for_payload("/online", online=False)
    alarms = subscriber.get_payloads("/alarm")
    assert [alarm["active"] for alarm in alarms if alarm["level"] != "warning"] == [False, True, False]
    assert all(json.loads(message.payload)["replay"] for message in subscriber.messages)

    published = subscriber.get_payloads("/score")
    windows = [
        json.loads(line) for line in daemon.run_command("score", audio_path, "--json").stdout.splitlines()
    ]
    assert [payload["alarm"] for payload in published] == [window["alarm"] for window in windows]
    assert np.allclose(
        [payload["score"] for payload in published], [window["score"] for window in windows], 1e-3, 2e-3
    )
    assert set(np.diff([point.time for point in daemon.history.get_trend("pump")])) == {1}


def test_invalid_files_are_reported_and_skipped(daemon, subscriber, normal_audio, faulty_audio, tmp_path):
    (directory := tmp_path / "recordings").mkdir()
    (directory / "1-empty.wav").touch()
    write_audio(directory / "2-short.wav", normal_audio[:RATE_HZ])
    write_audio(directory / "3-mono.wav", normal_audio[:, 0])
    result = daemon.run_command(
        "run",
        "--publish",
        "--input",
        directory,
        tmp_path / "4-missing.wav",
        write_audio(tmp_path / "5.wav", faulty_audio),
        check=False,
    )
    assert result.returncode == 1
    errors = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    for error, expected_text in zip(
        errors,
        ["1-empty.wav: is empty", "2-short.wav: is too short", "3-mono.wav: has 1 channel", "4-missing"],
        strict=True,
    ):
        assert expected_text in error
    subscriber.wait_for_payload("/alarm", active=True)


def test_replay_without_bank_fails(daemon, subscriber, normal_audio, tmp_path):
    daemon.write_config(machines=[{"id": "new"}])
    result = daemon.run_command(
        "run", "--publish", "--input", write_audio(tmp_path / "normal.wav", normal_audio), check=False
    )
    assert result.returncode == 1
    assert "not calibrated" in result.stderr
    subscriber.wait_for_payload("/health", ok=False, reason="not calibrated")


def test_replayed_alarm_persists_across_replays_but_not_into_live_run(
    daemon, subscriber, faulty_audio, tmp_path
):
    audio_path = write_audio(tmp_path / "faulty.wav", faulty_audio[: 30 * RATE_HZ])
    for _ in range(2):
        daemon.run_command("run", "--publish", "--input", audio_path)
    (event,) = daemon.history.list_events()
    assert event.end is None
    assert len(daemon.history.get_trend("pump")) == 2 * 21  # The replays do not overlap in time.
    last_score_time = daemon.history.get_trend("pump")[-1].time

    daemon.start()
    assert not subscriber.wait_for_payload("/alarm", replay=False)["active"]
    assert daemon.history.get_event(event.id).end == pytest.approx(last_score_time, abs=1)

    # A command on the replayed event is stored, and is not published on the live topics.
    daemon.run_command("acknowledge", event.id)
    daemon.run_command("test-alarm")
    subscriber.wait_for_payload("/event", test=True)
    assert daemon.history.get_event(event.id).acknowledged
    assert "acknowledged" not in [payload["change"] for payload in subscriber.get_payloads("/event")]


def test_resolved_replay_event_ends_with_the_recording(daemon, faulty_audio, tmp_path):
    audio_path = write_audio(tmp_path / "faulty.wav", faulty_audio[: 30 * RATE_HZ])
    daemon.run_command("run", "--input", audio_path)
    (event,) = daemon.history.list_events()
    assert "by its id" in daemon.run_command("acknowledge", check=False).stderr
    assert "publishes" not in daemon.run_command("resolve", event.id).stdout
    last_score_time = daemon.history.get_trend("pump")[-1].time
    assert daemon.history.get_event(event.id).end == pytest.approx(last_score_time, abs=1)
