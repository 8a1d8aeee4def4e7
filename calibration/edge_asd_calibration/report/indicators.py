"""The condition indicators of one machine in the history report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge_asd.messages import BAND_FIELDS
from edge_asd.store.conditions import CONDITION_RESOLUTIONS_S, ConditionPoint
from edge_asd.store.history import History
from edge_asd.utils.formatting import Span
from edge_asd_calibration.report import charts, timeline

_MAX_POINTS = 300
_BAND_COLORS = ("#5e3c99", "#3b6fd4", "#22a7c4", "#2e9e6b", "#9bb52a", "#e6b000", "#ef7b1a", "#d6336c")
BAND_LABELS = {
    field: f"{center_hz} Hz" if center_hz < 1000 else f"{center_hz // 1000} kHz"
    for center_hz, field in BAND_FIELDS.items()
}
# Field of Condition: (legend label, colour). The last line of a chart is drawn on top, and bold.
LEVEL_LINES = {
    **{
        field: (label, color) for (field, label), color in zip(BAND_LABELS.items(), _BAND_COLORS, strict=True)
    },
    "level_db": ("overall", "#1c2128"),
}
SHAPE_LINES = {"crest_factor": ("crest factor", "#ef7b1a"), "kurtosis": ("kurtosis", charts.BLUE)}


@dataclass(frozen=True)
class IndicatorSection:
    """counters: the values at the end of the period. latest: the last interval with running time."""

    counters: dict[str, Any]
    latest: ConditionPoint | None
    level_chart: charts.ResponsiveChart | None = None
    shape_chart: charts.ResponsiveChart | None = None


def read_indicators(history: History, machine_id: str, period: Span, max_points: int) -> list[ConditionPoint]:
    """Return about `max_points` or fewer intervals, each a whole number of stored rows."""
    start, end = period
    finest_s, coarsest_s = CONDITION_RESOLUTIONS_S
    min_step_s = max(finest_s, (end - start) / max_points)
    unit_s = coarsest_s if min_step_s > coarsest_s else finest_s
    return history.get_condition_trend(machine_id, start, end, int(np.ceil(min_step_s / unit_s)) * unit_s)


def build_indicator_section(
    history: History, machine_id: str, period: Span, repair_times: Sequence[float]
) -> IndicatorSection | None:
    if not (points := read_indicators(history, machine_id, period, _MAX_POINTS)):
        return None
    if not (measured := [point for point in points if point.values["measured_s"]]):
        return IndicatorSection(points[-1].values, None)

    def plot_lines(lines: dict[str, tuple[str, str]], label: str, min_limits: Span) -> charts.ResponsiveChart:
        rows = [(point.time, point.span_s, [point.values[field] for field in lines]) for point in measured]
        edges_s, values = timeline.build_steps(period, rows, len(lines))
        colors = [color for _, color in lines.values()]
        return charts.plot_indicators(edges_s, values, colors, label, min_limits, repair_times)

    level_chart = plot_lines(LEVEL_LINES, "dB against calibration", (-3, 3))
    return IndicatorSection(
        points[-1].values, measured[-1], level_chart, plot_lines(SHAPE_LINES, "ratio", (1, 6))
    )
