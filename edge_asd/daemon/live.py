"""Runs the daemon on sound cards."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from edge_asd.capture.cards import SHARED_MICROPHONE_REMEDY, describe_shared_microphones, group_by_device
from edge_asd.capture.thread import CaptureThread
from edge_asd.config.schema import Config, MachineConfig
from edge_asd.daemon.core import AudioChunk, Daemon
from edge_asd.daemon.supervisor import Supervisor
from edge_asd.errors import EdgeAsdError
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.store.history_writer import HistoryLockedError

log = logging.getLogger(__name__)

# Start-up waits this long for the model, so that an invalid one fails the start and no audio goes unscored.
MODEL_LOAD_WAIT_S = 10.0
# The maximum wait for a chunk from every card, so that they are scored as one batch.
BATCH_TIMEOUT_S = 1.2
LOCK_RETRY_INTERVAL_S = 0.5


def _read_clock() -> Timestamp:
    return Timestamp(time.time(), time.monotonic())


def run_live(config: Config, read_config: Callable[[], Config], supervisor: Supervisor) -> None:
    """Run until a stop signal. A reload creates a new daemon, and rolls back if that fails to start."""
    previous_config: Config | None = None
    while not supervisor.stop_requested:
        daemon = Daemon(config, _read_clock)
        try:
            with daemon:
                previous_config, config = config, _run_scoring_loop(daemon, read_config, supervisor)
        except HistoryLockedError as error:
            log.error("Monitoring cannot start yet: %s. Retrying", error)
            supervisor.ping_watchdog(str(error))
            supervisor.wait_for_wakeup(LOCK_RETRY_INTERVAL_S)
        except (EdgeAsdError, OSError) as error:
            if previous_config is None or daemon.is_model_loaded:
                raise
            log.error("The new config failed to start, so the previous one is restored: %s", error)
            config, previous_config = previous_config, None


def _run_scoring_loop(daemon: Daemon, read_config: Callable[[], Config], supervisor: Supervisor) -> Config:
    """Run until a stop or a reload. Return the config for the next run."""
    loader = threading.Thread(target=daemon.load_model_and_banks, name="model loader", daemon=True)
    loader.start()
    deadline_s = time.monotonic() + MODEL_LOAD_WAIT_S
    while loader.is_alive() and time.monotonic() < deadline_s and not supervisor.stop_requested:
        loader.join(0.1)
    daemon.process_chunks([])
    for warning in describe_shared_microphones(daemon.config.machines):
        log.warning("%s. %s", warning, SHARED_MICROPHONE_REMEDY)
    with ExitStack() as stack:
        cards = []
        for name, machines in group_by_device(daemon.config.machines).items():
            channels = {channel for machine in machines for channel in machine.channels}
            capture = stack.enter_context(CaptureThread(name, list(channels), supervisor.wake_loop))
            cards.append((capture, machines))
        supervisor.notify_systemd("READY=1")
        while not supervisor.stop_requested:
            daemon.process_chunks(
                [chunk for capture, machines in cards for chunk in _read_chunks(daemon, capture, machines)]
            )
            supervisor.ping_watchdog(daemon.format_summary())
            if supervisor.reload_requested and (config := _reload_config(read_config, supervisor)):
                return config
            _wait_for_batch([capture for capture, _ in cards], supervisor)
        supervisor.notify_systemd("STOPPING=1")
        return daemon.config


def _read_chunks(
    daemon: Daemon, capture: CaptureThread, machines: Sequence[MachineConfig]
) -> Iterator[AudioChunk]:
    """Demultiplex the card's next chunk, if any, to its machines, and update their capture status."""
    captured, now = capture.pop_chunk(), _read_clock()
    is_lagging, is_rate_low, missing = capture.is_lagging, capture.is_rate_low, capture.missing_channels
    for machine in machines:
        channel_errors = [missing[channel] for channel in machine.channels if channel in missing]
        error = None
        if captured and not channel_errors:
            end_time = Timestamp(now.unix_s - (now.monotonic_s - captured.arrival_s), captured.arrival_s)
            columns = [capture.channels.index(channel) for channel in machine.channels]
            yield AudioChunk(machine.id, captured.audio.take(columns, axis=1), end_time, captured.after_gap)
        else:
            error = capture.error_message or next(iter(channel_errors), None)
        daemon.set_capture_status(machine.id, is_lagging=is_lagging, is_rate_low=is_rate_low, error=error)


def _wait_for_batch(captures: Sequence[CaptureThread], supervisor: Supervisor) -> None:
    """Wait until every working card has a chunk, one has a backlog or has failed, or a signal arrives."""
    deadline_s = time.monotonic() + BATCH_TIMEOUT_S
    while not (supervisor.stop_requested or supervisor.reload_requested):
        remaining_s = deadline_s - time.monotonic()
        queue_sizes = [len(capture) for capture in captures if len(capture) or not capture.error_message]
        is_ready = bool(queue_sizes) and (min(queue_sizes) > 0 or max(queue_sizes) > 1)
        if remaining_s <= 0 or is_ready or any(capture.has_new_error for capture in captures):
            return
        supervisor.wait_for_wakeup(remaining_s)


def _reload_config(read_config: Callable[[], Config], supervisor: Supervisor) -> Config | None:
    """Return the new config, or None if it is invalid."""
    supervisor.reload_requested = False
    try:
        config = read_config()
    except (EdgeAsdError, OSError) as error:
        log.error("The config is not reloaded, and the previous one remains active: %s", error)
        return None
    log.info("Reloading")
    supervisor.notify_systemd(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
    return config
