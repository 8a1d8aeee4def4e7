"""Loads a model directory."""

from pathlib import Path

from edge_asd.config.schema import Config, ScoringConfig
from edge_asd.models.base import Model
from edge_asd.models.fused import FusedModel
from edge_asd.models.manifest import read_manifest
from edge_asd.models.streaming import StreamingModel
from edge_asd.models.windowed import WindowedModel

EMBEDDED_MODEL_DIRECTORY = Path(__file__).with_name("embedded")
_MODEL_CLASSES: dict[str, type[Model]] = {"streaming": StreamingModel, "fused": FusedModel}


def load_model(
    path: Path | str | None = None,
    scoring: ScoringConfig | None = None,
    backend: str = "auto",
    cache_dir: Path | None = None,
) -> Model:
    """Load the model at `path`, by default the embedded model. `cache_dir` caches TensorRT engines."""
    directory = Path(path or EMBEDDED_MODEL_DIRECTORY)
    manifest = read_manifest(directory)
    model_class = _MODEL_CLASSES.get(manifest.shape, WindowedModel)
    return model_class(directory, manifest, scoring or ScoringConfig(), backend, cache_dir)


def open_model(config: Config) -> Model:
    """Load the model that `config` selects."""
    return load_model(config.model, config.scoring, config.backend, config.state_dir / "engines")
