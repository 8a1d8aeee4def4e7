"""Detects a short anomaly that keeps returning, although no single occurrence outlasts the on delay."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from edge_asd.detector import WindowScore
from edge_asd.monitor.signatures import compute_band_powers, compute_rms

# All durations are in steady running time.
HORIZON_S = 900
MAX_EXCURSION_S = 30  # Of high scores. The on delay detects a longer anomaly.
# Matching excursions that open an event. With one microphone, a door that slams repeatedly differs from a
# knock only by its irregular timing, so irregular excursions of unknown origin need the larger count.
MIN_COUNT, MIN_IRREGULAR_COUNT = 4, 6
_MAX_INTERVAL_DEVIATION = 0.2
_MIN_MATCH_FRACTION = 0.6
# The event stays open for this multiple of the longest interval, which tolerates one missed occurrence.
_HOLD_INTERVALS = 2.5
# Repetition is evidence too, so an excursion needs no alarm score: only a margin above the calibration's.
_MIN_EXCURSION_SCORE, _CALIBRATION_QUANTILE, _CALIBRATION_MARGIN = 0.4, 0.99, 0.2
# Two signatures match if they point the same way, and differ little apart from a gain. The spectrum of
# an impulse of 20 ms varies by 2 to 3 dB from one to the next; unrelated noises differ by 5 dB.
_MIN_SIGNATURE_DB, _MIN_COSINE = 1.0, 0.6
_MAX_DIFFERENCE_DB, _MAX_IMPULSE_DIFFERENCE_DB = 2.2, 3.2
_MIN_IMPULSE_CREST_DB = 10.0
# Relative to each microphone's preceding level, ambient noise rises more at the far microphone, and the
# machine's own sound more at the close one. The comparison is independent of their gains.
_ORIGIN_MARGIN_DB = 3.0
_MAX_EXCURSIONS = 64


class Excursion(NamedTuple):
    """A completed run of high scores. The fields are a stored format."""

    start_s: int
    signature_db: list[float]
    """The change of each band at the close microphone, in the seconds that deviate most."""
    is_impulsive: bool
    is_local: bool
    """The far microphone confirms that the source is at the close one."""


@dataclass
class _OpenExcursion:
    start_s: int
    peak: WindowScore
    chunks: list[np.ndarray] = field(repr=False)
    """The audio of the preceding window, followed by one chunk per window of the excursion."""
    window_count: int = 1


def compute_excursion_score(held_out_scores: np.ndarray, warning_score: float) -> float:
    """Return the score that starts an excursion. Recurring sounds of the healthy machine stay below it."""
    score = float(np.quantile(held_out_scores, _CALIBRATION_QUANTILE)) + _CALIBRATION_MARGIN
    return min(max(score, _MIN_EXCURSION_SCORE), warning_score)


class RecurrenceDetector:
    """Compares each excursion of the score with the earlier ones, across stops and gaps."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {}
        self._time_s: int = state.get("time_s", 0)
        self._hold_until_s: int = state.get("hold_until_s", 0)
        self._excursions = deque((Excursion(*row) for row in state.get("excursions", ())), _MAX_EXCURSIONS)
        self._open: _OpenExcursion | None = None
        self._follows_normal = False

    @property
    def is_holding(self) -> bool:
        """The anomaly is expected to return, so the event must not clear."""
        return self._time_s < self._hold_until_s

    def dump_state(self) -> dict[str, Any]:
        """Return the constructor's `state`. Its keys are a stored format."""
        excursions = [list(excursion) for excursion in self._excursions]
        return {"time_s": self._time_s, "hold_until_s": self._hold_until_s, "excursions": excursions}

    def discard_excursion(self) -> None:
        """Discard the excursion in progress: the next window is not contiguous with the last one."""
        self._open, self._follows_normal = None, False

    def update_state(
        self, window: WindowScore, is_high: bool, chunks: Sequence[np.ndarray], is_alarm: bool
    ) -> WindowScore | None:
        """Advance by one steady window. If it ends a recurrence, return that excursion's highest window.

        is_high: the score is at or above the excursion score.
        chunks: the audio of the window and of the second before it, in the channels that are scored.
        is_alarm: the alarm is raised, so a single repetition suffices to keep it.
        """
        self._time_s += 1
        follows_normal, self._follows_normal = self._follows_normal, not is_high
        if not (excursion := self._open):
            if is_high and follows_normal:
                self._open = _OpenExcursion(self._time_s, window, list(chunks))
            return None
        excursion.chunks.append(chunks[-1])
        excursion.window_count += 1
        if is_high:
            excursion.peak = max(excursion.peak, window, key=lambda candidate: candidate.score)
            if excursion.window_count > MAX_EXCURSION_S:
                self._open = None
            return None
        # An anomaly stays in the windows for their whole length, even if their score dips.
        if excursion.window_count <= window.end_s - window.start_s:
            return None
        self._open = None
        if not (completed := _describe_excursion(excursion)):
            return None
        return excursion.peak if self._add_excursion(completed, is_alarm) else None

    def _add_excursion(self, excursion: Excursion, is_alarm: bool) -> bool:
        """Store `excursion`, and return whether it is a recurrence."""
        while self._excursions and self._excursions[0].start_s < self._time_s - HORIZON_S:
            self._excursions.popleft()
        self._excursions.append(excursion)
        matches = [other for other in self._excursions if _is_match(excursion, other)]
        if not ((is_alarm and len(matches) > 1) or self._is_recurrence(matches)):
            return False
        hold_s = min(round(_HOLD_INTERVALS * max(_get_intervals_s(matches[-MIN_COUNT:]))), HORIZON_S)
        self._hold_until_s = max(self._hold_until_s, self._time_s + hold_s)
        return True

    def _is_recurrence(self, matches: list[Excursion]) -> bool:
        latest = matches[-MIN_COUNT:]
        if len(latest) < MIN_COUNT or not all(_is_match(*pair) for pair in combinations(latest, 2)):
            return False
        if not _is_regular(_get_intervals_s(latest)) and not all(match.is_local for match in latest):
            latest = matches[-MIN_IRREGULAR_COUNT:]
            if len(latest) < MIN_IRREGULAR_COUNT:
                return False
        # Among many unrelated noises, a few match by chance.
        return len(latest) >= _MIN_MATCH_FRACTION * sum(
            other.start_s >= latest[0].start_s for other in self._excursions
        )


