"""`edge-asd-export train-embedded`. Imports that load NumPy or torch are deferred to keep `--help` fast."""

from dataclasses import asdict
from pathlib import Path

import click

from edge_asd_export.commands.options import EXISTING_PATH, exit_if_files_skipped, output_option, seed_option


@click.command()
@click.option(
    "--machines",
    "machines_path",
    type=EXISTING_PATH,
    help="Recordings of machines, from the close microphone.",
)
@click.option("--noises", "noises_path", type=EXISTING_PATH, help="Recordings of noise.")
@output_option
@click.option(
    "--start",
    "initial_model_directory",
    type=EXISTING_PATH,
    help="The model to fine-tune.  [default: the embedded model]",
)
@click.option("--from-scratch", is_flag=True, help="Start from random weights.")
@click.option("--steps", type=click.IntRange(1), default=1000, show_default=True)
@click.option(
    "--batch",
    "batch_size",
    type=click.IntRange(1, 1024),
    default=32,
    show_default=True,
    help="Scenes per step.",
)
@seed_option
def command(
    machines_path: Path | None,
    noises_path: Path | None,
    output_directory: Path,
    initial_model_directory: Path | None,
    from_scratch: bool,
    steps: int,
    batch_size: int,
    seed: int,
) -> None:
    """Train or fine-tune the noise-aware network of the embedded model.

    The recordings are mixed with synthetic signals and rendered in simulated rooms.
    """
    from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY
    from edge_asd.models.manifest import read_manifest
    from edge_asd_export.corpus import load_audio_pool
    from edge_asd_export.embedded.training import TrainingSettings, train_network, write_model
    from edge_asd_export.training import distributed
    from edge_asd_export.workspace import open_workspace

    if initial_model_directory and from_scratch:
        raise click.UsageError("Pass --start or --from-scratch, not both.")
    if not (machines_path or noises_path or from_scratch):
        raise click.UsageError("Fine-tuning needs recordings: pass --machines, --noises or both.")
    if not from_scratch:
        initial_model_directory = initial_model_directory or EMBEDDED_MODEL_DIRECTORY
    settings = TrainingSettings(steps, batch_size, seed)
    machines, noises = load_audio_pool(machines_path), load_audio_pool(noises_path)
    provenance = {
        **asdict(settings),
        "start": initial_model_directory and read_manifest(initial_model_directory).sha256,
        "machines": machines.digest,
        "noises": noises.digest,
    }
    with open_workspace(output_directory, provenance) as work_directory:
        network = train_network(
            machines.clips, noises.clips, initial_model_directory, settings, work_directory
        )
        distributed.run_on_rank_zero(lambda: write_model(network, output_directory, provenance))
    click.echo(f"Wrote {output_directory}")
    exit_if_files_skipped(machines.problems + noises.problems)
