"""Shortens a JSON payload to a broker's packet size limit, so that the alarm state still arrives."""

import json
from typing import Any

from edge_asd.messages import PAYLOAD_TYPES

_ESSENTIAL_FLAGS = {"replay", "test", "active"}  # Without them, a message would be misread.


def shorten_payload(kind: str, payload: bytes, max_bytes: int) -> bytes:
    """Truncate `reason`, or else remove optional fields, until the payload has at most `max_bytes`.

    Fields are removed from the end: releases append theirs, so those that existing subscribers read are
    kept longest. The result exceeds `max_bytes` if the required fields do.
    """
    fields: dict[str, Any] = json.loads(payload)
    if "reason" in fields and len(payload) > max_bytes:
        fields["reason"] = fields["reason"].encode()[: max_bytes - len(payload)].decode(errors="ignore")
        payload = _encode_fields(fields)
    required_names = {name for name, field in PAYLOAD_TYPES[kind].model_fields.items() if field.is_required()}
    optional_names = [name for name in fields if name not in required_names | _ESSENTIAL_FLAGS]
    while len(payload) > max_bytes and optional_names:
        del fields[optional_names.pop()]
        payload = _encode_fields(fields)
    return payload


def _encode_fields(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
