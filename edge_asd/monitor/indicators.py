"""Condition indicators in physical units, and the counters of running time and starts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edge_asd.audio.analysis import OCTAVE_EDGES_HZ, compute_fine_spectrum, convert_to_db, sum_bands
from edge_asd.audio.hops import HOP_SAMPLES
from edge_asd.messages import BAND_FIELDS, CONDITION_INTERVAL_S, Condition
from edge_asd.monitor.run_state import RunStateTracker
from edge_asd.scoring.baseline import SEGMENT_S, SpectrumBaseline


class RunCounter:
    def __init__(self, state: dict[str, Any] | None) -> None:
        state = state or {}
        self.running_s: int = state.get("running_s", 0)
        self.start_count: int = state.get("starts", 0)
        self._is_running: bool = state.get("is_running", True)
        # Negative after a stop: a run overlaps more windows than it has seconds.
        self._uncounted_s = 0

    def dump_state(self) -> dict[str, Any]:
        """Return the constructor's `state`. Its keys are a stored format."""
        return {"running_s": self.running_s, "starts": self.start_count, "is_running": self._is_running}

    def count_second(self, run: RunStateTracker) -> None:
        """Sound during a stop counts only once `run` confirms that it is a start."""
        if run.is_idle:
            self._uncounted_s = -run.stop_latency_s if run.state == "off" else self._uncounted_s
        else:
            self._uncounted_s += 1
        is_running = run.state != "off"
        self.start_count += is_running and not self._is_running
        self._is_running = is_running
        if is_running and self._uncounted_s > 0:
            self.running_s += self._uncounted_s
            self._uncounted_s = 0


class IndicatorAccumulator:
    """Each segment is compared with its own operating point, so that a change of mode reads 0 dB."""

    def __init__(self) -> None:
        # Measuring a whole segment at once costs a third less than measuring each second.
        self._segment, self._segment_s = np.empty((SEGMENT_S, HOP_SAMPLES), np.float32), 0
        self._baseline: SpectrumBaseline | None = None
        self._reset_interval()

    def add_chunk(self, chunk: np.ndarray, baseline: SpectrumBaseline) -> None:
        """chunk: float32 (HOP_SAMPLES,), one second of steady running."""
        if baseline is not self._baseline or self._segment_s == SEGMENT_S:
            self._flush_segment()
            self._baseline = baseline
        self._segment[self._segment_s] = chunk
        self._segment_s += 1

    def collect_fields(self) -> dict[str, Any]:
        """Return the indicator fields of `Condition` for the chunks since the last call."""
        self._flush_segment()
        if not (measured_s := self._measured_s):
            return {}
        power, normal_power = self._power, self._normal_power
        values = {
            "level_dbfs": convert_to_db(power.sum() / measured_s),
            "level_db": convert_to_db(power.sum() / normal_power.sum()),
            **dict(zip(BAND_FIELDS.values(), convert_to_db(power / normal_power), strict=True)),
            "crest_factor": self._crest_factor_sum / measured_s,
            "kurtosis": self._kurtosis_sum / measured_s,
        }
        self._reset_interval()
        return {"measured_s": measured_s} | {name: round(float(value), 2) for name, value in values.items()}

    def _reset_interval(self) -> None:
        self._measured_s, self._crest_factor_sum, self._kurtosis_sum = 0, 0.0, 0.0
        self._power, self._normal_power = np.zeros((2, len(BAND_FIELDS)))

    def _flush_segment(self) -> None:
        seconds, self._segment_s = self._segment[: self._segment_s], 0
        if not (len(seconds) and self._baseline):
            return
        seconds -= seconds.mean(axis=1, keepdims=True)
        mean_power = compute_fine_spectrum(seconds.ravel())
        self._power += len(seconds) * sum_bands(mean_power, OCTAVE_EDGES_HZ)
        self._normal_power += len(seconds) * self._baseline.find_operating_point(mean_power).octave_power
        # Normalize first: the fourth power of quiet audio underflows in float32.
        power = np.square(seconds, out=seconds)
        power *= 1 / np.maximum(power.mean(axis=1, keepdims=True), np.finfo(np.float32).tiny)
        self._crest_factor_sum += float(np.sqrt(power.max(axis=1)).sum())
        self._kurtosis_sum += float(np.vdot(power, power)) / HOP_SAMPLES
        self._measured_s += len(seconds)


class ConditionTracker:
    """Produces one `Condition` for every CONDITION_INTERVAL_S of scored audio."""

    def __init__(self, machine_id: str, state: dict[str, Any] | None) -> None:
        self._machine_id = machine_id
        self.counter, self._accumulator = RunCounter(state), IndicatorAccumulator()
        self._elapsed_s = 0
        self.latest: Condition | None = None
        self._is_pending = False

    def add_steady_window(self, chunks: Sequence[np.ndarray], baseline: SpectrumBaseline | None) -> None:
        """Measure the middle second of a window, which is farthest from an undetected start or stop."""
        if baseline and chunks:
            self._accumulator.add_chunk(chunks[len(chunks) // 2][:, 0], baseline)

    def complete_second(self, run: RunStateTracker, unix_s: float) -> bool:
        """Return True if this second ends an interval, and so replaces `latest`."""
        self.counter.count_second(run)
        self._elapsed_s += 1
        if self._elapsed_s % CONDITION_INTERVAL_S:
            return False
        self.latest = Condition(
            machine=self._machine_id,
            time=unix_s,
            run_hours=round(self.counter.running_s / 3600, 4),
            starts=self.counter.start_count,
            **self._accumulator.collect_fields(),
        )
        self._is_pending = True
        return True

    def pop_payload(self) -> Condition | None:
        """Return `latest` once."""
        is_pending, self._is_pending = self._is_pending, False
        return self.latest if is_pending else None
