"""The configuration schema: one immutable model for each section, and `Config` as their root."""

import ipaddress
import os
import re
import socket
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from urllib.parse import quote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from edge_asd.errors import ConfigError

DEFAULT_MACHINE = "machine"
MAX_ID_BYTES = 128
MAX_LABEL_LENGTH = 100
TLS_PORT = 8883
# Keyed by (transport, uses TLS).
_DEFAULT_PORTS = {
    ("tcp", False): 1883,
    ("tcp", True): TLS_PORT,
    ("websockets", False): 80,
    ("websockets", True): 443,
}

CommandName = Literal["acknowledge", "shelve", "test_alarm", "mark", "undo", "resolve"]
Method = Literal["multi_view", "beam", "adabeam", "freq_ap", "global_ap"]
Pooling = Literal["mean", "max", "rdp"]
Rescaling = Literal["none", "density", "varmin", "smote"]


def validate_id(text: str) -> str:
    """Return `text` if it is valid as an MQTT topic level and as a directory name, or raise ValueError."""
    if reserved := re.search(r"[/+#]", text):
        suggestion = re.sub(r"[/+#]", "-", text)
        raise ValueError(f"an id is part of MQTT topics, which reserve {reserved[0]!r}; try {suggestion!r}")
    if not text.isprintable() or text != text.strip():
        raise ValueError("an id must not contain non-printable characters, or start or end with a space")
    if not 0 < len(text.encode()) <= MAX_ID_BYTES or text.startswith("."):
        raise ValueError(f"an id must have 1 to {MAX_ID_BYTES} bytes, and must not start with a dot")
    return text


def _validate_topic_level(text: str) -> str:
    if not 0 < len(text) <= 64 or not text.isprintable() or set(text) & set("+#/"):
        raise ValueError("it is part of an MQTT topic: use 1 to 64 printable characters, without + # or /")
    return text


def _validate_label(text: str) -> str:
    categories = map(unicodedata.category, text)
    if (
        not text.strip()
        or len(text) > MAX_LABEL_LENGTH
        or not {"Cc", "Cs", "Zl", "Zp"}.isdisjoint(categories)
    ):
        raise ValueError(
            f"expected one line of 1 to {MAX_LABEL_LENGTH} characters, without control characters"
        )
    return text.strip()


def _reject_blank_path(value: object) -> object:
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError("expected a path")
    return value


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    directory = (info.context or {}).get("directory", Path())
    return directory / os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises for an unknown user.


Id = Annotated[str, AfterValidator(validate_id)]
Label = Annotated[str, AfterValidator(_validate_label)]
TopicLevel = Annotated[str, AfterValidator(_validate_topic_level)]
# Relative to the config file's directory, so that it does not depend on the working directory.
ConfigPath = Annotated[Path, BeforeValidator(_reject_blank_path), AfterValidator(_resolve_path)]


class Section(BaseModel):
    """An immutable model that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class ScoringConfig(Section):
    """The scoring back ends, named as in their papers. An omitted key takes the model's default."""

    method: Method | None = None
    pooling: Pooling | None = Field(None, description="Pooling over time, for beam, freq_ap and global_ap")
    rdp_gamma: float | None = Field(None, ge=0, le=50)
    rescaling: Rescaling | None = None
    max_entries: int = Field(600, ge=16, le=20_000, description="Maximum number of windows in a bank")


class AlarmConfig(Section):
    """The conditions under which a score becomes an alarm. Delays are in audio time, not wall-clock time."""

    false_alarms_per_week: float = Field(1.0, gt=0, le=1000, description="The budget that sets the threshold")
    warning_score: float = Field(0.8, gt=0, le=1, description="A warning is an event, but not an alarm")
    # A 3 s transient overlaps up to 14 windows of 10 s, whose end times span 13 s.
    on_delay_s: float = Field(15, ge=0, le=86_400, description="How long the score must stay high")
    off_delay_s: float = Field(30, ge=0, le=86_400, description="How long the score must stay low to clear")
    start_grace_s: float = Field(30, ge=0, le=86_400, description="Audio ignored after the machine starts")
    stop_hold_s: float = Field(300, ge=0, le=86_400, description="How long an alarm stays active in a stop")
    shadow: bool = Field(False, description="Record events without raising alarms")


