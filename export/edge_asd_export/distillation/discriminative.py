"""Trains a network to classify clips, with sub-cluster AdaCos and mixup."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_asd_export.corpus import ClipDataset
from edge_asd_export.distillation.recipes import RECIPES, DistillationSettings
from edge_asd_export.network import Network
from edge_asd_export.training import distributed
from edge_asd_export.training.loop import Schedule, train_model

SUB_CLUSTER_COUNT = 16
# On 150 clips the papers' epochs give only a few dozen updates. Smaller batches reach the minimum cheaply.
MIN_DEFAULT_UPDATES = 200
MIN_DEFAULT_BATCH_SIZE = 16
_MIN_BATCH_SIZE_PER_PROCESS = 4  # For batch normalisation.


class SubClusterAdaCos(nn.Module):
    """Cross-entropy over cosine similarities, with several trainable centres per class and a fixed scale."""

    def __init__(self, class_count: int, embedding_dim: int) -> None:
        super().__init__()
        centre_count = class_count * SUB_CLUSTER_COUNT
        self.scale = math.sqrt(2) * math.log(centre_count - 1)
        self.centres = nn.Parameter(nn.init.xavier_uniform_(torch.empty(centre_count, embedding_dim)))

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """embeddings: (batch, embedding_dim). labels: (batch, class_count), each row summing to 1."""
        with torch.autocast(embeddings.device.type, enabled=False):
            cosines = functional.normalize(embeddings.float()) @ functional.normalize(self.centres).T
            logits = (self.scale * cosines).unflatten(1, (-1, SUB_CLUSTER_COUNT)).logsumexp(2)
            return functional.cross_entropy(logits, labels)


def apply_mixup(audio: Tensor, labels: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    """Mix each example with another of the batch, with `probability`. Channels and label share a weight."""
    batch_size, device = len(audio), audio.device
    permutation = torch.randperm(batch_size).to(device)
    weights = torch.where(torch.rand(batch_size) < probability, torch.rand(batch_size), 0).to(device)
    return (
        audio.lerp(audio[permutation], weights[:, None, None]),
        labels.lerp(labels[permutation], weights[:, None]),
    )


def build_schedule(clip_count: int, settings: DistillationSettings, seed: int) -> tuple[Schedule, int]:
    """Return the schedule and the batch size per process.

    The processes split each batch, so the number of updates does not depend on the world size.
    """
    is_student = RECIPES[settings.recipe].is_student
    epoch_count, paper_batch_size, paper_learning_rate = (16, 64, 1e-3) if is_student else (25, 8, 1e-4)
    example_count = epoch_count * clip_count
    batch_size = settings.batch_size or min(
        paper_batch_size, max(MIN_DEFAULT_BATCH_SIZE, example_count // MIN_DEFAULT_UPDATES)
    )
    update_count = settings.steps or max(MIN_DEFAULT_UPDATES, math.ceil(example_count / batch_size))
    warmup_updates = 0 if is_student else min(5000, update_count // 5)
    world_size = distributed.get_world_size()
    learning_rate = settings.learning_rate or paper_learning_rate
    schedule = Schedule(update_count * world_size, learning_rate, warmup_updates * world_size, seed=seed)
    return schedule, max(math.ceil(batch_size / world_size), min(batch_size, _MIN_BATCH_SIZE_PER_PROCESS))


def get_batch_indices(clip_count: int, step: int, batch_size: int, seed: int) -> np.ndarray:
    """Return the clip indices of batch `step` in an infinite sequence of shuffled epochs."""
    start, stop = step * batch_size, (step + 1) * batch_size
    epochs = range(start // clip_count, (stop - 1) // clip_count + 1)
    permutations = [np.random.default_rng([seed, epoch]).permutation(clip_count) for epoch in epochs]
    return np.concatenate(permutations)[start % clip_count :][:batch_size]


def train_classifier(
    network: Network,
    clips: ClipDataset,
    classes: np.ndarray,
    settings: DistillationSettings,
    seed: int,
    checkpoint_path: Path | None = None,
    title: str = "Training",
) -> list[float]:
    """Train `network.compute_embeddings` in place, and return the losses. The class centres are discarded."""
    schedule, batch_size = build_schedule(len(clips), settings, seed)
    with torch.no_grad():
        embedding_dim = (
            network.eval().compute_embeddings(clips.load_batch([0], network.window_samples)).shape[1]
        )
    class_count, device = int(classes.max()) + 1, distributed.get_device()
    criterion = SubClusterAdaCos(class_count, embedding_dim)
    # `train_model` enables mixed precision on a GPU. A CPU gains a third, but only with AVX-512 BF16.
    use_cpu_bf16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()

    def compute_loss(_: nn.Module, step: int) -> Tensor:
        indices = get_batch_indices(len(clips), step, batch_size, seed)
        audio = clips.load_batch(indices, network.window_samples, np.random.default_rng([seed, step, 1]))
        labels = functional.one_hot(torch.from_numpy(classes[indices]), class_count).float()
        audio, labels = apply_mixup(audio.to(device), labels.to(device), settings.mixup)
        with torch.autocast("cpu", torch.bfloat16, enabled=use_cpu_bf16):
            return criterion(network.compute_embeddings(audio), labels)

    _set_conv_memory_format(network, torch.channels_last)  # Dis-multi trains 1.7 times as fast on a CPU.
    losses = train_model(nn.ModuleList([network, criterion]), compute_loss, schedule, checkpoint_path, title)
    _set_conv_memory_format(network, torch.contiguous_format)
    return losses


def _set_conv_memory_format(network: nn.Module, memory_format: torch.memory_format) -> None:
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=memory_format)
