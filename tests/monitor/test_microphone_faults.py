import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.monitor.microphones import FaultDetector, MicrophoneFault, MicrophoneMonitor


def generate_noise(level_dbfs=-30, seed=0):
    return np.random.default_rng(seed).normal(0, 10 ** (level_dbfs / 20), (16_000, 2)).astype(np.float32)


def detect_faults(chunk):
    return FaultDetector().detect_faults(chunk)


@given(st.floats(-85, -10), st.floats(-0.1, 0.1))
def test_working_microphones_have_no_fault_at_any_level(level_dbfs, dc_offset):
    assert detect_faults(generate_noise(level_dbfs) + np.float32(dc_offset)) == []


@pytest.mark.parametrize("gain", [1, -1, 0.1])
def test_duplicate_channel_is_detected_at_any_gain(gain):
    assert detect_faults(generate_noise()[:, :1] * np.float32([1, gain])) == [MicrophoneFault(1, "duplicate")]


@pytest.mark.parametrize(("clipped_count", "expected"), [(160, []), (161, [MicrophoneFault(0, "clipping")])])
def test_clipping_threshold_is_one_percent_of_samples(clipped_count, expected):
    audio = generate_noise(-60)[:, :1]
    audio[:clipped_count] = 0.981
    assert detect_faults(audio) == expected


def test_briefly_clipping_impulse_is_still_scored():
    microphones = MicrophoneMonitor(2)
    for seed in range(4):
        microphones.check_chunk(generate_noise(0, seed).clip(-1, 1))
        assert microphones.is_usable
        assert not microphones.faults
