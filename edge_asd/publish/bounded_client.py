"""A paho client whose memory use does not depend on the size of the packets that it receives.

MQTT 3.1.1 cannot tell the broker a size limit, and paho buffers whole packets of up to 256 MB. Disconnecting
is no defence, because the broker resends a retained message on every connection. paho has no public hook
between the socket and its parser, so this module overrides the private `_sock_recv`.
"""

from typing import Any

import paho.mqtt.client as paho

MAX_PACKET_BYTES = 1 << 20

_READ_BYTES = 1 << 16
_MAX_DISCARD_READS = 64  # Per call, so that a large packet does not block the caller's loop.
_MAX_FIXED_HEADER_BYTES = 5
_LONG_FRAME_MARKER, _LONG_FRAME_HEADER_BYTES = 127, 10  # An unmasked WebSocket frame with a 64-bit length.


def encode_remaining_length(length: int) -> bytes:
    """Return `length` as an MQTT variable byte integer."""
    upper_bits, lower_bits = divmod(length, 128)
    return (
        bytes([lower_bits | 128]) + encode_remaining_length(upper_bits) if upper_bits else bytes([lower_bits])
    )


class BoundedClient(paho.Client):
    """Passes the first MAX_PACKET_BYTES of a larger packet to paho, and discards the rest as it arrives."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.packet_bytes = 0
        """The untruncated remaining length of the packet that paho is reading."""
        self.large_packet_progress = 0
        """The total bytes read of packets that are large enough to delay the following ones."""
        self._partial_header = self._unread_header = b""
        self._bytes_to_forward = self._bytes_to_discard = 0

    def _sock_recv(self, bufsize: int) -> bytes:
        if not (self._unread_header or self._bytes_to_forward):
            self._discard_excess()
            self._read_fixed_header()
        if self._unread_header:
            data, self._unread_header = self._unread_header[:bufsize], self._unread_header[bufsize:]
            return data
        data = self._read_socket(min(bufsize, self._bytes_to_forward))
        self._bytes_to_forward -= len(data)
        return data

    def _discard_excess(self) -> None:
        for _ in range(_MAX_DISCARD_READS):
            if not self._bytes_to_discard:
                return
            self._bytes_to_discard -= len(self._read_socket(min(self._bytes_to_discard, _READ_BYTES)))
        raise BlockingIOError

    def _read_fixed_header(self) -> None:
        while len(self._partial_header) < 2 or self._partial_header[-1] & 128:
            if len(self._partial_header) == _MAX_FIXED_HEADER_BYTES:
                raise ConnectionError("The remaining length of an MQTT packet has more than 4 bytes.")
            self._partial_header += self._read_socket(1)
        header, self._partial_header = self._partial_header, b""
        self.packet_bytes = sum((byte & 127) << 7 * index for index, byte in enumerate(header[1:]))
        self._bytes_to_forward = min(self.packet_bytes, MAX_PACKET_BYTES)
        self._bytes_to_discard = self.packet_bytes - self._bytes_to_forward
        self._unread_header = header[:1] + encode_remaining_length(self._bytes_to_forward)

    def _read_socket(self, max_bytes: int) -> bytes:
        if not (data := super()._sock_recv(max_bytes)):
            raise ConnectionError("The broker closed the connection.")
        if self.packet_bytes > _READ_BYTES:
            self.large_packet_progress += len(data)
        if self.transport == "websockets":
            _trim_frame_buffer(self.socket())
        return data


def _trim_frame_buffer(websocket: Any) -> None:
    """Remove the consumed part of a long frame from paho's WebSocket buffer, which retains whole frames."""
    buffer, consumed_bytes = websocket._readbuffer, websocket._payload_head
    if consumed_bytes and buffer[1] == _LONG_FRAME_MARKER:
        frame_bytes = int.from_bytes(buffer[2:_LONG_FRAME_HEADER_BYTES], "big")
        buffer[2 : _LONG_FRAME_HEADER_BYTES + consumed_bytes] = (frame_bytes - consumed_bytes).to_bytes(
            8, "big"
        )
        websocket._payload_head = 0
