"""The results of a broker check, which a daemon sends over its control socket. Imports no MQTT library."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from edge_asd.config.schema import Config


@dataclass(frozen=True)
class ProbeResult:
    outcome: Literal["ok", "warning", "failed"]
    summary: str
    remedy: str | None = None
    may_depend_on_client_id: bool = False


@dataclass(frozen=True)
class BrokerCheckResult:
    """`results` is empty if the daemon runs with other broker settings than the requested ones."""

    results: tuple[ProbeResult, ...]


def hash_broker_settings(config: Config) -> set[str]:
    """Return a digest of each machine's broker settings, independent of the working directory."""
    paths = {key: path.resolve() for key, path in config.mqtt if key.endswith("_file") and path}
    mqtt_json = config.mqtt.model_copy(update=paths).model_dump_json()
    settings = [(config.box, mqtt_json, machine.id, machine.running) for machine in config.machines]
    return {hashlib.sha256(repr(values).encode()).hexdigest() for values in settings}
