"""The control socket's limits, timeouts and recovery, against an in-process server."""

import errno
import logging
import os
import socket
import struct
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from edge_asd.config.schema import Config
from edge_asd.control import client, server
from edge_asd.control.callbacks import ClientCallbacks
from edge_asd.control.client import run_command, send_command
from edge_asd.control.handler import CommandHandler
from edge_asd.control.local import LocalContext
from edge_asd.control.protocol import MAX_CHUNK_BYTES, FramedConnection, open_socket_address
from edge_asd.control.requests import parse_request
from edge_asd.control.results import EventsResult
from edge_asd.errors import EdgeAsdError

EVENTS_REQUEST = {"command": "events"}
UPLOAD_REQUEST = {"command": "calibrate", "files": [{"source": "a.wav", "channels": 2, "duration_s": 1}]}


@pytest.fixture
def handler(tmp_path):
    handler = CommandHandler(LocalContext(Config(state_dir=tmp_path)))
    with server.serve_commands(handler):
        yield handler


@contextmanager
def connect_client(state_dir):
    with socket.socket(socket.AF_UNIX) as client_socket, open_socket_address(state_dir) as address:
        client_socket.settimeout(60)
        client_socket.connect(address)
        with FramedConnection(client_socket) as connection:
            yield client_socket, connection


def test_failed_accept_is_logged_once_and_retried(handler, monkeypatch, caplog):
    accept, errors = socket.socket.accept, [OSError(errno.EMFILE, os.strerror(errno.EMFILE))] * 2

    def accept_after_errors(listener):
        if errors:
            raise errors.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", accept_after_errors)
    with caplog.at_level(logging.INFO):
        assert send_command(handler.state_dir, EVENTS_REQUEST).events == ()
    assert caplog.text.count("cannot accept a connection: Too many open files") == 1
    assert "accepts connections again" in caplog.text


def test_client_times_out_if_the_daemon_never_accepts(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "IDLE_TIMEOUT_S", 0.1)
    with socket.socket(socket.AF_UNIX) as listener, open_socket_address(tmp_path) as address:
        listener.bind(address)
        listener.listen(0)
        with pytest.raises(EdgeAsdError, match=r"did not respond within 0\.1 s"):
            run_command(Config(state_dir=tmp_path), EVENTS_REQUEST)
        with pytest.raises(EdgeAsdError, match="does not accept connections"):  # The backlog is full.
            run_command(Config(state_dir=tmp_path), EVENTS_REQUEST)


def test_long_command_sends_heartbeats_which_do_not_extend_an_explicit_timeout(handler, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(server, "HEARTBEAT_INTERVAL_S", 0.01)
    monkeypatch.setattr(handler, "execute_command", lambda *_: release.wait() and EventsResult(()))
    with connect_client(handler.state_dir) as (_, connection):
        connection.send_message(EVENTS_REQUEST)
        assert [connection.receive_message() for _ in range(3)] == [{"heartbeat": True}] * 3
        with pytest.raises(EdgeAsdError, match="did not respond"):
            send_command(handler.state_dir, EVENTS_REQUEST, timeout_s=0.2)
        release.set()


def test_oversized_request_is_rejected_before_its_payload_arrives(handler):
    with connect_client(handler.state_dir) as (client_socket, connection):
        client_socket.sendall(struct.pack("!?I", True, 32_000_001))
        assert (
            connection.receive_message()["error"]
            == "The message has 32000001 bytes, expected at most 32000000."
        )


def test_request_with_too_many_values_is_rejected_by_both_sides(handler):
    request = {"command": "calibrate", "files": [{}] * 600_000}
    with pytest.raises(EdgeAsdError, match=r"The command has about \d+ JSON values"):
        send_command(handler.state_dir, request)
    with connect_client(handler.state_dir) as (_, connection):
        connection.send_message(request)
        assert "JSON values, expected at most 1500000" in connection.receive_message()["error"]


def test_oversized_chunk_is_rejected_before_its_payload_arrives(handler):
    with connect_client(handler.state_dir) as (client_socket, connection):
        connection.send_message(UPLOAD_REQUEST)
        while "fetch" not in connection.receive_message():
            pass
        client_socket.sendall(struct.pack("!?I", False, MAX_CHUNK_BYTES + 1))
        while "error" not in (message := connection.receive_message()):
            pass
        assert f"expected at most {MAX_CHUNK_BYTES}" in message["error"]


@pytest.mark.parametrize(
    ("chunk", "expected_message"),
    [
        (np.full(64, np.nan, np.float32).tobytes(), "has NaN"),
        (np.full(64, np.inf, np.float32).tobytes(), "has NaN, infinite"),
        (bytes(12), "a chunk has 12 bytes, expected a multiple of 8"),
        (b"", "is too short"),
    ],
    ids=["nan", "inf", "partial_frame", "empty"],
)
def test_invalid_uploaded_samples_are_named(handler, caplog, chunk, expected_message):
    callbacks = ClientCallbacks(read_file=lambda _: iter([chunk]))
    with pytest.raises(EdgeAsdError, match=f"a.wav: {expected_message}"):
        send_command(handler.state_dir, UPLOAD_REQUEST, callbacks=callbacks)
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("character", ["\x0b", "\x0c", "\x1c", "\x85"])
def test_control_characters_that_count_as_whitespace_are_rejected(character):
    for field_name in "event_id", "note":
        with pytest.raises(EdgeAsdError, match="without control characters"):
            parse_request({"command": "mark", "as": "fault", field_name: f"a{character}b"})
