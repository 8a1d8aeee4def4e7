"""Dis-single and Dis-multi: a spectrum branch in parallel with one or three spectrogram branches.

No layer has a bias and no normalisation is affine, so a network cannot collapse all inputs to one point.
The attribute names of the modules are weight keys.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from edge_asd.errors import EdgeAsdError
from edge_asd.models.inputs import Input
from edge_asd_export.network import Network

BRANCH_DIM = 128
MIN_WINDOW_S = 4.5  # The receptive field of the three spectrum convolutions requires 4.4 s of audio.


class Student(Network):
    """Embeds a window in 128 dimensions per branch."""

    scoring: Mapping[str, Any] = {"rescaling": "smote"}

    def __init__(self, fft_sizes: tuple[int, ...], window_s: float = 10.0) -> None:
        super().__init__()
        validate_window_duration(window_s)
        self.window_s = window_s
        stft_inputs = [_build_stft_input(n_fft) for n_fft in fft_sizes]
        self.inputs = (Input(name="spectrum", kind="spectrum"), *stft_inputs)
        self.branches = nn.ModuleList(
            [SpectrumBranch(self.window_samples // 2 + 1)]
            + [SpectrogramBranch(spec.bins.stop - spec.bins.start) for spec in stft_inputs]
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch, x in zip(self.branches, inputs, strict=True)], dim=1)


def validate_window_duration(window_s: float) -> None:
    if window_s < MIN_WINDOW_S:
        raise EdgeAsdError(
            f"--window-s is {window_s:g}, but a student needs windows of {MIN_WINDOW_S} s or more."
        )


def _build_stft_input(n_fft: int) -> Input:
    return Input(
        name=f"stft_{n_fft}",
        kind="frames",
        gain=(3 * n_fft / 8) ** -0.5,  # Normalises by the energy of the Hann window.
        frame_samples=n_fft,
        hop_samples=n_fft // 2,
        n_fft=n_fft,
        padding="zeros",
        low_hz=200,
    )


def build_dis_single(window_s: float = 10.0) -> Student:
    return Student((1024,), window_s)


def build_dis_multi(window_s: float = 10.0) -> Student:
    return Student((256, 1024, 4096), window_s)


class SpectrumBranch(nn.Module):
    def __init__(self, bin_count: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        length = bin_count
        for in_channels, kernel_size, stride in ((1, 256, 64), (BRANCH_DIM, 64, 32), (BRANCH_DIM, 16, 4)):
            layers += [
                nn.Conv1d(in_channels, BRANCH_DIM, kernel_size, stride, bias=False),
                nn.ReLU(),
                SqueezeExcite(BRANCH_DIM),
            ]
            length = (length - kernel_size) // stride + 1
        layers.append(nn.Flatten())
        for in_features in (BRANCH_DIM * length, *[BRANCH_DIM] * 4):
            layers += [
                nn.Linear(in_features, BRANCH_DIM, bias=False),
                nn.BatchNorm1d(BRANCH_DIM, affine=False),
                nn.ReLU(),
            ]
        # Named `front` to stay in FP32: a line spectrum exceeds the dynamic range of FP16 and INT8 until the
        # dense layers have normalised it.
        self.front = nn.Sequential(*layers, nn.Linear(BRANCH_DIM, BRANCH_DIM, bias=False))

    def forward(self, spectrum: Tensor) -> Tensor:
        """(batch, bins) -> (batch, 128)"""
        return self.front(spectrum[:, None])


class SpectrogramBranch(nn.Module):
    def __init__(self, bin_count: int) -> None:
        super().__init__()
        self.front = nn.Sequential(
            nn.BatchNorm1d(bin_count, affine=False),
            nn.Unflatten(1, (1, bin_count)),
            nn.Conv2d(1, 16, 7, 2, bias=False),
            nn.BatchNorm2d(16, affine=False),
            nn.MaxPool2d(3, 2),
            nn.ReLU(),  # Equivalent to ReLU before the pooling, on a quarter of the values.
        )
        channels = (16, 16, 16, 32, 32, 64, 64, 128, 128)
        self.blocks = nn.Sequential(*map(ResidualBlock, channels[:-1], channels[1:]))
        feature_count = channels[-1] * math.ceil((((bin_count - 7) // 2 + 1 - 3) // 2 + 1) / 8)
        self.head = nn.Sequential(
            nn.BatchNorm1d(feature_count, affine=False), nn.Linear(feature_count, BRANCH_DIM, bias=False)
        )

    def forward(self, magnitude: Tensor) -> Tensor:
        """(batch, frames, bins) -> (batch, 128)"""
        return self.head(self.blocks(self.front(magnitude.transpose(1, 2))).amax(dim=3).flatten(1))


class ResidualBlock(nn.Module):
    """A block that doubles the channels also downsamples both axes by 2."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.norm = nn.BatchNorm2d(in_channels, affine=False)
        self.residual = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels, affine=False),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
            SqueezeExcite(out_channels),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([nn.MaxPool2d(3, 2, 1), nn.Conv2d(in_channels, out_channels, 1, bias=False)])

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.residual(x) + self.shortcut(x)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Linear(channels, channels // 16, bias=False),
            nn.ReLU(),
            nn.Linear(channels // 16, channels, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        spatial_axes = tuple(range(2, x.dim()))
        return x * self.gate(x.mean(spatial_axes))[(..., *[None] * len(spatial_axes))]
