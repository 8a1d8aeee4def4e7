"""Base class of the MQTT clients: a thread that maintains one broker connection and drains one outbox."""

import logging
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from edge_asd.config.schema import Config
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Change, LatestPayloads, Measurement, update_latest
from edge_asd.publish.client_id import Role, build_client_id
from edge_asd.publish.commands import CommandDispatcher
from edge_asd.publish.connection import (
    NETWORK_REMEDY,
    BrokerError,
    MqttConnection,
    MqttMessage,
    RejectionError,
    connect_with_will,
    describe_broker,
)
from edge_asd.publish.outbox import Outbox
from edge_asd.publish.refusals import Refusal, RefusalTracker, describe_denial, describe_size_limit
from edge_asd.publish.results import ProbeResult
from edge_asd.store.history_writer import HistoryWriter

log = logging.getLogger(__name__)

RECONNECT_DELAYS_S = (0.25, 0.5, 1, 2, 3)
OUTAGE_GRACE_PERIOD_S = 30  # A broker restart should not change the health status.
MIN_STABLE_CONNECTION_S = 15  # A connection that fails sooner counts as a flap.
FLAP_COUNT_THRESHOLD = 5
MAX_QUEUED_MEASUREMENTS = 2000
OFFLINE_ACK_TIMEOUT_S = 0.5

_FLAPPING_PROBLEM = "the broker keeps dropping the connection"


@dataclass(frozen=True)
class ClientContext:
    """The state that the clients of one box share."""

    config: Config
    history_writer: HistoryWriter
    dispatcher: CommandDispatcher
    role: Role
    presence_checked: threading.Event = field(default_factory=threading.Event)
    """Set when a replay or a guest has read the retained `online` message."""
    live_box_detected: threading.Event = field(default_factory=threading.Event)
    """Set when a replay or a guest finds that a live daemon publishes under the same box id."""


