"""Command results and their JSON form. Field names are the `--json` names. Imports no numeric library."""

from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter

from edge_asd.banks.results import BankResult, ExportResult, IngestResult
from edge_asd.control import requests
from edge_asd.messages import Event
from edge_asd.publish.results import BrokerCheckResult
from edge_asd.store.history import OperatorAction


@dataclass(frozen=True)
class ActionResult:
    """The result of `acknowledge`, `shelve`, `resolve` or `test_alarm`."""

    machine: str
    reason: str
    event_id: str | None = None


@dataclass(frozen=True)
class MachineStatus:
    """`alarm`, `health` and `condition` are the MQTT payloads as JSON; `bank` is the version number."""

    state: str
    score: float | None = None
    alarm: dict[str, Any] | None = None
    health: dict[str, Any] | None = None
    bank: int | None = None
    provisional: bool | None = None
    typical_score: float | None = None
    condition: dict[str, Any] | None = None
    display_name: str | None = None
    location: str | None = None


@dataclass(frozen=True)
class StatusResult:
    """`broker` is the connection state, or None if no broker is configured."""

    model: str | None
    backend: str | None
    broker: bool | None
    machines: dict[str, MachineStatus]
    backend_warning: str | None = None
    loop_age_s: float | None = None
    """Seconds since the scoring loop last ran, which is the age of the machines' values."""


@dataclass(frozen=True)
class EventsResult:
    events: tuple[Event, ...]
    actions: tuple[OperatorAction, ...] = ()


@dataclass(frozen=True)
class ListenResult:
    """The capture settings of the machine whose audio was streamed."""

    channels: tuple[int, ...]
    device: str | None


@dataclass(frozen=True)
class MultiImportResult:
    """The result of an import into several machines."""

    machines: tuple[IngestResult, ...]
    reason: str
    problems: tuple[str, ...]
    notes: tuple[str, ...]


CommandResult = (
    ActionResult
    | BankResult
    | BrokerCheckResult
    | EventsResult
    | ExportResult
    | IngestResult
    | ListenResult
    | MultiImportResult
    | StatusResult
)

_RESULT_TYPES: dict[type[requests.Request], type[CommandResult]] = {
    requests.Acknowledge: ActionResult,
    requests.Calibrate: IngestResult,
    requests.CheckBroker: BrokerCheckResult,
    requests.Events: EventsResult,
    requests.Exclude: BankResult,
    requests.Export: ExportResult,
    requests.Forget: BankResult,
    requests.Import: IngestResult,
    requests.Listen: ListenResult,
    requests.Mark: IngestResult,
    requests.Rebuild: BankResult,
    requests.Resolve: ActionResult,
    requests.Revert: BankResult,
    requests.Shelve: ActionResult,
    requests.Status: StatusResult,
    requests.TestAlarm: ActionResult,
    requests.Undo: BankResult,
}
# These fields are omitted from the JSON when they are None; all others are written as null.
_OPTIONAL_FIELDS = frozenset({"new_sound", "would_alarm_again", "kind", "event_id", "file"})


def serialize_result(result: CommandResult) -> dict[str, Any]:
    """Return the JSON-serializable form that `--json` and the control socket use."""
    if isinstance(result, EventsResult):
        return dict(TypeAdapter(EventsResult).dump_python(result, mode="json"))
    return asdict(result, dict_factory=_omit_unset_fields)


def deserialize_result(request: requests.Request, fields: dict[str, Any]) -> CommandResult:
    """Return the result of `request`, given its serialized form."""
    return TypeAdapter(_RESULT_TYPES[type(request)]).validate_python(fields)


def _omit_unset_fields(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in items if value is not None or name not in _OPTIONAL_FIELDS}
