import numpy as np

from edge_asd.monitor.drift import DriftDetector
from edge_asd.monitor.health import Diagnostic, merge_diagnostics


def test_drift_is_reported_after_one_hour_and_persists_across_restart():
    drift, rng = DriftDetector(), np.random.default_rng(0)
    for score in rng.normal(0.6, 0.1, 3599):
        drift.add_score(score)
    assert not drift.has_drifted
    drift.add_score(0.6)
    assert drift.has_drifted
    assert DriftDetector(drift.dump_state()).has_drifted


def test_transient_noise_is_not_drift():
    drift = DriftDetector()
    for time_s in range(7200):
        drift.add_score(20 if time_s % 40 < 13 else 0.1)
    assert drift.median_score == 0.1


def test_merged_diagnostic_has_most_severe_status_and_all_reasons():
    diagnostics = [
        Diagnostic("maintenance_required", "a"),
        Diagnostic("failure", "b"),
        Diagnostic("function_check", "c"),
    ]
    assert merge_diagnostics(diagnostics) == Diagnostic("failure", "b; c; a")
