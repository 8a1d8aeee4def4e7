"""The detector distinguishes faults from changes of speed, operating mode and DC offset."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.api import Listener
from edge_asd.audio import RATE_HZ, synthetic
from edge_asd.config.schema import ScoringConfig
from edge_asd.models.frontend import modulation
from edge_asd.models.loader import load_model
from edge_asd.models.windowed import EMBEDDING_VIEW
from edge_asd.scoring.memory_bank import MemoryBank
from edge_asd.scoring.persistence import HORIZON_S, EvidenceAccumulator
from edge_asd.views import TONES
from tests.fixtures.banks import compute_scores, compute_sustained_score, fit_test_bank

SHAFT_HZ, ORDERS = 49, (3, 7, 12, 19, 31, 47, 66, 90)


def generate_motor(duration_s, speed=1.0, seed=0):
    """Shaft harmonics and a blade-pass modulation follow `speed`; the resonance and the mains hum do not."""
    rng, sample_count = np.random.default_rng(seed), duration_s * RATE_HZ
    angle = 2 * np.pi * SHAFT_HZ * np.cumsum(np.broadcast_to(speed, sample_count)) / RATE_HZ
    noise = np.convolve(
        rng.standard_normal(sample_count), np.sin(np.arange(24) * 0.9) / 4 + (np.arange(24) == 0)
    )
    hum = np.sin(2 * np.pi * 100 * np.arange(sample_count) / RATE_HZ)
    tones = sum(0.3 * np.sin(order * angle) for order in ORDERS)
    return (0.02 * (noise[:sample_count] * (1 + 0.3 * np.sin(2 * angle)) + hum + tones)).astype(np.float32)


def add_bearing_fault(audio):
    return audio + 0.7 * audio.std() * synthetic.generate_fault("bearing", len(audio) / RATE_HZ)


@pytest.fixture(scope="module")
def motor_bank(model):
    return fit_test_bank(model, generate_motor(300))


@pytest.mark.parametrize("speed", [0.98, 0.993, 1.011, 1.02])
def test_slip_is_normal_and_does_not_mask_a_fault(model, motor_bank, speed):
    audio = generate_motor(26, speed, seed=1)
    assert compute_scores(model, motor_bank, audio).max() < 0.8
    assert compute_sustained_score(compute_scores(model, motor_bank, add_bearing_fault(audio))) > 1


@pytest.mark.parametrize("embedding_dim", [100, 512])
def test_slip_compensation_does_not_resample_an_embedding(model, motor_bank, embedding_dim):
    features = model.extract_features(generate_motor(12, 1.02, seed=1)[:, None])
    embedding = np.random.default_rng(0).standard_normal((len(features), 1, embedding_dim), np.float32)
    fused = replace(features, views=features.views | {EMBEDDING_VIEW: embedding})
    compensated = motor_bank.get_scorer().compensate_features(fused)
    assert not np.allclose(compensated.views[TONES], features.views[TONES])
    np.testing.assert_array_equal(compensated.views[EMBEDDING_VIEW], embedding)


def test_uncalibrated_speed_alarms(model, motor_bank):
    assert compute_sustained_score(compute_scores(model, motor_bank, generate_motor(26, 1.08, seed=1))) > 1


def test_speeds_between_calibrated_steps_are_normal(model):
    steps = np.repeat([0.92, 0.96, 1, 1.04, 1.08], 60 * RATE_HZ)
    bank = fit_test_bank(model, generate_motor(300, steps))
    for speed in (0.94, 1.01, 1.06):
        audio = generate_motor(26, speed, seed=1)
        assert compute_scores(model, bank, audio).max() < 0.8
        assert compute_sustained_score(compute_scores(model, bank, add_bearing_fault(audio))) > 1


def test_dc_offset_does_not_change_scores(model, bank, machine):
    audio = synthetic.simulate_two_microphones(machine.generate_audio(14, seed=1), seed=1)
    expected = compute_scores(model, bank, audio)
    np.testing.assert_allclose(
        compute_scores(model, bank, audio + np.array([0.05, -0.02])), expected, atol=0.005
    )


def test_modulation_spectrum_locates_rate_and_carrier_at_any_gain():
    time_s = np.arange(RATE_HZ) / RATE_HZ
    noise = np.random.default_rng(0).standard_normal(RATE_HZ)
    audio = (0.1 * noise + (1 + np.sin(2 * np.pi * 37 * time_s)) * np.sin(2 * np.pi * 2500 * time_s))[None]
    power = modulation.compute_band_modulation_power(audio.astype(np.float32))[0]
    band, rate_index = np.unravel_index(power.argmax(), power.shape)
    assert (band, modulation.BAND_RATES_HZ[rate_index]) == (3, 37)
    quiet_power = modulation.compute_band_modulation_power(1e-3 * audio.astype(np.float32))[0]
    np.testing.assert_allclose(quiet_power, power, rtol=0.01, atol=0.1)


def test_interpolated_distance_is_small_between_entries():
    entries = np.array([[0, 0], [10, 0]], np.float32)[:, None]
    bank, queries = MemoryBank.from_view(entries, cosine=False), np.array([[[5, 0]], [[5, 4]]], np.float32)
    indices = bank.find_neighbours(queries)[..., :2]
    np.testing.assert_allclose(bank.compute_distances(queries, indices), [[0, 4]], atol=1e-3)


def test_density_rescaling_keeps_a_paper_method_sensitive_beside_an_unsteady_mode(machine):
    gain_db = np.random.default_rng(0).uniform(-6, 6, 12).repeat(10 * RATE_HZ)
    unsteady = synthetic.Machine(4).generate_audio(120) * 10 ** (gain_db / 20)
    calibration, scores = np.concatenate([machine.generate_audio(120), unsteady]), {}
    for rescaling in ("none", "density"):
        model = load_model(scoring=ScoringConfig(method="beam", rescaling=rescaling))
        faulty = add_bearing_fault(machine.generate_audio(14, seed=1))
        scores[rescaling] = compute_scores(model, fit_test_bank(model, calibration), faulty).min()
    assert scores["density"] > max(1, 1.5 * scores["none"])


def test_faint_lasting_fault_alarms_after_minutes_and_clears(model):
    # A long calibration is needed to tell a faint fault from drift. The duration is set to save test time.
    bank = fit_test_bank(model, generate_motor(150))
    bank.summary["normal_s"] = 3600
    faulty = generate_motor(200, seed=2) * (
        1 + 0.07 * np.sin(2 * np.pi * 23 * np.arange(200 * RATE_HZ) / RATE_HZ)
    )
    assert compute_scores(model, bank, faulty[: 40 * RATE_HZ]).max() < 0.8
    windows = Listener(model, bank).score(np.concatenate([faulty, generate_motor(70, seed=3)]), RATE_HZ)
    alarm_times_s = [window.end_s for window in windows if window.alarm]
    assert 120 < alarm_times_s[0] < 190
    assert not windows[-1].alarm


@given(st.lists(st.floats(0, 1e6), max_size=HORIZON_S * 2 // 3 - 1))
def test_short_noise_of_any_level_does_not_accumulate(evidence):
    accumulator = EvidenceAccumulator()
    assert all(accumulator.add_evidence(value) == -math.inf for value in evidence + [0] * HORIZON_S)


def test_evidence_near_the_threshold_does_not_chatter():
    accumulator = EvidenceAccumulator()
    is_high = [accumulator.add_evidence(value) >= 1 for value in [1.1] * 130 + [1.1, 0.9] * 200 + [0] * 20]
    assert np.count_nonzero(np.diff(is_high)) == 2
    assert not is_high[-1]
