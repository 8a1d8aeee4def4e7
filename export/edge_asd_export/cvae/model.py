"""The CVAE network, which maps log-mel patches to the negative log-likelihood of their latent means.

Submodule and buffer names are keys of weights.safetensors: renaming one breaks exported models.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from edge_asd.errors import EdgeAsdError
from edge_asd.models.inputs import Input
from edge_asd_export.network import Network
from edge_asd_export.training import distributed

MEL_COUNT, PATCH_FRAMES, LATENT_DIM = 64, 128, 16
# Resamplers roll off above 7.2 kHz, and a score must not depend on a recording's original sample rate.
LOG_MEL = Input(name="log_mel", kind="frames", power=2, mels=MEL_COUNT, high_hz=7200, log_floor=1e-10)
PATCH_SAMPLES = (PATCH_FRAMES - 1) * LOG_MEL.hop_samples + LOG_MEL.frame_samples
# Beta, which the paper does not specify. A Gaussian likelihood implies twice the per-bin reconstruction
# variance, which is of this order. At 1, a stationary machine's latent means collapse to within 0.01.
KL_WEIGHT = 0.01
WEIGHTS_FILE, WEIGHTS_FORMAT = "weights.safetensors", "1"

_LAYER_CHANNELS = (1, 32, 64, 128, 256)
_BOTTLENECK_SHAPE = (_LAYER_CHANNELS[-1], PATCH_FRAMES // 16, MEL_COUNT // 16)


class InputScaler(nn.Module):
    """Min-max scales log-mel levels to [0, 1], then standardises them around the mean training spectrum.

    Without the centring, the latent space has to encode that spectrum, and collapses in a short run.

    low, span: the minimum and range of the training levels.
    centre, spread: the per-mel mean and the overall standard deviation of the scaled levels.
    """

    def __init__(self) -> None:
        super().__init__()
        self.low, self.span = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(1.0))
        self.centre, self.spread = nn.Buffer(torch.zeros(MEL_COUNT)), nn.Buffer(torch.tensor(1.0))

    def fit(self, frames: np.ndarray) -> None:
        """frames: (n, mels) of log power."""
        self.low.fill_(float(frames.min()))
        self.span.fill_(float(frames.max()) - float(self.low))
        sample = self.scale_levels(torch.tensor(frames[:: math.ceil(len(frames) / 100_000)]))
        self.centre.copy_(sample.mean(0))
        self.spread.copy_((sample - self.centre).std().clamp(min=1e-3))

    def scale_levels(self, log_mel: Tensor) -> Tensor:
        return ((log_mel - self.low) / self.span).clamp(0, 1)

    def forward(self, log_mel: Tensor) -> Tensor:
        return (self.scale_levels(log_mel) - self.centre) / self.spread

    def reconstruct_levels(self, logit_residual: Tensor) -> Tensor:
        """Map the decoder's output, a residual on the logit of the mean spectrum, to levels in [0, 1]."""
        return (self.centre.logit(1e-3) + logit_residual).sigmoid()


class FrozenMixture(nn.Module):
    """A full-covariance Gaussian mixture. Its parameters are buffers, so fine-tuning cannot update them."""

    def __init__(self, weights: Tensor, means: Tensor, whitening: Tensor) -> None:
        """whitening: (components, latent, latent), the Cholesky factors of the precision matrices."""
        super().__init__()
        log_determinants = whitening.diagonal(dim1=1, dim2=2).log().sum(1)
        log_normalizers = log_determinants - LATENT_DIM / 2 * math.log(2 * math.pi)
        self.log_peaks = nn.Buffer((weights.log() + log_normalizers).float())
        self.means, self.whitening = nn.Buffer(means.float()), nn.Buffer(whitening.float().contiguous())

    @staticmethod
    def build_standard_normal(component_count: int = 1) -> "FrozenMixture":
        return FrozenMixture(
            torch.ones(component_count) / component_count,
            torch.zeros(component_count, LATENT_DIM),
            torch.eye(LATENT_DIM).repeat(component_count, 1, 1),
        )

    def forward(self, latent: Tensor) -> Tensor:
        """(n, latent) -> (n,) negative log-likelihoods"""
        whitened = ((latent[:, None] - self.means)[..., None] * self.whitening).sum(2)
        log_densities = self.log_peaks - (whitened * whitened).sum(2) / 2
        # An explicit log-sum-exp: in some runtimes the operator underflows on a fault's low densities.
        max_log_density = log_densities.amax(1, keepdim=True)
        return -(max_log_density[:, 0] + (log_densities - max_log_density).exp().sum(1).log())


