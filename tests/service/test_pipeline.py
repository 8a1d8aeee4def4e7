"""The daemon, `score` and `api.Listener` run one alarm pipeline, so they agree on any audio."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import soundfile

from edge_asd.api import InputError, Listener
from edge_asd.audio import RATE_HZ
from tests.fixtures.daemon import write_audio

# (channel, start_s, end_s) of each silent span in `audio_path`.
SILENT_SPANS = [(0, 15, 45), (0, 58, 59), (0, 105, 145), (1, 200, 215)]
FAULT_START_S, FAULT_END_S, DURATION_S = 70, 160, 250


@pytest.fixture(scope="module")
def listener(calibrated_state_dir):
    return Listener.load(state=calibrated_state_dir)


@pytest.fixture(scope="module")
def audio_path(tmp_path_factory, normal_audio, faulty_audio):
    """Microphone outages before, during and after a machine fault."""
    audio = np.resize(normal_audio, (DURATION_S * RATE_HZ, 2))
    fault_samples = (FAULT_END_S - FAULT_START_S) * RATE_HZ
    audio[FAULT_START_S * RATE_HZ : FAULT_END_S * RATE_HZ] = np.resize(faulty_audio, (fault_samples, 2))
    for channel, start_s, end_s in SILENT_SPANS:
        audio[start_s * RATE_HZ : end_s * RATE_HZ, channel] = 0
    return write_audio(tmp_path_factory.mktemp("pipeline") / "outages.wav", audio)


@pytest.fixture(scope="module")
def windows(listener, audio_path):
    return list(listener.score_file(audio_path))


def test_daemon_score_command_and_listener_give_same_alarms(daemon, subscriber, audio_path, windows):
    daemon.run_command("run", "--publish", "--input", audio_path)
    subscriber.wait_for_payload("/online", online=False)
    published = subscriber.get_payloads("/score")
    output = daemon.run_command("score", audio_path, "--json").stdout
    rows = [json.loads(line) for line in output.splitlines()]

    assert [(row["end_s"], row["alarm"], row["level"], row["sensor_fault"]) for row in rows] == [
        (window.end_s, window.alarm, window.level, window.sensor_fault) for window in windows
    ]
    scored = [window for window in windows if window.scored]
    expected_scores = [window.score for window in scored]
    assert [row["score"] for row in rows if row["score"] is not None] == pytest.approx(
        expected_scores, abs=1e-4
    )
    assert [payload["score"] for payload in published] == pytest.approx(expected_scores, rel=1e-3, abs=2e-3)
    assert [payload["alarm"] for payload in published] == [window.alarm for window in scored]
    times = [point.time for point in daemon.history.get_trend("pump")]
    assert list(np.diff(times)) == list(np.diff([window.end_s for window in scored]))
    assert [event.level for event in daemon.history.list_events()] == ["alarm"]


def test_sensor_fault_neither_raises_nor_clears_alarm(windows):
    assert [window.start_s for window in windows] == list(range(DURATION_S - 9))
    assert {window.level for window in windows if window.end_s <= FAULT_START_S} == {"normal"}
    assert all(window.alarm for window in windows if 105 <= window.end_s <= FAULT_END_S)
    assert not windows[-1].alarm


def test_windows_report_sensor_faults(windows):
    for window in windows:
        silent_channels = {
            channel
            for channel, start_s, end_s in SILENT_SPANS
            if start_s < window.end_s and window.start_s < end_s
        }
        if 0 in silent_channels:
            assert (window.scored, window.sensor_fault) == (
                False,
                "the close microphone (channel 0) is silent",
            )
        elif 1 in silent_channels:
            assert "far microphone (channel 1) is silent" in window.sensor_fault
        assert window.scored or window.sensor_fault
    assert any(window.scored and "only the close one" in (window.sensor_fault or "") for window in windows)
    assert windows[0].sensor_fault is windows[-1].sensor_fault is None


@pytest.mark.parametrize("block_samples", [4097, RATE_HZ, 1000 * RATE_HZ])
def test_windows_are_independent_of_block_size(listener, audio_path, windows, block_samples):
    actual = list(listener.score_blocks(soundfile.blocks(audio_path, block_samples), RATE_HZ))
    for name in ("score", "evidence"):
        values, expected = ([getattr(window, name) for window in rows] for rows in (actual, windows))
        np.testing.assert_allclose(values, expected, 1e-3, 1e-3)
    assert [replace(window, score=0, evidence=0) for window in actual] == [
        replace(window, score=0, evidence=0) for window in windows
    ]


def test_input_without_scorable_window_raises_sensor_fault(listener):
    with pytest.raises(
        InputError, match=r"sensor fault, no window was scored: the close .* is silent\. Check"
    ):
        listener.score(np.zeros((30 * RATE_HZ, 2)), RATE_HZ)


def test_window_that_ends_in_final_partial_hop_is_scored(tmp_path):
    window_samples = 3 * RATE_HZ // 2
    graph = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        rms (float[batch, {window_samples}] x) => (float[batch, 1] y) {{ y = ReduceL2 <axes = [1]> (x) }}""")
    onnx.save(graph, tmp_path / "model.onnx")
    manifest = {
        "name": "rms",
        "shape": "embedding",
        "window_samples": window_samples,
        "distance": "euclidean",
    }
    (tmp_path / "manifest.json").write_text(
        json.dumps(manifest | {"inputs": [{"name": "x", "kind": "waveform"}]})
    )
    audio = np.random.default_rng(0).normal(0, 0.05, 90 * RATE_HZ)
    windows = Listener.fit(audio, RATE_HZ, model=tmp_path).score(audio[: RATE_HZ + window_samples], RATE_HZ)
    assert [(window.end_s, window.scored) for window in windows] == [(1.5, True), (2.5, True)]
