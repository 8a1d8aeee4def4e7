import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.detector import WindowScore
from edge_asd.monitor.transients import MAX_SURGE_INHIBIT_S, TransientFilter

BASE_LEVEL_DBFS = -40
SURGE_DB = [3] * 2 + [6] * 6 + [3] * 2 + [0] * 10


def count_inhibited_windows(normal_levels_db, anomalous_levels_db):
    """Feed windows with normal scores and then with high scores, given the level of each second."""
    transient_filter, inhibited_count = TransientFilter(0.8), 0
    for index, level_db in enumerate([*normal_levels_db, *anomalous_levels_db]):
        score = 0 if index < len(normal_levels_db) else 5
        window = WindowScore(index, index + 10, score, "", (), False, None, ("", 0))
        inhibited_count += transient_filter.check_window(window, [BASE_LEVEL_DBFS + level_db])
    return inhibited_count


def test_ended_noise_surge_inhibits_alarm():
    assert count_inhibited_windows([0] * 30, SURGE_DB) == MAX_SURGE_INHIBIT_S


def test_impulse_and_sustained_level_step_do_not_inhibit():
    assert count_inhibited_windows([0] * 30, [10] * 4 + [0] * 20) == 0
    assert count_inhibited_windows([0] * 30, [6] * 30) == 0


def test_surges_that_also_occur_with_normal_scores_do_not_inhibit():
    assert count_inhibited_windows(SURGE_DB * 2, SURGE_DB * 2) == 0


@given(st.lists(st.sampled_from([0, 5, 20]), max_size=12))
def test_inhibit_duration_is_bounded(levels_db):
    assert count_inhibited_windows([0] * 10, np.repeat(levels_db, 6)) <= MAX_SURGE_INHIBIT_S
