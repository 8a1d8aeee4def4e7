"""`edge-asd evaluate`."""

import json
import sys
from pathlib import Path

import click

from edge_asd.cli.options import config_options, json_option
from edge_asd.cli.output import print_table
from edge_asd.config.schema import Config
from edge_asd.evaluation.clips import evaluate_sections
from edge_asd.evaluation.layout import describe_sections, find_sections
from edge_asd.evaluation.results import write_results
from edge_asd.evaluation.summary import Summary, summarize_results
from edge_asd.models.loader import open_model
from edge_asd_calibration.commands.options import report_option


@click.command("evaluate")
@click.argument("root", type=click.Path(path_type=Path))
@click.option(
    "--out",
    "output_directory",
    required=True,
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="The directory for the result files.",
)
@json_option
@report_option
@config_options(machine=False)
def evaluate_dataset(
    config: Config, root: Path, output_directory: Path, as_json: bool, report_path: Path | None
) -> None:
    """Evaluate detection on a DCASE task 2, MIMII or ToyADMOS dataset.

    ROOT contains <machine>/train and <machine>/test, or directories of normal and anomalous clips, in which
    case the last fifth of the normal clips is held out. A separate bank is fitted to the training clips of
    each section; stored calibrations are neither read nor modified. If the test clips are labelled, the
    official score and the detection rates at low false-positive rates are printed.
    """
    sections = find_sections(root)
    for line in describe_sections(sections, root):
        click.echo(line, err=True)
    model = open_model(config)
    output_directory.mkdir(parents=True, exist_ok=True)
    results, output_paths = [], []
    for result in evaluate_sections(model, sections):
        results.append(result)
        output_paths += write_results(result, output_directory)
        for error in result.errors:
            click.echo(f"Error: {error}", err=True)
        if sys.stderr.isatty():
            name = f"{result.section.machine} {result.section.name}"
            click.echo(f"[{len(results)}/{len(sections)}] {name}: {len(result.scores)} clips", err=True)
    summary, errors = summarize_results(results), [error for result in results for error in result.errors]
    if as_json:
        click.echo(
            json.dumps(summary.to_json() | {"files": list(map(str, output_paths)), "problems": errors})
        )
    else:
        _print_summary(summary)
        clip_count = sum(len(result.scores) for result in results)
        click.echo(f"Scored {clip_count} clips. Result files: {click.format_filename(output_directory)}")
    if report_path:
        from edge_asd_calibration.report.evaluation import write_evaluation_report  # Defers matplotlib.

        write_evaluation_report(report_path, root, model, results, summary)
    if errors:
        sys.exit(1)


def _print_summary(summary: Summary) -> None:
    if summary.official_score is not None:
        print_table([tuple(map(click.format_filename, row)) for row in summary.format_table()])
        click.echo("In percent, with 95 % confidence intervals.")
        click.echo(f"Official score: {100 * summary.official_score:.2f} ({summary.official_rule})")
    for note in summary.notes:
        click.echo(note)
