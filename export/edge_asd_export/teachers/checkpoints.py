"""Strict loading of published checkpoints, without executing code from them."""

import json
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from edge_asd.errors import EdgeAsdError

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# Maps the keys of a TransformerBlock to the names that Vision Transformer implementations use.
VIT_KEY_SUBSTITUTIONS = {
    r"\.attention\.(query|key|value)\.": ".attn.qkv.",
    r"\.attention\.out\.": ".attn.proj.",
    r"\.attention_norm\.": ".norm1.",
    r"\.feed_norm\.": ".norm2.",
    r"\.widen\.": ".mlp.fc1.",
    r"\.narrow\.": ".mlp.fc2.",
}
_QKV_ORDER = ("query", "key", "value")
_MAX_REPORTED_ERRORS = 3


@dataclass
class Checkpoint:
    path: Path
    config: dict[str, Any]
    weights: dict[str, Tensor]

    def require_config(self, **expected_values: Any) -> None:
        """Reject config values that would change the computation without changing any weight's shape."""
        for key, expected in expected_values.items():
            if self.config.get(key, expected) != expected:
                raise EdgeAsdError(
                    f"{self.path} sets {key} to {self.config[key]!r}; only {expected!r} is supported."
                )

    def load_network(
        self, build_network: Callable[[], ModuleT], key_substitutions: Mapping[str, str], ignored_keys: str
    ) -> ModuleT:
        """Return `build_network()` with these weights, or raise an error that names the mismatched keys.

        key_substitutions: regex replacements that, in order, map a state_dict key to its checkpoint key.
        ignored_keys: a regex that matches the start of the checkpoint keys that the network does not use.
        """
        try:
            with torch.device("meta"):  # Sizes come from the file: allocate nothing before validating them.
                network = build_network()
        except KeyError as error:
            raise EdgeAsdError(f"The configuration of {self.path} lacks the key {error}.") from error
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
            raise EdgeAsdError(f"The configuration of {self.path} is invalid: {error}") from error

        state_dict, errors, used_keys = {}, {}, set()
        for network_key, expected in network.state_dict().items():
            key = network_key
            for pattern, replacement in key_substitutions.items():
                key = re.sub(pattern, replacement, key)
            used_keys.add(key)
            is_fused = ".qkv." in key
            expected_shape = (3 * len(expected), *expected.shape[1:]) if is_fused else tuple(expected.shape)
            weight = self.weights.get(key)
            if weight is None:
                errors[key] = "is missing"
            elif weight.shape != expected_shape:
                errors[key] = f"has shape {tuple(weight.shape)}, expected {expected_shape}"
            elif not weight.isfinite().all():
                errors[key] = "contains NaN or inf"
            else:
                if is_fused:
                    weight = weight.chunk(3)[_QKV_ORDER.index(network_key.split(".")[-2])]
                state_dict[network_key] = weight.to(expected.dtype)
        errors |= {
            key: "is unknown"
            for key in self.weights
            if key not in used_keys and not re.match(ignored_keys, key)
        }
        if errors:
            details = [f"{key!r} {error}" for key, error in errors.items()][:_MAX_REPORTED_ERRORS]
            if omitted_count := len(errors) - len(details):
                details.append(f"and {omitted_count} more")
            raise EdgeAsdError(
                f"{self.path} does not have the layout of {type(network).__name__}: {'; '.join(details)}."
            )
        network.load_state_dict(state_dict, assign=True)
        return network


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a torch file, or a safetensors file whose config is in its metadata or an adjacent config.json."""
    weights: Any
    try:
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as file:
                weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                config_json = (file.metadata() or {}).get("config")
            config = json.loads(config_json or path.with_name("config.json").read_bytes())
        else:
            contents = torch.load(path, map_location="cpu", weights_only=True)
            contents = contents if isinstance(contents, dict) else {}
            weights, config = contents.get("model"), contents.get("cfg", contents.get("config"))
    except pickle.UnpicklingError as error:
        raise EdgeAsdError(
            f"{path} is not a weights-only checkpoint, and pickled code is never run. For EAT, use "
            "the directory with config.json and model.safetensors instead of the fairseq file."
        ) from error
    except (EOFError, LookupError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise EdgeAsdError(f"{path} cannot be read as a checkpoint: {error}") from error
    if not (
        isinstance(config, dict)
        and isinstance(weights, dict)
        and all(isinstance(key, str) and isinstance(weight, Tensor) for key, weight in weights.items())
    ):
        raise EdgeAsdError(
            f"{path} is not a teacher checkpoint: expected a configuration dict and a dict of named tensors."
        )
    return Checkpoint(path, config, weights)
