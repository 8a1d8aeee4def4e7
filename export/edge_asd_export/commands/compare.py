"""`edge-asd-export compare`"""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge_asd.cli.options import json_option
from edge_asd.cli.output import print_table
from edge_asd_export.commands.options import exit_if_files_skipped, recordings_argument

if TYPE_CHECKING:
    from edge_asd_export.comparison import Comparison, ModelResult

_HEADER = ("model", "precision", "AUC %", "pAUC %", "CPU ms/s", "memory MB", "size MB")
_VERDICT_TEXTS = {
    "better": "detects better than",
    "worse": "detects worse than",
    "inconclusive": "cannot be distinguished, on these clips, from",
}


@click.command("compare")
@recordings_argument
@click.argument("models", nargs=-1, type=click.Path(path_type=Path))
@json_option
def command(recordings: Path, models: tuple[Path, ...], as_json: bool) -> None:
    """Rank MODELS and the embedded model by accuracy and cost on your recordings.

    Faults are the clips in a directory named anomaly or fault, those of a DCASE, MIMII or ToyADMOS set, or a
    bank export's faults. If there are none, synthetic faults are mixed into held-out clips.
    """
    from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY
    from edge_asd_export.comparison import compare_models

    model_directories = {"embedded": EMBEDDED_MODEL_DIRECTORY} | {
        str(path): path for path in models if str(path) != "embedded"
    }
    comparison = compare_models(recordings, model_directories)
    if as_json:
        click.echo(json.dumps(asdict(comparison)))
    else:
        _print_comparison(comparison)
    exit_if_files_skipped(comparison.problems)


def _print_comparison(comparison: Comparison) -> None:
    print_table([_HEADER, *map(_format_row, comparison.rows)])
    fault_description = (
        "synthetic faults, because the recordings contain no real ones"
        if comparison.synthetic_faults
        else "faults"
    )
    click.echo(
        f"\nScored: {comparison.normal_clips} held-out normal clips and "
        f"{comparison.fault_clips} {fault_description}."
    )
    for result in comparison.rows:
        if result.verdict:
            low, high = result.auc_gain_interval
            click.echo(
                f"{click.format_filename(result.model)}{'*' * result.heard} {_VERDICT_TEXTS[result.verdict]} "
                f"the embedded model: AUC {result.auc_gain:+.1f} points "
                f"(95 % confidence interval {low:+.1f} to {high:+.1f})."
            )
    if any(result.heard for result in comparison.rows):
        click.echo(
            "* Trained on some of those normal clips, so its accuracy is overestimated. "
            "Compare on new recordings."
        )


def _format_row(result: ModelResult) -> tuple[str, ...]:
    values = (result.auc, result.pauc, result.cpu_ms, result.memory_mb, result.size_mb)
    return (result.model + "*" * result.heard, result.precision, *(f"{value:.1f}" for value in values))
