"""`edge-asd-export cvae`. Imports that load NumPy or torch are deferred to keep `--help` fast."""

from __future__ import annotations

import math
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge_asd.cli.options import json_option
from edge_asd.errors import EdgeAsdError
from edge_asd_export.commands.options import (
    EXISTING_PATH,
    output_option,
    precision_option,
    print_report,
    recordings_argument,
    seed_option,
)

if TYPE_CHECKING:
    import numpy as np

    from edge_asd_export.corpus import Corpus
    from edge_asd_export.cvae.model import Cvae
    from edge_asd_export.packaging import Report


@click.group("cvae")
def command() -> None:
    """Train a CVAE with a Gaussian mixture, and adapt it to a fault."""


@command.command("train")
@recordings_argument
@output_option
@click.option("--steps", type=click.IntRange(1), help="Batches of 64.  [default: 50 epochs, at least 400]")
@click.option(
    "--regularisation",
    type=click.FloatRange(0, 1),
    default=1e-5,
    show_default=True,
    help="Added to the diagonal of the mixture's covariances.",
)
@precision_option
@seed_option
@json_option
def run_training(
    recordings: Path,
    output_directory: Path,
    steps: int | None,
    regularisation: float,
    precision: str,
    seed: int,
    as_json: bool,
) -> None:
    """Train on the normal audio in RECORDINGS: a directory, a DCASE dataset or a bank export."""
    from edge_asd_export.corpus import load_corpus
    from edge_asd_export.cvae.training import train_cvae
    from edge_asd_export.workspace import open_workspace

    if math.isnan(regularisation):  # FloatRange accepts NaN.
        raise click.BadParameter("nan is not a number from 0 to 1.", param_hint="--regularisation")
    settings = {"command": "cvae train", "seed": seed, "steps": steps}
    with open_workspace(output_directory, settings) as work_directory:
        corpus = load_corpus(recordings, work_directory, channels=None, roles=["normal"])
        checkpoint_path = work_directory / f"{corpus.digest}.pt"
        network = train_cvae(corpus.normal, seed, steps, regularisation, checkpoint_path=checkpoint_path)
        provenance = settings | {"regularisation": regularisation}
        report = _package_cvae(network, output_directory, corpus, precision, provenance)
    print_report(report, as_json, corpus.problems)


@command.command("adapt")
@click.argument(
    "model_directory", metavar="MODEL", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@recordings_argument
@click.option(
    "--fault",
    "fault_paths",
    type=EXISTING_PATH,
    multiple=True,
    help="A fault recording, or a directory of them. May be repeated.  [default: those in RECORDINGS]",
)
@output_option
@click.option("--steps", type=click.IntRange(1), default=300, show_default=True, help="Batches of 32.")
@precision_option
@seed_option
@json_option
def run_adaptation(
    model_directory: Path,
    recordings: Path,
    fault_paths: tuple[Path, ...],
    output_directory: Path,
    steps: int,
    precision: str,
    seed: int,
    as_json: bool,
) -> None:
    """Fine-tune MODEL on a fault and the normal audio in RECORDINGS. Its mixture stays fixed."""
    from edge_asd.models.manifest import read_manifest
    from edge_asd_export.corpus import load_corpus
    from edge_asd_export.cvae.adaptation import adapt_cvae
    from edge_asd_export.cvae.model import WEIGHTS_FILE, load_cvae
    from edge_asd_export.workspace import compute_digest, open_workspace

    weights_sha256 = read_manifest(model_directory).sha256.get(WEIGHTS_FILE)
    network = load_cvae(model_directory)
    settings = {"command": "cvae adapt", "seed": seed, "steps": steps, "adapted_from": weights_sha256}
    with open_workspace(output_directory, settings) as work_directory:
        explicit_clips = _read_fault_clips(fault_paths, recordings)
        corpus = load_corpus(
            recordings,
            work_directory,
            channels=None,
            roles=["normal"] if explicit_clips else ["normal", "fault"],
        )
        if not (fault_clips := explicit_clips or corpus.fault):
            raise EdgeAsdError(
                f"{recordings} contains no usable recording of a fault. Pass one with --fault."
            )
        checksums = [zlib.crc32(clip.tobytes()) for clip in explicit_clips]
        checkpoint_path = work_directory / f"{compute_digest([corpus.digest, checksums])}.pt"
        network = adapt_cvae(
            network, corpus.normal, fault_clips, seed, steps, checkpoint_path=checkpoint_path
        )
        provenance = settings | {"fault_clips": len(fault_clips)}
        report = _package_cvae(network, output_directory, corpus, precision, provenance)
    print_report(report, as_json, corpus.problems)


def _read_fault_clips(paths: tuple[Path, ...], recordings: Path) -> list[np.ndarray]:
    """Read the --fault files. There are few, so an unusable one is an error instead of being skipped."""
    from edge_asd.audio import RATE_HZ
    from edge_asd.audio.files import find_audio, read
    from edge_asd.evaluation.naming import classify_files

    files = classify_files(find_audio([recordings]), recordings) if paths and recordings.is_dir() else []
    normal_paths = {file.path.resolve() for file in files if file.role == "normal"}
    clips = []
    for path in find_audio(paths):
        if path.resolve() in normal_paths:
            raise EdgeAsdError(
                f"--fault {path} is also among the normal recordings. Move it to a directory named fault."
            )
        clip = read(path, 1)
        if len(clip) < RATE_HZ:
            raise EdgeAsdError(
                f"--fault {path} is too short: it has {len(clip)} samples at 16 kHz, expected at least "
                f"{RATE_HZ} (1 s)."
            )
        if clip.min() == clip.max():
            raise EdgeAsdError(f"--fault {path} is silent: all its samples are {clip.min():g}.")
        clips.append(clip)
    return clips


def _package_cvae(
    network: Cvae, output_directory: Path, corpus: Corpus, precision: str, provenance: dict[str, Any]
) -> Report:
    from edge_asd_export.cvae.model import WEIGHTS_FILE
    from edge_asd_export.packaging import package
    from edge_asd_export.training import distributed

    return distributed.run_on_rank_zero(
        lambda: package(
            [network],
            output_directory,
            corpus.normal,
            name="cvae-adapted" if "adapted_from" in provenance else "cvae",
            precision=precision,
            provenance=provenance | {"recordings": corpus.get_provenance()},
            extras={WEIGHTS_FILE: network.to_bytes()},
        )
    )
