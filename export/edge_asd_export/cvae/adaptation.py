"""Few-shot adaptation: fine-tunes the CVAE to give a fault a low likelihood under the fixed mixture."""

import copy
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_asd_export.cvae.model import (
    MEL_COUNT,
    PATCH_FRAMES,
    PATCH_SAMPLES,
    Cvae,
    get_close_channel,
    resolve_device,
    tile_audio,
)
from edge_asd_export.cvae.patches import PatchDataset
from edge_asd_export.cvae.training import build_normal_dataset
from edge_asd_export.training.loop import Schedule, train_model

DEFAULT_STEPS, PATCHES_PER_CLASS, VAE_LOSS_WEIGHT = 300, 16, 0.1
_LOG_POWER_PER_DB = math.log(10) / 10


def adapt_cvae(
    model: Cvae,
    normal_clips: Iterable[np.ndarray],
    fault_clips: Iterable[np.ndarray],
    seed: int = 0,
    steps: int = DEFAULT_STEPS,
    device: str | None = None,
    checkpoint_path: Path | None = None,
) -> Cvae:
    """Return a fine-tuned copy of `model`. Each batch has equally many normal and fault patches."""
    normal_dataset, torch_device = build_normal_dataset(normal_clips), resolve_device(device)
    fault_dataset = PatchDataset(tile_audio(get_close_channel(clip), PATCH_SAMPLES) for clip in fault_clips)
    model = copy.deepcopy(model).to(torch_device).requires_grad_(True)
    normal_margin, fault_margin = compute_margins(model, normal_dataset, torch_device)

    def compute_loss(model: Cvae, step: int) -> Tensor:
        count = PATCHES_PER_CLASS
        normal_patches = normal_dataset.sample_patches(normal_dataset.starts, count)
        fault_patches = augment_patches(fault_dataset.sample_patches(fault_dataset.starts, count))
        patches = torch.cat([normal_patches, fault_patches]).to(torch_device)
        hidden = model.encode_patches(patches)
        scores = model.exact(hidden)
        hinge_losses = (scores[:count] - normal_margin).relu() + (fault_margin - scores[count:]).relu()
        return hinge_losses.mean() + VAE_LOSS_WEIGHT * model.compute_vae_loss(patches[:count], hidden[:count])

    # The 16-bit rounding error of a latent mean would exceed the mixture's standard deviations.
    schedule = Schedule(steps, 1e-4, weight_decay=0, mixed_precision=False, seed=seed)
    train_model(model, compute_loss, schedule, checkpoint_path, "Adapting", torch_device)
    return model


@torch.no_grad()
def compute_margins(model: Cvae, normal_dataset: PatchDataset, device: torch.device) -> tuple[float, float]:
    """Return the upper margin of normal scores and the lower margin of fault scores, from normal data only.

    If the clips are the training clips, split 0 is held out from the mixture's fit.
    """
    batches = normal_dataset.iter_batches(normal_dataset.split_starts[0], 10_000)
    scores = torch.cat([model.exact(model.encode_patches(batch.to(device))) for batch in batches])
    p25, p75, p95, p99_9 = np.percentile(scores.cpu().numpy(), [25, 75, 95, 99.9])
    return float(p95), float(p99_9 + 3 * (p75 - p25))


def augment_patches(patches: Tensor) -> Tensor:
    """Crop to 80-100 % and tile, shift by up to 10 %, and apply gain and equalisation of up to 3 dB each."""
    patch_count = len(patches)
    crop_frames = torch.randint(PATCH_FRAMES * 8 // 10, PATCH_FRAMES + 1, (patch_count, 1))
    shift_frames = torch.randint(-(PATCH_FRAMES // 10), PATCH_FRAMES // 10 + 1, (patch_count, 1))
    frame_indices = (torch.arange(PATCH_FRAMES) + shift_frames) % crop_frames
    shifted = patches[torch.arange(patch_count)[:, None], frame_indices]
    gain_db, knots_db = torch.empty(patch_count, 1, 7).uniform_(-3, 3).split([1, 6], 2)
    response_db = functional.interpolate(knots_db, MEL_COUNT, mode="linear", align_corners=True)
    return shifted + _LOG_POWER_PER_DB * (gain_db + response_db)
