"""The bank data that reports show: the calibration summary and normal audio excerpts."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edge_asd.errors import EdgeAsdError
from edge_asd.store.banks import BankStore
from edge_asd.store.reference_audio import read_excerpt
from edge_asd.store.versions import Recording, Version, filter_by_kind
from edge_asd.utils.formatting import format_clock
from edge_asd_calibration.report import charts
from edge_asd_calibration.report.media import EXCERPT_S


@dataclass(frozen=True)
class CalibrationSummary:
    version: Version
    durations_s: dict[tuple[str, str | None], float]  # Keyed by (kind, label).
    outliers: list[str]
    coverage_uri: str | None
    held_out_uri: str | None


class BankView:
    """Read-only access to one machine's bank."""

    def __init__(self, state_dir: Path, machine_id: str) -> None:
        self._store = BankStore(state_dir, machine_id)

    @cached_property
    def _recordings(self) -> dict[str, Recording]:
        """Includes earlier versions, because an old event can reference a replaced recording."""
        versions = self._store.list_versions()
        return {recording.id: recording for version in versions for recording in version.recordings}

    def format_position(self, recording_id: str, start_s: float) -> str:
        source = self._recordings[recording_id].source if recording_id in self._recordings else recording_id
        return f"{source.rpartition('/')[2]} at {format_clock(start_s)}"

    def read_normal_audio(self, nearest: tuple[str, float] | None) -> np.ndarray | None:
        """Return the audio at `nearest`, a (recording ID, start_s) pair, or None if it is not stored."""
        if not nearest or nearest[0] not in self._recordings:
            return None
        audio = read_excerpt(self._store, *nearest, EXCERPT_S)
        return audio * self._recordings[nearest[0]].scale if audio is not None and len(audio) else None

    def summarize_calibration(self, fit_summary: dict[str, Any] | None = None) -> CalibrationSummary | str:
        """Return the summary, or why there is none. `fit_summary` defaults to the cached fit's."""
        try:
            version = self._store.read_current_version()
        except EdgeAsdError as error:
            return str(error)
        if not version.recordings:
            return "Not calibrated."
        fit_summary = fit_summary or self._store.read_fit_summary(version) or {}
        durations_s: dict[tuple[str, str | None], float] = defaultdict(float)
        for recording in filter_by_kind(version.recordings, "normal", "noise", "fault"):
            durations_s[recording.kind, recording.label] += recording.active_s
        outliers = [
            f"{self.format_position(segment['reference'], segment['start_s'])} "
            f"to {format_clock(segment['end_s'])}{' (left out)' if segment.get('excluded') else ''}"
            for segment in fit_summary.get("outliers", [])
        ]
        coverage, held_out_scores = fit_summary.get("coverage"), fit_summary.get("held_out")
        return CalibrationSummary(
            version,
            durations_s,
            outliers,
            charts.plot_coverage(coverage) if coverage else None,
            charts.plot_distribution(held_out_scores) if held_out_scores else None,
        )
