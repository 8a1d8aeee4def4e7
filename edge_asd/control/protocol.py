"""The control socket's protocol: one command per connection, in length-prefixed JSON or binary frames.

The client sends the request. The daemon sends any number of these, and then {"result"} or {"error"}:

{"progress": [stage, completed_s, total_s, note]}
{"fetch": index}  asks for the first chunk of an input file, and {"fetch": null} for the next. The client
                  replies with a binary frame, {} at the end of the file, or {"problem": message}.
{"heartbeat": true}  every HEARTBEAT_INTERVAL_S, so that a client can tell a long command from a hung daemon
a binary frame    the next chunk of the command's output

A request has the limits of `utils.bounded_json`. The client's other frames have at most MAX_CHUNK_BYTES.
"""

import json
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SOCKET_NAME = "control.sock"
MAX_FRAME_BYTES = 1 << 26
MAX_CHUNK_BYTES = 1 << 22
HEARTBEAT_INTERVAL_S = 5

_HEADER = struct.Struct("!?I")  # Whether the payload is JSON, and its size in bytes.


@contextmanager
def open_socket_address(state_dir: Path) -> Iterator[str]:
    """Yield an address of the socket that fits in `sun_path` (107 bytes), however long `state_dir` is."""
    descriptor = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_NAME}"
    finally:
        os.close(descriptor)


class ProtocolError(ConnectionError):
    """The peer sent a frame that is malformed or exceeds a limit."""


class FramedConnection:
    """Raises ConnectionError if the peer disconnects or violates the protocol. Does not own the socket.

    Any thread may send. parse_json: raises ValueError unless its argument is an acceptable JSON object.
    """

    def __init__(
        self, stream_socket: socket.socket, parse_json: Callable[[bytes], dict[str, Any]] = json.loads
    ) -> None:
        self._socket, self._parse_json = stream_socket, parse_json
        self._send_lock = threading.Lock()
        self._reader = stream_socket.makefile("rb")

    def __enter__(self) -> "FramedConnection":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._reader.close()

    def send_message(self, message: dict[str, Any] | bytes) -> None:
        payload = json.dumps(message).encode() if isinstance(message, dict) else message
        with self._send_lock:
            self._socket.sendall(_HEADER.pack(isinstance(message, dict), len(payload)) + payload)

    def receive_message(self, max_bytes: int = MAX_FRAME_BYTES) -> dict[str, Any] | bytes:
        """Return the next message. One above `max_bytes` is rejected before its payload is read."""
        is_json, size_bytes = _HEADER.unpack(self._read_exactly(_HEADER.size))
        if size_bytes > max_bytes:
            raise ProtocolError(f"The message has {size_bytes} bytes, expected at most {max_bytes}.")
        payload = self._read_exactly(size_bytes)
        try:
            return self._parse_json(payload) if is_json else payload
        except ValueError as error:
            raise ProtocolError(f"The message {error}.") from None

    def _read_exactly(self, size_bytes: int) -> bytes:
        data = self._reader.read(size_bytes)
        if len(data) < size_bytes:
            raise ConnectionError("the connection was closed")
        return data
