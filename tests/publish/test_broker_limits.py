"""Brokers that restrict retain, packet sizes, topics and client ids: the daemon's and `check`'s verdicts."""

import getpass
import json
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from edge_asd.publish import connection, reconnecting_client, refusals
from edge_asd.publish.bounded_client import MAX_PACKET_BYTES
from edge_asd.publish.probe import probe_broker
from tests.fixtures.broker import Broker, NatsBroker, find_free_port, start_acl_broker, wait_until
from tests.fixtures.payloads import (
    make_alarm,
    make_config,
    make_event,
    make_health,
    publish_initial_state,
    publish_payloads,
)
from tests.fixtures.publisher import open_publisher

with_each_protocol = pytest.mark.parametrize("protocol", ["5", "3.1.1"])


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(refusals, "RETRY_INTERVAL_S", 0.2)
    monkeypatch.setattr(reconnecting_client, "RECONNECT_DELAYS_S", (0.05,))


def format_results(results, outcome="failed"):
    assert results
    return " ".join(f"{result.summary}. {result.remedy}" for result in results if result.outcome == outcome)


def wait_for_problem(publisher, text):
    wait_until(lambda: any(text in problem for problem in publisher.problems))


@with_each_protocol
def test_missing_retain_support_is_named_by_check_and_health(tmp_path, monkeypatch, protocol):
    monkeypatch.setattr(reconnecting_client, "OUTAGE_GRACE_PERIOD_S", 0)
    with Broker(tmp_path, "retain_available false") as broker:
        config = make_config(tmp_path, broker.port, protocol=protocol)
        assert "retain not supported" in format_results(probe_broker(config))
        with open_publisher(config) as publisher:
            wait_for_problem(publisher, "retain not supported")
            assert "retain_available" in format_results(publisher.check_broker())


def test_denied_sparkplug_is_named_by_check_and_health_and_loses_no_event(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "ECHO_TIMEOUT_S", 0.1)
    with start_acl_broker(tmp_path, "topic edge-asd/box/#\n") as broker:
        subscriber = broker.subscribe("spBv1.0/#")
        config = make_config(tmp_path, broker.acl_port, sparkplug=True)
        assert "publish to spBv1.0/#" in format_results(probe_broker(config))
        with open_publisher(config) as publisher:
            publish_payloads(publisher, make_event("first-event"))
            wait_for_problem(publisher, "denies publishing to spBv1.0/edge-asd/NBIRTH/box")
            assert "publish to spBv1.0/#" in format_results(publisher.check_broker())

            broker.acl_path.write_text("topic edge-asd/box/#\ntopic spBv1.0/#\n")
            broker.reload()
            wait_until(
                lambda: any(b"first-event" in message.payload for message in list(subscriber.messages))
            )
            wait_until(lambda: not publisher.problems)
            assert not format_results(publisher.check_broker())


def test_sparkplug_permission_that_is_revoked_during_a_session_loses_no_event(tmp_path, monkeypatch):
    acl = "topic edge-asd/box/#\ntopic spBv1.0/#\n"
    with start_acl_broker(tmp_path, acl) as broker:
        subscriber = broker.subscribe("spBv1.0/#")
        with open_publisher(make_config(tmp_path, broker.acl_port, sparkplug=True)) as publisher:
            publish_initial_state(publisher)
            monkeypatch.setattr(connection, "ECHO_TIMEOUT_S", 0.1)
            broker.acl_path.write_text(f"topic deny spBv1.0/+/DDATA/#\n{acl}")
            broker.reload()
            publish_payloads(publisher, make_event("first-event"))
            wait_for_problem(publisher, "denies publishing to spBv1.0/edge-asd/DDATA/box/pump")
            broker.acl_path.write_text(acl)
            broker.reload()
            wait_until(
                lambda: any(b"first-event" in message.payload for message in list(subscriber.messages))
            )


def test_sparkplug_without_read_access_uses_qos_1_once_per_topic(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "ECHO_TIMEOUT_S", 0.1)
    with start_acl_broker(tmp_path, "topic edge-asd/box/#\ntopic write spBv1.0/#\n") as broker:
        subscriber = broker.subscribe("spBv1.0/edge-asd/DDATA/#")
        with open_publisher(make_config(tmp_path, broker.acl_port, sparkplug=True)) as publisher:
            publish_payloads(publisher, *map(make_event, "abc"))
            assert publisher.drain_outbox(60) and not publisher.problems
        wait_until(lambda: len(subscriber.messages) == 3)
    assert [message.qos for message in subscriber.messages] == [1, 0, 0]


@with_each_protocol
def test_acl_by_client_id_gives_check_the_verdict_of_the_daemon(tmp_path, monkeypatch, protocol):
    with start_acl_broker(tmp_path, "pattern readwrite edge-asd/%c/#\n") as broker:
        config = make_config(tmp_path, broker.acl_port, protocol=protocol, client_id="box")
        assert {result.outcome for result in probe_broker(config)} == {"ok"}
        assert broker.get_retained() == {}
        subscriber = broker.subscribe()
        with open_publisher(config) as publisher:
            publish_initial_state(publisher)
            assert {result.outcome for result in publisher.check_broker()} == {"ok"}
            monkeypatch.setattr(connection, "ECHO_TIMEOUT_S", 0.1)
            results = probe_broker(config)  # As if with another state directory.
            assert not format_results(results) and "client id box were not tested" in format_results(
                results, "warning"
            )
            assert [payload["online"] for payload in subscriber.get_payloads("/online")] == [True]
        assert format_results(probe_broker(make_config(tmp_path, broker.acl_port, protocol=protocol)))


