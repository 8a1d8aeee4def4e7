"""`edge-asd-export distill`"""

import math
from pathlib import Path
from typing import Any

import click

from edge_asd.cli.options import json_option
from edge_asd_export.commands.options import (
    EXISTING_PATH,
    exit_if_files_skipped,
    output_option,
    precision_option,
    print_report,
    recordings_argument,
    seed_option,
)
from edge_asd_export.distillation.recipes import DEFAULT_FUSED_HOP_S, RECIPES, DistillationSettings


class FiniteRange(click.FloatRange):
    """A `FloatRange` that also rejects NaN, which passes click's bound checks."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail("nan is not a number.", param, ctx) if math.isnan(number) else number


def _make_option(flag: str, param_type: click.ParamType, help_text: str, **kwargs: Any) -> Any:
    """Return an option whose default is that of the `DistillationSettings` field with the same name."""
    default = getattr(DistillationSettings, flag[2:].replace("-", "_"))
    return click.option(
        flag, type=param_type, default=default, show_default=default is not None, help=help_text, **kwargs
    )


@click.command("distill")
@recordings_argument
@output_option
@_make_option(
    "--recipe", click.Choice(list(RECIPES), False), "See `edge-asd-export recipes`.", metavar="NAME"
)
@_make_option(
    "--teacher",
    click.STRING,
    "An edge-asd model, a checkpoint of BEATs, EAT or Dasheng, or a Hugging Face name.  [default: embedded]",
    metavar="SOURCE",
)
@_make_option("--noise", EXISTING_PATH, "Background noise with the machines off, for NRFT and NA layers.")
@_make_option("--clean", EXISTING_PATH, "Recordings of machines without noise, for NRFT and NA layers.")
@precision_option
@_make_option("--ensemble", click.IntRange(1, 16), "Train with this many seeds, and average their scores.")
@_make_option(
    "--cluster-percent",
    FiniteRange(0, 50, min_open=True),
    "Clusters per 100 clips of a machine.  [default: 0.8, with a minimum of 8 clusters]",
)
@click.option("--sweep", is_flag=True, help="Write a model for each ratio from 0.2 to 12.8 % into --out.")
@click.option("--ignore-attributes", is_flag=True, help="Also cluster machines whose file names have labels.")
@_make_option("--nrft-dimensions", click.IntRange(1, 64), "Output dimensions of NRFT.")
@_make_option("--window-s", FiniteRange(1, 60), "Duration of the window that the model scores, in seconds.")
@click.option("--fuse", is_flag=True, help="Score the student together with the embedded model's views.")
@_make_option(
    "--hop-s",
    click.IntRange(1, 60),
    f"Run the trained network once in this many seconds.  [default: 1, or {DEFAULT_FUSED_HOP_S} with --fuse]",
)
@_make_option("--steps", click.IntRange(1), "Training steps.  [default: the paper's epochs, at least 200]")
@_make_option("--batch-size", click.IntRange(2, 4096), "[default: 16 to 64 for a student, 8 for a teacher]")
@_make_option(
    "--learning-rate", FiniteRange(0, 1, min_open=True), "[default: 0.001 for a student, else 0.0001]"
)
@_make_option("--mixup", FiniteRange(0, 1), "Probability that an example is mixed with another.")
@_make_option("--na-steps", click.IntRange(1), "Training steps of the noise-aware layers.")
@_make_option("--na-batch-size", click.IntRange(1, 4096), "Simulated scenes per noise-aware training step.")
@seed_option
@json_option
def command(
    recordings: Path, output_directory: Path, precision: str, sweep: bool, as_json: bool, **options: Any
) -> None:
    """Train a model on normal recordings, export it and validate the export.

    RECORDINGS is a directory of one machine's audio, a directory with a subdirectory per machine, a DCASE
    data set or a bank export. To resume an interrupted run, repeat the same command.
    """
    if sweep and options["cluster_percent"]:
        raise click.UsageError("--sweep tries every ratio, so it cannot be combined with --cluster-percent.")
    from edge_asd_export.distillation.pipeline import run_distillation

    settings = DistillationSettings(**options)
    reports, problems = run_distillation(recordings, output_directory, settings, precision, sweep)
    for report in reports:
        print_report(report, as_json)
    if reports:  # Under torchrun, a non-zero exit status of another rank would kill rank 0 during the export.
        exit_if_files_skipped(problems)
