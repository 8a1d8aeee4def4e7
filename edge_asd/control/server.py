"""The daemon's control socket. Only the daemon's user and group can connect."""

import logging
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from edge_asd.control.callbacks import ClientCallbacks
from edge_asd.control.handler import CommandHandler
from edge_asd.control.protocol import (
    HEARTBEAT_INTERVAL_S,
    MAX_CHUNK_BYTES,
    SOCKET_NAME,
    FramedConnection,
    ProtocolError,
    open_socket_address,
)
from edge_asd.control.requests import parse_request
from edge_asd.control.results import serialize_result
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.utils.bounded_json import MAX_JSON_BYTES, parse_json_object

log = logging.getLogger(__name__)

# Enough for all machines of a large installation to calibrate concurrently.
_MAX_CLIENTS = 100
# A suspended client must not hold a bank's lock indefinitely.
_CLIENT_TIMEOUT_S = 120
_ACCEPT_RETRY_INTERVAL_S = 0.2


@contextmanager
def serve_commands(handler: CommandHandler) -> Iterator[None]:
    """Serve commands, one thread per connection. The caller must hold the lock of the state directory."""
    path = handler.state_dir / SOCKET_NAME
    with ExitStack() as stack:
        try:
            server = stack.enter_context(_ControlServer(path, handler))
        except OSError as error:
            log.error("Commands cannot reach this daemon: cannot create %s: %s", path, error.strerror)
        else:
            threading.Thread(target=server.serve_forever, name="control", daemon=True).start()
            stack.callback(server.shutdown)
        yield


class _ControlServer(socketserver.ThreadingUnixStreamServer):
    # Shutdown does not wait for running commands: their next write is rejected, and bank changes are atomic.
    daemon_threads = True
    request_queue_size = _MAX_CLIENTS

    def __init__(self, path: Path, command_handler: CommandHandler) -> None:
        self.command_handler = command_handler
        self._path = path
        self._client_sockets: set[socket.socket] = set()
        self._stopping = threading.Event()
        self._is_accept_failing = False
        path.unlink(missing_ok=True)
        with open_socket_address(path.parent) as address:
            super().__init__(address, _ConnectionHandler)

    def server_activate(self) -> None:
        self._path.chmod(0o660)  # Before listen(), so that no client can connect earlier.
        super().server_activate()

    def get_request(self) -> tuple[socket.socket, Any]:
        """Log a failure of accept() once, and delay the retry: the pending connection stays readable."""
        try:
            request = super().get_request()
        except OSError as error:
            if not self._is_accept_failing and not self._stopping.is_set():
                log.error("The control socket cannot accept a connection: %s. Retrying", error.strerror)
            self._is_accept_failing = True
            self._stopping.wait(_ACCEPT_RETRY_INTERVAL_S)
            raise
        if self._is_accept_failing:
            log.info("The control socket accepts connections again")
        self._is_accept_failing = False
        return request

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("A connection to the control socket failed")

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Block the accept loop while _MAX_CLIENTS connections are open."""
        while len(self._client_sockets) >= _MAX_CLIENTS:
            if self._stopping.wait(0.1):
                return False
        self._client_sockets.add(request)
        return True

    def close_request(self, request: Any) -> None:
        self._client_sockets.discard(request)
        super().close_request(request)

    def shutdown(self) -> None:
        """Stop accepting connections, remove the socket file and disconnect all clients."""
        self._stopping.set()
        with suppress(OSError):
            self._path.unlink()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # Wakes serve_forever before its poll interval ends.
        super().shutdown()
        for client_socket in self._client_sockets.copy():
            with suppress(OSError):
                client_socket.shutdown(socket.SHUT_RDWR)


class _ConnectionHandler(socketserver.BaseRequestHandler):
    server: _ControlServer

    def handle(self) -> None:
        threading.current_thread().name = "command"
        # OSError means that the client disconnected or timed out.
        with suppress(OSError), FramedConnection(self.request, parse_json_object) as self._connection:
            self.request.settimeout(_CLIENT_TIMEOUT_S)
            try:
                message = self._connection.receive_message(MAX_JSON_BYTES)
            except ProtocolError as error:
                self._connection.send_message({"error": str(error), "exit_code": 1})
                return
            finished = threading.Event()
            threading.Thread(
                target=self._send_heartbeats, args=[finished], name="heartbeat", daemon=True
            ).start()
            try:
                self._execute_request(message)
            finally:
                finished.set()

    def _send_heartbeats(self, finished: threading.Event) -> None:
        with suppress(OSError):
            while not finished.wait(HEARTBEAT_INTERVAL_S):
                self._connection.send_message({"heartbeat": True})

    def _execute_request(self, message: dict[str, Any] | bytes) -> None:
        send = self._connection.send_message
        try:
            request = parse_request(message if isinstance(message, dict) else {})
            callbacks = ClientCallbacks(self._send_progress, self._read_file, send)
            result = self.server.command_handler.execute_command(request, callbacks)
            send({"result": serialize_result(result)})
        except EdgeAsdError as error:
            send({"error": error.problem, "remedy": error.remedy, "exit_code": error.exit_code})
        except ConnectionError:
            raise
        except Exception as error:  # A bug in one command must not stop the monitoring of all machines.
            log.exception("A command failed")
            send({"error": f"The command failed ({error!r}). See the service's log.", "exit_code": 1})

    def _send_progress(self, stage: str, completed_s: float, total_s: float, note: str) -> None:
        self._connection.send_message({"progress": [stage, completed_s, total_s, note]})

    def _read_file(self, file_index: int) -> Iterator[bytes]:
        # Chunks are requested one at a time, so the two sides cannot deadlock on full socket buffers.
        self._connection.send_message({"fetch": file_index})
        while isinstance(message := self._connection.receive_message(MAX_CHUNK_BYTES), bytes):
            yield message
            self._connection.send_message({"fetch": None})
        if problem := message.get("problem"):
            raise InputError(str(problem))
