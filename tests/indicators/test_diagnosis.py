"""Event descriptions, against synthetic faults of known frequency and level."""

import numpy as np
import pytest
from scipy import fft

from edge_asd.audio import RATE_HZ
from edge_asd.audio.analysis import compute_power_spectrum
from edge_asd.audio.synthetic import MACHINE_RMS, Machine, normalize_rms, simulate_two_microphones
from edge_asd.monitor.descriptions import describe_event, format_description
from edge_asd.scoring.diagnosis import diagnose_audio
from tests.fixtures import pump
from tests.fixtures.payloads import make_event

TIME_S = np.arange(10 * RATE_HZ) / RATE_HZ
FREQUENCIES_HZ = fft.rfftfreq(len(TIME_S), 1 / RATE_HZ)


def generate_band_noise(low_hz, high_hz):
    spectrum = fft.rfft(np.random.default_rng(0).standard_normal(len(TIME_S)))
    return normalize_rms(fft.irfft(spectrum * (low_hz <= FREQUENCIES_HZ) * (high_hz > FREQUENCIES_HZ)))


def generate_impacts(rate_hz, low_hz, high_hz):
    decay_s = min(0.01, 0.1 / rate_hz)
    return normalize_rms(
        generate_band_noise(low_hz, high_hz) * np.exp(-((TIME_S - 0.3) % (1 / rate_hz)) / decay_s)
    )


def add_fault(fault, gains=(1, 0.1), level_db=0):
    """Return the normal audio, and the same with `fault` at `level_db` relative to the machine."""
    normal = pump.generate_running(10, seed=5)
    added = MACHINE_RMS * 10 ** (level_db / 20) * np.outer(fault, gains)
    return normal, (normal + added).astype(np.float32)


def measure_change_db(normal, faulty, band_hz=(44, 8000)):
    in_band = (band_hz[0] <= FREQUENCIES_HZ) & (band_hz[1] > FREQUENCIES_HZ)
    normal_power, faulty_power = (
        np.square(abs(fft.rfft(audio[:, 0])))[in_band].sum() for audio in (normal, faulty)
    )
    return 10 * np.log10(faulty_power / normal_power)


@pytest.mark.parametrize("seed", [5, 6, 7])
def test_normal_audio_has_no_findings(baseline, seed):
    findings, level_change_db = diagnose_audio(pump.generate_running(10, seed), baseline)
    assert (findings, level_change_db) == ((), pytest.approx(0, abs=0.5))


def test_description_of_bearing_impacts(baseline):
    normal, faulty = add_fault(generate_impacts(87, 2200, 3800), level_db=4.8)
    findings, level_change_db = diagnose_audio(faulty, baseline)
    band_change_db = round(measure_change_db(normal, faulty, (2000, 4000)))
    assert format_description(findings, level_change_db, "") == (
        f"impacts at 87 Hz, new, in 2-4 kHz (+{band_change_db} dB); level +6 dB"
    )


@pytest.mark.parametrize(
    ("rate_hz", "band_hz", "level_db"),
    [
        (0.7, (1000, 2000), -3),
        (2, (4000, 8000), -3),
        (11.3, (500, 1000), -3),
        (43.7, (1000, 2000), -10),
        (212, (4000, 8000), 0),
    ],
)
def test_impact_rate_and_band(baseline, rate_hz, band_hz, level_db):
    normal, faulty = add_fault(generate_impacts(rate_hz, *band_hz), level_db=level_db)
    (finding, *_), level_change_db = diagnose_audio(faulty, baseline)
    assert finding.kind in ("impacts", "transients")
    assert finding.frequency_hz == pytest.approx(rate_hz, rel=0.01)
    assert (finding.band_hz, finding.ambient) == (band_hz, False)
    assert level_change_db == pytest.approx(measure_change_db(normal, faulty), abs=0.5)


def test_single_knock_has_no_rate(baseline):
    (finding, *_), _ = diagnose_audio(add_fault(generate_impacts(0.1, 1000, 2000), level_db=-6)[1], baseline)
    assert (finding.kind, finding.frequency_hz, finding.band_hz) == ("transients", None, (1000, 2000))


@pytest.mark.parametrize(("frequency_hz", "level_db"), [(49.5, -6), (1234.5, -20), (5810, -10)])
def test_new_tone(baseline, frequency_hz, level_db):
    normal, faulty = add_fault(np.sqrt(2) * np.sin(2 * np.pi * frequency_hz * TIME_S), level_db=level_db)
    (finding,), _ = diagnose_audio(faulty, baseline)
    assert (finding.kind, finding.direction) == ("tone", "new")
    assert finding.frequency_hz == pytest.approx(frequency_hz, abs=0.5)
    assert finding.change_db == pytest.approx(measure_change_db(normal, faulty, finding.band_hz), abs=1.5)


def test_lost_and_louder_tone(fit_baseline):
    tone = np.sin(2 * np.pi * 1234.5 * TIME_S)
    normal, with_tone = add_fault(tone, level_db=-10)
    baseline = fit_baseline(np.tile(with_tone, (3, 1)))
    (lost,), _ = diagnose_audio(normal, baseline)
    (louder,), _ = diagnose_audio(add_fault(tone, level_db=-2)[1], baseline)
    assert (lost.kind, lost.direction, lost.frequency_hz) == ("tone", "gone", pytest.approx(1234.5, abs=0.5))
    assert (louder.kind, louder.direction, louder.change_db) == ("tone", "up", pytest.approx(8, abs=1))