def test_check_does_not_displace_a_box_on_another_computer(tmp_path, broker):
    subscriber = broker.subscribe()
    # The host name differs, so only the retained presence reveals the daemon.
    with open_publisher(make_config(tmp_path, broker.port, host="localhost", sparkplug=True)) as publisher:
        publish_initial_state(publisher)
        assert not format_results(probe_broker(make_config(tmp_path, broker.port, sparkplug=True)))
        broker.publish("end", {"end": True})
        subscriber.wait_for_payload("end")
        assert [payload["online"] for payload in subscriber.get_payloads("/online")] == [True]
        assert "spBv1.0/edge-asd/NDEATH/box" not in {message.topic for message in subscriber.messages}


@pytest.mark.parametrize(
    ("protocol", "limit", "expected_text"),
    [
        ("5", "max_packet_size 600", "packet size limit of 600 bytes"),
        ("3.1.1", "max_packet_size 600", "packet size limit"),
        ("5", "message_size_limit 560", "packet size limit"),
    ],
)
def test_alarms_arrive_despite_a_size_limit_that_check_and_health_name(
    tmp_path, protocol, limit, expected_text
):
    with Broker(tmp_path, limit) as broker:
        subscriber = broker.subscribe()
        config = make_config(tmp_path, broker.port, protocol=protocol, home_assistant=True)
        assert expected_text in format_results(probe_broker(config))
        with open_publisher(config) as publisher:
            publish_payloads(publisher, make_alarm(), make_health())
            wait_for_problem(publisher, expected_text)
            details = {"bands_hz": ((100, 200),) * 20, "description": "tone " * 50}
            publish_payloads(publisher, make_event("a", **details), make_alarm(True, event_id="a", **details))
            subscriber.wait_for_payload("/alarm", active=True, event_id="a")
            subscriber.wait_for_payload("/event", id="a", change="started")
            publish_payloads(publisher, make_health("failure", reason="ü" * 1000))
            assert subscriber.wait_for_payload("/health", status="failure")["reason"].startswith("üü")
            assert expected_text in format_results(publisher.check_broker())
            assert json.loads(broker.get_retained()["edge-asd/box/online"])["online"]


@pytest.mark.parametrize("transport", ["tcp", "websockets"])
def test_oversized_command_is_rejected_without_buffering_or_disconnecting(tmp_path, transport):
    port, payload_path = find_free_port(), tmp_path / "command"
    payload_path.write_bytes(bytes(24 * MAX_PACKET_BYTES))
    # Mosquitto 2.0.11 sends only about 50 kB/s over WebSockets.
    nats_config = f'max_payload: 50MB\nwebsocket {{listen: "127.0.0.1:{port}", no_tls: true}}'
    with Broker(tmp_path) if transport == "tcp" else NatsBroker(tmp_path, nats_config) as broker:
        port = broker.port if transport == "tcp" else port
        subscriber = broker.subscribe("edge-asd/+/+/reply", "edge-asd/+/online")
        config = make_config(tmp_path, port, protocol="3.1.1", transport=transport, allow_commands=True)
        topic = "edge-asd/box/pump/command"
        with open_publisher(config, on_command=lambda _: {"reason": "Done"}) as publisher:
            publish_initial_state(publisher)
            tracemalloc.start()
            try:
                address = "-h", "127.0.0.1", "-p", str(broker.port)
                subprocess.run(["mosquitto_pub", *address, "-t", topic, "-f", payload_path], check=True)
                broker.publish(topic, {"command": "acknowledge"})
                subscriber.wait_for_payload("/reply", ok=True)
                _, peak_bytes = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
            assert peak_bytes < 10 * MAX_PACKET_BYTES
            assert "expected at most 8192 bytes" in subscriber.wait_for_payload("/reply", ok=False)["reason"]
            assert len(subscriber.get_payloads("/online")) == 1


class DynamicSecurityBroker(Broker):
    """Mosquitto's ACL files never deny a subscription. This plugin denies all of them by default."""

    def _build_config(self, directory, *_):
        plugin_path = next(Path("/usr/lib").glob("*/mosquitto_dynamic_security.so"), None)
        if not plugin_path:
            pytest.skip("Mosquitto's dynamic security plugin is not installed")
        rules_path = directory / "rules.json"
        subprocess.run(["mosquitto_ctrl", "dynsec", "init", rules_path, "admin", "admin"], check=True)
        return (
            f"user {getpass.getuser()}\nlistener {self.port} 127.0.0.1\nallow_anonymous true\n"
            f"plugin {plugin_path}\nplugin_opt_config_file {rules_path}\n"
        )

    def allow_action(self, action):
        request = {"command": "setDefaultACLAccess", "acls": [{"acltype": action, "allow": True}]}
        options = "-h", "127.0.0.1", "-p", str(self.port), "-u", "admin", "-P", "admin", "-q", "1"
        message = "-t", "$CONTROL/dynamic-security/v1", "-m", json.dumps({"commands": [request]})
        subprocess.run(["mosquitto_pub", *options, *message], check=True)


@pytest.mark.parametrize("broker", [DynamicSecurityBroker], indirect=True)
def test_denied_subscription_is_retried_without_a_reconnect(tmp_path, broker):
    broker.allow_action("publishClientSend")
    broker.publish("plc/run", b"1", retain=True)
    config, tag_updates = make_config(tmp_path, broker.port), []
    with open_publisher(
        config, tag_topics=["plc/run"], on_tag=lambda *tag: tag_updates.append(tag)
    ) as publisher:
        publish_initial_state(publisher)
        assert publisher.problems == ["the broker denies subscribing to plc/run"]
        assert "subscribe to plc/run" in format_results(publisher.check_broker())
        broker.allow_action("subscribe")
        wait_until(lambda: tag_updates and not publisher.problems)
    assert broker.log_path.read_text().count("as edge-asd-json-box") == 1
