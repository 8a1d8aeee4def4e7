"""The Sparkplug edge node, tested with Mosquitto and a strict host that uses pysparkplug's codec."""

import json
from datetime import datetime, timezone

import pytest

from edge_asd.messages import Finding
from edge_asd.publish.probe import probe_broker
from edge_asd.publish.publisher import Publisher
from edge_asd.publish.tags import build_tag_list
from tests.fixtures.broker import LossyProxy, find_free_port, wait_until
from tests.fixtures.payloads import (
    START_TIME,
    make_alarm,
    make_condition,
    make_config,
    make_event,
    make_health,
    make_score,
    publish_initial_state,
    publish_payloads,
)
from tests.fixtures.publisher import open_history_writer, open_publisher

# Install with --no-deps: pysparkplug pins an older paho, which its codec does not use.
spb = pytest.importorskip("pysparkplug", reason="pip install --no-deps pysparkplug")


class SparkplugHost:
    """Tracks the node as the specification requires of a host, and asserts on any protocol violation."""

    def __init__(self, broker):
        self.broker = broker
        self._subscriber = broker.subscribe("spBv1.0/edge-asd/#")
        self._processed_count = 0
        self.online = False
        self.bd_seqs, self.historical_updates, self.live_updates, self.tags, self._types = [], [], [], {}, {}

    def wait_until(self, condition):
        def process_and_check():
            for message in self._subscriber.messages[self._processed_count :]:
                self._processed_count += 1
                self._process_message(message)
            return condition()

        return wait_until(process_and_check)

    def wait_for_metric(self, name, value, device="pump"):
        self.wait_until(lambda: self.online and self.tags.get(device, {}).get(name, ...) == value)

    def write_metric(self, name, value, device=None, retain=False):
        data_type = spb.DataType.BOOLEAN if isinstance(value, bool) else spb.DataType.DOUBLE
        payload = spb.NCmd(START_TIME, (spb.Metric(START_TIME, name, data_type, value=value),)).encode(
            include_dtypes=True
        )
        self.broker.publish(
            f"spBv1.0/edge-asd/{f'DCMD/box/{device}' if device else 'NCMD/box'}", payload, retain
        )

    def publish_state(self, online, timestamp):
        self.broker.publish("spBv1.0/STATE/scada", spb.State(timestamp, online).encode(), retain=True)

    def _process_message(self, message):
        _, _, message_type, node, *device = message.topic.split("/")
        if message_type.endswith("CMD"):
            return
        assert node == "box" and not message.retain and message.qos == (message_type == "NDEATH")
        if message_type == "NDEATH":
            self.online &= [spb.NDeath.decode(message.payload).bd_seq_metric.value] != self.bd_seqs[-1:]
            return
        payload = {"NBIRTH": spb.NBirth, "DBIRTH": spb.DBirth, "DDATA": spb.DData}[message_type].decode(
            message.payload
        )
        assert all(
            metric.timestamp and (metric.value is None) == metric.is_null for metric in payload.metrics
        )
        values = {metric.name: metric.value for metric in payload.metrics}
        types = {metric.name: metric.datatype for metric in payload.metrics}
        if message_type == "NBIRTH":
            assert values["Node Control/Rebirth"] is False and types["bdSeq"] == spb.DataType.INT64
            self.bd_seqs.append(values["bdSeq"])
            self.online, self._seq, self.tags = True, 0, {}
        assert self.online and payload.seq == self._seq
        self._seq = (self._seq + 1) % 256
        if message_type == "DBIRTH":
            self.tags[device[0]], self._types[device[0]] = values, types
        elif message_type == "DDATA":
            assert types.items() <= self._types[device[0]].items()
            if payload.metrics[0].is_historical:
                self.historical_updates.append(values | {"timestamp_ms": payload.metrics[0].timestamp})
            else:
                self.tags[device[0]].update(values)
                self.live_updates.append(values)

    def get_historical_event_ids(self):
        return [values["Event/id"] for values in self.historical_updates if "Event/id" in values]


