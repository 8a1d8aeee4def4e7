"""Runs the console on uvicorn."""

import logging

import uvicorn

from edge_asd.config.schema import Config
from edge_asd.errors import ConfigError
from edge_asd_calibration.web.app import create_app
from edge_asd_calibration.web.listener import open_listener
from edge_asd_calibration.web.tls import prepare_certificate
from edge_asd_calibration.web.users import UserStore

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 400
_SHUTDOWN_TIMEOUT_S = 2


def serve_console(config: Config) -> None:
    """Serve until SIGINT or SIGTERM."""
    if not UserStore(config.state_dir).read_users():
        raise ConfigError(
            f"The console is off, because {config.state_dir} has no user",
            "Add one with `edge-asd users add NAME --role engineer`.",
        )
    cert_path, key_path = prepare_certificate(config) if config.web.uses_tls else (None, None)
    settings = uvicorn.Config(
        create_app(config),
        ssl_certfile=cert_path,
        ssl_keyfile=key_path,
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,  # A forged X-Forwarded-For would evade the limit on failed sign-ins.
        server_header=False,
        ws="none",
        lifespan="off",
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    with open_listener(config.web) as listener:
        log.info("The console is at %s", config.web.display_url)
        uvicorn.Server(settings).run([listener])
