"""The state that a live run and a replay share: audio enters by `process_chunks`, commands concurrently."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from edge_asd.config.schema import Config
from edge_asd.control.alarm_commands import AlarmSession, build_state_key, find_event
from edge_asd.control.server import serve_commands
from edge_asd.daemon.context import DaemonCommandHandler
from edge_asd.daemon.logs import log_change
from edge_asd.daemon.recovery import reconcile_events
from edge_asd.daemon.threads import ThreadFailureMonitor
from edge_asd.detector import Detector, WindowScore, score_batch
from edge_asd.errors import ConfigError, EdgeAsdError
from edge_asd.messages import Event
from edge_asd.models.base import Model
from edge_asd.models.loader import open_model
from edge_asd.monitor.events import EventTracker
from edge_asd.monitor.health import Diagnostic
from edge_asd.monitor.machine import REPLAY_TIME_KEY, MachineMonitor
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.publish.publisher import Publisher
from edge_asd.publish.results import ProbeResult
from edge_asd.scoring.bank import Bank
from edge_asd.store.evidence import EvidenceRecorder
from edge_asd.store.history_writer import HistoryWriter
from edge_asd.store.lock import lock_state_directory

log = logging.getLogger(__name__)

BatchScorer = Callable[[Sequence[tuple[Detector, np.ndarray]]], list[list[WindowScore]]]
AudioSink = Callable[[np.ndarray | None], None]


class AudioChunk(NamedTuple):
    """One second of one machine's audio."""

    machine_id: str
    audio: np.ndarray
    """float32, (HOP_SAMPLES, channels), close microphone first."""
    end_time: Timestamp
    follows_dropout: bool = False


