"""A client's whole byte stream. A leading JSON line becomes the first frame, so that it can be mutated."""

import json
import socket
import struct
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from edge_asd.config.schema import Config
from edge_asd.control.handler import CommandHandler
from edge_asd.control.server import _ConnectionHandler
from fuzz.bank_import import build_recording
from fuzz.fixtures import DecodingContext, delete_banks, encode_flac, fail_on_logged_exception


def _build_frame(payload: bytes, is_json: bool = False) -> bytes:
    return struct.pack("!?I", is_json, len(payload)) + payload


def create_target(directory: Path):
    config = Config(state_dir=directory)
    server = SimpleNamespace(command_handler=CommandHandler(DecodingContext(config)))

    def test_input(data: bytes) -> None:
        if data.startswith(b"{"):
            request, _, frames = data.partition(b"\n")
            data = _build_frame(request, True) + frames
        client_socket, server_socket = socket.socketpair()
        with client_socket:
            with server_socket, fail_on_logged_exception():
                client_socket.sendall(data)
                client_socket.shutdown(socket.SHUT_WR)
                # Nothing reads the replies yet, so they must not block.
                server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
                _ConnectionHandler(server_socket, "", server)
            with suppress(ConnectionResetError):  # The server did not read all frames.
                while client_socket.recv(1 << 16):
                    pass
        delete_banks(config)

    end_of_file, problem = _build_frame(b"{}", True), _build_frame(b'{"problem": "unreadable"}', True)
    samples = _build_frame(np.linspace(-0.5, 0.5, 64, dtype=np.float32).tobytes())
    upload = {"source": "a.wav", "channels": 2, "duration_s": 1}
    calibrate = {"command": "calibrate", "kind": "noise", "name": "idle", "replace": True, "files": [upload]}
    bank_import = {"command": "import", "source": "a.zip", "faults_only": False}
    seeds = [
        (calibrate, samples + samples + end_of_file),
        (calibrate, samples + problem),
        ({"command": "calibrate", "minutes": 2}, b""),
        (
            bank_import | {"recordings": [build_recording("noise", 1)]},
            _build_frame(encode_flac(1)) + end_of_file,
        ),
        ({"command": "events", "machine": "machine", "limit": 5}, b""),
        ({"command": "export", "machine": "machine", "faults": ["worn"]}, b""),
        ({"command": "mark", "as": "fault", "event_id": "7", "name": "worn", "note": "text"}, b""),
        ({"command": "revert", "to": 1}, b""),
        ({"command": "forget", "what": "noise"}, b""),
        ({"command": "listen", "duration_s": 1}, b""),
        ({"command": "rebuild"}, b""),
        ({"command": "status"}, b""),
    ]
    framed_seed = _build_frame(b'{"command": "events"}', True)
    return test_input, [
        framed_seed,
        *(json.dumps(request).encode() + b"\n" + frames for request, frames in seeds),
    ]
