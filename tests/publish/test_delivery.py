"""JSON delivery through Mosquitto and NATS, with outages, restarts, ACL denials and packet loss."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from edge_asd.errors import EdgeAsdError
from edge_asd.publish import connection, outbox, reconnecting_client, refusals
from edge_asd.publish import publisher as publisher_module
from edge_asd.publish.publisher import Publisher
from edge_asd.store.history import History
from tests.fixtures.broker import Broker, LossyProxy, NatsBroker, find_free_port, start_acl_broker, wait_until
from tests.fixtures.payloads import (
    make_alarm,
    make_config,
    make_event,
    make_health,
    make_score,
    publish_initial_state,
    publish_payloads,
)
from tests.fixtures.publisher import open_history_writer, open_publisher

with_each_broker = pytest.mark.parametrize("broker", [Broker, NatsBroker], indirect=True)


def get_event_ids(subscriber):
    return [payload["id"] for payload in subscriber.get_payloads("/event")]


@pytest.mark.parametrize(
    ("broker", "protocol"), [(Broker, "5"), (Broker, "3.1.1"), (NatsBroker, "3.1.1")], indirect=["broker"]
)
def test_topics_and_retain_flags(tmp_path, broker, protocol):
    subscriber = broker.subscribe()
    with open_publisher(make_config(tmp_path, broker.port, protocol=protocol)) as publisher:
        publish_initial_state(publisher)
        publish_payloads(publisher, make_score(float("nan")), make_alarm(True), make_event("a"))
        assert (
            subscriber.wait_for_payload("edge-asd/box/pump/event", id="a")["time"]
            == "2027-01-15T08:00:00.000Z"
        )
        assert subscriber.wait_for_payload("edge-asd/box/pump/score")["score"] is None
        retained = {topic: json.loads(content) for topic, content in broker.get_retained().items()}
    assert set(retained) == {"edge-asd/box/online", "edge-asd/box/pump/alarm", "edge-asd/box/pump/health"}
    assert retained["edge-asd/box/online"]["online"] and retained["edge-asd/box/pump/alarm"]["active"]
    assert subscriber.wait_for_payload("/online", online=False)["time"]
    assert [payload["active"] for payload in subscriber.get_payloads("/alarm")] == [False, True]


@with_each_broker
def test_replay_delivers_all_changes_and_scores_before_closing(tmp_path, broker):
    subscriber = broker.subscribe("edge-asd/#")
    with open_publisher(
        make_config(tmp_path, broker.port, protocol=broker.protocol), replay=True
    ) as publisher:
        for second in range(3000):
            changes = [make_alarm(count=second), make_health(reason=str(second))] if second % 30 == 0 else []
            publish_payloads(publisher, make_score(second, second), *changes)
    subscriber.wait_for_payload("/online", online=False)
    changes = [
        json.loads(message.payload)
        for message in subscriber.messages
        if message.topic.endswith(("/alarm", "/health"))
    ]
    assert [change.get("count", change.get("reason")) for change in changes] == [
        value for second in range(0, 3000, 30) for value in (second, str(second))
    ]
    assert [payload["score"] for payload in subscriber.get_payloads("/score")] == list(range(3000))
    assert all(json.loads(message.payload)["replay"] for message in subscriber.messages)


def test_replay_retains_nothing_and_deletes_no_retained_message(tmp_path, broker):
    machines = ("pump", "fan")
    with open_publisher(make_config(tmp_path, broker.port, machines, home_assistant=True)) as publisher:
        publish_initial_state(publisher, machines)
    subscriber, retained = broker.subscribe(), broker.get_retained()
    with open_publisher(make_config(tmp_path, broker.port, home_assistant=True), replay=True) as publisher:
        publish_payloads(publisher, make_alarm(True))
    subscriber.wait_for_payload("/alarm", active=True, replay=True)
    assert broker.get_retained() == retained


@with_each_broker
@pytest.mark.parametrize("live_host", ["127.0.0.1", "localhost"])  # The latter acts as another computer.
def test_replay_refuses_the_topics_of_a_live_box(tmp_path, broker, live_host):
    subscriber = broker.subscribe("edge-asd/#")
    live_config = make_config(tmp_path / "live", broker.port, host=live_host, protocol=broker.protocol)
    with open_publisher(live_config) as live_publisher:
        publish_initial_state(live_publisher)
        config = make_config(tmp_path, broker.port, protocol=broker.protocol)
        with (
            pytest.raises(EdgeAsdError, match="running live"),
            open_publisher(config, replay=True) as publisher,
        ):
            publish_payloads(publisher, make_alarm(True))
        publish_payloads(live_publisher, make_event("last"))
        subscriber.wait_for_payload("/event", id="last")
        assert [payload["online"] for payload in subscriber.get_payloads("/online")] == [True]
        assert [payload["active"] for payload in subscriber.get_payloads("/alarm")] == [False]


def test_replay_stops_without_a_death_message_when_the_box_starts(tmp_path, broker):
    subscriber = broker.subscribe()
    replay_config, live_config = (make_config(tmp_path / name, broker.port, sparkplug=True) for name in "ab")
    with ExitStack() as stack:
        with (
            pytest.raises(EdgeAsdError, match="running live"),
            open_publisher(replay_config, replay=True) as replay,
        ):
            publish_initial_state(replay)
            live_publisher = stack.enter_context(open_publisher(live_config))
            publish_initial_state(live_publisher)
            wait_until(lambda: not replay.connected)
            publish_payloads(replay, make_alarm(True))
        publish_payloads(live_publisher, make_event("last"))
        subscriber.wait_for_payload("/event", id="last")
        assert [payload["online"] for payload in subscriber.get_payloads("/online")] == [True, True]
        assert not any(payload["active"] for payload in subscriber.get_payloads("/alarm"))
        assert not any("NDEATH" in message.topic for message in subscriber.messages)


def test_replay_without_broker_fails_and_keeps_its_outbox_from_a_live_run(tmp_path, broker, monkeypatch):
    monkeypatch.setattr(publisher_module, "REPLAY_STALL_TIMEOUT_S", 0.1)
    expect_error = pytest.raises(EdgeAsdError, match=r"not delivered.*Connection refused")
    with expect_error, open_publisher(make_config(tmp_path, find_free_port()), replay=True) as publisher:
        publish_payloads(publisher, make_event("a"))
    subscriber = broker.subscribe()
    with open_publisher(make_config(tmp_path, broker.port)) as publisher:
        publish_initial_state(publisher)
    subscriber.wait_for_payload("/online", online=False)
    assert get_event_ids(subscriber) == []
    monkeypatch.undo()
    with open_publisher(make_config(tmp_path, broker.port), replay=True) as publisher:
        publish_initial_state(publisher)
    assert subscriber.wait_for_payload("/event", id="a")["replay"]
    assert open_history_writer(make_config(tmp_path)).read_outbox("json-replay") == []


@with_each_broker
def test_events_survive_broker_outage_at_startup_and_broker_restart(tmp_path, broker, monkeypatch):
    monkeypatch.setattr(reconnecting_client, "OUTAGE_GRACE_PERIOD_S", 0)
    subscriber = broker.subscribe()
    broker.stop()
    with open_publisher(make_config(tmp_path, broker.port, protocol=broker.protocol)) as publisher:
        publish_payloads(publisher, *map(make_event, range(20)))
        assert publisher.problems == [f"not connected to the broker at 127.0.0.1:{broker.port}"]
        broker.start()
        subscriber.wait_for_payload("/event", id="19")
        assert publisher.problems == []
        publish_payloads(publisher, *map(make_event, range(20, 200)))
        if isinstance(broker, NatsBroker):  # 2.9 loses acknowledged messages if it stops during a burst.
            subscriber.wait_for_payload("/event", id="199")
        broker.stop()
        publish_payloads(publisher, *map(make_event, range(200, 220)))
        broker.start()
        subscriber.wait_for_payload("/event", id="219")
    assert list(dict.fromkeys(get_event_ids(subscriber))) == [str(index) for index in range(220)]
    assert all(payload["seq"] == int(payload["id"]) + 1 for payload in subscriber.get_payloads("/event"))


@with_each_broker
def test_events_survive_silent_packet_loss(tmp_path, broker):
    subscriber = broker.subscribe()
    with (
        LossyProxy(broker.port) as proxy,
        open_publisher(
            make_config(tmp_path, proxy.port, protocol=broker.protocol, keepalive_s=1)
        ) as publisher,
    ):
        publish_initial_state(publisher)
        proxy.dropping = True
        publish_payloads(publisher, *map(make_event, "abc"))
        wait_until(lambda: not publisher.connected)
        assert get_event_ids(subscriber) == []
        proxy.dropping = False
        subscriber.wait_for_payload("/event", id="c")
        assert json.loads(broker.get_retained()["edge-asd/box/online"])["online"]
    assert list(dict.fromkeys(get_event_ids(subscriber))) == list("abc")


@with_each_broker
def test_event_is_resent_unchanged_after_a_lost_ack(tmp_path, broker):
    subscriber = broker.subscribe()
    with (
        LossyProxy(broker.port) as proxy,
        open_publisher(
            make_config(tmp_path, proxy.port, protocol=broker.protocol, keepalive_s=1)
        ) as publisher,
    ):
        publish_initial_state(publisher)
        proxy.dropping = "responses"
        publish_payloads(publisher, make_event("a"), make_event("b"))
        subscriber.wait_for_payload("/event", id="a")
        wait_until(lambda: not publisher.connected)
        proxy.dropping = False
        subscriber.wait_for_payload("/event", id="b")
    first, duplicate, *_ = subscriber.get_payloads("/event")
    assert first == duplicate


@with_each_broker
def test_overdue_acknowledgement_causes_a_reconnect_and_a_resend(tmp_path, broker, monkeypatch):
    subscriber = broker.subscribe()
    with (
        LossyProxy(broker.port) as proxy,
        open_publisher(
            make_config(tmp_path, proxy.port, protocol=broker.protocol, keepalive_s=3600)
        ) as publisher,
    ):
        publish_initial_state(publisher)
        monkeypatch.setattr(connection, "RESPONSE_TIMEOUT_S", 1)
        proxy.drop_patterns = [b"/event"]
        publish_payloads(publisher, make_event("a"), make_event("b"), make_alarm(True))
        subscriber.wait_for_payload("/alarm", active=True)
    assert proxy.drop_patterns == [] and list(dict.fromkeys(get_event_ids(subscriber))) == ["a", "b"]


def test_topic_that_is_never_acknowledged_is_reported_and_does_not_block_alarms(
    tmp_path, broker, monkeypatch
):
    monkeypatch.setattr(refusals, "RETRY_INTERVAL_S", 1)
    monkeypatch.setattr(reconnecting_client, "RECONNECT_DELAYS_S", (0.01,))
    subscriber = broker.subscribe()
    with LossyProxy(broker.port) as proxy, open_publisher(make_config(tmp_path, proxy.port)) as publisher:
        publish_initial_state(publisher)
        monkeypatch.setattr(connection, "RESPONSE_TIMEOUT_S", 0.5)
        proxy.drop_patterns = [b"/event"] * 1000
        publish_payloads(publisher, make_event("a"), make_alarm(True))
        subscriber.wait_for_payload("/alarm", active=True)
        assert any("does not accept edge-asd/box/pump/event" in problem for problem in publisher.problems)
        proxy.drop_patterns = []
        subscriber.wait_for_payload("/event", id="a")
        wait_until(lambda: not publisher.problems)


def test_retained_state_is_republished_after_a_broker_loses_it(tmp_path):
    with (
        Broker(tmp_path, persistent=False) as broker,
        open_publisher(make_config(tmp_path, broker.port)) as publisher,
    ):
        publish_initial_state(publisher)
        publish_payloads(publisher, make_alarm(True))
        assert publisher.drain_outbox(60)
        broker.stop()
        broker.start()
        subscriber = broker.subscribe()
        assert (
            subscriber.wait_for_payload("/alarm")["active"]
            and subscriber.wait_for_payload("/health")["ok"]
            and subscriber.wait_for_payload("/online")["online"]
        )


@pytest.mark.parametrize("queue_limit", [1000, 0])  # With 0, Mosquitto 2.0.11 disconnects after each denial.
def test_denied_topic_is_reported_and_retried_without_blocking_other_topics(
    tmp_path, monkeypatch, queue_limit
):
    monkeypatch.setattr(refusals, "RETRY_INTERVAL_S", 1)
    monkeypatch.setattr(reconnecting_client, "RECONNECT_DELAYS_S", (0.01,))
    acl = "topic edge-asd/box/pump/alarm\n"
    with start_acl_broker(tmp_path, acl, f"max_queued_messages {queue_limit}") as broker:
        subscriber = broker.subscribe()
        with open_publisher(make_config(tmp_path, broker.acl_port)) as publisher:
            publish_payloads(publisher, make_event("a"), make_event("b"), make_alarm(True))
            subscriber.wait_for_payload("/alarm", active=True)
            assert "the broker denies publishing to edge-asd/box/online" in publisher.problems
            assert get_event_ids(subscriber) == []
            broker.acl_path.write_text("topic edge-asd/box/#\n")
            broker.reload()
            subscriber.wait_for_payload("/event", id="b")
            subscriber.wait_for_payload("/online", online=True)
            wait_until(lambda: not publisher.problems)
    assert get_event_ids(subscriber) == ["a", "b"]


SIGKILL_SCRIPT = """
import os, pathlib, sys
from edge_asd.publish.publisher import Publisher
from tests.fixtures.payloads import *
from tests.fixtures.publisher import open_history_writer
config = make_config(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
with open_history_writer(config) as writer, Publisher(config, writer) as publisher:
    publish_initial_state(publisher)
    print(flush=True)
    input()
    writer.save_value("open", "a")
    publish_payloads(publisher, make_alarm(True, event_id="a"), make_event("a"))
    os.kill(os.getpid(), 9)
"""


def test_killed_process_triggers_the_will_and_delivers_its_event_after_restart(tmp_path, broker, request):
    subscriber = broker.subscribe()
    with LossyProxy(broker.port) as proxy:
        command = [sys.executable, "-c", SIGKILL_SCRIPT, str(tmp_path), str(proxy.port)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=request.config.rootpath, **pipes) as process:
            process.stdout.readline()
            proxy.dropping = True
            process.communicate(b"\n")
        assert process.returncode == -signal.SIGKILL
        assert subscriber.wait_for_payload("/online", online=False)["time"] is None
    assert get_event_ids(subscriber) == []
    config = make_config(tmp_path, broker.port)
    with open_history_writer(config) as writer, Publisher(config, writer) as publisher:
        assert writer.get_value("open") == "a"
        publish_payloads(publisher, make_event("a", change="cleared"), make_alarm(False, count=1))
        subscriber.wait_for_payload("/alarm", count=1)
    assert [(event["change"], event["seq"]) for event in subscriber.get_payloads("/event")] == [
        ("started", 1),
        ("cleared", 2),
    ]
    assert [payload["active"] for payload in subscriber.get_payloads("/alarm")] == [False, True, False]


def test_alarms_are_published_while_the_history_is_unwritable(tmp_path, broker):
    (tmp_path / "state" / "history.db").mkdir(parents=True)
    subscriber = broker.subscribe()
    with open_publisher(make_config(tmp_path, broker.port)) as publisher:
        publish_payloads(publisher, make_alarm(True), make_event("a"))
        subscriber.wait_for_payload("/event", id="a")
        assert publisher.problems[0].startswith("history cannot be written")


def test_full_outbox_evicts_the_most_frequent_kind_and_keeps_events(tmp_path, broker, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_ENTRIES", 10)
    config = make_config(tmp_path, find_free_port())
    with open_history_writer(config) as writer, Publisher(config, writer) as publisher:
        publish_payloads(
            publisher,
            make_event("a"),
            *(make_health(reason=str(index)) for index in range(100)),
            make_event("b"),
        )
        assert publisher.problems == ["the json outbox is full"]
        assert len(writer.read_outbox("json")) == 10
    subscriber = broker.subscribe()
    with open_publisher(make_config(tmp_path, broker.port)) as publisher:
        publish_payloads(publisher, make_alarm())
        subscriber.wait_for_payload("/alarm")
    assert get_event_ids(subscriber) == ["a", "b"]
    assert [payload["reason"] for payload in subscriber.get_payloads("/health")] == list(
        map(str, range(93, 100))
    )


def test_shadow_events_and_decimated_scores_are_recorded_but_not_published(tmp_path, broker):
    subscriber = broker.subscribe()
    with open_publisher(make_config(tmp_path, broker.port, score_interval_s=5), replay=True) as publisher:
        publish_payloads(
            publisher, make_event("a", shadow=True), *(make_score(second, second) for second in range(11))
        )
    subscriber.wait_for_payload("/online", online=False)
    assert get_event_ids(subscriber) == []
    assert [payload["score"] for payload in subscriber.get_payloads("/score")] == [0, 5, 10]
    history = History(tmp_path / "state")
    assert history.get_event("a").shadow and len(history.get_trend("pump")) == 11


@with_each_broker
def test_retained_messages_of_a_removed_machine_are_deleted(tmp_path, broker):
    for machines in (("pump", "fan"), ("pump",)):
        with open_publisher(
            make_config(tmp_path, broker.port, machines, protocol=broker.protocol, home_assistant=True)
        ) as publisher:
            publish_initial_state(publisher, machines)
        retained = broker.get_retained()
        assert ("edge-asd/box/fan/alarm" in retained) == ("fan" in machines)
        assert sum(topic.endswith("/alarm/config") for topic in retained) == len(machines)


def test_close_does_not_block_on_an_unresponsive_broker(tmp_path, broker, monkeypatch):
    monkeypatch.setattr(connection, "RESPONSE_TIMEOUT_S", 3600)
    with LossyProxy(broker.port) as proxy:
        proxy.dropping = True
        config = make_config(tmp_path, proxy.port, keepalive_s=3600)
        with open_history_writer(config) as writer, Publisher(config, writer) as publisher:
            publish_payloads(publisher, make_event("a"))
        assert len(writer.read_outbox("json")) == 1


@with_each_broker
def test_duplicate_box_id_is_reported(tmp_path, broker, monkeypatch):
    monkeypatch.setattr(reconnecting_client, "RECONNECT_DELAYS_S", (0.05,))
    with (
        open_publisher(make_config(tmp_path / "a", broker.port, protocol=broker.protocol)) as first_publisher,
        open_publisher(make_config(tmp_path, broker.port, protocol=broker.protocol)),
    ):
        assert "same id" in wait_until(lambda: first_publisher.problems)[0]


@with_each_broker
def test_tags_are_resubscribed_after_reconnect_despite_callback_exceptions(tmp_path, broker):
    tag_updates = []

    def on_tag(*message):
        tag_updates.append(message)
        raise RuntimeError

    broker.publish("plc/run", b"1", retain=True)
    with open_publisher(
        make_config(tmp_path, broker.port, protocol=broker.protocol), tag_topics=["plc/run"], on_tag=on_tag
    ):
        wait_until(lambda: tag_updates)
        broker.publish("plc/run", b"0")
        wait_until(lambda: len(tag_updates) == 2)
        broker.stop()
        broker.start()
        wait_until(lambda: len(tag_updates) == 3)
    assert tag_updates == [("plc/run", b"1", True), ("plc/run", b"0", False), ("plc/run", b"1", True)]


def test_disabled_outputs_do_not_import_their_libraries(tmp_path, request):
    code = f"""
import sys
from edge_asd.config.schema import Config
from tests.fixtures.publisher import open_publisher
config = Config(state_dir={str(tmp_path)!r}, mqtt=dict(host="127.0.0.1", port={find_free_port()}))
with open_publisher(config):
    assert not {{"google.protobuf", "prometheus_client", "numpy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=request.config.rootpath, check=True)
