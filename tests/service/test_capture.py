"""The daemon on virtual cards, through the real PortAudio."""

import itertools
import json
import signal
import time

import numpy as np
import pytest

from edge_asd.audio import RATE_HZ
from edge_asd.banks.refit import load_current_bank
from edge_asd.capture.cards import get_device_name
from edge_asd.capture.child import get_stable_name
from edge_asd.capture.process import CaptureError
from edge_asd.capture.stream import CaptureStream
from edge_asd.detector import Detector
from edge_asd.models.loader import load_model
from tests.fixtures.broker import wait_until
from tests.fixtures.daemon import build_patched_command, write_audio


def assert_failure_within_5_s(subscriber, action, expected_text):
    subscriber.messages.clear()
    start_s = time.monotonic()
    action()
    assert expected_text in subscriber.wait_for_payload("pump/health", status="failure")["reason"]
    assert time.monotonic() - start_s < 5
    subscriber.messages.clear()


def test_scoring_resumes_after_stall_and_capture_process_death(daemon, sound_cards, subscriber, normal_audio):
    card = sound_cards.add_card("vmic")
    card.play_audio(normal_audio, speed=10, loop=True)
    daemon.start()
    subscriber.wait_for_payload("/health", ok=True)
    for action, expected_text in [
        (card.stop, "has stalled"),
        (lambda: daemon.list_processes()[1].kill(), "was lost"),
    ]:
        assert_failure_within_5_s(subscriber, action, expected_text)
        card.play_audio(normal_audio, speed=10, loop=True)
        subscriber.wait_for_payload("/health", ok=True)
        subscriber.wait_for_payload("/score", alarm=False)
    assert daemon.history.list_events() == []
    assert len(daemon.list_processes()) == 2


def test_scoring_resumes_after_clocked_card_hangs_and_is_unplugged(
    daemon, sound_cards, subscriber, normal_audio
):
    pulse = sound_cards.add_pulse_card("vmic")
    pulse.play_audio(normal_audio)
    daemon.start()

    subscriber.wait_for_payload("/health", reason="waiting for the first window of audio")
    wait_until(
        lambda: (
            len(daemon.list_processes()) > 1 and daemon.list_processes()[1].io_counters().write_chars > 1e6
        )
    )
    assert_failure_within_5_s(subscriber, lambda: pulse.process.send_signal(signal.SIGSTOP), "vmic")
    pulse.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "first window" in daemon.get_status()["pump"]["health"]["reason"])
    assert_failure_within_5_s(subscriber, pulse.stop, "vmic")
    pulse.start()
    pulse.play_audio(normal_audio)
    subscriber.wait_for_payload("/health", ok=True)


def inject_overflows(daemon, condition):
    """Inject a click and PortAudio's overflow flag where `condition`, code that uses `read_index`, holds."""
    daemon.install_sitecustomize(f"""
import itertools, struct, sys
if sys.argv[0].endswith("child.py"):
    import sounddevice
    read, counter = sounddevice.RawInputStream.read, itertools.count(1)
    def read_with_overflow(stream, frames):
        result, read_index = read(stream, frames), next(counter)
        return (struct.pack("f", 0.9) * 2 * frames, True) if {condition} else result
    sounddevice.RawInputStream.read = read_with_overflow""")


def test_continuous_overflow_is_a_failure(daemon, sound_cards, subscriber, normal_audio):
    inject_overflows(daemon, "read_index > 480 and read_index % 20 == 0")
    sound_cards.add_card("vmic").play_audio(normal_audio, speed=10, loop=True)
    daemon.start()
    assert "overflows too often" in subscriber.wait_for_payload("/health", status="failure")["reason"]


def test_no_window_spans_overflow_and_frequent_overflows_degrade_health(
    daemon, sound_cards, subscriber, normal_audio
):
    inject_overflows(daemon, "read_index % 480 == 0")  # After every 15 s.
    sound_cards.add_card("vmic").play_audio(normal_audio)
    daemon.start()
    health = subscriber.wait_for_payload("/health", status="out_of_specification")
    assert "frequent audio dropouts" in health["reason"]
    scores = [payload["score"] for payload in subscriber.get_payloads("/score")]
    assert 18 <= len(scores) <= 24
    assert max(scores) < 1


