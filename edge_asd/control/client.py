"""Sends a command to the daemon or, if none is running, executes it locally. Only the latter loads NumPy."""

import json
import math
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from edge_asd.banks.results import ExportResult
from edge_asd.config.schema import Config
from edge_asd.control.callbacks import ClientCallbacks, ignore_progress
from edge_asd.control.protocol import SOCKET_NAME, FramedConnection, open_socket_address
from edge_asd.control.requests import parse_request
from edge_asd.control.results import (
    CommandResult,
    EventsResult,
    ListenResult,
    StatusResult,
    deserialize_result,
)
from edge_asd.errors import DaemonNotRunningError, EdgeAsdError, InputError
from edge_asd.store.lock import StateLockedError
from edge_asd.utils.bounded_json import check_json_limits
from edge_asd.utils.progress import ProgressCallback

# The daemon sends heartbeats during a command, so only a hung one is idle for this long.
IDLE_TIMEOUT_S = 30
_LOCK_TIMEOUT_S = 5
_LOCK_RETRY_INTERVAL_S = 0.2


def select_machine_id(config: Config, allow_all: bool = False) -> str | None:
    """Return the selected machine's id. None means the daemon's only machine or, with `allow_all`, all."""
    if "machines" not in config.model_fields_set or (allow_all and len(config.machines) > 1):
        return None
    return config.get_single_machine().id


def send_command(
    state_dir: Path,
    request: dict[str, Any],
    timeout_s: float | None = None,
    callbacks: ClientCallbacks | None = None,
) -> CommandResult:
    """Execute `request` in the daemon. Raise the daemon's error, or DaemonNotRunningError.

    timeout_s: for the whole command. With None, it runs for as long as the daemon sends heartbeats.
    """
    try:
        check_json_limits(json.dumps(request).encode())
    except ValueError as error:
        raise EdgeAsdError(f"The command {error}. Pass fewer files at a time.") from None
    deadline_s = time.monotonic() + (timeout_s or math.inf)
    timeout_s = timeout_s or IDLE_TIMEOUT_S
    with socket.socket(socket.AF_UNIX) as client_socket:
        client_socket.settimeout(timeout_s)
        try:
            with open_socket_address(state_dir) as address:
                client_socket.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            raise DaemonNotRunningError(
                f"No edge-asd is running on the state directory {state_dir}. Start it, or pass its "
                "--config or --state."
            ) from None
        except BlockingIOError:
            raise EdgeAsdError("The service does not accept connections. See its log.") from None
        except PermissionError:
            raise EdgeAsdError(
                f"Permission denied for {state_dir / SOCKET_NAME}. Use sudo, or join the service's group."
            ) from None
        try:
            with FramedConnection(client_socket) as connection:
                connection.send_message(request)
                fields = _receive_result(connection, callbacks or ClientCallbacks(), deadline_s)
        except TimeoutError:
            raise EdgeAsdError(f"The service did not respond within {timeout_s:g} s. See its log.") from None
        except ConnectionError:
            raise EdgeAsdError(
                "The service stopped or reloaded before it responded. Bank changes are atomic: "
                "`edge-asd bank list` shows whether this one was committed."
            ) from None
    return deserialize_result(parse_request(request), fields)


def _receive_result(
    connection: FramedConnection, callbacks: ClientCallbacks, deadline_s: float
) -> dict[str, Any]:
    """Handle the daemon's messages until it sends the result or an error."""
    file_chunks: Iterator[bytes] = iter(())
    while True:
        message = connection.receive_message()
        match message:
            case bytes(chunk):
                callbacks.write_output(chunk)
            case {"heartbeat": _} if time.monotonic() > deadline_s:
                raise TimeoutError
            case {"progress": progress}:
                callbacks.on_progress(*progress)
            case {"fetch": file_index}:
                try:
                    if file_index is not None:
                        file_chunks = callbacks.read_file(file_index)
                    connection.send_message(next(file_chunks, {}))
                except InputError as error:
                    connection.send_message({"problem": str(error)})
            case {"result": fields}:
                return dict(fields)
            case {"error": problem, "exit_code": exit_code}:
                daemon_error = EdgeAsdError(problem, cast(dict[str, Any], message).get("remedy"))
                daemon_error.exit_code = exit_code
                raise daemon_error


def run_command(
    config: Config,
    request: dict[str, Any],
    on_progress: ProgressCallback | None = None,
    **io_callbacks: Callable[..., Any],
) -> CommandResult:
    """Execute `request` in the daemon if one is running, and otherwise in this process.

    io_callbacks: `read_file` or `write_output` of ClientCallbacks.
    """
    callbacks = ClientCallbacks(on_progress or ignore_progress, **io_callbacks)
    parsed_request, deadline_s = parse_request(request), time.monotonic() + _LOCK_TIMEOUT_S
    while True:
        with suppress(DaemonNotRunningError):
            return send_command(config.state_dir, request, callbacks=callbacks)

        from edge_asd.control.local import execute_locally  # Loads NumPy.

        try:
            return execute_locally(config, parsed_request, callbacks)
        except StateLockedError:
            # A daemon that is starting or reloading holds the lock briefly before it accepts connections.
            if time.monotonic() > deadline_s:
                raise
            time.sleep(_LOCK_RETRY_INTERVAL_S)


def get_status(state_dir: Path, timeout_s: float | None = None) -> StatusResult:
    return cast(StatusResult, send_command(state_dir, {"command": "status"}, timeout_s))


def list_events(config: Config, **arguments: Any) -> EventsResult:
    """Execute `requests.Events`. Its `machine` defaults to the selected machines."""
    request = {"command": "events", "machine": select_machine_id(config, allow_all=True), **arguments}
    return cast(EventsResult, run_command(config, request))


def export_banks(
    config: Config, fault_names: Sequence[str], write_output: Callable[[bytes], object]
) -> ExportResult:
    """Write an export of the selected machines. With `fault_names`, export only those faults."""
    machine_id = select_machine_id(config, allow_all=True)
    request = {"command": "export", "machine": machine_id, "faults": fault_names}
    return cast(ExportResult, run_command(config, request, write_output=write_output))


def stream_audio(
    state_dir: Path, machine_id: str, duration_s: float, write_output: Callable[[bytes], object]
) -> ListenResult:
    """Pass the daemon's live audio to `write_output`: one float32 (RATE_HZ, channels) buffer per call."""
    request = {"command": "listen", "machine": machine_id, "duration_s": duration_s}
    callbacks = ClientCallbacks(write_output=write_output)
    return cast(ListenResult, send_command(state_dir, request, callbacks=callbacks))
