"""`edge-asd init`."""

import json
import os
import re
import shlex
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click

from edge_asd.capture.cards import SHARED_MICROPHONE_REMEDY, describe_shared_microphones, get_card_name
from edge_asd.capture.process import Device, list_devices
from edge_asd.cli.options import json_option
from edge_asd.cli.output import print_table
from edge_asd.config.edit import append_machine, quote_value
from edge_asd.config.load import load_config, parse_config
from edge_asd.config.schema import DEFAULT_MACHINE, Config, MachineConfig
from edge_asd.errors import ConfigError, EdgeAsdError
from edge_asd.utils.files import atomic_write_bytes
from edge_asd_calibration.commands.users import print_console_hint, prompt_until_valid, read_password
from edge_asd_calibration.web.users import UserStore, normalize_text, validate_user_name

_CONFIG_TEMPLATE = """\
# docs/config.md describes every key. Relative paths are resolved against this file's directory.

state_dir: {state_dir}  # banks, history and evidence

machines:  # one item per machine
  - id: {machine_id}  # its name in topics and commands
    {display_name}  # shown with the id, and can change at any time
    {location}
    {device}  # a name from `edge-asd devices`
    close_channel: {close_channel}  # the microphone at the machine; channels are numbered from 0
    {far_channel}  # the ambient microphone; omit if there is none

alarm:
  # shadow: true  # record events without raising alarms, for a trial period

mqtt:
  {host}  # without a host, nothing is published
  {port}
  # allow_commands: [acknowledge, shelve, test_alarm, mark, undo]

web:  # the console is off until `edge-asd users add` creates a user
  {web_host}  # for other computers too, with TLS; by default only this one
"""
# A Jetson lists about 20 inputs of its audio processing engine, which need routing and have no microphone.
_INTERNAL_DEVICE_PATTERN = re.compile(r"(?<![a-z0-9])(ape(?![a-z])|admaif|tegra)", re.IGNORECASE)


@dataclass(frozen=True)
class _Settings:
    """The values to write. The field names are keys of the --json output."""

    machine: str
    display_name: str | None
    location: str | None
    device: str | None
    close_channel: int
    far_channel: int | None
    host: str | None
    port: int | None


@dataclass(frozen=True)
class _ConsoleSetup:
    user_name: str
    password: str
    is_networked: bool


@click.command("init")
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    default="config.yaml",
    envvar="EDGE_ASD_CONFIG",
    show_envvar=True,
    help="The file to write. Default: config.yaml.",
)
@click.option("--machine", metavar="ID", help="The machine's name in topics and commands.")
@click.option("--display-name", metavar="TEXT", help="The machine's name for people. Default: none.")
@click.option("--location", metavar="TEXT", help="Where the machine is. Default: none.")
@click.option("--device", metavar="NAME", help="The sound card. Default: the first external one.")
@click.option("--close-channel", type=int, metavar="N", help="Default: the first unused channel.")
@click.option("--far-channel", metavar="N|none", help="Default: the next channel, if the card has one.")
@click.option("--broker", metavar="HOST[:PORT]", help="The MQTT broker. Default: none.")
@click.option("--state", "state_dir", type=click.Path(path_type=Path), metavar="DIR", help="Sets state_dir.")
@click.option(
    "--add", "should_add", is_flag=True, help="Add a machine to an existing file, and keep the rest."
)
@click.option("--force", is_flag=True, help="Overwrite an existing file, and back it up as FILE.bak.")
@json_option
def init_config(
    config_path: Path, state_dir: Path | None, should_add: bool, force: bool, as_json: bool, **options: Any
) -> None:
    """List the sound cards, and write a config file or add a machine to it.

    On a terminal, it prompts for omitted options.
    """
    interactive = sys.stdin.isatty() and not as_json
    if not (should_add or force) and config_path.exists() and not _has_only_defaults(config_path):
        should_add = interactive and click.confirm(f"{config_path} exists. Add a machine to it?", True)
        if not should_add:
            raise EdgeAsdError(
                f"{config_path} already exists. Add a machine with --add, or overwrite it with --force."
            )
    if should_add and (force or state_dir or options["broker"]):
        raise click.UsageError(
            "--add keeps the file's settings, so it takes no --force, --state or --broker."
        )
    machines = load_config(config_path).machines if should_add else ()
    try:
        devices = list_devices()
    except ConfigError:
        if not options["device"]:
            raise
        devices = []  # With --device, the config can be written on a computer without PortAudio.
    devices.sort(key=_rank_device)
    if devices and not as_json:
        rows = [
            (str(number), device.name, str(device.channels), device.description)
            for number, device in enumerate(devices, 1)
        ]
        print_table([("", "DEVICE", "CHANNELS", "DESCRIPTION"), *rows])
    settings = _collect_settings(options, devices, machines, interactive)
    console = _prompt_console_setup() if interactive and not should_add else None
    try:
        if should_add:
            content = append_machine(config_path.read_bytes(), _build_machine_keys(settings))
        else:
            text = _render_config(settings, state_dir.absolute() if state_dir else Path("state"), console)
            content = text.encode(errors="surrogateescape")
        config = parse_config(content)
    except ConfigError as error:
        raise click.UsageError(str(error)) from None
    _write_config(config_path, content)
    for warning in describe_shared_microphones(config.machines):
        click.echo(f"Warning: {warning}. {SHARED_MICROPHONE_REMEDY}", err=True)
    if as_json:
        cards = [asdict(device) for device in devices]
        click.echo(json.dumps({"config": str(config_path), **asdict(settings), "cards": cards}))
        return
    far_text = "no far microphone" if settings.far_channel is None else f"far {settings.far_channel}"
    action = "Added to" if should_add else "Wrote"
    click.echo(
        f"{action} {config_path}: {settings.machine} on {settings.device or 'no card'}, "
        f"close {settings.close_channel}, {far_text}."
    )
    if not settings.device:
        click.echo("No free sound card was found. Connect one, and set `device` from `edge-asd devices`.")
    if should_add:
        click.echo("A running service monitors it after: sudo systemctl reload edge-asd")
    if console:
        _add_console_user(load_config(config_path), console)
    elif not should_add:
        click.echo("For the web console, add a user: edge-asd users add NAME --role engineer")
    is_default_path = os.environ.get("EDGE_ASD_CONFIG") == str(config_path)
    config_argument = "" if is_default_path else f" --config {shlex.quote(str(config_path))}"
    click.echo(f"Next, while the machine runs: edge-asd check{config_argument}")


