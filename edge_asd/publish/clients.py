"""Creates the MQTT clients of a box, for the daemon, a replay and `check` alike."""

from collections.abc import Iterable

from edge_asd.publish.credentials import create_tls_context, read_password
from edge_asd.publish.json_client import JsonClient, TagCallback
from edge_asd.publish.reconnecting_client import ClientContext, ReconnectingClient


def create_clients(
    context: ClientContext, tag_topics: Iterable[str], on_tag: TagCallback | None
) -> list[ReconnectingClient]:
    """Return the JSON client first. Raises ConfigError if a password or certificate cannot be loaded."""
    mqtt = context.config.mqtt
    # Validate the credentials now: the client threads would only log the error and retry.
    read_password(mqtt)
    create_tls_context(mqtt)
    clients: list[ReconnectingClient] = [JsonClient(context, tag_topics, on_tag)]
    if mqtt.sparkplug:
        from edge_asd.publish.sparkplug import SparkplugClient  # Loads protobuf.

        clients.append(SparkplugClient(context))
    return clients