class RunningTag(Section):
    """The MQTT topic on which the PLC publishes the machine's run state."""

    topic: str = Field(pattern=r"^[^+#\x00]+$", max_length=1000, description="One topic, without wildcards")
    field: str | None = Field(None, description="The key of the value, if the payload is JSON")
    expires_s: float = Field(300, gt=0, description="The age at which a value becomes unknown")


class SparkplugConfig(Section):
    group: TopicLevel = "edge-asd"
    primary_host: TopicLevel | None = Field(None, description="Buffer data until this host is online")


class MqttConfig(Section):
    """The broker connection and the published formats."""

    host: str | None = Field(None, description="None disables publishing")
    port: int | None = Field(
        None, ge=1, le=65535, description="1883 or, with TLS, 8883. WebSockets: 80 or 443"
    )
    protocol: Literal["5", "3.1.1"] = "5"
    transport: Literal["tcp", "websockets"] = "tcp"
    websocket_path: str = "/mqtt"
    topic_prefix: str = Field("edge-asd", description="The topic levels before the box id")
    client_id: str | None = Field(None, description="By default edge-asd-json-<box>")
    keepalive_s: int = Field(10, ge=1, le=3600)
    username: str | None = None
    password_file: ConfigPath | None = Field(
        None, description="By default the systemd credential mqtt-password"
    )
    tls: bool | None = Field(None, description="By default on with a TLS port, ca_file, cert_file or alpn")
    tls_verify: bool = True
    alpn: str | None = Field(None, description="The protocol name to offer in the TLS handshake")
    ca_file: ConfigPath | None = Field(None, description="By default the system's CA certificates")
    cert_file: ConfigPath | None = None
    key_file: ConfigPath | None = Field(None, description="By default the systemd credential mqtt-key")
    allow_commands: tuple[CommandName, ...] = ()
    score_interval_s: int = Field(1, ge=1, le=3600)
    sparkplug: SparkplugConfig | None = None
    home_assistant: bool = False

    @field_validator("host")
    @classmethod
    def _validate_host(cls, host: str | None) -> str | None:
        if host is not None and (not re.fullmatch(r"[\w.:%-]+", host) or host.count(":") == 1):
            raise ValueError("expected only a host name or address; port, tls and username are separate keys")
        return host

    @field_validator("topic_prefix")
    @classmethod
    def _validate_topic_prefix(cls, prefix: str) -> str:
        levels = prefix.removesuffix("/").split("/")
        has_invalid_level = any(not level or level != level.strip() for level in levels)
        if has_invalid_level or not prefix.isprintable() or not re.fullmatch(r"[^$+#][^+#]{0,199}", prefix):
            raise ValueError(
                "expected topic levels such as plant/hall-2: at most 200 printable characters, "
                "without + or #, an empty level, a space beside a /, or a leading $"
            )
        return "/".join(levels)

    @field_validator("client_id")
    @classmethod
    def _validate_client_id(cls, client_id: str | None) -> str | None:
        if client_id is not None and not (client_id.isprintable() and 0 < len(client_id.strip()) <= 200):
            raise ValueError("expected 1 to 200 printable characters")
        return client_id

    @field_validator("websocket_path")
    @classmethod
    def _validate_websocket_path(cls, path: str) -> str:
        if not re.fullmatch(r"/[!-~]{0,4000}", path):
            raise ValueError("expected a URL path that starts with /, in ASCII without spaces, such as /mqtt")
        return path

    @field_validator("alpn")
    @classmethod
    def _validate_alpn(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[!-~]{1,255}", name):
            raise ValueError("expected one protocol name in ASCII without spaces, such as x-amzn-mqtt-ca")
        return name

    @field_validator("protocol", mode="before")
    @classmethod
    def _normalize_protocol(cls, value: Any) -> str:
        return str(value).removesuffix(".0")

    @field_validator("allow_commands", "sparkplug", mode="before")
    @classmethod
    def _expand_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Expand `true` to all commands, or to the Sparkplug defaults."""
        enabled, disabled = ({}, None) if info.field_name == "sparkplug" else (get_args(CommandName), ())
        if isinstance(value, list):
            return [str(name).replace("-", "_") for name in value]
        text = str(value).lower()
        if text in ("true", "yes", "on"):
            return enabled
        return disabled if text in ("false", "no", "off", "none") else value

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> "MqttConfig":
        if self.host is None and (overrides := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"{next(iter(overrides))} is set, but host is not: add the broker's host")
        if self.tls is False and (self.ca_file or self.cert_file or self.alpn):
            raise ValueError("tls is false, but ca_file, cert_file or alpn is set: remove one of the two")
        if self.transport == "tcp" and self.websocket_path != "/mqtt":
            raise ValueError("websocket_path needs `transport: websockets`")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if self.password_file and not self.username:
            raise ValueError("password_file needs username")
        return self

    @property
    def uses_tls(self) -> bool:
        is_tls_port = self.port in (TLS_PORT, _DEFAULT_PORTS[self.transport, True])
        is_implied = is_tls_port or bool(self.ca_file or self.cert_file or self.alpn)
        return is_implied if self.tls is None else self.tls

    @property
    def address(self) -> tuple[str, int]:
        return self.host or "localhost", self.port or _DEFAULT_PORTS[self.transport, self.uses_tls]


class StorageConfig(Section):
    """Retention limits."""

    history_days: int = Field(400, ge=8, le=3660, description="Days of scores, downsampled with age")
    evidence: bool = Field(True, description="Save a clip of each event. Clips can contain speech")
    evidence_before_s: int = Field(30, ge=10, le=120)
    evidence_after_s: int = Field(10, ge=0, le=120)
    evidence_event_s: int = Field(
        600,
        ge=0,
        le=3600,
        description="Seconds of an event that are saved whole for `mark normal`; 0 for none",
    )
    evidence_max_mb: float = Field(500, gt=0, description="For all machines; the oldest are deleted first")
    evidence_max_days: float = Field(30, gt=0)
    reference_max_mb: float = Field(8000, gt=0, description="Calibration audio, for each machine")


class MetricsConfig(Section):
    """The Prometheus endpoint, which is disabled unless `port` is set."""

    port: int | None = Field(None, ge=1, le=65535)
    host: str = Field("127.0.0.1", min_length=1, description="The endpoint has no authentication")


class WebConfig(Section):
    """The web console, which `edge-asd web` serves."""

    host: str = Field("127.0.0.1", description="The address to listen on. Beyond loopback it serves TLS")
    port: int = Field(8780, ge=1, le=65535)
    url: str | None = Field(None, description="The console's address for browsers. Events link to it")
    cert_file: ConfigPath | None = Field(None, description="By default a self-signed certificate")
    key_file: ConfigPath | None = Field(None, description="By default the systemd credential web-key")

    @field_validator("host")
    @classmethod
    def _validate_host(cls, host: str) -> str:
        if host != "localhost":
            try:
                return str(ipaddress.ip_address(host))
            except ValueError:
                raise ValueError("expected an IP address, such as 0.0.0.0 for all networks") from None
        return "127.0.0.1"

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str | None) -> str | None:
        """Return the form that a browser sends as its Origin."""
        if url is None:
            return None
        host_pattern = r"(?:[\w-]{1,63}\.){0,20}[\w-]{1,63}|\[[0-9a-f:.]{2,45}\]"
        match = re.fullmatch(rf"(https?)://({host_pattern})(?::(\d{{1,5}}))?/?", url.lower(), re.ASCII)
        if not match or not 0 < int(match[3] or 1) <= 65535:
            raise ValueError("expected an address without a path, in ASCII, such as https://box.example:8780")
        scheme, host, port = match.groups()
        if host.startswith("["):
            host = f"[{ipaddress.IPv6Address(host[1:-1])}]"
        is_default_port = not port or int(port) == (443 if scheme == "https" else 80)
        return f"{scheme}://{host}" if is_default_port else f"{scheme}://{host}:{int(port)}"

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> "WebConfig":
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if self.uses_tls and (self.url or "").startswith("http:"):
            raise ValueError("with this host or cert_file the console serves TLS: url must start with https")
        return self

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def uses_tls(self) -> bool:
        return bool(self.cert_file) or not self.is_loopback

    @property
    def display_url(self) -> str:
        """`url`, or else an address that is derived from `host` and `port`."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        if ipaddress.ip_address(self.host).is_unspecified:
            host = socket.gethostname()
        return self.url or f"{'https' if self.uses_tls else 'http'}://{host}:{self.port}"

    def build_event_url(self, event_id: str) -> str | None:
        """Return None if other computers cannot reach the console."""
        is_reachable = self.url or not self.is_loopback
        return f"{self.display_url}/events/{quote(event_id, safe='')}" if is_reachable else None


class MachineConfig(Section):
    id: Id = DEFAULT_MACHINE
    display_name: Label | None = Field(None, description="Shown with the id; can change at any time")
    location: Label | None = None
    device: str | None = Field(None, min_length=1, description="A sound card's name; None is the default")
    close_channel: int = Field(0, ge=0, le=255)
    far_channel: int | None = Field(None, ge=0, le=255)
    running: RunningTag | None = None
    alarm: AlarmConfig = Field(default_factory=AlarmConfig, description="Inherits the top-level alarm keys")

    @property
    def channels(self) -> tuple[int, ...]:
        """The device channels of this machine's microphones, close first."""
        return (self.close_channel,) if self.far_channel is None else (self.close_channel, self.far_channel)

    @property
    def labels(self) -> dict[str, str]:
        """The display name and the location by key, if they are set."""
        return self.model_dump(include={"display_name", "location"}, exclude_none=True)

    @field_validator("device")
    @classmethod
    def _reject_card_number(cls, device: str | None) -> str | None:
        if device and re.fullmatch(r"(\w+:(CARD=)?)?\d+(,.*)?", device):
            raise ValueError("a card's number changes between boots; use a name from `edge-asd devices`")
        return device

    @field_validator("far_channel")
    @classmethod
    def _validate_far_channel(cls, far_channel: int | None, info: ValidationInfo) -> int | None:
        if far_channel is not None and far_channel == info.data.get("close_channel"):
            raise ValueError("it is the same as close_channel; omit it for one microphone")
        return far_channel


class Config(Section):
    """The settings of one box and of the machines that it monitors."""

    state_dir: ConfigPath = Field(Path("state"), validate_default=True)
    box: Id = Field(default_factory=lambda: socket.gethostname().partition(".")[0] or "box")
    model: ConfigPath | None = Field(None, description="None is the embedded model")
    backend: Literal["auto", "cpu", "cuda", "tensorrt"] = "auto"
    scoring: ScoringConfig = Field(default_factory=ScoringConfig)
    alarm: AlarmConfig = Field(default_factory=AlarmConfig)
    mqtt: MqttConfig = Field(default_factory=MqttConfig)
    storage: StorageConfig = Field(default_factory=StorageConfig)
    metrics: MetricsConfig = Field(default_factory=MetricsConfig)
    web: WebConfig = Field(default_factory=WebConfig)
    machines: tuple[MachineConfig, ...] = Field(({},), validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_sections(cls, data: Any) -> Any:
        """Use the defaults for a section whose keys are all commented out."""
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}

    @field_validator("machines", mode="before")
    @classmethod
    def _inherit_alarm_keys(cls, machines: Any, info: ValidationInfo) -> Any:
        defaults = info.data["alarm"].model_dump(exclude_unset=True) if "alarm" in info.data else {}

        def merge_alarm_keys(machine: Any) -> Any:
            if isinstance(machine, dict) and isinstance(overrides := machine.get("alarm") or {}, dict):
                return {**machine, "alarm": defaults | overrides}
            return machine

        return list(map(merge_alarm_keys, machines)) if isinstance(machines, list | tuple) else machines

    @field_validator("machines")
    @classmethod
    def _validate_machine_ids(cls, machines: tuple[MachineConfig, ...]) -> tuple[MachineConfig, ...]:
        if not machines:
            raise ValueError("list at least one machine, or omit the key")
        machine_ids = set()
        for machine in machines:
            if machine.id in machine_ids:
                raise ValueError(f"two machines have the id {machine.id!r}; ids must be unique")
            machine_ids.add(machine.id)
        return machines

    def get_labels(self, machine_id: str) -> dict[str, str]:
        """Return a machine's labels, or {} if it is not configured."""
        return next((machine.labels for machine in self.machines if machine.id == machine_id), {})

    def get_single_machine(self) -> MachineConfig:
        """Return the machine for a command that operates on exactly one, or raise ConfigError."""
        if len(self.machines) > 1:
            machine_ids = ", ".join(machine.id for machine in self.machines)
            raise ConfigError(
                f"The config has several machines ({machine_ids}). Choose one with --machine ID."
            )
        return self.machines[0]

    def validate_for_daemon(self) -> "Config":
        """Return this config, or raise ConfigError if it is valid only for offline commands."""
        for machine in self.machines:
            if machine.running and not self.mqtt.host:
                raise ConfigError(f"{machine.id} has a running tag, which needs a broker: set mqtt.host.")
        return self
