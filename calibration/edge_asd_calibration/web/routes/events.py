"""Event review: the list, the evidence and the operator's commands."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from pydantic import BaseModel, Field

from edge_asd.banks.listing import list_changed_marks
from edge_asd.control.history_export import encode_clip, require_clip
from edge_asd.control.requests import MAX_LISTED_EVENTS, Line, Note
from edge_asd.control.results import ActionResult
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.messages import Event, Time
from edge_asd.monitor.descriptions import describe_event
from edge_asd.store.banks import BankStore
from edge_asd.store.evidence import Clip, find_clip
from edge_asd.store.history import EventFilter, EventStatus, OperatorAction, ResolutionAction
from edge_asd.store.versions import Name
from edge_asd_calibration.report.bank import BankView
from edge_asd_calibration.report.history import compare_clip
from edge_asd_calibration.report.media import FREQUENCY_TICKS, BandMarker, Excerpt
from edge_asd_calibration.web.context import Context, Operator, QueryRange, RequestBody, Viewer
from edge_asd_calibration.web.downloads import build_download_headers, describe_download
from edge_asd_calibration.web.jobs import Job

router = APIRouter(tags=["events"])


class EventPage(BaseModel):
    total: int = Field(description="The number of events that match the filters")
    events: list[Event]


class ClipInfo(BaseModel):
    start: Time
    duration_s: float


class EventDetails(BaseModel):
    event: Event
    actions: list[OperatorAction]
    clip: ClipInfo | None
    nearest_normal: str | None = Field(description="The recording and position of the nearest normal audio")
    can_undo: bool = Field(description="The bank's last change is the mark of this event")


class EventComparison(BaseModel):
    """Ten seconds of the close microphone, with one colour scale and one gain."""

    event: Excerpt
    normal: Excerpt | None
    bands: list[BandMarker]
    frequency_ticks: list[tuple[str, float]] = Field(description="Pairs of kHz and percent from the bottom")


class ResolveBody(RequestBody):
    cause: Line | None = None
    action: ResolutionAction | None = None
    note: Note | None = None


class MarkBody(RequestBody):
    verdict: Literal["normal", "fault"]
    name: Name | None = Field(None, description="Name of the fault or of the operating mode")
    note: Note | None = None


def _get_event(event_id: str, context: Context) -> Event:
    """Only the daemon has an open event's current peak, and the events that a full disk has refused."""
    event = context.history.get_event(event_id)
    if not event or event.end is None:
        with suppress(EdgeAsdError):
            event = context.query_event(event_id) or event
    if not event:
        raise HTTPException(404, f"There is no event {event_id[:200]!r}. /api/events lists the events.")
    return event


PathEvent = Annotated[Event, Depends(_get_event)]


def _get_clip(event: PathEvent, context: Context) -> Clip:
    try:
        return require_clip(context.config.state_dir, event)
    except EdgeAsdError as error:
        raise HTTPException(404, str(error)) from None


PathClip = Annotated[Clip, Depends(_get_clip)]


def _fill_description(event: Event) -> Event:
    return event.model_copy(update={"description": describe_event(event) or "test alarm"})


def _update_peak(event: Event, context: Context) -> Event:
    if event.end is None and (peak_score := context.open_peaks.get_value().get(event.id)):
        return event.model_copy(update={"peak_score": max(peak_score, event.peak_score or 0)})
    return event


async def _parse_event_filter(
    time_range: QueryRange,
    machine: str | None = None,
    level: Literal["warning", "alarm"] | None = None,
    status: EventStatus | None = None,
    mark: Literal["normal", "fault", "none"] | None = None,
    search: Annotated[str, Query(max_length=200, description="In ids, names, descriptions and notes")] = "",
) -> EventFilter:
    return EventFilter(machine, time_range.since, time_range.until, level, status, mark, search.strip())


QueryFilter = Annotated[EventFilter, Depends(_parse_event_filter)]


