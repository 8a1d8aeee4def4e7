"""Calibration from files and from live capture."""

import os
import tracemalloc

import numpy as np
import pytest
import soundfile

from edge_asd.audio import RATE_HZ
from edge_asd.banks.ingest import AudioIngestor
from edge_asd.capture.process import CaptureError
from edge_asd.control.callbacks import ignore_progress
from edge_asd.errors import EdgeAsdError
from edge_asd.store.reference_audio import RecordingStager, build_references
from tests.fixtures.pump import generate_faulty, generate_running, generate_stopped


def read_single_recording(store):
    (reference,) = build_references(store, store.read_current_version().recordings)
    return np.concatenate(list(reference.blocks()))


def ingest_segments(store, segments, duration_s, stopped_seconds=()):
    """Stream `segments` (audio, or None for a gap) in 1 s blocks, then fail. Return the ingestor."""
    position_s = -1

    def generate_blocks():
        nonlocal position_s
        for segment in segments:
            for block in [None] if segment is None else np.split(segment, len(segment) // RATE_HZ):
                position_s += block is not None
                yield block
        raise CaptureError("the card was lost")

    with RecordingStager(store, 1e9) as stager:
        ingestor = AudioIngestor(stager, ignore_progress, 10, "normal", None)
        ingestor.ingest_stream(generate_blocks(), (4, 5), duration_s, lambda: position_s in stopped_seconds)
    return ingestor


def get_durations_s(ingestor):
    return [recording.duration_s for recording in ingestor.recordings]


def test_first_calibration_reports_duration_coverage_and_threshold_state(empty_cli):
    output = empty_cli.calibrate("normal", generate_running(150, seed=2)).stdout
    assert "2.5 min of normal audio, from two microphones" in output
    assert "provisional" in output and "added nothing new" in output and "outliers" not in output
    assert max(empty_cli.compute_scores(generate_running(20))) < 1
    assert min(empty_cli.compute_scores(generate_faulty(20))) > 1


def test_threshold_is_not_provisional_with_enough_audio_for_the_budget(cli):
    options = cli.write_config(alarm={"false_alarms_per_week": 1000})
    output = cli.calibrate("normal", generate_running(20), *options).stdout
    assert "enough normal audio for a budget of 1000" in output and "already scored below" in output


def test_incomplete_coverage_and_outliers_are_reported(empty_cli):
    audio = np.concatenate([generate_running(150, seed=2), generate_faulty(12, seed=5)])
    path = empty_cli.write_audio("shift.wav", audio)
    calibration = empty_cli.run_json("calibrate", "normal", path)["calibration"]
    assert calibration["new_share"] > 0.3
    (outlier,) = calibration["outliers"]
    assert outlier["source"] == str(path) and 138 <= outlier["start_s"] <= 151 and outlier["end_s"] >= 160


def test_too_little_audio_is_rejected_and_leaves_no_files(empty_cli):
    audio = generate_running(30)
    assert "Too little audio" in empty_cli.calibrate("normal", audio, status=1).stderr
    assert "Too little audio" in empty_cli.run("calibrate", "normal", "--minutes", 0.5, status=1).stderr
    assert "not calibrated" in empty_cli.calibrate("fault", audio, status=1).stderr
    assert not empty_cli.read_bank_files()


def test_invalid_files_are_reported_and_valid_files_are_added(cli):
    (directory := cli.directory / "clips").mkdir()
    audio, nan_audio = generate_running(20, seed=5), generate_running(20, seed=6).copy()
    nan_audio[-5] = np.nan
    soundfile.write(directory / "nan.wav", nan_audio, RATE_HZ, "FLOAT")
    soundfile.write(os.fsencode(directory) + b"/G\xdcT \x1b.FLAC", audio, RATE_HZ, format="FLAC")
    for name, samples in {"short": audio[:RATE_HZ], "mono": audio[:, 0], "silent": 0 * audio}.items():
        cli.write_audio(f"clips/{name}.wav", samples)
    (directory / "empty.wav").touch()
    (directory / "text.mp3").write_text("minutes of the meeting")
    result = cli.run_json("calibrate", "normal", directory, "missing.wav", status=1)
    expected_messages = {"nan": "NaN", "short": "too short", "mono": "1 channel", "silent": "is silent"}
    expected_messages |= {"empty": "empty", "text": "not WAV", "missing": "No such file"}
    assert len(result["problems"]) == len(expected_messages)
    for name, message in expected_messages.items():
        assert any(f"{name}." in problem and message in problem for problem in result["problems"])
    assert result["calibration"]["normal_s"] == 170
    assert "G?T ?.FLAC" in cli.run("bank", "list", "--recordings").stdout


def test_duplicate_file_is_not_added_again(cli, calibrated_state_dir):
    path = calibrated_state_dir.parent / "normal.wav"
    result = cli.run_json("calibrate", "normal", path)
    assert result["version"] == 2 and "already" in result["notes"][0]
    assert "as normal" in cli.run("calibrate", "fault", path, status=1).stderr


def test_float_samples_above_full_scale_are_stored_unclipped(empty_cli):
    path, audio = empty_cli.directory / "loud.wav", 900 * generate_stopped(12)
    soundfile.write(path, audio, RATE_HZ, "FLOAT")
    assert empty_cli.run_json("calibrate", "noise", path)["notes"] == []
    np.testing.assert_allclose(read_single_recording(empty_cli.store), audio, atol=1e-4)


def test_modes_are_appended_replaced_and_removed_by_name(cli):
    def calibrate_mode(seed, *options):
        audio = generate_running(40, seed, gain=3.0)
        return cli.calibrate("normal", audio, "--mode", "fast <b>", *options).stdout

    fast_audio, slow_audio = generate_running(15, seed=7, gain=3.0), generate_running(15)
    assert "100% of this audio was new" in calibrate_mode(8)
    assert "(fast <b> 80 s)" in calibrate_mode(9)
    # The highest score is ignored: a single window cannot raise an alarm.
    assert all(sorted(cli.compute_scores(audio))[-2] < 0.5 for audio in (fast_audio, slow_audio))
    assert min(cli.compute_scores(generate_faulty(15))) > 1
    assert "3.2 min of normal audio (fast <b> 40 s)" in calibrate_mode(10, "--replace")
    assert cli.run_json("bank", "forget", "fast <b>")["calibration"]["modes"] == {}
    assert min(cli.compute_scores(fast_audio)) > 1
    assert "no recording, mode or fault" in cli.run("bank", "forget", "fast <b>", status=1).stderr


def test_stopped_machine_is_rejected_as_normal_audio(cli):
    bank_files = cli.read_bank_files()
    audio = np.concatenate([generate_running(20, seed=5), generate_stopped(40)])
    assert "stopped machine" in cli.calibrate("normal", audio, status=1).stderr
    assert cli.read_bank_files() == bank_files
    assert all(window["off"] for window in cli.score_windows(generate_stopped(15)))


def test_first_calibration_warns_about_a_long_stop(empty_cli):
    empty_cli.calibrate("noise", generate_stopped(20, seed=4))
    audio = np.concatenate([generate_running(40, seed=5), generate_stopped(40)])
    assert "a stop will not be recognised" in empty_cli.calibrate("normal", audio).stdout


def test_noise_calibration_warns_about_a_running_machine(cli):
    assert "Was it off?" in cli.calibrate("noise", generate_running(20, seed=5), "--replace").stdout


@pytest.mark.parametrize(
    "arguments",
    [(), ("a.wav", "--minutes", 1), ("--event", "1", "--replace"), ("--minutes", "nan"), ("--minutes", -1)],
)
def test_invalid_source_arguments_are_rejected(empty_cli, arguments):
    empty_cli.run("calibrate", "normal", *arguments, status=1 if arguments[:1] == ("--minutes",) else 2)
    assert not empty_cli.state_dir.exists()


def test_sound_card_is_recorded_without_a_daemon(empty_cli, sound_cards):
    audio = generate_running(70)
    options = empty_cli.write_config(machines=[{"device": "vmic", "close_channel": 1, "far_channel": 0}])
    assert "absent" in empty_cli.run("calibrate", "normal", "--minutes", 1, *options, status=1).stderr
    sound_cards.add_card("vmic").play_audio(audio[:, ::-1])
    empty_cli.run("calibrate", "normal", "--minutes", 1, *options)
    np.testing.assert_allclose(read_single_recording(empty_cli.store), audio[: 60 * RATE_HZ], atol=1e-6)


def test_no_recording_spans_a_gap(empty_cli):
    audio = generate_running(30)
    segments = [audio, None, audio[: 5 * RATE_HZ], None, None, audio]
    assert get_durations_s(ingest_segments(empty_cli.store, segments, 60)) == [30, 25]


def test_stop_is_excluded_with_the_preceding_audio(empty_cli):
    ingestor = ingest_segments(
        empty_cli.store, [generate_running(60)] * 2, 120, stopped_seconds=range(50, 80)
    )
    assert get_durations_s(ingestor) == [30, 40]
    assert ingestor.notes == ["50 s are excluded: the machine is off."]


def test_microphone_fault_aborts_a_recording_at_its_start_and_truncates_it_later(empty_cli):
    valid_audio = generate_running(60)
    silent_far_audio = valid_audio * np.float32([1, 0])
    with pytest.raises(EdgeAsdError, match=r"far microphone \(channel 5\) is silent. Check its cable"):
        ingest_segments(empty_cli.store, [silent_far_audio], 600)
    ingestor = ingest_segments(empty_cli.store, [valid_audio, silent_far_audio], 600)
    assert 40 <= sum(get_durations_s(ingestor)) <= 60 and "is silent" in ingestor.problems[0]
    ingestor = ingest_segments(empty_cli.store, [valid_audio], 600)
    assert get_durations_s(ingestor) == [60] and "after 60 of 600 s" in ingestor.problems[0]


def test_long_recording_is_stored_in_constant_memory(empty_cli):
    one_minute = generate_running(60)
    tracemalloc.start()
    assert get_durations_s(ingest_segments(empty_cli.store, [one_minute] * 10, 600)) == [600]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < one_minute.nbytes
