"""Options and parameter types shared by the commands. Imports no numeric library."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import wraps
from pathlib import Path
from typing import Any

import click

from edge_asd.config.load import load_config
from edge_asd.config.schema import Config
from edge_asd.errors import ConfigError
from edge_asd.utils.formatting import parse_duration

CommandCallback = Callable[..., Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print machine-readable JSON.")


class DurationType(click.ParamType):
    """Converts to seconds. Only 0 may omit the unit, because `shelve 30` is ambiguous."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if isinstance(value, float) or value == "0":
            return float(value)
        try:
            return parse_duration(value)
        except ValueError as error:
            self.fail(f"{error}.", param, ctx)


class TimeType(click.ParamType):
    """Converts an ISO 8601 timestamp, by default in local time, or an age such as 7d to Unix seconds."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        with suppress(ValueError):
            return max(0, time.time() - parse_duration(value))
        try:
            return datetime.fromisoformat(value.replace("Z", "+00:00")).timestamp()
        except (ValueError, OverflowError):
            expected = "2025-03-31, '2025-03-31 14:00', or an age: 12h, 7d, 4w"
            self.fail(f"{value!r} is not a time. Expected {expected}.", param, ctx)


def time_range_options(callback: CommandCallback) -> CommandCallback:
    """Add --since and --until to a command, which receives them in Unix seconds, or None if omitted."""

    @click.option("--since", type=TimeType(), help="Start: a local time, or an age such as 7d.")
    @click.option("--until", type=TimeType(), help="End, in the format of --since.")
    @wraps(callback)
    def call_with_range(*args: Any, since: float | None, until: float | None, **kwargs: Any) -> Any:
        if since is not None and until is not None and since >= until:
            raise click.UsageError(f"--since must be before --until, but is {since - until:.0f} s after it.")
        return callback(*args, since=since, until=until, **kwargs)

    return call_with_range


def _complete_machine_id(ctx: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    try:
        machines = load_config(ctx.params.get("config")).machines
    except ConfigError:
        return []
    return [machine.id for machine in machines if machine.id.startswith(prefix)]


_CONFIG_OPTIONS = {
    "config": click.option(
        "--config",
        type=click.Path(path_type=Path, readable=False),
        metavar="FILE",
        envvar="EDGE_ASD_CONFIG",
        show_envvar=True,
        help="The config file. Without one, every key has its default.",
    ),
    "state": click.option(
        "--state",
        type=click.Path(path_type=Path, file_okay=False, readable=False),
        metavar="DIR",
        help="The directory of banks, history and evidence. Overrides state_dir.",
    ),
    "machine": click.option(
        "--machine", metavar="ID", shell_complete=_complete_machine_id, help="Select only this machine."
    ),
    "model": click.option(
        "--model", type=click.Path(path_type=Path), help="An exported model. Overrides the embedded model."
    ),
}


def config_options(
    *, state: bool = True, machine: bool = True, model: bool = True
) -> Callable[[CommandCallback], CommandCallback]:
    """Add --config and the enabled overrides to a command, which receives them as one `config: Config`."""
    flags = {"model": model, "machine": machine, "state": state, "config": True}
    option_names = [name for name, is_enabled in flags.items() if is_enabled]

    def add_options(callback: CommandCallback) -> CommandCallback:
        @wraps(callback)
        def call_with_config(*args: Any, **kwargs: Any) -> Any:
            other_kwargs = {name: value for name, value in kwargs.items() if name not in option_names}
            return callback(*args, config=load_config_from_options(), **other_kwargs)

        for name in option_names:
            _CONFIG_OPTIONS[name](call_with_config)
        return call_with_config

    return add_options


def load_config_from_options(machine_id: str | None = None) -> Config:
    """Load the config that the current command's options select. A daemon reload calls this again.

    machine_id: overrides --machine.
    """
    params = click.get_current_context().params
    return load_config(
        params["config"],
        state_dir=params.get("state"),
        machine=machine_id or params.get("machine"),
        model=params.get("model"),
    )


def get_machine_option() -> str | None:
    """Return the current command's --machine value, or None if it was omitted."""
    return click.get_current_context().params["machine"]
