"""Dasheng (Dinkel et al., 2024): base, 0.6B and 1.2B."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from edge_asd.errors import EdgeAsdError
from edge_asd.models.inputs import Input
from edge_asd_export.teachers.checkpoints import VIT_KEY_SUBSTITUTIONS, Checkpoint
from edge_asd_export.teachers.encoder import limit_dynamic_range
from edge_asd_export.teachers.transformer import Attention, Transformer, TransformerBlock

MEL_COUNT, PATCH_FRAMES = 64, 4
_PATCH_SHAPE = (MEL_COUNT, PATCH_FRAMES)
# Width -> (depth, head count). The authors' loader derives these from the model name, ignoring the config.
_PUBLISHED_SIZES = {768: (12, 12), 1280: (32, 16), 1536: (40, 24)}
_KEY_SUBSTITUTIONS = {
    **VIT_KEY_SUBSTITUTIONS,
    r"^level_norm\.": "init_bn.1.",
    r"^front\.": "patch_embed.proj.",
    r"^(time|freq)_positions": r"\1_pos_embed",
    r"^final_norm\.": "norm.",
}
_IGNORED_KEYS = r"front_end\."


class Dasheng(Transformer):
    family = "dasheng"
    max_window_s = 10.08
    inputs: tuple[Input, ...] = (
        Input(
            name="mel",
            kind="frames",
            frame_samples=512,
            hop_samples=160,
            n_fft=512,
            padding="reflect",
            power=2,
            mels=MEL_COUNT,
            mel_style="htk",
            low_hz=0,
            high_hz=8000,
            log_floor=1e-10,
        ),
    )

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.width = config["embed_dim"]
        depth, head_count = _PUBLISHED_SIZES.get(self.width) or (config["depth"], config["num_heads"])
        hidden_width = int(self.width * config.get("mlp_ratio", 4))
        self.level_norm = nn.BatchNorm1d(MEL_COUNT)
        self.front = nn.Conv2d(1, self.width, _PATCH_SHAPE, _PATCH_SHAPE)
        self.time_positions = nn.Parameter(torch.zeros(1, self.width, 1, 1008 // PATCH_FRAMES))
        self.freq_positions = nn.Parameter(torch.zeros(1, self.width, 1, 1))
        self.blocks = nn.ModuleList(
            TransformerBlock(Attention(self.width, head_count), hidden_width, eps=1e-6, norm_first=True)
            for _ in range(depth)
        )
        self.final_norm = nn.LayerNorm(self.width, 1e-6)

    def embed_patches(self, frames: Tensor) -> Tensor:
        levels_db = limit_dynamic_range(frames * (10 / math.log(10)), 120)
        normalized = self.level_norm(levels_db.transpose(1, 2))
        tokens = self.front(normalized[:, None])
        tokens = tokens + self.time_positions[..., : int(tokens.shape[3])] + self.freq_positions
        return tokens.flatten(2).transpose(1, 2)


def load_dasheng(checkpoint: Checkpoint) -> Dasheng:
    checkpoint.require_config(
        n_fft=512, win_size=512, hop_size=160, f_min=0, f_max=8000, center=True, top_db=120, act_layer=None
    )
    patch_stride = checkpoint.config.get("patch_stride", _PATCH_SHAPE)
    if patch_stride not in (_PATCH_SHAPE, list(_PATCH_SHAPE)):
        raise EdgeAsdError(
            f"{checkpoint.path} sets patch_stride to {patch_stride!r}; only {list(_PATCH_SHAPE)} "
            "(non-overlapping patches) is supported."
        )
    return checkpoint.load_network(lambda: Dasheng(checkpoint.config), _KEY_SUBSTITUTIONS, _IGNORED_KEYS)
