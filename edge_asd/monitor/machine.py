"""Turns the output of one machine's alarm pipeline into score, alarm, event and health payloads."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from edge_asd.config.schema import MachineConfig
from edge_asd.detector import Detector, WindowScore
from edge_asd.errors import ConfigError
from edge_asd.messages import Change, Health, Score
from edge_asd.models.base import Model
from edge_asd.monitor.condition import AlarmCondition
from edge_asd.monitor.diagnosis import EventDiagnoser
from edge_asd.monitor.drift import DriftDetector
from edge_asd.monitor.events import EventTracker
from edge_asd.monitor.health import Diagnostic, merge_diagnostics
from edge_asd.monitor.indicators import ConditionTracker
from edge_asd.monitor.pipeline import WARMING_UP, AlarmPipeline
from edge_asd.monitor.tag import TagTracker
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.baseline import SEGMENT_S
from edge_asd.utils.formatting import format_duration

STATE_FORMAT = 1
REPLAY_TIME_KEY = "replay_time"
"""In the saved state of a replay: the time of its last sample, at which an event left open ends."""
# After a power failure, a device without an RTC battery can only rely on the saved remaining time.
SHELVING_SAVE_INTERVAL_S = 600
_LAGGING = Diagnostic("out_of_specification", "scoring is behind capture, so the oldest audio is dropped")
_LOW_RATE = Diagnostic("out_of_specification", "the sound card delivers less than its nominal sample rate")
_STOPPED = Diagnostic("function_check", "the service is stopped")
_CALIBRATING = Diagnostic("function_check", "recording for calibration, so no new event opens")
_DRIFTED = Diagnostic(
    "maintenance_required",
    "the score has drifted from its baseline: inspect the machine, and calibrate again if it is healthy",
)


class MachineMonitor:
    def __init__(
        self, config: MachineConfig, state: dict[str, Any] | None, now: Timestamp, replay: bool = False
    ) -> None:
        state = state or {"format": STATE_FORMAT}
        if state["format"] > STATE_FORMAT:
            raise ConfigError(
                f"The alarm state of {config.id} is from a later release: its format is {state['format']}, "
                f"expected at most {STATE_FORMAT}. Upgrade edge-asd."
            )
        self.config = config
        self.events = EventTracker(config.id, config.alarm.shadow, state.get("events"), now)
        condition = AlarmCondition(
            config.alarm, self.events.level, self.events.is_suppressed, state.get("condition")
        )
        self.events.on_resolve = condition.reset_state
        self.pipeline = AlarmPipeline(config.alarm, config.channels, condition)
        self.tag = TagTracker(config.running) if config.running else None
        self.conditions = ConditionTracker(config.id, state.get("counters"))
        self._diagnoser = EventDiagnoser(config.alarm.warning_score)
        self.events.diagnose = self._diagnoser.build_fields
        self._labels = config.labels
        self.calibration_count = 0
        """The number of calibration recordings in progress."""
        self.is_lagging = self.is_rate_low = self.is_stopped = False
        self.health: Health | None = None
        self.is_dirty = False
        """The state has changed since the last `dump_state`."""
        self._last_dump_s = now.monotonic_s
        self._replay = replay
        self._drift = DriftDetector(state.get("drift"))
        self._bank_version: int | None = state.get("bank")
        self._is_provisional: bool | None = None
        self._ok_diagnostic = Diagnostic("ok", "listening")
        self._score: float | None = None
        self._last_health_inputs: object = None

    def dump_state(self, now: Timestamp) -> dict[str, Any]:
        """Return the constructor's `state`, and clear `is_dirty`. The keys are a stored format."""
        self.is_dirty, self._last_dump_s = False, now.monotonic_s
        return {
            "format": STATE_FORMAT,
            "events": self.events.dump_state(now),
            "condition": self.pipeline.alarm.dump_state(),
            "drift": self._drift.dump_state(),
            "bank": self._bank_version,
            "counters": self.conditions.counter.dump_state(),
        }

    def set_bank(self, model: Model, bank: Bank, version: int) -> None:
        false_alarms_per_week = self.config.alarm.false_alarms_per_week
        self.pipeline.set_detector(Detector(model, bank, len(self.config.channels), false_alarms_per_week))
        self._diagnoser.min_score = self.pipeline.alarm.excursion_score
        if version != self._bank_version:
            self._bank_version, self._drift, self.is_dirty = version, DriftDetector(), True
        threshold = bank.compute_threshold(false_alarms_per_week)
        self._is_provisional = bool(threshold.provisional)
        reason = "listening"
        if self._is_provisional:
            reason += (
                ", with a provisional threshold: the false-alarm budget needs "
                f"{format_duration(threshold.needed_s)} of normal audio, "
                f"and the bank has {format_duration(bank.summary['normal_s'])}"
            )
        self._ok_diagnostic = Diagnostic("ok", reason)

    def check_chunk(self, chunk: np.ndarray, now: Timestamp) -> Detector | None:
        """Check the microphones. Return the detector that must score `chunk`, or None to skip it."""
        running = self.tag.get_value(now) if self.tag else None
        detector = self.pipeline.check_chunk(chunk, now.monotonic_s, running, self.calibration_count > 0)
        if detector is None and self.pipeline.alarm.pattern == "clipping":
            self._update_event(now)
        return detector

    def process_window(self, window: WindowScore, now: Timestamp) -> Score:
        """Process a window that the last chunk completed, and return its score payload."""
        pipeline, alarm = self.pipeline, self.pipeline.alarm
        running = self.tag.get_value(now) if self.tag else None
        if processed := pipeline.process_window(window, running, calibrating=self.calibration_count > 0):
            window = processed
            self._measure_window(window, now)
            self._update_event(now)
            if pipeline.is_steady and not alarm.active and not alarm.is_inhibited:
                self.is_dirty |= self._drift.add_score(window.score)
        self._score = round(window.score, 3) if math.isfinite(window.score) else None
        return Score(
            machine=self.config.id,
            time=now.unix_s,
            score=self._score,
            alarm=self.events.alarm.active,
            off=pipeline.is_scoring and not pipeline.is_steady,
            view=None if self._score is None else window.view,
            bands_hz=() if self._score is None else window.bands_hz,
        )

    def collect_changes(self, now: Timestamp, device_diagnostics: Sequence[Diagnostic] = ()) -> list[Change]:
        """Return the payloads that changed since the last call. `device_diagnostics` affect all machines."""
        self.events.update_timers(now)
        changes: list[Change] = [*self.events.pending_messages]
        self.events.pending_messages.clear()
        is_save_due = now.monotonic_s - self._last_dump_s > SHELVING_SAVE_INTERVAL_S
        self.is_dirty |= bool(changes) or (self.events.is_shelved and is_save_due)
        diagnostics = [*self.pipeline.get_diagnostics(now.monotonic_s), *self._iter_diagnostics(now)]
        # A replay misses no audio at its start, so its initial warm-up is not reported.
        if self._replay and diagnostics == [WARMING_UP] and self.health is None:
            return [change.model_copy(update=self._labels) for change in changes]
        diagnostics = [_STOPPED] if self.is_stopped else [*diagnostics, *device_diagnostics]
        health_inputs = diagnostics or [self._ok_diagnostic], self._run_state
        if health_inputs != self._last_health_inputs:
            self._last_health_inputs = health_inputs
            status, reason = merge_diagnostics(health_inputs[0])
            self.health = Health(
                machine=self.config.id,
                time=now.unix_s,
                ok=status == "ok",
                status=status,
                reason=reason,
                state=self._run_state,
            )
            changes.append(self.health)
        return [change.model_copy(update=self._labels) for change in changes]

    def get_status(self) -> dict[str, Any]:
        is_calibrated = self.pipeline.bank is not None
        condition = self.conditions.latest if self.pipeline.is_scoring else None
        return {
            "state": self._run_state,
            "score": self._score if self.pipeline.is_scoring and self.pipeline.alarm.run.is_steady else None,
            "alarm": self.events.alarm.model_dump(mode="json"),
            "health": self.health and self.health.model_dump(mode="json"),
            "bank": self._bank_version if is_calibrated else None,
            "provisional": self._is_provisional if is_calibrated else None,
            "typical_score": self._drift.median_score,
            "condition": condition and condition.model_dump(mode="json"),
            **self._labels,
        }

    def _measure_window(self, window: WindowScore, now: Timestamp) -> None:
        """Update the condition indicators, and keep the audio that may have to describe an event."""
        pipeline, window_s = self.pipeline, math.ceil(window.end_s - window.start_s)
        if pipeline.is_steady:
            chunks = list(pipeline.alarm.chunks)[-SEGMENT_S:]
            baseline = pipeline.bank.baseline if pipeline.bank else None
            self._diagnoser.observe_window(window, chunks, baseline)
            self.conditions.add_steady_window(chunks[-window_s:], baseline)
        self.is_dirty |= self.conditions.complete_second(pipeline.alarm.run, now.unix_s)

    @property
    def _run_state(self) -> Literal["running", "off", "unknown"]:
        if self.is_stopped or not self.pipeline.is_scoring:
            return "unknown"
        return "off" if self.pipeline.alarm.run.state == "off" else "running"

    def _update_event(self, now: Timestamp) -> None:
        condition = self.pipeline.alarm
        self.events.update_level(
            condition.level,
            condition.evidence_window,
            condition.run.is_unexpected_stop and condition.evidence_window is not None,
            self.config.alarm.on_delay_s,
            now,
            condition.pattern,
            condition.is_suppressed,
        )
        self.is_dirty |= condition.is_dirty

    def _iter_diagnostics(self, now: Timestamp) -> Iterator[Diagnostic]:
        if self.is_lagging:
            yield _LAGGING
        if self.is_rate_low:
            yield _LOW_RATE
        if self.calibration_count:
            yield _CALIBRATING
        if self.tag and (problem := self.tag.get_problem(now)):
            yield Diagnostic("maintenance_required", problem)
        if self._drift.has_drifted:
            yield _DRIFTED
