"""MQTT client ids. A broker disconnects a client when another one connects with the same id."""

import errno
import hashlib
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from edge_asd.config.schema import Config

Role = Literal["live", "replay", "check", "guest"]
"""`check` tests the broker with the daemon's client id. `guest` does so while a daemon may be using it."""


def build_client_id(config: Config, destination: str, role: Role) -> str:
    if custom_id := config.mqtt.client_id:
        daemon_id = custom_id if destination == "json" else f"{custom_id}-{destination}"
    else:
        daemon_id = f"edge-asd-{destination}-{config.box}"
    if role == "guest":
        return build_unique_client_id(daemon_id, "check")
    return f"{daemon_id}-replay" if role == "replay" else daemon_id


def build_unique_client_id(base_id: str, command_name: str) -> str:
    return f"{base_id}-{command_name}-{secrets.token_hex(4)}"


@contextmanager
def reserve_client_id(config: Config) -> Iterator[bool]:
    """Mark the daemon's client id as in use on this computer. Yield False if it already is.

    The mark is a name in the abstract socket namespace: it is independent of the state directory and of
    the broker's ACL, and the kernel removes it when the process dies. The socket accepts no connections.
    """
    key = repr((*config.mqtt.address, build_client_id(config, "json", "live")))
    with socket.socket(socket.AF_UNIX) as marker:
        try:
            marker.bind(f"\0edge-asd-mqtt-{hashlib.sha256(key.encode()).hexdigest()}")
            is_free = True
        except OSError as error:
            is_free = error.errno != errno.EADDRINUSE
        yield is_free


def is_client_id_reserved(config: Config) -> bool:
    with reserve_client_id(config) as is_free:
        return not is_free
