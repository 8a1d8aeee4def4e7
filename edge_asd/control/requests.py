"""The commands and their arguments. The command line, the socket and MQTT share this validation.

The names, docstrings and fields of REMOTE_COMMANDS are published in docs/schemas/command.json.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from edge_asd.errors import EdgeAsdError
from edge_asd.store.archive import MAX_DURATION_S, MAX_TEXT_LENGTH, ImportedRecordings
from edge_asd.store.history import ResolutionAction
from edge_asd.store.versions import MAX_RECORDINGS, Name
from edge_asd.utils.formatting import replace_unprintable

MAX_SHELVE_S = 30 * 86_400
MAX_TEST_ALARM_S = 3600
MAX_CALIBRATION_MINUTES = 24 * 60
MAX_EVENT_ID_LENGTH = 200
MAX_LISTED_EVENTS = 20_000
_MAX_QUOTED_LENGTH = 40


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number of seconds")
    return value


def _reject_control_characters(text: str) -> str:
    # split() also removes the control characters that count as whitespace, such as form feed.
    if re.search(r"[\x0b\x0c\x1c-\x1f\x85]", text) or not "".join(text.split()).isprintable():
        raise ValueError("expected text without control characters")
    return text


def _require_printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("expected one line without control characters")
    return text


def _format_source(value: Any) -> Any:
    return replace_unprintable(value[:MAX_TEXT_LENGTH]) if isinstance(value, str) else value


Source = Annotated[str, BeforeValidator(_format_source)]
Seconds = Annotated[float, BeforeValidator(_reject_boolean)]
EventId = Annotated[str, Field(max_length=MAX_EVENT_ID_LENGTH), AfterValidator(_require_printable)]
Line = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_require_printable)]
Note = Annotated[str, Field(max_length=1000), AfterValidator(_reject_control_characters)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, populate_by_name=True
    )


class Request(_StrictModel):
    machine: str | None = Field(None, description="Machine id. Over MQTT, the topic determines it")
    by: Line | None = Field(None, description="The person who gives the command; stored, but not verified")


class Status(Request):
    """Return the daemon's status."""


class CheckBroker(Request):
    """Test the broker on the daemon's own connections, if it runs with these broker settings."""

    settings_hashes: frozenset[str]


class Events(Request):
    """Return the latest events, the latest operator `actions`, or one event with its actions."""

    limit: int = Field(20, ge=1, le=MAX_LISTED_EVENTS)
    since: float | None = None
    actions: bool = False
    event_id: EventId | None = None


class Acknowledge(Request):
    """Acknowledge an open or cleared event."""

    event_id: EventId | None = Field(None, description="Defaults to the event that the alarm shows")


class Resolve(Request):
    """Close an event and store the findings. Nothing is learned. Omitted fields keep their stored values."""

    event_id: EventId
    cause: Line | None = Field(None, description="The cause that was found, stored as root_cause")
    action: ResolutionAction | None = Field(None, description="All but inspected and none are repairs")
    note: Note | None = None


class Shelve(Request):
    """Suppress alarms for a duration."""

    duration_s: Seconds = Field(ge=0, le=MAX_SHELVE_S, description="0 ends the shelving")


class TestAlarm(Request):
    """Raise an alarm that is flagged as a test."""

    duration_s: Seconds = Field(30, ge=1, le=MAX_TEST_ALARM_S)


class Mark(Request):
    """Add the audio of an event to the bank, as normal or as a fault."""

    verdict: Literal["normal", "fault"] = Field(alias="as")
    event_id: EventId | None = Field(None, description="Defaults to the machine's latest event")
    name: Name | None = Field(None, description="Name of the fault or of the operating mode")
    note: Note | None = None


class Undo(Request):
    """Undo the bank's last change, if that was a mark."""


class Revert(Request):
    """Undo the bank's last change of any kind, or restore version `to`."""

    to: int | None = Field(None, ge=0, le=10**9)


class Forget(Request):
    """Remove the recordings whose id, event, label, source or kind is `what`."""

    what: str


class Exclude(Request):
    """Exclude the normal audio from `start_s` of `recording` to `end_s` of `last_recording`."""

    recording: str
    start_s: float = Field(ge=0)
    end_s: float = Field(gt=0)
    last_recording: str | None = Field(None, description="Defaults to `recording`")
    include: bool = Field(False, description="Include the audio instead")


class Rebuild(Request):
    """Fit the current bank version to the loaded model."""


class Upload(_StrictModel):
    """A client's audio file, which the handler reads as float32 samples at 16 kHz."""

    source: Source
    channels: Literal[1, 2]
    duration_s: float = Field(ge=0, le=MAX_DURATION_S)


class Calibrate(Request):
    """Add `minutes` of live audio, or else `files`, to the bank."""

    kind: Literal["normal", "noise", "fault"] = "normal"
    name: Name | None = None
    replace: bool = False
    minutes: float | None = Field(None, gt=0, le=MAX_CALIBRATION_MINUTES)
    files: tuple[Upload, ...] = Field((), max_length=MAX_RECORDINGS, fail_fast=True)


class Listen(Request):
    """Stream the machine's live audio to the client, as float32 samples at 16 kHz."""

    duration_s: float = Field(gt=0, le=3600)


class Export(Request):
    """Stream an export of the banks, or only of `faults`, to the client."""

    faults: tuple[str, ...] = Field((), max_length=MAX_RECORDINGS, fail_fast=True)


class Import(Request):
    """Import recordings, whose FLAC files the handler reads from the client."""

    source: Source
    faults_only: bool
    recordings: ImportedRecordings


REMOTE_COMMANDS: dict[str, type[Request]] = {
    "acknowledge": Acknowledge,
    "shelve": Shelve,
    "test_alarm": TestAlarm,
    "mark": Mark,
    "undo": Undo,
    "resolve": Resolve,
}
LOCAL_COMMANDS: dict[str, type[Request]] = REMOTE_COMMANDS | {
    request_type.__name__.lower(): request_type
    for request_type in (Status, Events, Revert, Forget, Exclude, Rebuild, Calibrate, Listen, Export, Import)
}
LOCAL_COMMANDS["check_broker"] = CheckBroker


def parse_request(fields: dict[str, Any], commands: dict[str, type[Request]] = LOCAL_COMMANDS) -> Request:
    """Validate {"command": name, **arguments}. Error messages have a bounded length, whatever the input."""
    arguments = dict(fields)
    name = arguments.pop("command", None)
    if not isinstance(name, str) or name not in commands:
        raise EdgeAsdError(
            f"Unknown command {str(name)[:_MAX_QUOTED_LENGTH]!r}. Expected one of: {', '.join(commands)}."
        )
    try:
        return commands[name].model_validate(arguments)
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, details["loc"]))[:_MAX_QUOTED_LENGTH]
        value = ascii(details["input"])[:_MAX_QUOTED_LENGTH]
        problem = {"extra_forbidden": "is unknown", "missing": "is required"}.get(
            details["type"], f"has the invalid value {value}: {details['msg'].removeprefix('Value error, ')}"
        )
        raise EdgeAsdError(f"{name}: the argument {key!r} {problem}.") from None
