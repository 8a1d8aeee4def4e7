"""Writes references.npz: the tokens that independent implementations compute from the test checkpoints.

They are not test dependencies, because torchaudio pins one build of torch. From the repository root:

    pip install speechbrain dasheng torchaudio
    python -m tests.teachers.references
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.fixtures.teachers import make_random_checkpoint, save_checkpoint

REFERENCE_PATH = Path(__file__).with_suffix(".npz")
TOKEN_STRIDE = 7  # Coprime with the band count, so the stored tokens cover every band.


def make_audio():
    """Return float32 (1, 160000): noise with bursts, a chirp and a DC offset."""
    time_s = np.arange(160_000) / 16_000
    noise = np.random.RandomState(0).standard_normal(len(time_s)) * (0.01 + 0.1 * (time_s % 1.3 < 0.2))
    return torch.tensor(noise + 0.05 * np.sin(2 * np.pi * 380 * time_s**2) + 0.02).float()[None]


def compute_beats_tokens(finetuned):
    from speechbrain.lobes.models.beats import BEATs

    with tempfile.TemporaryDirectory() as directory:
        model = BEATs(
            str(save_checkpoint("beats", directory, *make_random_checkpoint("beats", finetuned=finetuned)))
        )
    return model.extract_features(make_audio(), torch.ones(1))[0]


def compute_dasheng_tokens():
    from dasheng.pretrained.pretrained import Dasheng

    config, weights = make_random_checkpoint("dasheng")
    model = Dasheng(**config)
    front_end = {name: value for name, value in model.state_dict().items() if name.startswith("front_end")}
    assert front_end.keys() <= weights.keys()
    model.load_state_dict(weights | front_end, strict=True)
    return model.eval()(make_audio())


def compute_eat_tokens():
    """No package provides EAT. This follows its authors' code, using torchaudio and torch layers."""
    from torchaudio.compliance import kaldi

    _, checkpoint_weights = make_random_checkpoint("eat")
    weights = {name.removeprefix("model."): value for name, value in checkpoint_weights.items()}
    centered = make_audio() - make_audio().mean()
    fbank = kaldi.fbank(centered, htk_compat=True, window_type="hanning", num_mel_bins=128, dither=0)
    image = (nn.functional.pad(fbank, (0, 0, 0, 1024 - len(fbank))) + 4.268) / (2 * 4.569)
    patch_parameters = weights["local_encoder.proj.weight"], weights["local_encoder.proj.bias"]
    tokens = nn.functional.conv2d(image[None, None], *patch_parameters, stride=16).flatten(2).transpose(1, 2)
    tokens = tokens + weights["fixed_positional_encoder.positions"][:, :512]
    tokens = torch.cat([weights["extra_tokens"], tokens], 1)
    tokens = nn.functional.layer_norm(
        tokens, (32,), weights["pre_norm.weight"], weights["pre_norm.bias"], 1e-6
    )
    key_prefixes = {
        "self_attn.in_proj_": "attn.qkv.",
        "self_attn.out_proj.": "attn.proj.",
        "linear1.": "mlp.fc1.",
    }
    key_prefixes |= {"linear2.": "mlp.fc2.", "norm1.": "norm1.", "norm2.": "norm2."}
    for index in range(2):
        layer = nn.TransformerEncoderLayer(32, 2, 128, 0, "gelu", 1e-6, batch_first=True)
        key_pairs = [
            (torch_key + suffix, name + suffix)
            for torch_key, name in key_prefixes.items()
            for suffix in ("weight", "bias")
        ]
        layer.load_state_dict({torch_key: weights[f"blocks.{index}.{name}"] for torch_key, name in key_pairs})
        tokens = layer(tokens)
    return tokens


if __name__ == "__main__":
    with torch.no_grad():
        tokens = {
            "beats": compute_beats_tokens(False),
            "beats-audioset": compute_beats_tokens(True),
            "eat": compute_eat_tokens(),
            "dasheng": compute_dasheng_tokens(),
        }
    np.savez_compressed(
        REFERENCE_PATH, **{name: value[0, ::TOKEN_STRIDE].numpy() for name, value in tokens.items()}
    )
