"""`edge-asd events`. Imports no numeric library."""

import json
from collections.abc import Iterator, Sequence

import click

from edge_asd.cli.options import TimeType, config_options, get_machine_option, json_option
from edge_asd.cli.output import print_table
from edge_asd.config.schema import Config
from edge_asd.control import client
from edge_asd.control.requests import MAX_LISTED_EVENTS
from edge_asd.control.results import serialize_result
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Event
from edge_asd.monitor.descriptions import describe_event
from edge_asd.store.history import OperatorAction
from edge_asd.utils.formatting import format_duration, format_timestamp

_DEFAULT_LIMIT = 20
_EVENT_HEADER = ("EVENT", "MACHINE", "START", "LENGTH", "LEVEL", "PEAK", "MARK", "STATUS", "WHAT")
_ACTION_HEADER = ("TIME", "MACHINE", "COMMAND", "BY", "EVENT", "DETAILS")


@click.command("events")
@click.argument("event_id", required=False, metavar="[EVENT]")
@click.option(
    "--last",
    "limit",
    type=click.IntRange(1, MAX_LISTED_EVENTS),
    metavar="N",
    help=f"The count. Default: {_DEFAULT_LIMIT}, or all with --since.",
)
@click.option("--since", type=TimeType(), help="Omit what ended before a local time, or an age such as 7d.")
@click.option("--actions", is_flag=True, help="List the operators' commands instead: who did what, and when.")
@json_option
@config_options(model=False)
def list_events(
    config: Config, event_id: str | None, limit: int | None, since: float | None, actions: bool, as_json: bool
) -> None:
    """List the most recent events, or show all facts about EVENT."""
    if event_id is not None:
        if limit or since is not None:
            raise click.UsageError("EVENT selects one event, so --last and --since do not apply.")
        result = client.list_events(config, machine=get_machine_option(), event_id=event_id)
        if not result.events:
            raise EdgeAsdError(f"There is no event {event_id}. `edge-asd events` lists the events.")
    else:
        limit = limit or (_DEFAULT_LIMIT if since is None else MAX_LISTED_EVENTS)
        result = client.list_events(config, limit=limit, since=since, actions=actions)
    noun = "actions" if actions else "events"
    if as_json:
        click.echo(json.dumps(serialize_result(result)[noun]))
    elif not (result.actions if actions else result.events):
        period = "" if since is None else f" since {format_timestamp(since)}"
        click.echo(f"There are no {noun}{period} in {config.state_dir}.")
    elif actions:
        _print_actions(result.actions)
    elif event_id:
        print_table(list(_list_event_facts(result.events[0])))
        if result.actions:
            click.echo()
            _print_actions(result.actions)
    else:
        print_table([_EVENT_HEADER, *map(_format_event_row, result.events)])


def _print_actions(actions: Sequence[OperatorAction]) -> None:
    rows = [
        (format_timestamp(row.time), row.machine, row.command, row.by, row.event_id or "-", row.details)
        for row in actions
    ]
    print_table([_ACTION_HEADER, *rows])


def _format_event_row(event: Event) -> tuple[str, ...]:
    flags = "".join(f" ({flag})" for flag in ("shadow", "replay", "suppressed") if getattr(event, flag))
    return (
        event.id,
        event.machine,
        format_timestamp(event.start),
        "open" if event.end is None else format_duration(event.end - event.start),
        ("test" if event.test else event.level) + flags,
        "-" if event.peak_score is None else f"{event.peak_score:.2f}",
        event.mark or "-",
        _format_status(event),
        describe_event(event),
    )


def _format_status(event: Event) -> str:
    if event.resolved_at is not None:
        findings = ", ".join(filter(None, (event.root_cause, event.action)))
        return f"resolved{_format_user(event.resolved_by)}" + (f": {findings}" if findings else "")
    if event.acknowledged:
        return f"acknowledged{_format_user(event.acknowledged_by)}"
    if event.shelved:
        return f"shelved{_format_user(event.shelved_by)}"
    return "awaits acknowledgement" if event.awaits_acknowledgement else "-"


def _format_user(user: str | None) -> str:
    return f" by {user}" if user else ""


def _list_event_facts(event: Event) -> Iterator[tuple[str, str]]:
    yield from zip(map(str.capitalize, _EVENT_HEADER), _format_event_row(event), strict=True)
    yield "Pattern", event.pattern
    for step in ("acknowledged", "shelved", "marked", "resolved"):
        if (unix_s := getattr(event, f"{step}_at")) is not None:
            yield step.capitalize(), format_timestamp(unix_s) + _format_user(getattr(event, f"{step}_by"))
    texts = {
        "Note of the mark": event.note,
        "Cause": event.root_cause,
        "Action": event.action,
        "Note of the resolution": event.resolution_note,
    }
    yield from ((label, " ".join(text.split())) for label, text in texts.items() if text)
