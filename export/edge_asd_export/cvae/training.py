"""Unsupervised training: split 0 of the normal audio trains the CVAE, and split 1 fits the mixture."""

import copy
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

from edge_asd.errors import EdgeAsdError
from edge_asd_export.cvae.model import LATENT_DIM, Cvae, FrozenMixture, resolve_device
from edge_asd_export.cvae.patches import STRIDE_FRAMES, PatchDataset
from edge_asd_export.training.loop import Schedule, train_model

BATCH_SIZE, EPOCH_COUNT, MIN_STEPS = 64, 50, 400
DEFAULT_REGULARISATION, MAX_COMPONENTS, RESTART_COUNT = 1e-5, 50, 10
PATCHES_PER_COMPONENT, MAX_MIXTURE_PATCHES = 200, 50_000


def train_cvae(
    clips: Iterable[np.ndarray],
    seed: int = 0,
    steps: int | None = None,
    regularisation: float = DEFAULT_REGULARISATION,
    device: str | None = None,
    checkpoint_path: Path | None = None,
) -> Cvae:
    """Train a CVAE and fit its mixture on normal 16 kHz clips.

    regularisation: added to the diagonal of each covariance matrix of the mixture.
    """
    dataset, torch_device = build_normal_dataset(clips), resolve_device(device)
    training_starts = dataset.split_starts[0]
    torch.manual_seed(seed)
    model = Cvae()
    model.front.fit(dataset.frames)

    def compute_loss(model: Cvae, step: int) -> Tensor:
        batch = dataset.sample_patches(training_starts, BATCH_SIZE).to(torch_device)
        return model.compute_vae_loss(batch, model.encode_patches(batch))

    steps = steps or max(MIN_STEPS, EPOCH_COUNT * len(training_starts) // (STRIDE_FRAMES * BATCH_SIZE))
    schedule = Schedule(steps, 1e-3, weight_decay=0, seed=seed)
    train_model(model, compute_loss, schedule, checkpoint_path, "CVAE", torch_device)
    return _fit_mixture_on_dataset(model, dataset, regularisation, seed, torch_device)


def fit_mixture(
    model: Cvae,
    clips: Iterable[np.ndarray],
    regularisation: float = DEFAULT_REGULARISATION,
    seed: int = 0,
    device: str | None = None,
) -> Cvae:
    """Return a copy of `model` whose mixture is refitted on `clips`, as `train_cvae` would fit it."""
    dataset = build_normal_dataset(clips)
    return _fit_mixture_on_dataset(model, dataset, regularisation, seed, resolve_device(device))


def build_normal_dataset(clips: Iterable[np.ndarray]) -> PatchDataset:
    """Return the patches of `clips`, rejecting audio that is silent or too short to fit a mixture."""
    dataset = PatchDataset(clips)
    if min(map(len, dataset.split_starts)) <= LATENT_DIM * STRIDE_FRAMES:
        raise EdgeAsdError(
            f"Too little audio for the CVAE: found {dataset.duration_s:.0f} s of normal audio, expected at "
            "least four clips of 10 s. Ten minutes or more is recommended."
        )
    if dataset.frames.min() == dataset.frames.max():
        raise EdgeAsdError("The normal recordings are silent. Check the microphone, and record again.")
    return dataset


@torch.no_grad()
def _fit_mixture_on_dataset(
    model: Cvae, dataset: PatchDataset, regularisation: float, seed: int, device: torch.device
) -> Cvae:
    model = copy.deepcopy(model).to(device)
    batches = dataset.iter_batches(dataset.split_starts[1], MAX_MIXTURE_PATCHES)
    latent_means = torch.cat([model.exact.mean(model.encode_patches(batch.to(device))) for batch in batches])
    component_count = min(MAX_COMPONENTS, max(1, len(latent_means) // PATCHES_PER_COMPONENT))
    mixture = GaussianMixture(
        component_count, reg_covar=regularisation, n_init=RESTART_COUNT, random_state=seed
    )
    try:
        mixture.fit(latent_means.cpu().double().numpy())
    except ValueError as error:
        raise EdgeAsdError(
            f"The mixture's covariance is singular with --regularisation {regularisation:g}. Increase it."
        ) from error
    parameters = (mixture.weights_, mixture.means_, mixture.precisions_cholesky_)
    model.exact.mixture = FrozenMixture(*map(torch.from_numpy, parameters))
    return model.cpu().eval()
