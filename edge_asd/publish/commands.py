"""Validates commands received over MQTT, passes them to the daemon's handler, and builds the replies."""

import codecs
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from edge_asd.config.schema import Config
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Reply

log = logging.getLogger(__name__)

MAX_COMMAND_BYTES = 8192
MAX_QUEUED_COMMANDS = 64
DEDUPLICATION_WINDOW_S = 600
# These refit a bank, which can take minutes, and are not idempotent.
REFIT_COMMANDS = ("mark", "undo")

CommandCallback = Callable[[dict[str, Any]], dict[str, Any]]
ReplyCallback = Callable[[Reply], None]


class CommandEnvelope(BaseModel):
    """The fields common to all commands. The handler validates the other fields."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, defer_build=True)

    command: str = Field(max_length=64)
    request_id: str | None = Field(None, max_length=128, description="Copied into the reply")


class _QueuedCommand(NamedTuple):
    machine: str
    envelope: CommandEnvelope
    on_reply: ReplyCallback


class CommandDispatcher:
    """Runs commands in order without blocking the caller. REFIT_COMMANDS have a separate queue and thread."""

    def __init__(self, config: Config, on_command: CommandCallback | None) -> None:
        self._allowed_commands: tuple[str, ...] = config.mqtt.allow_commands if on_command else ()
        self._machine_ids = {machine.id for machine in config.machines}
        self._on_command = on_command
        self._closed = False
        self._reply_cache: dict[str, tuple[float, Reply]] = {}
        self._queues: dict[bool, queue.SimpleQueue[_QueuedCommand | None]] = {}
        for is_refit in {name in REFIT_COMMANDS for name in self._allowed_commands}:
            self._queues[is_refit] = queue.SimpleQueue()
            threading.Thread(
                target=self._process_queue, args=(is_refit,), name="mqtt-commands", daemon=True
            ).start()

    def close(self) -> None:
        self._closed = True
        for command_queue in self._queues.values():
            command_queue.put(None)

    def submit_json(self, machine: str, payload: bytes, retained: bool, on_reply: ReplyCallback) -> None:
        if not payload:
            return  # An empty payload deletes a retained command.
        if len(payload) > MAX_COMMAND_BYTES:
            reason = f"The command has {len(payload)} bytes; expected at most {MAX_COMMAND_BYTES} bytes."
            on_reply(_build_reply(machine, None, False, reason))
            return
        try:
            envelope = CommandEnvelope.model_validate_json(payload.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            first_error = error.errors()[0]
            cause = ": ".join([*map(str, first_error["loc"]), first_error["msg"]])
            reason = f'{cause}. Send JSON such as {{"command": "acknowledge"}}.'
            on_reply(_build_reply(machine, None, False, reason))
            return
        if retained:
            reason = "A retained command is not executed. Publish it without the retain flag."
            on_reply(_build_reply(machine, envelope, False, reason))
        else:
            self.submit_envelope(machine, envelope, on_reply)

    def submit_envelope(self, machine: str, envelope: CommandEnvelope, on_reply: ReplyCallback) -> None:
        envelope.command = envelope.command.replace("-", "_")
        if reason := self._find_rejection_reason(machine, envelope):
            on_reply(_build_reply(machine, envelope, False, reason))
        else:
            self._queues[envelope.command in REFIT_COMMANDS].put(_QueuedCommand(machine, envelope, on_reply))

    def _find_rejection_reason(self, machine: str, envelope: CommandEnvelope) -> str | None:
        if not self._allowed_commands:
            return "Commands are disabled. List the permitted commands in mqtt.allow_commands."
        if envelope.command not in self._allowed_commands:
            allowed = ", ".join(self._allowed_commands)
            return f"Command {envelope.command!r} is not in mqtt.allow_commands, which has {allowed}."
        if machine not in self._machine_ids:
            return f"This box has no such machine: {machine!r} is not an id in `machines`."
        if (payload_machine := getattr(envelope, "machine", machine)) != machine:
            return f"The topic and the payload name different machines: {machine!r} and {payload_machine!r}."
        if self._queues[envelope.command in REFIT_COMMANDS].qsize() >= MAX_QUEUED_COMMANDS:
            return f"Too many commands are queued (limit {MAX_QUEUED_COMMANDS}). Retry later."
        return None

    def _process_queue(self, is_refit: bool) -> None:
        while (queued := self._queues[is_refit].get()) and not self._closed:
            machine, envelope, on_reply = queued
            execute = self._execute_once if is_refit and envelope.request_id else self._execute_command
            on_reply(execute(machine, envelope))

    def _execute_once(self, machine: str, envelope: CommandEnvelope) -> Reply:
        """Return the cached reply for a duplicate: a client that misses a reply resends its command."""
        now_s = time.monotonic()
        self._reply_cache = {
            key: (cached_at_s, reply)
            for key, (cached_at_s, reply) in self._reply_cache.items()
            if now_s - cached_at_s < DEDUPLICATION_WINDOW_S
        }
        key = f"{machine}/{envelope.model_dump_json()}"
        if key in self._reply_cache:
            return self._reply_cache[key][1]
        reply = self._execute_command(machine, envelope)
        if reply.ok:
            self._reply_cache[key] = time.monotonic(), reply
        return reply

    def _execute_command(self, machine: str, envelope: CommandEnvelope) -> Reply:
        assert self._on_command
        try:
            result = self._on_command(envelope.model_dump(exclude={"request_id"}) | {"machine": machine})
            return _build_reply(machine, envelope, True, result["reason"])
        except (EdgeAsdError, OSError) as error:
            return _build_reply(machine, envelope, False, str(error))
        except Exception:
            log.exception("Command %s failed", envelope.command)
            return _build_reply(machine, envelope, False, "Internal error: see the box's log.")


def _build_reply(machine: str, envelope: CommandEnvelope | None, ok: bool, reason: str) -> Reply:
    command, request_id = (envelope.command, envelope.request_id) if envelope else (None, None)
    return Reply(
        machine=machine, time=time.time(), request_id=request_id, command=command, ok=ok, reason=reason
    )
