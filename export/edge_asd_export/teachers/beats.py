"""BEATs (Chen et al., 2023), pretrained or fine-tuned on AudioSet."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_asd.models.inputs import Input
from edge_asd_export.teachers.checkpoints import Checkpoint
from edge_asd_export.teachers.encoder import build_kaldi_input
from edge_asd_export.teachers.transformer import Attention, Transformer, TransformerBlock

_KEY_SUBSTITUTIONS = {
    r"^blocks\.": "encoder.layers.",
    r"\.attention\.(q|k|v)(uery|ey|alue)\.": r".self_attn.\1_proj.",
    r"\.attention\.out\.": ".self_attn.out_proj.",
    r"\.attention\.gate\.": ".self_attn.grep_linear.",
    r"\.attention\.gate_gain": ".self_attn.grep_a",
    r"\.attention_norm\.": ".self_attn_layer_norm.",
    r"\.feed_norm\.": ".final_layer_norm.",
    r"\.widen\.": ".fc1.",
    r"\.narrow\.": ".fc2.",
    r"^front\.": "patch_embedding.",
    r"^patch_norm\.": "layer_norm.",
    r"^project\.": "post_extract_proj.",
    r"^position\.": "encoder.pos_conv.0.",
    r"^first_norm\.": "encoder.layer_norm.",
    r"^distances\.": "encoder.layers.0.self_attn.relative_attention_bias.",
}
# The AudioSet classifier, and the later layers' copies of layer 0's relative position embedding.
_IGNORED_KEYS = r"predictor\.|encoder\.layers\.[1-9]\d*\.self_attn\.relative_attention_bias\."


class GatedAttention(Attention):
    """Attention in which each query gates its relative position bias."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__(width, head_count)
        self.gate = nn.Linear(self.head_width, 8)
        self.gate_gain = nn.Parameter(torch.ones(1, head_count, 1, 1))

    def compute_logit_bias(self, position_bias: Tensor | None, query: Tensor) -> Tensor:
        update, reset = (half.sum(-1, keepdim=True).sigmoid() for half in self.gate(query).split(4, -1))
        return (update * (reset * self.gate_gain - 1) + 2) * position_bias


class PositionConvolution(nn.Module):
    """A weight-normalised convolution along the token axis."""

    def __init__(self, width: int, kernel_size: int, groups: int) -> None:
        super().__init__()
        self.kernel_size, self.groups = kernel_size, groups
        self.weight_g = nn.Parameter(torch.ones(1, 1, kernel_size))
        self.weight_v = nn.Parameter(torch.ones(width, width // groups, kernel_size))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor) -> Tensor:
        weight = self.weight_g * self.weight_v / self.weight_v.norm(2, dim=(0, 1), keepdim=True)
        output = functional.conv1d(
            tokens.transpose(1, 2), weight, self.bias, padding=self.kernel_size // 2, groups=self.groups
        )
        return functional.gelu(output[..., : int(tokens.shape[1])]).transpose(1, 2)


class BEATs(Transformer):
    family = "beats"
    inputs: tuple[Input, ...] = (build_kaldi_input("povey", gain=32768),)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.width, head_count = config["encoder_embed_dim"], config["encoder_attention_heads"]
        patch_size, patch_width = config["input_patch_size"], config["embed_dim"]
        depth, bucket_count = config["encoder_layers"], config["num_buckets"]
        self.band_count, self.max_distance = 128 // patch_size, int(config["max_distance"])
        if self.max_distance <= bucket_count // 4:
            raise ValueError(
                f"max_distance is {self.max_distance}, expected over {bucket_count // 4} (num_buckets / 4)"
            )
        self.front = nn.Conv2d(1, patch_width, patch_size, patch_size, bias=config["conv_bias"])
        self.patch_norm = nn.LayerNorm(patch_width)
        self.project = nn.Linear(patch_width, self.width) if patch_width != self.width else nn.Identity()
        self.position = PositionConvolution(self.width, config["conv_pos"], config["conv_pos_groups"])
        self.first_norm, self.final_norm = nn.LayerNorm(self.width), nn.Identity()
        self.distances = nn.Embedding(bucket_count, head_count)
        residual_gain = (2 * depth) ** 0.25 if config["deep_norm"] else 1.0
        self.blocks = nn.ModuleList(
            TransformerBlock(
                GatedAttention(self.width, head_count),
                config["encoder_ffn_embed_dim"],
                eps=1e-5,
                norm_first=False,
                residual_gain=residual_gain,
            )
            for _ in range(depth)
        )

    def embed_patches(self, frames: Tensor) -> Tensor:
        normalized = (frames - 15.41663) / (2 * 6.55582)
        tokens = self.project(self.patch_norm(self.front(normalized[:, None]).flatten(2).transpose(1, 2)))
        return self.first_norm(tokens + self.position(tokens))

    def compute_position_bias(self, token_count: int) -> Tensor:
        """In each direction, short distances have one bucket each, and long ones share log-spaced buckets."""
        buckets_per_side = self.distances.num_embeddings // 2
        max_exact = buckets_per_side // 2
        offset = np.arange(token_count) - np.arange(token_count)[:, None]
        distance = np.abs(offset)
        log_fraction = np.log(np.maximum(distance, max_exact) / max_exact) / math.log(
            self.max_distance / max_exact
        )
        log_bucket = np.minimum(
            max_exact + (log_fraction * (buckets_per_side - max_exact)).astype(int), buckets_per_side - 1
        )
        bucket = buckets_per_side * (offset > 0) + np.where(distance < max_exact, distance, log_bucket)
        return self.distances(torch.from_numpy(bucket).to(self.distances.weight.device)).permute(2, 0, 1)


def load_beats(checkpoint: Checkpoint) -> BEATs:
    checkpoint.require_config(
        activation_fn="gelu", layer_norm_first=False, relative_position_embedding=True, gru_rel_pos=True
    )
    return checkpoint.load_network(lambda: BEATs(checkpoint.config), _KEY_SUBSTITUTIONS, _IGNORED_KEYS)