@pytest.fixture
def host(broker):
    return SparkplugHost(broker)


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_births_match_the_tag_list_and_data_is_reported_by_exception(tmp_path, host, protocol):
    machines = ("pump", "lüfter 2")
    config = make_config(
        tmp_path, host.broker.port, machines, sparkplug=True, allow_commands=True, protocol=protocol
    )
    with open_publisher(config, on_command=dict) as publisher:
        publish_initial_state(publisher, machines)
        host.wait_for_metric("Health/ok", True, "lüfter 2")
        assert set(host.tags["pump"]) == {row["sparkplug_metric"] for row in build_tag_list(config)} - {None}
        publish_payloads(publisher, make_alarm(True, count=1, since=START_TIME, bands_hz=((100, 200),)))
        host.wait_for_metric("Alarm/active", True)
        assert json.loads(host.live_updates[0].pop("Alarm/bands_hz")) == [[100, 200]]
        since = datetime.fromtimestamp(START_TIME, timezone.utc)
        assert host.live_updates == [
            {"Alarm/active": True, "Alarm/level": "alarm", "Alarm/since": since, "Alarm/count": 1}
        ]
        publish_payloads(publisher, make_score(0.25))
        host.wait_for_metric("Score/score", 0.25)
        publish_payloads(publisher, make_health("failure"))
        host.wait_for_metric("Score/score", None)
    host.wait_until(lambda: not host.online)


def test_seq_wraps_across_devices_and_resets_on_rebirth(tmp_path, host):
    machines = ("pump", "fan")
    host.write_metric("Node Control/Rebirth", True, retain=True)
    with open_publisher(make_config(tmp_path, host.broker.port, machines, sparkplug=True)) as publisher:
        publish_initial_state(publisher, machines)
        publish_payloads(
            publisher, *(make_score(index, machine=machine) for index in range(300) for machine in machines)
        )
        host.wait_for_metric("Score/score", 299, "fan")
        assert len(host.live_updates) == 600
        host.broker.publish("spBv1.0/edge-asd/NCMD/box", b"\xff not protobuf")
        host.write_metric("Node Control/Rebirth", False)
        host.write_metric("Node Control/Rebirth", True)
        host.wait_until(lambda: len(host.bd_seqs) == 2)
        host.wait_for_metric("Score/score", 299, "fan")
        publish_payloads(publisher, make_alarm(True))
        host.wait_for_metric("Alarm/active", True)
    assert host.bd_seqs == [0, 0]


def test_packet_loss_causes_death_rebirth_and_historical_backfill(tmp_path, host):
    with LossyProxy(host.broker.port) as proxy:
        config = make_config(tmp_path, proxy.port, sparkplug=True, keepalive_s=1)
        with open_publisher(config) as publisher:
            publish_initial_state(publisher)
            host.wait_for_metric("Alarm/count", 0)
            proxy.dropping = True
            publish_payloads(
                publisher,
                make_event("a"),
                make_alarm(True, count=1),
                make_event("b", time=START_TIME + 9),
                make_alarm(count=1),
            )
            host.wait_until(lambda: not host.online)
            proxy.dropping = False
            host.wait_until(lambda: host.get_historical_event_ids() == ["a", "b"])
            assert host.bd_seqs[0] < host.bd_seqs[-1]
            assert (host.tags["pump"]["Alarm/active"], host.tags["pump"]["Alarm/count"]) == (False, 1)
            assert [values["timestamp_ms"] for values in host.historical_updates if "Event/id" in values] == [
                START_TIME * 1000,
                START_TIME * 1000 + 9000,
            ]


