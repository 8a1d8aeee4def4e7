"""`edge-asd demo`."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from edge_asd_calibration.commands.options import port_option, report_option
from edge_asd_calibration.demo.plant_runner import run_plant_demo
from edge_asd_calibration.demo.runner import run_demo


@click.command("demo")
@click.option(
    "--keep",
    "output_directory",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Keep the recordings and the state in this new directory, for use with other commands.",
)
@report_option
@click.option("--web", "use_console", is_flag=True, help="Simulate a plant, and serve its web console.")
@port_option
def start_demo(
    output_directory: Path | None, report_path: Path | None, use_console: bool, port: int | None
) -> None:
    """Calibrate and monitor a simulated machine.

    Calibrates on a machine with background noise, injects a bearing fault, and shows the score and the alarm
    live. It needs no sound card, broker or download, and reads no config.

    With --web, it monitors several machines with weeks of history until Ctrl-C, serves the console on
    loopback, and prints how to sign in.
    """
    if port and not use_console:
        raise click.UsageError("--port needs --web.")
    if report_path and use_console:
        raise click.UsageError("--web takes no --report. Use --keep DIR, and then `edge-asd report`.")
    if output_directory and output_directory.exists() and any(output_directory.iterdir()):
        raise click.BadParameter(
            f"{output_directory} is not empty. Expected a new or empty directory.", param_hint="--keep"
        )
    with nullcontext(output_directory) if output_directory else TemporaryDirectory() as directory:
        if use_console:
            run_plant_demo(Path(directory), port, click.echo)
        else:
            run_demo(Path(directory), report_path, keep_files=bool(output_directory))
