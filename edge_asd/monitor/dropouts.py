"""Reports lost audio. A single dropout only loses one window, and frequent ones leave nothing to score."""

from collections import deque

from edge_asd.monitor.health import Diagnostic

FREQUENT_DROPOUT_COUNT, FREQUENT_DROPOUT_PERIOD_S = 3, 120


class DropoutTracker:
    def __init__(self) -> None:
        self._times_s: deque[float] = deque(maxlen=FREQUENT_DROPOUT_COUNT)
        self._cause: str | None = None
        self._count_since_window = 0

    @property
    def prevents_scoring(self) -> bool:
        """The last FREQUENT_DROPOUT_COUNT segments were all shorter than a window."""
        return self._count_since_window > FREQUENT_DROPOUT_COUNT

    def record_dropout(self, monotonic_s: float, cause: str | None, was_detecting: bool) -> None:
        """cause: the microphone fault, or None for an overflow. was_detecting: a detector had the segment."""
        self._times_s.append(monotonic_s)
        self._cause = cause
        self._count_since_window += was_detecting

    def record_window(self) -> None:
        self._count_since_window = 0

    def get_diagnostic(self, monotonic_s: float) -> Diagnostic | None:
        cause = f": {self._cause}" if self._cause else ""
        if self.prevents_scoring:
            return Diagnostic("failure", f"frequent audio dropouts, so no window is scored{cause}")
        if (
            len(self._times_s) == FREQUENT_DROPOUT_COUNT
            and monotonic_s - self._times_s[0] < FREQUENT_DROPOUT_PERIOD_S
        ):
            reason = f"frequent audio dropouts, so many windows are not scored{cause}"
            return Diagnostic("out_of_specification", reason)
        return None
