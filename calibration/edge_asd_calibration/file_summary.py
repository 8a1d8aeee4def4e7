"""Aggregates the windows of one recording into scores, alarms and sensor faults."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edge_asd.api import Window
from edge_asd.messages import Pattern
from edge_asd.monitor.descriptions import CLIPPING
from edge_asd.monitor.recurrence import MAX_EXCURSION_S
from edge_asd.utils.formatting import describe_change, format_clock


@dataclass
class AlarmInterval:
    """One alarm, from the window that raised it to its last window."""

    start_s: float
    end_s: float
    peak: Window
    pattern: Pattern


@dataclass
class FileSummary:
    """The result for one recording.

    scores: one per second, NaN where the machine is off, starts or stops, or a sensor has a fault.
    off_flags: parallel to `scores`, 1 where the machine is off.
    peak: the window with the highest score, or None if all scores are NaN.
    sensor_faults: the offset in seconds of the first occurrence, keyed by the fault's description.
    """

    path: Path
    duration_s: float = 0
    scores: "array[float]" = field(default_factory=lambda: array("f"))
    off_flags: bytearray = field(default_factory=bytearray)
    peak: Window | None = None
    alarms: list[AlarmInterval] = field(default_factory=list)
    sensor_faults: dict[str, float] = field(default_factory=dict)
    _recent_windows: deque[Window] = field(default_factory=lambda: deque(maxlen=MAX_EXCURSION_S))
    _alarm_active: bool = False
    _has_running_window: bool = False

    def add_window(self, window: Window) -> None:
        has_score = window.steady
        self.duration_s = window.end_s
        self.scores.append(window.score if has_score else np.nan)
        self.off_flags.append(bool(window.off))
        self._has_running_window |= window.scored and not window.off
        if window.sensor_fault:
            self.sensor_faults.setdefault(window.sensor_fault, window.end_s)
        if has_score:
            self.peak = _select_higher(self.peak, window)
            self._recent_windows.append(window)
        if window.alarm and not self._alarm_active:
            peak = max(self._recent_windows, key=lambda recent: recent.score, default=window)
            self.alarms.append(AlarmInterval(window.end_s, window.end_s, peak, window.pattern))
        if window.alarm:
            alarm = self.alarms[-1]
            alarm.end_s = window.end_s
            if has_score:
                alarm.peak = _select_higher(alarm.peak, window)
        self._alarm_active = window.alarm

    @property
    def median_score(self) -> float | None:
        return float(np.nanmedian(self.scores)) if self.peak else None

    @property
    def exceeds_threshold(self) -> bool:
        return self.peak is not None and (self.peak.score >= 1 or bool(self.alarms))

    @property
    def description(self) -> str:
        """The text of the RESULT column."""
        faults = [
            f"sensor fault at {format_clock(start_s)}: {fault}"
            for fault, start_s in self.sensor_faults.items()
        ]
        condition = self._describe_condition()
        return "; ".join([*faults, f"otherwise {condition}" if faults and not self.alarms else condition])

    def _describe_condition(self) -> str:
        if self.alarms:
            first = self.alarms[0]
            count_text = f"{len(self.alarms)} alarms, the first" if len(self.alarms) > 1 else "alarm"
            peak, prefix = first.peak, f"{count_text} at {format_clock(first.start_s)}"
            if first.pattern == "clipping":
                return f"{prefix}: {CLIPPING}"
            prefix += ", recurring" * (first.pattern == "recurring")
        elif self.peak is None:
            return "machine off, starting or stopping" if self._has_running_window else "machine off"
        elif self.exceeds_threshold:
            peak, prefix = self.peak, f"high at {format_clock(self.peak.start_s)}, too briefly to alarm"
        else:
            return "normal"
        return f"{prefix}: {describe_change(peak.view, peak.bands_hz, peak.resembles)}"


def _select_higher(first: Window | None, second: Window) -> Window:
    return first if first and first.score >= second.score else second
