"""Writes a model directory atomically, and only if the export passes validation."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from edge_asd.audio import RATE_HZ
from edge_asd.errors import EdgeAsdError
from edge_asd.models.base import Model
from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY, load_model
from edge_asd.models.manifest import MANIFEST_FILE, Manifest, read_manifest
from edge_asd.utils.files import PARTIAL_SUFFIX, commit_file, file_sha256
from edge_asd.utils.progress import print_status
from edge_asd_export import validation
from edge_asd_export.fusion import add_embedded_model
from edge_asd_export.graphs import export_network, get_external_data_path
from edge_asd_export.network import Network
from edge_asd_export.precision import convert_precision
from edge_asd_export.validation import ValidationSet
from edge_asd_export.workspace import require_empty_directory

_REMEDY_BY_PRECISION = {
    "int8": "Use --precision fp16 or fp32.",
    "fp16": "Use --precision fp32.",
    "fp32": "The model barely discriminates between these recordings: check them, or increase --steps.",
}


@dataclass(frozen=True)
class Report:
    """The result of an export. The field names are those of `--json`.

    CPU times are per window, on one core. `output_error` is None if the original is not a torch network.
    """

    model: str
    precision: str
    size_mb: float
    cpu_ms: float
    original_cpu_ms: float
    clips: int
    rank_agreement: float
    largest_score_change: float
    output_error: float | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def lines(self) -> str:
        """Return the report as text. docs/models.md documents this method name."""
        text = (
            f"Wrote {self.model} ({self.precision})\n"
            f"  size       {self.size_mb:.1f} MB\n"
            f"  speed      {self.cpu_ms:.1f} ms of CPU a window (original: {self.original_cpu_ms:.1f})\n"
            f"  agreement  rank correlation {self.rank_agreement:.3f} over {self.clips} clips; "
            f"scores move by at most {self.largest_score_change:.3f}"
        )
        if self.output_error is not None:
            text += f"\n  output     within {self.output_error:.1e} of torch"
        return text


def package(
    networks: Sequence[Network],
    output_directory: Path,
    clips: Sequence[np.ndarray],
    *,
    name: str,
    precision: str = "fp32",
    provenance: Mapping[str, Any] = {},
    extras: Mapping[str, bytes] = {},
    hop_s: int = 1,
    fuse: bool = False,
) -> Report:
    """Export `networks` as one model, and validate it on the normal `clips`.

    Several networks form an ensemble. `extras` maps the names of additional files to their contents.
    hop_s: the interval between runs of the networks. fuse: add the embedded model's views.
    """
    first_network = networks[0].eval()
    validation_set = ValidationSet.from_clips(clips, first_network.window_samples, first_network.channels)
    with torch.no_grad():
        output_ndim = first_network.forward_audio(torch.from_numpy(validation_set.bank_windows[0][None])).ndim
    members = [f"model-{i + 1}.onnx" for i in range(len(networks))] if len(networks) > 1 else ["model.onnx"]
    manifest = Manifest.model_validate(
        {
            "name": name,
            "shape": "sequence" if output_ndim == 4 else "embedding",
            "members": members,
            "window_samples": first_network.window_samples,
            "hop_samples": hop_s * RATE_HZ,
            "channels": first_network.channels,
            "inputs": first_network.inputs,
            "scorer": "direct" if output_ndim == 1 else "bank",
            "provenance": {"edge_asd": version("edge-asd"), **provenance},
            **first_network.scoring,
        }
    )
    with stage_directory(output_directory) as staging_directory:
        print_status("Exporting")
        for network, member in zip(networks, members, strict=True):
            export_network(network, staging_directory / member)
        for file_name, content in extras.items():
            (staging_directory / file_name).write_bytes(content)
        if fuse:
            manifest = add_embedded_model(staging_directory, manifest)
        return _convert_and_validate(
            staging_directory, output_directory, manifest, precision, validation_set, networks
        )


def repackage_model(
    source_directory: Path, output_directory: Path, clips: Sequence[np.ndarray], precision: str
) -> Report:
    """Copy the FP32 model in `source_directory`, convert it to `precision`, and validate it on `clips`."""
    manifest = read_fp32_manifest(source_directory)
    validation_set = ValidationSet.from_clips(
        clips, manifest.window_samples, manifest.get_windowed_part().channels
    )
    with stage_directory(output_directory) as staging_directory:
        for file_name in {*manifest.members, *manifest.sha256}:
            shutil.copyfile(source_directory / file_name, staging_directory / file_name)
        return _convert_and_validate(
            staging_directory, output_directory, manifest, precision, validation_set, []
        )


def read_fp32_manifest(model_directory: Path) -> Manifest:
    manifest = read_manifest(model_directory)
    if manifest.precision != "fp32":
        raise EdgeAsdError(f"{model_directory} is already {manifest.precision}. Use its fp32 export.")
    return manifest


def get_model_size_mb(model: Model) -> float:
    graph_paths = [model.directory / member for member in model.manifest.members]
    paths = (*graph_paths, *map(get_external_data_path, graph_paths))
    return sum(path.stat().st_size for path in paths if path.exists()) / 1e6


def resolve_model_directory(source: str) -> Path | None:
    """Return the directory of `source` if it is an edge-asd model, or None for another kind of teacher."""
    if Path(source, MANIFEST_FILE).exists():
        return Path(source)
    return EMBEDDED_MODEL_DIRECTORY if source == "embedded" else None


def _convert_and_validate(
    staging_directory: Path,
    output_directory: Path,
    manifest: Manifest,
    precision: str,
    validation_set: ValidationSet,
    networks: Sequence[Network],
) -> Report:
    """Convert the staged FP32 graphs to `precision`, and compare them with `networks`, or else with FP32.

    A fused model's embedded graphs stay in FP32. They are excluded, so that they do not mask an error.
    """
    full_manifest, manifest = manifest, manifest.get_windowed_part()
    print_status("Checking the export on your recordings")
    timing_window = validation_set.bank_windows[0]
    model = finalize_model(staging_directory, manifest)
    original = validation.with_torch_backend(model, networks) if networks else model
    expected_scores = validation_set.compute_scores(original)
    original_cpu_ms = validation.measure_window_cpu_ms(original, timing_window)
    if precision != "fp32":
        feeds = validation_set.collect_feeds(model)
        del model, original  # Three copies of a large teacher do not fit in memory.
        for member in manifest.members:
            convert_precision(staging_directory / member, precision, feeds)
        model = finalize_model(staging_directory, manifest.model_copy(update={"precision": precision}))

    scores = validation_set.compute_scores(model)
    correlation = validation.compute_rank_correlation(expected_scores, scores)
    if correlation < validation.MIN_RANK_CORRELATION:
        raise EdgeAsdError(
            f"In {precision} the model no longer ranks clips like the original: the rank correlation is "
            f"{correlation:.3f}, expected at least {validation.MIN_RANK_CORRELATION}. No model was written. "
            + _REMEDY_BY_PRECISION[precision]
        )
    if full_manifest.shape == "fused":
        finalize_model(staging_directory, full_manifest.model_copy(update={"precision": precision}))
    query_window = validation_set.query_windows[0]
    return Report(
        model=str(output_directory),
        precision=precision,
        size_mb=get_model_size_mb(model),
        cpu_ms=validation.measure_window_cpu_ms(model, timing_window),
        original_cpu_ms=original_cpu_ms,
        clips=len(scores),
        rank_agreement=correlation,
        largest_score_change=float(np.abs(scores - expected_scores).max()),
        output_error=validation.compute_output_error(model, networks, query_window) if networks else None,
    )


def finalize_model(directory: Path, manifest: Manifest) -> Model:
    """Write `manifest` with the hashes of the files in `directory`, and load the model as the daemon does."""
    hashes = {
        path.name: file_sha256(path) for path in sorted(directory.iterdir()) if path.name != MANIFEST_FILE
    }
    manifest_json = manifest.model_copy(update={"sha256": hashes}).to_json()
    (directory / MANIFEST_FILE).write_text(manifest_json + "\n", encoding="utf-8")
    return load_model(directory, backend="cpu")


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `output_directory` if the block does not raise."""
    output_directory = output_directory.resolve()
    require_empty_directory(output_directory)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(PARTIAL_SUFFIX, f".{output_directory.name}.", output_directory.parent) as parent:
        staging_directory = Path(parent, "model")
        staging_directory.mkdir()
        yield staging_directory
        commit_file(staging_directory, output_directory)
