"""Home Assistant MQTT discovery: one device per machine, whose entities read the JSON topics."""

import hashlib
import json
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from edge_asd.config.schema import Config
from edge_asd.messages import BAND_FIELDS, CONDITION_INTERVAL_S
from edge_asd.publish.connection import MqttMessage
from edge_asd.publish.topics import build_topic

DISCOVERY_PREFIX = "homeassistant"
# Command name: (button label, command arguments).
_BUTTONS: dict[str, tuple[str, dict[str, Any]]] = {
    "acknowledge": ("Acknowledge", {}),
    "shelve": ("Shelve for an hour", {"duration_s": 3600}),
    "test_alarm": ("Test alarm", {}),
}
_LEVEL = {"state_class": "measurement", "unit_of_measurement": "dB", "suggested_display_precision": 1}
_RATIO = {"state_class": "measurement", "suggested_display_precision": 1}
_COUNTER = {"state_class": "total_increasing"}
# Field of the condition payload: (entity name, settings).
_INDICATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "level_db": ("Sound level change", _LEVEL),
    **{field: (f"{center_hz} Hz band change", _LEVEL) for center_hz, field in BAND_FIELDS.items()},
    "crest_factor": ("Crest factor", _RATIO),
    "kurtosis": ("Kurtosis", _RATIO),
    "run_hours": ("Run hours", _COUNTER | {"device_class": "duration", "unit_of_measurement": "h"}),
    "starts": ("Starts", _COUNTER),
}


def _build_entities(config: Config, machine_topic: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield (component, object_id, settings) per entity. No template contains user-supplied text."""

    def build_sensor(name: str, kind: str, expression: str, **settings: Any) -> dict[str, Any]:
        template = f"{{{{ {expression} }}}}"
        return {
            "name": name,
            "state_topic": f"{machine_topic}/{kind}",
            "value_template": template,
            **settings,
        }

    alarm = build_sensor("Alarm", "alarm", "'ON' if value_json.active else 'OFF'", device_class="problem")
    yield "binary_sensor", "alarm", alarm | {"json_attributes_topic": f"{machine_topic}/alarm"}
    monitor = build_sensor("Monitor", "health", "'OFF' if value_json.ok else 'ON'", device_class="problem")
    yield "binary_sensor", "monitor", monitor | {"json_attributes_topic": f"{machine_topic}/health"}
    yield "sensor", "level", build_sensor("Level", "alarm", "value_json.level")
    yield "sensor", "state", build_sensor("State", "health", "value_json.state")
    # Home Assistant rejects a state longer than 255 characters.
    reason = build_sensor("Monitor reason", "health", "value_json.reason[:255]", entity_category="diagnostic")
    yield "sensor", "reason", reason
    score = build_sensor(
        "Score", "score", "value_json.score", state_class="measurement", suggested_display_precision=2
    )
    yield "sensor", "score", score | {"expire_after": 30 + 2 * config.mqtt.score_interval_s}
    description = build_sensor("Description", "alarm", "(value_json.description or '-')[:255]")
    yield "sensor", "description", description
    for field, (name, settings) in _INDICATORS.items():
        indicator = build_sensor(name, "condition", f"value_json.{field}", **settings)
        yield "sensor", field, indicator | {"expire_after": 3 * CONDITION_INTERVAL_S}
    for command, (label, arguments) in _BUTTONS.items():
        if command in config.mqtt.allow_commands:
            payload = json.dumps({"command": command, **arguments})
            button = {"name": label, "command_topic": f"{machine_topic}/command", "payload_press": payload}
            yield "button", command, button


def build_discovery_messages(config: Config) -> Iterator[MqttMessage]:
    sw_version = version("edge-asd")
    for machine in config.machines:
        machine_topic = build_topic(config, machine.id)
        # Discovery topics allow only ASCII letters, digits, - and _, but ids may contain other characters.
        node_id = f"edge-asd-{hashlib.sha256(machine_topic.encode()).hexdigest()[:12]}"
        device = {
            "identifiers": [node_id],
            "name": machine.display_name or machine.id,
            "model": "edge-asd",
            "sw_version": sw_version,
        }
        if machine.location:
            device["suggested_area"] = machine.location
        common_settings = {
            "device": device,
            "origin": {"name": "edge-asd", "sw_version": sw_version},
            "availability_topic": build_topic(config, "online"),
            "availability_template": "{{ 'online' if value_json.online else 'offline' }}",
        }
        for component, object_id, settings in _build_entities(config, machine_topic):
            payload = json.dumps({"unique_id": f"{node_id}-{object_id}", **settings, **common_settings})
            topic = f"{DISCOVERY_PREFIX}/{component}/{node_id}/{object_id}/config"
            yield MqttMessage(topic, payload.encode(), retain=True)
