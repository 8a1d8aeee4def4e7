"""Opens the console's TCP port. Imports no web framework."""

import os
import socket

from edge_asd.config.schema import WebConfig
from edge_asd.errors import EdgeAsdError


def open_listener(web: WebConfig) -> socket.socket:
    is_ipv6 = ":" in web.host
    try:
        listener = socket.create_server(
            (web.host, web.port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            dualstack_ipv6=web.host == "::",
        )
    except OSError as error:
        # Not a ConfigError: the unit retries, because the address may not be assigned yet.
        raise EdgeAsdError(
            f"Cannot listen on {web.host} port {web.port}: {os.strerror(error.errno or 0)}. "
            "Set another web.host or web.port, or pass --port."
        ) from None
    # asyncio sets this only on its own sockets. Without it, a response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
