"""One machine's history in columns, for a chart. All times are Unix seconds."""

from collections.abc import Iterable

from pydantic import BaseModel, Field

from edge_asd.messages import Level
from edge_asd.monitor.descriptions import describe_event
from edge_asd.store.conditions import VALUE_FIELDS
from edge_asd.store.history import History
from edge_asd.utils.formatting import Span
from edge_asd_calibration.report import timeline
from edge_asd_calibration.report.indicators import read_indicators


class Series(BaseModel):
    """Row i covers time[i] to time[i] + span_s[i]. Rows without data are omitted."""

    time: list[float]
    span_s: list[int]


class ScoreSeries(Series):
    mean: list[float | None]
    peak: list[float | None]


class IndicatorSeries(Series):
    values: dict[str, list[float | None]] = Field(description="By field of the Condition payload")


class TrendEvent(BaseModel):
    id: str
    start: float
    end: float | None
    level: Level
    test: bool
    description: str


class TrendRepair(BaseModel):
    id: str = Field(description="The event that the repair resolved")
    time: float | None
    action: str | None
    root_cause: str | None


class Trend(BaseModel):
    """All times are Unix seconds. A score of 1 is the alarm threshold."""

    since: float
    until: float
    warning_score: float
    scores: ScoreSeries
    indicators: IndicatorSeries
    stops: list[Span]
    health: dict[str, list[Span]] = Field(description="The periods of each health status")
    events: list[TrendEvent]
    repairs: list[TrendRepair]


def read_trend(
    history: History, machine_id: str, period: Span, max_points: int, warning_score: float
) -> Trend:
    points = history.get_trend(machine_id, *period, max_points, (period[1] - period[0]) / max_points)
    conditions = read_indicators(history, machine_id, period, max_points)
    # The first interval can begin before the period, and build_trend would omit it.
    padded_period = min([period[0], *(point.time for point in points[:1])]), period[1]
    spans = timeline.build_trend(padded_period, points, [], history.list_health_changes(machine_id, *period))
    return Trend(
        since=period[0],
        until=period[1],
        warning_score=warning_score,
        scores=ScoreSeries(
            time=[point.time for point in points],
            span_s=[point.span_s for point in points],
            mean=_round_scores(point.mean for point in points),
            peak=_round_scores(point.peak for point in points),
        ),
        indicators=IndicatorSeries(
            time=[point.time for point in conditions],
            span_s=[point.span_s for point in conditions],
            values={field: [point.values[field] for point in conditions] for field in VALUE_FIELDS},
        ),
        stops=list(spans.off_spans),
        health={status: list(status_spans) for status, status_spans in (spans.health_spans or {}).items()},
        events=[
            TrendEvent.model_validate(vars(event) | {"description": describe_event(event)})
            for event in history.list_events(machine_id, *period)
        ],
        repairs=[
            TrendRepair(id=event.id, time=event.resolved_at, action=event.action, root_cause=event.root_cause)
            for event in history.list_repairs(machine_id, *period)
        ],
    )


def _round_scores(scores: Iterable[float | None]) -> list[float | None]:
    return [score and round(score, 3) for score in scores]
