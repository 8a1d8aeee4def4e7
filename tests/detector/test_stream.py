"""End-to-end tests of the detector, from audio to scores."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_asd.audio import RATE_HZ, files, synthetic
from edge_asd.config.schema import ScoringConfig
from edge_asd.detector import Detector, score_batch
from edge_asd.errors import EdgeAsdError
from edge_asd.models.loader import load_model
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.fitting.bank import fit_bank, fit_clips
from edge_asd.utils import parallel
from tests.fixtures.banks import (
    compute_scores,
    compute_sustained_score,
    fit_test_bank,
    make_reference,
    score_windows,
)

PINNED_PATH = Path(__file__).with_name("pinned.json")


@pytest.fixture(scope="module")
def normal_audio(machine):
    return synthetic.simulate_two_microphones(machine.generate_audio(40, seed=1), seed=1)


def generate_faulty_audio(machine, kind, level_db, duration_s=30):
    fault = synthetic.MACHINE_RMS * 10 ** (level_db / 20) * synthetic.generate_fault(kind, duration_s)
    return machine.generate_audio(duration_s, seed=2) + fault


@settings(max_examples=15)
@given(boundaries=st.lists(st.integers(0, 18 * RATE_HZ), max_size=12), channels=st.sampled_from([1, 2]))
def test_scores_do_not_depend_on_block_boundaries(model, bank, normal_audio, boundaries, channels):
    audio, detector = normal_audio[: 18 * RATE_HZ], Detector(model, bank, channels)
    windows = [
        window for block in np.split(audio, sorted(boundaries)) for window in detector.push_block(block)
    ]
    assert [window.start_s for window in windows] == list(range(9))
    expected = compute_scores(model, bank, audio, channels=channels)
    np.testing.assert_allclose([window.score for window in windows], expected, atol=1e-3)


def test_batched_scores_equal_individual_scores(model, bank, normal_audio):
    recordings = [
        normal_audio[: 13 * RATE_HZ],
        normal_audio[RATE_HZ // 3 : 15 * RATE_HZ],
        normal_audio[5 * RATE_HZ :, :1],
        normal_audio[:99],
    ]
    jobs = [(Detector(model, bank, audio.shape[1]), audio) for audio in recordings]
    for audio, windows in zip(recordings, score_batch(jobs), strict=True):
        expected = compute_scores(model, bank, audio, channels=audio.shape[1])
        np.testing.assert_allclose([window.score for window in windows], expected, atol=1e-3)


def test_ten_seconds_produce_exactly_one_window(model, bank, normal_audio):
    assert len(score_windows(model, bank, normal_audio[: 10 * RATE_HZ])) == 1
    assert not score_windows(model, bank, normal_audio[: 10 * RATE_HZ - 1])


def compute_pinned_features(model):
    """After an intended feature change, write this result to PINNED_PATH and increment FEATURES_REVISION."""
    audio = synthetic.simulate_two_microphones(synthetic.Machine().generate_audio(10), snr_db=3)
    resampled = soxr.resample(soxr.resample(audio, RATE_HZ, 48_000), 48_000, RATE_HZ)
    return {
        f"{name}, {channels}": view[0].mean(axis=1).astype(float).round(3).tolist()
        for channels in (1, 2)
        for name, view in model.extract_features(resampled[:, :channels]).views.items()
    }


def test_features_match_pinned_values(model):
    expected, actual = json.loads(PINNED_PATH.read_text()), compute_pinned_features(model)
    assert actual.keys() == expected.keys()
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], atol=0.02, err_msg=name)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("kind", synthetic.FAULTS)
def test_fault_alarms_with_one_or_two_channels(model, bank, machine, normal_audio, kind, channels):
    audio = synthetic.simulate_two_microphones(generate_faulty_audio(machine, kind, -3), seed=2)
    assert compute_sustained_score(compute_scores(model, bank, normal_audio, channels=channels)) < 0.5
    assert compute_sustained_score(compute_scores(model, bank, audio, channels=channels)) > 1


def test_score_reports_changed_band(model, bank, machine):
    tone = 0.02 * np.sin(2 * np.pi * 3000 * np.arange(12 * RATE_HZ) / RATE_HZ)
    for window in score_windows(
        model, bank, synthetic.simulate_two_microphones(machine.generate_audio(12, seed=2) + tone)
    ):
        low_hz, high_hz = window.bands_hz[0]
        assert low_hz < 3000 < high_hz


def test_far_microphone_suppresses_background_noise(model, bank, machine):
    audio = synthetic.simulate_two_microphones(machine.generate_audio(30, seed=2), snr_db=-3, seed=2)
    dual_score, close_score = (
        compute_sustained_score(compute_scores(model, bank, audio, channels=count)) for count in (2, 1)
    )
    assert dual_score < close_score / 2
    assert dual_score < 1 < close_score


@pytest.mark.parametrize("drift_db", [(1.5, 1.5), (-1.5, -1.5), (1.5, 0), (0, -1.5), (-1.5, 1.5)])
def test_microphone_gain_drift_does_not_alarm(model, bank, normal_audio, drift_db):
    for channels in (1, 2):
        assert (
            compute_sustained_score(
                compute_scores(model, bank, normal_audio * 10 ** (np.array(drift_db) / 20), channels=channels)
            )
            < 0.8
        )


def test_large_level_increase_alarms(model, bank, normal_audio):
    assert compute_sustained_score(compute_scores(model, bank, normal_audio * 2.5)) > 1


@pytest.mark.parametrize("scale", [0, 1e-7, 1e6])
def test_extreme_amplitudes_produce_finite_scores(model, bank, normal_audio, scale):
    scores = compute_scores(model, bank, normal_audio[: 11 * RATE_HZ] * scale)
    assert np.isfinite(scores).all()
    assert (scores > 1).all()


@pytest.mark.parametrize(
    "scoring",
    [
        {"method": "beam", "pooling": "rdp", "rescaling": "varmin"},
        {"method": "adabeam"},
        {"method": "freq_ap", "rescaling": "smote"},
        {"method": "global_ap", "pooling": "max"},
        {"rescaling": "varmin", "max_entries": 16},
    ],
)
def test_all_scoring_methods_detect_high_level_fault(machine, normal_audio, scoring):
    model = load_model(scoring=ScoringConfig(**scoring))
    bank = Bank.from_bytes(
        fit_test_bank(model, synthetic.simulate_two_microphones(machine.generate_audio(80))).to_bytes()
    )
    fault = synthetic.simulate_two_microphones(generate_faulty_audio(machine, "leak", 6, 12))
    assert compute_scores(model, bank, fault).min() > compute_scores(model, bank, normal_audio).max()


def test_detector_rejects_bank_of_another_model(bank):
    with pytest.raises(EdgeAsdError, match="is for model"):
        Detector(load_model(scoring=ScoringConfig(method="beam")), bank)


def test_rare_second_mode_scores_as_normal(machine):
    model, second_mode = load_model(scoring=ScoringConfig(max_entries=40)), synthetic.Machine(4)
    bank = fit_bank(
        model,
        [
            make_reference(machine.generate_audio(300)),
            make_reference(second_mode.generate_audio(30), label="slow"),
        ],
    )
    assert bank.summary["entries"] == 40
    assert compute_sustained_score(compute_scores(model, bank, second_mode.generate_audio(30, seed=1))) < 1


def test_short_recordings_of_other_modes_preserve_sensitivity(model, machine):
    bank = fit_test_bank(
        model,
        machine.generate_audio(280),
        *(synthetic.Machine(seed).generate_audio(60) for seed in (4, 5, 6)),
    )
    assert (
        compute_sustained_score(compute_scores(model, bank, generate_faulty_audio(machine, "leak", -10))) > 1
    )


@pytest.mark.parametrize("label", ["rough", None])
def test_high_variance_mode_preserves_sensitivity_of_steady_mode(model, machine, label):
    def generate_unsteady_audio(duration_s, seed):
        gain_db = np.random.default_rng(seed).uniform(-6, 6, duration_s // 10).repeat(10 * RATE_HZ)
        return synthetic.Machine(4).generate_audio(duration_s, seed) * 10 ** (gain_db / 20)

    references = [
        make_reference(machine.generate_audio(120)),
        make_reference(generate_unsteady_audio(90, 0), label=label),
    ]
    bank = Bank.from_bytes(fit_bank(model, references).to_bytes())
    assert (
        compute_sustained_score(compute_scores(model, bank, generate_faulty_audio(machine, "leak", -10))) > 1
    )
    assert compute_sustained_score(compute_scores(model, bank, generate_unsteady_audio(40, 1))) < 1


def test_mostly_silent_calibration_is_rejected(model, machine):
    gated = np.where(np.arange(200 * RATE_HZ) // RATE_HZ % 3, 0, machine.generate_audio(200))
    with pytest.raises(EdgeAsdError, match="are silence"):
        fit_test_bank(model, gated)


def test_calibration_summary_reports_outlier_interval(model, machine):
    audio = machine.generate_audio(300)
    audio[100 * RATE_HZ : 125 * RATE_HZ] += 0.1 * synthetic.generate_fault("leak", 25)
    (interval,) = fit_test_bank(model, audio).summary["outliers"]
    assert 88 <= interval["start_s"] <= 100
    assert 125 <= interval["end_s"] <= 137


def test_calibration_transients_preserve_sensitivity(model, machine):
    audio = machine.generate_audio(300)
    for index, start in enumerate(range(20 * RATE_HZ, len(audio), 40 * RATE_HZ)):
        audio[start : start + 2 * RATE_HZ] += 3 * synthetic.Machine(100 + index).generate_audio(2)
    assert (
        compute_sustained_score(
            compute_scores(model, fit_test_bank(model, audio), generate_faulty_audio(machine, "leak", -10))
        )
        > 1
    )


def test_duplicate_audio_is_counted_once(model, machine):
    audio = machine.generate_audio(75)
    once, twice = fit_test_bank(model, audio), fit_test_bank(model, audio, audio)
    assert twice.summary["normal_s"] == 75
    assert twice.compute_threshold().level == pytest.approx(once.compute_threshold().level)
    with pytest.raises(EdgeAsdError, match="copies or loops"):
        fit_test_bank(model, np.tile(audio[: 15 * RATE_HZ], 8))


def test_gear_scores_are_robust_to_resampling_and_gain(model, data_directory):
    calibration, normal, fault = (
        files.read(data_directory / f"stream/gear_{name}.flac") for name in ("calibration", "normal", "fault")
    )
    bank, scores = fit_test_bank(model, calibration), {}
    for name, audio in {"normal": normal, "fault": fault}.items():
        scores[name] = compute_scores(model, bank, audio)
        resampled = soxr.resample(soxr.resample(audio, RATE_HZ, 48_000), 48_000, RATE_HZ)
        assert np.abs(compute_scores(model, bank, resampled) - scores[name]).mean() < 0.03
    assert compute_sustained_score(scores["normal"]) < 0.8
    assert scores["fault"].min() > 1
    assert compute_sustained_score(compute_scores(model, bank, normal * 10 ** (1.5 / 20))) < 0.8


def test_fit_with_obsolete_class_names_is_rejected_but_its_summary_is_readable(bank):
    with np.load(io.BytesIO(bank.to_bytes())) as file:
        arrays = dict(file)
    arrays["tree"] = np.frombuffer(arrays["tree"].tobytes().replace(b'"MemoryBank"', b'"Memory"'), np.uint8)
    np.savez(buffer := io.BytesIO(), **arrays)
    with pytest.raises(EdgeAsdError, match="another release"):
        Bank.from_bytes(buffer.getvalue())
    assert Bank.read_summary(buffer.getvalue()) == bank.summary


def test_clip_bank_from_workers_equals_in_process_bank(model, machine, monkeypatch):
    references = [make_reference(machine.generate_audio(10, seed)) for seed in range(8)]
    monkeypatch.setattr(parallel, "WORKER_START_DELAY_S", 0)
    scores = []
    for core_count in (1, 2):
        monkeypatch.setattr("edge_asd.scoring.fitting.bank.get_core_count", lambda _, count=core_count: count)
        scores.append(fit_clips(model, references).get_scorer().held_out_scores)
    np.testing.assert_allclose(*scores, rtol=1e-4)


def test_copies_of_a_clip_count_once(model, machine):
    references = [make_reference(machine.generate_audio(10, seed)) for seed in range(8)]
    once, twice = (fit_clips(model, clips).get_scorer() for clips in (references, references * 2))
    np.testing.assert_allclose(twice.held_out_scores, once.held_out_scores)
    with pytest.raises(EdgeAsdError, match="1 distinct normal clips"):
        fit_clips(model, references[:1] * 8)


def test_score_reports_each_band_once(model, bank, machine):
    audio = generate_faulty_audio(machine, "bearing", -3, 12)[:, None]
    for window in score_windows(model, bank, audio, channels=1):
        assert 0 < len(window.bands_hz) == len(set(window.bands_hz))
