"""The Prometheus endpoint. Metrics are computed at scrape time, so a score costs one dict assignment."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_asd.config.schema import Config
from edge_asd.messages import (
    BAND_FIELDS,
    Change,
    Condition,
    LatestPayloads,
    Measurement,
    Status,
    update_latest,
)

if TYPE_CHECKING:  # Avoids loading paho when no broker is configured.
    from edge_asd.publish.reconnecting_client import ReconnectingClient

BIND_RETRY_INTERVAL_S = 30

# (name, payload kind, help text, value getter). A machine without that payload has no sample.
_GAUGES: tuple[tuple[str, str, str, Callable[[Any], float | None]], ...] = (
    ("score", "score", "0 is the baseline and 1 the alarm threshold", lambda score: score.score),
    ("score_timestamp_seconds", "score", "End time of the latest window", lambda score: score.time),
    ("alarm_active", "alarm", "Alarm state, after the on and off delays", lambda alarm: alarm.active),
    ("alarm_warning", "alarm", "The level is warning", lambda alarm: alarm.level == "warning"),
    ("alarm_acknowledged", "alarm", "The event is acknowledged", lambda alarm: alarm.acknowledged),
    ("alarm_shelved", "alarm", "Alarms are suppressed", lambda alarm: alarm.shelved_until is not None),
    ("alarm_test", "alarm", "The alarm is a test alarm", lambda alarm: alarm.test),
    ("health_ok", "health", "The monitor is operational", lambda health: health.ok),
    ("machine_off", "health", "The machine is off", lambda health: health.state == "off"),
    ("level_dbfs", "condition", "RMS level while running", lambda condition: condition.level_dbfs),
    ("level_db", "condition", "Level relative to the calibration", lambda condition: condition.level_db),
    ("crest_factor", "condition", "Peak over RMS while running", lambda condition: condition.crest_factor),
    (
        "kurtosis",
        "condition",
        "3 for Gaussian noise, higher with impacts",
        lambda condition: condition.kurtosis,
    ),
)


class MetricsServer(Collector):
    """Serves /metrics over HTTP.

    A bind failure (port in use, or address not yet assigned at boot) must not stop the alarms, so it
    sets `problem` and is retried.
    """

    def __init__(self, config: Config, clients: "Sequence[ReconnectingClient]") -> None:
        self.problem: str | None = None
        self._config, self._clients = config.metrics, clients
        self._machines = config.machines
        self._latest: LatestPayloads = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._start_server()

    def submit_payloads(self, payloads: list[Change | Measurement]) -> None:
        update_latest(self._latest, payloads)
        if self.problem and time.monotonic() - self._last_bind_attempt_s > BIND_RETRY_INTERVAL_S:
            self._start_server()

    def close(self) -> None:
        if not self.problem:
            self._server.shutdown()
            self._server.server_close()

    def _start_server(self) -> None:
        host, port = self._config.host, self._config.port or 0
        try:
            self._server = start_http_server(port, host, self._registry)[0]
            self.problem = None
        except (OSError, UnicodeError) as error:
            self.problem = f"metrics cannot be served on {host}:{port}: {getattr(error, 'strerror', error)}"
        self._last_bind_attempt_s = time.monotonic()

    def collect(self) -> Iterator[Metric]:
        latest = self._latest.copy()

        def select_payloads(kind: str) -> list[Any]:
            return [payload for payload in latest.values() if payload.kind == kind]

        for name, kind, help_text, get_value in _GAUGES:
            gauge = GaugeMetricFamily(f"edge_asd_{name}", help_text, labels=["machine"])
            for payload in select_payloads(kind):
                value = get_value(payload)
                gauge.add_metric([payload.machine], math.nan if value is None else value)
            yield gauge
        alarm_count = CounterMetricFamily("edge_asd_alarms", "Total alarms raised", labels=["machine"])
        for alarm in select_payloads("alarm"):
            alarm_count.add_metric([alarm.machine], alarm.count)
        status = GaugeMetricFamily("edge_asd_health_status", "NAMUR NE 107", labels=["machine", "status"])
        for health in select_payloads("health"):
            for status_name in get_args(Status):
                status.add_metric([health.machine, status_name], health.status == status_name)
        connected = GaugeMetricFamily("edge_asd_broker_connected", "The client is connected", labels=["link"])
        outbox_size = GaugeMetricFamily("edge_asd_outbox_messages", "Undelivered changes", labels=["link"])
        for client in self._clients:
            connected.add_metric([client.destination], client.connected)
            outbox_size.add_metric([client.destination], len(client.outbox))
        yield from (alarm_count, status, connected, outbox_size)
        yield from _collect_conditions(select_payloads("condition"))
        labels = ["machine", "display_name", "location"]
        info = GaugeMetricFamily("edge_asd_machine_info", "Always 1; join on machine", labels=labels)
        for machine in self._machines:
            info.add_metric([machine.id, machine.display_name or machine.id, machine.location or ""], 1)
        yield info


def _collect_conditions(conditions: list[Condition]) -> Iterator[Metric]:
    band_level = GaugeMetricFamily(
        "edge_asd_band_level_db",
        "Octave band level relative to the calibration",
        labels=["machine", "band_hz"],
    )
    run_time = CounterMetricFamily("edge_asd_run_seconds", "Total running time", labels=["machine"])
    starts = CounterMetricFamily("edge_asd_starts", "Total number of starts", labels=["machine"])
    for condition in conditions:
        run_time.add_metric([condition.machine], round(condition.run_hours * 3600))
        starts.add_metric([condition.machine], condition.starts)
        for center_hz, field in BAND_FIELDS.items():
            level_db = getattr(condition, field)
            band_level.add_metric(
                [condition.machine, str(center_hz)], math.nan if level_db is None else level_db
            )
    yield from (band_level, run_time, starts)
