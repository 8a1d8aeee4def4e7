"""The publications and subscriptions that a broker refuses: their causes, remedies and retry times."""

import logging
import time
from collections import Counter
from typing import Literal, NamedTuple

from edge_asd.config.schema import Config
from edge_asd.publish.connection import MqttMessage
from edge_asd.publish.home_assistant import DISCOVERY_PREFIX
from edge_asd.publish.topics import SPARKPLUG_NAMESPACE, build_topic

log = logging.getLogger(__name__)

RETRY_INTERVAL_S = 10
MAX_RETRY_INTERVAL_S = 600
MAX_UNACKNOWLEDGED_ATTEMPTS = 3  # A network outage explains one or two.

Action = Literal["publish", "subscribe"]


class Refusal(NamedTuple):
    cause: Literal["denied", "too_large", "unacknowledged"]
    problem: str  # A health reason, so it is constant for as long as the cause persists.
    remedy: str


def describe_denial(config: Config, action: Action, topic: str, reason: str) -> Refusal:
    """reason: the name of the reason code in the broker's acknowledgement."""
    problem = f"the broker denies {'publishing' if action == 'publish' else 'subscribing'} to {topic}"
    if reason not in ("Not authorized", "Unspecified error"):  # The latter is the only one of MQTT 3.1.1.
        return Refusal("denied", f"{problem}: {reason.lower()}", "See the broker's log and its limits.")
    prefixes = build_topic(config), DISCOVERY_PREFIX, SPARKPLUG_NAMESPACE
    pattern = next((f"{prefix}/#" for prefix in prefixes if topic.startswith(f"{prefix}/")), topic)
    return Refusal("denied", problem, f"In the broker's ACL, allow this client to {action} to {pattern}.")


def describe_size_limit(subject: str, max_packet_bytes: int) -> Refusal:
    problem = f"the broker's packet size limit of {max_packet_bytes} bytes is too small for {subject}"
    return Refusal("too_large", problem, "Raise the limit (max_packet_size in Mosquitto).")


def describe_missing_ack(subject: str, payload_bytes: int) -> Refusal:
    problem = f"the broker does not accept {subject}: check its packet size limit, rate limit and ACL"
    remedy = f"A payload of {payload_bytes} bytes got no acknowledgement. See the broker's log."
    return Refusal("unacknowledged", problem, remedy)


class RefusalTracker:
    """Persists across connections, because some brokers disconnect with each refusal.

    The client thread modifies it, and any thread may read it.
    """

    def __init__(self, can_shorten: bool) -> None:
        """can_shorten: the client shortens its payloads to the result of `infer_max_payload_bytes`."""
        self._can_shorten = can_shorten
        self._refusals: dict[tuple[Action, str], tuple[Refusal, float]] = {}  # With the retry time.
        self._missing_ack_counts: Counter[str] = Counter()
        self._largest_accepted_bytes = self._rejected_bytes = 0
        self._size_limit_expiry_s = 0.0

    def record_success(self, action: Action, topic: str, payload_bytes: int = 0) -> None:
        self._largest_accepted_bytes = max(self._largest_accepted_bytes, payload_bytes)
        self._refusals.pop((action, topic), None)
        self._missing_ack_counts.pop(topic, None)

    def record_refusal(
        self, action: Action, topic: str, refusal: Refusal, interval_s: float | None = None
    ) -> None:
        if all(known.cause != refusal.cause for known, _ in self._refusals.values()):
            log.error("MQTT: %s. %s", refusal.problem, refusal.remedy)
        interval_s = RETRY_INTERVAL_S if interval_s is None else interval_s
        self._refusals[action, topic] = refusal, time.monotonic() + interval_s

    def record_missing_ack(self, message: MqttMessage, is_optional: bool) -> None:
        """Refuse a topic that repeatedly ends the connection, so that it does not block the other topics."""
        self._missing_ack_counts[message.topic] += 1
        retry_count = self._missing_ack_counts[message.topic] - MAX_UNACKNOWLEDGED_ATTEMPTS
        if retry_count < 0:
            return
        # Each failed retry publishes the will, so the interval grows.
        interval_s: float = min(RETRY_INTERVAL_S * 2**retry_count, MAX_RETRY_INTERVAL_S)
        if is_optional:
            interval_s = MAX_RETRY_INTERVAL_S
        elif self._can_shorten and retry_count == 0 and len(message.payload) > self._largest_accepted_bytes:
            self._rejected_bytes, interval_s = len(message.payload), 0
            self._size_limit_expiry_s = time.monotonic() + MAX_RETRY_INTERVAL_S
        elif len(message.payload) <= self._largest_accepted_bytes:
            self._size_limit_expiry_s = 0  # The size is not the cause.
        refusal = describe_missing_ack(message.topic, len(message.payload))
        self.record_refusal("publish", message.topic, refusal, interval_s)

    def infer_max_payload_bytes(self, payload_bytes: int) -> int | None:
        """Return a size that the broker has accepted, if it recently failed to accept `payload_bytes`.

        A broker need not report its limit, and cannot under MQTT 3.1.1.
        """
        is_suspect = payload_bytes >= self._rejected_bytes and time.monotonic() < self._size_limit_expiry_s
        return self._largest_accepted_bytes if is_suspect else None

    def get_topics(self, action: Action, *, is_retry_due: bool | None = None) -> set[str]:
        """Return the refused topics; with `is_retry_due`, only those whose retry is or is not due."""
        now_s = time.monotonic()
        return {
            topic
            for (refused_action, topic), (_, retry_at_s) in self._refusals.copy().items()
            if refused_action == action and is_retry_due in (None, now_s >= retry_at_s)
        }

    def get_refusals(self) -> list[Refusal]:
        """Return the refusal of the first topic for each action and cause, which limits the health text."""
        first_refusals: dict[tuple[Action, str], Refusal] = {}
        for (action, _), (refusal, _) in sorted(self._refusals.copy().items()):
            first_refusals.setdefault((action, refusal.cause), refusal)
        refusals = list(first_refusals.values())
        if self.infer_max_payload_bytes(self._rejected_bytes):
            refusals.append(describe_missing_ack("complete messages", self._rejected_bytes))
        return refusals
