"""The DCASE task 2 baseline autoencoder: trained in torch, scored in NumPy with batch norm folded in."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge_asd.models.frontend.spectrum import build_mel_filters, compute_stft

MEL_COUNT, STACKED_FRAME_COUNT = 128, 5
LAYER_WIDTHS = (
    MEL_COUNT * STACKED_FRAME_COUNT,
    128,
    128,
    128,
    128,
    8,
    128,
    128,
    128,
    128,
    MEL_COUNT * STACKED_FRAME_COUNT,
)


def compute_features(audio: np.ndarray) -> np.ndarray:
    """Return stacked log-mel frames (n, 640) of the first channel of 16 kHz (samples, channels) audio."""
    power = np.abs(compute_stft(audio[:, 0], 1024, 512)) ** 2
    frames = 10 * np.log10(power @ build_mel_filters(1024, MEL_COUNT) + 1e-10)
    return sliding_window_view(frames.ravel(), LAYER_WIDTHS[0])[::MEL_COUNT].copy()


@dataclass(frozen=True)
class Baseline:
    layers: list[tuple[np.ndarray, np.ndarray]]

    @staticmethod
    def create_random() -> "Baseline":
        """Return a network with random weights, for timing."""
        rng = np.random.default_rng(0)
        shapes = list(pairwise(LAYER_WIDTHS))
        return Baseline(
            [
                (rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, np.zeros(shape[1], "f4"))
                for shape in shapes
            ]
        )

    def score_clip(self, audio: np.ndarray) -> float:
        hidden = target = compute_features(audio)
        for weight, bias in self.layers[:-1]:
            hidden = hidden @ weight
            hidden += bias
            np.maximum(hidden, 0, out=hidden)
        weight, bias = self.layers[-1]
        error = hidden @ weight + bias - target
        return float(np.vdot(error, error) / error.size)


def train_baseline(clips: Sequence[np.ndarray], step_count: int = 400, seed: int = 0) -> Baseline:
    import torch
    from torch import nn

    torch.manual_seed(seed)
    data = torch.from_numpy(np.concatenate([compute_features(clip) for clip in clips]))
    linears = [nn.Linear(*shape) for shape in pairwise(LAYER_WIDTHS)]
    norms = [nn.BatchNorm1d(width) for width in LAYER_WIDTHS[1:-1]]
    hidden = [
        layer for linear, norm in zip(linears, norms, strict=False) for layer in (linear, norm, nn.ReLU())
    ]
    network = nn.Sequential(*hidden, linears[-1])
    linears[-1].bias.data = data.mean(dim=0)  # Otherwise a short run learns only the mean.
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(step_count):
        batch = data[torch.randint(len(data), (256,))]
        optimizer.zero_grad()
        nn.functional.mse_loss(network(batch), batch).backward()
        optimizer.step()
    network.eval()
    folded = [*map(nn.utils.fuse_linear_bn_eval, linears, norms), linears[-1]]
    return Baseline(
        [(layer.weight.detach().numpy().T.copy(), layer.bias.detach().numpy()) for layer in folded]
    )
