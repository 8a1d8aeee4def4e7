"""Detects long-term drift of the median score from 0. It only reports, and never changes the bank."""

from statistics import median
from typing import Any

INTERVAL_S = 600
MIN_INTERVALS, MAX_INTERVALS = 6, 36
DRIFT_SCORE, RECOVERY_SCORE = 0.5, 0.4


class DriftDetector:
    """Tracks the median score of the last 1 to 6 hours of run time. Medians reject transient noise."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {}
        self._scores: list[float] = []
        self._interval_medians: list[float] = state.get("stretches", [])
        self.has_drifted: bool = state.get("drifted", False)

    @property
    def median_score(self) -> float | None:
        return median(self._interval_medians) if len(self._interval_medians) >= MIN_INTERVALS else None

    def add_score(self, score: float) -> bool:
        """Add one window's score. Return True if it completed an interval."""
        self._scores.append(score)
        if len(self._scores) < INTERVAL_S:
            return False
        self._interval_medians = [*self._interval_medians, round(median(self._scores), 3)][-MAX_INTERVALS:]
        self._scores.clear()
        self.has_drifted = (self.median_score or 0) >= (RECOVERY_SCORE if self.has_drifted else DRIFT_SCORE)
        return True

    def dump_state(self) -> dict[str, Any]:
        """Return the constructor's `state`. Its keys are a stored format."""
        return {"stretches": self._interval_medians, "drifted": self.has_drifted}