def _has_only_defaults(path: Path) -> bool:
    """Return True for a config that sets no key, such as the one the installer writes."""
    try:
        return load_config(path).model_dump() == load_config(state_dir=path.parent / "state").model_dump()
    except ConfigError:
        return False


def _is_internal(device: Device) -> bool:
    return "USB" not in device.description and bool(
        _INTERNAL_DEVICE_PATTERN.search(f"{device.name} {device.description}")
    )


def _rank_device(device: Device) -> tuple[bool, bool, bool]:
    """Sort USB cards first, then other hardware, then ALSA aliases, then internal inputs."""
    return _is_internal(device), not device.name.startswith("hw:"), "USB" not in device.description


def _get_used_channels(machines: Sequence[MachineConfig], device_name: str | None) -> set[int]:
    on_card = (machine for machine in machines if get_card_name(machine.device) == get_card_name(device_name))
    return {channel for machine in on_card for channel in machine.channels}


def _select_default_number(devices: Sequence[Device], machines: Sequence[MachineConfig]) -> int:
    """Return the number, from 1, of the first external device with an unused channel, or 0."""
    # An alias such as "default" leads to a card that is internal, or that the config has under another name.
    has_hardware = any(
        get_card_name(name).startswith("hw:")
        for name in (*(device.name for device in devices), *(machine.device for machine in machines))
    )
    for number, device in enumerate(devices, 1):
        is_eligible = not _is_internal(device) and (device.name.startswith("hw:") or not has_hardware)
        if is_eligible and len(_get_used_channels(machines, device.name)) < device.channels:
            return number
    return 0


