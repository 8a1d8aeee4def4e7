"""Recordings whose channels, bandwidth or bit depth differ from those of the bank."""

import shutil

import numpy as np
import pytest
import soundfile
import soxr

from edge_asd.api import InputError, Listener
from edge_asd.audio import RATE_HZ
from edge_asd.audio.channels import select_channels
from edge_asd.audio.files import read
from edge_asd.config.load import load_config
from edge_asd.control.history_export import encode_clip
from edge_asd.daemon.replay import replay_recordings
from edge_asd.store.evidence import find_clip
from edge_asd.store.history import History
from tests.fixtures.pump import generate_faulty, generate_running, generate_stopped


@pytest.fixture(scope="module")
def listener(calibrated_state_dir):
    return Listener.load(state=calibrated_state_dir)


def render_card(audio):
    """Return four channels, with the close microphone on 3 and the far one on 1."""
    noise = np.random.default_rng(0).normal(0, 0.01, (2, len(audio)))
    return np.column_stack([noise[0], audio[:, 1], noise[1], audio[:, 0]])


@pytest.mark.parametrize(
    ("channel_count", "required_count", "channel_map", "expected"),
    [
        (8, None, None, (0, 1)),
        (8, None, (0,), (0,)),
        (2, None, (1,), (1,)),
        (2, 2, (1, 0), (1, 0)),
        (4, 1, (2, 5), (2,)),
        (1, None, (2, 3), (0,)),
        (2, 2, (2, 3), (0, 1)),
        (2, 2, (1,), (0, 1)),
        (8, 2, (0,), (0, 1)),
        (4, 2, (2, 5), "channels 0 to 3, but the machine's close_channel or far_channel is 5"),
        (4, 2, (2,), "has no far_channel"),
        (1, 2, (2, 3), "has 1 channel, but the calibration has 2"),
    ],
)
def test_channel_selection(channel_count, required_count, channel_map, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            select_channels("a.wav", channel_count, required_count, channel_map)
    else:
        assert select_channels("a.wav", channel_count, required_count, channel_map) == expected


def test_commands_and_api_follow_the_configured_channels(cli):
    options = cli.write_config(machines=[{"id": "machine", "close_channel": 3, "far_channel": 1}])
    audio = generate_running(40, seed=7)
    expected = cli.compute_scores(audio)
    assert cli.compute_scores(render_card(audio), *options) == pytest.approx(expected, abs=1e-3)
    windows = Listener.load(options[1], state=cli.state_dir).score(render_card(audio), RATE_HZ)
    assert [window.score for window in windows] == pytest.approx(expected, abs=0.01)

    for replayed, event_count in (audio, 0), (generate_faulty(40), 1):
        replay_recordings(
            load_config(options[1], state_dir=cli.state_dir),
            [cli.write_audio("card.wav", render_card(replayed))],
        )
        assert len(History(cli.state_dir).list_events()) == event_count

    cli.calibrate("normal", render_card(audio), *options)
    stored = read(cli.store.get_audio_path(cli.store.read_current_version().recordings[-1].id))
    np.testing.assert_allclose(stored, audio, atol=1e-5)


def test_stored_audio_is_close_first_whatever_the_wiring(cli):
    options = cli.write_config(machines=[{"id": "machine", "close_channel": 1, "far_channel": 0}])
    audio = generate_running(12, seed=7)
    expected = cli.compute_scores(audio)
    assert cli.compute_scores(audio[:, ::-1], *options) == expected
    (cli.state_dir / "evidence").mkdir(exist_ok=True)
    path = shutil.copy(cli.write_audio("clip.flac", audio), cli.state_dir / "evidence")
    windows = Listener.load(options[1], state=cli.state_dir).score_file(path)
    assert [window.score for window in windows] == pytest.approx(expected, abs=1e-3)


def test_exported_clip_is_close_first_whatever_the_wiring(cli):
    options = cli.write_config(machines=[{"id": "machine", "close_channel": 1, "far_channel": 0}])
    card_path = cli.write_audio("card.wav", generate_faulty(30)[:, ::-1])
    replay_recordings(load_config(options[1], state_dir=cli.state_dir), [card_path])
    clip = find_clip(cli.state_dir, History(cli.state_dir).list_events()[0].id)
    listener = Listener.load(options[1], state=cli.state_dir)
    expected = [window.score for window in listener.score_file(clip.path)]
    for name in "copy.flac", "copy.wav":
        (path := cli.directory / name).write_bytes(encode_clip(clip, as_wav=name.endswith(".wav")))
        assert [window.score for window in listener.score_file(path)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("bank_rate_hz", "subtype"), [(8000, "PCM_24"), (RATE_HZ, "PCM_16")])
def test_higher_bandwidth_is_named_before_any_window(tmp_path, bank_rate_hz, subtype):
    def write_narrowband(name, audio):
        audio = soxr.resample(soxr.resample(audio[:, 0], RATE_HZ, 8000), 8000, bank_rate_hz)
        soundfile.write(path := tmp_path / name, audio, bank_rate_hz, subtype)
        return path

    listener = Listener.fit(write_narrowband("normal.wav", generate_running(70, seed=0)))
    with pytest.raises(InputError, match=r"higher bandwidth .* above about [34]\.\d kHz"):
        next(listener.score_blocks([generate_running(12)[:, 0]], RATE_HZ))
    assert any(window.alarm for window in listener.score_file(write_narrowband("a.wav", generate_faulty(30))))


def test_high_frequency_fault_above_a_steep_machine_spectrum_alarms():
    def generate_machine(duration_s, seed, hiss_rms):
        rng = np.random.default_rng(seed)
        audio = soxr.resample(rng.normal(0, 0.1, duration_s * 8000), 8000, RATE_HZ)
        return audio + rng.normal(0, hiss_rms, len(audio))

    listener = Listener.fit(generate_machine(70, seed=0, hiss_rms=5e-5), RATE_HZ)
    assert any(window.alarm for window in listener.score(generate_machine(30, 1, hiss_rms=0.05), RATE_HZ))


@pytest.mark.parametrize(("original_rate_hz", "rate_hz"), [(8000, 8000), (11_025, 11_025), (8000, 48_000)])
def test_lower_bandwidth_is_named_before_any_window(listener, original_rate_hz, rate_hz):
    audio = soxr.resample(
        soxr.resample(generate_running(), RATE_HZ, original_rate_hz), original_rate_hz, rate_hz
    )
    for block_count in 1, 777:
        with pytest.raises(InputError, match=r"lower bandwidth .* above about [345]\.\d kHz"):
            next(listener.score_blocks(np.array_split(audio, block_count), rate_hz))


def test_lower_bandwidth_is_not_added_to_a_bank(cli):
    soundfile.write(path := cli.directory / "a.wav", soxr.resample(generate_faulty(20), RATE_HZ, 8000), 8000)
    assert "a.wav: has a lower bandwidth" in cli.run("calibrate", "fault", path, status=1).stderr
    assert cli.store.read_current_version().number == 2


def test_lower_bit_depth_is_named_by_score_and_replay(empty_cli):
    cli, audio = empty_cli, 0.1 * generate_running()
    cli.calibrate("normal", 0.1 * generate_running(90, seed=0))
    soundfile.write(path := cli.directory / "a.wav", audio, RATE_HZ, "PCM_U8")
    converted_path = cli.write_audio("b.wav", read(path))
    stderr = cli.run("score", path, converted_path, status=1).stderr
    assert stderr.count("has a lower bit depth than the calibration") == stderr.count("its 8 bits") == 2
    with pytest.raises(InputError, match="lower bit depth"):
        replay_recordings(load_config(state_dir=cli.state_dir), [path])
    assert not History(cli.state_dir).list_events()


def test_stop_and_new_tone_are_no_format_mismatch(listener):
    tone = 0.02 * np.sin(2 * np.pi * 6100 * np.arange(20 * RATE_HZ) / RATE_HZ)[:, None]
    for audio in generate_stopped(20), 0.15 * generate_running(20) + tone:
        assert listener.score((audio * 2**15).astype(np.int16), RATE_HZ)


def test_bank_of_the_same_format_scores_it(tmp_path):
    def write_low_quality(name, audio):
        soundfile.write(path := tmp_path / name, soxr.resample(audio[:, 0], RATE_HZ, 8000), 8000, "PCM_U8")
        return path

    listener = Listener.fit(write_low_quality("normal.wav", generate_running(90, seed=0)))
    assert not any(
        window.alarm for window in listener.score_file(write_low_quality("a.wav", generate_running()))
    )