class LikelihoodHead(nn.Module):
    """The latent mean and its mixture, whose smallest standard deviations are below FP16 resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Linear(math.prod(_BOTTLENECK_SHAPE), LATENT_DIM)
        self.mixture = FrozenMixture.build_standard_normal()

    def forward(self, hidden: Tensor) -> Tensor:
        return self.mixture(self.mean(hidden))


class Cvae(Network):
    """Has no batch normalisation, whose statistics would drift towards the fault during adaptation."""

    inputs: tuple[Input, ...] = (LOG_MEL,)
    scoring: Mapping[str, Any] = {"scorer": "direct"}

    def __init__(self) -> None:
        super().__init__()
        self.front = InputScaler()
        encoder_layers: list[nn.Module] = []
        decoder_layers: list[nn.Module] = []
        for in_channels, out_channels in itertools.pairwise(_LAYER_CHANNELS):
            encoder_layers += [nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.ReLU()]
            decoder_layers[:0] = [nn.ReLU(), nn.ConvTranspose2d(out_channels, in_channels, 4, 2, 1)]
        self.encoder = nn.Sequential(*encoder_layers, nn.Flatten())
        self.exact = LikelihoodHead()
        self.log_variance = nn.Linear(math.prod(_BOTTLENECK_SHAPE), LATENT_DIM)
        nn.init.constant_(self.log_variance.bias, -6)  # Otherwise sampling noise dominates the initial means.
        projection = nn.Linear(LATENT_DIM, math.prod(_BOTTLENECK_SHAPE))
        self.decoder = nn.Sequential(projection, nn.Unflatten(1, _BOTTLENECK_SHAPE), *decoder_layers)

    def encode_patches(self, patches: Tensor) -> Tensor:
        """Map (n, PATCH_FRAMES, MEL_COUNT) log power to the `hidden` of `exact` and `compute_vae_loss`."""
        return self.encoder(self.front(patches)[:, None])

    def compute_vae_loss(self, patches: Tensor, hidden: Tensor) -> Tensor:
        """Return the batch mean of the squared reconstruction error plus KL_WEIGHT * KL divergence."""
        mean, log_variance = self.exact.mean(hidden).float(), self.log_variance(hidden).float()
        decoded = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        reconstruction = self.front.reconstruct_levels(decoded[:, 0].float())
        squared_error = (reconstruction - self.front.scale_levels(patches)).square().sum()
        kl_divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (squared_error + KL_WEIGHT * kl_divergence) / len(patches)

    def forward(self, log_mel: Tensor) -> Tensor:
        """(batch, frames, mels) -> (batch,): the mean score of the fewest patches that cover the frames"""
        frame_count = int(log_mel.shape[1])
        patch_count = math.ceil(frame_count / PATCH_FRAMES)
        starts = np.linspace(0, frame_count - PATCH_FRAMES, patch_count).astype(int).tolist()
        patches = torch.stack([log_mel[:, start : start + PATCH_FRAMES] for start in starts], 1)
        scores = self.exact(self.encode_patches(patches.reshape(-1, PATCH_FRAMES, MEL_COUNT)))
        return scores.reshape(-1, patch_count).mean(1)

    @torch.no_grad()
    def score(self, clips: Iterable[np.ndarray], device: str | None = None) -> np.ndarray:
        """Return a raw score for each 16 kHz clip. A clip that is shorter than a window is tiled."""
        torch_device = resolve_device(device)
        network = copy.deepcopy(self).to(torch_device)
        waveforms = (tile_audio(get_close_channel(clip), self.window_samples) for clip in clips)
        scores = []
        for _, equal_length_waveforms in itertools.groupby(waveforms, len):
            while batch := list(itertools.islice(equal_length_waveforms, 32)):
                audio = torch.from_numpy(np.stack(batch)).to(torch_device)
                scores += network.forward_audio(audio[..., None]).tolist()
        return np.array(scores)

    def to_bytes(self) -> bytes:
        """Serialise all weights for WEIGHTS_FILE. Adaptation needs the decoder, which the graph omits."""
        return save(self.state_dict(), {"cvae_format": WEIGHTS_FORMAT})


def load_cvae(model_directory: Path) -> Cvae:
    """Load the network of an exported model."""
    path, model = model_directory / WEIGHTS_FILE, Cvae()
    if not path.is_file():
        raise EdgeAsdError(
            f"{model_directory} has no {WEIGHTS_FILE}. Pass a model from `edge-asd-export cvae train`."
        )
    try:
        with safe_open(path, "pt") as file:
            if (weights_format := file.metadata()["cvae_format"]) != WEIGHTS_FORMAT:
                raise EdgeAsdError(
                    f"{path} was written by a newer edge-asd: its cvae_format is {weights_format}, "
                    f"expected {WEIGHTS_FORMAT}. Upgrade edge-asd."
                )
            weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        model.exact.mixture = FrozenMixture.build_standard_normal(len(weights["exact.mixture.means"]))
        model.load_state_dict(weights)
    except (KeyError, RuntimeError, SafetensorError, TypeError) as error:
        raise EdgeAsdError(f"{path} is corrupt or contains no CVAE weights. Copy the model again.") from error
    return model.eval()


def resolve_device(name: str | None) -> torch.device:
    """Return the named device with an explicit index, or this process's training device for None."""
    return distributed.get_device() if name is None else torch.empty(0, device=name).device


def get_close_channel(clip: np.ndarray) -> np.ndarray:
    """(samples,) or (samples, channels) -> float32 (samples,)"""
    if not len(clip) or not np.isfinite(clip).all():
        raise EdgeAsdError(f"A clip of shape {clip.shape} is empty or contains NaN or inf.")
    return np.asarray(clip if clip.ndim == 1 else clip[:, 0], np.float32)


def tile_audio(audio: np.ndarray, min_samples: int) -> np.ndarray:
    """Repeat (samples,) audio up to `min_samples`. Longer audio is returned unchanged."""
    return audio if len(audio) >= min_samples else np.resize(audio, min_samples)
