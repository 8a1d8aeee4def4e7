"""The machines' live status, trends and alarm commands."""

import time
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from pydantic import Field

from edge_asd.control.requests import MAX_SHELVE_S, MAX_TEST_ALARM_S
from edge_asd.control.results import ActionResult
from edge_asd_calibration.web.context import (
    SPARKLINE_MINUTES,
    Context,
    Engineer,
    Operator,
    PathMachine,
    QueryRange,
    RequestBody,
    Viewer,
)
from edge_asd_calibration.web.live import LiveData
from edge_asd_calibration.web.status import Machine, Overview
from edge_asd_calibration.web.trend import Trend, read_trend

_DEFAULT_TREND_S = 86_400
router = APIRouter(tags=["machines"])


class ShelveBody(RequestBody):
    duration_s: float = Field(ge=0, le=MAX_SHELVE_S, description="0 ends the shelving")


class TestAlarmBody(RequestBody):
    duration_s: float = Field(30, ge=1, le=MAX_TEST_ALARM_S)


@router.get("/machines")
def list_machines(_: Viewer, context: Context) -> Overview:
    """Return the status of the daemon and of all machines. It is at most 2 s old."""
    return context.overview.get_value()


@router.get("/machines/{machine_id}")
def get_machine(_: Viewer, machine: PathMachine) -> Machine:
    """Return the status of one machine."""
    return machine


@router.get("/sparklines")
def list_sparklines(_: Viewer, context: Context) -> dict[str, list[float | None]]:
    """Return the peak score of each of the last 60 minutes, by machine id."""
    peaks, no_peaks = context.sparklines.get_value(), [None] * SPARKLINE_MINUTES
    return {
        machine.id: peaks.get(machine.id, [*no_peaks]) for machine in context.overview.get_value().machines
    }


@router.get("/machines/{machine_id}/trend")
def get_trend(
    _: Viewer,
    machine: PathMachine,
    time_range: QueryRange,
    context: Context,
    points: Annotated[int, Query(ge=10, le=4000, description="The approximate maximum per series")] = 600,
) -> Trend:
    """Return the history, by default of the last 24 hours. The daemon stores scores once a minute."""
    until = time.time() if time_range.until is None else time_range.until
    since = until - _DEFAULT_TREND_S if time_range.since is None else time_range.since
    if since >= until:
        raise HTTPException(422, f"since is {since - until:.0f} s in the future. Expected a past time.")
    warning_score = context.get_alarm_config(machine.id).warning_score
    return read_trend(context.history, machine.id, (since, until), points, warning_score)


@router.get("/machines/{machine_id}/live")
def get_live_data(_: Viewer, machine: PathMachine, context: Context) -> LiveData:
    """Return the current levels, microphone checks and spectrum. Poll it once a second."""
    if machine.stale:
        return LiveData(stale=True, error=machine.reason)
    return context.live_streams.get_data(machine.id, machine.bank)


@router.post("/machines/{machine_id}/shelve", response_model=ActionResult)
def shelve_alarm(session: Operator, machine: PathMachine, body: ShelveBody, context: Context) -> Any:
    """Suppress alarms for a duration. Role: operator."""
    return context.execute_command(session, "shelve", machine.id, **body.model_dump())


@router.post("/machines/{machine_id}/test-alarm", response_model=ActionResult)
def start_test_alarm(session: Engineer, machine: PathMachine, body: TestAlarmBody, context: Context) -> Any:
    """Raise an alarm that is flagged as a test. Role: engineer."""
    return context.execute_command(session, "test_alarm", machine.id, **body.model_dump())
