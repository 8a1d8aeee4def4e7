"""Training examples for the embedded network, computed from simulated scenes, and its loss functions."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_asd.audio.hops import HOP_SAMPLES
from edge_asd.models.frontend import embedded as frontend
from edge_asd_export.embedded.network import VIEW_COUNT, HopNetwork, WindowNetwork

# A floor on the predicted error, so that nearly noise-free scenes do not dominate the gradient.
_MIN_ERROR_DB = 0.15
# The probability of each far-microphone fault: a copy of the close channel, and self-noise only.
_SENSOR_FAULT_PROBABILITY = 0.03


class TorchOps(frontend.ArrayOps):
    """Runs the runtime's front end on torch tensors."""

    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._constants: dict[int, Tensor] = {}

    def convert_constant(self, values: np.ndarray) -> Tensor:
        if id(values) not in self._constants:  # The front end caches its constants, so their ids are stable.
            self._constants[id(values)] = torch.tensor(values, device=self._device)
        return self._constants[id(values)]

    def split_frames(self, audio: Tensor) -> Tensor:
        return audio.unfold(-1, frontend.FRAME_SAMPLES, frontend.FRAME_STEP_SAMPLES)

    def rfft(self, frames: Tensor) -> Tensor:
        return torch.fft.rfft(frames)

    def compute_power(self, spectra: Tensor) -> Tensor:
        return spectra.real.square().addcmul_(spectra.imag, spectra.imag)

    def select_largest(self, values: Tensor, count: int) -> Tensor:
        return values.topk(count, dim=1).values


def compute_window_inputs(
    network: HopNetwork, audio: Tensor, ops: TorchOps
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the denoised frames and the WindowNetwork inputs for audio (windows, hops, 2, HOP_SAMPLES)."""
    hops = _remove_dc_offset(audio.flatten(0, 1))
    frames = frontend.compute_log_mel(hops, ops)
    denoised, hidden = network(frames)
    hop_features = frontend.compute_fine_spectra(hops, ops)
    hop_features |= frontend.compute_dual_channel_features(frames, denoised, hidden, ops)
    window_features = {name: values.unflatten(0, audio.shape[:2]) for name, values in hop_features.items()}
    return denoised.unflatten(0, audio.shape[:2]), frontend.build_window_inputs(window_features, ops)


def build_examples(
    network: HopNetwork, scenes: tuple[Tensor, Tensor, Tensor], ops: TorchOps
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the WindowNetwork inputs and targets for (close, far, clean) audio, and the HopNetwork loss."""
    close, far, clean = (audio.unflatten(1, (-1, HOP_SAMPLES)) for audio in _inject_sensor_faults(*scenes))
    clean = _remove_dc_offset(clean)
    denoised, inputs = compute_window_inputs(network, torch.stack([close, far], dim=2), ops)
    clean_frames = frontend.compute_log_mel(clean, ops)
    clean_power = frontend.compute_fine_spectra(clean.flatten(0, 1)[:, None], ops)["fine"]
    targets = {
        "clean_views": frontend.pool_hop_statistics(frontend.compute_hop_statistics(clean_frames, ops), ops),
        "clean_fine": frontend.power_to_db(clean_power.unflatten(0, clean.shape[:2]).mean(dim=(1, 2)), ops),
    }
    # The last VIEW_COUNT rows of the input are the views of HopNetwork's denoised frames.
    views_error = (inputs["views"][:, -VIEW_COUNT:] - targets["clean_views"]).abs().mean()
    return inputs | targets, 0.1 * (denoised - clean_frames).abs().mean() + 0.2 * views_error


def _remove_dc_offset(hops: Tensor) -> Tensor:
    """Subtract the mean of each hop, as the runtime does."""
    return hops - hops.mean(dim=-1, keepdim=True)


def compute_window_loss(network: WindowNetwork, batch: dict[str, Tensor]) -> Tensor:
    views, fine = network(batch["fine"], batch["views"], batch["hidden"])
    # Spectral peaks are scored relative to neighbouring bins, so the locally centred error has its own term.
    error = fine[:, :1] - batch["clean_fine"][:, None]
    local_error = error - functional.avg_pool1d(error, 31, 1, 15, count_include_pad=False)
    return _compute_laplace_nll(views, batch["clean_views"]) + 0.3 * (
        _compute_laplace_nll(fine, batch["clean_fine"]) + local_error.abs().mean()
    )


def _compute_laplace_nll(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the Laplace negative log-likelihood, weighted by sqrt(scale) so noisy bins keep a gradient."""
    scale = prediction[:, 1].exp() + _MIN_ERROR_DB
    return (scale.detach().sqrt() * ((prediction[:, 0] - target).abs() / scale + scale.log())).mean()


def _inject_sensor_faults(close: Tensor, far: Tensor, clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add self-noise to `far`, and make it faulty in some scenes, whose target is then `close` unchanged."""

    def sample_uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(len(close), 1, device=close.device)

    level = close[:, ::16].std(dim=1, keepdim=True)
    fault_selector = sample_uniform(0, 1) / _SENSOR_FAULT_PROBABILITY
    is_copy, is_faulty = fault_selector < 1, fault_selector < 2
    white_noise = torch.randn_like(far[:1])
    self_noise = level * (white_noise + sample_uniform(0, 1) * white_noise.roll(1, 1))
    self_noise *= 10 ** torch.where(
        is_copy,
        sample_uniform(-6, -2),
        torch.where(is_faulty, sample_uniform(-4, 0.5), sample_uniform(-4, -2)),
    )
    far = self_noise.addcmul_(far, ~is_faulty).addcmul_(close, is_copy * 10 ** sample_uniform(-0.6, 0.6))
    return close, far, torch.where(is_faulty, close, clean)
