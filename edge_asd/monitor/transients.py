"""Recognizes, by its level, a passing noise that keeps scores high for longer than the on delay."""

import math
from collections import deque
from collections.abc import Sequence

from edge_asd.detector import WindowScore

MIN_DEVIATION_DB = 1.5
PEAK_DECAY_DB_PER_S = 0.01  # Applies to the highest ambient level that has scored as normal.
# A noise surge lasts at least MIN_SURGE_S, which excludes impulses. It has ended once the level is
# SURGE_DECAY_DB lower, but windows contain it for HISTORY_S from its start.
MIN_SURGE_S, HISTORY_S, SURGE_DECAY_DB = 5, 17, 1.0
_MIN_HISTORY_S = 8
# Non-stationary ambient noise must not mask a real fault: with the on delay, this stays under 30 s.
MAX_SURGE_INHIBIT_S = 10


class TransientFilter:
    """Decides which high scores are caused by an ambient noise surge."""

    def __init__(self, max_normal_score: float) -> None:
        self._max_normal_score = max_normal_score
        self._ambient_history_db: deque[float] = deque(maxlen=HISTORY_S)
        self._channel_count = 0
        self._peak_normal_db = -math.inf
        self._surge_inhibit_s = 0

    def check_window(self, window: WindowScore, levels_db: Sequence[float]) -> bool:
        """Advance by one window. Return True if its score must not count towards an alarm.

        levels_db: the level of each scored channel in the window's last second, close microphone first.
        """
        if len(levels_db) != self._channel_count:  # No window with these channels has been normal yet.
            self._ambient_history_db.clear()
            self._channel_count, self._peak_normal_db = 0, -math.inf
        self._ambient_history_db.append(levels_db[-1])
        if window.score < self._max_normal_score and not window.off:
            sustained_db = min(list(self._ambient_history_db)[-MIN_SURGE_S:])
            self._peak_normal_db = max(self._peak_normal_db - PEAK_DECAY_DB_PER_S, sustained_db)
            self._channel_count, self._surge_inhibit_s = len(levels_db), 0
            return False
        is_surge = (
            len(self._ambient_history_db) >= _MIN_HISTORY_S
            and self._surge_inhibit_s < MAX_SURGE_INHIBIT_S
            and self._has_surge_ended()
        )
        self._surge_inhibit_s += is_surge
        return is_surge

    def _has_surge_ended(self) -> bool:
        """Whether a loud source, such as a forklift, has passed. The far microphone measures that best."""
        ambient_db = list(self._ambient_history_db)
        starts = range(len(ambient_db) - MIN_SURGE_S + 1)
        surge_db = max(min(ambient_db[start : start + MIN_SURGE_S]) for start in starts)
        # An ambient level that has also occurred with normal scores does not explain a high score.
        return surge_db > max(self._peak_normal_db + MIN_DEVIATION_DB, max(ambient_db[-2:]) + SURGE_DECAY_DB)