def _collect_settings(
    options: dict[str, Any], devices: Sequence[Device], machines: Sequence[MachineConfig], interactive: bool
) -> _Settings:
    """machines: those of the config to which this one is added."""

    def resolve_option(key: str, prompt: str, default: Any, **prompt_options: Any) -> Any:
        if options[key] is not None:
            return options[key]
        return click.prompt(prompt, default, **prompt_options) if interactive else default

    device_name = options["device"]
    if device_name is None and devices:
        default_number = _select_default_number(devices, machines)
        number = resolve_option(
            "device", "Card, or 0 for another", default_number, type=click.IntRange(0, len(devices))
        )
        device_name = devices[number - 1].name if number else None
    if device_name is None and machines:
        # The service's open cards are not listed.
        if not interactive:
            configured = ", ".join(dict.fromkeys(machine.device or "default" for machine in machines))
            raise click.UsageError(
                f"No free card has an unused channel. Pass --device; the config has: {configured}."
            )
        device_name = click.prompt("Card name", machines[-1].device or "default")
    card_name = device_name and get_card_name(device_name)
    channel_count = next((device.channels for device in devices if device.name == card_name), None)
    default_id = f"{DEFAULT_MACHINE}-{len(machines) + 1}" if machines else DEFAULT_MACHINE
    machine_id = resolve_option("machine", "Machine ID", default_id)
    display_name, location = (
        resolve_option(key, f"{prompt} (optional)", "", show_default=False).strip() or None
        for key, prompt in (("display_name", "Display name"), ("location", "Location"))
    )
    used_channels = _get_used_channels(machines, device_name)
    default_close = min(set(range(len(used_channels) + 1)) - used_channels)
    close_channel = resolve_option("close_channel", "Channel of the microphone at the machine", default_close)
    has_next_channel = close_channel + 1 < (channel_count or 0) and close_channel + 1 not in used_channels
    default_far = str(close_channel + 1) if has_next_channel else "none"
    far_channel = _parse_far_channel(
        resolve_option("far_channel", "Channel of the ambient microphone, or none", default_far)
    )
    if channel_count and (max_channel := max(close_channel, far_channel or 0)) >= channel_count:
        raise click.UsageError(
            f"{device_name} has no channel {max_channel}. "
            f"Expected --close-channel and --far-channel from 0 to {channel_count - 1}."
        )
    broker = (
        "none" if machines else resolve_option("broker", "MQTT broker as HOST or HOST:PORT, or none", "none")
    )
    host, port = _parse_broker(broker)
    return _Settings(machine_id, display_name, location, device_name, close_channel, far_channel, host, port)


def _prompt_console_setup() -> _ConsoleSetup | None:
    if not click.confirm("Set up the web console?", False):
        return None
    user_name = prompt_until_valid("Name of its first user, an engineer", validate_user_name)
    return _ConsoleSetup(user_name, read_password(), click.confirm("Serve it to other computers too?", True))


def _add_console_user(config: Config, console: _ConsoleSetup) -> None:
    """With --force, the state directory can have this user already."""
    store = UserStore(config.state_dir)
    save_user = (
        store.update_user if normalize_text(console.user_name) in store.read_users() else store.add_user
    )
    save_user(console.user_name, "engineer", console.password)
    print_console_hint(config)


def _parse_far_channel(text: str) -> int | None:
    text = text.strip().lower()
    if not re.fullmatch(r"[0-9]{1,3}|none", text):
        raise click.UsageError(f"--far-channel is {text!r}. Expected a channel number or `none`.")
    return None if text == "none" else int(text)


def _parse_broker(text: str) -> tuple[str | None, int | None]:
    text = text.strip()
    match = re.fullmatch(r"([^:]+|\[.+\]):([0-9]{1,9})", text)
    host, port = (match[1], int(match[2])) if match else (text, None)
    return None if host.lower() in ("", "none") else host.strip("[]"), port


def _build_machine_keys(settings: _Settings) -> dict[str, Any]:
    keys = {"id": settings.machine, **asdict(settings)}
    return {
        key: value for key, value in keys.items() if key in MachineConfig.model_fields and value is not None
    }


def _render_config(settings: _Settings, state_dir: Path, console: _ConsoleSetup | None) -> str:
    def render_line(key: str, example: Any) -> str:
        value = getattr(settings, key)
        return f"# {key}: {quote_value(example)}" if value is None else f"{key}: {quote_value(value)}"

    return _CONFIG_TEMPLATE.format(
        state_dir=quote_value(str(state_dir)),
        machine_id=quote_value(settings.machine),
        display_name=render_line("display_name", "Cooling water pump"),
        location=render_line("location", "Hall 2"),
        device=render_line("device", "hw:CARD=USB"),
        close_channel=settings.close_channel,
        far_channel=render_line("far_channel", settings.close_channel + 1),
        host=render_line("host", "localhost"),
        port=render_line("port", 1883),
        web_host=("" if console and console.is_networked else "# ") + "host: 0.0.0.0",
    )


def _write_config(path: Path, content: bytes) -> None:
    """Write `path`. An existing file is backed up, and keeps its mode, its owner and any link to it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        atomic_write_bytes(path, content, 0o644)
        return
    old_stat = path.stat()
    mode = stat.S_IMODE(old_stat.st_mode)
    for target, data in (path.with_name(f"{path.name}.bak"), path.read_bytes()), (path.resolve(), content):
        atomic_write_bytes(target, data, mode)
        with suppress(OSError):  # Only root can give a file away, and FAT has neither owners nor modes.
            target.chmod(mode)
            os.chown(target, old_stat.st_uid, old_stat.st_gid)
