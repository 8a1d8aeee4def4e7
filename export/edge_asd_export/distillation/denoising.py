"""Trains noise-aware layers on the site's reference recordings and synthetic signals, in simulated rooms."""

from functools import cache
from pathlib import Path

import numpy as np
import torch

from edge_asd.audio import RATE_HZ
from edge_asd_export.corpus import ClipDataset, Corpus, select_evenly
from edge_asd_export.distillation.recipes import DistillationSettings
from edge_asd_export.simulation import SceneSimulator
from edge_asd_export.simulation.signals import generate_signal_pool
from edge_asd_export.teachers.encoder import Encoder
from edge_asd_export.teachers.noise_aware import NoiseAwareEncoder, train_noise_aware
from edge_asd_export.training import distributed

# The simulator keeps its signals in device memory: at most 2.6 GB each for machines and for noise.
_MAX_REFERENCE_CLIPS = 4000
_MAX_CLIP_DURATION_S = 10
_MAX_SYNTHETIC_SIGNALS = 256
_MAX_ROOMS = 256


def train_noise_aware_layers(
    teacher: Encoder, corpus: Corpus, settings: DistillationSettings, seed: int, checkpoint_path: Path
) -> Encoder:
    """Return `teacher` with trained layers. `corpus.normal` is unused: its noise would enter the target."""
    scene_count = settings.na_steps * settings.na_batch_size

    @cache
    def get_simulator() -> SceneSimulator:
        synthetic_count = min(scene_count, _MAX_SYNTHETIC_SIGNALS)
        machine_signals, noise_signals = (
            _load_reference_signals(clips) + generate_signal_pool([], synthetic_count, seed, is_noise)
            for clips, is_noise in ((corpus.clean, False), (corpus.noise, True))
        )
        room_count = min(scene_count, _MAX_ROOMS)
        return SceneSimulator(
            machine_signals, noise_signals, seed, room_count, distributed.get_device(), augment=True
        )

    def get_batch(step: int) -> tuple[torch.Tensor, ...]:
        return get_simulator().generate_batch(step, settings.na_batch_size, settings.window_s)

    torch.manual_seed(seed)
    model = NoiseAwareEncoder(teacher)
    train_noise_aware(model, get_batch, settings.na_steps, seed, checkpoint_path)
    return model


def _load_reference_signals(clips: ClipDataset) -> list[np.ndarray]:
    indices = select_evenly(len(clips), _MAX_REFERENCE_CLIPS)
    return [clips[index][: _MAX_CLIP_DURATION_S * RATE_HZ, 0].copy() for index in indices]