class ReconnectingClient(ABC):
    """Subclasses define the messages. Their hooks and the connection's callbacks run on the client thread."""

    destination: ClassVar[str]  # Stored in the outbox table.
    can_shorten_payloads: ClassVar[bool] = False

    def __init__(self, context: ClientContext) -> None:
        self._context, self._role = context, context.role
        self._config, self._history_writer = context.config, context.history_writer
        self.client_id = build_client_id(self._config, self.destination, self._role)
        # A replay has its own outbox, so that a live run never publishes a replayed alarm.
        self.outbox = Outbox(self._history_writer, self.destination + "-replay" * (self._role == "replay"))
        self.connected = False
        self.first_attempt_done = threading.Event()
        """Set when the first connection is ready for use, or has failed."""
        self.last_error: EdgeAsdError | None = None
        self._refusals = RefusalTracker(self.can_shorten_payloads)
        self._subscriptions: dict[str, bool] = {}  # Required topic filters, with their `skip_retained`.
        self._requested_checks: deque[futures.Future[list[ProbeResult]]] = deque()
        self._queued_measurements: deque[Measurement] = deque(maxlen=MAX_QUEUED_MEASUREMENTS)
        self._has_submitted = False
        self._latest: LatestPayloads = {}
        self._lock = threading.Lock()  # Keeps `_latest` consistent with `outbox.last_released_key`.
        self._state_changed_at_s = time.monotonic()
        self._flap_count = 0
        self._stop_requested = threading.Event()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._thread = threading.Thread(
            target=self._run_reconnect_loop, name=f"mqtt-{self.destination}", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop_requested.set()
        self._wake_thread()

    def join(self, timeout_s: float) -> None:
        """Wait up to `timeout_s`. A thread that is blocked in a connection attempt exits when that ends."""
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def submit_payloads(self, payloads: list[Change | Measurement]) -> None:
        """Release `payloads` for sending. The caller has already added the changes to the outbox."""
        with self._lock:
            if self.connected:
                self._queued_measurements.extend(
                    payload for payload in payloads if isinstance(payload, Measurement)
                )
            update_latest(self._latest, payloads)
            self.outbox.release_entries()
            self._has_submitted = True
        if self.connected:
            self._wake_thread()

    @property
    def backlog(self) -> int:
        return len(self.outbox) + len(self._queued_measurements)

    @property
    def can_deliver(self) -> bool:
        """True if the backlog can currently decrease, so that a caller may wait for it."""
        return self.connected

    @property
    def problems(self) -> list[str]:
        """Health reasons. Each string is constant for as long as its cause persists."""
        problems = [f"the {self.destination} outbox is full"] if self.outbox.overflowed else []
        if self._is_flapping:
            problems.append(f"{_FLAPPING_PROBLEM}: check for another box with the same id")
        elif not self.connected and time.monotonic() - self._state_changed_at_s > OUTAGE_GRACE_PERIOD_S:
            error = self.last_error
            cause = f": {error.reason.lower()}" if isinstance(error, RejectionError) else ""
            problems.append(f"not connected to {describe_broker(self._config.mqtt)}{cause}")
        return problems + [refusal.problem for refusal in self._get_refusals()]

    def check_broker(self) -> list[ProbeResult]:
        """Test the permissions on this client's connection, or return the reason why there is none."""
        self.first_attempt_done.wait()
        future: futures.Future[list[ProbeResult]] = futures.Future()
        if self.connected:
            self._requested_checks.append(future)
            self._wake_thread()
        while self.connected and not future.done():
            futures.wait([future], 0.05)
        if self._is_flapping:
            remedy = "Check for another client with the same id, and see the broker's log."
            return [ProbeResult("failed", _FLAPPING_PROBLEM.capitalize(), remedy)]
        if future.done():
            return future.result()
        error = self.last_error or BrokerError("Lost the connection to the broker", NETWORK_REMEDY)
        is_id_suspect = isinstance(error, RejectionError) and (
            error.reason == "Client identifier not valid"
            or (error.reason == "Not authorized" and bool(self._config.mqtt.client_id))
        )
        return [ProbeResult("failed", error.problem, error.remedy, is_id_suspect)]

    @property
    def _is_flapping(self) -> bool:
        state_duration_s = time.monotonic() - self._state_changed_at_s
        return self._flap_count >= FLAP_COUNT_THRESHOLD and state_duration_s < MIN_STABLE_CONNECTION_S

    @property
    def _is_superseded(self) -> bool:
        return self._role == "replay" and self._context.live_box_detected.is_set()

    @property
    def _may_publish_state(self) -> bool:
        if self._role == "replay":
            return self._context.presence_checked.is_set() and not self._is_superseded
        return self._role == "live"

    @abstractmethod
    def _build_will(self) -> MqttMessage: ...

    @abstractmethod
    def _build_offline_message(self) -> MqttMessage:
        """Return the message to publish before a graceful disconnect."""

    @abstractmethod
    def _initialize_connection(self, connection: MqttConnection) -> None:
        """Reset the per-connection state. The caller then subscribes to `_subscriptions`."""

    @abstractmethod
    def _send_pending(self, connection: MqttConnection) -> bool:
        """Send the measurements and the next pending message. Return False to request a reconnect."""

    @abstractmethod
    def _handle_message(self, message: MqttMessage) -> None: ...

    @abstractmethod
    def _check_permissions(self, connection: MqttConnection) -> Iterator[ProbeResult]:
        """Publish test messages that change no state at any subscriber, and yield the results."""

    def _get_refusals(self) -> list[Refusal]:
        return self._refusals.get_refusals()

    def _close_connection(self, connection: MqttConnection) -> None:
        connection.close()

    def _deliver_message(
        self, connection: MqttConnection, message: MqttMessage, is_optional: bool = False
    ) -> bool:
        """Publish `message` and wait for the broker. Return False, and record the cause, if it is refused.

        One message in flight preserves the order, and identifies the message that causes a disconnect.
        """
        with self._track_delivery(message, is_optional):
            failure_reason = connection.publish_and_wait(message)
        if failure_reason:
            refusal = self._describe_refusal(connection, message, failure_reason)
            self._refusals.record_refusal("publish", message.topic, refusal)
        else:
            self._refusals.record_success("publish", message.topic, len(message.payload))
        return not failure_reason

    @contextmanager
    def _track_delivery(self, message: MqttMessage, is_optional: bool = False) -> Iterator[None]:
        """Attribute a connection error to `message`."""
        self._wake_thread()  # The next message must not wait for the poll timeout.
        try:
            yield
        except BrokerError:
            self._refusals.record_missing_ack(message, is_optional)
            if message.topic in self._refusals.get_topics("publish"):
                self._flap_count = 0  # The refusal explains the disconnects.
            raise

    def _describe_refusal(self, connection: MqttConnection, message: MqttMessage, reason: str) -> Refusal:
        if connection.get_excess_bytes(message):
            return describe_size_limit(message.topic, connection.max_packet_bytes)
        return describe_denial(self._config, "publish", message.topic, reason)

    def _probe_topic(self, connection: MqttConnection, message: MqttMessage) -> ProbeResult | None:
        """Publish the test message `message`. Return None if the broker accepts it."""
        if self._config.mqtt.protocol == "5":
            reason = connection.publish_and_wait(message)
            return convert_refusal(self._describe_refusal(connection, message, reason)) if reason else None
        if connection.publish_with_echo(message):
            return None
        return ProbeResult(
            "warning",
            f"A test message to {message.topic} was not received back, "
            "and MQTT 3.1.1 does not report denied messages",
            "Grant this client read and write access to the topic, or set mqtt.protocol to 5.",
            may_depend_on_client_id=True,
        )

    def _subscribe_topic(self, connection: MqttConnection, topic: str) -> None:
        on_ack = partial(self._record_subscription_ack, topic)
        connection.subscribe(topic, on_ack, skip_retained=self._subscriptions[topic])

    def _record_subscription_ack(self, topic: str, failure_reason: str | None) -> None:
        if failure_reason:
            refusal = describe_denial(self._config, "subscribe", topic, failure_reason)
            self._refusals.record_refusal("subscribe", topic, refusal)
        else:
            self._refusals.record_success("subscribe", topic)

    def _send_measurements(
        self, connection: MqttConnection, send_measurement: Callable[[Measurement], None]
    ) -> None:
        while self._queued_measurements and not connection.congested:
            send_measurement(self._queued_measurements.popleft())

    def _wake_thread(self) -> None:
        # On error the socket is full (a wakeup is already pending) or closed (the thread has exited).
        with suppress(OSError):
            self._wakeup_writer.send(b"\0")

    def _run_reconnect_loop(self) -> None:
        failure_count = 0
        while not (self._stop_requested.is_set() or self._is_superseded):
            started_at_s = time.monotonic()
            try:
                self._run_connection()
            except Exception as error:
                self._record_error(error)
            if self.connected:
                is_flap = self.last_error and time.monotonic() - started_at_s < MIN_STABLE_CONNECTION_S
                self._flap_count = self._flap_count + 1 if is_flap else 0
                self.connected, self._state_changed_at_s = False, time.monotonic()
                failure_count = self._flap_count
            self._queued_measurements.clear()
            self._requested_checks.clear()
            self.first_attempt_done.set()
            if self._role in ("check", "guest"):
                break
            self._stop_requested.wait(RECONNECT_DELAYS_S[min(failure_count, len(RECONNECT_DELAYS_S) - 1)])
            failure_count += 1
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def _run_connection(self) -> None:
        mqtt = self._config.mqtt
        connection = connect_with_will(mqtt, self.client_id, self._build_will(), self._handle_message)
        try:
            if self._flap_count < FLAP_COUNT_THRESHOLD:
                log.info("MQTT (%s): Connected to %s", self.destination, describe_broker(mqtt))
            self.connected, self.last_error, self._state_changed_at_s = True, None, time.monotonic()
            self._initialize_connection(connection)
            for topic in self._subscriptions:
                self._subscribe_topic(connection, topic)
            connection.send_barrier()
            connection.require_acks()
            self.first_attempt_done.set()
            while self._process_pending(connection) and not self._stop_requested.is_set():
                connection.process_io(0.5, self._wakeup_reader)
                with suppress(BlockingIOError):
                    self._wakeup_reader.recv(4096, socket.MSG_DONTWAIT)
            if not self._may_publish_state:
                connection.close()  # Discards the will.
                return
            connection.publish(self._build_offline_message())
            if connection.wait_for_acks(OFFLINE_ACK_TIMEOUT_S):
                self._close_connection(connection)
        finally:
            connection.abort_connection()

    def _process_pending(self, connection: MqttConnection) -> bool:
        """Return False to end the connection."""
        for topic in self._refusals.get_topics("subscribe", is_retry_due=True):
            self._subscribe_topic(connection, topic)
            connection.require_acks()
        while self._requested_checks:
            results = list(self._check_permissions(connection))
            results += map(convert_refusal, self._get_refusals())
            self._requested_checks.popleft().set_result(results)
        # Send nothing before the first submit_payloads: reporting online would make the retained
        # state of the previous run appear current.
        if self._has_submitted and self._may_publish_state:
            return self._send_pending(connection)
        return not self._is_superseded

    def _record_error(self, error: Exception) -> None:
        is_repeated = str(error) == str(self.last_error) or (self.connected and self._is_flapping)
        if not is_repeated and not self._stop_requested.is_set():
            log.warning(
                "MQTT (%s): %s", self.destination, error, exc_info=not isinstance(error, EdgeAsdError)
            )
        self.last_error = error if isinstance(error, EdgeAsdError) else EdgeAsdError(str(error))


def convert_refusal(refusal: Refusal) -> ProbeResult:
    summary = refusal.problem[0].upper() + refusal.problem[1:]
    return ProbeResult("failed", summary, refusal.remedy, refusal.cause == "denied")
