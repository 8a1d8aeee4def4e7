"""A broken input is a named sensor fault, and unusual but valid audio is none."""

import io

import numpy as np
import pytest
import soundfile
import soxr

from edge_asd.api import Listener
from edge_asd.audio import RATE_HZ
from edge_asd.config.schema import AlarmConfig
from edge_asd.detector import Detector
from edge_asd.monitor.microphones import FaultDetector, MicrophoneFault
from edge_asd.monitor.pipeline import AlarmPipeline
from tests.fixtures.pump import generate_faulty, generate_running, generate_stopped


@pytest.fixture(scope="module")
def listener():
    """Calibrated on two microphones, without a noise reference."""
    return Listener.fit(generate_running(90, seed=0), RATE_HZ)


def split_chunks(audio):
    audio = audio.reshape(len(audio), -1).astype(np.float32)
    return audio[: len(audio) // RATE_HZ * RATE_HZ].reshape(-1, RATE_HZ, audio.shape[1])


def detect_faults(audio, bank=None):
    """Return {second: faults} for the seconds that have any."""
    detector = FaultDetector()
    faults = (detector.detect_faults(chunk, bank) for chunk in split_chunks(audio))
    return {second: chunk_faults for second, chunk_faults in enumerate(faults) if chunk_faults}


def run_pipeline(listener, audio):
    """Return the diagnostics after the last second."""
    pipeline = AlarmPipeline(AlarmConfig(), (4, 5))
    pipeline.set_detector(Detector(listener.model, listener.bank))
    for second, chunk in enumerate(split_chunks(audio)):
        if detector := pipeline.check_chunk(chunk, second):
            for window in detector.push_block(chunk):
                pipeline.process_window(window)
    return pipeline.get_diagnostics(second)


def resample_audio(audio, from_hz, to_hz):
    return audio.copy() if from_hz == to_hz else soxr.resample(audio, from_hz, to_hz)


def insert_gaps(audio, interval_s, gap_samples):
    audio = audio.copy()
    for start in range(round(11.9 * RATE_HZ), len(audio), interval_s * RATE_HZ):
        audio[start : start + gap_samples] = 0
    return audio


def generate_hiss(sample_count, rms=1e-4, hum_hz=0, harmonic_count=1):
    phases = 2 * np.pi * hum_hz * np.arange(sample_count) / RATE_HZ
    hum = sum(2e-3 / order * np.sin(order * phases) for order in range(1, harmonic_count + 1))
    return hum + np.random.default_rng(0).normal(0, rms, sample_count)


def quantize_audio(audio, bit_count):
    return np.round(audio * 2 ** (bit_count - 1)) / 2 ** (bit_count - 1)


@pytest.mark.parametrize("card_rate_hz", [16_000, 44_100, 48_000])
@pytest.mark.parametrize(
    ("start_s", "duration_s", "expected_seconds"),
    [(1.3, 0.002, [1]), (1.3, 0.01, [1]), (1.9, 0.5, [1, 2]), (1.5, 1.9, [1, 2, 3])],
)
def test_gap_is_detected_in_each_second_that_it_overlaps(card_rate_hz, start_s, duration_s, expected_seconds):
    audio = resample_audio(generate_running(5), RATE_HZ, card_rate_hz)
    audio[round(start_s * card_rate_hz) : round((start_s + duration_s) * card_rate_hz)] = 0
    faults = detect_faults(resample_audio(audio, card_rate_hz, RATE_HZ))
    assert list(faults) == expected_seconds
    assert faults[1] == [MicrophoneFault(0, "gaps")]


@pytest.mark.parametrize("card_rate_hz", [16_000, 44_100, 48_000])
@pytest.mark.parametrize("buffer_samples", [256, 1365, 4096, 16_000])
def test_frozen_buffer_is_detected_without_a_calibration(card_rate_hz, buffer_samples):
    audio, onset = resample_audio(generate_running(12), RATE_HZ, card_rate_hz), 2 * card_rate_hz
    audio[onset:] = np.resize(audio[onset - buffer_samples : onset], audio[onset:].shape)
    faults = detect_faults(resample_audio(audio, card_rate_hz, RATE_HZ))
    assert min(faults) >= 2
    assert all(faults[second] == [MicrophoneFault(0, "frozen")] for second in range(7, 11))


@pytest.mark.parametrize(("buffer_samples", "repeat_count"), [(8, 200), (512, 1), (1365, 3)])
def test_brief_repetition_is_detected_against_the_calibration(listener, buffer_samples, repeat_count):
    audio, onset, length = generate_running(5), round(2.2 * RATE_HZ), buffer_samples * repeat_count
    audio[onset : onset + length] = np.resize(audio[onset - buffer_samples : onset], (length, 2))
    assert detect_faults(audio, listener.bank) == {2: [MicrophoneFault(0, "frozen")]}


def test_gap_or_repetition_in_the_far_channel_names_it():
    audio = generate_running(5)
    audio[20_000:20_160, 1] = 0
    audio[4 * RATE_HZ :, 1] = np.resize(audio[50_000:51_000, 1], RATE_HZ)
    assert detect_faults(audio) == {1: [MicrophoneFault(1, "gaps")], 4: [MicrophoneFault(1, "frozen")]}


@pytest.mark.parametrize(("channel", "channel_count"), [(0, 1), (0, 2), (1, 2)])
@pytest.mark.parametrize(
    ("rms", "hum_hz", "harmonic_count"), [(2e-4, 0, 1), (1e-4, 50, 1), (1e-4, 60, 9), (1e-6, 49.9, 3)]
)
def test_hiss_or_hum_is_detected(listener, channel, channel_count, rms, hum_hz, harmonic_count):
    audio = generate_running(5)[:, :channel_count]
    audio[2 * RATE_HZ :, channel] = generate_hiss(3 * RATE_HZ, rms, hum_hz, harmonic_count)
    faults = detect_faults(audio, listener.bank)
    assert list(faults) == [2, 3, 4]
    assert set(faults[4]) <= {MicrophoneFault(channel, "no_signal"), MicrophoneFault(channel, "faint")}


@pytest.mark.parametrize("channel", [0, 1])
@pytest.mark.parametrize(("duration_s", "expected_seconds"), [(0.2, [1]), (0.5, [1]), (2, [1, 2, 3])])
def test_loose_plug_is_detected_in_each_second_that_it_overlaps(
    listener, channel, duration_s, expected_seconds
):
    audio, start, sample_count = generate_running(5), round(1.3 * RATE_HZ), round(duration_s * RATE_HZ)
    audio[start : start + sample_count, channel] = generate_hiss(sample_count, 2e-4, hum_hz=50)
    faults = detect_faults(audio, listener.bank)
    assert list(faults) == expected_seconds
    assert faults[1] == [MicrophoneFault(channel, "no_signal")]


def test_calibrated_pauses_of_an_impulsive_machine_are_no_fault():
    def generate_valve(duration_s, seed):
        rng, sample_count = np.random.default_rng(seed), duration_s * RATE_HZ
        is_open = np.arange(sample_count) % 11_000 < 2000
        return rng.normal(0, np.where(is_open, 0.1, 1e-4))

    assert (
        detect_faults(generate_valve(10, seed=1), Listener.fit(generate_valve(70, seed=0), RATE_HZ).bank)
        == {}
    )


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize("gain", [1, 0.1, 0.03])
def test_stopped_machine_in_a_quiet_hall_is_no_fault(listener, channel_count, gain):
    audio = np.concatenate([generate_running(5)[:-5000], gain * generate_stopped(10)])
    assert detect_faults(audio[:, :channel_count], listener.bank) == {}


def test_hiss_diagnostic_names_both_causes_and_the_remedy(listener):
    audio = np.random.default_rng(0).normal(0, 1e-4, (5 * RATE_HZ, 2))
    reason = run_pipeline(listener, audio)[0].reason
    assert "cable or power has failed" in reason
    assert "stopped in a quiet hall: then run `calibrate noise`" in reason


def test_far_microphone_that_still_hears_the_machine_is_no_fault(listener):
    audio = generate_running(5)
    audio[:, 1] = 0.005 * np.roll(audio[:, 0], 100) + generate_hiss(len(audio), 2e-4)
    assert detect_faults(audio, listener.bank) == {}


@pytest.mark.parametrize("frequency_hz", [20, 50, 440, 1000, 4000])
@pytest.mark.parametrize("noise_rms", [0, 1e-4])
def test_pure_tone_is_no_fault(frequency_hz, noise_rms):
    tone = 0.2 * np.sin(2 * np.pi * frequency_hz * np.arange(9 * RATE_HZ) / RATE_HZ)
    audio = tone + generate_hiss(len(tone), noise_rms)
    assert detect_faults(audio) == detect_faults(quantize_audio(audio, 16)) == {}


@pytest.mark.parametrize(("level_dbfs", "bit_count"), [(-60, 16), (-75, 16), (-88, 16), (-45, 8)])
def test_coarsely_quantized_audio_is_no_fault(level_dbfs, bit_count):
    audio = generate_running(12)[:, 0]
    assert detect_faults(quantize_audio(audio * 10 ** (level_dbfs / 20) / audio.std(), bit_count)) == {}


@pytest.mark.parametrize("file_format", ["MP3", "OGG"])
def test_lossy_recording_is_no_fault(listener, file_format):
    soundfile.write(encoded := io.BytesIO(), generate_running(12), RATE_HZ, format=file_format)
    encoded.seek(0)
    assert detect_faults(soundfile.read(encoded)[0], listener.bank) == {}


@pytest.mark.parametrize(
    ("interval_s", "expected_status"), [(1, "failure"), (5, "failure"), (15, "out_of_specification")]
)
def test_frequent_gaps_degrade_health_and_name_the_card_channel(listener, interval_s, expected_status):
    (diagnostic, *_) = run_pipeline(listener, insert_gaps(generate_running(45), interval_s, 160))
    assert diagnostic.status == expected_status
    assert "the close microphone (channel 4) has gaps filled with zeros" in diagnostic.reason


def test_single_gap_leaves_health_ok(listener):
    assert run_pipeline(listener, insert_gaps(generate_running(45), 60, 8000)) == []


@pytest.mark.parametrize("gap_samples", [160, 8000])
def test_only_a_real_fault_alarms_under_rare_gaps(listener, gap_samples):
    for audio, expected_alarm in (generate_running(90), False), (generate_faulty(90), True):
        windows = listener.score(insert_gaps(audio, 20, gap_samples), RATE_HZ)
        assert any(window.alarm for window in windows) == expected_alarm
