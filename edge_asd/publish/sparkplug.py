"""The MQTT client that implements a Sparkplug B 3.0 edge node, with one device per machine."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

from edge_asd.messages import (
    PAYLOAD_TYPES,
    Condition,
    Event,
    Health,
    LatestPayloads,
    Measurement,
    Reply,
    Score,
)
from edge_asd.publish.commands import MAX_QUEUED_COMMANDS, CommandEnvelope
from edge_asd.publish.connection import MqttConnection, MqttMessage
from edge_asd.publish.reconnecting_client import ClientContext, ReconnectingClient, convert_refusal
from edge_asd.publish.refusals import describe_size_limit
from edge_asd.publish.results import ProbeResult
from edge_asd.publish.sparkplug_codec import (
    HostState,
    Metric,
    decode_metrics,
    encode_metrics,
    parse_host_state,
)
from edge_asd.publish.tags import COMMAND_TAGS, get_command_tags, get_machine_kinds, get_payload_tags
from edge_asd.publish.topics import build_host_state_topic, build_sparkplug_topic
from edge_asd.store.history_writer import OutboxEntry

log = logging.getLogger(__name__)

REBIRTH_METRIC = "Node Control/Rebirth"
_SEQUENCE_MODULUS = 256  # Of seq and bdSeq.


class SparkplugClient(ReconnectingClient):
    """Changes older than the birth certificates are sent as historical; newer ones, by exception."""

    destination = "sparkplug"

    def __init__(self, context: ClientContext) -> None:
        super().__init__(context)
        config = context.config
        if context.role == "guest":  # A host must not receive a death certificate of the running node.
            config = config.model_copy(update={"box": f"{config.box}-check"})
        self._build_topic = partial(build_sparkplug_topic, config)
        self._host_state_topic = build_host_state_topic(config)
        self._subscriptions = {self._build_topic("NCMD"): True}
        if get_command_tags(config):
            self._subscriptions[self._build_topic("DCMD", "+")] = True
        if self._host_state_topic:
            self._subscriptions[self._host_state_topic] = False
        self._metric_definitions = {
            kind: [
                (tag.metric_name, tag.data_type, tag.field)
                for tag in get_payload_tags(kind)
                if tag.metric_name
            ]
            for kind in PAYLOAD_TYPES
        }
        self._queued_replies: deque[Reply] = deque(maxlen=MAX_QUEUED_COMMANDS)
        self._bd_seq = self._next_bd_seq = self._history_writer.get_value("bd_seq") or 0
        self._seq = 0
        self._reported_values: dict[str, dict[str, Any]] = {}  # Keyed by machine, then by metric name.
        self._birth_outbox_key: int | None = None  # The last outbox key that the births reflect.
        self._host_state: HostState | None = None
        self._rebirth_requested = self._host_disconnected = False
        self._has_read_access = True
        self._verified_topics: set[str] = set()  # Used without read access.

    @property
    def can_deliver(self) -> bool:
        return self.connected and self._is_host_online and not self._refusals.get_topics("publish")

    @property
    def _is_host_online(self) -> bool:
        return not self._host_state_topic or bool(self._host_state and self._host_state.online)

    def _build_will(self) -> MqttMessage:
        self._bd_seq = self._next_bd_seq
        return self._build_offline_message()

    def _build_offline_message(self) -> MqttMessage:
        payload = encode_metrics([Metric("bdSeq", "Int64", self._bd_seq)], time.time(), None)
        return MqttMessage(self._build_topic("NDEATH"), payload)

    def _close_connection(self, connection: MqttConnection) -> None:
        connection.close(with_will=True)

    def _initialize_connection(self, connection: MqttConnection) -> None:
        self._next_bd_seq = (self._bd_seq + 1) % _SEQUENCE_MODULUS
        self._history_writer.save_value("bd_seq", self._next_bd_seq)
        self._birth_outbox_key = self._host_state = None
        self._rebirth_requested = self._host_disconnected = False
        self._has_read_access, self._verified_topics = True, set()
        if self._host_state_topic:
            log.info("Sparkplug is waiting for %s to report online", self._host_state_topic)

    def _send_pending(self, connection: MqttConnection) -> bool:
        if self._host_disconnected:
            log.warning("The Sparkplug primary host is offline. Changes are queued until it is online")
            return False
        if not self._is_host_online or self._refusals.get_topics("publish", is_retry_due=False):
            self._queued_measurements.clear()
            return True
        if (self._birth_outbox_key is None or self._rebirth_requested) and not self._send_births(connection):
            return True
        # Peek before sending the scores, so that an older score cannot overwrite the null of a failure.
        entry = self.outbox.peek_entry()
        self._send_measurements(connection, partial(self._send_measurement, connection))
        if entry:
            self._send_entry(connection, entry)
        while self._queued_replies and not entry:
            self._send_reply(connection, self._queued_replies.popleft())
        return True

    def _build_metrics(self, kind: str, payload: object) -> list[Metric]:
        """Return the metrics of `kind`. All values are null if `payload` is None."""
        return [
            Metric(name, data_type, getattr(payload, field, None))
            for name, data_type, field in self._metric_definitions[kind]
        ]

    def _build_idle_command_metrics(self) -> list[Metric]:
        return [
            Metric(str(tag.metric_name), tag.data_type, False if tag.data_type == "Boolean" else 0.0)
            for tag in get_command_tags(self._config)
        ]

    def _build_birth_metrics(self, machine: str, latest: LatestPayloads) -> list[Metric]:
        metrics = self._build_idle_command_metrics()
        for kind in get_machine_kinds(self._config):
            metrics += self._build_metrics(kind, latest.get((machine, kind)))
        return metrics

    def _build_message(
        self, topic: str, metrics: list[Metric], historical_time: float | None = None
    ) -> MqttMessage:
        """Consumes a sequence number."""
        seq = 0 if topic == self._build_topic("NBIRTH") else self._seq
        self._seq = (seq + 1) % _SEQUENCE_MODULUS
        return MqttMessage(topic, encode_metrics(metrics, time.time(), seq, historical_time), qos=0)

    def _deliver_metrics(
        self,
        connection: MqttConnection,
        topic: str,
        metrics: list[Metric],
        historical_time: float | None = None,
    ) -> bool:
        """Return False if the broker refuses the message. The next attempt then starts with a rebirth.

        Sparkplug prescribes QoS 0, which has no reason code, so the message's echo is the proof. If that
        is missing, one message per topic and connection has QoS 1 to distinguish a denied write from a
        denied read. MQTT 3.1.1 has no reason codes at all.
        """
        build_message = partial(self._build_message, topic, metrics, historical_time)
        needs_proof = self._config.mqtt.protocol == "5" and topic not in self._verified_topics
        if needs_proof and self._has_read_access:
            message = build_message()
            with self._track_delivery(message):
                if connection.publish_with_echo(message):
                    self._refusals.record_success("publish", topic)
                    return True
        if not self._deliver_message(connection, build_message()._replace(qos=int(needs_proof))):
            self._rebirth_requested = True
            return False
        self._has_read_access = False
        self._verified_topics.add(topic)
        return True

    def _send_births(self, connection: MqttConnection) -> bool:
        with self._lock:
            latest, self._birth_outbox_key = self._latest.copy(), self.outbox.last_released_key
            self._queued_measurements.clear()
        self._rebirth_requested = False
        node_metrics = [
            Metric("bdSeq", "Int64", self._bd_seq),
            Metric(REBIRTH_METRIC, "Boolean", False),
            Metric("Properties/version", "String", version("edge-asd")),
        ]
        if not self._deliver_metrics(connection, self._build_topic("NBIRTH"), node_metrics):
            return False
        for machine in self._config.machines:
            metrics = self._build_birth_metrics(machine.id, latest)
            self._reported_values[machine.id] = {metric.name: metric.value for metric in metrics}
            if not self._deliver_metrics(connection, self._build_topic("DBIRTH", machine.id), metrics):
                return False
        return True

    def _select_changes(self, machine: str, metrics: list[Metric], include_unchanged: bool) -> list[Metric]:
        """Return the metrics to send, and record their values as reported."""
        reported = self._reported_values[machine]
        changes = [metric for metric in metrics if include_unchanged or reported[metric.name] != metric.value]
        reported.update((metric.name, metric.value) for metric in changes)
        return changes

    def _send_device_data(
        self, connection: MqttConnection, machine: str, metrics: list[Metric], include_unchanged: bool = False
    ) -> None:
        if changes := self._select_changes(machine, metrics, include_unchanged):
            connection.publish(self._build_message(self._build_topic("DDATA", machine), changes))

    def _send_measurement(self, connection: MqttConnection, payload: Measurement) -> None:
        self._send_device_data(connection, payload.machine, self._build_metrics(payload.kind, payload))

    def _send_entry(self, connection: MqttConnection, entry: OutboxEntry) -> None:
        payload: Any = PAYLOAD_TYPES[entry.kind].model_validate_json(entry.payload)
        metrics, historical_time = self._build_metrics(entry.kind, payload), None
        if entry.machine not in self._reported_values:
            log.warning(
                "Sparkplug: dropping a queued %s message: machine %s is no longer in the config",
                entry.kind,
                entry.machine,
            )
            metrics = []
        elif entry.key <= (self._birth_outbox_key or 0):
            historical_time = payload.time
        else:
            if isinstance(payload, Health) and payload.invalidates_score:
                metrics += self._build_metrics(Score.kind, None) + self._build_metrics(Condition.kind, None)
            metrics = self._select_changes(entry.machine, metrics, include_unchanged=entry.kind == Event.kind)
        topic = self._build_topic("DDATA", entry.machine)
        if not metrics or self._deliver_metrics(connection, topic, metrics, historical_time):
            self.outbox.remove_entry(entry)
            self._wake_thread()

    def _send_reply(self, connection: MqttConnection, reply: Reply) -> None:
        # A host waits for a report of the metric that it wrote, even if the value is unchanged.
        if reply.machine in self._reported_values:
            metrics = self._build_metrics(Reply.kind, reply) + self._build_idle_command_metrics()
            self._send_device_data(connection, reply.machine, metrics, include_unchanged=True)

    def _check_permissions(self, connection: MqttConnection) -> Iterator[ProbeResult]:
        """The daemon reports the refusals of its real messages. Otherwise the test message is an NDEATH."""
        results = []
        if self._role != "live":
            results.append(self._probe_topic(connection, self._build_offline_message()))
            for machine in self._config.machines:
                topic = self._build_topic("DBIRTH", machine.id)
                if connection.get_excess_bytes(
                    self._build_message(topic, self._build_birth_metrics(machine.id, {}))
                ):
                    results.append(convert_refusal(describe_size_limit(topic, connection.max_packet_bytes)))
                    break
        elif self._config.mqtt.protocol != "5":
            summary = "MQTT 3.1.1 does not report denied Sparkplug messages"
            results.append(
                ProbeResult("warning", summary, "Set mqtt.protocol to 5 if the broker supports it.")
            )
        yield from filter(None, results)
        if not any(results) and not self._get_refusals() and (self._role != "live" or self._is_host_online):
            yield ProbeResult("ok", "May publish Sparkplug messages")
        if self._host_state_topic:
            connection.wait_for_retained(lambda: self._host_state)
            if self._is_host_online:
                yield ProbeResult("ok", "The Sparkplug primary host is online")
            else:
                yield ProbeResult(
                    "failed",
                    f"{self._host_state_topic} does not report online, so Sparkplug data is queued",
                    "Start the host with this id and Sparkplug 3.0, or correct mqtt.sparkplug.primary_host.",
                    may_depend_on_client_id=True,
                )

    def _handle_message(self, message: MqttMessage) -> None:
        if message.topic == self._host_state_topic:
            self._update_host_state(message)
        elif message.retain:
            return
        elif message.topic == self._build_topic("NCMD"):
            if decode_metrics(message.payload).get(REBIRTH_METRIC) is True:
                self._rebirth_requested = True
        elif message.topic.startswith(self._build_topic("DCMD", "")):  # Excludes echoed DDATA.
            self._submit_commands(message.topic.rpartition("/")[2], decode_metrics(message.payload))

    def _update_host_state(self, message: MqttMessage) -> None:
        state = parse_host_state(message.payload)
        # An older timestamp identifies the delayed will of a session that the host has already replaced.
        if state and (not self._host_state or state.timestamp >= self._host_state.timestamp):
            self._host_state = state
            if not state.online and self._birth_outbox_key is not None:
                self._host_disconnected = True

    def _submit_commands(self, machine: str, written_values: dict[str, Any]) -> None:
        for tag in COMMAND_TAGS:
            value = written_values.get(str(tag.metric_name))
            if value is not None and (tag.data_type != "Boolean" or value is True):
                arguments = {} if tag.data_type == "Boolean" else {"duration_s": value}
                envelope = CommandEnvelope.model_validate({"command": tag.field, **arguments})
                self._context.dispatcher.submit_envelope(machine, envelope, self._queue_reply)

    def _queue_reply(self, reply: Reply) -> None:
        self._queued_replies.append(reply)
        self._wake_thread()
