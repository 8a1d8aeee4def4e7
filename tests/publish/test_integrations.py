"""Home Assistant discovery, Prometheus, the tag list and the schemas, checked against published payloads."""

import csv
import io
import json
import math
import re
import socket
from http.client import HTTPConnection

import jinja2
import jsonschema
import psutil
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from edge_asd.cli import main
from edge_asd.config.schema import Config
from edge_asd.publish.home_assistant import build_discovery_messages
from tests.fixtures.broker import Broker, find_free_port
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
from tests.fixtures.publisher import open_publisher

SPECIAL_ID = 'Lüfter {{ 1 }} "x"'


def run_cli(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout_bytes


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The last payload of each topic, after a test alarm and a command."""
    directory = tmp_path_factory.mktemp("integrations")
    with Broker(directory) as broker:
        subscriber = broker.subscribe()
        config = make_config(directory, broker.port, [SPECIAL_ID], home_assistant=True, allow_commands=True)
        with open_publisher(config, on_command=lambda _: {"reason": "Done"}) as publisher:
            publish_initial_state(publisher, [SPECIAL_ID])
            publish_payloads(
                publisher,
                make_alarm(
                    True, SPECIAL_ID, test=True, since=START_TIME, bands_hz=((1, 2),), description="y" * 300
                ),
                make_score(1.5, machine=SPECIAL_ID),
                make_condition(30, value=2.5, machine=SPECIAL_ID),
            )
            publish_payloads(
                publisher,
                make_event("a", machine=SPECIAL_ID, nearest=("b", 1)),
                make_health("failure", SPECIAL_ID, reason="x" * 300),
            )
            subscriber.wait_for_payload("/health", ok=False)
            broker.publish(f"edge-asd/box/{SPECIAL_ID}/command", {"command": "shelve", "duration_s": 60})
            subscriber.wait_for_payload("/reply")
            return {message.topic: json.loads(message.payload) for message in list(subscriber.messages)}


def test_home_assistant_templates_render_the_published_state(published):
    def render_template(entity, kind, template):
        return jinja2.Template(entity[template], undefined=jinja2.StrictUndefined).render(
            value_json=published[entity[f"{kind}_topic"]]
        )

    states, schema = {}, json.loads(run_cli("schemas", "command"))
    for topic, entity in published.items():
        if topic.startswith("homeassistant/"):
            assert re.fullmatch(r"homeassistant/\w+/[A-Za-z0-9_-]+/\w+/config", topic)
            assert entity["device"]["name"] == SPECIAL_ID
            assert render_template(entity, "availability", "availability_template") == "online"
            if "command_topic" in entity:
                assert entity["command_topic"] in published
                jsonschema.validate(json.loads(entity["payload_press"]), schema)
            else:
                states[entity["name"]] = render_template(entity, "state", "value_template")
    assert states.pop("Monitor reason") == "x" * 255
    assert states.pop("Description") == "y" * 255
    assert (states.pop("Run hours"), states.pop("Starts")) == ("0.5", "30")
    band_names = [f"{center_hz} Hz band change" for center_hz in (63, 125, 250, 500, 1000, 2000, 4000, 8000)]
    assert {states.pop(name) for name in ("Sound level change", "Crest factor", "Kurtosis", *band_names)} == {
        "2.5"
    }
    assert states == {"Alarm": "ON", "Monitor": "ON", "Level": "alarm", "State": "unknown", "Score": "1.5"}


def test_home_assistant_device_has_the_display_name_and_location():
    config = Config(machines=[{"id": "pump", "display_name": SPECIAL_ID, "location": "Hall B"}])
    devices = [json.loads(message.payload)["device"] for message in build_discovery_messages(config)]
    assert {(device["name"], device["suggested_area"]) for device in devices} == {(SPECIAL_ID, "Hall B")}


def test_every_payload_matches_its_schema(published, tmp_path, request):
    run_cli("schemas", "--out", tmp_path)
    payloads = {
        topic.rpartition("/")[2]: payload
        for topic, payload in published.items()
        if topic.startswith("edge-asd/")
    }
    assert set(payloads) == {path.stem for path in tmp_path.iterdir()}
    for kind, payload in payloads.items():
        for directory in (tmp_path, request.config.rootpath / "docs" / "schemas"):
            schema = json.loads((directory / f"{kind}.json").read_text())
            jsonschema.validate(payload, schema)
            assert kind == "command" or set(schema["properties"]) == set(payload)
            with pytest.raises(jsonschema.ValidationError):
                jsonschema.validate(dict(list(payload.items())[1:]), schema)


def test_tag_list_matches_the_published_fields(published, tmp_path):
    config = {
        "box": "box",
        "machines": [{"id": SPECIAL_ID}],
        "mqtt": {"host": "127.0.0.1", "allow_commands": True},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    rows = csv.DictReader(
        io.StringIO(run_cli("tags", "--config", tmp_path / "config.yaml").decode("utf-8-sig"))
    )
    assert {(row["topic"], row["field"]) for row in rows} == {
        (topic, field)
        for topic, payload in published.items()
        if topic.startswith("edge-asd/") and not topic.endswith("/command")
        for field in payload
    }


def test_tag_list_escapes_ids_that_a_spreadsheet_would_evaluate(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "box: '=b'\nmqtt: {host: 127.0.0.1, sparkplug: {group: '@g'}}\n"
        "machines: [{id: '=SUM(A1,A2)'}, {id: 007}, {id: '-1'}, {id: pump}]"
    )
    run_cli("tags", "--config", tmp_path / "config.yaml", "--out", tmp_path / "tags.csv")
    rows = list(csv.reader(io.StringIO((tmp_path / "tags.csv").read_text())))
    assert {row[0] for row in rows[1:]} == {"", "'=SUM(A1,A2)", "'007", "'-1", "pump"}
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert "edge-asd/=b/007/alarm" in {row[1] for row in rows}


def scrape_metrics(port):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def get_listening_addresses():
    return {
        connection.laddr
        for connection in psutil.Process().net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def test_metrics_are_disabled_by_default_and_bind_to_loopback(tmp_path, broker):
    initial_addresses, port = get_listening_addresses(), find_free_port()
    with open_publisher(make_config(tmp_path)):
        assert get_listening_addresses() == initial_addresses
    with open_publisher(
        make_config(tmp_path, broker.port, [SPECIAL_ID], metrics={"port": port})
    ) as publisher:
        assert get_listening_addresses() - initial_addresses == {("127.0.0.1", port)}
        publish_initial_state(publisher, [SPECIAL_ID])
        publish_payloads(
            publisher, make_alarm(True, SPECIAL_ID, count=3), make_score(1.5, machine=SPECIAL_ID)
        )
        expected = {"score": 1.5, "alarm_active": 1, "alarms_total": 3, "health_ok": 1}
        assert {name: scrape_metrics(port)[f"edge_asd_{name}", SPECIAL_ID] for name in expected} == expected
        assert scrape_metrics(port)["edge_asd_broker_connected", "json"] == 1
        publish_payloads(publisher, make_score(None, machine=SPECIAL_ID))
        assert math.isnan(scrape_metrics(port)["edge_asd_score", SPECIAL_ID])
        publish_payloads(publisher, make_condition(30, value=2.5, machine=SPECIAL_ID))
        expected = {"level_db": 2.5, "kurtosis": 2.5, "run_seconds_total": 1800, "starts_total": 30}
        assert {name: scrape_metrics(port)[f"edge_asd_{name}", SPECIAL_ID] for name in expected} == expected
        assert scrape_metrics(port)["edge_asd_band_level_db", "2000", SPECIAL_ID] == 2.5
        publish_payloads(publisher, make_health("failure", SPECIAL_ID))
        assert ("edge_asd_level_db", SPECIAL_ID) not in scrape_metrics(port)
        assert ("edge_asd_score", SPECIAL_ID) not in scrape_metrics(port)
        assert scrape_metrics(port)["edge_asd_health_status", SPECIAL_ID, "failure"] == 1
    assert get_listening_addresses() == initial_addresses


def test_metrics_bind_failure_is_retried_and_does_not_block_alarms(tmp_path, broker, monkeypatch):
    monkeypatch.setattr("edge_asd.publish.prometheus.BIND_RETRY_INTERVAL_S", 0)
    subscriber = broker.subscribe()
    with socket.create_server(("127.0.0.1", 0)) as occupying_socket:
        port = occupying_socket.getsockname()[1]
        with open_publisher(
            make_config(tmp_path, broker.port, [SPECIAL_ID], metrics={"port": port})
        ) as publisher:
            publish_payloads(publisher, make_alarm(True, SPECIAL_ID))
            subscriber.wait_for_payload("/alarm", active=True)
            assert publisher.problems == [
                f"metrics cannot be served on 127.0.0.1:{port}: Address already in use"
            ]
            occupying_socket.close()
            publisher.dispatch_pending()
            assert publisher.problems == []
            assert scrape_metrics(port)["edge_asd_alarm_active", SPECIAL_ID] == 1


def test_documented_payloads_are_complete_and_valid(request):
    page = (request.config.rootpath / "docs" / "mqtt.md").read_text()
    samples, schemas = (
        re.findall(r"### `(\w+)`\n\n```json\n(.*?)```", page, re.DOTALL),
        json.loads(run_cli("schemas")),
    )
    assert {kind for kind, _ in samples} == set(schemas) - {"command"}
    for kind, sample in samples:
        jsonschema.validate(json.loads(sample), schemas[kind])
