"""SVG charts as data URIs.

User text is kept out of the charts, so that the browser renders it as plain text in any writing system.
"""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from dateutil import tz
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edge_asd.evaluation import metrics
from edge_asd.utils.formatting import Span, format_clock

BLUE, LIGHT_BLUE, RED, GREY = "#1f5fa8", "#b9d2ee", "#c62828", "#dcdfe3"
# Shared with the page's legend. The health statuses use the NAMUR NE 107 colours.
STATUS_COLORS = {
    "alarm": RED,
    "warning": "#e69500",
    "test": "#8e7cc3",
    "repair": "#00796b",
    "ok": "#3f9d55",
    "maintenance_required": "#2f7ed8",
    "out_of_specification": "#e6c700",
    "function_check": "#f08c1a",
    "failure": RED,
}
_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "edge-asd",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a9099",
    "axes.formatter.useoffset": False,
}
_WIDE_INCHES, _NARROW_INCHES, _HEIGHT_INCHES = 10.4, 3.7, 2.5
_DAY_S = 86_400
_TICK_INTERVALS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


@dataclass(frozen=True)
class ResponsiveChart:
    """One chart rendered at two widths, so that its labels are legible on a phone."""

    wide_uri: str
    narrow_uri: str


@dataclass(frozen=True)
class Trend:
    """Scores over time. edges_s: (n + 1,). mean, peak: (n,), NaN where there is no score.

    Times are Unix times if `health_spans` is set, and otherwise offsets into a recording.
    """

    edges_s: np.ndarray
    mean: np.ndarray
    peak: np.ndarray
    off_spans: Sequence[Span]
    event_spans: dict[str, list[Span]]
    health_spans: dict[str, list[Span]] | None = None
    repair_times: Sequence[float] = ()


def encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _render_svg(draw_chart: Callable[[Axes], None], width_inches: float = _NARROW_INCHES) -> str:
    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure((width_inches, _HEIGHT_INCHES))
        # Fixed margins, because a layout engine would render the figure twice.
        left, bottom = 0.55 / width_inches, 0.45 / _HEIGHT_INCHES
        draw_chart(
            figure.add_axes((left, bottom, 1 - left - 0.2 / width_inches, 1 - bottom - 0.1 / _HEIGHT_INCHES))
        )
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return encode_data_uri("image/svg+xml", buffer.getvalue())


def _render_responsive(draw_chart: Callable[[Axes], None]) -> ResponsiveChart:
    return ResponsiveChart(_render_svg(draw_chart, _WIDE_INCHES), _render_svg(draw_chart, _NARROW_INCHES))


def _format_tick(value: float, _position: object = None) -> str:
    return f"{value:g}"


def _configure_score_axis(axes: Axes, scores: np.ndarray) -> None:
    """Use a symlog scale if scores are high, so that one outlier does not compress the other scores."""
    upper_limit = max(1.5, float(np.nanmax(scores, initial=0)) * 1.15)
    if upper_limit > 5:
        upper_limit *= 1.6  # Margin for the event bars.
        axes.set_yscale("symlog", linthresh=2, linscale=1)
        ticks = [0, 1, 2, 5, 20, 100] if upper_limit > 60 else [0, 1, 2, 5, 10, 20, 50]
        axes.yaxis.set_major_locator(ticker.FixedLocator([*ticks, 1e3, 1e4, 1e5]))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 5, 10]))
    axes.yaxis.set_major_formatter(_format_tick)
    axes.set(ylim=(max(-1.0, float(np.nanmin(scores, initial=0))) - 0.4, upper_limit), ylabel="score")
    axes.axhline(1, color=RED, linestyle="--", linewidth=1)


def plot_trend(trend: Trend) -> ResponsiveChart:
    return _render_responsive(lambda axes: _draw_trend(axes, trend))


def _draw_trend(axes: Axes, trend: Trend) -> None:
    unit_s = 1 if trend.health_spans is None else _DAY_S
    edges, width_inches = trend.edges_s / unit_s, axes.figure.bbox.width / axes.figure.dpi

    def draw_bars(spans: Sequence[Span], bottom: float, height: float, color: str, linewidth: float) -> None:
        ranges = [(start / unit_s, (end - start) / unit_s) for start, end in spans]
        axes.broken_barh(
            ranges, (bottom, height), color=color, lw=linewidth, transform=axes.get_xaxis_transform()
        )

    draw_bars(trend.off_spans, 0, 1, GREY, linewidth=0)
    step_times, mean, peak = edges.repeat(2)[1:-1], trend.mean.repeat(2), trend.peak.repeat(2)
    if not np.array_equal(mean, peak, equal_nan=True):
        axes.fill_between(step_times, mean, peak, color=LIGHT_BLUE, linewidth=0.5)
    axes.plot(step_times, mean, color=BLUE, linewidth=1)
    for level, spans in trend.event_spans.items():
        draw_bars(spans, 0.965, 0.035, STATUS_COLORS[level], linewidth=1)
    for status, spans in (trend.health_spans or {}).items():
        draw_bars(spans, 0, 0.045, STATUS_COLORS[status], linewidth=status != "ok")
    _configure_score_axis(axes, np.concatenate([trend.mean, trend.peak]))
    axes.set_xlim(edges[0], edges[-1])
    if trend.health_spans is None:
        min_interval_s = (edges[-1] - edges[0]) / width_inches
        tick_interval_s = next(
            (interval_s for interval_s in _TICK_INTERVALS_S if interval_s >= min_interval_s),
            3600 * np.ceil(min_interval_s / 3600),
        )
        axes.xaxis.set_major_locator(ticker.MultipleLocator(tick_interval_s))
        axes.xaxis.set_major_formatter(lambda offset_s, _: format_clock(offset_s))
    else:
        _configure_date_axis(axes, trend.repair_times)


