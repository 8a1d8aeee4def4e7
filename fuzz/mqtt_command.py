"""A payload on the command topic, executed by a daemon that has neither a broker nor a sound card."""

import json
import queue
import time
from pathlib import Path

from edge_asd.config.schema import Config
from edge_asd.daemon.core import Daemon
from edge_asd.messages import Reply
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.publish.commands import MAX_COMMAND_BYTES, CommandDispatcher
from fuzz.fixtures import assert_printable, fail_on_logged_exception


def start_daemon(directory: Path) -> tuple[Daemon, CommandDispatcher]:
    """The daemon runs until the process exits."""
    config = Config(state_dir=directory, mqtt={"host": None})
    daemon = Daemon(config, lambda: Timestamp(time.time(), time.monotonic())).__enter__()
    command_config = Config(mqtt={"host": "127.0.0.1", "allow_commands": True})
    return daemon, CommandDispatcher(command_config, daemon._handler.submit_command)


def create_target(directory: Path):
    _, dispatcher = start_daemon(directory)
    replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()

    def test_input(data: bytes) -> None:
        if data:  # An empty payload has no reply.
            with fail_on_logged_exception():
                dispatcher.submit_json("machine", data, False, replies.put)
                reply = replies.get()
            assert_printable(reply.reason)
            assert len(reply.model_dump_json().encode()) < MAX_COMMAND_BYTES

    commands = [
        {"command": "test-alarm", "duration_s": 5, "request_id": 1},
        {"command": "acknowledge", "event_id": "7", "machine": "machine"},
        {"command": "shelve", "duration_s": 60},
        {"command": "mark", "as": "fault", "name": "worn", "note": "text", "request_id": "a"},
        {"command": "resolve", "event_id": "7", "note": "text"},
        {"command": "undo"},
    ]
    return test_input, [json.dumps(command).encode() for command in commands]
