"""The time value that callers pass to the monitor, which reads no clock itself."""

from typing import NamedTuple


class Timestamp(NamedTuple):
    unix_s: float
    """Wall-clock time, for payloads. It jumps when the system clock is set."""
    monotonic_s: float
    """Monotonic time, for timers."""