def _get_intervals_s(excursions: Sequence[Excursion]) -> list[int]:
    return [later.start_s - earlier.start_s for earlier, later in pairwise(excursions)]


def _is_regular(intervals_s: list[int]) -> bool:
    """Whether the intervals are equal. The longest may be twice as long, if an occurrence was missed."""
    periods = np.sort(intervals_s) / max(1, np.median(intervals_s))
    periods[-1] /= 2 if periods[-1] > 1.5 else 1
    return bool(np.abs(periods - 1).max() <= _MAX_INTERVAL_DEVIATION)


def _is_match(first: Excursion, second: Excursion) -> bool:
    first_db, second_db = np.array(first.signature_db), np.array(second.signature_db)
    is_impulse = first.is_impulsive and second.is_impulsive
    return bool(
        (first_db * second_db).mean() >= _MIN_COSINE * compute_rms(first_db) * compute_rms(second_db)
        and (first_db - second_db).std() <= (_MAX_IMPULSE_DIFFERENCE_DB if is_impulse else _MAX_DIFFERENCE_DB)
    )


def _describe_excursion(excursion: _OpenExcursion) -> Excursion | None:
    """Return None if no second stands out, or the far microphone shows that the source is ambient noise."""
    frame_powers = compute_band_powers(excursion.chunks)
    powers = frame_powers.mean(axis=2)
    reference = np.median(powers, axis=0)
    deviations = np.square(np.log(powers[:, 0] / reference[0])).mean(axis=1)
    (seconds,) = np.nonzero(deviations >= deviations.max() / 3)
    ratios = powers[seconds].mean(axis=0) / reference
    signature_db = 10 * np.log10(ratios[0], dtype=float)
    rises_db = 10 * np.log10(np.maximum(ratios, 1).mean(axis=1))
    far_excess_db = float(rises_db[-1] - rises_db[0])
    if compute_rms(signature_db) < _MIN_SIGNATURE_DB or far_excess_db > _ORIGIN_MARGIN_DB:
        return None
    envelope = (frame_powers[seconds, 0] / reference[0]).mean(axis=2)
    return Excursion(
        start_s=excursion.start_s + excursion.window_count - len(powers) + int(seconds[0]),
        signature_db=signature_db.round(1).tolist(),
        is_impulsive=10 * math.log10(envelope.max() / envelope.mean()) >= _MIN_IMPULSE_CREST_DB,
        is_local=far_excess_db < -_ORIGIN_MARGIN_DB,
    )
