import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import soxr

from edge_asd.audio import RATE_HZ, synthetic
from edge_asd.config.schema import Config
from edge_asd.daemon.replay import replay_recordings
from edge_asd.store.history import History
from edge_asd.utils import parallel
from tests.fixtures.daemon import EDGE_ASD_COMMAND


@pytest.fixture
def scorer(cli, site):
    def run_score(*arguments, status=0):
        result = cli("score", "--json", "--state", site.state, *arguments, status=status)
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    return run_score


def get_column(windows, key):
    return [window[key] for window in windows]


def test_json_has_one_line_per_window_and_alarm_follows_on_delay(scorer, site):
    windows, errors = scorer(site.fault)
    assert (get_column(windows, "start_s"), errors) == (list(range(41)), "")
    assert set(get_column(windows, "file")) == {str(site.fault)}
    first_high_index = next(index for index, window in enumerate(windows) if window["score"] >= 1)
    assert 5 < first_high_index <= 15
    assert get_column(windows, "alarm").index(True) == first_high_index + 15
    assert windows[-1]["bands_hz"]


def test_scores_match_daemon_replay(scorer, site, tmp_path):
    state = shutil.copytree(site.state, tmp_path / "state")
    replay_recordings(Config(state_dir=state), [site.fault])
    windows, trend = scorer(site.fault)[0], History(state).get_trend("machine")
    assert [point.mean for point in trend] == pytest.approx(get_column(windows, "score"), abs=2e-3)
    [event] = History(state).list_events()
    assert event.level == "alarm"


def test_files_are_scored_independently_for_any_core_count(scorer, site, monkeypatch):
    expected = scorer(site.fault)[0] + scorer(site.normal)[0]
    monkeypatch.setattr(parallel, "WORKER_START_DELAY_S", 0)
    for cores in ({0}, {0, 1}):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: cores)
        assert scorer(site.fault, site.normal)[0] == expected
    assert not any(get_column(expected[41:], "alarm"))


def test_scoring_does_not_modify_state(scorer, site):
    def get_mtimes():
        return {path: path.stat().st_mtime_ns for path in site.state.rglob("*")}

    before = get_mtimes()
    scorer(site.fault)
    assert get_mtimes() == before


def test_config_sets_on_delay(scorer, site, tmp_path):
    (tmp_path / "c.yaml").write_text("alarm: {on_delay_s: 0}")
    windows, _ = scorer(site.fault, "--config", tmp_path / "c.yaml")
    assert get_column(windows, "alarm").index(True) == [window["score"] >= 1 for window in windows].index(
        True
    )


@pytest.mark.parametrize(("rate_hz", "name"), [(44_100, "Prüfung 泵.FLAC"), (48_000, "a.WAV")])
def test_scores_are_invariant_to_sample_rate_and_extra_channels(scorer, site, tmp_path, rate_hz, name):
    audio = soxr.resample(site.audio["normal"], RATE_HZ, rate_hz)
    soundfile.write(tmp_path / name, np.c_[audio, np.ones(len(audio))], rate_hz, "PCM_24")
    expected = get_column(scorer(site.normal)[0], "score")
    assert get_column(scorer(tmp_path)[0], "score") == pytest.approx(expected, abs=0.05)


def test_invalid_files_are_reported_and_skipped(scorer, site, tmp_path):
    audio = site.audio["normal"]
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("not sound\n" * 99)
    (tmp_path / "cut.wav").write_bytes(site.normal.read_bytes()[:-99_999])
    soundfile.write(tmp_path / "short.wav", audio[: 10 * RATE_HZ - 1], RATE_HZ)
    soundfile.write(tmp_path / "mono.wav", audio[:, 0], RATE_HZ)
    soundfile.write(tmp_path / "nan.wav", np.r_[audio[:99], [[np.nan, 0]], audio], RATE_HZ, "FLOAT")
    soundfile.write(tmp_path / "good.wav", audio[: 10 * RATE_HZ], RATE_HZ)
    windows, errors = scorer(tmp_path, tmp_path / "absent.wav", status=1)
    assert get_column(windows, "file") == [str(tmp_path / "good.wav")]
    expected_errors = [
        "cut.wav: is cut short",
        "empty.wav: is empty",
        "mono.wav: has 1 channel",
        "nan.wav: has NaN",
        "short.wav: is too short to score: it lasts 9.99 s",
        "text.wav: is damaged",
        "absent.wav: No such file",
    ]
    for line, expected_error in zip(errors.splitlines(), expected_errors, strict=True):
        assert expected_error in line


