"""The manifest of a model directory, which describes its ONNX graphs."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, model_validator

from edge_asd.audio import RATE_HZ
from edge_asd.config.schema import Method, Pooling, Rescaling, Section
from edge_asd.errors import ConfigError
from edge_asd.models.inputs import Input
from edge_asd.utils.files import file_sha256

MANIFEST_FILE = "manifest.json"
FORMAT = 2
_STREAMING_MEMBER_COUNT = 2

FileName = Annotated[str, Field(pattern=r"^[\w-][\w.-]*$")]  # Rejects paths outside the model directory.


class Manifest(Section):
    format: Literal[1, 2] = 1
    name: str
    shape: Literal["streaming", "sequence", "embedding", "fused"]
    members: list[FileName] = Field(["model.onnx"], min_length=1, description="Several form an ensemble")
    sha256: dict[FileName, str] = Field({}, description="Checksums of the exported files")
    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    window_samples: int = Field(160_000, ge=RATE_HZ, le=60 * RATE_HZ)
    hop_samples: int = Field(
        RATE_HZ, ge=RATE_HZ, multiple_of=RATE_HZ, description="The interval between runs of a windowed graph"
    )
    channels: Literal[1, 2] = 1
    inputs: list[Input] = Field([], description="The inputs of a windowed graph")
    scorer: Literal["bank", "direct"] = Field("bank", description="direct: the output is the raw score")
    distance: Literal["cosine", "euclidean"] = "cosine"
    method: Method = "beam"
    pooling: Pooling = "mean"
    rdp_gamma: float = 4
    rescaling: Rescaling = "none"
    provenance: dict[str, Any] = Field({}, description="Training metadata; excluded from the fingerprint")

    @model_validator(mode="after")
    def _validate_shape(self) -> "Manifest":
        if self.hop_samples > self.window_samples:
            raise ValueError(
                f"hop_samples is {self.hop_samples}, expected at most window_samples ({self.window_samples})"
            )
        if self.shape == "fused" and self.window_samples % RATE_HZ:
            raise ValueError(f"window_samples is {self.window_samples}, expected a multiple of {RATE_HZ}")
        if self.shape == "fused" and len(self.members) <= _STREAMING_MEMBER_COUNT:
            raise ValueError(f"members is {self.members}, expected the two embedded graphs and a student")
        return self

    def get_streaming_part(self) -> "Manifest":
        """Return the manifest of a fused model's first two members, the embedded model."""
        members = self.members[:_STREAMING_MEMBER_COUNT]
        return self.model_copy(update={"shape": "streaming", "members": members, "inputs": []})

    def get_windowed_part(self) -> "Manifest":
        """Return the manifest of a fused model's students, or this manifest if it has another shape."""
        if self.shape != "fused":
            return self
        return self.model_copy(
            update={
                "shape": "embedding",
                "members": self.members[_STREAMING_MEMBER_COUNT:],
                "channels": 1 + max((spec.channel for spec in self.inputs), default=0),
                "distance": "cosine",
                "method": "beam",
            }
        )

    def to_json(self) -> str:
        """Serialise in the oldest format that can describe the model, so that older devices load it."""
        if self.shape == "fused" or self.hop_samples != RATE_HZ:
            return self.model_copy(update={"format": 2}).model_dump_json(indent=2)
        return self.model_copy(update={"format": 1}).model_dump_json(indent=2, exclude={"hop_samples"})


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest, after verifying that the files it lists exist and match their checksums."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        problem = f"is not a directory with a {MANIFEST_FILE}" if directory.exists() else "does not exist"
        raise ConfigError(f"The model {directory} {problem}. Pass the directory that edge-asd-export wrote.")
    try:
        content = json.loads(path.read_bytes())
        stored_format = content.get("format") if isinstance(content, dict) else None
        if isinstance(stored_format, int) and stored_format > FORMAT:
            raise ConfigError(
                f"The model {directory} was exported by a newer edge-asd: its format is {stored_format}, "
                f"expected {FORMAT} or lower. Upgrade edge-asd."
            )
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"])) or "top level"
        raise ConfigError(f"{path}: {key}: {first_error['msg']}. Export the model again.") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not JSON ({error}). Copy or export the model again.") from None
    for name in {*manifest.members, *manifest.sha256}:
        if not (directory / name).is_file():
            raise ConfigError(f"The model {directory} lacks {name}. Copy the whole directory.")
        if name in manifest.sha256 and (actual := file_sha256(directory / name)) != manifest.sha256[name]:
            raise ConfigError(
                f"{directory / name} is damaged, or is from another export: its SHA-256 is {actual[:8]}, "
                f"expected {manifest.sha256[name][:8]}. Copy the model again."
            )
    return manifest
