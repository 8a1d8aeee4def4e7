import numpy as np
import pytest

from edge_asd.audio import synthetic
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.fitting.bank import fit_bank, fit_known_faults
from tests.fixtures.banks import (
    compute_scores,
    compute_sustained_score,
    fit_test_bank,
    make_reference,
    score_windows,
)


def generate_faulty_audio(machine, kind, level_db, seed, duration_s=30):
    """Return dual-channel audio with a fault. `seed` selects the segment of the fault signal."""
    fault = np.roll(synthetic.generate_fault(kind, duration_s), 9973 * seed)
    audio = machine.generate_audio(duration_s, seed) + synthetic.MACHINE_RMS * 10 ** (level_db / 20) * fault
    return synthetic.simulate_two_microphones(audio, seed=seed)


SUBTHRESHOLD_DB = -19


@pytest.fixture(scope="module")
def bank_with_faults(model, bank, machine):
    examples = [
        make_reference(generate_faulty_audio(machine, "leak", SUBTHRESHOLD_DB, 10), "fault", label="leak"),
        make_reference(generate_faulty_audio(machine, "bearing", -8, 11)[:, :1], "fault", label="bearing"),
    ]
    return Bank.from_bytes(fit_known_faults(model, bank, examples).to_bytes())


@pytest.mark.parametrize("channels", [1, 2])
def test_subthreshold_fault_alarms_after_fitting(model, bank, bank_with_faults, machine, channels):
    audio = generate_faulty_audio(machine, "leak", SUBTHRESHOLD_DB, 20)
    assert compute_sustained_score(compute_scores(model, bank, audio, channels=channels)) < 1
    assert compute_sustained_score(compute_scores(model, bank_with_faults, audio, channels=channels)) > 1


def test_known_faults_do_not_degrade_normal_or_unknown_fault_scores(model, bank, bank_with_faults, machine):
    normal = synthetic.simulate_two_microphones(machine.generate_audio(120, seed=21), seed=21)
    assert compute_sustained_score(compute_scores(model, bank_with_faults, normal)) < 0.5
    other_fault = generate_faulty_audio(machine, "imbalance", -3, 22)
    assert (
        compute_scores(model, bank_with_faults, other_fault) > 0.97 * compute_scores(model, bank, other_fault)
    ).all()


@pytest.mark.parametrize(
    ("kind", "expected_label"), [("leak", "leak"), ("bearing", "bearing"), ("tone", None)]
)
def test_window_reports_resembling_fault_label(model, bank_with_faults, machine, kind, expected_label):
    audio = generate_faulty_audio(machine, kind, SUBTHRESHOLD_DB + 3 if kind == "leak" else -6, 23, 14)
    assert {window.resembles for window in score_windows(model, bank_with_faults, audio)} == {expected_label}


def test_unlabelled_fault_is_independent_of_a_single_channel_noise_reference(model, bank, machine):
    fault = make_reference(generate_faulty_audio(machine, "leak", SUBTHRESHOLD_DB, 10, 14), "fault")
    noise = make_reference(machine.generate_audio(10, seed=1) / 100, "noise")
    expected, actual = (
        fit_known_faults(model, bank, references).get_fault_classifier()
        for references in ([fault], [noise, fault])
    )
    np.testing.assert_array_equal(actual.filters, expected.filters)


def test_shared_fault_excludes_difference_between_machines(model, machine):
    def simulate_peer_machine(audio):
        return np.convolve(audio[:, 0], [1.5, 0.6], "same")

    bank = fit_test_bank(model, generate_faulty_audio(machine, "leak", -200, 0, 150)[:, 0])
    shared = [
        make_reference(
            simulate_peer_machine(generate_faulty_audio(machine, "leak", SUBTHRESHOLD_DB + 1, 30)), "fault"
        ),
        make_reference(simulate_peer_machine(generate_faulty_audio(machine, "leak", -200, 31, 100)), "peer"),
    ]
    audio = generate_faulty_audio(machine, "leak", SUBTHRESHOLD_DB + 1, 32)[:, 0]
    assert (
        compute_sustained_score(compute_scores(model, bank, audio))
        < 1
        < compute_sustained_score(compute_scores(model, fit_known_faults(model, bank, shared), audio))
    )


def test_fault_is_detected_in_one_of_two_modes(model, machine):
    def generate_leak(level_db, seed, duration_s=26):
        fault = np.roll(synthetic.generate_fault("leak", duration_s), 9973 * seed)
        return (
            machine.generate_audio(duration_s, seed) + synthetic.MACHINE_RMS * 10 ** (level_db / 20) * fault
        )

    second_mode = synthetic.Machine(4)
    bank = fit_bank(
        model,
        [
            make_reference(machine.generate_audio(120)),
            make_reference(second_mode.generate_audio(70), label="fast"),
        ],
    )
    bank_with_faults, test_audio = (
        fit_known_faults(model, bank, [make_reference(generate_leak(-17, 5), "fault")]),
        generate_leak(-17, 6),
    )
    assert compute_sustained_score(
        compute_scores(model, bank_with_faults, test_audio)
    ) > 1.5 * compute_sustained_score(compute_scores(model, bank, test_audio))
    for normal in (machine, second_mode):
        assert (
            compute_sustained_score(
                compute_scores(model, bank_with_faults, normal.generate_audio(26, seed=7))
            )
            < 0.8
        )


def test_removing_all_faults_restores_original_bank(model, bank, bank_with_faults):
    assert fit_known_faults(model, bank_with_faults, []).to_bytes() == bank.to_bytes()
