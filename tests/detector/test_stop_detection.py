"""Stop detection, for calibrations with stops, duty cycles or a low signal-to-noise ratio."""

import numpy as np
import pytest

from edge_asd.audio import RATE_HZ
from edge_asd.audio.synthetic import Machine
from edge_asd.scoring.stop_detection import StopDetector, WindowSpectrumStream


def generate_spectra(duration_s, seed, machine_db):
    """`machine_db` is the level relative to the background noise: a number, or a function of time."""
    time_s = np.arange(duration_s * RATE_HZ) / RATE_HZ
    gain = 10 ** ((machine_db(time_s) if callable(machine_db) else machine_db) / 20)
    audio = np.random.default_rng(seed).normal(0, 1e-3, len(time_s)) * np.hypot(1, gain)
    return WindowSpectrumStream(10).push_block(audio.astype(np.float32)[:, None], np.arange(duration_s - 9))


def fit_stop_detector(machine_db):
    return StopDetector.fit(generate_spectra(200, 0, machine_db), generate_spectra(30, 1, -99))


@pytest.mark.parametrize("ramp_s", [0.1, 20])
def test_stop_during_calibration_is_not_learned_as_running(ramp_s):
    detector = fit_stop_detector(
        lambda t: np.interp(t, [60 - ramp_s, 60, 72, 72 + ramp_s], [20, -30, -30, 20])
    )
    assert detector.detect_stops(generate_spectra(30, 2, -99)).all()
    assert not detector.detect_stops(generate_spectra(30, 3, 20)).any()


def test_duty_cycle_pauses_are_classified_as_running():
    assert (
        not fit_stop_detector(lambda t: np.where(t // 40 % 2, -99, 20))
        .detect_stops(generate_spectra(30, 2, -99))
        .any()
    )


@pytest.mark.parametrize("machine_db", [-10, -3, 3])
def test_low_snr_machine_is_not_classified_as_stopped(machine_db):
    assert not fit_stop_detector(machine_db).detect_stops(generate_spectra(30, 2, machine_db)).any()


@pytest.mark.parametrize(("machine_db", "is_stopped"), [(-15, False), (-25, False), (-99, True)])
def test_much_quieter_machine_is_not_classified_as_stopped(machine_db, is_stopped):
    def compute_spectra(seed, machine_db):
        audio = 10 ** (machine_db / 20) * Machine(3).generate_audio(30, seed)
        audio += np.random.default_rng(seed).normal(0, 1e-3, len(audio))
        return WindowSpectrumStream(10).push_block(audio[:, None], np.arange(21))

    detector = StopDetector.fit(np.tile(compute_spectra(0, 0), (4, 1)), compute_spectra(1, -99))
    assert set(detector.detect_stops(compute_spectra(2, machine_db))) == {is_stopped}
