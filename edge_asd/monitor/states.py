"""The alarm state machine of ISA-18.2. `TRANSITIONS` is the only definition of an event's life cycle.

Shelving and shadow mode (out of service) apply to the machine, with or without an event. They mask the
event's state in `get_alarm_state`, while its life cycle continues.

Not implemented from ISA-18.2: latching, priorities other than warning and alarm, and access control per user.
"""

from enum import Enum, auto
from typing import Any

from edge_asd.errors import EdgeAsdError
from edge_asd.messages import AlarmState, Event


class State(Enum):
    NORMAL = auto()
    UNACKED = auto()
    ACKED = auto()
    SUPPRESSED_UNACKED = auto()
    SUPPRESSED_ACKED = auto()
    RETURNED_UNACKED = auto()


# {state: {change: next state}}, where a change is the value of `Event.change`. Any other change is an error.
TRANSITIONS: dict[State, dict[str, State]] = {
    State.NORMAL: {
        "started": State.UNACKED,
        "acknowledged": State.NORMAL,
        "resolved": State.NORMAL,
    },
    State.UNACKED: {
        "escalated": State.UNACKED,
        "eased": State.UNACKED,
        "acknowledged": State.ACKED,
        "suppressed": State.SUPPRESSED_UNACKED,
        "cleared": State.RETURNED_UNACKED,
    },
    State.ACKED: {
        "escalated": State.UNACKED,
        "eased": State.ACKED,
        "suppressed": State.SUPPRESSED_ACKED,
        "cleared": State.NORMAL,
    },
    State.SUPPRESSED_UNACKED: {
        "escalated": State.UNACKED,
        "eased": State.SUPPRESSED_UNACKED,
        "acknowledged": State.SUPPRESSED_ACKED,
        "unsuppressed": State.UNACKED,
        "cleared": State.RETURNED_UNACKED,
    },
    State.SUPPRESSED_ACKED: {
        "escalated": State.UNACKED,
        "eased": State.SUPPRESSED_ACKED,
        "unsuppressed": State.ACKED,
        "cleared": State.NORMAL,
    },
    State.RETURNED_UNACKED: {
        "acknowledged": State.NORMAL,
    },
}
# Valid in every state, which they leave unchanged.
ANNOTATIONS = ("updated", "marked", "shelved", "unshelved")

_UNACKED_STATES = (State.UNACKED, State.SUPPRESSED_UNACKED, State.RETURNED_UNACKED)
_SUPPRESSED_STATES = (State.SUPPRESSED_UNACKED, State.SUPPRESSED_ACKED)
_ALARM_STATES: dict[State, AlarmState] = {
    State.NORMAL: "normal",
    State.UNACKED: "unacknowledged",
    State.ACKED: "acknowledged",
    State.SUPPRESSED_UNACKED: "suppressed_by_design",
    State.SUPPRESSED_ACKED: "suppressed_by_design",
    State.RETURNED_UNACKED: "returned_unacknowledged",
}


def get_event_state(event: Event | None) -> State:
    """Return the state that the fields of `event` encode. An event without a `change` has not started."""
    if event is None or not event.change:
        return State.NORMAL
    if event.end is not None:
        return State.RETURNED_UNACKED if event.awaits_acknowledgement else State.NORMAL
    if event.suppressed:
        return State.SUPPRESSED_ACKED if event.acknowledged else State.SUPPRESSED_UNACKED
    return State.ACKED if event.acknowledged else State.UNACKED


def get_alarm_state(event: Event | None, is_shelved: bool, shadow: bool) -> AlarmState:
    """Return the ISA-18.2 state of a machine whose current event is `event`. A test alarm is never masked."""
    if (shadow or is_shelved) and not (event and event.test):
        return "out_of_service" if shadow else "shelved"
    return _ALARM_STATES[get_event_state(event)]


def apply_change(event: Event, change: str, unix_s: float, **fields: Any) -> Event:
    """Return `event` after `change`, updated with `fields`. Raises EdgeAsdError for an invalid change."""
    state = get_event_state(event)
    next_state = state if change in ANNOTATIONS else TRANSITIONS[state].get(change)
    if next_state is None:
        raise EdgeAsdError(
            f"Event {event.id} cannot be {change}: it is {_ALARM_STATES[state]}, "
            f"which allows {', '.join(TRANSITIONS[state])}."
        )
    if next_state in _UNACKED_STATES:
        fields |= {"acknowledged": False, "acknowledged_by": None, "acknowledged_at": None}
    # An event that is not annunciated, or only tests the signal path, needs no acknowledgement.
    is_exempt = event.test or event.shadow or fields.get("shelved", event.shelved)
    fields |= {
        "change": change,
        "time": unix_s,
        "suppressed": next_state in _SUPPRESSED_STATES,
        "awaits_acknowledgement": next_state in _UNACKED_STATES and not is_exempt,
    }
    return event.model_copy(update=fields)
