"""The broker check: on the running daemon's connections if possible, and otherwise on new ones."""

from collections.abc import Sequence

from edge_asd.config.schema import Config
from edge_asd.control.client import send_command
from edge_asd.errors import DaemonNotRunningError, EdgeAsdError
from edge_asd.publish.probe import probe_broker
from edge_asd.publish.results import BrokerCheckResult, ProbeResult, hash_broker_settings
from edge_asd_calibration.check.result import CheckResult

_DAEMON_TIMEOUT_S = 60  # Covers several broker timeouts on each of the daemon's connections.


def check_broker(config: Config) -> list[CheckResult]:
    if not config.mqtt.host:
        message = "none is configured, so alarms are not published"
        return [CheckResult("broker", "warning", message, "Set mqtt.host in the config.")]
    return [
        CheckResult("broker", probe.outcome, probe.summary, probe.remedy) for probe in _run_probes(config)
    ]


def _run_probes(config: Config) -> Sequence[ProbeResult]:
    request = {"command": "check_broker", "settings_hashes": sorted(hash_broker_settings(config))}
    try:
        response = send_command(config.state_dir, request, _DAEMON_TIMEOUT_S)
    except DaemonNotRunningError:
        return probe_broker(config)
    except (EdgeAsdError, OSError):  # The daemon is inaccessible, unresponsive or of an older release.
        return probe_broker(config, is_daemon_running=True)
    assert isinstance(response, BrokerCheckResult)
    return response.results or probe_broker(config, is_daemon_running=True)