class Daemon:
    """A context manager that owns the monitors, the history writer, the publisher and the command server.

    Any thread may call its methods, except that one thread feeds the audio. `_lock` guards the monitors and
    their running tags, and is released during inference. It precedes the locks of the publisher and the
    history writer in the lock order. The MQTT thread takes it for tag updates, so it must not be held
    while waiting for that thread: the publisher is closed without it, and a replay, which waits for the
    broker, subscribes to no tags.
    """

    def __init__(self, config: Config, clock: Callable[[], Timestamp], replay: bool = False) -> None:
        self.config = config
        self._lock = threading.RLock()
        self._monitors: dict[str, MachineMonitor] = {}
        self._clock, self._replay = clock, replay
        self._model: Model | None = None
        self._audio_sinks: dict[str, list[AudioSink]] = {machine.id: [] for machine in config.machines}
        self._is_open = False
        self._processed_at_s = clock().monotonic_s

    def __enter__(self) -> "Daemon":
        config = self.config
        tag_topics = [machine.running.topic for machine in config.machines if machine.running]
        with ExitStack() as stack:
            stack.enter_context(lock_state_directory(config.state_dir))
            self._thread_monitor = stack.enter_context(ThreadFailureMonitor())
            self._handler = DaemonCommandHandler(self)
            # A live run retries indefinitely, and must respond to a stop signal between the attempts.
            writer = HistoryWriter(config.state_dir, config.storage, lock_timeout_s=20 if self._replay else 2)
            self.history_writer = stack.enter_context(writer)
            self._publisher = Publisher(
                config,
                self.history_writer,
                replay=self._replay,
                on_command=self._handler.submit_command,
                tag_topics=[] if self._replay else tag_topics,
                on_tag=self._update_tag,
            )
            self._restore_monitors()
            self._publisher.start()
            stack.push(lambda error_type, *_: self._publisher.close(wait=not error_type))
            self._evidence = EvidenceRecorder(config.state_dir, config.storage)
            stack.callback(self._evidence.close)
            self._is_open = True
            stack.callback(self._publish_final_state)
            stack.enter_context(self._handler)
            stack.enter_context(serve_commands(self._handler))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._exit_stack.__exit__(*exc_info)

    @property
    def is_model_loaded(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> Model:
        if self._model is None:
            raise EdgeAsdError("The service is still loading its model. Try again when `status` shows it.")
        return self._model

    def load_model_and_banks(self) -> None:
        """The first TensorRT engine build takes minutes, so a live run calls this in a thread."""
        try:
            model = open_model(self.config)
        except OSError as error:
            raise ConfigError(str(error)) from error  # A restart would not help.
        log.info("Model %s on %s", model.manifest.name, model.backend)
        if self._is_open:
            self._model = model
            self._handler.load_banks(wait=self._replay)

    def process_chunks(self, chunks: Sequence[AudioChunk], scorer: BatchScorer | None = None) -> None:
        """Score at most one chunk per machine as one batch, then publish all state changes."""
        self._thread_monitor.raise_if_failed()
        with self._lock:
            jobs = [(chunk, detector) for chunk in chunks if (detector := self._accept_chunk(chunk))]
        results = (scorer or score_batch)([(detector, chunk.audio) for chunk, detector in jobs])
        with self._lock:
            for (chunk, detector), windows in zip(jobs, results, strict=True):
                monitor = self._monitors[chunk.machine_id]
                if detector is monitor.pipeline.detector:  # Otherwise the bank changed during inference.
                    for window in windows:
                        self._publisher.publish(monitor.process_window(window, chunk.end_time))
                        if condition := monitor.conditions.pop_payload():
                            self._publisher.publish(condition)
            self._processed_at_s = self._clock().monotonic_s
            self._evidence.write_if_due()
            self._publish_changes()

    def mark_gap(self, machine_id: str) -> None:
        """The machine's next chunk is not contiguous with the previous one."""
        with self._lock:
            self._monitors[machine_id].pipeline.end_segment()
            self._evidence.mark_gap(machine_id)
            for sink in self._audio_sinks[machine_id]:
                sink(None)

    def set_capture_status(
        self, machine_id: str, *, is_lagging: bool, is_rate_low: bool, error: str | None
    ) -> None:
        """error: why capture delivers no audio. It remains in health until the next chunk."""
        with self._lock:
            monitor = self._monitors[machine_id]
            monitor.is_lagging, monitor.is_rate_low = is_lagging, is_rate_low
            if error:
                monitor.pipeline.report_capture_error(error)

    def get_status(self) -> dict[str, Any]:
        """Return JSON-compatible values. A machine's "alarm" and "health" are its MQTT payloads."""
        with self._lock:
            return {
                "model": self._model and self._model.manifest.name,
                "backend": self._model and self._model.backend,
                "backend_warning": self._model and self._model.backend_warning,
                "broker": self._publisher.connected,
                "loop_age_s": round(self._clock().monotonic_s - self._processed_at_s, 1),
                "machines": {
                    machine_id: monitor.get_status() for machine_id, monitor in self._monitors.items()
                },
            }

    def check_broker(self) -> list[ProbeResult]:
        """Return no results in a replay, whose client id and flags differ from those of a live run."""
        return [] if self._replay else self._publisher.check_broker()

    def format_summary(self) -> str:
        """Return the status line for `systemctl status`."""
        with self._lock:
            monitors = self._monitors.values()
            healthy_count = sum(bool(monitor.health and monitor.health.ok) for monitor in monitors)
            alarm_count = sum(monitor.events.alarm.active for monitor in monitors)
        return f"Machines: {len(monitors)}, health ok: {healthy_count}, in alarm: {alarm_count}"

    def get_open_events(self) -> dict[str, Event]:
        """Return the open events by id."""
        with self._lock:
            events = [monitor.events.open_event for monitor in self._monitors.values()]
        return {event.id: event for event in events if event}

    @contextmanager
    def open_alarm_session(self, machine_id: str, event_id: str | None) -> Iterator[AlarmSession]:
        """Persists and publishes the changes on exit, so before the command's reply."""
        with self._lock:
            if not self._is_open:
                raise EdgeAsdError("The service is stopping or reloading. Try again in a moment.")
            tracker = self._monitors[machine_id].events
            if not (event := tracker.open_event) or event.id != event_id:
                event = find_event(self.history_writer, machine_id, event_id)
                if event and self._replay and not event.replay:
                    raise EdgeAsdError(f"Event {event.id} is a live event. Retry when the replay has ended.")
            yield AlarmSession(tracker, self.history_writer, event, self._clock())
            self._publish_changes()

    def get_bank(self, machine_id: str) -> Bank | None:
        with self._lock:
            return self._monitors[machine_id].pipeline.bank

    def set_bank(self, machine_id: str, bank: Bank, version: int) -> None:
        """Score against `bank` from the next chunk on. A bank for another model is ignored."""
        if bank.fingerprint == self.model.fingerprint:
            log.info("%s: bank version %d", machine_id, version)
            with self._lock:
                self._monitors[machine_id].set_bank(self.model, bank, version)

    def clear_bank(self, machine_id: str, reason: str) -> None:
        """Stop scoring, and report `reason` in health."""
        with self._lock:
            self._monitors[machine_id].pipeline.clear_detector(reason)

    @contextmanager
    def subscribe_audio(self, machine_id: str, sink: AudioSink, calibrating: bool) -> Iterator[None]:
        """Pass the machine's chunks to `sink`, and None for a gap. `sink` must not block.

        While `calibrating`, the health status is function_check and no new event opens.
        """
        with self._lock:
            self._audio_sinks[machine_id].append(sink)
            self._monitors[machine_id].calibration_count += calibrating
        try:
            yield
        finally:
            with self._lock:
                self._audio_sinks[machine_id].remove(sink)
                self._monitors[machine_id].calibration_count -= calibrating

    def _accept_chunk(self, chunk: AudioChunk) -> Detector | None:
        """Pass `chunk` to the recorder, sinks and microphone checks. Return its detector, if any."""
        pipeline = self._monitors[chunk.machine_id].pipeline
        if chunk.follows_dropout:
            pipeline.report_dropout(chunk.end_time.monotonic_s)
            self.mark_gap(chunk.machine_id)
        self._evidence.push_block(chunk.machine_id, chunk.audio, chunk.end_time.unix_s)
        for sink in self._audio_sinks[chunk.machine_id]:
            sink(chunk.audio)
        return self._monitors[chunk.machine_id].check_chunk(chunk.audio, chunk.end_time)

    def _update_tag(self, topic: str, payload: bytes, retained: bool) -> None:
        with self._lock:
            for monitor in self._monitors.values():
                if monitor.tag and monitor.tag.topic == topic:
                    monitor.tag.update_value(payload, retained, self._clock())

    def _publish_changes(self) -> None:
        now = self._clock()
        problems = filter(
            None, (*self._publisher.problems, self._evidence.problem, self.history_writer.loss_report)
        )
        device_diagnostics = [Diagnostic("maintenance_required", problem) for problem in problems]
        for machine_id, monitor in self._monitors.items():
            for change in monitor.collect_changes(now, device_diagnostics):
                self._publisher.publish(change)
                log_change(change)
                if isinstance(change, Event) and self._needs_clip(change, monitor):
                    self._evidence.start_clip(machine_id, change.id)
            event = monitor.events.open_event
            self._evidence.set_open_event(machine_id, event.id if event and not event.test else None)
            if monitor.is_dirty:
                state_key = build_state_key(machine_id, self._replay)
                replay_fields = {REPLAY_TIME_KEY: now.unix_s} if self._replay else {}
                self.history_writer.save_value(state_key, monitor.dump_state(now) | replay_fields)
        self._publisher.dispatch_pending()

    def _needs_clip(self, event: Event, monitor: MachineMonitor) -> bool:
        """An escalation replaces the warning's clip, unless that clip already covers it."""
        if event.change == "started":
            return not event.test
        clip_end = event.start + monitor.config.alarm.on_delay_s + self.config.storage.evidence_after_s
        return event.change == "escalated" and event.time > clip_end

    def _restore_monitors(self) -> None:
        """A replay has a separate alarm state: a recording must neither raise nor clear a live alarm."""
        now = self._clock()
        for machine in self.config.machines:
            if self._replay:
                machine = machine.model_copy(update={"running": None})  # A live tag does not apply.
            else:
                self._close_replay_event(machine.id, machine.alarm.shadow, now)
            state = self.history_writer.get_value(build_state_key(machine.id, self._replay))
            self._monitors[machine.id] = MachineMonitor(machine, state, now, self._replay)
            if not self._replay:
                reconcile_events(self._monitors[machine.id].events, state, self.history_writer)

    def _close_replay_event(self, machine_id: str, shadow: bool, now: Timestamp) -> None:
        """Close the event that a replay left open, in the history only, and delete the replay's state."""
        state_key = build_state_key(machine_id, replay=True)
        if state := self.history_writer.get_value(state_key):
            tracker = EventTracker(machine_id, shadow, state["events"], now)
            tracker.close_event(Timestamp(state.get(REPLAY_TIME_KEY, now.unix_s), now.monotonic_s))
            for message in tracker.pending_messages:
                if isinstance(message, Event):
                    self.history_writer.record_payload(message.model_copy(update={"replay": True}))
            self.history_writer.save_value(state_key, None)

    def _publish_final_state(self) -> None:
        with self._lock:
            self._is_open = False
            for monitor in self._monitors.values():
                monitor.is_dirty = True
                monitor.is_stopped = not self._replay
            self._publish_changes()
