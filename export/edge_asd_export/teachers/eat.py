"""EAT (Chen et al., 2024), in the layout that its authors publish as safetensors."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from edge_asd.models.inputs import Input
from edge_asd_export.teachers.checkpoints import VIT_KEY_SUBSTITUTIONS, Checkpoint
from edge_asd_export.teachers.encoder import build_kaldi_input, pad_frames
from edge_asd_export.teachers.transformer import Attention, Transformer, TransformerBlock

PATCH_SIZE = 16
_KEY_SUBSTITUTIONS = {
    **VIT_KEY_SUBSTITUTIONS,
    r"^front\.": "local_encoder.proj.",
    r"^positions": "fixed_positional_encoder.positions",
    r"^class_token": "extra_tokens",
    r"^first_norm\.": "pre_norm.",
    r"^": "model.",
}
_IGNORED_KEYS = r"model\.(fc_norm|head)\."


class EAT(Transformer):
    family = "eat"
    # The authors also subtract the waveform's mean, which the per-frame mean removal makes redundant.
    inputs: tuple[Input, ...] = (build_kaldi_input("symmetric_hann"),)
    band_count = 128 // PATCH_SIZE
    has_class_token = True

    def __init__(self, config: dict[str, Any], position_count: int) -> None:
        super().__init__()
        self.width, eps = config["embed_dim"], config.get("norm_eps", 1e-6)
        max_frames = position_count // (2 * self.band_count) * 2 * PATCH_SIZE
        self.max_window_s = min(self.max_window_s, max_frames / 100)
        hidden_width = int(self.width * config.get("mlp_ratio", 4))
        self.front = nn.Conv2d(1, self.width, PATCH_SIZE, PATCH_SIZE)
        self.positions = nn.Parameter(torch.zeros(1, position_count, self.width))
        self.class_token = nn.Parameter(torch.zeros(1, 1, self.width))
        self.first_norm, self.final_norm = nn.LayerNorm(self.width, eps), nn.Identity()
        self.blocks = nn.ModuleList(
            TransformerBlock(Attention(self.width, config["num_heads"]), hidden_width, eps, norm_first=False)
            for _ in range(config["depth"])
        )

    def embed_patches(self, frames: Tensor) -> Tensor:
        # Zero-padding precedes normalisation, as in pretraining: 10 s become 1024 frames.
        padded = pad_frames(frames, math.ceil(int(frames.shape[1]) / (2 * PATCH_SIZE)) * 2 * PATCH_SIZE)
        tokens = self.front(((padded + 4.268) / (2 * 4.569))[:, None]).flatten(2).transpose(1, 2)
        tokens = tokens + self.positions[:, : int(tokens.shape[1])]
        return self.first_norm(torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], 1))

    def reshape_patches(self, tokens: Tensor, frame_count: int) -> Tensor:
        return super().reshape_patches(tokens, frame_count)[:, : math.ceil(frame_count / PATCH_SIZE)]


def load_eat(checkpoint: Checkpoint) -> EAT:
    checkpoint.require_config(layer_norm_first=False, patch_size=PATCH_SIZE, stride=PATCH_SIZE, mel_bins=128)
    # The length of the position embedding differs between releases.
    positions = checkpoint.weights.get("model.fixed_positional_encoder.positions", torch.empty(0))
    position_count = positions.shape[1] if positions.ndim == 3 else 0
    return checkpoint.load_network(
        lambda: EAT(checkpoint.config, position_count), _KEY_SUBSTITUTIONS, _IGNORED_KEYS
    )