def test_bd_seq_and_queued_events_persist_across_restarts(tmp_path, host):
    config = make_config(tmp_path, find_free_port(), sparkplug=True)
    with open_history_writer(config) as writer, Publisher(config, writer) as publisher:
        writer.save_value("bd_seq", 255)
        publish_payloads(publisher, make_event("a"))
    for _ in range(2):
        with open_publisher(make_config(tmp_path, host.broker.port, sparkplug=True)) as publisher:
            publish_initial_state(publisher)
    host.wait_until(lambda: host.bd_seqs == [255, 0] and not host.online)
    assert host.get_historical_event_ids() == ["a"]


def test_node_tracks_the_primary_host_state(tmp_path, host):
    json_subscriber = host.broker.subscribe("edge-asd/#")
    host.publish_state(False, 1000)
    with open_publisher(
        make_config(tmp_path, host.broker.port, sparkplug={"primary_host": "scada"})
    ) as publisher:
        publish_payloads(publisher, make_alarm(), make_event("a"))
        json_subscriber.wait_for_payload("/event", id="a")
        wait_until(lambda: publisher.connected)
        host.broker.publish("spBv1.0/STATE/scada", b"ONLINE")
        assert host.wait_until(lambda: True) and not host.bd_seqs
        host.publish_state(True, 2000)
        host.wait_until(lambda: host.get_historical_event_ids() == ["a"])

        host.publish_state(False, 1000)  # The delayed will of the host's earlier session.
        host.write_metric("Node Control/Rebirth", True)
        host.wait_until(lambda: host.bd_seqs == [0, 0] and host.online)

        host.publish_state(False, 2000)
        host.wait_until(lambda: not host.online)
        publish_payloads(publisher, make_event("b"))
        json_subscriber.wait_for_payload("/event", id="b")
        host.publish_state(True, 3000)
        host.wait_until(lambda: host.get_historical_event_ids() == ["a", "b"])
    assert host.bd_seqs == [0, 0, 1]


def test_probe_detects_an_offline_primary_host(tmp_path, host):
    config = make_config(tmp_path, host.broker.port, sparkplug={"primary_host": "scada"})
    assert "primary_host" in probe_broker(config)[-1].remedy
    host.publish_state(True, 1000)
    assert all(result.outcome == "ok" for result in probe_broker(config))


def test_metric_writes_execute_only_allowed_commands(tmp_path, host):
    requests = []
    config = make_config(tmp_path, host.broker.port, sparkplug=True, allow_commands=["acknowledge", "shelve"])
    with open_publisher(
        config, on_command=lambda request: requests.append(request) or {"reason": "Done"}
    ) as publisher:
        publish_initial_state(publisher)
        host.write_metric("Command/test_alarm", True, "pump")
        host.wait_for_metric("Reply/ok", False)
        host.write_metric("Command/acknowledge", False, "pump")
        host.write_metric("Command/acknowledge", True, "pump")
        host.write_metric("Command/shelve", 600.0, "pump")
        host.wait_for_metric("Reply/command", "shelve")
    assert host.live_updates[-1]["Command/acknowledge"] is False and host.live_updates[-1]["Reply/ok"]
    assert requests == [
        {"command": "acknowledge", "machine": "pump"},
        {"command": "shelve", "duration_s": 600, "machine": "pump"},
    ]


def test_indicators_and_findings_are_metrics(tmp_path, host):
    finding = Finding(kind="tone", direction="new", frequency_hz=87, band_hz=(78, 98), change_db=9)
    with open_publisher(make_config(tmp_path, host.broker.port, sparkplug=True)) as publisher:
        publish_initial_state(publisher)
        publish_payloads(
            publisher, make_condition(30, value=2.5), make_event("a", description="tone", findings=(finding,))
        )
        host.wait_for_metric("Condition/band_2000_hz_db", 2.5)
        host.wait_for_metric("Event/description", "tone")
        assert json.loads(host.tags["pump"]["Event/findings"]) == [finding.model_dump(mode="json")]
        publish_payloads(publisher, make_health("failure"))
        host.wait_for_metric("Condition/level_db", None)
