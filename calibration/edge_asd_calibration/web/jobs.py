"""Runs bank changes in the daemon as background jobs, which continue when their page is closed."""

import logging
import secrets
import threading
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from edge_asd.control.callbacks import ClientCallbacks
from edge_asd.control.client import send_command
from edge_asd.control.results import serialize_result
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Time

log = logging.getLogger(__name__)

MAX_FINISHED_JOBS = 200
# The control socket accepts 100 clients, and the live streams and the command line need some of them.
MAX_RUNNING_JOBS = 64


class Job(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    machine: str
    command: str
    by: str
    started: Time = Field(default_factory=time.time)
    ended: Time | None = None
    state: Literal["running", "succeeded", "failed", "cancelled"] = "running"
    cancel_requested: bool = False
    stage: str = ""
    completed_s: float = Field(0, description="The audio that this stage has processed")
    total_s: float = 0
    note: str = ""
    error: str | None = None
    result: dict[str, Any] | None = Field(None, description="What the command prints with --json")


class _JobCancelledError(Exception):
    """Closes the connection to the daemon, which then discards the command."""


class JobRunner:
    """Jobs are immutable, and replaced at each change."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._jobs: dict[str, Job] = {}
        self._lock = threading.Lock()

    def list_jobs(self) -> list[Job]:
        """Return the jobs, newest first."""
        with self._lock:
            return list(reversed(self._jobs.values()))

    def start_job(self, request: dict[str, Any]) -> Job:
        job = Job(machine=request["machine"], command=request["command"], by=request["by"])
        with self._lock:
            running = {other.machine: other for other in self._jobs.values() if other.state == "running"}
            if other := running.get(job.machine):
                raise EdgeAsdError(
                    f"{job.machine} is busy with `{other.command}` by {other.by}. Wait for it."
                )
            if len(running) >= MAX_RUNNING_JOBS:
                raise EdgeAsdError(f"{MAX_RUNNING_JOBS} jobs are running, which is the limit. Wait for one.")
            finished_ids = [key for key, other in self._jobs.items() if other.state != "running"]
            for job_id in finished_ids[:-MAX_FINISHED_JOBS]:
                del self._jobs[job_id]
            self._jobs[job.id] = job
        threading.Thread(target=self._run_job, args=(job, request), name="job", daemon=True).start()
        return job

    def cancel_job(self, job: Job) -> Job:
        """The job ends at its next progress report, unless it completes first."""
        return self._update_job(job.id, cancel_requested=True) if job.state == "running" else job

    def _update_job(self, job_id: str, **fields: Any) -> Job:
        with self._lock:
            job = self._jobs[job_id] = self._jobs[job_id].model_copy(update=fields)
        return job

    def _run_job(self, job: Job, request: dict[str, Any]) -> None:
        def report_progress(stage: str, completed_s: float, total_s: float, note: str) -> None:
            updated = self._update_job(
                job.id, stage=stage, completed_s=completed_s, total_s=total_s, note=note
            )
            # After its last report, the daemon commits the change even if the client has disconnected.
            if updated.cancel_requested and completed_s < total_s:
                raise _JobCancelledError

        outcome: dict[str, Any] = {"state": "failed", "error": "The job failed. See the console's log."}
        try:
            result = send_command(self._state_dir, request, callbacks=ClientCallbacks(report_progress))
            outcome = {"state": "succeeded", "result": serialize_result(result)}
        except _JobCancelledError:
            outcome = {"state": "cancelled"}
        except (EdgeAsdError, OSError) as error:
            outcome["error"] = str(error)
        finally:
            self._update_job(job.id, ended=time.time(), **outcome)
            log.info("%s: %s by %s %s", job.machine, job.command, job.by, outcome["state"])