def test_absent_card_is_awaited_without_fallback_to_another(daemon, sound_cards, subscriber, normal_audio):
    other_cards = [sound_cards.add_card(name) for name in ("default", "vmic2")]
    for other_card in other_cards:
        other_card.play_audio(normal_audio, loop=True)
    daemon.start()
    assert "vmic is absent, or busy" in subscriber.wait_for_payload("/health", status="failure")["reason"]
    sound_cards.add_card("another")  # Shifts the index of every later card.
    sound_cards.add_card("vmic").play_audio(normal_audio, speed=10, loop=True)
    subscriber.wait_for_payload("/health", ok=True)
    assert all(other_card.played_s < 5 for other_card in other_cards)  # The capacity of an unread FIFO.


def test_hardware_name_is_independent_of_card_number(tmp_path):
    for card_index in 1, 4:
        (tmp_path / f"card{card_index}").mkdir()
        (tmp_path / f"card{card_index}" / "id").write_text("USB\n")
        assert get_stable_name(f"UMC202HD 192k: USB Audio (hw:{card_index},0)", tmp_path) == "hw:CARD=USB"
    aliases = "hw:USB", "hw:USB,0", "hw:CARD=USB,DEV=0"
    assert {get_device_name(alias) for alias in aliases} == {"hw:CARD=USB"}
    assert get_device_name("hw:USB,1") == "hw:CARD=USB,DEV=1"
    assert get_device_name("plughw:USB,0") == "plughw:CARD=USB"


def test_scores_are_independent_of_card_sample_rate(
    daemon, sound_cards, subscriber, calibrated_state_dir, normal_audio, faulty_audio
):
    audio, rates_hz = (
        np.concatenate([normal_audio[: 20 * RATE_HZ], faulty_audio[: 12 * RATE_HZ]]),
        [16_000, 44_100, 96_000],
    )
    daemon.write_config(
        machines=[{"id": str(rate_hz), "device": f"at{rate_hz}", "far_channel": 1} for rate_hz in rates_hz]
    )
    daemon.copy_bank(calibrated_state_dir, *map(str, rates_hz))
    for rate_hz in rates_hz:
        sound_cards.add_card(f"at{rate_hz}", rate_hz=rate_hz).play_audio(audio, loop=False)
    daemon.start()
    model = load_model()
    expected = [
        window.score
        for window in Detector(model, load_current_bank(calibrated_state_dir, "machine", model)).push_block(
            audio
        )
    ]
    wait_until(lambda: all(len(subscriber.get_payloads(f"/{rate_hz}/score")) >= 20 for rate_hz in rates_hz))
    for rate_hz in rates_hz:
        scores = [payload["score"] for payload in subscriber.get_payloads(f"/{rate_hz}/score")]
        assert scores[:20] == pytest.approx(expected[:20], abs=0.001 if rate_hz == RATE_HZ else 0.1, rel=0.02)


def test_machines_share_card_and_fail_independently(
    daemon, sound_cards, subscriber, calibrated_state_dir, normal_audio, faulty_audio
):
    channel_map = {"pump": ("vmic", 3, 0), "fan": ("vmic", 1, 2), "lost": ("other", 0, 1)}
    daemon.write_config(
        machines=[
            {"id": name, "device": device, "close_channel": close, "far_channel": far}
            for name, (device, close, far) in channel_map.items()
        ]
    )
    daemon.copy_bank(calibrated_state_dir, "fan", "lost")
    audio = np.stack([normal_audio[:, 1], faulty_audio[:, 0], faulty_audio[:, 1], normal_audio[:, 0]], axis=1)
    sound_cards.add_card("vmic", channels=4).play_audio(audio, speed=20, loop=True)
    daemon.start()
    subscriber.wait_for_payload("/fan/alarm", active=True)
    subscriber.wait_for_payload("/lost/health", status="failure")
    assert subscriber.get_payloads("/pump/health")[-1]["ok"]
    assert {event["machine"] for event in subscriber.get_payloads("/event")} == {"fan"}


def test_missing_channel_fails_only_its_machine(daemon, sound_cards, subscriber, normal_audio):
    daemon.write_config(
        machines=[*daemon.settings["machines"], {"id": "typo", "device": "vmic", "close_channel": 200}]
    )
    card = sound_cards.add_card("vmic", channels=128)  # PortAudio's maximum.
    card.play_audio(normal_audio[: 4 * RATE_HZ], speed=10, loop=True)
    daemon.start()
    wait_until(
        lambda: any(
            "has no channel 200" in health["reason"] for health in subscriber.get_payloads("/typo/health")
        )
    )
    subscriber.wait_for_payload("/pump/score")


