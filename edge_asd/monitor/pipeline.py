"""The only path from audio to an alarm level, shared by the daemon, `score` and `api.Listener`."""

import copy
import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from edge_asd.audio.hops import HOP_SAMPLES
from edge_asd.config.schema import AlarmConfig
from edge_asd.detector import Detector, WindowScore
from edge_asd.monitor.alarm import ALARM_SCORE
from edge_asd.monitor.condition import AlarmCondition
from edge_asd.monitor.dropouts import DropoutTracker
from edge_asd.monitor.health import Diagnostic
from edge_asd.monitor.microphones import CLOSE_CHANNEL, FAR_CHANNEL, MicrophoneFault, MicrophoneMonitor
from edge_asd.monitor.recurrence import compute_excursion_score
from edge_asd.scoring.bank import Bank

WARMING_UP = Diagnostic("function_check", "waiting for the first window of audio")


class AlarmPipeline:
    """Microphone checks, detector and alarm condition for one audio stream.

    For every 1 s chunk, call `check_chunk`, push the chunk to the detector that it returns, and pass the
    resulting windows to `process_window`. The caller runs the detector so that it can batch inference,
    across machines or with `LookaheadScorer`, and run it outside a lock.
    """

    def __init__(
        self, config: AlarmConfig, card_channels: Sequence[int], alarm: AlarmCondition | None = None
    ) -> None:
        """card_channels: the channel numbers of the close and far microphones, as messages name them."""
        self._config, self._card_channels = config, card_channels
        self._microphones = MicrophoneMonitor(len(card_channels))
        self._prototype: Detector | None = None
        self._no_bank = Diagnostic("function_check", "loading the model")
        self._dropouts = DropoutTracker()
        self._is_contiguous = False
        self._is_score_nan = self._has_current_window = False
        self._is_duplicate_verified = False
        self._capture_error: str | None = None
        self.alarm = alarm or AlarmCondition(config)
        self.detector: Detector | None = None
        """The detector of the current gapless segment."""
        self.is_scoring = False
        """A valid window has been processed since the last outage."""

    @property
    def is_steady(self) -> bool:
        """The last chunk completed a valid window that holds only running time: no start and no stop."""
        return self.is_scoring and self._has_current_window and self.alarm.run.is_steady

    @property
    def bank(self) -> Bank | None:
        return self._prototype.bank if self._prototype else None

    @property
    def sensor_fault(self) -> MicrophoneFault | None:
        """The fault that affects the last chunk. That of the close microphone takes precedence."""
        return self._microphones.blocking_fault or self._microphones.faults.get(FAR_CHANNEL)

    def set_detector(self, prototype: Detector) -> None:
        """Score with copies of `prototype`, which is never modified and so can be shared."""
        self._prototype, self.detector = prototype, None
        self.alarm.run.can_detect_stop = prototype.bank.stop_detector is not None
        held_out_scores = prototype.bank.get_scorer(prototype.channels).held_out_scores[0]
        self.alarm.excursion_score = compute_excursion_score(
            prototype.threshold.normalize_scores(held_out_scores), self._config.warning_score
        )
        self.alarm.restart_delays()

    def clear_detector(self, reason: str) -> None:
        self._prototype, self.detector, self._no_bank = None, None, Diagnostic("failure", reason)
        self.is_scoring = False

    def report_capture_error(self, reason: str) -> None:
        self.end_segment()
        self._microphones = MicrophoneMonitor(len(self._card_channels))
        self._capture_error, self.is_scoring = reason, False

    def report_dropout(self, monotonic_s: float, fault: MicrophoneFault | None = None) -> None:
        """End the segment because audio was lost, and count the gap for the diagnostics."""
        if self._is_contiguous:
            cause = fault.format_description(self._card_channels[fault.channel]) if fault else None
            self._dropouts.record_dropout(monotonic_s, cause, was_detecting=self.detector is not None)
            self.is_scoring &= not self._dropouts.prevents_scoring
        self.end_segment()

    def end_segment(self) -> None:
        """Discard the partial window: a discontinuity contains a click that would score as an anomaly."""
        self.detector, self._is_contiguous = None, False

    def check_chunk(
        self, chunk: np.ndarray, monotonic_s: float, running: bool | None = None, calibrating: bool = False
    ) -> Detector | None:
        """Check the microphones. Return the detector that must score `chunk`, or None to skip it.

        chunk: float32, (HOP_SAMPLES, channels), close microphone first.
        running, calibrating: as for `process_window`.
        """
        self._capture_error, self._has_current_window = None, False
        self._microphones.check_chunk(chunk, self.bank)
        if not self._microphones.is_usable:
            self.report_dropout(monotonic_s, self._microphones.blocking_fault)
            self.is_scoring &= CLOSE_CHANNEL not in self._microphones.faults
            if (
                self._prototype
                and (fault := self._microphones.faults.get(CLOSE_CHANNEL))
                and fault.kind == "clipping"
            ):
                self.alarm.update_clipping(running, calibrating)
            return None
        self._is_contiguous = True
        if (prototype := self._prototype) is None:
            return None
        channel_count = min(chunk.shape[1] - len(self._microphones.faults), prototype.channels)
        if self.detector is None or self.detector.channels != channel_count:
            self.detector = self._create_detector(prototype, channel_count)
            self.alarm.start_segment(prototype.model.window_s)
        self.alarm.push_chunk(chunk[:, :channel_count])
        return self.detector

    def process_window(
        self, window: WindowScore, running: bool | None = None, calibrating: bool = False
    ) -> WindowScore | None:
        """Update `alarm` with a window that the last chunk completed.

        Return the window with its score raised to that of the accumulated evidence, or None if it is invalid.

        running: the PLC's running tag, or None if unknown.
        calibrating: keep the level from leaving "normal".
        """
        self._dropouts.record_window()
        was_scoring = self.is_scoring
        self.is_scoring = self._validate_score(window.score)
        if not self.is_scoring:
            return None
        if not was_scoring:
            self.alarm.restart_delays()
        levels_db = self._microphones.levels_dbfs[: self.detector.channels if self.detector else None]
        self._has_current_window = True
        return self.alarm.update_window(window, levels_db, running, calibrating)

    def describe_fault(self, fault: MicrophoneFault) -> Diagnostic:
        description = fault.format_description(self._card_channels[fault.channel])
        if (
            fault.channel == CLOSE_CHANNEL
            or CLOSE_CHANNEL in self._microphones.faults
            or (self._is_duplicated and not self._is_duplicate_verified)
        ):
            return Diagnostic("failure", description)
        return Diagnostic("maintenance_required", f"{description}, so only the close one is scored")

    def get_diagnostics(self, monotonic_s: float) -> list[Diagnostic]:
        diagnostics = list(self._iter_problems(monotonic_s))
        statuses = {diagnostic.status for diagnostic in diagnostics}
        if not self.is_scoring and statuses.isdisjoint(("failure", "function_check")):
            diagnostics.append(WARMING_UP)
        return diagnostics

    @property
    def _is_duplicated(self) -> bool:
        far_fault = self._microphones.faults.get(FAR_CHANNEL)
        return far_fault is not None and far_fault.kind == "duplicate"

    def _create_detector(self, prototype: Detector, channel_count: int) -> Detector:
        if channel_count != prototype.channels:
            false_alarms_per_week = self._config.false_alarms_per_week
            return Detector(prototype.model, prototype.bank, channel_count, false_alarms_per_week)
        detector = copy.copy(prototype)  # Cheaper than fitting the threshold again.
        detector.reset_state()
        return detector

    def _validate_score(self, score: float) -> bool:
        self._is_score_nan = not math.isfinite(score)
        if self._is_score_nan:
            self.detector = None  # A streaming model would keep the NaN in its state indefinitely.
            return False
        # Two identical channels may both be the far microphone, until a normal score shows otherwise.
        is_duplicated = self._is_duplicated
        self._is_duplicate_verified = is_duplicated and (self._is_duplicate_verified or score < ALARM_SCORE)
        return self._is_duplicate_verified or not is_duplicated

    def _iter_problems(self, monotonic_s: float) -> Iterator[Diagnostic]:
        if self._capture_error:
            yield Diagnostic("failure", self._capture_error)
        for _, fault in sorted(self._microphones.faults.items()):
            yield self.describe_fault(fault)
        if self._prototype is None:
            yield self._no_bank
        elif self._is_score_nan:
            yield Diagnostic("failure", "the model gives NaN instead of a score")
        if diagnostic := self._dropouts.get_diagnostic(monotonic_s):
            yield diagnostic


class LookaheadScorer:
    """Scores all buffered audio in one batch, which is much faster, and returns its windows chunk by chunk.

    The result equals chunk-wise scoring, because a detector is causal and the pipeline replaces it
    whenever a chunk is skipped.
    """

    def __init__(self) -> None:
        self._detector: Detector | None = None
        self._windows: deque[WindowScore] = deque()
        self._scored_s = 0
        self.segment_s = 0
        """The number of chunks passed with the current detector."""

    def score_chunk(self, detector: Detector, buffered: np.ndarray) -> list[WindowScore]:
        """Return the windows that the first chunk of `buffered` completes.

        buffered: float32, (k * HOP_SAMPLES, channels): the current chunk and those that will follow it.
        """
        if detector is not self._detector:
            self._detector, self._windows, self._scored_s, self.segment_s = detector, deque(), 0, 0
        if self.segment_s == self._scored_s:
            self._windows.extend(detector.push_block(buffered))
            self._scored_s += len(buffered) // HOP_SAMPLES
        self.segment_s += 1
        completed = []
        while self._windows and self._windows[0].end_s <= self.segment_s:
            completed.append(self._windows.popleft())
        return completed
