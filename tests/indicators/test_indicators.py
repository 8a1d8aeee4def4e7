"""Condition indicators against signals whose level, crest factor and kurtosis are known."""

import numpy as np
import pytest

from edge_asd.audio import RATE_HZ
from edge_asd.messages import BAND_FIELDS
from edge_asd.monitor.indicators import IndicatorAccumulator


def generate_noise(duration_s, rms, seed):
    return np.random.default_rng(seed).normal(0, rms, (duration_s * RATE_HZ, 1)).astype(np.float32)


def measure_indicators(audio, baseline):
    accumulator = IndicatorAccumulator()
    for chunk in audio.reshape(-1, RATE_HZ):
        accumulator.add_chunk(chunk, baseline)
    return accumulator.collect_fields()


def test_tone_raises_only_its_octave_band(fit_baseline):
    baseline = fit_baseline(generate_noise(60, 0.01, seed=0))
    band_power = 0.01**2 * 707 / 8000
    tone = np.sqrt(2 * 9 * band_power) * np.sin(2 * np.pi * 1100 * np.arange(60 * RATE_HZ) / RATE_HZ)
    fields = measure_indicators(generate_noise(60, 0.01, seed=1) + tone[:, None].astype(np.float32), baseline)
    levels_db = {center_hz: fields[field] for center_hz, field in BAND_FIELDS.items()}
    assert levels_db == pytest.approx(dict.fromkeys(BAND_FIELDS, 0) | {1000: 10}, abs=0.5)
    assert fields["level_db"] == pytest.approx(10 * np.log10(1 + 9 * 707 / 8000), abs=0.1)


def test_sine_with_a_dc_offset_and_gaussian_noise_have_their_textbook_values(baseline):
    sine = (0.3 + 0.1 * np.sin(2 * np.pi * 997 * np.arange(3 * RATE_HZ) / RATE_HZ)).astype(np.float32)
    fields = measure_indicators(sine, baseline)
    expected = {"measured_s": 3, "level_dbfs": -23.01, "crest_factor": 1.41, "kurtosis": 1.5}
    assert {name: fields[name] for name in expected} == pytest.approx(expected, abs=0.02)
    assert measure_indicators(generate_noise(10, 1e-5, seed=0), baseline)["kurtosis"] == pytest.approx(
        3, abs=0.05
    )


def test_change_between_calibrated_modes_reads_0_db(fit_baseline):
    calibration, audio = (
        np.concatenate([generate_noise(30, rms, seed) for rms in (0.01, 0.05)]) for seed in (0, 1)
    )
    baseline = fit_baseline(calibration)
    assert measure_indicators(audio[: 40 * RATE_HZ], baseline)["level_db"] == pytest.approx(0, abs=0.1)


def test_stops_in_the_calibration_are_no_operating_point(fit_baseline):
    cycles = [generate_noise(25, (0.05, 0.002)[index % 2], seed=index) for index in range(10)]
    baseline = fit_baseline(np.concatenate(cycles), noise=generate_noise(20, 0.002, seed=10))
    fields = measure_indicators(generate_noise(10, 0.005, seed=11), baseline)
    assert fields["level_db"] == pytest.approx(-20, abs=0.2)
