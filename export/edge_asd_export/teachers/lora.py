"""Discriminative fine-tuning of a teacher: LoRA on its attention projections, and an embedding head."""

import copy
import math

import torch
from torch import Tensor, nn

from edge_asd.errors import EdgeAsdError
from edge_asd_export.network import Network
from edge_asd_export.teachers.encoder import Encoder

EMBEDDING_DIM, LORA_RANK, LORA_ALPHA = 256, 64, 8
_TARGET_MODULE_NAMES = ("query", "key", "value", "q_proj", "k_proj", "v_proj")


class LoraLinear(nn.Module):
    """A frozen linear layer plus a trainable update, initially zero: W + (alpha / rank) B A.

    WavLM's attention reads `weight` and `bias` instead of calling the layer. peft's layer returns the base
    weight there, so that its update would receive no gradient.
    """

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base, self.scaling = base, LORA_ALPHA / rank
        self.down = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(rank, base.in_features), math.sqrt(5)))
        self.up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.base(tokens) + self.scaling * (tokens @ self.down.T @ self.up.T)

    @property
    def weight(self) -> Tensor:
        return self.base.weight + self.scaling * self.up @ self.down

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias


class AttentiveStatisticsPooling(nn.Module):
    """Pools (batch, tokens, width) to (batch, width) by attention-weighted mean and standard deviation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        bottleneck_width = max(4, width // 16)
        self.attend = nn.Sequential(
            nn.Conv1d(3 * width, bottleneck_width, 1),
            nn.ReLU(),
            nn.BatchNorm1d(bottleneck_width),
            nn.Tanh(),
            nn.Conv1d(bottleneck_width, width, 1),
        )
        self.mix = nn.Sequential(
            nn.BatchNorm1d(2 * width), nn.Linear(2 * width, width), nn.BatchNorm1d(width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        values = tokens.float().transpose(1, 2)
        token_count = int(values.shape[2])
        context = _compute_mean_and_std(values, 1 / token_count)[..., None].expand(-1, -1, token_count)
        weights = self.attend(torch.cat([values, context], 1)).softmax(2)
        return self.mix(_compute_mean_and_std(values, weights))


def _compute_mean_and_std(values: Tensor, weights: Tensor | float) -> Tensor:
    """(batch, width, tokens) -> (batch, 2 * width). `weights` sum to 1 over the tokens."""
    mean = (weights * values).sum(2)
    centered = values - mean[..., None]
    return torch.cat([mean, (weights * centered * centered).sum(2).clamp(min=1e-4).sqrt()], 1)


class ClassTokenPooling(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]


class LoraNetwork(Network):
    """Adds LoRA to `encoder` in place, and a head that outputs EMBEDDING_DIM values. Only these train.

    keep_head: export the embedding, as the distillation paper does. The noise-aware paper discards the head
    after training, and scores the tokens.
    """

    def __init__(self, encoder: Encoder, keep_head: bool, rank: int = LORA_RANK) -> None:
        super().__init__()
        self.encoder, self.keep_head = encoder.requires_grad_(False), keep_head
        self.inputs, self.window_s = encoder.inputs, encoder.window_s
        self.scoring = {"rescaling": "smote"}
        target_layers = [
            (name, layer)
            for name, layer in encoder.named_modules()
            if isinstance(layer, nn.Linear) and name.rpartition(".")[2] in _TARGET_MODULE_NAMES
        ]
        if not target_layers:
            raise EdgeAsdError(
                f"The {encoder.family} teacher has no attention projections for LoRA: expected linear layers "
                f"named {', '.join(_TARGET_MODULE_NAMES)}."
            )
        for name, layer in target_layers:
            encoder.set_submodule(name, LoraLinear(layer, rank))
        use_class_token = keep_head and encoder.has_class_token
        pooling = ClassTokenPooling() if use_class_token else AttentiveStatisticsPooling(encoder.width)
        # The name `exact` keeps the head in FP32: its variances overflow FP16.
        self.exact = nn.Sequential(pooling, nn.Linear(encoder.width, EMBEDDING_DIM))

    def forward(self, *features: Tensor) -> Tensor:
        return self.exact(self.encoder.encode_tokens(*features))

    @torch.no_grad()
    def merge_lora(self) -> Network:
        """Return a copy for export, with the updates merged into the base weights at no inference cost."""
        network = copy.deepcopy(self if self.keep_head else self.encoder)
        for name, layer in list(network.named_modules()):
            if isinstance(layer, LoraLinear):
                layer.base.weight = nn.Parameter(layer.weight)
                network.set_submodule(name, layer.base)
        return network.requires_grad_(False).eval()
