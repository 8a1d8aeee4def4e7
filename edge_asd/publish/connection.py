"""A single-threaded MQTT connection. Every connection error includes a remedy."""

import select
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from edge_asd.config.schema import MqttConfig
from edge_asd.errors import EdgeAsdError
from edge_asd.publish.bounded_client import MAX_PACKET_BYTES, BoundedClient, encode_remaining_length
from edge_asd.publish.credentials import create_tls_context, read_password

RESPONSE_TIMEOUT_S = 10
ECHO_TIMEOUT_S = 2
RETAINED_TIMEOUT_S = 0.25
NETWORK_REMEDY = "Check the network and the broker's log."

AckCallback = Callable[[str | None], None]
"""Receives None if the broker accepted the request, or the name of the failure reason code."""

_DISCONNECT_WITH_WILL = 4  # MQTT 5 reason code.
_PROTOCOL_MAX_PACKET_BYTES = 1 << 28
_RETAIN_NOT_SUPPORTED = "Retain not supported"
_AUTHENTICATION_REMEDY = (
    "Check mqtt.username and the password (mqtt.password_file, or the credential mqtt-password, which only "
    "root can read), or the client certificate, and whether the broker requires a particular mqtt.client_id."
)
_REMEDY_BY_REASON = {
    "Bad user name or password": _AUTHENTICATION_REMEDY,
    "Not authorized": _AUTHENTICATION_REMEDY,
    "Unsupported protocol version": "Set mqtt.protocol to 3.1.1.",
    "Client identifier not valid": "Set mqtt.client_id to an id that the broker accepts.",
    "Session taken over": "Another client has the same id: set `box` or mqtt.client_id to a unique value.",
    _RETAIN_NOT_SUPPORTED: (
        "The alarm, health and online messages are retained: allow retained messages in the broker "
        "(`retain_available true` in Mosquitto)."
    ),
    "QoS not supported": "Alarms are published with QoS 1: allow it in the broker (`max_qos` in Mosquitto).",
}


class MqttMessage(NamedTuple):
    topic: str
    payload: bytes
    qos: int = 1
    retain: bool = False
    discarded_bytes: int = 0
    """The size of a received packet that exceeded MAX_PACKET_BYTES. Its `payload` is empty."""


class _Ack(NamedTuple):
    message_id: int
    failure_reason: str | None


class BrokerError(EdgeAsdError):
    """A connection or permission failure. Always has a `remedy`."""


class RejectionError(BrokerError):
    """The broker refused or ended the connection. `reason` is the name of an MQTT 5 reason code."""

    def __init__(self, mqtt: MqttConfig, reason: str) -> None:
        remedy = _REMEDY_BY_REASON.get(reason, "See the broker's log.")
        super().__init__(f"Rejected by {describe_broker(mqtt)}: {reason.lower()}", remedy)
        self.reason = reason


class _ClosedWithoutResponseError(BrokerError):
    """The peer closed the socket instead of answering CONNECT."""


def describe_broker(mqtt: MqttConfig) -> str:
    return "the broker at {}:{}".format(*mqtt.address)


def _translate_connect_error(error: Exception, mqtt: MqttConfig) -> BrokerError:
    broker = describe_broker(mqtt)
    if isinstance(error, ssl.SSLCertVerificationError):
        return BrokerError(
            f"The certificate of {broker} is not trusted: {error.verify_message.rstrip('.')}",
            "Set mqtt.ca_file to the CA that signed it, set mqtt.host to the host name in it, "
            "and check this box's clock.",
        )
    if isinstance(error, socket.gaierror | UnicodeError):
        return BrokerError(f"Cannot resolve the host name {mqtt.host}", "Check mqtt.host and this box's DNS.")
    if isinstance(error, ConnectionRefusedError):
        remedy = "Start the broker with a listener on the network, and check mqtt.host and mqtt.port."
        return BrokerError(f"Connection refused by {broker}", remedy)
    if isinstance(error, paho.WebsocketConnectionError):
        remedy = "Check that this port serves WebSockets, and check mqtt.websocket_path and mqtt.tls."
        return BrokerError(f"WebSocket handshake with {broker} failed", remedy)
    if isinstance(error, ssl.SSLError | ConnectionResetError):
        remedy = (
            "Check that this port uses TLS, and whether it requires a client certificate (mqtt.cert_file) "
            "or a protocol name (mqtt.alpn)."
        )
        return BrokerError(f"TLS handshake with {broker} failed", remedy)
    return BrokerError(f"Cannot reach {broker}", "Check the cable, the firewall, mqtt.host and mqtt.port.")