@router.get("/events")
def list_events(
    _: Viewer,
    event_filter: QueryFilter,
    context: Context,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    offset: Annotated[int, Query(ge=0, le=10 * MAX_LISTED_EVENTS)] = 0,
) -> EventPage:
    """Return the events that overlap the time range and match all filters, newest first."""
    total, events = context.history.search_events(event_filter, limit, offset)
    return EventPage(
        total=total, events=[_fill_description(_update_peak(event, context)) for event in events]
    )


@router.get("/events/{event_id}")
def get_event(_: Viewer, event: PathEvent, context: Context) -> EventDetails:
    """Return an event, with the commands that were given on it."""
    state_dir, clip, can_undo = context.config.state_dir, None, False
    with suppress(InputError):  # The routes for the audio report a damaged clip.
        clip = find_clip(state_dir, event.id)
    with suppress(EdgeAsdError):
        store = BankStore(state_dir, event.machine)
        if event.mark and (current := store.read_current_version()).undo_to is not None:
            can_undo = event.id in list_changed_marks(current, store.read_version(current.undo_to))
    return EventDetails(
        event=_fill_description(event),
        actions=context.history.list_actions(event_id=event.id),
        clip=ClipInfo(start=clip.start, duration_s=clip.duration_s) if clip else None,
        nearest_normal=BankView(state_dir, event.machine).format_position(*event.nearest)
        if event.nearest
        else None,
        can_undo=can_undo,
    )


@router.get("/events/{event_id}/comparison")
def get_comparison(_: Operator, event: PathEvent, clip: PathClip, context: Context) -> EventComparison:
    """Return spectrograms and audio of the event and of the nearest normal sound. Role: operator."""
    alarm_time = event.start + context.get_alarm_config(event.machine).on_delay_s
    with context.bulk_lock:
        comparison = compare_clip(event, alarm_time, clip, BankView(context.config.state_dir, event.machine))
    if isinstance(comparison, str):
        raise HTTPException(404, comparison)
    return EventComparison(**vars(comparison), frequency_ticks=FREQUENCY_TICKS)


@router.get("/events/{event_id}/clip", **describe_download("audio/flac", "audio/wav"))
def download_clip(
    _: Operator,
    event: PathEvent,
    clip: PathClip,
    context: Context,
    audio_format: Annotated[Literal["flac", "wav"], Query(alias="format")] = "flac",
) -> Response:
    """Return the audio around the event's start: 16 kHz, 24 bits, close microphone first. Role: operator."""
    with context.bulk_lock:
        content = encode_clip(clip, as_wav=audio_format == "wav")
    headers = build_download_headers(f"{event.id}.{audio_format}")
    return Response(content, headers=headers, media_type=f"audio/{audio_format}")


@router.post("/events/{event_id}/acknowledge", response_model=ActionResult)
def acknowledge_event(session: Operator, event: PathEvent, context: Context) -> Any:
    """Acknowledge an open or cleared event. Role: operator."""
    return context.execute_command(session, "acknowledge", event.machine, event_id=event.id)


@router.post("/events/{event_id}/resolve", response_model=ActionResult)
def resolve_event(session: Operator, event: PathEvent, body: ResolveBody, context: Context) -> Any:
    """Close an event and store the findings. Omitted fields keep their stored values. Role: operator."""
    return context.execute_command(session, "resolve", event.machine, event_id=event.id, **body.model_dump())


@router.post("/events/{event_id}/mark", status_code=202)
def mark_event(session: Operator, event: PathEvent, body: MarkBody, context: Context) -> Job:
    """Add the event's audio to the bank, as normal or as a fault. Role: operator."""
    return context.start_job(session, "mark", event.machine, event_id=event.id, **body.model_dump())


@router.get("/actions")
def list_actions(
    _: Viewer, context: Context, machine: str | None = None, limit: Annotated[int, Query(ge=1, le=2000)] = 100
) -> list[OperatorAction]:
    """Return the audit trail, newest first."""
    return context.history.list_actions(machine, limit=limit)[::-1]
