"""Events of a whole monitor, across stops, commands and restarts."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Alarm
from edge_asd.monitor.states import TRANSITIONS, State, apply_change, get_event_state
from tests.fixtures.monitor import RUNNING_DBFS, WINDOW_S, MonitorHarness

# The value of "monitor/pump" that release 0.1.0 saves during an acknowledged alarm.
RELEASED_STATE = {
    "format": 1,
    "events": {
        "open": {
            "machine": "pump",
            "time": "2027-01-15T07:59:00.000Z",
            "replay": False,
            "seq": 0,
            "id": "20270115-075000-a1b2c3",
            "change": "acknowledged",
            "active": True,
            "level": "alarm",
            "start": "2027-01-15T07:50:00.000Z",
            "end": None,
            "cause": "sound",
            "peak_score": 3.0,
            "view": "level",
            "bands_hz": [[100, 200]],
            "resembles": None,
            "nearest": ["normal", 0],
            "acknowledged": True,
            "shelved": False,
            "shadow": False,
            "test": False,
            "mark": None,
            "note": None,
        },
        "level": "alarm",
        "count": 4,
        "active": True,
        "score": 2.0,
        "shelved_until": None,
        "shelved_s": None,
    },
    "drift": {"stretches": [], "drifted": False},
    "bank": 1,
}


def get_changes(harness):
    return [event.change for event in harness.events]


def run_cycles(harness, count, run_s, score, stop_s=60):
    for _ in range(count):
        harness.stop_machine(stop_s)
        harness.run_machine(run_s, score)
    harness.stop_machine(stop_s)


def add_knocks(harness, intervals_s):
    for interval_s in intervals_s:
        harness.run_machine(1, 2, RUNNING_DBFS + 10)
        harness.run_machine(interval_s - 1)


def test_state_of_release_0_1_is_restored():
    harness = MonitorHarness(RELEASED_STATE)
    assert (harness.alarm.state, harness.alarm.active, harness.alarm.count) == ("acknowledged", True, 4)
    harness.run_machine(90)
    assert [(event.id, event.change) for event in harness.events] == [("20270115-075000-a1b2c3", "cleared")]
    assert harness.alarm.state == "normal"


def test_invalid_transition_is_refused():
    event = MonitorHarness(RELEASED_STATE).monitor.events.open_event
    with pytest.raises(EdgeAsdError, match="cannot be started: it is acknowledged"):
        apply_change(event, "started", 0)


@pytest.mark.parametrize("has_tag", [False, True])
@pytest.mark.parametrize("run_s", [20, 33, 50, 90])
def test_fault_in_every_run_is_one_event_until_repaired(run_s, has_tag):
    harness = MonitorHarness(has_tag=has_tag)
    run_cycles(harness, 6, run_s, score=3)
    assert get_changes(harness) == ["started"]
    assert (harness.alarm.active, harness.alarm.count) == (True, 1)
    run_cycles(harness, 5, run_s, score=0)
    assert get_changes(harness) == ["started", "cleared"]
    assert harness.events[-1].peak_score == 3


@pytest.mark.parametrize("stop_s", [12, 60])
@pytest.mark.parametrize("run_s", [25, 90])
def test_healthy_cycles_set_no_event_trend_or_status_score(run_s, stop_s):
    harness = MonitorHarness()
    run_cycles(harness, 6, run_s, score=0.1, stop_s=stop_s)
    assert harness.events == []
    assert {score.score for score in harness.scores if not score.off} == {0.1}
    assert harness.monitor.get_status()["score"] is None


def test_stop_without_level_drop_does_not_prevent_clearing():
    harness = MonitorHarness()
    harness.run_machine(40, 3)
    for _ in range(8):
        harness.run_machine(25, 0, level_dbfs=-59)
        harness.stop_machine(30)
    assert get_changes(harness) == ["started", "cleared"]


def test_unlike_noises_during_stop_are_not_a_duty_cycle():
    harness = MonitorHarness()
    for level_dbfs in (-20, -45, -28, -37, -53, -20):
        harness.stop_machine(30)
        harness.run_machine(25, 9, level_dbfs)
    assert harness.events == []


@pytest.mark.parametrize(("score", "last_change"), [(3, "unsuppressed"), (0, "cleared")])
def test_long_stop_suppresses_alarm_until_next_run_decides(score, last_change):
    harness = MonitorHarness()
    harness.run_machine(40, 3)
    harness.stop_machine(320)
    harness.restart_monitor()
    harness.stop_machine(20)
    assert (harness.alarm.state, harness.alarm.active) == ("suppressed_by_design", False)
    harness.run_machine(120, score)
    assert get_changes(harness) == ["started", "suppressed", last_change]
    assert harness.alarm.active == bool(score)


def test_unexpected_stop_clears_when_tag_reports_the_stop():
    harness = MonitorHarness(has_tag=True)
    harness.run_machine(20)
    harness.stop_machine(40, tag=True)
    assert (harness.alarm.active, harness.events[-1].cause) == (True, "stopped")
    harness.stop_machine(31)
    assert get_changes(harness) == ["started", "cleared"]


@pytest.mark.parametrize(
    ("score_before", "score_after", "last_change"),
    [(0, None, "cleared"), (3, None, "suppressed"), (0, 3, "suppressed")],
)
def test_expected_stop_after_restart_clears_only_an_event_without_anomalous_sound(
    score_before, score_after, last_change
):
    harness = MonitorHarness(has_tag=True)
    harness.run_machine(40, score_before)
    harness.stop_machine(40, tag=True)
    if score_after:
        harness.run_machine(15, score_after)
    harness.restart_monitor()
    harness.stop_machine(330)
    assert get_changes(harness)[-1] == last_change


def test_recurring_knock_is_one_event_across_restart_and_clears_after_it_ends():
    harness = MonitorHarness()
    harness.run_machine(20)
    add_knocks(harness, [60] * 4)
    assert [(event.change, event.pattern, event.level) for event in harness.events] == [
        ("started", "recurring", "alarm")
    ]
    harness.restart_monitor()
    harness.run_machine(60)
    add_knocks(harness, [60] * 2)
    assert get_changes(harness) == ["started"]
    harness.run_machine(300)
    assert get_changes(harness) == ["started", "cleared"]


def test_irregular_knock_needs_more_occurrences_with_one_microphone():
    harness = MonitorHarness()
    harness.run_machine(20)
    add_knocks(harness, [20, 70, 35, 110, 45])
    assert harness.events == []
    add_knocks(harness, [20])
    assert get_changes(harness) == ["started"]


def test_resolved_fault_that_persists_opens_new_event_after_on_delay():
    harness = MonitorHarness()
    harness.run_machine(40, 3)
    tracker = harness.monitor.events
    tracker.resolve_event(tracker.open_event, harness.now)
    harness.run_machine(15, 3)
    assert harness.alarm.state == "normal"
    harness.run_machine(1, 3)
    assert len({event.id for event in harness.events}) == 2


class MonitorModel(RuleBasedStateMachine):
    """Checks the published messages, as a subscriber receives them, against what the machine did."""

    GRACE_S, ON_DELAY_S, OFF_DELAY_S, HOLD_S, MAX_SHELVE_S = 12, 12, 4, 15, 40
    SETTLE_S = WINDOW_S + GRACE_S + ON_DELAY_S + 2

    @initialize(has_tag=st.booleans())
    def create_monitor(self, has_tag):
        self.harness = MonitorHarness(
            has_tag=has_tag,
            start_grace_s=self.GRACE_S,
            on_delay_s=self.ON_DELAY_S,
            off_delay_s=self.OFF_DELAY_S,
            stop_hold_s=self.HOLD_S,
        )
        self.latest_events, self.checked_count, self.max_score = {}, 0, 0

    @property
    def tracker(self):
        return self.harness.monitor.events

    @property
    def real_event_id(self):
        event = self.tracker.open_event
        return event.id if event and not event.test else None

    @rule(
        score=st.sampled_from([0, 0.9, 2, 5]), duration_s=st.integers(1, 30), gain_db=st.sampled_from([0, 10])
    )
    def run_machine(self, score, duration_s, gain_db):
        self.max_score = max(self.max_score, score)
        self.harness.run_machine(duration_s, score, RUNNING_DBFS + gain_db * bool(score))

    @rule()
    def run_with_lasting_fault(self):
        """No event is lost."""
        self.max_score = max(self.max_score, 2)
        self.harness.run_machine(self.SETTLE_S + WINDOW_S, 2)
        assert self.real_event_id
        assert self.harness.alarm.level == "alarm"
        assert self.harness.alarm.active != self.tracker.is_shelved

    @precondition(lambda self: self.real_event_id)
    @rule(duration_s=st.integers(WINDOW_S + 6, 40))
    def interrupt_fault_by_stop(self, duration_s):
        """No event is duplicated."""
        self.run_with_lasting_fault()
        event_id = self.real_event_id
        self.harness.stop_machine(duration_s)
        self.run_with_lasting_fault()
        assert self.real_event_id == event_id

    @rule(duration_s=st.integers(WINDOW_S, 40))
    def stop_machine(self, duration_s):
        self.harness.stop_machine(duration_s)
        if duration_s > 2 * WINDOW_S + self.HOLD_S and self.real_event_id:
            assert not self.harness.alarm.active

    @rule()
    def restart_monitor(self):
        event_id, alarm = self.real_event_id, self.harness.alarm
        self.harness.restart_monitor()
        assert self.real_event_id == event_id
        assert self.harness.alarm.count >= alarm.count
        assert (
            self.harness.alarm.unacknowledged_event_id == alarm.unacknowledged_event_id
            or alarm.shelved_until
            or alarm.test
        )

    @rule(duration_s=st.integers(0, MAX_SHELVE_S))
    def shelve_alarm(self, duration_s):
        self.tracker.shelve_alarm(duration_s, self.harness.now, "ana")

    @precondition(lambda self: not self.real_event_id)
    @rule()
    def start_test_alarm(self):
        self.tracker.start_test_alarm(5, self.harness.now)

    @precondition(lambda self: self.latest_events)
    @rule(command=st.sampled_from(["acknowledge", "mark", "resolve"]), index=st.integers(0, 3))
    def send_event_command(self, command, index):
        events = list(self.latest_events.values())
        event, now = events[-1 - index % len(events)], self.harness.now
        if command == "acknowledge":
            assert self.tracker.acknowledge_event(event, now, "ana").acknowledged_by == "ana"
        elif command == "mark":
            assert self.tracker.mark_event(event, "fault", None, now, "ana").marked_by == "ana"
        else:
            assert self.tracker.resolve_event(event, now, "ana").end is not None

    @invariant()
    def check_messages(self):
        self.harness.collect_changes()
        for event in self.harness.events[self.checked_count :]:
            previous = self.latest_events.get(event.id)
            assert (event.change == "started") == (previous is None)
            assert (event.change == "cleared") == (event.end is not None and previous.end is None)
            assert not (previous and previous.end is not None and event.end != previous.end)
            assert (event.peak_score or 0) <= max(self.max_score, 1)
            assert not (event.active and (event.shelved or event.suppressed or event.end))
            assert not (event.acknowledged and event.awaits_acknowledgement)
            if not (event.test or event.shelved) and event.change in TRANSITIONS[get_event_state(previous)]:
                assert get_event_state(event) == TRANSITIONS[get_event_state(previous)][event.change]
            self.latest_events[event.id] = event
            assert sum(latest.end is None for latest in self.latest_events.values()) <= 1
        self.checked_count = len(self.harness.events)
        alarm = next(message for message in reversed(self.harness.messages) if isinstance(message, Alarm))
        open_event = next((event for event in self.latest_events.values() if event.end is None), None)
        assert (alarm.event_id, alarm.active) == (
            (open_event.id, open_event.active) if open_event else (None, False)
        )
        if alarm.unacknowledged_event_id:
            assert self.latest_events[alarm.unacknowledged_event_id].awaits_acknowledgement

    def teardown(self):
        """No event is stuck: normal running and one acknowledgement always lead to the normal state."""
        if not hasattr(self, "harness"):
            return
        self.harness.run_machine(self.SETTLE_S + self.MAX_SHELVE_S)
        for _ in range(100):  # A recurring event outlasts 2.5 of its intervals.
            if self.real_event_id:
                self.harness.run_machine(WINDOW_S)
        if self.harness.alarm.state == "returned_unacknowledged":
            self.tracker.acknowledge_event(None, self.harness.now, "ana")
        self.check_messages()
        assert (self.harness.alarm.state, self.harness.alarm.active) == ("normal", False)
        assert {get_event_state(event) for event in self.latest_events.values()} <= {
            State.NORMAL,
            State.RETURNED_UNACKED,
        }


TestMonitorModel = MonitorModel.TestCase
TestMonitorModel.settings = settings(max_examples=20, stateful_step_count=25, deadline=None)
