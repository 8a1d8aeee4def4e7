"""The state of all boxes on a broker. Requires only permission to subscribe."""

import time
from collections import deque
from typing import Any, Literal, NamedTuple, get_args

from pydantic import ValidationError

from edge_asd.config.schema import MqttConfig
from edge_asd.messages import PAYLOAD_TYPES, Alarm, Health, Online, Score
from edge_asd.publish.client_id import build_unique_client_id
from edge_asd.publish.connection import NETWORK_REMEDY, BrokerError, MqttConnection, MqttMessage

# In descending order of severity.
Condition = Literal["alarm", "offline", "unhealthy", "warning", "shelved", "shadow", "off", "ok"]
CONDITIONS = get_args(Condition)

_SUBSCRIPTION_BATCH_MACHINES = 100
_SUBSCRIPTION_TIMEOUT_S = 30
_MACHINE_KINDS = (Alarm.kind, Health.kind, Score.kind)


class FleetRow(NamedTuple):
    """The state of one machine. If its box is offline, `alarm` and `health` are the last ones published."""

    box: str
    machine: str
    condition: Condition
    online: bool
    score: float | None
    alarm: Alarm | None
    health: Health | None


def _classify_condition(online: bool, alarm: Alarm | None, health: Health | None) -> Condition:
    if not online:
        return "offline"
    if alarm and alarm.active:
        return "alarm"
    if not (alarm and health and health.ok):
        return "unhealthy"
    if alarm.level == "warning":
        return "warning"
    if alarm.shelved_until:
        return "shelved"
    return "shadow" if alarm.shadow else "off" if health.state == "off" else "ok"


class FleetMonitor:
    """Subscribes to every box on the broker. The constructor connects, or raises BrokerError."""

    def __init__(self, mqtt: MqttConfig) -> None:
        self._presence_by_box: dict[str, Online] = {}
        self._discovered_boxes: set[str] = set()
        self._unsubscribed_boxes: deque[str] = deque()
        # Parsed lazily, in get_rows: most scores are replaced before they are read.
        self._payload_by_topic: dict[str, Any] = {}
        self._prefix = f"{mqtt.topic_prefix}/"
        client_id = build_unique_client_id(mqtt.client_id or "edge-asd", "watch")
        self._connection = MqttConnection(mqtt, client_id, None, self._handle_message)
        self._subscribe_topic(f"{self._prefix}+/{Online.kind}")
        self._connection.send_barrier()

    def __enter__(self) -> "FleetMonitor":
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def receive_messages(self, duration_s: float) -> None:
        """Receive for `duration_s`, and further until the retained state of every known box has arrived."""
        connection, deadline_s = self._connection, time.monotonic() + duration_s
        while True:
            if not connection.wait_for_acks(_SUBSCRIPTION_TIMEOUT_S):
                raise BrokerError(
                    f"The broker did not respond within {_SUBSCRIPTION_TIMEOUT_S} s", NETWORK_REMEDY
                )
            if self._unsubscribed_boxes:
                self._subscribe_batch()
            elif not connection.wait_until(lambda: self._unsubscribed_boxes, deadline_s - time.monotonic()):
                return

    def get_rows(self) -> list[FleetRow]:
        """Return one row per machine, in descending order of severity."""
        rows = [
            self._build_row(box, machine, presence.online)
            for box, presence in self._presence_by_box.items()
            for machine in presence.machines
        ]
        return sorted(rows, key=lambda row: (CONDITIONS.index(row.condition), row.box, row.machine))

    def _build_row(self, box: str, machine: str, online: bool) -> FleetRow:
        alarm, health, score = (self._get_payload(box, machine, kind) for kind in _MACHINE_KINDS)
        is_current = (
            score and online and not (health and health.invalidates_score and health.time >= score.time)
        )
        condition = _classify_condition(online, alarm, health)
        return FleetRow(box, machine, condition, online, score.score if is_current else None, alarm, health)

    def _subscribe_batch(self) -> None:
        """Subscribe to a few boxes only: a broker drops the retained messages that overflow its queue."""
        machine_count = 0
        while self._unsubscribed_boxes and machine_count < _SUBSCRIPTION_BATCH_MACHINES:
            box = self._unsubscribed_boxes.popleft()
            presence = self._presence_by_box.get(box)
            machine_count += len(presence.machines) if presence else 1
            for kind in _MACHINE_KINDS:
                self._subscribe_topic(f"{self._prefix}{box}/+/{kind}")
        self._connection.send_barrier()

    def _subscribe_topic(self, topic: str) -> None:
        def check_ack(failure_reason: str | None) -> None:
            if failure_reason:
                raise BrokerError(
                    f"May not subscribe to {topic}", f"Grant this user read access to {self._prefix}#."
                )

        self._connection.subscribe(topic, check_ack, qos=0)

    def _get_payload(self, box: str, machine: str, kind: str) -> Any:
        topic = f"{self._prefix}{box}/{machine}/{kind}"
        if isinstance(content := self._payload_by_topic.get(topic), bytes):
            self._payload_by_topic[topic] = _parse_payload(kind, content)
        return self._payload_by_topic.get(topic)

    def _handle_message(self, message: MqttMessage) -> None:
        levels = message.topic.removeprefix(self._prefix).split("/")
        box = levels[0]
        if len(levels) > 2:
            self._payload_by_topic[message.topic] = message.payload
        elif presence := _parse_payload(Online.kind, message.payload):
            self._presence_by_box[box] = presence
            if box not in self._discovered_boxes:
                self._discovered_boxes.add(box)
                self._unsubscribed_boxes.append(box)
        else:
            self._presence_by_box.pop(box, None)


def _parse_payload(kind: str, content: bytes) -> Any:
    """Return None for a cleared topic, and for an invalid payload from another publisher."""
    try:
        return PAYLOAD_TYPES[kind].model_validate_json(content)
    except ValidationError:
        return None
