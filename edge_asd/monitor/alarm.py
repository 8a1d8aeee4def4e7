"""Debounces one machine's scores, one per second of running time, to its alarm level."""

from collections import deque

from edge_asd.config.schema import AlarmConfig
from edge_asd.messages import Level
from edge_asd.monitor.delay import DelayTimer

ALARM_SCORE = 1.0
_MAX_UNDO_S = 60


class LevelDebouncer:
    """The on and off delays of the warning and alarm levels. They pause while no method is called."""

    def __init__(self, config: AlarmConfig, level: Level = "normal") -> None:
        self._thresholds = config.warning_score, ALARM_SCORE
        self._timers = [DelayTimer(config.on_delay_s, config.off_delay_s) for _ in self._thresholds]
        self._elapsed_history_s: deque[list[int]] = deque(maxlen=_MAX_UNDO_S)
        self.set_level(level)

    @property
    def level(self) -> Level:
        warning_timer, alarm_timer = self._timers
        return "alarm" if alarm_timer.is_on else "warning" if warning_timer.is_on else "normal"

    def set_level(self, level: Level) -> None:
        self._timers[0].is_on, self._timers[1].is_on = level != "normal", level == "alarm"
        self.restart_delays()

    def update_state(self, score: float | None, inhibit: bool = False, hold: bool = False) -> None:
        """Advance by 1 s. A `score` of None pauses all delays.

        inhibit: a high score pauses the on delays instead of advancing them.
        hold: a low score does not advance the off delays.
        """
        self._elapsed_history_s.append([timer.elapsed_s for timer in self._timers])
        if score is None:
            return
        previous_level = self.level
        for timer, threshold in zip(self._timers, self._thresholds, strict=True):
            if timer.is_on:
                timer.update_state(hold or score >= threshold)
            elif not (inhibit and score >= threshold):
                timer.update_state(score >= threshold)
        if self.level != previous_level:
            self._elapsed_history_s.clear()

    def undo_updates(self, count: int) -> None:
        """Return the delays to their progress before the last `count` updates. A change of level is final."""
        if count and self._elapsed_history_s:
            previous = self._elapsed_history_s[-min(count, len(self._elapsed_history_s))]
            for timer, elapsed_s in zip(self._timers, previous, strict=True):
                # Low scores were not caused by the stop, so their effect remains.
                timer.elapsed_s = (max if timer.is_on else min)(timer.elapsed_s, elapsed_s)
        self._elapsed_history_s.clear()

    def restart_delays(self) -> None:
        """Restart any running delay and keep the level."""
        self._elapsed_history_s.clear()
        for timer in self._timers:
            timer.elapsed_s = 0
