"""Supplies the description of an event, from the audio of its latest anomalous window."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edge_asd.detector import WindowScore
from edge_asd.monitor.descriptions import format_description
from edge_asd.scoring.baseline import MIN_SEGMENT_S, SEGMENT_S, SpectrumBaseline
from edge_asd.scoring.diagnosis import diagnose_audio
from edge_asd.utils.formatting import describe_change

# An analysis takes about 10 ms. It is repeated for new audio, or when the score has risen by this factor.
_MIN_SCORE_RATIO = 1.25
_MAX_EXCURSION_S = 2 * SEGMENT_S


class EventDiagnoser:
    """While the audio is normal, this only counts windows."""

    def __init__(self, min_score: float) -> None:
        self.min_score = min_score
        """The score from which a window is anomalous."""
        self._snapshot: tuple[WindowScore, tuple[np.ndarray, ...], SpectrumBaseline | None] | None = None
        self._fields: dict[str, Any] = {}
        self._window_count = self._snapshot_index = 0
        self._analyzed_index, self._analyzed_score, self._peak_score = -math.inf, 0.0, -math.inf

    def observe_window(
        self, window: WindowScore, chunks: Sequence[np.ndarray], baseline: SpectrumBaseline | None
    ) -> None:
        """Keep the audio of a steady `window` if it is anomalous. chunks: the seconds that end with it."""
        self._window_count += 1
        if window.score < self.min_score:
            self._peak_score = -math.inf
            return
        # The latest window holds the most of a new fault, unless the score shows that it is only the end
        # of a short excursion.
        if self._window_count - self._snapshot_index > _MAX_EXCURSION_S:
            self._peak_score = -math.inf
        self._peak_score = max(self._peak_score, window.score)
        if window.score * _MIN_SCORE_RATIO >= self._peak_score:
            self._snapshot, self._snapshot_index = (window, tuple(chunks), baseline), self._window_count

    def build_fields(self) -> dict[str, Any]:
        """Return the `Event` fields description, findings and level_change_db, or {} without a snapshot."""
        if not self._snapshot:
            return {}
        window, chunks, baseline = self._snapshot
        is_recent = self._snapshot_index - self._analyzed_index < SEGMENT_S
        if is_recent and window.score < _MIN_SCORE_RATIO * self._analyzed_score:
            return self._fields
        self._analyzed_index, self._analyzed_score = self._snapshot_index, window.score
        findings, level_change_db = (
            diagnose_audio(np.concatenate(chunks), baseline)
            if baseline and len(chunks) >= MIN_SEGMENT_S
            else ((), None)
        )
        default = describe_change(window.view, window.bands_hz)
        description = format_description(findings, level_change_db, default)
        self._fields = {"description": description, "findings": findings, "level_change_db": level_change_db}
        return self._fields
