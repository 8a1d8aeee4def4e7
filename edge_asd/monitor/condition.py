"""Combines all evidence about one machine into its alarm condition, the input of the alarm state machine."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edge_asd.config.schema import AlarmConfig
from edge_asd.detector import WindowScore
from edge_asd.messages import Level, Pattern
from edge_asd.monitor.alarm import ALARM_SCORE, LevelDebouncer
from edge_asd.monitor.delay import DelayTimer
from edge_asd.monitor.recurrence import RecurrenceDetector
from edge_asd.monitor.run_state import RunStateTracker
from edge_asd.monitor.transients import TransientFilter
from edge_asd.scoring.baseline import SEGMENT_S
from edge_asd.scoring.persistence import EvidenceAccumulator


class AlarmCondition:
    """Only steady running time is evidence, so a stop neither raises nor clears the level."""

    def __init__(
        self,
        config: AlarmConfig,
        level: Level = "normal",
        is_suppressed: bool = False,
        state: dict[str, Any] | None = None,
    ) -> None:
        """level, is_suppressed: of the open event. state: from `dump_state`."""
        self._config = config
        self.chunks: deque[np.ndarray] = deque(maxlen=SEGMENT_S)
        """The latest contiguous chunks, oldest first."""
        self._transient_filter = TransientFilter(config.warning_score)
        self._has_window = False
        self.run = RunStateTracker(config)
        self.excursion_score = config.warning_score
        """The score from which short anomalies are compared with each other."""
        self.is_inhibited = False
        """The last window could not advance an on delay."""
        self.is_dirty = False
        """The state has changed since the last `dump_state`."""
        self.reset_state(level, is_suppressed, state)

    def reset_state(
        self, level: Level = "normal", is_suppressed: bool = False, state: dict[str, Any] | None = None
    ) -> None:
        """Discard all evidence, and keep the run state."""
        config = self._config
        self._debouncer = LevelDebouncer(config, level)
        # An alarm that was restored after a restart must hold while its evidence accumulates again.
        initial_score = {"warning": config.warning_score, "alarm": ALARM_SCORE}.get(level, 0)
        self._accumulator = EvidenceAccumulator(initial_score)
        self._recurrence = RecurrenceDetector(state and state["recurrence"])
        if level == "normal" and self._recurrence.is_holding:  # Resolved while the daemon was stopped.
            self._recurrence = RecurrenceDetector()
        self._suppression_timer = DelayTimer(math.inf, config.on_delay_s, is_on=is_suppressed)
        self._idle_s = self._clipping_s = 0
        self._is_raised_by_stop = level != "normal" and bool(state and state.get("raised_by_stop"))
        self.pattern: Pattern = "sustained"
        """The kind of evidence in the last update."""
        self.evidence_window: WindowScore | None = None
        """The window that the last update contributes to an event's peak, if any."""

    def dump_state(self) -> dict[str, Any]:
        """Return the constructor's `state`, and clear `is_dirty`. The keys are a stored format."""
        self.is_dirty = False
        return {"recurrence": self._recurrence.dump_state(), "raised_by_stop": self._is_raised_by_stop}

    @property
    def level(self) -> Level:
        return self._debouncer.level

    @property
    def is_suppressed(self) -> bool:
        """The machine has stopped for `stop_hold_s`, and the anomaly has not returned since."""
        return self._suppression_timer.is_on

    @property
    def active(self) -> bool:
        return self.level == "alarm" and not self.is_suppressed

    def restart_delays(self) -> None:
        """Restart any running delay and keep the level. Call it after an outage."""
        self._debouncer.restart_delays()

    def start_segment(self, window_s: float) -> None:
        """The next chunk is not contiguous with the last one, or has other channels."""
        self.chunks = deque(maxlen=max(math.ceil(window_s) + 1, SEGMENT_S))
        self._recurrence.discard_excursion()

    def push_chunk(self, chunk: np.ndarray) -> None:
        """Buffer the audio that is scored next. chunk: float32, (HOP_SAMPLES, scored channels)."""
        self.chunks.append(chunk.copy())

    def update_window(
        self,
        window: WindowScore,
        levels_db: Sequence[float],
        running: bool | None = None,
        calibrating: bool = False,
    ) -> WindowScore:
        """Advance by a window with a finite score. Return it with the accumulated evidence in its score.

        levels_db: the level of each scored channel in the last chunk.
        running: the PLC's running tag, or None if unknown.
        calibrating: keep the level from leaving "normal".
        """
        run, self._has_window = self.run, True
        self.pattern, self.evidence_window = "sustained", None
        run.update_state(window, running, self.chunks, levels_db)
        is_surge = self._transient_filter.check_window(window, levels_db)
        self.is_inhibited = is_surge or (calibrating and self.level == "normal")
        if run.is_steady:
            return self._process_steady_window(window, calibrating)
        self._recurrence.discard_excursion()
        if run.is_idle:
            self._debouncer.undo_updates(run.stop_latency_s)
            self._process_idle_second()
        elif run.is_unexpected_stop:
            self._is_raised_by_stop |= self.level == "normal"
            self._apply_score(ALARM_SCORE, self.is_inhibited)
            self.evidence_window = window
        else:
            self._debouncer.update_state(None)
        return window

    def update_clipping(self, running: bool | None = None, calibrating: bool = False) -> None:
        """Advance by a second in which the close microphone clips, as it does with a loud fault.

        Clipping from the first second on is not evidence: the gain is too high.
        """
        self.pattern, self.evidence_window = "clipping", None
        if running is False:
            self._process_idle_second()
        elif self._has_window:
            self._clipping_s += 1
            if self.run.state == "running" or self._clipping_s > self._config.start_grace_s:
                self._discard_stop_cause()
                self._apply_score(ALARM_SCORE, inhibit=calibrating and self.level == "normal")

    def _process_steady_window(self, window: WindowScore, calibrating: bool) -> WindowScore:
        self._clipping_s, recurrence_peak = 0, None
        if calibrating:
            self._recurrence.discard_excursion()
        else:
            is_high = window.score >= self.excursion_score
            recurrence_peak = self._recurrence.update_state(
                window, is_high, self.chunks, self.level == "alarm"
            )
            window = replace(window, score=max(window.score, self._accumulator.add_evidence(window.evidence)))
        if self.level == "normal" or window.score >= self._config.warning_score:
            self._discard_stop_cause()
        self._apply_score(window.score, self.is_inhibited)
        self.evidence_window = window
        if recurrence_peak:
            # As with accumulated evidence, the repetitions together reach the threshold.
            self.evidence_window = replace(recurrence_peak, score=max(recurrence_peak.score, ALARM_SCORE))
            self._debouncer.set_level("alarm")
            self._suppression_timer.is_on, self._suppression_timer.elapsed_s = False, 0
            self.pattern, self.is_dirty = "recurring", True
        return window

    def _discard_stop_cause(self) -> None:
        """An expected stop must no longer clear the level, also after a restart."""
        self.is_dirty |= self._is_raised_by_stop
        self._is_raised_by_stop = False

    def _process_idle_second(self) -> None:
        self._idle_s += 1
        if self._is_raised_by_stop:  # The stop is expected now, so the condition has ended.
            self._debouncer.update_state(0)
        if self.level == "normal":
            self._suppression_timer.is_on = self._is_raised_by_stop = False
        elif self._idle_s > self._config.stop_hold_s:
            self._suppression_timer.is_on = True

    def _apply_score(self, score: float, inhibit: bool) -> None:
        previous_level, self._idle_s = self.level, 0
        self._debouncer.update_state(score, inhibit, self._recurrence.is_holding)
        if self.level == "normal" or (self.level == "alarm" and previous_level != "alarm"):
            self._suppression_timer.is_on, self._suppression_timer.elapsed_s = False, 0
        elif self.is_suppressed:
            self._suppression_timer.update_state(score < self._config.warning_score)
