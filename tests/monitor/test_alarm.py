import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.config.schema import AlarmConfig
from edge_asd.detector import WindowScore
from edge_asd.monitor.alarm import LevelDebouncer
from edge_asd.monitor.condition import AlarmCondition
from edge_asd.monitor.pipeline import AlarmPipeline
from tests.fixtures.monitor import RUNNING_DBFS, generate_chunk


def feed_scores(scores, alarm=None, off=False, running=None):
    """Return the alarm level after each score."""
    alarm, levels = alarm or AlarmCondition(AlarmConfig()), []
    pipeline = AlarmPipeline(AlarmConfig(), [0], alarm)
    pipeline.is_scoring = True
    for index, score in enumerate(scores):
        pipeline.check_chunk(chunk := generate_chunk(RUNNING_DBFS, index), index)
        alarm.push_chunk(chunk)
        pipeline.process_window(WindowScore(0, 10, score, "", (), off, None, ("", 0)), running)
        levels.append(alarm.level)
    return levels


@pytest.fixture
def alarm():
    return AlarmCondition(AlarmConfig())


def test_alarm_follows_on_and_off_delays():
    assert feed_scores([2] * 20 + [0] * 40) == ["normal"] * 15 + ["alarm"] * 35 + ["normal"] * 10


def test_warning_is_not_active(alarm):
    assert feed_scores([0.9] * 20, alarm)[-1] == "warning"
    assert not alarm.active


@given(st.lists(st.tuples(st.integers(1, 14), st.integers(1, 30)), min_size=1, max_size=20))
def test_impulses_separated_by_a_normal_window_raise_no_alarm(run_lengths):
    scores = [score for high_count, low_count in run_lengths for score in [50] * high_count + [0] * low_count]
    debouncer = LevelDebouncer(AlarmConfig())
    for score in scores:
        debouncer.update_state(score)
        assert debouncer.level == "normal"


def test_score_near_threshold_does_not_chatter():
    assert set(feed_scores([2] * 16 + [0.5, 0.5, 0.5, 1.1] * 50)[15:]) == {"alarm"}


@pytest.mark.parametrize("score", [math.nan, math.inf, -math.inf])
def test_non_finite_score_neither_raises_nor_clears(score):
    assert set(feed_scores([score] * 100)) == {"normal"}
    assert set(feed_scores([score] * 100, AlarmCondition(AlarmConfig(), "alarm"))) == {"alarm"}


@pytest.mark.parametrize("stop_signal", [{"off": True}, {"running": False}])
def test_stopped_machine_raises_no_alarm_and_restarts_with_grace_period(alarm, stop_signal):
    assert set(feed_scores([9] * 100, alarm, **stop_signal)) == {"normal"}
    assert alarm.run.state == "off"
    levels = feed_scores([9] * 100, alarm, running=True if "running" in stop_signal else None)
    assert levels.index("alarm") == 30 + 15


def test_impulse_while_stopped_is_not_a_start(alarm):
    feed_scores([9] * 10, alarm, off=True)
    feed_scores([9] * 14, alarm)
    assert alarm.run.state == "off"


def test_brief_off_classification_triggers_no_grace_period(alarm):
    feed_scores([0], alarm)
    feed_scores([9] * 3, alarm, off=True)
    assert feed_scores([9] * 45, alarm).index("alarm") == 10 + 15  # 10 windows hold the restart.


def test_stop_with_running_tag_set_alarms_at_any_score(alarm):
    assert feed_scores([0] * 16, alarm, off=True, running=True)[-1] == "alarm"
    assert alarm.run.is_unexpected_stop


def test_inhibit_pauses_on_delay_and_clears_no_alarm():
    debouncer = LevelDebouncer(AlarmConfig())
    for count, inhibit, expected_level in [
        (10, False, "normal"),
        (50, True, "normal"),
        (6, False, "alarm"),
        (50, True, "alarm"),
    ]:
        for _ in range(count):
            debouncer.update_state(2, inhibit)
        assert debouncer.level == expected_level
