"""Tests the broker with the daemon's own clients, without displacing a running daemon."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from edge_asd.config.schema import Config, MqttConfig
from edge_asd.errors import ConfigError
from edge_asd.publish.client_id import Role, build_client_id, is_client_id_reserved
from edge_asd.publish.clients import create_clients
from edge_asd.publish.commands import CommandDispatcher
from edge_asd.publish.connection import RESPONSE_TIMEOUT_S, describe_broker
from edge_asd.publish.reconnecting_client import ClientContext, ReconnectingClient
from edge_asd.publish.results import ProbeResult
from edge_asd.store.history_writer import HistoryWriter


def check_clients(config: Config, clients: Iterable[ReconnectingClient]) -> list[ProbeResult]:
    """Return the distinct results of the started `clients`. Publishes a test `reply` per machine."""
    results = []
    for client in clients:
        client_results = client.check_broker()
        if client.connected:
            results.append(ProbeResult("ok", _describe_connection(config.mqtt, client.client_id)))
        results += client_results
    return list(dict.fromkeys(results))


def probe_broker(config: Config, is_daemon_running: bool = False) -> list[ProbeResult]:
    """Return the results of new connections, or none if mqtt.host is unset.

    They have the daemon's client ids and wills, unless `is_daemon_running` or the box is found to be online.
    """
    if not config.mqtt.host:
        return []
    try:
        with _open_clients(config, "guest") as (context, clients):
            clients[0].start()
            clients[0].first_attempt_done.wait()
            is_online = context.live_box_detected.is_set()
        is_id_in_use = is_online or is_daemon_running or is_client_id_reserved(config)
        with _open_clients(config, "guest" if is_id_in_use else "check") as (_, clients):
            for client in clients:
                client.start()
            results = check_clients(config, clients)
    except ConfigError as error:
        return [ProbeResult("failed", "Cannot load the broker password or certificates", str(error))]
    if not is_id_in_use:
        return results
    if not is_online:  # The guest cannot read what the daemon publishes, so the ACL may be by client id.
        results = [
            replace(result, outcome="warning") if result.may_depend_on_client_id else result
            for result in results
        ]
    daemon_id = build_client_id(config, "json", "live")
    summary = (
        f"Rules for the client id {daemon_id} were not tested, because a running edge-asd may be using it"
    )
    remedy = "Reload the service if the config has changed, and run check with its --config and --state."
    return [*results, ProbeResult("warning", summary, remedy)]


@contextmanager
def _open_clients(config: Config, role: Role) -> Iterator[tuple[ClientContext, list[ReconnectingClient]]]:
    """The clients have a temporary history, so the box's outbox and Sparkplug bdSeq are unaffected."""
    with ExitStack() as stack:
        state_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        history_writer = stack.enter_context(HistoryWriter(state_dir, config.storage))
        context = ClientContext(config, history_writer, CommandDispatcher(config, None), role)
        tag_topics = [machine.running.topic for machine in config.machines if machine.running]
        clients = create_clients(context, tag_topics, None)
        for client in clients:
            stack.callback(client.join, RESPONSE_TIMEOUT_S)
            stack.callback(client.stop)
        yield context, clients


def _describe_connection(mqtt: MqttConfig, client_id: str) -> str:
    tls = "without TLS" if not mqtt.uses_tls else "with TLS" if mqtt.tls_verify else "with unverified TLS"
    user = f" as {mqtt.username}" if mqtt.username else ""
    transport = " over WebSockets" if mqtt.transport == "websockets" else ""
    protocol = f"MQTT {mqtt.protocol}{transport}"
    return f"Connected to {describe_broker(mqtt)}{user}, {tls}, {protocol}, client id {client_id}"
