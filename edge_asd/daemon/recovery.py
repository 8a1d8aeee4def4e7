"""Reconciles a machine's restored alarm state with the history when a live run starts."""

import math
from contextlib import suppress
from typing import Any

from edge_asd.control.alarm_commands import UNPUBLISHED_KEY
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Event
from edge_asd.monitor.events import EventTracker
from edge_asd.monitor.states import apply_change
from edge_asd.store.history_writer import HistoryWriter


def reconcile_events(
    tracker: EventTracker, state: dict[str, Any] | None, history_writer: HistoryWriter
) -> None:
    """Queue the changes that commands made while the daemon was stopped, and repair a recovered history.

    After damage, the history can lack the tracker's events, or contain open events that no state refers to.
    """
    unpublished = [Event.model_validate(fields) for fields in (state or {}).get(UNPUBLISHED_KEY, ())]
    tracker.pending_messages[:0] = unpublished
    tracked_events = [event for event in (tracker.open_event, tracker.waiting_event) if event]
    tracked_ids = {
        message.id for message in (*tracked_events, *tracker.pending_messages) if isinstance(message, Event)
    }
    with suppress(EdgeAsdError):  # The history is unreadable, which health reports.
        for event in tracked_events:
            if not (stored := history_writer.get_event(event.id)):
                history_writer.record_payload(event)
            elif event is tracker.open_event and stored.mark and not event.mark:
                # Release 0.1.0 stored a mark only in the history while the daemon was stopped.
                tracker.open_event = event.model_copy(update={"mark": stored.mark, "note": stored.note})
        unix_s = tracker.alarm.time
        tracker.pending_messages[:0] = [
            apply_change(event, "cleared", unix_s, end=max(unix_s, event.start), active=False)
            for event in history_writer.list_events(tracker.alarm.machine, start=math.inf)
            if event.id not in tracked_ids and not event.replay
        ]
