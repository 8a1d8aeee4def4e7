"""The base class of all teachers, and their shared input processing."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from edge_asd.models.inputs import Input
from edge_asd_export.network import Network


class Encoder(Network):
    """A network that encodes a window as tokens on a grid of time steps and frequency bands."""

    scoring: Mapping[str, Any] = {"method": "beam", "pooling": "rdp", "rdp_gamma": 4, "rescaling": "varmin"}
    family: str
    provenance: dict[str, Any]
    width: int
    band_count = 1
    has_class_token = False
    max_window_s = 60.0

    def train(self, mode: bool = True) -> "Encoder":
        """Stay in evaluation mode.

        Fine-tuning uses no dropout or masking, and its small batches must not update running statistics.
        """
        return super().train(False)

    def encode_tokens(self, *features: Tensor) -> Tensor:
        """Return (batch, tokens, width): the class token, if any, then the patches in time-major order."""
        raise NotImplementedError

    def reshape_patches(self, tokens: Tensor, frame_count: int) -> Tensor:
        """Return (batch, time, bands, width): the patch tokens that cover `frame_count` input frames."""
        patches = tokens[:, 1:] if self.has_class_token else tokens
        return patches.reshape(-1, int(patches.shape[1]) // self.band_count, self.band_count, self.width)

    def forward(self, *features: Tensor) -> Tensor:
        return self.reshape_patches(self.encode_tokens(*features), int(features[0].shape[1]))

    def compute_embeddings(self, audio: Tensor) -> Tensor:
        """Return (batch, width): the class token if there is one, otherwise the mean token."""
        tokens = self.encode_tokens(*self.compute_inputs(audio))
        return tokens[:, 0] if self.has_class_token else tokens.mean(1)


def build_kaldi_input(
    window: Literal["povey", "symmetric_hann"], gain: float = 1, mel_count: int = 128
) -> Input:
    """Return the specification of Kaldi's filter bank: 25 ms frames, a 10 ms hop and no dither."""
    return Input(
        name="fbank",
        kind="frames",
        gain=gain,
        frame_samples=400,
        hop_samples=160,
        n_fft=512,
        window=window,
        remove_mean=True,
        preemphasis=0.97,
        power=2,
        mels=mel_count,
        mel_style="kaldi",
        low_hz=20,
        log_floor=torch.finfo(torch.float32).eps,
    )


def limit_dynamic_range(levels: Tensor, dynamic_range: float) -> Tensor:
    """Clamp (batch, frames, mels) log levels to at most `dynamic_range` below each window's maximum."""
    return torch.maximum(levels, levels.amax((1, 2), keepdim=True) - dynamic_range)


def pad_frames(frames: Tensor, frame_count: int) -> Tensor:
    """Zero-pad (batch, frames, mels) at the end to `frame_count` frames."""
    padding_frames = frame_count - int(frames.shape[1])
    padding = frames.new_zeros(1, padding_frames, int(frames.shape[2])).expand(frames.shape[0], -1, -1)
    return torch.cat([frames, padding], 1) if padding_frames else frames