def test_thread_failure_stops_service(daemon, sound_cards, normal_audio):
    sound_cards.add_card("vmic").play_audio(normal_audio, loop=True)
    daemon.start(
        program=build_patched_command(
            "import edge_asd.audio.resample as resample; resample.Resampler.push_block = lambda *_: 1 / 0"
        )
    )
    assert daemon.process.wait(60) == 1
    assert "thread 'capture vmic' failed" in daemon.log_path.read_text()


def test_slow_scoring_drops_oldest_audio_and_degrades_health(
    daemon, sound_cards, subscriber, normal_audio, faulty_audio
):
    """Runs at 20 times real time, with scoring at half the capture rate."""
    patch_code = """
import time, edge_asd.capture.thread as thread, edge_asd.daemon.core as core
thread.LAG_THRESHOLD_S /= 20
thread.MAX_QUEUE_AGE_S /= 20
score_batch = core.score_batch
core.score_batch = lambda blocks: (time.sleep(0.1), score_batch(blocks))[1]"""
    card = sound_cards.add_card("vmic")
    card.play_audio(normal_audio, speed=20, loop=True)
    daemon.start(program=build_patched_command(patch_code))
    assert "behind" in subscriber.wait_for_payload("/health", status="out_of_specification")["reason"]
    card.wait_for_playback(60)
    before_mb = daemon.measure_pss_mb()
    card.play_audio(faulty_audio, speed=20, loop=True)
    card.wait_for_playback(150)
    subscriber.wait_for_payload("/alarm", active=True)
    assert len(subscriber.get_payloads("/score")) < card.played_s * 0.6
    assert daemon.measure_pss_mb() - before_mb < 20


def test_low_delivery_rate_degrades_health(daemon, sound_cards, subscriber, normal_audio):
    card = sound_cards.add_card("vmic")
    card.play_audio(normal_audio, speed=0.5, loop=True)
    daemon.start(
        program=build_patched_command("import edge_asd.capture.thread as thread; thread.RATE_WINDOW_S = 1")
    )
    wait_until(
        lambda: any(
            "less than its nominal sample rate" in health["reason"]
            for health in subscriber.get_payloads("/health")
        )
    )
    card.play_audio(normal_audio, speed=20, loop=True)
    subscriber.wait_for_payload("/health", ok=True)


def test_capture_is_bit_exact(sound_cards, normal_audio, monkeypatch):
    monkeypatch.setenv(*sound_cards.env.popitem())
    sound_cards.add_card("vmic").play_audio(normal_audio[: 4 * RATE_HZ])
    with CaptureStream("vmic", [1]) as stream:
        captured = np.concatenate(list(itertools.islice(stream.read_blocks(), 10)))
    assert np.array_equal(captured, normal_audio[: len(captured), 1:])
    with pytest.raises(CaptureError, match="absent"), CaptureStream("other", [0]):
        pass


def test_devices_command_lists_cards(daemon, sound_cards):
    assert "No sound card" in daemon.run_command("devices").stderr
    sound_cards.add_card("vmic", rate_hz=48_000)
    assert '"vmic"' in daemon.run_command("devices").stdout
    (device,) = json.loads(daemon.run_command("devices", "--json").stdout)
    assert (device["name"], device["rate_hz"]) == ("vmic", 48_000)


def test_missing_portaudio_disables_only_capture(daemon, normal_audio, tmp_path):
    daemon.install_sitecustomize(
        "import ctypes.util as u; find = u.find_library\n"
        "u.find_library = lambda name: None if 'portaudio' in name else find(name)"
    )
    for command in "devices", "run":
        result = daemon.run_command(command, check=False)
        assert result.returncode == 78
        assert "apt install libportaudio2" in result.stderr
        assert "Traceback" not in result.stderr
    daemon.run_command("run", "--input", write_audio(tmp_path / "normal.wav", normal_audio[: 11 * RATE_HZ]))


def test_faulty_microphone_is_reported_by_card_channel(daemon, sound_cards, subscriber, normal_audio):
    daemon.write_config(machines=[{"id": "pump", "device": "vmic", "close_channel": 3, "far_channel": 2}])
    card = sound_cards.add_card("vmic", channels=4)
    card.play_audio(np.tile(normal_audio[:, ::-1], 2) * [1, 1, 0, 1], speed=20, loop=True)
    daemon.start()
    health = subscriber.wait_for_payload("/health", state="running")
    assert "far microphone (channel 2) is silent" in health["reason"]
    card.play_audio(np.tile(normal_audio[:, ::-1], 2) * [1, 1, 1, 0], speed=20, loop=True)
    health = subscriber.wait_for_payload("/health", status="failure")
    assert "close microphone (channel 3) is silent" in health["reason"]
    assert subscriber.get_payloads("/event") == []
