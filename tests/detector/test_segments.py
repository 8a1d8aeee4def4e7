"""Outliers and change points of a calibration."""

import numpy as np
import pytest

from edge_asd.audio import RATE_HZ
from edge_asd.audio.synthetic import MACHINE_RMS, Machine, generate_fault
from edge_asd.detector import Detector
from edge_asd.scoring.fitting import sampling
from edge_asd.scoring.fitting.bank import fit_bank
from tests.fixtures.banks import make_reference

HEALTHY = Machine(3).generate_audio(300)
FAULT = MACHINE_RMS * generate_fault("bearing", 300)
FAULTY_PROBE = (Machine(3).generate_audio(12, seed=1) + FAULT[: 12 * RATE_HZ])[:, None]


def add_fault(*spans_s):
    audio = HEALTHY.copy()
    for start_s, end_s in spans_s:
        audio[start_s * RATE_HZ : end_s * RATE_HZ] += FAULT[start_s * RATE_HZ : end_s * RATE_HZ]
    return audio


def detects_fault(model, bank):
    return min(window.score for window in Detector(model, bank).push_block(FAULTY_PROBE)) >= 1


def get_change_times_s(bank):
    return [spans[0]["start_s"] for spans in bank.summary["segments"][1:]]


def test_brief_outlier_is_named_and_left_out(model):
    bank = fit_bank(model, [make_reference(add_fault((100, 140)))])
    (outlier,) = bank.summary["outliers"]
    assert outlier["excluded"] and 90 <= outlier["start_s"] <= 100 and 140 <= outlier["end_s"] <= 150
    assert detects_fault(model, bank) and not bank.summary["segments"]


@pytest.mark.parametrize(
    ("spans_s", "expected_times_s"),
    [([(120, 180)], [120, 180]), ([(240, 300)], [240]), ([(80, 100), (220, 240)], [])],
    ids=["one minute", "last minute", "recurring"],
)
def test_long_or_recurring_mode_stays_normal(model, spans_s, expected_times_s):
    bank = fit_bank(model, [make_reference(add_fault(*spans_s))])
    assert not bank.summary["outliers"] and not detects_fault(model, bank)
    assert get_change_times_s(bank) == pytest.approx(expected_times_s, abs=8)


def test_times_are_exact_if_the_calibration_is_too_long_to_keep_every_window(model, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_SAMPLE_SIZE", 50)
    monkeypatch.setattr(model, "max_entries", 40)
    audio = add_fault((217, 300))
    audio[90 * RATE_HZ : 100 * RATE_HZ] += MACHINE_RMS * generate_fault("leak", 10)
    bank = fit_bank(model, [make_reference(audio)])
    (outlier,) = bank.summary["outliers"]
    assert (outlier["start_s"], outlier["end_s"]) == pytest.approx((85, 105), abs=5)
    assert get_change_times_s(bank) == pytest.approx([217], abs=8)


def test_outlying_clip_is_left_out_of_a_collection_but_not_if_it_is_named(model):
    clips = np.split(add_fault((50, 60))[: 150 * RATE_HZ], 15)
    references = [make_reference(clip) for clip in clips]
    assert detects_fault(model, fit_bank(model, references))
    references[5] = make_reference(clips[5], label="purge")
    assert [outlier["excluded"] for outlier in fit_bank(model, references).summary["outliers"]] == [False]
