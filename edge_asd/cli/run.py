"""`edge-asd run`."""

import signal
import sys
from pathlib import Path

import click

from edge_asd.capture.cards import SHARED_MICROPHONE_REMEDY, describe_shared_microphones
from edge_asd.cli.options import config_options, load_config_from_options
from edge_asd.config.schema import Config, MetricsConfig, MqttConfig
from edge_asd.daemon.logs import configure_logging
from edge_asd.daemon.supervisor import Supervisor
from edge_asd.errors import ConfigError

_INPUT_PATH = click.Path(path_type=Path, readable=False)


@click.command("run")
@click.option(
    "--input",
    "input_paths",
    type=_INPUT_PATH,
    multiple=True,
    metavar="FILE...",
    help="Replay these recordings.",
)
@click.argument("extra_paths", type=_INPUT_PATH, nargs=-1, metavar="")
@click.option(
    "--publish", "should_publish", is_flag=True, help="With --input, also publish to MQTT and Prometheus."
)
@click.option("--validate", "validate_only", is_flag=True, help="Validate the config and exit.")
@config_options()
def run_daemon(
    config: Config,
    input_paths: tuple[Path, ...],
    extra_paths: tuple[Path, ...],
    should_publish: bool,
    validate_only: bool,
) -> None:
    """Monitor the machines and publish their alarms until stopped.

    SIGHUP reloads the config. With --input, files or directories are replayed in order at full speed, with
    history and evidence as in a live run, and then the command exits. A replay publishes only with
    --publish, retains no message, and refuses to publish while the box is running live.
    """
    if extra_paths and len(input_paths) != 1:
        raise click.UsageError(
            f"Found {len(input_paths)} --input options. Expected one --input, followed by all recordings."
        )
    if should_publish and not input_paths:
        raise click.UsageError("--publish needs --input. A live run always publishes.")
    if should_publish and not _has_outputs(config):
        raise ConfigError("--publish needs mqtt.host or metrics.port in the config, and neither is set.")
    if input_paths and not validate_only:
        _replay_files(config if should_publish else _disable_outputs(config), [*input_paths, *extra_paths])
        return
    config.validate_for_daemon()
    if not validate_only:
        _monitor_live(config)
        return
    for warning in describe_shared_microphones(config.machines):
        click.echo(f"Warning: {warning}. {SHARED_MICROPHONE_REMEDY}", err=True)


def _has_outputs(config: Config) -> bool:
    return bool(config.mqtt.host or config.metrics.port)


def _disable_outputs(config: Config) -> Config:
    if _has_outputs(config):
        click.echo("This replay publishes nothing. Add --publish to send its messages.", err=True)
    return config.model_copy(update={"mqtt": MqttConfig(), "metrics": MetricsConfig()})


def _monitor_live(config: Config) -> None:
    # Installs the signal handlers first: a signal during the slow numeric imports would kill the process.
    supervisor = Supervisor()

    from edge_asd.daemon.live import run_live

    configure_logging(rate_limited=True)
    run_live(config, lambda: load_config_from_options().validate_for_daemon(), supervisor)


def _replay_files(config: Config, paths: list[Path]) -> None:
    from edge_asd.daemon.replay import replay_recordings  # Defers the numeric libraries, as above.

    errors = []

    def report_error(error: Exception) -> None:
        errors.append(error)
        click.echo(f"Error: {error}", err=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    configure_logging(rate_limited=False)
    replay_recordings(config, paths, report_error)
    if errors:
        sys.exit(1)