class MqttConnection:
    """One connection to the broker. The constructor connects, or raises BrokerError.

    Each instance has a new paho client, so paho never retransmits messages of an earlier connection.
    Callbacks run in `process_io` after paho has returned, so they may raise and publish.
    """

    def __init__(
        self,
        mqtt: MqttConfig,
        client_id: str,
        will: MqttMessage | None = None,
        on_message: Callable[[MqttMessage], None] = lambda _: None,
    ) -> None:
        self._mqtt, self._on_message = mqtt, on_message
        self._is_mqtt5 = mqtt.protocol == "5"
        self._pending_acks: dict[int, AckCallback | None] = {}  # Keyed by message id.
        self._received: list[MqttMessage | _Ack] = []
        self._connected = False
        self._rejection_reason: str | None = None
        self._expected_echo: MqttMessage | None = None
        self.supports_retain = True
        self.max_packet_bytes = _PROTOCOL_MAX_PACKET_BYTES
        """The largest packet that the broker accepts. Only an MQTT 5 broker reports its limit."""
        self._client = client = BoundedClient(
            CallbackAPIVersion.VERSION2,
            client_id,
            protocol=paho.MQTTv5 if self._is_mqtt5 else paho.MQTTv311,
            transport=mqtt.transport,
            reconnect_on_failure=False,
        )
        client.ws_set_options(mqtt.websocket_path)
        client.max_inflight_messages = 10  # The lowest limit among common brokers.
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_message = self._queue_message
        client.on_publish = lambda _, __, message_id, code, ___: self._queue_ack(message_id, [code])
        client.on_subscribe = lambda _, __, message_id, codes, ___: self._queue_ack(message_id, codes)
        client.on_unsubscribe = lambda _, __, message_id, codes, ___: self._queue_ack(message_id, codes)
        if mqtt.username:
            client.username_pw_set(mqtt.username, read_password(mqtt))  # type: ignore[arg-type]
        if tls_context := create_tls_context(mqtt):
            client.tls_set_context(tls_context)
        if will:
            client.will_set(will.topic, will.payload, will.qos, will.retain)
        try:
            self._connect_to_broker()
        except BaseException:
            self.abort_connection()
            raise

    def __enter__(self) -> "MqttConnection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def congested(self) -> bool:
        """True if the socket's send buffer is full, so that further messages are queued in memory."""
        return self._client.want_write()

    def get_excess_bytes(self, message: MqttMessage) -> int:
        """Return the number of bytes by which the packet of `message` exceeds the broker's limit, or 0."""
        # The topic's length prefix, the packet id and the length of the (empty) MQTT 5 properties.
        length = 2 + len(message.topic.encode()) + 2 * bool(message.qos) + 1 + len(message.payload)
        return max(0, 1 + len(encode_remaining_length(length)) + length - self.max_packet_bytes)

    def publish(self, message: MqttMessage, on_ack: AckCallback | None = None) -> None:
        """A message that exceeds the broker's limit is not sent, because the broker would disconnect."""
        if self.get_excess_bytes(message):
            if on_ack:
                on_ack("Packet too large")
            return
        message_id = self._client.publish(message.topic, message.payload, message.qos, message.retain).mid
        if message.qos:
            self._pending_acks[message_id] = on_ack

    def publish_and_wait(self, message: MqttMessage) -> str | None:
        """Block until the broker has read `message`. Return its failure reason, which requires QoS 1."""
        failure_reasons: list[str | None] = []
        self.publish(message, failure_reasons.append)
        if not message.qos:
            self.send_barrier()
        self.require_acks()
        return failure_reasons[0] if failure_reasons else None

    def publish_with_echo(self, message: MqttMessage) -> bool:
        """Publish `message` while subscribed to its topic. Return True if the broker forwards it.

        This is the only proof of acceptance with QoS 0 or MQTT 3.1.1. It requires read permission.
        """
        failure_reasons: list[str | None] = []
        self.subscribe(message.topic, failure_reasons.append, qos=0)
        self.require_acks()
        self._expected_echo = message
        failure_reasons.append(self.publish_and_wait(message))
        timeout_s = 0 if any(failure_reasons) else ECHO_TIMEOUT_S
        is_echoed = self.wait_until(lambda: self._expected_echo is None, timeout_s)
        self._expected_echo = None
        self._expect_ack(self._client.unsubscribe(message.topic)[1], None)
        return is_echoed

    def subscribe(
        self, topic: str, on_ack: AckCallback | None = None, qos: int = 1, skip_retained: bool = False
    ) -> None:
        """With `skip_retained`, MQTT 5 omits stored messages, and preserves the retain flag of new ones."""
        if skip_retained and self._is_mqtt5:
            options = SubscribeOptions(
                qos, retainAsPublished=True, retainHandling=SubscribeOptions.RETAIN_DO_NOT_SEND
            )
            self._expect_ack(self._client.subscribe(topic, options=options)[1], on_ack)
        else:
            self._expect_ack(self._client.subscribe(topic, qos)[1], on_ack)

    def send_barrier(self, on_ack: AckCallback | None = None) -> None:
        """Send a no-op UNSUBSCRIBE. Its acknowledgement proves that the broker read all earlier packets."""
        self._expect_ack(self._client.unsubscribe("edge-asd/echo")[1], on_ack)

    def process_io(self, timeout_s: float, wakeup_socket: socket.socket | None = None) -> None:
        """Wait up to `timeout_s` for traffic or `wakeup_socket`, then run the callbacks.

        Raises BrokerError if the connection is lost.
        """
        client = self._client
        broker_socket: Any = client.socket()
        if broker_socket is not None:
            has_buffered_data = self._mqtt.uses_tls and broker_socket.pending()
            poller = select.poll()
            poller.register(broker_socket, select.POLLIN | (select.POLLOUT if client.want_write() else 0))
            if wakeup_socket:
                poller.register(wakeup_socket, select.POLLIN)
            if has_buffered_data or broker_socket.fileno() in dict(poller.poll(timeout_s * 1000)):
                client.loop_read()
                client.loop_write()
            client.loop_misc()
        packets, self._received = self._received, []
        for packet in packets:
            if isinstance(packet, MqttMessage):
                echo = self._expected_echo
                if echo and (packet.topic, packet.payload) == (echo.topic, echo.payload):
                    self._expected_echo = None
                else:
                    self._on_message(packet)
            elif on_ack := self._pending_acks.pop(packet.message_id, None):
                on_ack(packet.failure_reason)
        if client.socket() is None or self._rejection_reason:
            raise self._build_connection_error()

    def wait_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Process I/O until `condition()` is true. Return False after `timeout_s`."""
        deadline_s = time.monotonic() + timeout_s
        while not condition() and (remaining_s := deadline_s - time.monotonic()) > 0:
            self.process_io(min(remaining_s, 0.5))
        return bool(condition())

    def wait_for_acks(self, timeout_s: float = RESPONSE_TIMEOUT_S) -> bool:
        """Process I/O until every request is acknowledged. Return False after `timeout_s`."""
        return self.wait_until(lambda: not self._pending_acks, timeout_s)

    def wait_for_retained(self, has_arrived: Callable[[], object]) -> None:
        """Wait for the retained message of a new subscription, if any. Some brokers send it late."""
        self.send_barrier()
        self.require_acks()
        self.wait_until(has_arrived, RETAINED_TIMEOUT_S)

    def require_acks(self) -> None:
        """Process I/O until every request is acknowledged. Raises BrokerError after RESPONSE_TIMEOUT_S.

        The keepalive does not cover this: a throttling broker drops a PUBLISH and still answers PINGREQ.
        """
        progress = self._client.large_packet_progress
        while not self.wait_for_acks(RESPONSE_TIMEOUT_S):
            if progress == self._client.large_packet_progress:  # Otherwise a large packet precedes the ack.
                raise BrokerError(
                    f"No acknowledgement from {describe_broker(self._mqtt)} within {RESPONSE_TIMEOUT_S} s",
                    NETWORK_REMEDY,
                )
            progress = self._client.large_packet_progress

    def close(self, with_will: bool = False) -> None:
        """Send DISCONNECT and close the socket. MQTT 3.1.1 discards the will regardless of `with_will`."""
        reason = None
        if with_will and self._is_mqtt5:
            reason = ReasonCode(PacketTypes.DISCONNECT, identifier=_DISCONNECT_WITH_WILL)
        self._client.disconnect(reason)
        self.abort_connection()

    def abort_connection(self) -> None:
        """Close the socket without DISCONNECT, so that the broker publishes the will."""
        if broker_socket := self._client.socket():
            broker_socket.close()

    def _connect_to_broker(self) -> None:
        properties = Properties(PacketTypes.CONNECT)
        properties.MaximumPacketSize = MAX_PACKET_BYTES
        try:
            self._client.connect(
                *self._mqtt.address, self._mqtt.keepalive_s, properties=properties if self._is_mqtt5 else None
            )
        except (OSError, UnicodeError) as error:
            raise _translate_connect_error(error, self._mqtt) from error
        if broker_socket := self._client.socket():  # Otherwise it is closed, which wait_until reports.
            # A duplicate, because paho's WebSocket wrapper has no setsockopt.
            with suppress(OSError), socket.socket(fileno=socket.dup(broker_socket.fileno())) as tcp_socket:
                tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self.wait_until(lambda: self._connected, RESPONSE_TIMEOUT_S):
            raise self._build_connection_error()

    def _expect_ack(self, message_id: int | None, on_ack: AckCallback | None) -> None:
        if message_id is not None:  # None if the connection is lost, which the next process_io reports.
            self._pending_acks[message_id] = on_ack

    def _queue_message(self, _client: Any, _userdata: Any, message: paho.MQTTMessage) -> None:
        packet_bytes = self._client.packet_bytes
        payload, discarded_bytes = (
            (b"", packet_bytes) if packet_bytes > MAX_PACKET_BYTES else (message.payload, 0)
        )
        self._received.append(
            MqttMessage(message.topic, bytes(payload), message.qos, message.retain, discarded_bytes)
        )

    def _queue_ack(self, message_id: int, codes: Sequence[ReasonCode]) -> None:
        if message_id in self._pending_acks:
            failure_reason = next((str(code) for code in codes if code.is_failure), None)
            self._received.append(_Ack(message_id, failure_reason))

    def _on_connect(
        self, _client: Any, _userdata: Any, _flags: Any, code: ReasonCode, properties: Any
    ) -> None:
        self._connected = not code.is_failure
        self._rejection_reason = str(code) if code.is_failure else None
        self.max_packet_bytes = getattr(properties, "MaximumPacketSize", self.max_packet_bytes)
        self.supports_retain = bool(getattr(properties, "RetainAvailable", True))

    def _on_disconnect(
        self, _client: Any, _userdata: Any, flags: Any, code: ReasonCode, _properties: Any
    ) -> None:
        if flags.is_disconnect_packet_from_server and code.is_failure:
            self._rejection_reason = str(code)

    def _build_connection_error(self) -> BrokerError:
        broker = describe_broker(self._mqtt)
        if self._rejection_reason:
            return RejectionError(self._mqtt, self._rejection_reason)
        if self._connected:
            return BrokerError(f"Lost the connection to {broker}", NETWORK_REMEDY)
        requirement = "a client certificate (mqtt.cert_file)" if self._mqtt.uses_tls else "TLS (mqtt.tls)"
        remedy = (
            f"It may require {requirement}, mqtt.protocol 3.1.1 or another mqtt.transport, "
            "or mqtt.port may not be an MQTT port."
        )
        error_type = BrokerError if self._client.socket() else _ClosedWithoutResponseError
        return error_type(f"No MQTT response from {broker}", remedy)


def connect_with_will(
    mqtt: MqttConfig, client_id: str, will: MqttMessage, on_message: Callable[[MqttMessage], None]
) -> MqttConnection:
    """Connect, or raise BrokerError. If `will` is retained, the broker must support retained messages."""
    try:
        connection = MqttConnection(mqtt, client_id, will, on_message)
    except _ClosedWithoutResponseError as error:
        if not will.retain:
            raise
        # MQTT 3.1.1 has no reason code for this, so the cause is found by connecting without the flag.
        MqttConnection(mqtt, client_id, will._replace(retain=False)).close()
        raise RejectionError(mqtt, _RETAIN_NOT_SUPPORTED) from error
    if will.retain and not connection.supports_retain:
        connection.close()
        raise RejectionError(mqtt, _RETAIN_NOT_SUPPORTED)
    return connection