def _configure_date_axis(axes: Axes, repair_times: Sequence[float]) -> None:
    """Label an x axis in days with local times, and mark the repairs, which are in Unix seconds."""
    timezone, width_inches = tz.gettz(), axes.figure.bbox.width / axes.figure.dpi
    locator = dates.AutoDateLocator(timezone, minticks=2, maxticks=int(width_inches) + 5)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, timezone))
    start, end = axes.get_xlim()
    for day in np.divide(repair_times, _DAY_S):
        if start <= day <= end:
            axes.axvline(
                day, color=STATUS_COLORS["repair"], linewidth=1.5, marker="D", markevery=[1], clip_on=False
            )


def plot_indicators(
    edges_s: np.ndarray,
    values: np.ndarray,
    colors: Sequence[str],
    label: str,
    min_limits: Span,
    repair_times: Sequence[float],
) -> ResponsiveChart:
    """edges_s: (n + 1,), Unix times. values: (series, n), NaN in gaps. The last series is bold."""

    def draw_chart(axes: Axes) -> None:
        edges = edges_s / _DAY_S
        for series, color in zip(values, colors, strict=True):
            axes.plot(edges.repeat(2)[1:-1], series.repeat(2), color=color, linewidth=0.9)
        axes.lines[-1].set_linewidth(1.8)
        low, high = axes.get_ylim()
        limits = min(low, min_limits[0]), max(high, min_limits[1])
        axes.set(xlim=(edges[0], edges[-1]), ylim=limits, ylabel=label)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        axes.grid(axis="y", color=GREY, linewidth=0.6)
        _configure_date_axis(axes, repair_times)

    return _render_responsive(draw_chart)


def plot_peak_scores(scores: np.ndarray) -> ResponsiveChart:
    """scores: (n_files,), the maximum score per file in input order."""

    def draw_chart(axes: Axes) -> None:
        size = 5 if len(scores) < 300 else 2
        axes.plot(np.arange(len(scores)) + 1, scores, "o", color=BLUE, markersize=size, rasterized=size < 5)
        _configure_score_axis(axes, scores)
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
        axes.set_xlabel("file")

    return _render_responsive(draw_chart)


def plot_coverage(points: Sequence[Sequence[float]]) -> str:
    """points: (cumulative audio duration in seconds, novel fraction of the last segment) pairs."""

    def draw_chart(axes: Axes) -> None:
        durations_s, novel_fractions = np.transpose(points)
        unit, unit_s = ("hours", 3600) if durations_s[-1] > 7200 else ("minutes", 60)
        axes.plot(durations_s / unit_s, 100 * novel_fractions, "o-", color=BLUE, markersize=4, clip_on=False)
        axes.set(xlim=(0, None), ylim=(0, 100), xlabel=f"{unit} of normal audio", ylabel="novel audio (%)")

    return _render_svg(draw_chart)


def plot_distribution(normal: Sequence[float], anomalous: Sequence[float] = ()) -> str:
    """Plot score histograms. Outliers are clipped into the outermost bins."""

    def draw_chart(axes: Axes) -> None:
        low, high = np.quantile([*normal, *anomalous], [0.005, 0.97])
        bins = np.linspace(min(low, -0.3), max(high, 1.3), 41)
        for scores, color in ((normal, BLUE), (anomalous, RED)):
            counts, _ = np.histogram(np.clip(scores, bins[0], bins[-1]), bins)
            axes.stairs(100 * counts / max(1, len(scores)), bins, fill=True, color=color, alpha=0.6)
        axes.axvline(1, color=RED, linestyle="--", linewidth=1)
        axes.set(xlabel="score", ylabel="frequency (%)")

    return _render_svg(draw_chart)


def plot_roc(normal: Sequence[float], anomalous: Sequence[float]) -> str:
    def draw_chart(axes: Axes) -> None:
        fpr, tpr = metrics.compute_roc_curve(normal, anomalous)
        axes.plot(100 * fpr, 100 * tpr, color=BLUE, clip_on=False)
        chance_line = np.r_[0, np.geomspace(0.01, 100)]
        axes.plot(chance_line, chance_line, ":", color="grey", linewidth=1)
        operating_point = (100 * np.mean(np.greater_equal(scores, 1)) for scores in (normal, anomalous))
        axes.plot(*operating_point, "o", color=RED, clip_on=False)
        if len(normal) >= 100:  # Low false-positive rates matter most in production.
            axes.set_xscale("symlog", linthresh=1 if len(normal) < 1000 else 0.1, linscale=0.5)
            axes.xaxis.set_major_formatter(_format_tick)
        axes.set(
            xlim=(0, 100), ylim=(0, 100), xlabel="false-positive rate (%)", ylabel="true-positive rate (%)"
        )

    return _render_svg(draw_chart)


def plot_precision_recall(normal: Sequence[float], anomalous: Sequence[float]) -> str:
    def draw_chart(axes: Axes) -> None:
        recall, precision = metrics.compute_pr_curve(normal, anomalous)
        axes.step(100 * np.r_[0, recall], 100 * np.r_[precision[0], precision], color=BLUE, clip_on=False)
        axes.axhline(100 * precision[-1], linestyle=":", color="grey", linewidth=1)
        axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="recall (%)", ylabel="precision (%)")

    return _render_svg(draw_chart)
