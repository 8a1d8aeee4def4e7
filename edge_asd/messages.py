"""The JSON payload types: stored in the history, and the source of the JSON Schemas and the tag list."""

from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema


def format_utc(unix_s: float) -> str:
    """Return `unix_s` in ISO 8601, in UTC with millisecond resolution."""
    text = datetime.fromtimestamp(unix_s, timezone.utc).isoformat(timespec="milliseconds")
    return text.replace("+00:00", "Z")


def _parse_time(value: Any) -> Any:
    if isinstance(value, str):
        return datetime.fromisoformat(value.replace("Z", "+00:00")).timestamp()
    return value


# Unix seconds in Python, an ISO 8601 string in JSON.
Time = Annotated[
    float,
    Field(gt=-1e9, lt=1e11),
    BeforeValidator(_parse_time),
    PlainSerializer(format_utc, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]
Level = Literal["normal", "warning", "alarm"]
AlarmState = Literal[
    "normal",
    "unacknowledged",
    "acknowledged",
    "returned_unacknowledged",
    "shelved",
    "suppressed_by_design",
    "out_of_service",
]
Pattern = Literal["sustained", "recurring", "clipping"]
Status = Literal["ok", "maintenance_required", "out_of_specification", "function_check", "failure"]

CONDITION_INTERVAL_S = 60

_BandsField = Annotated[
    tuple[tuple[float, float], ...], Field(description="Frequency bands that changed, as [low, high] in Hz")
]
_ViewField = Annotated[str | None, Field(description="The type of change that raised the score")]
_ResemblesField = Annotated[str | None, Field(description="The known fault that the audio matches")]
_TestField = Annotated[bool, Field(description="A test alarm, which indicates no machine fault")]
_AcknowledgedField = Annotated[bool, Field(description="An operator has acknowledged the event")]
_AcknowledgedByField = Annotated[str | None, Field(description="The user who acknowledged the event")]
_AcknowledgedAtField = Annotated[Time | None, Field(description="Time of the acknowledgement")]
_ShelvedByField = Annotated[str | None, Field(description="The user who shelved the alarm")]
_ShelvedAtField = Annotated[Time | None, Field(description="Time at which the alarm was shelved")]
_DescriptionField = Annotated[str | None, Field(description="The measured change as text; not a cause")]
_DisplayNameField = Annotated[str | None, Field(description="The machine's display name")]
_LocationField = Annotated[str | None, Field(description="The machine's location")]
_BandLevelField = Annotated[
    float | None, Field(description="Level of this octave band in dB relative to the calibration")
]
_ReplayField = Annotated[bool, Field(description="The source is a recording, not live audio")]


class Payload(BaseModel):
    """Base class of all payloads. NaN is serialized as null."""

    model_config = ConfigDict(frozen=True, defer_build=True, json_schema_serialization_defaults_required=True)
    kind: ClassVar[str]  # The last level of the MQTT topic.
    retained: ClassVar[bool] = False

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()


class Online(Payload):
    """The box's connection state. While it is offline, its retained alarm and health are stale."""

    kind = "online"
    retained = True

    online: bool = Field(description="The box is connected to the broker")
    time: Time | None = Field(None, description="Time of the change; null in the last will")
    version: str | None = Field(None, description="The edge-asd version")
    machines: tuple[str, ...] = Field((), description="Ids of the machines that the box monitors")
    replay: _ReplayField = False


class MachinePayload(Payload):
    machine: str = Field(description="The machine id")
    time: Time = Field(description="UTC timestamp from the box's clock")
    replay: _ReplayField = False


class Score(MachinePayload):
    """The anomaly score of the window that ends at `time`."""

    kind = "score"

    score: float | None = Field(description="Anomaly score: 0 is the baseline and 1 the alarm threshold")
    alarm: bool = Field(False, description="Alarm state, after the on and off delays")
    off: bool = Field(False, description="The machine is off, so the score raises no alarm")
    view: _ViewField = None
    bands_hz: _BandsField = ()


class Condition(MachinePayload):
    """Condition indicators of the close microphone, over the steady running time of the last minute."""

    kind = "condition"

    measured_s: int = Field(0, description="Steady running time measured; if 0, the indicators are null")
    run_hours: float = Field(description="Total running time while monitored, in hours")
    starts: int = Field(description="Total number of starts while monitored")
    level_dbfs: float | None = Field(None, description="RMS level from 44 Hz to 8 kHz, in dBFS")
    level_db: float | None = Field(None, description="That level in dB relative to the calibration")
    band_63_hz_db: _BandLevelField = None
    band_125_hz_db: _BandLevelField = None
    band_250_hz_db: _BandLevelField = None
    band_500_hz_db: _BandLevelField = None
    band_1000_hz_db: _BandLevelField = None
    band_2000_hz_db: _BandLevelField = None
    band_4000_hz_db: _BandLevelField = None
    band_8000_hz_db: _BandLevelField = None
    crest_factor: float | None = Field(None, description="Peak over RMS, as the mean over each second")
    kurtosis: float | None = Field(None, description="3 for Gaussian noise, and higher with impacts")


BAND_FIELDS = {int(name.split("_")[1]): name for name in Condition.model_fields if name.startswith("band_")}
"""The octave band fields of `Condition`, by centre frequency in Hz."""


class Finding(BaseModel):
    """One measured difference from the nearest normal audio, at the close microphone."""

    model_config = ConfigDict(frozen=True, defer_build=True, json_schema_serialization_defaults_required=True)

    kind: str = Field(description="impacts, modulation, transients, tone, pitch or noise")
    direction: str = Field(description="new, up, down or gone")
    frequency_hz: float | None = Field(None, description="The tone's frequency, or the repetition rate")
    band_hz: tuple[float, float] = Field(description="The band of the change, as [low, high]")
    change_db: float = Field(description="Change of that band's level; for transients, of its peak level")
    change_percent: float | None = Field(None, description="For pitch: the shift of all tones")
    ambient: bool = Field(False, description="The far microphone has half this change in power, or more")


class Alarm(MachinePayload):
    """The current alarm state of a machine."""

    kind = "alarm"
    retained = True

    active: bool = Field(description="Alarm state, after the on and off delays; false at warning level")
    level: Level = Field("normal", description="normal, warning or alarm")
    event_id: str | None = Field(None, description="Id of the open event")
    since: Time | None = Field(None, description="Start time of the open event")
    score: float | None = Field(None, description="The score at this state change")
    acknowledged: _AcknowledgedField = False
    shelved_until: Time | None = Field(None, description="Alarms are suppressed until this time")
    shadow: bool = Field(False, description="Shadow mode: events are recorded and no alarm is raised")
    test: _TestField = False
    count: int = Field(0, description="Total alarms raised; reveals an alarm that cleared between two polls")
    view: _ViewField = None
    bands_hz: _BandsField = ()
    resembles: _ResemblesField = None
    state: AlarmState = Field("normal", description="The ISA-18.2 state")
    unacknowledged_event_id: str | None = Field(
        None, description="Id of the open or cleared event that awaits acknowledgement"
    )
    acknowledged_by: _AcknowledgedByField = None
    acknowledged_at: _AcknowledgedAtField = None
    shelved_by: _ShelvedByField = None
    shelved_at: _ShelvedAtField = None
    description: _DescriptionField = None
    display_name: _DisplayNameField = None
    location: _LocationField = None


class Health(MachinePayload):
    """Whether the monitor can capture and score audio. This is not the condition of the machine."""

    kind = "health"
    retained = True

    ok: bool = Field(description="The monitor is operational")
    status: Status = Field(description="ok, or the NAMUR NE 107 class")
    reason: str = Field(description="Human-readable cause of the status")
    state: Literal["running", "off", "unknown"] = Field("unknown", description="running, off or unknown")
    display_name: _DisplayNameField = None
    location: _LocationField = None

    @property
    def invalidates_score(self) -> bool:
        """True if scoring has stopped, so that the latest score is stale."""
        return self.status in ("failure", "function_check")


class Event(MachinePayload):
    """One state change of an anomaly event. All messages about one event have the same `id`."""

    kind = "event"

    id: str = Field(description="The event id")
    seq: int = Field(0, description="Sequence number of the box's event messages; unchanged in a duplicate")
    change: str = Field(
        description="started, escalated, eased, acknowledged, shelved, unshelved, suppressed, unsuppressed, "
        "updated, cleared, marked or resolved"
    )
    active: bool = Field(False, description="Alarm state after this change")
    level: Level = Field(description="The highest level reached")
    start: Time = Field(description="Start time of the event")
    end: Time | None = Field(None, description="Time at which the event cleared")
    cause: str = Field("sound", description="sound, or stopped: silent while the PLC reports running")
    peak_score: float | None = Field(None, description="The highest score reached")
    view: _ViewField = None
    bands_hz: _BandsField = ()
    resembles: _ResemblesField = None
    nearest: tuple[str, float] | None = Field(None, description="Nearest normal recording: [name, start_s]")
    acknowledged: _AcknowledgedField = False
    shelved: bool = Field(False, description="The alarm was shelved")
    shadow: bool = Field(False, description="Recorded in shadow mode; never published")
    test: _TestField = False
    mark: Literal["normal", "fault"] | None = Field(None, description="The operator's label")
    note: str | None = Field(None, description="The operator's comment")
    pattern: Pattern = Field("sustained", description="What opened it: sustained, recurring or clipping")
    suppressed: bool = Field(False, description="The event is open, but inactive since the machine stopped")
    awaits_acknowledgement: bool = Field(False, description="Not acknowledged yet, whether open or cleared")
    acknowledged_by: _AcknowledgedByField = None
    acknowledged_at: _AcknowledgedAtField = None
    shelved_by: _ShelvedByField = None
    shelved_at: _ShelvedAtField = None
    unshelved_by: str | None = Field(None, description="The user who ended the shelving; null if it expired")
    marked_by: str | None = Field(None, description="The user who last changed the mark")
    marked_at: Time | None = Field(None, description="Time at which the mark last changed")
    resolved_by: str | None = Field(None, description="The user who resolved the event")
    resolved_at: Time | None = Field(None, description="Time of the resolution; null if unresolved")
    root_cause: str | None = Field(None, description="The cause that the user found")
    action: str | None = Field(None, description="The corrective action that the user took")
    resolution_note: str | None = Field(None, description="The user's comment on the resolution")
    description: _DescriptionField = None
    findings: tuple[Finding, ...] = Field((), description="The description as fields, most specific first")
    level_change_db: float | None = Field(None, description="Overall level against the nearest normal audio")
    display_name: _DisplayNameField = None
    location: _LocationField = None
    url: str | None = Field(None, description="The event's page, if the web console has an address")


class Reply(MachinePayload):
    """The response to a command."""

    kind = "reply"

    request_id: str | None = Field(None, description="Copied from the command")
    command: str | None = Field(None, description="The command name; null if the payload was not parsed")
    ok: bool = Field(description="The command succeeded")
    reason: str = Field(description="Human-readable result or error")


Change = Alarm | Health | Event
Measurement = Score | Condition
"""A periodic payload, which is sent with QoS 0 and not queued during an outage."""
PAYLOAD_TYPES: dict[str, type[Payload]] = {
    payload_type.kind: payload_type
    for payload_type in (Online, Alarm, Health, Score, Condition, Event, Reply)
}

LatestPayloads = dict[tuple[str, str], MachinePayload]
"""The most recent payload for each (machine, kind)."""


def update_latest(latest: LatestPayloads, payloads: Iterable[MachinePayload]) -> None:
    """Store `payloads` in `latest`, and remove the measurements that a health change invalidates."""
    for payload in payloads:
        latest[payload.machine, payload.kind] = payload
        if isinstance(payload, Health) and payload.invalidates_score:
            latest.pop((payload.machine, Score.kind), None)
            latest.pop((payload.machine, Condition.kind), None)
