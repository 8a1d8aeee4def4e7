"""Connects commands to the running daemon: the context of bank operations, and the daemon-only commands."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.banks.context import BlockStream
from edge_asd.banks.ingest import split_into_chunks
from edge_asd.banks.manager import BankManager
from edge_asd.banks.refit import RefitJob, RefitResult, StepCallback
from edge_asd.banks.refit_process import RefitProcess, RefitProcessError
from edge_asd.banks.results import BankResult
from edge_asd.capture.process import CaptureError
from edge_asd.config.schema import Config, MachineConfig
from edge_asd.control import requests
from edge_asd.control.alarm_commands import AlarmContext, AlarmSession
from edge_asd.control.callbacks import ClientCallbacks, ignore_progress
from edge_asd.control.handler import CommandHandler
from edge_asd.control.results import (
    CommandResult,
    EventsResult,
    ListenResult,
    deserialize_result,
    serialize_result,
)
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Event
from edge_asd.models.base import Model
from edge_asd.publish.results import BrokerCheckResult, ProbeResult, hash_broker_settings
from edge_asd.scoring.bank import Bank
from edge_asd.store.history import History

log = logging.getLogger(__name__)

_MAX_QUEUED_BLOCKS = 120
_AUDIO_TIMEOUT_S = 15
_MAX_REBUILD_ATTEMPTS = 3
# A mark and its undoing are recorded with their event.
_AUDITED_BANK_REQUESTS = requests.Calibrate, requests.Exclude, requests.Forget, requests.Revert


class _Daemon(Protocol):
    """The thread-safe interface of `core.Daemon`, which imports this module."""

    @property
    def config(self) -> Config: ...

    @property
    def model(self) -> Model: ...

    def get_status(self) -> dict[str, Any]: ...

    def check_broker(self) -> list[ProbeResult]: ...

    @property
    def history_writer(self) -> History: ...

    def get_open_events(self) -> dict[str, Event]: ...

    def open_alarm_session(
        self, machine_id: str, event_id: str | None, /
    ) -> AbstractContextManager[AlarmSession]: ...

    def set_bank(self, machine_id: str, bank: Bank, version: int, /) -> None: ...

    def clear_bank(self, machine_id: str, reason: str, /) -> None: ...

    def subscribe_audio(
        self, machine_id: str, sink: Callable[[np.ndarray | None], None], calibrating: bool, /
    ) -> AbstractContextManager[object]: ...


class DaemonContext(AlarmContext):
    """Uses the daemon's model and audio, and refits in a child process."""

    records_evidence = True

    def __init__(self, daemon: _Daemon) -> None:
        super().__init__(daemon.config)
        self.closed = False
        self._daemon = daemon
        self._refit_process = RefitProcess()

    @property
    def model(self) -> Model:
        return self._daemon.model

    def run_refit(self, job: RefitJob, on_step: StepCallback) -> RefitResult:
        result = self._refit_process.run_refit(self.config, job, on_step)
        if result.bank.fingerprint != self.model.fingerprint:
            raise EdgeAsdError("The model or edge-asd itself has changed on disk. Restart the service.")
        return result

    @contextmanager
    def capture_audio(self, machine: MachineConfig, calibrating: bool) -> Iterator[BlockStream]:
        block_queue: queue.SimpleQueue[np.ndarray | None] = queue.SimpleQueue()

        def enqueue_block(block: np.ndarray | None) -> None:
            # Never blocks. The last slot of a full queue marks the gap that the dropped blocks leave.
            if (size := block_queue.qsize()) <= _MAX_QUEUED_BLOCKS:
                block_queue.put(None if block is None or size == _MAX_QUEUED_BLOCKS else block.copy())

        def read_blocks() -> BlockStream:
            try:
                while True:
                    yield block_queue.get(timeout=_AUDIO_TIMEOUT_S)
            except queue.Empty:
                health = self._daemon.get_status()["machines"][machine.id]["health"]
                raise CaptureError(
                    f"no audio from {machine.id} for {_AUDIO_TIMEOUT_S} s ({health['reason']})"
                ) from None

        with self._daemon.subscribe_audio(machine.id, enqueue_block, calibrating):
            yield read_blocks()

    @property
    def history(self) -> History:
        return self._daemon.history_writer

    def open_session(self, machine_id: str, event_id: str | None) -> AbstractContextManager[AlarmSession]:
        return self._daemon.open_alarm_session(machine_id, event_id)

    def list_events(self, request: requests.Events) -> EventsResult:
        """The history has an open event as of its last change, so its peak is newer in memory."""
        result, open_events = super().list_events(request), self._daemon.get_open_events()
        events = [
            open_events.get(event.id, event).model_copy(update={"seq": event.seq, "replay": event.replay})
            for event in result.events
        ]
        return replace(result, events=tuple(events))

    def activate_bank(self, machine_id: str, bank: Bank | None, version_number: int) -> None:
        if bank:
            self._daemon.set_bank(machine_id, bank, version_number)
        else:
            self._daemon.clear_bank(machine_id, "not calibrated")

    def is_machine_stopped(self, machine_id: str) -> bool:
        return bool(self._daemon.get_status()["machines"][machine_id]["state"] == "off")

    def check_writable(self) -> None:
        if self.closed:
            raise EdgeAsdError("The service is stopping or reloading. Nothing was changed: try again.")

    def close(self) -> None:
        self.closed = True
        self._refit_process.close()


