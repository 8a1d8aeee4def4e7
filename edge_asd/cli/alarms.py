"""The alarm commands: `acknowledge`, `shelve`, `resolve`, `test-alarm` and `mark`."""

from typing import Any, get_args

import click

from edge_asd.cli.options import DurationType, config_options, json_option
from edge_asd.cli.results import (
    print_result,
    select_event_machine,
    submit_alarm_command,
    submit_bank_command,
    submit_daemon_command,
)
from edge_asd.config.schema import Config
from edge_asd.store.history import ResolutionAction

_by_option = click.option("--by", metavar="NAME", help="Your name, which is stored beside the account's.")


@click.command("acknowledge")
@click.argument("event_id", required=False, metavar="[EVENT]")
@_by_option
@json_option
@config_options(model=False)
def acknowledge_event(config: Config, event_id: str | None, by: str | None, as_json: bool) -> None:
    """Acknowledge EVENT, by default the open event or the cleared one that awaits acknowledgement."""
    config = select_event_machine(config, event_id)
    print_result(submit_alarm_command(config, "acknowledge", event_id=event_id, by=by), as_json)


@click.command("resolve")
@click.argument("event_id", metavar="EVENT")
@click.option("--cause", metavar="TEXT", help="The cause that was found, such as 'worn bearing'.")
@click.option(
    "--action",
    type=click.Choice(get_args(ResolutionAction)),
    help="What was done. All but inspected and none are repairs, which the report's trend shows.",
)
@click.option("--note", metavar="TEXT", help="Any details, such as the parts or the work order.")
@_by_option
@json_option
@config_options(model=False)
def resolve_event(config: Config, event_id: str, as_json: bool, **arguments: Any) -> None:
    """Close EVENT and store its cause, action and note. Unlike `mark`, this does not change the bank.

    Repeat the command to add or correct a field.
    """
    config = select_event_machine(config, event_id)
    print_result(submit_alarm_command(config, "resolve", event_id=event_id, **arguments), as_json)


@click.command("shelve")
@click.argument("duration_s", type=DurationType(), metavar="DURATION")
@_by_option
@json_option
@config_options(model=False)
def shelve_alarm(config: Config, duration_s: float, by: str | None, as_json: bool) -> None:
    """Suppress alarms for DURATION, such as 30m, 8h or 2d. 0 ends the shelving."""
    print_result(submit_alarm_command(config, "shelve", duration_s=duration_s, by=by), as_json)


@click.command("test-alarm")
@click.argument("duration_s", type=DurationType(), default="30s", metavar="[DURATION]")
@_by_option
@json_option
@config_options(model=False)
def raise_test_alarm(config: Config, duration_s: float, by: str | None, as_json: bool) -> None:
    """Raise an alarm that is flagged as a test. It clears after DURATION, by default 30s."""
    print_result(submit_daemon_command(config, "test_alarm", duration_s=duration_s, by=by), as_json)


@click.command("mark")
@click.argument("verdict", type=click.Choice(["normal", "fault"]))
@click.argument("event_id", required=False, metavar="[EVENT]")
@click.option("--name", help="The name of the fault or of the operating mode.")
@click.option("--note", metavar="TEXT", help="Stored with the event and shown in the report.")
@_by_option
@json_option
@config_options()
def mark_event(config: Config, event_id: str | None, as_json: bool, **arguments: Any) -> None:
    """Label an event as normal or as a fault, and add its audio to the bank.

    EVENT is an ID from `edge-asd events`, by default the latest. `edge-asd bank undo` reverts the mark.
    """
    config = select_event_machine(config, event_id)
    print_result(submit_bank_command(config, "mark", event_id=event_id, **arguments), as_json)
