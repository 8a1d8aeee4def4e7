"""The subset of the Sparkplug B protobuf schema that an edge node needs.

The schema is built at run time, because generated code would pin the package to one protobuf version.
"""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from pydantic import BaseModel, ValidationError

# Data type name: (type code, value field).
_DATA_TYPES = {
    "Int64": (4, "long_value"),
    "Double": (10, "double_value"),
    "Boolean": (11, "boolean_value"),
    "String": (12, "string_value"),
    "DateTime": (13, "long_value"),
}
# Message name: {field name: (field number, protobuf type)}.
_MESSAGE_FIELDS = {
    "Payload": {"timestamp": (1, "uint64"), "seq": (3, "uint64")},
    "Metric": {
        "name": (1, "string"),
        "timestamp": (3, "uint64"),
        "datatype": (4, "uint32"),
        "is_historical": (5, "bool"),
        "is_null": (7, "bool"),
        "int_value": (10, "uint32"),
        "long_value": (11, "uint64"),
        "float_value": (12, "float"),
        "double_value": (13, "double"),
        "boolean_value": (14, "bool"),
        "string_value": (15, "string"),
    },
}


def _build_payload_class() -> Any:
    field: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="sparkplug_b.proto", syntax="proto2")
    for message_name, fields in _MESSAGE_FIELDS.items():
        message = file.message_type.add(name=message_name)
        for name, (number, type_name) in fields.items():
            field_type = getattr(field, f"TYPE_{type_name.upper()}")
            message.field.add(name=name, number=number, type=field_type, label=field.LABEL_OPTIONAL)
    file.message_type[0].field.add(
        name="metrics", number=2, type=field.TYPE_MESSAGE, type_name=".Metric", label=field.LABEL_REPEATED
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Payload"))


_Payload = _build_payload_class()


class Metric(NamedTuple):
    """A DateTime `value` is in Unix seconds. None, NaN and inf are encoded as null."""

    name: str
    data_type: str
    value: Any


def _to_milliseconds(unix_s: float) -> int:
    return max(0, round(unix_s * 1000))


def encode_metrics(
    metrics: Iterable[Metric], time: float, seq: int | None, historical_time: float | None = None
) -> bytes:
    """Serialize a payload. With `historical_time`, the metrics are historical and have that timestamp.

    Both times are in Unix seconds.
    """
    payload = _Payload(timestamp=_to_milliseconds(time), seq=seq)
    timestamp_ms = _to_milliseconds(time if historical_time is None else historical_time)
    for name, data_type, value in metrics:
        type_code, value_field = _DATA_TYPES[data_type]
        metric = payload.metrics.add(name=name, timestamp=timestamp_ms, datatype=type_code)
        if historical_time is not None:
            metric.is_historical = True
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            metric.is_null = True
        elif data_type == "DateTime":
            metric.long_value = _to_milliseconds(value)
        elif isinstance(value, tuple):
            metric.string_value = json.dumps(value, default=BaseModel.model_dump)
        else:
            setattr(metric, value_field, value)
    return payload.SerializeToString()


def decode_metrics(content: bytes) -> dict[str, Any]:
    """Return the metric values by name, or an empty dict if `content` is not a Sparkplug payload."""
    try:
        metrics = _Payload.FromString(content).metrics
    except (DecodeError, UnicodeDecodeError):
        return {}
    return {
        metric.name: value
        for metric in metrics
        for field, value in metric.ListFields()
        if field.name.endswith("_value")
    }


class HostState(BaseModel):
    """The JSON payload of a primary host's STATE topic."""

    online: bool
    timestamp: int


def parse_host_state(content: bytes) -> HostState | None:
    try:
        return HostState.model_validate_json(content)
    except ValidationError:
        return None
