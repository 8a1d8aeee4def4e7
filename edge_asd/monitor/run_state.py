"""Tracks starts and stops, and decides which windows hold only steady running time."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from edge_asd.config.schema import AlarmConfig
from edge_asd.detector import WindowScore
from edge_asd.monitor.delay import DelayTimer
from edge_asd.monitor.signatures import compute_band_powers, compute_rms

RunState = Literal["running", "starting", "off"]

# A fault that briefly matches the noise reference must not trigger the start-up grace period.
STOP_DELAY_S = 5
# A level this far below the lowest recent running level may be the onset of a stop.
DROP_DB = 3.0
_BLOCK_DROP_DB = 6.0  # The level of a short block fluctuates more.
_FLOOR_RISE_DB_PER_S = 0.02
_BLOCKS_PER_CHUNK = 16  # The last block reveals a stop at the very end of a window.
# A machine that coasts down loses at least COAST_DOWN_DB per COAST_STEP_S: 20 dB in three minutes.
COAST_STEP_S, COAST_DOWN_DB = 4, 0.5
_MIN_COAST_DEPTH_DB, _BASELINE_TIME_CONSTANT_S = 1.5, 60
# The level stops falling when it meets the background, while the machine is still audible. Each second of
# falling level therefore extends the coast-down: by 1 s after a drop, and by more if the fall is gradual.
_GRADUAL_EXTENSION_S, _MAX_EXTENSION_S = 3, 90
# A duty cycle is established by MIN_MATCHING_RUNS of the last _MAX_RUNS runs that sound like the current
# one. The grace period then ends MONITORED_RUN_S before the longest of them did.
MIN_MATCHING_RUNS, _MAX_RUNS, _MAX_RUN_DIFFERENCE_DB, MONITORED_RUN_S = 2, 4, 3.0, 10
# A start raises the close microphone's level by at least this much more than the far one's.
_MIN_CLOSE_EXCESS_DB = 3.0


class _Run(NamedTuple):
    duration_s: float
    spectrum_db: np.ndarray


class StopOnsetDetector:
    """Detects a falling level. A window matches the noise reference only once it holds no running time."""

    def __init__(self) -> None:
        self._levels_db: deque[float] = deque(maxlen=2 * COAST_STEP_S)
        self._floors_db: list[float] = []
        self._baseline_db = -math.inf
        self._since_drop_s = math.inf
        self._coast_remaining_s = 0

    def update_state(self, samples: np.ndarray, level_db: float, is_starting: bool, window_s: int) -> bool:
        """Return whether the window may hold a stop. samples, level_db: its last second, close microphone."""
        # An impulsive machine has quiet blocks while it runs, so its stop shows only in the whole second.
        block = samples[-(len(samples) // _BLOCKS_PER_CHUNK) :]
        block = block - block.sum() / len(block)
        levels_db = [level_db, 10 * math.log10(float(block @ block) / len(block) + 1e-12)]
        self._floors_db = self._floors_db or levels_db
        self._since_drop_s += 1
        for index, drop_db in enumerate((DROP_DB, _BLOCK_DROP_DB)):
            current_db, floor_db = levels_db[index], self._floors_db[index]
            if current_db < floor_db - drop_db:
                self._floors_db[index], self._since_drop_s = current_db, 0
            elif current_db > floor_db:
                rise_db = math.inf if is_starting else _FLOOR_RISE_DB_PER_S
                self._floors_db[index] = min(current_db, floor_db + rise_db)
        self._levels_db.append(level_db)
        if is_starting or len(self._levels_db) == 1:
            self._baseline_db = max(self._baseline_db, level_db)
        self._baseline_db += (level_db - self._baseline_db) / _BASELINE_TIME_CONSTANT_S
        holds_drop = self._since_drop_s <= window_s
        if self._is_coasting_down():
            extension_s = 1 if holds_drop else _GRADUAL_EXTENSION_S
            self._coast_remaining_s = min(self._coast_remaining_s + extension_s, _MAX_EXTENSION_S)
        elif self._coast_remaining_s:
            self._coast_remaining_s = self._coast_remaining_s - 1 if level_db < self._baseline_db else 0
        return holds_drop or self._coast_remaining_s > 0

    def _is_coasting_down(self) -> bool:
        levels_db = list(self._levels_db)
        if len(levels_db) < 2 * COAST_STEP_S or levels_db[-1] >= self._baseline_db:
            return False
        previous_db, current_db = fmean(levels_db[:COAST_STEP_S]), fmean(levels_db[COAST_STEP_S:])
        return current_db < min(previous_db - COAST_DOWN_DB, self._baseline_db - _MIN_COAST_DEPTH_DB)


class RunStateTracker:
    """Advances once per window. The attributes describe the last one."""

    def __init__(self, config: AlarmConfig) -> None:
        self._config = config
        # An impulse during a stop is not a start: leaving "off" takes the alarm's on delay.
        self._stop_timer = DelayTimer(STOP_DELAY_S, config.on_delay_s)
        self._onset_detector = StopOnsetDetector()
        self._runs: deque[_Run] = deque(maxlen=_MAX_RUNS)
        self._run_spectrum_db: np.ndarray | None = None
        self._run_time_s = self._since_idle_s = self._duty_cycle_grace_s = math.inf
        self._stop_onset_s = 0.0
        self._idle_levels_db: Sequence[float] = ()
        self._close_levels_db: deque[float] = deque()
        self._is_first_window = True
        self.can_detect_stop = False
        """The bank has a noise reference."""
        self.state: RunState = "running"
        self.is_idle = False
        """The running tag is false or, without one, the window matches the noise reference."""
        self.is_steady = False
        """The window holds only running time after the grace period: no start and no stop."""
        self.is_unexpected_stop = False
        """The running tag is true, but the window matches the noise reference."""
        self.stop_latency_s = 0
        """The number of windows before an idle one that may already have held the stop."""

    def update_state(
        self,
        window: WindowScore,
        running: bool | None,
        chunks: Sequence[np.ndarray],
        levels_db: Sequence[float],
    ) -> None:
        """Advance by one window.

        running: the PLC's running tag, or None if unknown.
        chunks: the window's audio. levels_db: the level of each scored channel in its last second.
        """
        window_s = math.ceil(window.end_s - window.start_s)
        self.is_idle = window.off if running is None else not running
        if running is None and not self._is_first_window:
            self._stop_timer.update_state(self.is_idle)
        else:
            self._stop_timer.is_on, self._stop_timer.elapsed_s = self.is_idle, 0
        self._is_first_window = False
        self.stop_latency_s = window_s - 1 if running is None else 0
        if self.is_idle:
            self._process_idle_window(levels_db)
            return
        self._run_time_s += 1
        self._since_idle_s += 1
        if self._run_time_s == window_s + 1:
            self._match_run(list(chunks)[-window_s:], levels_db, has_tag=running is not None)
        is_rising = self._is_level_rising(levels_db[0], window_s)
        if self._run_time_s > self._duty_cycle_grace_s and not is_rising:
            self._stop_timer.is_on, self._stop_timer.elapsed_s, self.state = False, 0, "running"
        elif self._stop_timer.is_on:
            self.state = "off"
        elif self._run_time_s > self._config.start_grace_s:
            self.state = "running"
        elif self._since_idle_s == 1 or self.state == "off":
            self.state = "starting"
        holds_start = self._since_idle_s <= window_s
        holds_stop = (
            (self.can_detect_stop or running is not None)
            and self._onset_detector.update_state(chunks[-1][:, 0], levels_db[0], holds_start, window_s)
            and window.score >= self._config.warning_score  # Otherwise the drop is a normal one.
        )
        if not holds_stop:
            self._stop_onset_s = self._run_time_s
        is_armed = self.state == "running" and not holds_start
        self.is_unexpected_stop = is_armed and window.off
        self.is_steady = is_armed and not window.off and not holds_stop

    def _process_idle_window(self, levels_db: Sequence[float]) -> None:
        if self._since_idle_s:
            self._onset_detector = StopOnsetDetector()
            if self._run_spectrum_db is not None:
                duration_s = min(self._stop_onset_s, self._run_time_s - self.stop_latency_s)
                self._runs.append(_Run(duration_s, self._run_spectrum_db))
        self._run_spectrum_db, self._since_idle_s, self._idle_levels_db = None, 0, levels_db
        self.is_steady = self.is_unexpected_stop = False
        if self._stop_timer.is_on:
            self.state, self._run_time_s, self._duty_cycle_grace_s = "off", 0, math.inf

    def _match_run(self, chunks: Sequence[np.ndarray], levels_db: Sequence[float], has_tag: bool) -> None:
        """Shorten the grace period if the machine works in short cycles. Noise during a stop does not."""
        if not has_tag and len(levels_db) == len(self._idle_levels_db) > 1:
            close_rise_db, far_rise_db = np.subtract(levels_db, self._idle_levels_db)
            if close_rise_db < far_rise_db + _MIN_CLOSE_EXCESS_DB:
                return
        powers = compute_band_powers(chunk[:, :1] for chunk in chunks[len(chunks) // 4 :])
        self._run_spectrum_db = spectrum_db = 10 * np.log10(powers.mean(axis=(0, 1, 2)))
        durations_s = [
            run.duration_s
            for run in self._runs
            if has_tag or compute_rms(run.spectrum_db - spectrum_db) <= _MAX_RUN_DIFFERENCE_DB
        ]
        if len(durations_s) >= MIN_MATCHING_RUNS:
            self._duty_cycle_grace_s = max(durations_s) - MONITORED_RUN_S

    def _is_level_rising(self, level_db: float, window_s: int) -> bool:
        self._close_levels_db.append(level_db)
        while len(self._close_levels_db) > window_s:
            self._close_levels_db.popleft()
        return self._close_levels_db[0] < level_db - DROP_DB
