"""Parses untrusted JSON in bounded memory."""

import json
from typing import Any

MAX_JSON_BYTES = 32_000_000
# A parsed value takes up to 40 times the memory of its text, so a limit on the size is not sufficient.
MAX_JSON_VALUES = 1_500_000
# Validation creates an error object for each unknown key.
MAX_OBJECT_KEYS = 1000


def check_json_limits(content: bytes) -> None:
    """Raise ValueError if `content` exceeds MAX_JSON_BYTES or MAX_JSON_VALUES. Nothing is parsed."""
    if len(content) > MAX_JSON_BYTES:
        raise ValueError(f"has more than {MAX_JSON_BYTES / 1e6:g} MB of JSON, which is the limit")
    # An upper bound, because it includes the delimiters inside strings. A non-empty container counts twice.
    value_count = content.count(b",") + 2 * (content.count(b"{") + content.count(b"["))
    if value_count > MAX_JSON_VALUES:
        raise ValueError(f"has about {value_count} JSON values, expected at most {MAX_JSON_VALUES}")


def parse_json_object(content: bytes) -> dict[str, Any]:
    """Raise ValueError, whose message lacks a subject, unless `content` is an object within the limits."""
    check_json_limits(content)
    try:
        value = json.loads(content, object_hook=_check_key_count)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise ValueError("is not valid JSON") from None
    if not isinstance(value, dict):
        raise ValueError(f"is a JSON {type(value).__name__}, expected an object")
    return value


def _check_key_count(fields: dict[str, Any]) -> dict[str, Any]:
    if len(fields) > MAX_OBJECT_KEYS:
        raise ValueError(f"has an object with {len(fields)} keys, expected at most {MAX_OBJECT_KEYS}")
    return fields
