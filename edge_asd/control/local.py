"""Executes commands in the command line's process, while no daemon is running."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

from edge_asd.banks.context import BlockStream
from edge_asd.banks.refit import RefitJob, RefitResult, StepCallback, refit_bank
from edge_asd.capture.stream import CaptureStream
from edge_asd.config.schema import Config, MachineConfig
from edge_asd.control import requests
from edge_asd.control.alarm_commands import (
    UNPUBLISHED_KEY,
    AlarmContext,
    AlarmSession,
    build_state_key,
    find_event,
)
from edge_asd.control.callbacks import ClientCallbacks
from edge_asd.control.handler import CommandHandler
from edge_asd.control.results import CommandResult
from edge_asd.errors import DaemonNotRunningError
from edge_asd.messages import Event
from edge_asd.models.base import Model
from edge_asd.models.loader import open_model
from edge_asd.monitor.events import EventTracker
from edge_asd.monitor.machine import REPLAY_TIME_KEY
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.scoring.bank import Bank
from edge_asd.store.history import History
from edge_asd.store.history_writer import HistoryWriter
from edge_asd.store.lock import lock_state_directory

_MAX_UNPUBLISHED_EVENTS = 1000
_STOPPED_SUFFIX = " (the service is stopped, and publishes this when it starts)"


def execute_locally(config: Config, request: requests.Request, callbacks: ClientCallbacks) -> CommandResult:
    """Raise StateLockedError if the command writes and another process holds the state directory."""
    # Locking creates the directory. Commands that need an existing bank must not create a mistyped one.
    creates_bank = isinstance(request, requests.Calibrate | requests.Import)
    is_read_only = isinstance(request, requests.Events | requests.Export)
    needs_lock = creates_bank or (not is_read_only and config.state_dir.exists())
    with lock_state_directory(config.state_dir) if needs_lock else nullcontext():
        return CommandHandler(LocalContext(config)).execute_command(request, callbacks)


class LocalContext(AlarmContext):
    """Opens the model, the sound card and the history on demand, and fits in this process."""

    @property
    def history(self) -> History:
        return History(self.config.state_dir)

    @cached_property
    def model(self) -> Model:
        return open_model(self.config)

    def run_refit(self, job: RefitJob, on_step: StepCallback) -> RefitResult:
        return refit_bank(self.model, job, on_step)

    @contextmanager
    def capture_audio(self, machine: MachineConfig, calibrating: bool) -> Iterator[BlockStream]:
        with CaptureStream(machine.device, machine.channels) as stream:
            yield stream.read_blocks()

    @contextmanager
    def open_session(self, machine_id: str, event_id: str | None) -> Iterator[AlarmSession]:
        """Modify the saved alarm state, and add the event messages that the next live run must publish."""
        state_dir = self.config.state_dir
        no_state_error = DaemonNotRunningError(
            f"No edge-asd is running on the state directory {state_dir}, which has no alarm state of "
            f"{machine_id}. Start it, or pass its --config, --state or --machine. "
            "A replayed event must be given by its id, which `edge-asd events` lists."
        )
        if not self.history.path.exists():
            raise no_state_error
        with HistoryWriter(state_dir, self.config.storage) as writer:
            event = find_event(writer, machine_id, event_id)
            is_replay = bool(event and event.replay)
            state = writer.get_value(state_key := build_state_key(machine_id, is_replay))
            if not (state or event):
                raise no_state_error
            self._result_suffix = "" if is_replay else _STOPPED_SUFFIX
            tracker_state = state["events"] if state else {}
            # The tracker would close an event of the other mode, and the config may not be the service's.
            is_shadow = (tracker_state.get("open") or {}).get("shadow", False)
            now = Timestamp(time.time(), time.monotonic())
            tracker = EventTracker(machine_id, is_shadow, tracker_state, now)
            open_event = tracker.open_event
            yield AlarmSession(tracker, writer, event, now)
            unpublished = state.get(UNPUBLISHED_KEY, []) if state else []
            for message in tracker.pending_messages:
                if isinstance(message, Event):
                    fields: dict[str, Any] = {"replay": is_replay}
                    if open_event and message.id == open_event.id and message.end is not None:
                        fields["end"] = state.get(REPLAY_TIME_KEY, message.end)
                    writer.record_payload(message.model_copy(update=fields))
                    if not is_replay:
                        unpublished.append(message.model_dump(mode="json"))
            if state:
                state["events"] = tracker.dump_state(now)
                writer.save_value(
                    state_key, state | {UNPUBLISHED_KEY: unpublished[-_MAX_UNPUBLISHED_EVENTS:]}
                )
            writer.commit()

    def activate_bank(self, machine_id: str, bank: Bank | None, version_number: int) -> None:
        pass  # The daemon reads the store when it starts.
