"""A payload on the NCMD, DCMD and STATE topics. The client is never started, so it opens no connection."""

import queue
from pathlib import Path

from edge_asd.config.schema import Config
from edge_asd.messages import Reply
from edge_asd.publish.commands import CommandEnvelope
from edge_asd.publish.connection import MqttMessage
from edge_asd.publish.reconnecting_client import ClientContext
from edge_asd.publish.sparkplug import REBIRTH_METRIC, SparkplugClient
from edge_asd.publish.sparkplug_codec import Metric, encode_metrics
from edge_asd.publish.tags import COMMAND_TAGS
from edge_asd.publish.topics import build_host_state_topic, build_sparkplug_topic
from fuzz.fixtures import fail_on_logged_exception
from fuzz.mqtt_command import start_daemon


def create_target(directory: Path):
    daemon, dispatcher = start_daemon(directory)
    mqtt = {"host": "127.0.0.1", "allow_commands": True, "sparkplug": {"primary_host": "scada"}}
    config = Config(mqtt=mqtt)
    client = SparkplugClient(ClientContext(config, daemon.history_writer, dispatcher, "live"))
    topics = (
        build_sparkplug_topic(config, "NCMD"),
        build_sparkplug_topic(config, "DCMD", "machine"),
        build_host_state_topic(config),
    )
    barrier: queue.SimpleQueue[Reply] = queue.SimpleQueue()

    def test_input(data: bytes) -> None:
        with fail_on_logged_exception():
            for topic in topics:
                client._handle_message(MqttMessage(topic, data))
            # Commands run in order, so this invalid one completes after those of the input.
            dispatcher.submit_envelope("machine", CommandEnvelope(command="shelve"), barrier.put)
            barrier.get()
        while client._queued_replies:
            encode_metrics(client._build_metrics(Reply.kind, client._queued_replies.popleft()), 0, 0)

    names = [REBIRTH_METRIC, *(tag.metric_name for tag in COMMAND_TAGS)]
    values = ("Boolean", True), ("Double", 60.0), ("Int64", 60), ("String", "60")
    seeds = [encode_metrics([Metric(name, *value)], 1, 0) for name in names for value in values]
    return test_input, [*seeds, b'{"online": true, "timestamp": 1}']
