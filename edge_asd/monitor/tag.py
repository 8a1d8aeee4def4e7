"""The PLC tag that reports whether a machine is running."""

import json
import math
from typing import Any

from edge_asd.config.schema import RunningTag
from edge_asd.monitor.timestamp import Timestamp

MAX_PAYLOAD_BYTES = 65_536
_KEYWORD_VALUES = dict.fromkeys(("true", "on", "yes", "run", "running"), True)
_KEYWORD_VALUES |= dict.fromkeys(("false", "off", "no", "stop", "stopped"), False)


def parse_running_tag(payload: bytes, field: str | None) -> bool | None:
    """Parse a boolean, keyword or number, bare or under `field` of a JSON object. Return None if invalid."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        return None
    try:
        value: Any = payload.decode("utf-8-sig").strip("\0")  # PLC strings are NUL-padded.
        if field:
            value = json.loads(value)
            for key in [field] if field in value else field.split("."):
                value = value[key]
        text = str(value).strip().strip('"').lower()
        if text in _KEYWORD_VALUES:
            return _KEYWORD_VALUES[text]
        return float(text) != 0 if math.isfinite(float(text)) else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


class TagTracker:
    """Holds the last value of a running tag until it expires."""

    def __init__(self, config: RunningTag) -> None:
        self._config = config
        self.topic = config.topic
        self._value: bool | None = None
        self._received_s: float | None = None

    def update_value(self, payload: bytes, retained: bool, now: Timestamp) -> None:
        value = parse_running_tag(payload, self._config.field)
        # The broker resends a retained value on every reconnect, even if the PLC is offline.
        if not retained or self._received_s is None or value != self._value:
            self._value, self._received_s = value, now.monotonic_s

    def get_value(self, now: Timestamp) -> bool | None:
        """Return None if the tag is missing, expired or invalid."""
        return None if self.get_problem(now) else self._value

    def get_problem(self, now: Timestamp) -> str | None:
        if self._received_s is None:
            cause = "has not been received"
        elif now.monotonic_s - self._received_s > self._config.expires_s:
            cause = "has expired"
        elif self._value is None:
            cause = "is not a value such as true, false, 1 or 0"
        else:
            return None
        return f"the running tag {self.topic} {cause}, so it counts as unknown"
