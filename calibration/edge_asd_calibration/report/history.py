"""The report of `edge-asd report`: the stored history of every machine."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edge_asd.audio.files import read_span
from edge_asd.config.schema import Config
from edge_asd.control.history_export import require_stored_machine
from edge_asd.errors import InputError
from edge_asd.messages import Event, Health
from edge_asd.monitor.descriptions import describe_event
from edge_asd.store.evidence import Clip, find_clip
from edge_asd.store.history import History
from edge_asd.utils.formatting import Span
from edge_asd.utils.parallel import parallel_map
from edge_asd_calibration.report import charts, timeline
from edge_asd_calibration.report.bank import BankView, CalibrationSummary
from edge_asd_calibration.report.indicators import (
    LEVEL_LINES,
    SHAPE_LINES,
    IndicatorSection,
    build_indicator_section,
)
from edge_asd_calibration.report.media import EXCERPT_S, Comparison, build_comparison
from edge_asd_calibration.report.page import write_page

# Longer lists make the page slow to open. The chart is not limited, and --since and --until select the rest.
_MAX_LISTED_EVENTS = 2000
_MAX_HEALTH_CHANGES = 200
_MAX_TREND_POINTS = 800


@dataclass(frozen=True)
class MachineSection:
    """One machine's part of the page. All lists are ordered newest first."""

    id: str
    labels: dict[str, str]  # The display name and location, if configured.
    trends: list[tuple[Span, charts.ResponsiveChart]]
    indicators: IndicatorSection | None  # Of the latest period.
    repairs: list[Event]
    scored_s: float
    off_s: float
    events: list[Event]
    last_health: Health | None
    unhealthy_periods: list[tuple[Health, float]]  # With the duration in seconds.
    calibration: CalibrationSummary | str


def write_history_report(
    path: Path,
    config: Config,
    machine_id: str | None,
    since: float | None,
    until: float | None,
    max_clips: int,
) -> dict[str, int]:
    """Write the report of `machine_id`, or of all machines. Return the machine, event and clip counts."""
    machine_ids = _select_machine_ids(config, machine_id)
    banks = {selected_id: BankView(config.state_dir, selected_id) for selected_id in machine_ids}
    sections = list(parallel_map(partial(_build_section, config, since, until), machine_ids))
    events = sorted(
        (event for section in sections for event in section.events), key=lambda event: -event.start
    )
    listed_events = events[: max(_MAX_LISTED_EVENTS, max_clips)]
    clips: dict[str, Clip] = {}
    comparisons: dict[str, Comparison | str] = {}
    for event in listed_events:
        try:
            if clip := find_clip(config.state_dir, event.id):
                clips[event.id] = clip
        except (InputError, OSError) as error:
            comparisons[event.id] = str(error)
    audio_events = [event for event in listed_events if event.id in clips][:max_clips]
    on_delays_s = {machine.id: machine.alarm.on_delay_s for machine in config.machines}

    def compare_event(event: Event) -> Comparison | str:
        alarm_time = event.start + on_delays_s.get(event.machine, config.alarm.on_delay_s)
        return compare_clip(event, alarm_time, clips[event.id], banks[event.machine])

    for event, comparison in zip(audio_events, parallel_map(compare_event, audio_events), strict=True):
        comparisons[event.id] = comparison
    write_page(
        path,
        "history.html",
        box=config.box,
        machines=sections,
        banks=banks,
        listed_ids={event.id for event in listed_events},
        clips=clips,
        comparisons=comparisons,
        describe_event=describe_event,
        level_lines=LEVEL_LINES,
        shape_lines=SHAPE_LINES,
        max_health_changes=_MAX_HEALTH_CHANGES,
    )
    return {"machines": len(sections), "events": len(events), "clips": len(audio_events)}


def _select_machine_ids(config: Config, requested_id: str | None) -> list[str]:
    """Return `requested_id`, or else the configured machines followed by others in the state directory."""
    bank_ids = (directory.name for directory in config.state_dir.glob("banks/[!.]*"))
    stored_ids = {*History(config.state_dir).list_machines(), *bank_ids}
    require_stored_machine(config.state_dir, stored_ids, requested_id, "history or calibration")
    if requested_id:
        return [requested_id]
    configured_ids = [
        machine.id
        for machine in config.machines
        if machine.id in stored_ids or "machines" in config.model_fields_set
    ]
    return [*configured_ids, *sorted(stored_ids.difference(configured_ids))]


def _build_section(
    config: Config, since: float | None, until: float | None, machine_id: str
) -> MachineSection:
    history = History(config.state_dir)
    points = history.get_trend(machine_id, since, until, _MAX_TREND_POINTS)
    events = history.list_events(machine_id, since, until)
    health_changes = history.list_health_changes(machine_id, since, until)
    repairs = history.list_repairs(machine_id, since, until)
    repair_times = [event.resolved_at for event in repairs if event.resolved_at is not None]
    periods = timeline.find_periods(points, events, health_changes, since, repair_times)
    health_periods = timeline.pair_with_end_times(health_changes, periods[-1][1] if periods else 0)
    return MachineSection(
        id=machine_id,
        labels=config.get_labels(machine_id),
        trends=[
            (
                period,
                charts.plot_trend(timeline.build_trend(period, points, events, health_changes, repair_times)),
            )
            for period in reversed(periods)
        ],
        indicators=build_indicator_section(history, machine_id, periods[-1], repair_times)
        if periods
        else None,
        repairs=repairs[::-1],
        scored_s=sum(point.span_s for point in points),
        off_s=sum(point.span_s * point.off_fraction for point in points),
        events=events[::-1],
        last_health=health_changes[-1] if health_changes else None,
        unhealthy_periods=[
            (change, end - change.time) for change, end in reversed(health_periods) if change.status != "ok"
        ],
        calibration=BankView(config.state_dir, machine_id).summarize_calibration(),
    )


def compare_clip(event: Event, alarm_time: float, clip: Clip, bank: BankView) -> Comparison | str:
    """Compare the window that ends at `alarm_time`, or the nearest one in `clip`. A str is an error."""
    start_s = max(0, min(alarm_time - clip.start, clip.duration_s) - EXCERPT_S)
    try:
        audio = read_span(clip.path, start_s, EXCERPT_S)
        normal_audio = bank.read_normal_audio(event.nearest)
        if event.findings:
            return build_comparison(
                audio, normal_audio, None, [finding.band_hz for finding in event.findings]
            )
        return build_comparison(audio, normal_audio, event.view, event.bands_hz)
    except InputError as error:
        return str(error)
