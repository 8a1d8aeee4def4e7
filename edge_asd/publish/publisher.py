"""Routes the daemon's payloads to the history writer, the MQTT clients and the metrics server."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from edge_asd.config.schema import Config
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Alarm, Change, Event, Measurement, Score
from edge_asd.publish.client_id import is_client_id_reserved, reserve_client_id
from edge_asd.publish.commands import CommandCallback, CommandDispatcher
from edge_asd.publish.results import ProbeResult
from edge_asd.store.history_writer import HistoryWriter

if TYPE_CHECKING:
    from edge_asd.publish.json_client import TagCallback
    from edge_asd.publish.prometheus import MetricsServer
    from edge_asd.publish.reconnecting_client import ReconnectingClient

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_S = 1.0  # Applies to draining the outboxes, and again to disconnecting.
REPLAY_CONNECT_TIMEOUT_S = 5
REPLAY_STALL_TIMEOUT_S = 30
REPLAY_MAX_BACKLOG = 500  # A replay blocks while more messages than this are undelivered.


class Publisher:
    """Publishes payloads. paho, protobuf and prometheus_client are imported only if they are configured.

    The caller owns `history_writer`, and must close it after the publisher: until then, the MQTT
    threads queue outbox deletions in it.
    """

    def __init__(
        self,
        config: Config,
        history_writer: HistoryWriter,
        *,
        replay: bool = False,
        on_command: CommandCallback | None = None,
        tag_topics: Iterable[str] = (),
        on_tag: "TagCallback | None" = None,
    ) -> None:
        self._config, self._history_writer, self._replay = config, history_writer, replay
        self._on_command, self._tag_topics, self._on_tag = on_command, tuple(tag_topics), on_tag
        self._lock = threading.Lock()
        self._pending_payloads: list[Change | Measurement] = []
        self._score_count_by_machine: Counter[str] = Counter()
        self._clients: list[ReconnectingClient] = []
        self._metrics_server: MetricsServer | None = None
        self._live_box_detected = threading.Event()
        self._exit_stack = ExitStack()

    def __enter__(self) -> "Publisher":
        self.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        self.close(wait=error_type is None)

    @property
    def connected(self) -> bool | None:
        """True if all MQTT clients are connected; None if mqtt.host is unset."""
        return all(client.connected for client in self._clients) if self._config.mqtt.host else None

    @property
    def problems(self) -> list[str]:
        """The distinct health reasons of the history writer, the metrics server and the MQTT clients."""
        outputs = self._history_writer, self._metrics_server
        problems = [output.problem for output in outputs if output and output.problem]
        problems += [problem for client in self._clients for problem in client.problems]
        return list(dict.fromkeys(problems))

    def start(self) -> None:
        """Start the configured outputs.

        Raises ConfigError if a password or certificate cannot be loaded, and EdgeAsdError if a replay
        would publish on the topics of a live box.
        """
        with ExitStack() as stack:
            if self._config.mqtt.host:
                if not self._replay:
                    stack.enter_context(reserve_client_id(self._config))
                elif is_client_id_reserved(self._config):
                    raise self._build_live_box_error()
                dispatcher = CommandDispatcher(self._config, self._on_command)
                stack.callback(dispatcher.close)
                self._clients = self._create_clients(dispatcher)
            if self._config.metrics.port:
                from edge_asd.publish.prometheus import MetricsServer

                self._metrics_server = MetricsServer(self._config, self._clients)
                stack.callback(self._metrics_server.close)
            self._exit_stack = stack.pop_all()
        for client in self._clients:
            client.start()
        if self._replay:  # Otherwise a short replay could finish before the broker responds.
            for client in self._clients:
                client.first_attempt_done.wait(REPLAY_CONNECT_TIMEOUT_S)
            if self._live_box_detected.is_set():
                self._stop_outputs()
                raise self._build_live_box_error()

    def check_broker(self) -> list[ProbeResult]:
        """Test the broker on the running clients' connections."""
        from edge_asd.publish.probe import check_clients

        return check_clients(self._config, self._clients)

    def publish(self, payload: Change | Measurement) -> None:
        """Queue `payload` for the next `dispatch_pending`. Thread-safe."""
        if self._replay:
            payload = payload.model_copy(update={"replay": True})
        elif isinstance(payload, Event) and payload.replay:  # A command on an event of an earlier replay.
            self._history_writer.record_payload(payload)
            return
        with self._lock:
            if isinstance(payload, Event):
                seq = (self._history_writer.get_value("event_seq") or 0) + 1
                self._history_writer.save_value("event_seq", seq)
                payload = self._history_writer.merge_stored_mark(payload).model_copy(update={"seq": seq})
            if not isinstance(payload, Alarm):
                self._history_writer.record_payload(payload)
            if isinstance(payload, Event):  # Not in the history, because the address can change.
                payload = payload.model_copy(update={"url": self._config.web.build_event_url(payload.id)})
            if not (isinstance(payload, Event) and payload.shadow):
                self._pending_payloads.append(payload)

    def dispatch_pending(self) -> None:
        """Commit the queued changes and saved values in one transaction, then release them for sending."""
        with self._lock:
            payloads, self._pending_payloads = self._pending_payloads, []
        if self._live_box_detected.is_set():
            raise self._build_live_box_error()
        if self._clients:
            self._add_changes_to_outboxes(payloads)
        self._history_writer.flush_if_due()
        if self._metrics_server:
            self._metrics_server.submit_payloads(payloads)
        if self._clients and (outgoing := self._decimate_scores(payloads)):
            for client in self._clients:
                client.submit_payloads(outgoing)
            if self._replay and self._get_deliverable_backlog() > REPLAY_MAX_BACKLOG:
                _wait_until_drained(self._get_deliverable_backlog, REPLAY_STALL_TIMEOUT_S)

    def drain_outbox(self, timeout_s: float) -> bool:
        """Return True when all messages are delivered, False if none is delivered for `timeout_s`."""
        self.dispatch_pending()
        return _wait_until_drained(lambda: sum(client.backlog for client in self._clients), timeout_s)

    def close(self, wait: bool = True) -> None:
        """Stop all outputs. Undelivered changes remain in the outboxes for the next run.

        With `wait`, a replay blocks until delivery, and raises EdgeAsdError if delivery stalls.
        """
        require_delivery = self._replay and wait
        try:
            if require_delivery:
                if self.connected is False:
                    log.warning("Waiting up to %d s for the broker", REPLAY_STALL_TIMEOUT_S)
                self.drain_outbox(REPLAY_STALL_TIMEOUT_S)
            else:
                self.dispatch_pending()
                deadline_s = time.monotonic() + SHUTDOWN_TIMEOUT_S
                _wait_until_drained(
                    lambda: time.monotonic() < deadline_s and self._get_deliverable_backlog(),
                    SHUTDOWN_TIMEOUT_S,
                )
            causes = [str(client.last_error) for client in self._clients if client.last_error] + self.problems
        finally:
            self._stop_outputs()
        if require_delivery and self._live_box_detected.is_set():
            raise self._build_live_box_error()
        if require_delivery and (undelivered_count := sum(len(client.outbox) for client in self._clients)):
            cause = causes[0].rstrip(".") if causes else "The broker or the primary host did not accept them"
            raise EdgeAsdError(
                f"{undelivered_count} messages were not delivered, and remain for the next replay: {cause}."
            )

    def _create_clients(self, dispatcher: CommandDispatcher) -> "list[ReconnectingClient]":
        from edge_asd.publish.clients import create_clients
        from edge_asd.publish.reconnecting_client import ClientContext

        if self._config.mqtt.uses_tls and not self._config.mqtt.tls_verify:
            log.warning("mqtt.tls_verify is false: any host on the network can impersonate the broker")
        context = ClientContext(
            self._config,
            self._history_writer,
            dispatcher,
            "replay" if self._replay else "live",
            live_box_detected=self._live_box_detected,
        )
        return create_clients(context, self._tag_topics, self._on_tag)

    def _stop_outputs(self) -> None:
        for client in self._clients:
            client.stop()
        deadline_s = time.monotonic() + SHUTDOWN_TIMEOUT_S
        for client in self._clients:
            client.join(deadline_s - time.monotonic())
        self._exit_stack.close()

    def _build_live_box_error(self) -> EdgeAsdError:
        return EdgeAsdError(
            f"The box {self._config.box!r} is running live, and a replay must not publish on its topics",
            "Omit --publish, stop the service, or use a config with another `box` and mqtt.client_id.",
        )

    def _add_changes_to_outboxes(self, payloads: list[Change | Measurement]) -> None:
        for payload in payloads:
            if not isinstance(payload, Measurement):
                payload_json = payload.model_dump_json()
                for client in self._clients:
                    client.outbox.add_entry(payload.machine, payload.kind, payload_json)

    def _decimate_scores(self, payloads: list[Change | Measurement]) -> list[Change | Measurement]:
        """Drop all but one score in mqtt.score_interval_s. Counting is immune to clock steps."""
        outgoing = []
        for payload in payloads:
            if isinstance(payload, Score):
                score_index = self._score_count_by_machine[payload.machine]
                self._score_count_by_machine[payload.machine] += 1
                if score_index % self._config.mqtt.score_interval_s:
                    continue
            outgoing.append(payload)
        return outgoing

    def _get_deliverable_backlog(self) -> int:
        return sum(
            client.backlog
            for client in self._clients
            if client.can_deliver or not client.first_attempt_done.is_set()
        )


def _wait_until_drained(get_backlog: Callable[[], int], stall_timeout_s: float) -> bool:
    """Return True when the backlog is 0, False if it is unchanged for `stall_timeout_s`."""
    previous_backlog, deadline_s = None, 0.0
    while backlog := get_backlog():
        if backlog != previous_backlog:
            previous_backlog, deadline_s = backlog, time.monotonic() + stall_timeout_s
        elif time.monotonic() > deadline_s:
            return False
        time.sleep(0.005)
    return True
