"""The MQTT client that publishes JSON payloads under `<topic_prefix>/<box>/`."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

from pydantic import ValidationError

from edge_asd.messages import PAYLOAD_TYPES, Alarm, Event, Health, MachinePayload, Online, Reply
from edge_asd.publish.bounded_client import MAX_PACKET_BYTES
from edge_asd.publish.commands import MAX_COMMAND_BYTES
from edge_asd.publish.connection import BrokerError, MqttConnection, MqttMessage
from edge_asd.publish.home_assistant import DISCOVERY_PREFIX, build_discovery_messages
from edge_asd.publish.reconnecting_client import ClientContext, ReconnectingClient, convert_refusal
from edge_asd.publish.refusals import Refusal, describe_missing_ack, describe_size_limit
from edge_asd.publish.results import ProbeResult
from edge_asd.publish.shortening import shorten_payload
from edge_asd.publish.topics import build_topic

log = logging.getLogger(__name__)

MAX_QUEUED_REPLIES = 100

TagCallback = Callable[[str, bytes, bool], None]
"""Receives (topic, payload, retained), on the client thread and with no lock held."""


class JsonClient(ReconnectingClient):
    """Sends, in order of priority: presence and retained state, the outbox, replies, discovery, deletions.

    A replay retains nothing, so it sends neither discovery nor deletions.
    """

    destination = "json"
    can_shorten_payloads = True

    def __init__(self, context: ClientContext, tag_topics: Iterable[str], on_tag: TagCallback | None) -> None:
        super().__init__(context)
        config, is_replay = context.config, context.role == "replay"
        self._tag_topics, self._on_tag = set(tag_topics), on_tag
        machine_ids = tuple(machine.id for machine in config.machines)
        self._presence = Online(
            online=True, version=version("edge-asd"), machines=machine_ids, replay=is_replay
        )
        self._presence_topic = build_topic(config, Online.kind)
        self._command_filter = build_topic(config, "+", "command")
        self._subscriptions = dict.fromkeys(self._tag_topics, False)
        if config.mqtt.allow_commands:
            self._subscriptions[self._command_filter] = True
        self._state_topics = [
            self._presence_topic,
            *(
                build_topic(config, machine, kind)
                for machine in machine_ids
                for kind in (Alarm.kind, Health.kind)
            ),
        ]
        has_discovery = config.mqtt.home_assistant and not is_replay
        self._discovery_messages = list(build_discovery_messages(config)) if has_discovery else []
        self._retained_topics = {
            *self._state_topics,
            *(message.topic for message in self._discovery_messages),
        }
        # The retained messages of machines and features that were removed from the config.
        self._obsolete_topics: deque[str] = deque()
        if context.role == "live":
            previous_topics = set(self._history_writer.get_value("retained") or ())
            self._obsolete_topics.extend(sorted(previous_topics - self._retained_topics))
            self._save_retained_topics()
        self._queued_replies: deque[Reply] = deque(maxlen=MAX_QUEUED_REPLIES)
        self._unsent_state_topics: list[str] = []
        self._unsent_discovery: deque[MqttMessage] = deque()
        self._shortening_refusal: Refusal | None = None

    @property
    def backlog(self) -> int:
        if not self._has_submitted:
            return super().backlog
        refused_topics = self._refusals.get_topics("publish")
        state_count = len(set(self._unsent_state_topics) - refused_topics)
        discovery_count = 0 if _has_discovery_topic(refused_topics) else len(self._unsent_discovery)
        return super().backlog + state_count + discovery_count + len(self._obsolete_topics)

    @property
    def can_deliver(self) -> bool:
        refused_kinds = set(map(_parse_machine_and_kind, self._refusals.get_topics("publish")))
        return self.connected and not (refused_kinds and refused_kinds & self.outbox.get_pending_kinds())

    def _get_refusals(self) -> list[Refusal]:
        refusal = self._shortening_refusal
        return super()._get_refusals() + ([refusal] if refusal else [])

    def _build_presence_message(self, online: bool, unix_s: float | None) -> MqttMessage:
        payload = self._presence.model_copy(update={"online": online, "time": unix_s})
        return MqttMessage(self._presence_topic, payload.to_bytes(), retain=self._role != "replay")

    def _build_will(self) -> MqttMessage:
        if self._role == "guest":  # The daemon's flags, on a topic that cannot report the daemon offline.
            return MqttMessage(
                build_topic(self._config, self._presence.machines[0], Reply.kind), b"", retain=True
            )
        return self._build_presence_message(False, None)

    def _build_offline_message(self) -> MqttMessage:
        return self._build_presence_message(False, time.time())

    def _build_message(self, payload: MachinePayload, qos: int = 1) -> MqttMessage:
        return self._build_machine_message(payload.machine, payload.kind, payload.to_bytes(), qos)

    def _build_machine_message(self, machine: str, kind: str, payload: bytes, qos: int = 1) -> MqttMessage:
        retain = self._role == "live" and PAYLOAD_TYPES[kind].retained and machine in self._presence.machines
        return MqttMessage(build_topic(self._config, machine, kind), payload, qos, retain)

    def _initialize_connection(self, connection: MqttConnection) -> None:
        # A broker can lose its retained messages, so every connection sends all of them.
        self._unsent_state_topics = self._state_topics.copy()
        self._unsent_discovery = deque(self._discovery_messages)
        self._shortening_refusal = None
        if self._command_filter not in self._subscriptions:
            # This serves only to reject commands, so a denial is ignored.
            connection.subscribe(self._command_filter, skip_retained=True)
        if self._role in ("replay", "guest"):
            connection.subscribe(self._presence_topic)
            connection.wait_for_retained(self._context.live_box_detected.is_set)
            self._context.presence_checked.set()

    def _send_pending(self, connection: MqttConnection) -> bool:
        self._send_measurements(
            connection,
            lambda payload: connection.publish(
                self._fit_message(connection, self._build_message(payload, qos=0))
            ),
        )
        blocked_topics = self._refusals.get_topics("publish", is_retry_due=False)
        if topic := next((topic for topic in self._unsent_state_topics if topic not in blocked_topics), None):
            self._send_state(connection, topic)
        elif entry := self.outbox.peek_entry(excluded=set(map(_parse_machine_and_kind, blocked_topics))):
            message = self._build_machine_message(entry.machine, entry.kind, entry.payload.encode())
            if self._deliver_message(connection, self._fit_message(connection, message)):
                self.outbox.remove_entry(entry)
        elif self._queued_replies:  # A reply follows the changes that its command caused, and is sent once.
            self._wake_thread()
            message = self._build_message(self._queued_replies.popleft())
            connection.publish_and_wait(self._fit_message(connection, message))
        elif self._unsent_discovery and not _has_discovery_topic(blocked_topics):
            if self._deliver_message(connection, self._unsent_discovery[0], is_optional=True):
                self._unsent_discovery.popleft()
        elif self._obsolete_topics:
            self._delete_obsolete_topic(connection)
        return True

    def _send_state(self, connection: MqttConnection, topic: str) -> None:
        message: MqttMessage | None = self._build_presence_message(True, time.time())
        if topic != self._presence_topic:
            key = _parse_machine_and_kind(topic)
            with self._lock:  # A pending change is newer than the broker's state, and is sent in its order.
                payload = None if key in self.outbox.get_pending_kinds() else self._latest.get(key)
            message = self._fit_message(connection, self._build_message(payload)) if payload else None
        if not message or self._deliver_message(connection, message):
            self._unsent_state_topics.remove(topic)
            self._wake_thread()

    def _delete_obsolete_topic(self, connection: MqttConnection) -> None:
        """Each deletion is attempted once per run: the ACL may no longer cover its topic."""
        self._wake_thread()
        try:
            connection.publish_and_wait(MqttMessage(self._obsolete_topics[0], b"", retain=True))
        finally:
            self._obsolete_topics.popleft()
        if not self._obsolete_topics:
            self._save_retained_topics()

    def _save_retained_topics(self) -> None:
        self._history_writer.save_value("retained", sorted({*self._retained_topics, *self._obsolete_topics}))

    def _fit_message(self, connection: MqttConnection, message: MqttMessage) -> MqttMessage:
        max_bytes = self._refusals.infer_max_payload_bytes(len(message.payload))
        if excess_bytes := connection.get_excess_bytes(message):
            max_bytes = max_bytes or len(message.payload) - excess_bytes
            self._shortening_refusal = describe_size_limit("complete messages", connection.max_packet_bytes)
        if not max_bytes:
            return message
        _, kind = _parse_machine_and_kind(message.topic)
        return message._replace(payload=shorten_payload(kind, message.payload, max_bytes))

    def _check_permissions(self, connection: MqttConnection) -> Iterator[ProbeResult]:
        replies = [
            Reply(machine=machine, time=time.time(), command="check", ok=True, reason="Broker test.")
            for machine in self._presence.machines
        ]
        messages = list(map(self._build_message, replies))
        if self._role == "check":
            messages.append(self._build_offline_message()._replace(retain=False))
        for message in messages:
            if result := self._probe_topic(connection, message):
                yield replace(result, outcome="failed")  # The box needs read access to these topics anyway.
                break
        else:
            if not self._get_refusals():
                yield ProbeResult("ok", f"May publish under {build_topic(self._config)}/")
        if self._role == "live":
            return  # The daemon has sent its real messages, and recorded their refusals.
        if self._discovery_messages:
            # The deletion of an entity that does not exist.
            topic = f"{self._discovery_messages[0].topic.rsplit('/', 2)[0]}/check/config"
            if result := self._probe_topic(connection, MqttMessage(topic, b"", retain=True)):
                yield result
        yield from self._check_packet_size(connection, messages[0])

    def _check_packet_size(self, connection: MqttConnection, reply: MqttMessage) -> Iterator[ProbeResult]:
        """Test with the largest discovery message, or with an event that has no text."""
        now = time.time()
        machine = max(self._presence.machines, key=len)
        event = Event(
            machine=machine, time=now, id="0" * 22, change="escalated", level="alarm", start=now, end=now
        )
        largest = max(self._build_message(event), *self._discovery_messages, reply, key=_count_message_bytes)
        if connection.get_excess_bytes(largest):
            yield convert_refusal(describe_size_limit(largest.topic, connection.max_packet_bytes))
            return
        # A limit can be unreported, so the reply is padded to that size with JSON whitespace.
        padding = b" " * (_count_message_bytes(largest) - _count_message_bytes(reply))
        try:
            reason = connection.publish_and_wait(reply._replace(payload=reply.payload + padding))
        except BrokerError:
            reason = "Packet too large"
        if reason and reason != "Not authorized":
            yield convert_refusal(describe_missing_ack(largest.topic, len(largest.payload)))

    def _handle_message(self, message: MqttMessage) -> None:
        machine, _ = _parse_machine_and_kind(message.topic)
        if message.topic == build_topic(self._config, machine, "command"):
            self._handle_command(machine, message)
        elif message.topic == self._presence_topic:
            with suppress(ValidationError):
                presence = Online.model_validate_json(message.payload)
                if presence.online and not presence.replay and self._role in ("replay", "guest"):
                    self._context.live_box_detected.set()
        elif self._on_tag and message.topic in self._tag_topics:
            if message.discarded_bytes:
                log.warning("Discarded a PLC tag of over %d bytes on %s", MAX_PACKET_BYTES, message.topic)
            try:
                self._on_tag(message.topic, message.payload, message.retain)
            except Exception:
                log.exception("Failed to process the PLC tag on topic %s", message.topic)

    def _handle_command(self, machine: str, message: MqttMessage) -> None:
        if message.discarded_bytes:
            reason = (
                f"The packet has {message.discarded_bytes} bytes; expected at most {MAX_COMMAND_BYTES} bytes."
            )
            self._queue_reply(Reply(machine=machine, time=time.time(), ok=False, reason=reason))
        else:
            self._context.dispatcher.submit_json(machine, message.payload, message.retain, self._queue_reply)

    def _queue_reply(self, reply: Reply) -> None:
        self._queued_replies.append(reply.model_copy(update={"replay": self._presence.replay}))
        self._wake_thread()


def _parse_machine_and_kind(topic: str) -> tuple[str, str]:
    parent, _, kind = topic.rpartition("/")
    return parent.rpartition("/")[2], kind


def _has_discovery_topic(topics: Iterable[str]) -> bool:
    return any(topic.startswith(f"{DISCOVERY_PREFIX}/") and topic.endswith("/config") for topic in topics)


def _count_message_bytes(message: MqttMessage) -> int:
    return len(message.topic.encode()) + len(message.payload)
