"""Converts stored history to the time spans of a trend chart."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from edge_asd.messages import Event, Health
from edge_asd.store.history import TrendPoint
from edge_asd.utils.formatting import Span, merge_spans
from edge_asd_calibration.report.charts import Trend

# A device without an RTC battery stores some rows in 1970. A shared axis would make the rest illegible.
_PERIOD_GAP_S = 366 * 86_400
_TIME_STEP_COUNT = 1000


def find_periods(
    points: Sequence[TrendPoint],
    events: Sequence[Event],
    health_changes: Sequence[Health],
    since: float | None,
    repair_times: Sequence[float],
) -> list[Span]:
    """Return the periods with history, split at gaps longer than _PERIOD_GAP_S. Usually there is one."""
    times = [*(change.time for change in health_changes), *(event.start for event in events), *repair_times]
    spans = [(time, time + 1) for time in times if since is None or time >= since]
    return merge_spans([*spans, *map(_get_span, points)], _PERIOD_GAP_S)


def build_steps(
    period: Span, rows: Iterable[tuple[float, int, Sequence[float | None]]], series_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Convert rows (time, span_s, values) to edges (n + 1,) and values (series_count, n), NaN in gaps."""
    edges_s, gap = [period[0]], [None] * series_count
    step_values: list[Sequence[float | None]] = []
    for time, span_s, values in rows:
        if time > edges_s[-1]:
            edges_s.append(time)
            step_values.append(gap)
        edges_s.append(max(edges_s[-1], time + span_s))
        step_values.append(values)
    return np.array([*edges_s, max(period[1], edges_s[-1])]), np.array([*step_values, gap], float).T


def build_trend(
    period: Span,
    points: Sequence[TrendPoint],
    events: Sequence[Event],
    health_changes: Sequence[Health],
    repair_times: Sequence[float] = (),
) -> Trend:
    start, end = period[0], max(period[1], period[0] + 60)
    points = [point for point in points if start <= point.time < end]
    resolution_s = (end - start) / _TIME_STEP_COUNT

    def clip_and_merge(spans: Iterable[Span]) -> list[Span]:
        clipped = ((max(low, start), min(high, end)) for low, high in spans if high >= start and low <= end)
        return merge_spans(clipped, resolution_s)

    rows = [(point.time, point.span_s, (point.mean, point.peak)) for point in points]
    edges_s, (mean, peak) = build_steps((start, end), rows, 2)

    event_spans: dict[str, list[Span]] = {"test": [], "warning": [], "alarm": []}
    for event in events:
        level = "test" if event.test else "alarm" if event.level == "alarm" else "warning"
        event_spans[level].append((event.start, event.end or end))
    # "ok" is derived from the scores, because a power loss stores no health change.
    health_spans = defaultdict(list, ok=list(map(_get_span, points)))
    for change, end_time in pair_with_end_times(health_changes, end):
        if change.status != "ok":
            health_spans[change.status].append((change.time, end_time))
    return Trend(
        edges_s,
        mean,
        peak,
        clip_and_merge(_get_span(point) for point in points if point.off_fraction > 0.5),
        {level: clip_and_merge(spans) for level, spans in event_spans.items()},
        {status: clip_and_merge(health_spans[status]) for status in sorted(health_spans, key=_get_z_order)},
        repair_times,
    )


def pair_with_end_times(health_changes: Sequence[Health], end: float) -> list[tuple[Health, float]]:
    """Pair every change with the time of its successor, and the last change with `end`."""
    pairs = [(change, successor.time) for change, successor in pairwise(health_changes)]
    pairs += [(change, end) for change in health_changes[-1:]]
    return [
        (change, end_time if 0 <= end_time - change.time < _PERIOD_GAP_S else change.time)
        for change, end_time in pairs
    ]


def _get_span(point: TrendPoint) -> Span:
    return point.time, point.time + point.span_s


def _get_z_order(status: str) -> int:
    """Failures are drawn last, so that adjacent spans do not cover a short one."""
    return {"ok": 0, "failure": 2}.get(status, 1)
