"""The live status of all machines, ranked by the attention that they need."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, Literal, TypeVar, get_args

from pydantic import BaseModel, Field

from edge_asd.config.schema import Config
from edge_asd.control.client import get_status
from edge_asd.control.results import MachineStatus
from edge_asd.errors import DaemonNotRunningError, EdgeAsdError
from edge_asd.messages import Alarm, Condition, Health, Time
from edge_asd.store.banks import list_machine_ids

STATUS_MAX_AGE_S = 1.9  # Below the pages' polling interval of 2 s.
_RESPONSE_TIMEOUT_S = 3
_MAX_LOOP_AGE_S = 10  # The scoring loop runs about once a second, also without audio.
_ValueT = TypeVar("_ValueT")

Attention = Literal[
    "alarm",
    "no_data",
    "failure",
    "warning",
    "unacknowledged",
    "out_of_specification",
    "maintenance_required",
    "function_check",
    "shelved",
    "off",
    "normal",
]
_ATTENTION_ORDER = get_args(Attention)


class Machine(BaseModel):
    id: str
    display_name: str | None = None
    location: str | None = None
    attention: Attention = Field(description="The most urgent state that applies. The enum is worst first")
    reason: str
    stale: bool = Field(description="The daemon gives no current data, so the live fields are null")
    state: str = Field("unknown", description="running, off or unknown")
    score: float | None = None
    typical_score: float | None = None
    provisional: bool | None = None
    bank: int | None = None
    alarm: Alarm | None = None
    health: Health | None = None
    condition: Condition | None = None


class DaemonStatus(BaseModel):
    running: bool
    error: str | None = None
    model: str | None = None
    backend: str | None = None
    backend_warning: str | None = None
    broker: bool | None = Field(None, description="The broker is connected; null if none is configured")


class Overview(BaseModel):
    time: Time = Field(description="When the daemon was queried")
    daemon: DaemonStatus
    machines: list[Machine] = Field(description="Worst first")


class SharedValue(Generic[_ValueT]):
    """Computes a value at most once per `max_age_s`, however many threads request it."""

    def __init__(self, compute_value: Callable[[], _ValueT], max_age_s: float) -> None:
        self._compute_value, self._max_age_s = compute_value, max_age_s
        self._lock = threading.Lock()
        self._expiry_s = -math.inf

    def get_value(self) -> _ValueT:
        with self._lock:
            if time.monotonic() >= self._expiry_s:
                self._value = self._compute_value()
                self._expiry_s = time.monotonic() + self._max_age_s
            return self._value

    def invalidate_cache(self) -> None:
        with self._lock:
            self._expiry_s = -math.inf


class StatusReader:
    """Lists the daemon's machines, as it may have reloaded its config, or else the last known ones."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._labels = {machine_id: config.get_labels(machine_id) for machine_id in list_machine_ids(config)}

    def read_overview(self) -> Overview:
        try:
            status = get_status(self._config.state_dir, _RESPONSE_TIMEOUT_S)
        except DaemonNotRunningError:
            return self._build_stale_overview("The monitoring service is not running.")
        except (EdgeAsdError, OSError) as error:
            return self._build_stale_overview(str(error))
        if (status.loop_age_s or 0) > _MAX_LOOP_AGE_S:
            return self._build_stale_overview(f"The service has not scored for {status.loop_age_s:.0f} s.")
        machines = [_build_machine(*item) for item in status.machines.items()]
        self._labels = {
            machine.id: machine.model_dump(include={"display_name", "location"}) for machine in machines
        }
        machines.sort(key=lambda machine: (_ATTENTION_ORDER.index(machine.attention), machine.id))
        daemon = DaemonStatus(
            running=True,
            model=status.model,
            backend=status.backend,
            backend_warning=status.backend_warning,
            broker=status.broker,
        )
        return Overview(time=time.time(), daemon=daemon, machines=machines)

    def _build_stale_overview(self, error: str) -> Overview:
        machines = [
            Machine.model_validate(
                {"id": machine_id, "attention": "no_data", "reason": error, "stale": True, **labels}
            )
            for machine_id, labels in sorted(self._labels.items())
        ]
        return Overview(time=time.time(), daemon=DaemonStatus(running=False, error=error), machines=machines)


def _build_machine(machine_id: str, status: MachineStatus) -> Machine:
    alarm = Alarm.model_validate(status.alarm) if status.alarm else None
    health = Health.model_validate(status.health) if status.health else None
    attention, reason = rank_attention(alarm, health)
    return Machine.model_validate(
        vars(status)
        | {"id": machine_id, "attention": attention, "reason": reason, "stale": False}
        | {"alarm": alarm, "health": health}
    )


def rank_attention(alarm: Alarm | None, health: Health | None) -> tuple[Attention, str]:
    """Return the most urgent state that applies, and its reason."""
    if not alarm or not health:
        return "no_data", "the service is starting"
    reasons: dict[Attention, str] = {"off": "stopped"} if health.state == "off" else {"normal": health.reason}
    if health.status != "ok":
        reasons[health.status] = health.reason
    if alarm.shelved_until:
        reasons["shelved"] = f"alarms are shelved by {alarm.shelved_by or 'an operator'}"
    if alarm.unacknowledged_event_id:
        reasons["unacknowledged"] = "an event awaits acknowledgement"
    if alarm.active or alarm.level != "normal":
        description = "test alarm" if alarm.test else alarm.description or "the sound has changed"
        reasons["alarm" if alarm.active else "warning"] = description
    return min(reasons.items(), key=lambda item: _ATTENTION_ORDER.index(item[0]))
