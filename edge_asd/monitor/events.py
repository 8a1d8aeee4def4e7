"""Applies the alarm condition and the operator's commands to a machine's events, through `states`."""

import math
import secrets
import time
from collections.abc import Callable
from typing import Any

from edge_asd.detector import WindowScore
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Alarm, Event, Level, Pattern
from edge_asd.monitor.descriptions import CLIPPING, UNEXPECTED_STOP
from edge_asd.monitor.states import apply_change, get_alarm_state
from edge_asd.monitor.timestamp import Timestamp

# A larger difference between the wall clock and the monotonic clock means that the wall clock was set.
_CLOCK_JUMP_S = 5
# A growing fault changes its description at many peaks, each of which would be a message.
UPDATE_INTERVAL_S = 300
_ALARM_FIELDS = {
    "acknowledged",
    "acknowledged_by",
    "acknowledged_at",
    "test",
    "view",
    "bands_hz",
    "resembles",
    "description",
}


class EventTracker:
    """Every state change appends its payloads to `pending_messages`, which the caller drains."""

    def __init__(self, machine_id: str, shadow: bool, state: dict[str, Any] | None, now: Timestamp) -> None:
        state = state or {}
        self._machine_id, self._shadow = machine_id, shadow
        self.open_event = Event.model_validate(state["open"]) if state.get("open") else None
        self.waiting_event = Event.model_validate(state["waiting"]) if state.get("waiting") else None
        """The latest event, if it has cleared and awaits acknowledgement."""
        self.diagnose: Callable[[], dict[str, Any]] = dict
        """Returns the fields of `Event` that describe a new peak of the open event."""
        self._reported_description = self.open_event.description if self.open_event else None
        self._update_due_s = -math.inf
        self.on_resolve: Callable[[], None] | None = None
        """Called when a user has closed the open event, whose evidence must then be discarded."""
        self.level: Level = state.get("level", "normal")
        self.pending_messages: list[Alarm | Event] = []
        self._alarm_count: int = state.get("count", 0)
        self._is_active: bool = state.get("active", False)
        self._score: float | None = state.get("score")
        self._test_deadline_s = math.inf
        self._shelved_until: float | None = state.get("shelved_until")
        self._shelving_fields: dict[str, Any] = state.get("shelving", {})
        self._shelve_deadline_s = math.inf
        if self._shelved_until is not None:
            # A device without an RTC battery boots with a past time: never exceed the saved remainder.
            remaining_s = min(self._shelved_until - now.unix_s, state["shelved_s"])
            self._shelve_deadline_s = now.monotonic_s + remaining_s
        self.alarm = self._build_alarm(now)
        if self.open_event and (self.open_event.test or self.open_event.shadow != shadow):
            self.close_event(now)
        self.update_timers(now)
        if self.alarm not in self.pending_messages:
            self.pending_messages.append(self.alarm)

    def dump_state(self, now: Timestamp) -> dict[str, Any]:
        """Return the constructor's `state`. Its keys are a stored format."""
        return {
            "open": self.open_event and self.open_event.model_dump(mode="json"),
            "waiting": self.waiting_event and self.waiting_event.model_dump(mode="json"),
            "level": self.level,
            "count": self._alarm_count,
            "active": self._is_active,
            "score": self._score,
            "shelved_until": self._shelved_until,
            "shelved_s": self._shelve_deadline_s - now.monotonic_s if self.is_shelved else None,
            "shelving": self._shelving_fields,
        }

    @property
    def is_shelved(self) -> bool:
        return self._shelved_until is not None

    @property
    def is_suppressed(self) -> bool:
        return self.open_event is not None and self.open_event.suppressed

    def update_level(
        self,
        level: Level,
        window: WindowScore | None,
        is_unexpected_stop: bool,
        on_delay_s: float,
        now: Timestamp,
        pattern: Pattern = "sustained",
        is_suppressed: bool = False,
    ) -> None:
        """Apply the debounced `level`. The start of a new event is backdated by `on_delay_s`.

        window: the evidence of this second, or None if it holds a start, a stop or clipping.
        """
        if self.open_event and self.open_event.test:
            if level == "normal":
                return
            self.close_event(now)
        previous_level = self.level
        if level != previous_level:
            self._score = round(window.score, 3) if window else None
        if level == "normal":
            self.close_event(now)
            return
        event = self.open_event or self._create_event(
            level,
            now.unix_s - on_delay_s,
            now,
            shadow=self._shadow,
            pattern=pattern,
            description=CLIPPING if pattern == "clipping" else None,
        )
        self.level, self.open_event = (
            level,
            _merge_window(event, window, is_unexpected_stop) if window else event,
        )
        if self.open_event.peak_score != event.peak_score and not is_unexpected_stop:
            self.open_event = self.open_event.model_copy(update=self.diagnose())
        if previous_level == "normal":
            self._emit_change("started", now)
        elif level != previous_level and level == "alarm":
            self._emit_change("escalated", now, level=level)
        elif level != previous_level:
            self._emit_change("eased", now)
        if is_suppressed != self.is_suppressed:
            self._emit_change("suppressed" if is_suppressed else "unsuppressed", now)
        if (
            self.open_event.description != self._reported_description
            and now.monotonic_s >= self._update_due_s
        ):
            self._emit_change("updated", now)

    def close_event(self, now: Timestamp) -> None:
        if self.open_event:
            self.level, self._test_deadline_s = "normal", math.inf
            self._emit_change("cleared", now, end=max(now.unix_s, self.open_event.start))

    def acknowledge_event(self, event: Event | None, now: Timestamp, user: str | None = None) -> Event:
        """Acknowledge an open or past event, and return it. None selects the open or waiting event."""
        if not (event := self._get_latest(event) if event else self.open_event or self.waiting_event):
            raise EdgeAsdError(
                f"{self._machine_id} has no open event to acknowledge, and no cleared one that awaits it."
            )
        if event.acknowledged:
            return event
        return self._change_event(
            event, "acknowledged", now, acknowledged=True, acknowledged_by=user, acknowledged_at=now.unix_s
        )

    def shelve_alarm(self, duration_s: float, now: Timestamp, user: str | None = None) -> None:
        """A `duration_s` of 0 unshelves."""
        if duration_s:
            self._shelved_until = now.unix_s + duration_s
            self._shelve_deadline_s = now.monotonic_s + duration_s
            self._shelving_fields = {"shelved_by": user, "shelved_at": now.unix_s}
            self._emit_change("shelved", now, unshelved_by=None)
        elif self.is_shelved:
            self._shelved_until, self._shelve_deadline_s, self._shelving_fields = None, math.inf, {}
            self._emit_change("unshelved", now, unshelved_by=user)

    def start_test_alarm(self, duration_s: float, now: Timestamp) -> None:
        """Raise a test alarm. It verifies the signal path, so shadow mode and shelving do not suppress it."""
        if self.open_event and not self.open_event.test:
            raise EdgeAsdError(
                f"{self._machine_id} has a real event, {self.open_event.id}. Test when it has cleared."
            )
        self._test_deadline_s = now.monotonic_s + duration_s
        if not self.open_event:
            self.open_event = self._create_event("alarm", now.unix_s, now, test=True)
            self.level, self._score = "alarm", None
            self._emit_change("started", now)

    def mark_event(
        self, event: Event, mark: str | None, note: str | None, now: Timestamp, user: str | None = None
    ) -> Event:
        """Attach an operator's label to an open or past event, and return it."""
        return self._change_event(
            self._get_latest(event), "marked", now, mark=mark, note=note, marked_by=user, marked_at=now.unix_s
        )

    def resolve_event(
        self,
        event: Event,
        now: Timestamp,
        user: str | None = None,
        *,
        root_cause: str | None = None,
        action: str | None = None,
        note: str | None = None,
    ) -> Event:
        """Acknowledge, clear and resolve an open or past event, and return it. None keeps a stored text."""
        event = self.acknowledge_event(event, now, user)
        if event.end is None:
            is_open = self._is_open(event)
            if is_open:
                self.level, self._test_deadline_s = "normal", math.inf
            event = self._change_event(event, "cleared", now, end=max(now.unix_s, event.start))
            if is_open and not event.test and self.on_resolve:
                self.on_resolve()
        texts = {"root_cause": root_cause, "action": action, "resolution_note": note}
        fields: dict[str, Any] = {name: text for name, text in texts.items() if text is not None}
        # A corrected text must not move the repair in the trend.
        if event.resolved_at is None or action not in (None, event.action):
            fields |= {"resolved_by": user, "resolved_at": now.unix_s}
        return self._change_event(event, "resolved", now, **fields)

    def update_timers(self, now: Timestamp) -> None:
        """End an expired test alarm or shelving, and correct `shelved_until` after a clock jump."""
        if now.monotonic_s >= self._test_deadline_s:
            self.close_event(now)
        if self._shelved_until is not None:
            shelved_until = now.unix_s + self._shelve_deadline_s - now.monotonic_s
            if shelved_until <= now.unix_s:
                self.shelve_alarm(0, now)
            elif abs(shelved_until - self._shelved_until) > _CLOCK_JUMP_S:
                self._shelved_until = shelved_until
                self._update_alarm(now)

    def _create_event(self, level: Level, start: float, now: Timestamp, **flags: Any) -> Event:
        event_id = time.strftime("%Y%m%d-%H%M%S-", time.gmtime(start)) + secrets.token_hex(3)
        return Event(
            machine=self._machine_id,
            time=now.unix_s,
            id=event_id,
            change="",
            level=level,
            start=start,
            **flags,
        )

    def _is_open(self, event: Event) -> bool:
        return self.open_event is not None and self.open_event.id == event.id

    def _get_latest(self, event: Event) -> Event:
        """The open event's peak is newer in memory than in the history."""
        return self.open_event if self.open_event and self._is_open(event) else event

    def _emit_change(self, change: str, now: Timestamp, **fields: Any) -> None:
        """Apply `change` to the open event, if there is one, and update the alarm."""
        if self.open_event:
            self._change_event(self.open_event, change, now, **fields)
        else:
            self._update_alarm(now)

    def _change_event(self, event: Event, change: str, now: Timestamp, **fields: Any) -> Event:
        is_open, is_active = self._is_open(event), False
        if is_open:
            fields["shelved"] = self.is_shelved and not event.test
            fields |= self._shelving_fields if fields["shelved"] else {}
        event = apply_change(event, change, now.unix_s, **fields)
        if is_open:
            is_active = self.level == "alarm" and not (event.shelved or event.shadow or event.suppressed)
            self._alarm_count += is_active and not self._is_active
            self._is_active = is_active
        event = event.model_copy(update={"active": is_active})
        if is_open:
            self.open_event = event if event.end is None else None
            self._reported_description = event.description
            self._update_due_s = now.monotonic_s + UPDATE_INTERVAL_S
        # An annunciated event supersedes the waiting one, which can still be acknowledged by its id.
        is_waiting = self.waiting_event is not None and self.waiting_event.id == event.id
        if is_waiting or (is_open and event.awaits_acknowledgement):
            self.waiting_event = event if event.end is not None and event.awaits_acknowledgement else None
        self.pending_messages.append(event)
        self._update_alarm(now)
        return event

    def _update_alarm(self, now: Timestamp) -> None:
        alarm = self._build_alarm(now)
        if alarm.model_copy(update={"time": self.alarm.time}) != self.alarm:
            self.alarm = alarm
            self.pending_messages.append(alarm)

    def _build_alarm(self, now: Timestamp) -> Alarm:
        fields: dict[str, Any] = {} if self._shadow else {"score": self._score}
        if (event := self.open_event) and not event.shadow:
            fields |= {"level": self.level, "event_id": event.id, "since": event.start}
            fields |= event.model_dump(include=_ALARM_FIELDS)
        event = self.open_event or self.waiting_event
        if event and event.awaits_acknowledgement:
            fields["unacknowledged_event_id"] = event.id
        return Alarm(
            machine=self._machine_id,
            time=now.unix_s,
            active=self._is_active,
            shelved_until=self._shelved_until,
            shadow=self._shadow,
            count=self._alarm_count,
            state=get_alarm_state(event, self.is_shelved, self._shadow),
            **self._shelving_fields,
            **fields,
        )


def _merge_window(event: Event, window: WindowScore, is_unexpected_stop: bool) -> Event:
    """Return `event` updated with `window`. An event carries the details of its highest-scoring window."""
    fields: dict[str, Any] = {}
    score = round(window.score, 3)
    if event.peak_score is None or (score > event.peak_score and not is_unexpected_stop):
        fields = {
            "peak_score": score,
            "view": window.view,
            "bands_hz": window.bands_hz,
            "nearest": window.nearest,
        }
    if window.resembles and (fields or not event.resembles):
        fields["resembles"] = window.resembles
    if is_unexpected_stop and event.cause != "stopped":
        fields |= {"cause": "stopped", "description": UNEXPECTED_STOP, "findings": ()}
    return event.model_copy(update=fields) if fields else event