class DaemonCommandHandler(CommandHandler):
    """Adds the commands that need the daemon. On exit, it kills a running refit and rejects later writes."""

    def __init__(self, daemon: _Daemon) -> None:
        self._daemon, self._context = daemon, DaemonContext(daemon)
        super().__init__(self._context)

    def __enter__(self) -> "DaemonCommandHandler":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._context.close()

    def submit_command(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Execute an MQTT command, blocking until it completes. The result's "reason" is the reply's."""
        request = requests.parse_request(fields, requests.REMOTE_COMMANDS)
        # The suffix keeps a name that any client can claim apart from the box's own accounts.
        request = request.model_copy(update={"by": f"{request.by} (MQTT)" if request.by else "MQTT"})
        return serialize_result(self.execute_command(request, ClientCallbacks()))

    def load_banks(self, wait: bool = False) -> None:
        """Activate all banks. Those without a cached fit are rebuilt, in the background unless `wait`."""
        stale_managers = []
        for machine_id, manager in self._managers.items():
            try:
                if not manager.load_bank():
                    self._daemon.clear_bank(machine_id, "rebuilding the bank from its reference audio")
                    stale_managers.append(manager)
            except (EdgeAsdError, OSError) as error:
                self._report_unusable_bank(machine_id, error)
        if wait:
            self._rebuild_banks(stale_managers)
        elif stale_managers:
            threading.Thread(
                target=self._rebuild_banks, args=[stale_managers], name="rebuild", daemon=True
            ).start()

    def _rebuild_banks(self, managers: list[BankManager]) -> None:
        pending = deque((manager, 1) for manager in managers)
        while pending:
            manager, attempt = pending.popleft()
            log.info("%s: rebuilding the bank for this model and these settings", manager.machine.id)
            try:
                manager.rebuild_bank(ignore_progress, ignore_save_error=True)
            except (EdgeAsdError, OSError) as error:
                if self._context.closed:
                    return
                if isinstance(error, RefitProcessError) and attempt < _MAX_REBUILD_ATTEMPTS:
                    pending.append((manager, attempt + 1))
                else:
                    self._report_unusable_bank(manager.machine.id, error)

    def _report_unusable_bank(self, machine_id: str, error: Exception) -> None:
        log.error("%s has no usable bank: %s", machine_id, error)
        self._daemon.clear_bank(machine_id, f"no usable bank: {error}")

    def _dispatch_request(self, request: requests.Request, callbacks: ClientCallbacks) -> CommandResult:
        match request:
            case requests.Status():
                return deserialize_result(request, self._daemon.get_status())
            case requests.CheckBroker():
                is_same = request.settings_hashes <= hash_broker_settings(self._daemon.config)
                return BrokerCheckResult(tuple(self._daemon.check_broker() if is_same else ()))
            case requests.Listen():
                return self._stream_audio(self._get_manager(request).machine, request.duration_s, callbacks)
            case requests.TestAlarm():
                return self._context.start_test_alarm(
                    self._get_manager(request).machine.id, request.duration_s
                )
        result = super()._dispatch_request(request, callbacks)
        if isinstance(result, BankResult) and request.by and isinstance(request, _AUDITED_BANK_REQUESTS):
            with suppress(EdgeAsdError):  # The change is committed, even if the service is now stopping.
                details = result.reason.removeprefix(f"{result.machine}: ")
                self._context.record_bank_change(result.machine, type(request).__name__.lower(), details)
        return result

    def _stream_audio(
        self, machine: MachineConfig, duration_s: float, callbacks: ClientCallbacks
    ) -> ListenResult:
        streamed_s = 0.0
        with self._context.capture_audio(machine, calibrating=False) as blocks:
            for chunk in split_into_chunks(blocks):
                if chunk is not None:
                    callbacks.write_output(chunk.tobytes())
                    streamed_s += len(chunk) / RATE_HZ
                    if streamed_s >= duration_s:
                        break
        return ListenResult(machine.channels, machine.device)
