"""Validation and dispatch of MQTT commands, with Mosquitto and a stub handler."""

import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.errors import EdgeAsdError
from edge_asd.publish.commands import MAX_QUEUED_COMMANDS, CommandDispatcher
from tests.fixtures.broker import wait_until
from tests.fixtures.payloads import make_config, publish_initial_state
from tests.fixtures.publisher import open_publisher

COMMAND_TOPIC = "edge-asd/box/pump/command"


class StubHandler:
    def __init__(self):
        self.requests = []
        self.refit_allowed = threading.Event()

    def __call__(self, request):
        self.requests.append(request)
        if request["command"] == "mark":
            assert self.refit_allowed.wait(60)
        if request.get("fail"):
            raise (EdgeAsdError if request["fail"] == "reject" else KeyError)("No event is open.")
        return {"reason": "Done"}


def test_commands_are_disabled_by_default(tmp_path, broker):
    subscriber, handler = broker.subscribe(), StubHandler()
    with open_publisher(make_config(tmp_path, broker.port), on_command=handler) as publisher:
        publish_initial_state(publisher)
        broker.publish(COMMAND_TOPIC, {"command": "acknowledge"})
        assert (
            "mqtt.allow_commands"
            in subscriber.wait_for_payload("edge-asd/box/pump/reply", ok=False)["reason"]
        )
    assert handler.requests == []


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_invalid_commands_are_rejected_with_a_reason_without_disconnecting(tmp_path, broker, protocol):
    rejected_cases = [
        (b"\xff\xfe\x00", "Invalid JSON"),
        (b"acknowledge", "Send JSON such as"),
        (b"[" * 4000, "Invalid JSON"),
        (b"[1]", "object"),
        (b'{"command": "shelve", "request_id": "\\ud800"}', "Invalid JSON"),
        ({}, "command: Field required"),
        ({"command": ["shelve"]}, "command: Input should be a valid string"),
        ({"command": "undo"}, "which has shelve"),
        ({"command": "shelve", "machine": "fan"}, "different machines"),
        ({"command": "shelve", "note": "x" * 100_000}, "at most 8192 bytes"),
    ]
    subscriber, handler = broker.subscribe("edge-asd/+/+/reply", "edge-asd/+/online"), StubHandler()
    broker.publish(COMMAND_TOPIC, {"command": "shelve", "duration_s": 1}, retain=True)
    config = make_config(tmp_path, broker.port, protocol=protocol, allow_commands=["shelve"])
    with open_publisher(config, on_command=handler) as publisher:
        publish_initial_state(publisher)
        for payload, _ in rejected_cases:
            broker.publish(COMMAND_TOPIC, payload)
        broker.publish(COMMAND_TOPIC, b"x" * 3_000_000)
        broker.publish("edge-asd/box/other/command", {"command": "shelve"})
        broker.publish(COMMAND_TOPIC, b'\xef\xbb\xbf{"command": "shelve", "duration_s": 60, "request_id": 7}')
        assert (
            subscriber.wait_for_payload("pump/reply", request_id="7", command="shelve", ok=True)["reason"]
            == "Done"
        )
        assert len(subscriber.get_payloads("/online")) == 1
    assert handler.requests == [{"command": "shelve", "duration_s": 60, "machine": "pump"}]
    assert "no such machine" in subscriber.wait_for_payload("other/reply")["reason"]
    replies = [reply for reply in subscriber.get_payloads("pump/reply") if "retained" not in reply["reason"]]
    for (_, reason), reply in zip(rejected_cases, replies, strict=False):
        assert reason in reply["reason"] and not reply["ok"]


def test_retained_command_is_rejected(tmp_path, broker):
    subscriber, handler = broker.subscribe(), StubHandler()
    with open_publisher(
        make_config(tmp_path, broker.port, allow_commands=True), on_command=handler
    ) as publisher:
        publish_initial_state(publisher)
        broker.publish(COMMAND_TOPIC, {"command": "test-alarm"}, retain=True)
        assert "retained" in subscriber.wait_for_payload("/reply", ok=False)["reason"]
    assert handler.requests == []


@pytest.fixture
def command_harness(tmp_path):
    handler, replies = StubHandler(), []
    dispatcher = CommandDispatcher(make_config(tmp_path, 1883, allow_commands=True), handler)
    yield (
        handler,
        replies,
        lambda **fields: dispatcher.submit_json("pump", json.dumps(fields).encode(), False, replies.append),
    )
    dispatcher.close()
    handler.refit_allowed.set()


def test_refit_command_does_not_block_acknowledge_and_is_deduplicated(command_harness):
    handler, replies, submit_command = command_harness
    submit_command(command="mark", request_id="a")
    submit_command(command="mark", request_id="a")
    submit_command(command="acknowledge")
    assert wait_until(lambda: replies)[0].command == "acknowledge"
    handler.refit_allowed.set()
    wait_until(lambda: len(replies) == 3)
    assert replies[1] == replies[2] and len(handler.requests) == 2


def test_handler_exception_produces_an_error_reply(command_harness):
    _, replies, submit_command = command_harness
    for failure in ("reject", "crash", None):
        submit_command(command="acknowledge", fail=failure)
    wait_until(lambda: len(replies) == 3)
    assert [reply.reason for reply in replies] == [
        "No event is open.",
        "Internal error: see the box's log.",
        "Done",
    ]


def test_command_is_rejected_when_the_queue_is_full(command_harness):
    _, replies, submit_command = command_harness
    for _ in range(MAX_QUEUED_COMMANDS + 2):
        submit_command(command="mark")
    assert "Too many" in replies[0].reason


JSON_VALUES = st.recursive(st.none() | st.floats() | st.integers() | st.text(), st.lists, max_leaves=3)
JSON_KEYS = st.sampled_from(["command", "request_id", "machine", "model_config", "__class__"])


@given(
    st.binary(min_size=1)
    | st.dictionaries(JSON_KEYS, JSON_VALUES).map(lambda fields: json.dumps(fields).encode())
)
def test_any_payload_produces_one_serializable_reply(tmp_path_factory, payload):
    replies = []
    CommandDispatcher(make_config(tmp_path_factory.getbasetemp()), None).submit_json(
        "pump", payload, False, replies.append
    )
    assert [json.loads(reply.to_bytes())["ok"] for reply in replies] == [False]
