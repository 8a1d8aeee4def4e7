"""`edge-asd-export export`"""

from pathlib import Path

import click

from edge_asd.cli.options import json_option
from edge_asd_export.commands.options import (
    output_option,
    precision_option,
    print_report,
    recordings_argument,
)


@click.command("export")
@click.argument("source")
@recordings_argument
@output_option
@precision_option
@json_option
def command(source: str, recordings: Path, output_directory: Path, precision: str, as_json: bool) -> None:
    """Export a model without training it, and validate the export on your recordings.

    SOURCE is an FP32 edge-asd model to convert to another precision, a checkpoint of BEATs, EAT or Dasheng,
    or a Hugging Face name.
    """
    from edge_asd.audio import RATE_HZ
    from edge_asd_export.corpus import load_corpus
    from edge_asd_export.packaging import (
        package,
        read_fp32_manifest,
        repackage_model,
        resolve_model_directory,
    )
    from edge_asd_export.teachers.loader import load_teacher
    from edge_asd_export.workspace import open_workspace

    with open_workspace(output_directory, {}) as work_directory:
        if model_directory := resolve_model_directory(source):
            manifest = read_fp32_manifest(model_directory)
            if manifest.shape == "streaming":
                raise click.ClickException(
                    f"{source} is a streaming model, which is small, runs on the CPU and stays in FP32. "
                    "SOURCE must be an embedding, sequence or fused model."
                )
            # Require all channels: ranges calibrated on a silent far channel would clip real audio.
            window_s = manifest.window_samples / RATE_HZ
            corpus = load_corpus(recordings, work_directory, window_s, manifest.get_windowed_part().channels)
            report = repackage_model(model_directory, output_directory, corpus.normal, precision)
        else:
            teacher = load_teacher(source)
            corpus = load_corpus(recordings, work_directory)
            report = package(
                [teacher],
                output_directory,
                corpus.normal,
                name=teacher.family,
                precision=precision,
                provenance={"teacher": teacher.provenance},
            )
    print_report(report, as_json, corpus.problems)
