"""MQTT topic names, for JSON payloads and for Sparkplug B."""

from edge_asd.config.schema import Config

SPARKPLUG_NAMESPACE = "spBv1.0"


def build_topic(config: Config, *levels: str) -> str:
    return "/".join((config.mqtt.topic_prefix, config.box, *levels))


def build_sparkplug_topic(config: Config, message_type: str, *device: str) -> str:
    assert config.mqtt.sparkplug
    return "/".join((SPARKPLUG_NAMESPACE, config.mqtt.sparkplug.group, message_type, config.box, *device))


def build_host_state_topic(config: Config) -> str | None:
    """Return the STATE topic of the Sparkplug primary host, or None if none is configured."""
    host_id = config.mqtt.sparkplug and config.mqtt.sparkplug.primary_host
    return f"{SPARKPLUG_NAMESPACE}/STATE/{host_id}" if host_id else None
