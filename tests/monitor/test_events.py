import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.detector import WindowScore
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Alarm, Event
from edge_asd.monitor.events import UPDATE_INTERVAL_S, EventTracker
from edge_asd.monitor.timestamp import Timestamp

START_TIME = 1_800_000_000.0
SCORES_BY_LEVEL = {"normal": 0.1, "warning": 0.9, "alarm": 2.0}


class TrackerHarness:
    """An EventTracker with a simulated clock. It retains all messages, also across restarts."""

    def __init__(self, shadow=False):
        self.now = Timestamp(START_TIME, 0)
        self.tracker = EventTracker("pump", shadow, None, self.now)

    def advance_clock(self, duration_s, jump_s=0):
        self.now = Timestamp(self.now.unix_s + duration_s + jump_s, self.now.monotonic_s + duration_s)
        self.tracker.update_timers(self.now)

    def feed_levels(self, *levels, score=None):
        for level in levels:
            self.advance_clock(1)
            window_score = score or SCORES_BY_LEVEL[level]
            window = WindowScore(0, 10, window_score, level, ((100, 200),), False, None, ("normal", 0))
            self.tracker.update_level(level, window, False, 15, self.now)

    def restart_tracker(self, downtime_s=0, shadow=False):
        state = json.loads(json.dumps(self.tracker.dump_state(self.now)))
        earlier_messages = self.tracker.pending_messages
        self.now = Timestamp(self.now.unix_s + downtime_s, 0)
        self.tracker = EventTracker("pump", shadow, state, self.now)
        self.tracker.pending_messages[:0] = earlier_messages

    def get_fields(self, message_type, *field_names):
        """Return a tuple per message of `message_type`, or the bare value for a single field."""
        messages = [message for message in self.tracker.pending_messages if isinstance(message, message_type)]
        rows = [tuple(getattr(message, name) for name in field_names) for message in messages]
        return [row[0] for row in rows] if len(field_names) == 1 else rows


@pytest.fixture
def harness():
    return TrackerHarness()


def test_anomaly_is_one_event_from_warning_to_clearing(harness):
    harness.feed_levels("normal", "warning", "warning", "alarm")
    harness.feed_levels("alarm", score=7)
    harness.feed_levels("warning", "normal", "normal")
    assert harness.get_fields(Event, "change", "active", "level") == [
        ("started", False, "warning"),
        ("escalated", True, "alarm"),
        ("eased", False, "alarm"),
        ("cleared", False, "alarm"),
    ]
    assert len(set(harness.get_fields(Event, "id"))) == 1
    assert harness.get_fields(Event, "start", "end", "peak_score")[-1] == (
        START_TIME + 2 - 15,
        START_TIME + 7,
        7,
    )
    assert harness.get_fields(Alarm, "level") == ["normal", "warning", "alarm", "warning", "normal"]
    assert harness.tracker.alarm.count == 1


def test_escalation_resets_acknowledgement(harness):
    harness.feed_levels("warning")
    harness.tracker.acknowledge_event(None, harness.now)
    harness.tracker.acknowledge_event(harness.tracker.open_event, harness.now)
    harness.feed_levels("alarm")
    assert harness.get_fields(Event, "change", "acknowledged")[1:] == [
        ("acknowledged", True),
        ("escalated", False),
    ]


def test_cleared_event_awaits_acknowledgement_across_restart(harness):
    harness.feed_levels("alarm", "normal")
    harness.restart_tracker()
    alarm, event_id = harness.tracker.alarm, harness.get_fields(Event, "id")[0]
    assert (alarm.state, alarm.active, alarm.event_id) == ("returned_unacknowledged", False, None)
    assert alarm.unacknowledged_event_id == event_id
    event = harness.tracker.acknowledge_event(None, harness.now, "ana")
    assert (event.id, event.acknowledged_by, event.acknowledged_at) == (event_id, "ana", harness.now.unix_s)
    assert (harness.tracker.alarm.state, event.awaits_acknowledgement) == ("normal", False)
    with pytest.raises(EdgeAsdError, match="no open event"):
        harness.tracker.acknowledge_event(None, harness.now)


def test_acknowledging_past_event_leaves_open_event_unacknowledged(harness):
    harness.feed_levels("alarm", "normal")
    past_event = harness.tracker.waiting_event
    harness.feed_levels("alarm")
    assert harness.tracker.acknowledge_event(past_event, harness.now).acknowledged
    assert (harness.tracker.alarm.state, harness.tracker.alarm.active) == ("unacknowledged", True)


def test_resolving_open_event_acknowledges_and_clears_it(harness):
    harness.feed_levels("alarm")
    event = harness.tracker.resolve_event(harness.tracker.open_event, harness.now, "ana", root_cause="belt")
    assert harness.get_fields(Event, "change") == ["started", "acknowledged", "cleared", "resolved"]
    assert harness.get_fields(Alarm, "state") == ["normal", "unacknowledged", "acknowledged", "normal"]
    event = harness.tracker.resolve_event(event, harness.now, "ben", action="replaced")
    assert (event.root_cause, event.action, event.resolved_by) == ("belt", "replaced", "ben")


def test_event_that_opens_and_clears_while_shelved_records_user_and_does_not_wait(harness):
    harness.tracker.shelve_alarm(600, harness.now, "ana")
    harness.restart_tracker()
    harness.feed_levels("alarm", "normal")
    assert (harness.tracker.alarm.state, harness.tracker.alarm.shelved_by) == ("shelved", "ana")
    assert set(harness.get_fields(Event, "shelved_by", "shelved_at")) == {("ana", START_TIME)}
    harness.advance_clock(600)
    assert (harness.tracker.alarm.state, harness.tracker.alarm.shelved_by) == ("normal", None)


