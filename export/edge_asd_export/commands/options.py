"""Options and output shared by the export commands. This module imports no numeric library."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from edge_asd_export.packaging import Report

EXISTING_PATH = click.Path(exists=True, path_type=Path)

recordings_argument = click.argument("recordings", type=EXISTING_PATH)
output_option = click.option(
    "--out",
    "output_directory",
    required=True,
    type=click.Path(path_type=Path),
    metavar="MODEL",
    help="The model directory to write. An existing one is never overwritten.",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"], case_sensitive=False),
    default="fp32",
    show_default=True,
    help="fp16 and int8 are smaller, and are intended for TensorRT.",
)
seed_option = click.option(
    "--seed",
    type=click.IntRange(0, 2**31 - 1),
    default=0,
    help="Random seed. The same seed reproduces a run.  [default: 0]",
)


def print_report(report: Report, as_json: bool, problems: Sequence[str] = ()) -> None:
    """Print `report`, then exit with status 1 if `problems` lists any skipped file."""
    click.echo(json.dumps(report.to_dict()) if as_json else report.lines())
    exit_if_files_skipped(problems)


def exit_if_files_skipped(problems: Sequence[str]) -> None:
    """Print only the count: each file was reported during decoding, which may have scrolled off screen."""
    if problems:
        click.echo(f"Unusable files that were skipped (listed above): {len(problems)}.", err=True)
        sys.exit(1)
