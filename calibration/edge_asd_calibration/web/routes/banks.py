"""Commissioning: a machine's bank, and the jobs that change it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Query
from pydantic import BaseModel, Field

from edge_asd.banks.listing import serialize_versions
from edge_asd.banks.results import AudioSpan, read_spans
from edge_asd.control.requests import MAX_CALIBRATION_MINUTES, Line
from edge_asd.messages import Time
from edge_asd.store.archive import MAX_DURATION_S
from edge_asd.store.banks import BankStore
from edge_asd.store.versions import Name, RecordingKind, Version, filter_by_kind, subtract_spans
from edge_asd_calibration.report.bank import BankView
from edge_asd_calibration.report.media import Excerpt, build_comparison
from edge_asd_calibration.web.context import Context, Engineer, Operator, PathMachine, RequestBody, Viewer
from edge_asd_calibration.web.jobs import Job

router = APIRouter(tags=["banks"])


class BankVersion(BaseModel):
    version: int
    time: Time
    change: str
    normal_s: float
    noise_s: float
    faults: list[str]


class BankRecording(BaseModel):
    id: str
    kind: RecordingKind
    label: str | None
    source: str
    event: str | None
    duration_s: float
    channels: int


class BankSegment(BaseModel):
    """A span of one recording, as in `edge-asd bank segments`."""

    reference: str = Field(description="The recording's id")
    source: str
    start_s: float
    end_s: float
    kind: Literal["segment", "outlier", "excluded"]
    kept: bool = Field(description="It counts as normal audio")
    description: str


class BankDetails(BaseModel):
    versions: list[BankVersion] = Field(description="Oldest first. The last one is active")
    recordings: list[BankRecording]
    modes: dict[str, float] = Field(description="Seconds of normal audio by operating mode")
    segments: list[BankSegment]


class CalibrateBody(RequestBody):
    kind: Literal["normal", "noise", "fault"] = "normal"
    minutes: float = Field(gt=0, le=MAX_CALIBRATION_MINUTES)
    name: Name | None = Field(None, description="Name of the operating mode or of the fault")
    replace: bool = False


class RevertBody(RequestBody):
    to: int | None = Field(None, ge=0, le=10**9, description="By default, the last change is undone")


class ForgetBody(RequestBody):
    what: Line = Field(description="A mode, a fault, an event, a recording's id, or noise")


class SegmentBody(RequestBody):
    reference: Line
    start_s: float = Field(ge=0, le=MAX_DURATION_S)
    end_s: float = Field(gt=0, le=MAX_DURATION_S)
    keep: bool


def _list_segments(store: BankStore, version: Version) -> Iterator[BankSegment]:
    if "segments" not in (summary := store.read_fit_summary(version) or {}):
        return
    segments, outliers, excluded_spans = read_spans(summary, version.recordings)
    excluded_by_id = {recording.id: recording.excluded for recording in version.recordings}

    def build_segment(span: AudioSpan, kind: str, description: str, kept: bool) -> BankSegment:
        kept &= bool(subtract_spans([(span.start_s, span.end_s)], excluded_by_id[span.reference]))
        return BankSegment.model_validate(
            vars(span) | {"kind": kind, "description": description, "kept": kept}
        )

    for number, segment in enumerate(segments, 1):
        for span in segment.spans:
            yield build_segment(span, "segment", f"Segment {number} of {len(segments)}", True)
    for outlier in outliers:
        yield build_segment(outlier, "outlier", "Unlike all other normal audio", not outlier.excluded)
    for span in excluded_spans:
        yield build_segment(span, "excluded", "Left out of the calibration", False)


@router.get("/machines/{machine_id}/bank")
def get_bank(_: Viewer, machine: PathMachine, context: Context) -> BankDetails:
    """Return the bank's versions, and the recordings, modes and segments of the active one."""
    store = BankStore(context.config.state_dir, machine.id)
    versions = store.list_versions()
    current = versions[-1] if versions else Version()
    modes: dict[str, float] = defaultdict(float)
    for recording in filter_by_kind(current.recordings, "normal"):
        if recording.label:
            modes[recording.label] += recording.active_s
    return BankDetails(
        **serialize_versions(versions), modes=modes, segments=list(_list_segments(store, current))
    )


@router.get("/machines/{machine_id}/recordings/{reference}/excerpt")
def get_excerpt(
    _: Operator,
    machine: PathMachine,
    reference: str,
    context: Context,
    start_s: Annotated[float, Query(ge=0, le=MAX_DURATION_S)] = 0,
) -> Excerpt:
    """Return the spectrogram and the audio of 10 s of a recording. Role: operator."""
    with context.bulk_lock:
        audio = BankView(context.config.state_dir, machine.id).read_normal_audio((reference, start_s))
        if audio is None:
            raise HTTPException(404, f"{machine.id} has no recording {reference[:64]!r} at {start_s:g} s.")
        return build_comparison(audio, None, None, ()).event


@router.post("/machines/{machine_id}/calibrate", status_code=202)
def calibrate_bank(session: Engineer, machine: PathMachine, body: CalibrateBody, context: Context) -> Job:
    """Record live audio and add it to the bank. No new event opens meanwhile. Role: engineer."""
    return context.start_job(session, "calibrate", machine.id, **body.model_dump())


@router.post("/machines/{machine_id}/undo", status_code=202)
def undo_mark(session: Operator, machine: PathMachine, context: Context) -> Job:
    """Undo the bank's last change, if that was a mark. Role: operator."""
    return context.start_job(session, "undo", machine.id)


@router.post("/machines/{machine_id}/revert", status_code=202)
def revert_bank(session: Engineer, machine: PathMachine, body: RevertBody, context: Context) -> Job:
    """Restore an earlier bank version. Role: engineer."""
    return context.start_job(session, "revert", machine.id, **body.model_dump())


@router.post("/machines/{machine_id}/forget", status_code=202)
def forget_recordings(session: Engineer, machine: PathMachine, body: ForgetBody, context: Context) -> Job:
    """Remove recordings from the bank. Role: engineer."""
    return context.start_job(session, "forget", machine.id, **body.model_dump())


@router.post("/machines/{machine_id}/segments", status_code=202)
def change_segment(session: Engineer, machine: PathMachine, body: SegmentBody, context: Context) -> Job:
    """Keep a span of normal audio in the calibration, or drop it. Role: engineer."""
    span = {"recording": body.reference, "start_s": body.start_s, "end_s": body.end_s}
    return context.start_job(session, "exclude", machine.id, include=body.keep, **span)


async def _get_job(job_id: str, context: Context) -> Job:
    for job in context.jobs.list_jobs():
        if job.id == job_id:
            return job
    raise HTTPException(404, f"There is no job {job_id[:64]!r}. A restart of the console ends all jobs.")


PathJob = Annotated[Job, Depends(_get_job)]


@router.get("/jobs")
async def list_jobs(_: Viewer, context: Context, machine: str | None = None) -> list[Job]:
    """Return the running and the recent jobs, newest first."""
    return [job for job in context.jobs.list_jobs() if machine in (None, job.machine)]


@router.get("/jobs/{job_id}")
async def get_job(_: Viewer, job: PathJob) -> Job:
    """Return a job's progress or result."""
    return job


@router.delete("/jobs/{job_id}")
async def cancel_job(_: Engineer, job: PathJob, context: Context) -> Job:
    """Request that a running job ends without changing the bank. Role: engineer."""
    return context.jobs.cancel_job(job)
