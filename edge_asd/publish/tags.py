"""SCADA tag definitions, derived from the payload types."""

from functools import cache
from typing import Any, NamedTuple

from edge_asd.config.schema import Config
from edge_asd.messages import PAYLOAD_TYPES, Online, Score
from edge_asd.publish.topics import build_sparkplug_topic, build_topic

_SPARKPLUG_TYPE_BY_JSON_TYPE = {"boolean": "Boolean", "integer": "Int64", "number": "Double"}


class Tag(NamedTuple):
    kind: str
    field: str
    data_type: str  # A Sparkplug data type. A list is sent as a String that contains JSON.
    description: str

    @property
    def metric_name(self) -> str | None:
        """The Sparkplug metric name, or None if the field has no metric.

        Sparkplug carries `machine` in the topic, `time` in the timestamp and `online` in NDEATH.
        """
        is_implicit = self.field in ("machine", "time") or self.kind == Online.kind
        if is_implicit or (self.kind == Score.kind and self.field != "score"):
            return None
        return f"{self.kind.title()}/{self.field}"


# Writing one of these metrics executes the command named by `field`.
COMMAND_TAGS = (
    Tag("command", "acknowledge", "Boolean", "Write true to acknowledge the open event"),
    Tag("command", "shelve", "Double", "Write a duration in seconds to shelve, or 0 to unshelve"),
    Tag("command", "test_alarm", "Boolean", "Write true to raise a test alarm"),
)


def _get_data_type(field_schema: dict[str, Any]) -> str:
    field_schema = field_schema.get("anyOf", [field_schema])[0]
    if field_schema.get("format") == "date-time":
        return "DateTime"
    return _SPARKPLUG_TYPE_BY_JSON_TYPE.get(field_schema["type"], "String")


@cache
def get_payload_tags(kind: str) -> tuple[Tag, ...]:
    properties = PAYLOAD_TYPES[kind].model_json_schema(mode="serialization")["properties"]
    return tuple(
        Tag(kind, field, _get_data_type(schema), schema["description"])
        for field, schema in properties.items()
    )


def get_command_tags(config: Config) -> list[Tag]:
    return [tag for tag in COMMAND_TAGS if tag.field in config.mqtt.allow_commands]


def get_machine_kinds(config: Config) -> list[str]:
    """Return the payload kinds that are published for each machine."""
    return [
        "alarm",
        "health",
        "score",
        "condition",
        "event",
        *(["reply"] if config.mqtt.allow_commands else []),
    ]


def build_tag_list(config: Config) -> list[dict[str, Any]]:
    """Return one row per field of each topic, and one per writable Sparkplug metric."""
    uses_sparkplug = bool(config.mqtt.sparkplug)
    machine_tags = [tag for kind in get_machine_kinds(config) for tag in get_payload_tags(kind)]
    machine_tags += get_command_tags(config) if uses_sparkplug else []

    def build_row(tag: Tag, *machine: str) -> dict[str, Any]:
        payload_type = PAYLOAD_TYPES.get(tag.kind)
        metric_name = tag.metric_name if uses_sparkplug else None
        message_type = "DDATA" if payload_type else "DCMD"
        return {
            "machine": machine[0] if machine else None,
            "topic": build_topic(config, *machine, tag.kind) if payload_type else None,
            "field": tag.field if payload_type else None,
            "type": tag.data_type,
            "access": "read" if payload_type else "write",
            "retained": bool(payload_type and payload_type.retained),
            "sparkplug_topic": metric_name and build_sparkplug_topic(config, message_type, *machine),
            "sparkplug_metric": metric_name,
            "description": tag.description,
        }

    box_rows = [build_row(tag) for tag in get_payload_tags(Online.kind)]
    return box_rows + [build_row(tag, machine.id) for machine in config.machines for tag in machine_tags]
