"""End-to-end test of `edge-asd run`, controlled and observed over MQTT."""

import json

from tests.fixtures.broker import LossyProxy, wait_until
from tests.fixtures.daemon import DaemonProcess
from tests.fixtures.sound_cards import VirtualSoundCards


def test_test_alarm_is_raised_and_cleared_despite_packet_loss(tmp_path, broker):
    subscriber, command_topic = broker.subscribe(), "edge-asd/box/pump/command"
    machines = [{"id": "pump", "device": "absent"}]
    with LossyProxy(broker.port) as proxy, VirtualSoundCards(tmp_path) as cards:
        mqtt = {
            "host": "127.0.0.1",
            "port": proxy.port,
            "keepalive_s": 2,
            "allow_commands": ["test_alarm", "shelve"],
        }
        with DaemonProcess(tmp_path, cards.env, machines=machines, mqtt=mqtt) as daemon:
            daemon.start()
            subscriber.wait_for_payload("/health", ok=False)
            broker.publish(command_topic, {"command": "shelve", "duration_s": -1, "request_id": "bad"})
            assert "duration_s" in subscriber.wait_for_payload("/reply", request_id="bad", ok=False)["reason"]
            broker.publish(command_topic, {"command": "test_alarm", "duration_s": 3, "request_id": "good"})
            subscriber.wait_for_payload("/reply", request_id="good", ok=True)
            proxy.dropping = True
            assert any(alarm["active"] and alarm["test"] for alarm in subscriber.get_payloads("/alarm"))
            wait_until(lambda: daemon.history.list_events()[0].end)
            proxy.dropping = False
            assert subscriber.wait_for_payload("/event", change="cleared")["test"]
            subscriber.wait_for_payload("/alarm", active=False, count=1)
            assert daemon.stop() == 0
    assert json.loads(broker.get_retained()["edge-asd/box/online"])["online"] is False
