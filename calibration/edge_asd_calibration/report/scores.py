"""The report of `edge-asd score`."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from edge_asd.api import Listener, Window
from edge_asd.audio.files import read_span
from edge_asd.config.channel_layout import ChannelLayout
from edge_asd.config.schema import Config
from edge_asd.errors import InputError
from edge_asd.utils.formatting import merge_spans
from edge_asd.utils.parallel import parallel_map
from edge_asd_calibration.file_summary import FileSummary
from edge_asd_calibration.report import charts
from edge_asd_calibration.report.bank import BankView
from edge_asd_calibration.report.media import EXCERPT_S, Comparison, build_comparison
from edge_asd_calibration.report.page import write_page

# Only the highest-scoring files get a chart and audio excerpts. The table lists all files.
_MAX_DETAILED_FILES = 24
_MAX_ALARMS_PER_FILE = 8
_MAX_TREND_POINTS = 800


def write_score_report(
    path: Path, config: Config, listener: Listener, summaries: Sequence[FileSummary], errors: Sequence[str]
) -> None:
    machine_id = config.get_single_machine().id
    bank = BankView(config.state_dir, machine_id)
    peak_scores = np.array([summary.peak.score if summary.peak else np.nan for summary in summaries])
    ranked = [summaries[index] for index in np.argsort(-peak_scores, kind="stable")[:_MAX_DETAILED_FILES]]
    detailed = [summary for summary in ranked if summary.exceeds_threshold or len(summary.scores) > 1]
    write_page(
        path,
        "scores.html",
        machine=machine_id,
        model=listener.model.manifest.name,
        files=summaries,
        peak_chart=charts.plot_peak_scores(peak_scores) if len(summaries) > 3 else None,
        details=list(
            zip(
                detailed,
                parallel_map(partial(_build_details, bank, ChannelLayout.from_config(config)), detailed),
                strict=True,
            )
        ),
        bank=bank,
        calibration=bank.summarize_calibration(listener.bank.summary),
        errors=errors,
    )


def _build_details(
    bank: BankView, layout: ChannelLayout, summary: FileSummary
) -> tuple[charts.ResponsiveChart | None, list[tuple[Window, Comparison | str]]]:
    """Return a file's trend chart, and a comparison for the peak window of its highest alarms."""
    windows = sorted((alarm.peak for alarm in summary.alarms), key=lambda window: -window.score)
    if summary.exceeds_threshold and summary.peak and not windows:
        windows = [summary.peak]
    windows = sorted(windows[:_MAX_ALARMS_PER_FILE], key=lambda window: window.start_s)
    chart = charts.plot_trend(_build_trend(summary)) if len(summary.scores) > 1 else None
    return chart, [(window, _compare_window(summary.path, layout, window, bank)) for window in windows]


def _build_trend(summary: FileSummary) -> charts.Trend:
    """Plot every score over the last second of its window, which is when the daemon would report it."""
    score_count = len(summary.scores)
    bin_size = math.ceil(score_count / _MAX_TREND_POINTS)
    start_s = summary.duration_s - score_count
    padded_scores = np.r_[summary.scores, np.full(-score_count % bin_size, np.nan)]
    bins = np.ma.masked_invalid(padded_scores.reshape(-1, bin_size))
    mean, peak = bins.mean(axis=1).filled(np.nan), bins.max(axis=1).filled(np.nan)
    edges_s = np.minimum(start_s + bin_size * np.arange(len(mean) + 1), summary.duration_s)
    # A bin that has no score because of a sensor fault is a gap, not an off period.
    off_spans = merge_spans(
        (edges_s[index], edges_s[index + 1])
        for index in np.flatnonzero(np.isnan(mean))
        if all(summary.off_flags[index * bin_size : (index + 1) * bin_size])
    )
    alarm_spans = [(alarm.start_s, alarm.end_s) for alarm in summary.alarms]
    return charts.Trend(edges_s, mean, peak, off_spans, {"alarm": alarm_spans})


def _compare_window(path: Path, layout: ChannelLayout, window: Window, bank: BankView) -> Comparison | str:
    """Return the comparison, or the error message if the audio cannot be read."""
    try:
        audio = read_span(path, window.start_s, EXCERPT_S, layout.get_channel_map(path))
        return build_comparison(audio, bank.read_normal_audio(window.nearest), window.view, window.bands_hz)
    except InputError as error:
        return str(error)