def test_shelving_expires_and_reactivates_same_event(harness):
    harness.feed_levels("alarm")
    harness.tracker.shelve_alarm(600, harness.now)
    harness.advance_clock(599)
    assert (harness.tracker.alarm.active, harness.tracker.alarm.shelved_until) == (False, START_TIME + 601)
    harness.advance_clock(1)
    assert harness.get_fields(Event, "change", "active") == [
        ("started", True),
        ("shelved", False),
        ("unshelved", True),
    ]
    assert len(set(harness.get_fields(Event, "id"))) == 1


@pytest.mark.parametrize("jump_s", [-1e9, 1e8])
def test_clock_jump_preserves_timers_and_event_order(harness, jump_s):
    harness.feed_levels("alarm")
    harness.tracker.shelve_alarm(600, harness.now)
    harness.advance_clock(100, jump_s)
    assert harness.tracker.alarm.shelved_until == pytest.approx(harness.now.unix_s + 500)
    harness.advance_clock(500)
    assert harness.tracker.alarm.active
    harness.feed_levels("normal")
    start, end = harness.get_fields(Event, "start", "end")[-1]
    assert end >= start


@pytest.mark.parametrize(("downtime_s", "remaining_s"), [(200, 400), (5000, 0), (-1e9, 600)])
def test_shelving_persists_across_restart_without_extension(harness, downtime_s, remaining_s):
    harness.feed_levels("alarm")
    harness.tracker.shelve_alarm(600, harness.now)
    harness.restart_tracker(downtime_s)
    if remaining_s:
        harness.advance_clock(remaining_s - 1)
        assert not harness.tracker.alarm.active
        harness.advance_clock(1)
    assert harness.tracker.alarm.active


def test_shadow_mode_records_events_without_alarm():
    harness = TrackerHarness(shadow=True)
    harness.feed_levels("warning", "alarm", "normal")
    assert harness.get_fields(Event, "shadow", "active") == [(True, False)] * 3
    assert harness.get_fields(Alarm, "active", "level", "shadow") == [(False, "normal", True)]


def test_leaving_shadow_mode_opens_new_event_for_ongoing_anomaly():
    harness = TrackerHarness(shadow=True)
    harness.feed_levels("alarm")
    harness.restart_tracker(shadow=False)
    harness.feed_levels("alarm")
    assert harness.get_fields(Event, "change", "shadow") == [
        ("started", True),
        ("cleared", True),
        ("started", False),
    ]
    assert harness.tracker.alarm.active


@pytest.mark.parametrize(
    "end_test", [lambda harness: harness.advance_clock(10), TrackerHarness.restart_tracker]
)
def test_test_alarm_is_flagged_and_ends_on_timeout_or_restart(harness, end_test):
    harness.tracker.start_test_alarm(10, harness.now)
    harness.feed_levels("normal")
    assert harness.tracker.alarm.active
    end_test(harness)
    assert harness.get_fields(Alarm, "active", "test") == [(False, False), (True, True), (False, False)]


def test_real_alarm_replaces_test_alarm(harness):
    harness.tracker.start_test_alarm(10, harness.now)
    harness.feed_levels("alarm")
    harness.advance_clock(60)
    assert (harness.tracker.alarm.active, harness.tracker.alarm.test) == (True, False)
    with pytest.raises(EdgeAsdError, match="real event"):
        harness.tracker.start_test_alarm(10, harness.now)


@given(st.lists(st.sampled_from([*SCORES_BY_LEVEL, "shelve", "acknowledge", "wait", "restart"]), max_size=40))
def test_restarts_do_not_change_emitted_events(steps):
    def run_steps(steps):
        harness = TrackerHarness()
        for step in steps:
            if step in SCORES_BY_LEVEL:
                harness.feed_levels(step)
            elif step == "shelve":
                harness.tracker.shelve_alarm(30, harness.now)
            elif step == "acknowledge" and harness.tracker.open_event:
                harness.tracker.acknowledge_event(None, harness.now)
            elif step == "wait":
                harness.advance_clock(20)
            elif step == "restart":
                harness.restart_tracker()
        event_ids = harness.get_fields(Event, "id")
        changes = harness.get_fields(
            Event, "change", "active", "level", "acknowledged", "start", "peak_score"
        )
        return [event_ids.index(event_id) for event_id in event_ids], changes, harness.tracker.alarm.count

    assert run_steps(steps) == run_steps([step for step in steps if step != "restart"])


def test_new_description_of_an_open_event_is_published_at_a_limited_rate():
    harness, descriptions = TrackerHarness(), iter(["level +1 dB", "level +3 dB", "level +6 dB"])
    harness.tracker.diagnose = lambda: {"description": next(descriptions)}
    for score in (2, 3, 4):
        harness.feed_levels("alarm", score=score)
    harness.tracker.acknowledge_event(None, harness.now)
    harness.tracker.diagnose = lambda: {"description": "level +9 dB"}
    harness.feed_levels(*["alarm"] * 3 * UPDATE_INTERVAL_S, score=5)
    assert harness.get_fields(Event, "change", "description", "acknowledged") == [
        ("started", "level +1 dB", False),
        ("acknowledged", "level +6 dB", True),
        ("updated", "level +9 dB", True),
    ]
    assert harness.get_fields(Event, "time")[-1] == START_TIME + 3 + UPDATE_INTERVAL_S
    assert (harness.tracker.alarm.description, harness.tracker.alarm.count) == ("level +9 dB", 1)