def test_band_noise(baseline):
    normal, faulty = add_fault(generate_band_noise(4500, 7100))
    (finding,), _ = diagnose_audio(faulty, baseline)
    assert (finding.kind, finding.direction) == ("noise", "up")
    assert finding.band_hz == pytest.approx((4500, 7100), rel=0.02)
    assert finding.change_db == pytest.approx(measure_change_db(normal, faulty, finding.band_hz), abs=0.5)


def test_sinusoidal_modulation_is_not_reported_as_impacts(baseline):
    fault = normalize_rms(generate_band_noise(500, 1000) * (1 + 0.8 * np.sin(2 * np.pi * 24.5 * TIME_S)))
    (finding, *_), _ = diagnose_audio(add_fault(fault)[1], baseline)
    assert (finding.kind, finding.frequency_hz, finding.band_hz) == ("modulation", 24.5, (500, 1000))


@pytest.mark.parametrize("gain_db", [-6, 6])
def test_gain_is_one_finding(baseline, gain_db):
    (finding,), level_change_db = diagnose_audio(pump.generate_running(10, 5, 10 ** (gain_db / 20)), baseline)
    assert (finding.kind, finding.direction) == ("noise", "up" if gain_db > 0 else "down")
    assert level_change_db == pytest.approx(gain_db, abs=0.5)


@pytest.mark.parametrize("change_percent", [-8, 4])
def test_speed_change(baseline, change_percent):
    source = Machine(3).generate_audio(11, 5)
    resampled = fft.irfft(fft.rfft(source), round(len(source) / (1 + change_percent / 100)))
    audio = simulate_two_microphones(MACHINE_RMS * normalize_rms(resampled[: len(TIME_S)]), 20)
    (finding, *_), _ = diagnose_audio(audio, baseline)
    assert (finding.kind, finding.change_percent) == ("pitch", pytest.approx(change_percent, abs=0.4))


def test_sound_at_both_microphones_is_flagged_and_listed_last(baseline):
    _, faulty = add_fault(generate_band_noise(4500, 7100))
    faulty += (MACHINE_RMS * np.sin(2 * np.pi * 1234.5 * TIME_S))[:, None].astype(np.float32)
    findings, level_change_db = diagnose_audio(faulty, baseline)
    assert [(finding.kind, finding.ambient) for finding in findings] == [("noise", False), ("tone", True)]
    assert "also at the far microphone; level" in format_description(findings, level_change_db, "")


def test_each_operating_mode_is_its_own_reference(fit_baseline):
    def generate_mode_audio(machine_seed, gain, duration_s, seed):
        return simulate_two_microphones(
            gain * Machine(machine_seed).generate_audio(duration_s, seed), 20, seed
        )

    modes = [(1, 1.0), (2, 0.4)]
    baseline = fit_baseline(np.concatenate([generate_mode_audio(*mode, 60, seed=0) for mode in modes]))
    for mode in modes:
        normal = generate_mode_audio(*mode, 10, seed=1)
        assert diagnose_audio(normal, baseline) == ((), pytest.approx(0, abs=0.5))
        faulty = normal + np.outer(normal[:, 0].std() * generate_impacts(87, 2200, 3800), (1, 0.1))
        (finding, *_), level_change_db = diagnose_audio(faulty.astype(np.float32), baseline)
        assert (finding.kind, finding.frequency_hz, level_change_db) == (
            "impacts",
            87,
            pytest.approx(3, abs=0.5),
        )


@pytest.mark.parametrize("gain", [0, 1e-6, 20])
@pytest.mark.parametrize("duration_s", [2, 7])
def test_extreme_audio_gives_finite_findings(baseline, gain, duration_s):
    findings, level_change_db = diagnose_audio(
        gain * pump.generate_running(10, 5)[: duration_s * RATE_HZ], baseline
    )
    assert findings
    assert np.isfinite([level_change_db, *(finding.change_db for finding in findings)]).all()


def test_baseline_levels_are_in_dbfs(fit_baseline):
    audio = np.random.default_rng(0).normal(0.2, (0.1, 0.01), (30 * RATE_HZ, 2)).astype(np.float32)
    baseline = fit_baseline(audio)
    np.testing.assert_allclose(baseline.level_dbfs, [[-20] * 3, [-40] * 3], atol=0.2)
    np.testing.assert_allclose((10 ** (baseline.power_db / 10)).sum(axis=1), (1e-2, 1e-4), rtol=0.05)
    np.testing.assert_allclose(compute_power_spectrum(audio).sum(axis=1), (1e-2, 1e-4), rtol=0.05)


def test_event_without_a_description_keeps_the_text_of_its_view():
    event = make_event("a", view="new_tone", bands_hz=((2400, 3600),), resembles="worn bearing")
    assert describe_event(event) == "a new tone at 2.4-3.6 kHz; like worn bearing"
