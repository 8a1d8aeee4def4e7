"""The operator's commands on alarms and events, each recorded in the audit trail with its user and time."""

import logging
from abc import abstractmethod
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

from edge_asd.banks.context import CommandContext, EventMark
from edge_asd.control import requests
from edge_asd.control.results import ActionResult, EventsResult
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Event
from edge_asd.monitor.events import EventTracker
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.store.history import REPAIR_ACTIONS, History, OperatorAction
from edge_asd.store.history_writer import HistoryWriter
from edge_asd.utils.formatting import format_duration

log = logging.getLogger(__name__)

UNPUBLISHED_KEY = "unpublished"
"""In a machine's saved state: the event messages of the commands given while the daemon was stopped."""
current_user: ContextVar[str | None] = ContextVar("current_user", default=None)
"""The user of the command that this thread executes. Any bank operation can change the marks of events."""


class AlarmSession(NamedTuple):
    """Exclusive access to one machine's alarm state. `event` is the event that the command names, if any."""

    tracker: EventTracker
    history_writer: HistoryWriter
    event: Event | None
    now: Timestamp


def build_state_key(machine_id: str, replay: bool) -> str:
    """Return the key of the saved value that holds the machine's alarm state."""
    return f"{'replay' if replay else 'monitor'}/{machine_id}"


def find_event(history: History, machine_id: str, event_id: str | None) -> Event | None:
    """Return None if `event_id` is None. Raises EdgeAsdError if it is not an event of the machine."""
    if event_id is None:
        return None
    if not (event := history.get_event(event_id)):
        raise EdgeAsdError(f"{machine_id} has no event {event_id}. `edge-asd events` lists the events.")
    if event.machine != machine_id:
        raise EdgeAsdError(f"Event {event_id} belongs to {event.machine}, not to {machine_id}.")
    return event


class AlarmContext(CommandContext):
    """Implements the commands on `open_session`, so they are the same with and without the daemon."""

    _result_suffix = ""

    @property
    @abstractmethod
    def history(self) -> History: ...

    @abstractmethod
    def open_session(self, machine_id: str, event_id: str | None) -> AbstractContextManager[AlarmSession]:
        """The changes are stored, and published or queued, when the block exits without an exception."""

    def list_events(self, request: requests.Events) -> EventsResult:
        history, machine_id = self.history, request.machine
        if request.event_id:
            event = history.get_event(request.event_id)
            events = [event] if event and machine_id in (None, event.machine) else []
            actions = history.list_actions(event_id=request.event_id)
            return EventsResult(tuple(events), tuple(actions))
        if request.actions:
            return EventsResult((), tuple(history.list_actions(machine_id, request.since, request.limit)))
        return EventsResult(tuple(history.list_events(machine_id, request.since, limit=request.limit)))

    def acknowledge_event(self, machine_id: str, event_id: str | None) -> ActionResult:
        with self.open_session(machine_id, event_id) as session:
            message_count = len(session.tracker.pending_messages)
            event = session.tracker.acknowledge_event(session.event, session.now, current_user.get())
            if len(session.tracker.pending_messages) == message_count:
                user = f" by {event.acknowledged_by}" if event.acknowledged_by else ""
                return ActionResult(machine_id, f"{machine_id}: acknowledged already{user}", event.id)
            _record_action(session, machine_id, "acknowledge", event)
        return self._build_result(machine_id, "acknowledged", event)

    def shelve_alarm(self, machine_id: str, duration_s: float) -> ActionResult:
        """A `duration_s` of 0 unshelves."""
        duration = f"for {format_duration(duration_s)}" if duration_s else ""
        with self.open_session(machine_id, None) as session:
            if duration_s or session.tracker.is_shelved:
                session.tracker.shelve_alarm(duration_s, session.now, current_user.get())
                command = "shelve" if duration_s else "unshelve"
                _record_action(session, machine_id, command, session.tracker.open_event, duration)
        return self._build_result(machine_id, f"shelved {duration}" if duration_s else "not shelved")

    def start_test_alarm(self, machine_id: str, duration_s: float) -> ActionResult:
        duration = f"for {format_duration(duration_s)}"
        with self.open_session(machine_id, None) as session:
            session.tracker.start_test_alarm(duration_s, session.now)
            _record_action(session, machine_id, "test_alarm", event := session.tracker.open_event, duration)
        return self._build_result(machine_id, f"test alarm {duration}", event)

    def resolve_event(self, machine_id: str, request: requests.Resolve) -> ActionResult:
        """Close the event and store the findings. The bank does not change."""
        with self.open_session(machine_id, request.event_id) as session:
            assert session.event
            event = session.tracker.resolve_event(
                session.event,
                session.now,
                current_user.get(),
                root_cause=request.cause,
                action=request.action,
                note=request.note,
            )
            details = _join_fields(cause=request.cause, action=request.action, note=request.note)
            _record_action(session, machine_id, "resolve", event, details)
        advice = ""
        if session.event.end is None and not event.test:
            advice += ". It was still open: if the anomaly persists, a new event opens"
        if request.action in REPAIR_ACTIONS:
            advice += (
                ". A repair can change the normal audio: once the machine runs well, "
                "record a new baseline with `edge-asd calibrate normal --replace --minutes 30`"
            )
        return self._build_result(machine_id, f"resolved event {event.id}", event, advice)

    def mark_event(self, machine_id: str, event_id: str, mark: EventMark | None, note: str | None) -> None:
        """A `note` of None keeps the stored one."""
        with self.open_session(machine_id, event_id) as session:
            event = session.event
            assert event
            new_note = event.note if note is None else note
            session.tracker.mark_event(event, mark, new_note, session.now, current_user.get())
            details = _join_fields(mark=mark, note=note)
            _record_action(session, machine_id, "mark" if mark else "unmark", event, details)

    def record_bank_change(self, machine_id: str, command: str, details: str) -> None:
        with self.open_session(machine_id, None) as session:
            _record_action(session, machine_id, command, None, details)

    def _build_result(
        self, machine_id: str, outcome: str, event: Event | None = None, advice: str = ""
    ) -> ActionResult:
        reason = f"{machine_id}: {outcome}{self._result_suffix}{advice}"
        return ActionResult(machine_id, reason, event.id if event else None)


def _join_fields(**fields: str | None) -> str:
    return "; ".join(f"{name}: {' '.join(text.split())}" for name, text in fields.items() if text)


def _record_action(
    session: AlarmSession, machine_id: str, command: str, event: Event | None, details: str = ""
) -> None:
    user = current_user.get() or "unknown"
    event_id = event.id if event else None
    session.history_writer.record_action(
        OperatorAction(machine_id, session.now.unix_s, command, user, event_id, details)
    )
    log.info("%s: command %s by %s", machine_id, command, user)
