"""`edge-asd calibrate`."""

import click

from edge_asd.cli.options import config_options, json_option
from edge_asd.cli.results import print_result, select_event_machine, submit_bank_command
from edge_asd.config.schema import Config
from edge_asd.control.transfer import calibrate_files
from edge_asd.utils.progress import report_audio_progress


@click.command("calibrate")
@click.argument("kind", type=click.Choice(["normal", "noise", "fault"]))
@click.argument("paths", nargs=-1, metavar="[FILE]...", type=click.Path(readable=False))
@click.option("--minutes", type=float, help="Record this long from the card. 10 gives a usable threshold.")
@click.option("--event", "event_id", metavar="ID", help="Use the audio of a stored event.")
@click.option("--name", "--mode", "name", metavar="NAME", help="The name of the operating mode or fault.")
@click.option("--replace", is_flag=True, help="Remove the earlier audio of this kind, or of this --name.")
@json_option
@config_options()
def calibrate_machine(
    config: Config,
    kind: str,
    paths: tuple[str, ...],
    minutes: float | None,
    event_id: str | None,
    name: str | None,
    replace: bool,
    as_json: bool,
) -> None:
    """Add reference audio to a machine's bank, from files or from the sound card.

    \b
    normal  the baseline: the healthy machine in operation
    noise   the background noise while the machine is off
    fault   a known fault, so that it is detected earlier next time

    A running service applies the change immediately, and `edge-asd bank undo` reverts it. FILE is a WAV,
    FLAC, OGG, MP3 or M4A file, or a directory of them.
    """
    source_count = bool(paths) + (minutes is not None) + (event_id is not None)
    if source_count != 1:
        raise click.UsageError(
            f"Found {source_count} audio sources. Expected one of FILE, --minutes, --event."
        )
    if event_id is not None:
        if kind == "noise" or replace:
            raise click.UsageError(
                f"--event cannot be combined with {'--replace' if replace else 'the kind noise'}. "
                "Expected normal or fault, without --replace."
            )
        config = select_event_machine(config, event_id)
        result = submit_bank_command(config, "mark", verdict=kind, event_id=event_id, name=name)
    elif minutes is not None:
        result = submit_bank_command(
            config, "calibrate", kind=kind, minutes=minutes, name=name, replace=replace
        )
    else:
        with report_audio_progress() as on_progress:
            result = calibrate_files(config, paths, kind, name, replace, on_progress)
    print_result(result, as_json)
