"""The state that all requests share, and the FastAPI dependencies that provide it to the routes."""

import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Query, Request
from pydantic import AwareDatetime, BaseModel, ConfigDict

from edge_asd.config.schema import AlarmConfig, Config
from edge_asd.control.client import send_command
from edge_asd.control.results import CommandResult, EventsResult
from edge_asd.errors import DaemonNotRunningError, EdgeAsdError
from edge_asd.messages import Event
from edge_asd_calibration.web.history import YieldingHistory
from edge_asd_calibration.web.jobs import Job, JobRunner
from edge_asd_calibration.web.live import LiveStreams
from edge_asd_calibration.web.sessions import Session, SessionStore
from edge_asd_calibration.web.status import STATUS_MAX_AGE_S, Machine, SharedValue, StatusReader
from edge_asd_calibration.web.users import ROLES, Role, UserStore

SPARKLINE_MINUTES = 60
_SPARKLINE_MAX_AGE_S = 30
_OPEN_PEAKS_MAX_AGE_S = 4
_COMMAND_TIMEOUT_S = 20
_QUERY_TIMEOUT_S = 3


class ConsoleContext:
    """Never takes the lock of the state directory, which would prevent the daemon from starting."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.sessions = SessionStore(UserStore(config.state_dir))
        self.history = YieldingHistory(config.state_dir)
        self.overview = SharedValue(StatusReader(config).read_overview, STATUS_MAX_AGE_S)
        self.sparklines = SharedValue(
            lambda: self.history.get_recent_peaks(time.time(), SPARKLINE_MINUTES), _SPARKLINE_MAX_AGE_S
        )
        self.open_peaks = SharedValue(self._query_open_peaks, _OPEN_PEAKS_MAX_AGE_S)
        self.live_streams = LiveStreams(config.state_dir)
        self.jobs = JobRunner(config.state_dir)
        self.bulk_lock = threading.Lock()
        """Held while rendering audio or a table, which bounds the console's memory."""

    def get_machine(self, machine_id: str) -> Machine:
        for machine in self.overview.get_value().machines:
            if machine.id == machine_id:
                return machine
        raise HTTPException(404, f"There is no machine {machine_id[:128]!r}. /api/machines lists them.")

    def get_alarm_config(self, machine_id: str) -> AlarmConfig:
        configs = (machine.alarm for machine in self.config.machines if machine.id == machine_id)
        return next(configs, self.config.alarm)

    def query_event(self, event_id: str) -> Event | None:
        """Return the daemon's version of an event. Raises EdgeAsdError if the daemon does not respond."""
        request = {"command": "events", "event_id": event_id}
        result = send_command(self.config.state_dir, request, _QUERY_TIMEOUT_S)
        assert isinstance(result, EventsResult)
        return next(iter(result.events), None)

    def _query_open_peaks(self) -> dict[str, float | None]:
        """Return the open events' peak scores by id. The history has the peak as of the last change."""
        peaks = {}
        with suppress(EdgeAsdError, OSError):
            for machine in self.overview.get_value().machines:
                event_id = machine.alarm.event_id if machine.alarm else None
                if event_id and (event := self.query_event(event_id)):
                    peaks[event.id] = event.peak_score
        return peaks

    def execute_command(
        self, session: Session, command: str, machine_id: str, **arguments: Any
    ) -> CommandResult:
        request = {"command": command, "machine": machine_id, "by": session.audit_name, **arguments}
        result = send_command(self.config.state_dir, request, _COMMAND_TIMEOUT_S)
        self.overview.invalidate_cache()
        return result

    def start_job(self, session: Session, command: str, machine_id: str, **arguments: Any) -> Job:
        if error := self.overview.get_value().daemon.error:
            raise DaemonNotRunningError(error)
        request = {"command": command, "machine": machine_id, "by": session.audit_name, **arguments}
        return self.jobs.start_job(request)


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)


@dataclass(frozen=True)
class TimeRange:
    """In Unix seconds."""

    since: float | None
    until: float | None


async def _get_context(request: Request) -> ConsoleContext:
    context: ConsoleContext = request.app.state.context
    return context


Context = Annotated[ConsoleContext, Depends(_get_context)]


def _require_role(role: Role) -> Callable[[Request], Coroutine[Any, Any, Session]]:
    async def get_session(request: Request) -> Session:
        session: Session = request.state.session  # AccessGuard has rejected a request without one.
        if ROLES.index(session.user.role) < ROLES.index(role):
            raise HTTPException(
                403, f"This needs the role {role}, and {session.name} is {session.user.role}."
            )
        return session

    return get_session


Viewer = Annotated[Session, Depends(_require_role("viewer"))]
Operator = Annotated[Session, Depends(_require_role("operator"))]
Engineer = Annotated[Session, Depends(_require_role("engineer"))]


def _get_machine(machine_id: str, context: Context) -> Machine:
    return context.get_machine(machine_id)


async def _parse_time_range(
    since: Annotated[AwareDatetime | None, Query(description="ISO 8601 with a time zone")] = None,
    until: Annotated[AwareDatetime | None, Query(description="ISO 8601 with a time zone")] = None,
) -> TimeRange:
    if since and until and since >= until:
        raise HTTPException(422, f"since is {since.isoformat()}. Expected a time before {until.isoformat()}.")
    return TimeRange(since.timestamp() if since else None, until.timestamp() if until else None)


PathMachine = Annotated[Machine, Depends(_get_machine)]
QueryRange = Annotated[TimeRange, Depends(_parse_time_range)]