def test_silent_file_is_a_sensor_fault_not_an_alarm(scorer, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros((10 * RATE_HZ, 2)), RATE_HZ)
    windows, errors = scorer(tmp_path, status=1)
    assert "a.wav: sensor fault" in errors and "is silent" in errors
    assert [(window["score"], window["view"], window["alarm"]) for window in windows] == [(None, None, False)]
    assert "is silent" in windows[0]["sensor_fault"]


@pytest.mark.parametrize(("channel", "role"), [(0, "close"), (1, "far")])
def test_microphone_dropout_is_reported_as_a_sensor_fault(cli, scorer, site, tmp_path, channel, role):
    audio = site.audio["calibration"][: 60 * RATE_HZ].copy()
    audio[20 * RATE_HZ :, channel] = 0
    soundfile.write(path := tmp_path / "a.wav", audio, RATE_HZ, "FLOAT")
    expected = f"the {role} microphone (channel {channel}) is silent"
    windows, _ = scorer(path)
    assert windows[0]["sensor_fault"] is None and expected in windows[-1]["sensor_fault"]
    assert (windows[-1]["score"] is None) == (role == "close")
    assert not any(get_column(windows, "alarm"))
    row = cli("score", path, "--state", site.state, "--report", tmp_path / "s.html").stdout.splitlines()[1]
    assert "sensor fault at 0:2" in row and expected in row and "nan" not in row.split()
    assert "1 with a sensor fault" in (tmp_path / "s.html").read_text()


def test_table_has_one_row_per_file(cli, site, tmp_path):
    soundfile.write(tmp_path / "clip.wav", site.audio["fault"][-10 * RATE_HZ :], RATE_HZ)
    non_utf8_path = shutil.copy(site.normal, tmp_path / os.fsdecode(b"Pr\xfcf.wav"))
    lines = cli(
        "score", non_utf8_path, site.fault, tmp_path / "clip.wav", "--state", site.state
    ).stdout.splitlines()
    assert lines[1].endswith("normal")
    assert "alarm at 0:3" in lines[2]
    assert "too briefly to alarm" in lines[3]


def test_off_state_and_repeated_alarms_are_summarized(cli, site, tmp_path):
    state = shutil.copytree(site.state, tmp_path / "state")
    for name, duration_s in (("room", 60), ("night", 30)):
        background = synthetic.simulate_two_microphones(np.zeros(duration_s * RATE_HZ), seed=duration_s)
        soundfile.write(tmp_path / f"{name}.wav", background, RATE_HZ)
    cli("calibrate", "noise", tmp_path / "room.wav", "--state", state)
    fault = site.audio["fault"]
    soundfile.write(
        tmp_path / "twice.wav", np.r_[fault, site.audio["calibration"][: 50 * RATE_HZ], fault], RATE_HZ
    )
    files = tmp_path / "night.wav", tmp_path / "twice.wav"
    lines = cli("score", *files, "--state", state, "--report", tmp_path / "s.html").stdout.splitlines()
    assert lines[1].endswith("machine off")
    assert "2 alarms, the first at 0:3" in lines[2]
    assert (tmp_path / "s.html").read_text().count("<audio") == 4


def test_missing_calibration_creates_no_files(cli, site, tmp_path):
    assert "calibrate normal" in cli("score", site.fault, "--state", tmp_path / "state", status=1).stderr
    assert not list(tmp_path.iterdir())


def test_omitted_report_name_does_not_overwrite_a_recording(cli, site, tmp_path):
    recording = shutil.copy(site.normal, tmp_path / "a.wav")
    assert "not a report" in cli("score", "--report", recording, site.fault, status=2).stderr
    assert recording.read_bytes() == site.normal.read_bytes()


def test_closed_stdout_pipe_prints_no_traceback(site):
    command = [*EDGE_ASD_COMMAND, "score", "--json", "--state", site.state, *[site.fault] * 40]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
