"""Detects the family of a teacher, and loads it."""

import json
import re
from pathlib import Path

from edge_asd.errors import EdgeAsdError
from edge_asd.utils.files import file_sha256
from edge_asd_export.teachers.beats import load_beats
from edge_asd_export.teachers.checkpoints import read_checkpoint
from edge_asd_export.teachers.dasheng import load_dasheng
from edge_asd_export.teachers.eat import load_eat
from edge_asd_export.teachers.encoder import Encoder

MIN_WINDOW_S = 1.0
_LOADER_BY_KEY_PREFIXES = {
    ("patch_embedding.", "encoder.pos_conv."): load_beats,
    ("model.local_encoder.", "model.extra_tokens"): load_eat,
    ("init_bn.", "freq_pos_embed"): load_dasheng,
}


def load_teacher(source: str | Path, window_s: float = 10.0) -> Encoder:
    """Load a frozen encoder from `source`: a checkpoint file, a directory or a Hugging Face repository ID."""
    path, name = Path(source).expanduser(), Path(source).name
    if not path.exists():
        # A mistyped path must not be sent to the hub.
        is_repo_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)) and not path.parent.exists()
        if not is_repo_id or path.suffix.lower() in (".pt", ".pth", ".bin", ".safetensors"):
            raise EdgeAsdError(
                f"The teacher {source} does not exist. Pass a checkpoint of BEATs, EAT or Dasheng, or a "
                "Hugging Face name such as openai/whisper-tiny."
            )
        from edge_asd_export.teachers.hugging_face import download_model  # transformers imports slowly.

        path, name = download_model(str(source)), str(source)

    if path.is_dir() and not _is_eat_directory(path):
        from edge_asd_export.teachers.hugging_face import load_hugging_face

        teacher, weight_paths = load_hugging_face(path, window_s), sorted(path.glob("model*.safetensors"))
    else:
        weight_paths = [path / "model.safetensors" if path.is_dir() else path]
        teacher = _load_native_encoder(weight_paths[0])
    if not MIN_WINDOW_S <= window_s <= teacher.max_window_s:
        raise EdgeAsdError(
            f"{name} takes windows of {MIN_WINDOW_S:g} to {teacher.max_window_s:g} s, not {window_s:g} s."
        )
    teacher.window_s = window_s
    teacher.provenance = {
        "family": teacher.family,
        "source": name,
        "sha256": " ".join(map(file_sha256, weight_paths)),
    }
    return teacher.requires_grad_(False).eval()


def _is_eat_directory(directory: Path) -> bool:
    """transformers would need `trust_remote_code` for EAT, so it is loaded natively."""
    config_path = directory / "config.json"
    try:
        return str(json.loads(config_path.read_bytes()).get("model_type")).lower() == "eat"
    except (AttributeError, OSError, ValueError) as error:
        raise EdgeAsdError(
            f"{config_path} is missing or is not a JSON object. For BEATs or Dasheng, pass the .pt file."
        ) from error


def _load_native_encoder(path: Path) -> Encoder:
    checkpoint = read_checkpoint(path)
    for prefixes, load_encoder in _LOADER_BY_KEY_PREFIXES.items():
        if any(key.startswith(prefixes) for key in checkpoint.weights):
            return load_encoder(checkpoint)
    raise EdgeAsdError(
        f"{path} is not a checkpoint of BEATs, EAT or Dasheng. For a Hugging Face model, pass its directory."
    )
