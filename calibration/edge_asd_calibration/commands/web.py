"""`edge-asd web`."""

import logging
from contextlib import suppress

import click

from edge_asd.cli.options import config_options
from edge_asd.config.schema import Config
from edge_asd.daemon.logs import configure_logging
from edge_asd_calibration.commands.options import port_option


@click.command("web")
@port_option
@click.option("--quiet", is_flag=True, help="Log only warnings and errors.")
@config_options(machine=False, model=False)
def start_console(config: Config, port: int | None, quiet: bool) -> None:
    """Serve the web console, beside the running service.

    It needs a user from `edge-asd users add`. By default it listens on loopback only. On any other web.host
    it serves TLS, with a self-signed certificate unless web.cert_file is set.
    """
    from edge_asd_calibration.web.server import serve_console  # Defers FastAPI and NumPy.

    configure_logging(rate_limited=False)
    logging.getLogger().setLevel(logging.WARNING if quiet else logging.INFO)
    web = config.web.model_copy(update={"port": port or config.web.port})
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again after its shutdown.
        serve_console(config.model_copy(update={"web": web}))
