"""`edge-asd users`."""

import json
import sys
from collections.abc import Callable
from typing import Any

import click

from edge_asd.cli.options import config_options, json_option
from edge_asd.cli.output import print_table
from edge_asd.config.schema import Config
from edge_asd.errors import EdgeAsdError
from edge_asd_calibration.web.users import (
    MAX_PASSWORD_LENGTH,
    ROLES,
    Role,
    UserStore,
    validate_password,
)

_state_options = config_options(machine=False, model=False)


@click.group("users")
def manage_users() -> None:
    """Manage who can sign in to the web console.

    A viewer sees everything except audio. An operator also listens, acknowledges, shelves, marks and
    resolves. An engineer also calibrates, changes and backs up banks, and raises test alarms.
    """


def read_password() -> str:
    """Prompt on a terminal, and otherwise read one line. An argument would be visible in the process list."""
    if not sys.stdin.isatty():
        return sys.stdin.readline(4 * MAX_PASSWORD_LENGTH).rstrip("\r\n")
    return prompt_until_valid("Password", validate_password, hide_input=True, confirmation_prompt=True)


def prompt_until_valid(prompt: str, validate_text: Callable[[str], str], **prompt_options: Any) -> str:
    while True:
        try:
            return validate_text(click.prompt(prompt, **prompt_options))
        except EdgeAsdError as error:
            click.echo(f"Error: {error}", err=True)


def print_console_hint(config: Config) -> None:
    click.echo("Start the console with `edge-asd web`, or: sudo systemctl enable --now edge-asd-web")
    click.echo(f"Its address is {config.web.display_url}")


@manage_users.command("add")
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES), default="viewer", show_default=True)
@_state_options
def add_user(config: Config, name: str, role: Role) -> None:
    """Add a user. The password is prompted for, or read from standard input."""
    store = UserStore(config.state_dir)
    store.check_new_name(name)
    store.add_user(name, role, read_password())
    click.echo(f"Added {name} as {role}.")
    if len(store.read_users()) == 1:
        print_console_hint(config)


@manage_users.command("list")
@json_option
@_state_options
def list_users(config: Config, as_json: bool) -> None:
    """List the users and their roles."""
    rows = sorted((name, user.role) for name, user in UserStore(config.state_dir).read_users().items())
    if as_json:
        click.echo(json.dumps([{"name": name, "role": role} for name, role in rows]))
    elif rows:
        print_table([("NAME", "ROLE"), *rows])
    else:
        click.echo(f"{config.state_dir} has no user, so the console is off.")


@manage_users.command("password")
@click.argument("name")
@_state_options
def change_password(config: Config, name: str) -> None:
    """Set a new password, and end the user's sessions."""
    store = UserStore(config.state_dir)
    store.get_user(name)
    store.update_user(name, password=read_password())
    click.echo(f"Changed the password of {name}.")


@manage_users.command("role")
@click.argument("name")
@click.argument("role", type=click.Choice(ROLES))
@_state_options
def change_role(config: Config, name: str, role: Role) -> None:
    """Change a user's role. It applies to open sessions too."""
    UserStore(config.state_dir).update_user(name, role=role)
    click.echo(f"{name} is now {role}.")


@manage_users.command("remove")
@click.argument("name")
@_state_options
def remove_user(config: Config, name: str) -> None:
    """Remove a user, and end their sessions."""
    UserStore(config.state_dir).remove_user(name)
    click.echo(f"Removed {name}.")
