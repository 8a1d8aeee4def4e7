"""The base class of every network that is exported as a windowed model, and its torch front end."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_asd.audio import RATE_HZ
from edge_asd.models.inputs import Input, get_mel_filters, get_window_function


class Network(nn.Module):
    """`forward` takes one tensor per entry of `inputs`, in order, and is traced to the ONNX graph.

    It returns an embedding (batch, dim), a sequence (batch, time, bands, dim), or raw scores (batch,).
    Submodules named `front` or `exact` stay in FP32 at every precision.
    """

    window_s: float = 10.0
    inputs: tuple[Input, ...]
    scoring: Mapping[str, Any] = {}
    """Overrides of the manifest's default distance, method, pooling, rdp_gamma and rescaling."""

    @property
    def window_samples(self) -> int:
        return round(self.window_s * RATE_HZ)

    @property
    def channels(self) -> int:
        return 1 + max(spec.channel for spec in self.inputs)

    def compute_inputs(self, audio: Tensor) -> list[Tensor]:
        """Return the arguments of `forward` for float32 audio of shape (batch, samples, channels)."""
        with torch.autocast(audio.device.type, enabled=False):
            return [compute_input(spec, audio) for spec in self.inputs]

    def forward_audio(self, audio: Tensor) -> Tensor:
        """Run the front end and `forward` on audio of shape (batch, samples, channels)."""
        return self(*self.compute_inputs(audio))

    def compute_embeddings(self, audio: Tensor) -> Tensor:
        """Return the (batch, dim) embedding that discriminative training classifies."""
        return self.forward_audio(audio)


def compute_input(spec: Input, audio: Tensor) -> Tensor:
    """The torch equivalent of `Input.compute_tensor`, which runs on the device of `audio`."""
    signal = audio[..., spec.channel] if spec.channel < audio.shape[2] else torch.zeros_like(audio[..., 0])
    signal = signal * spec.gain
    if spec.kind == "waveform":
        return signal
    if spec.kind == "spectrum":
        return _compute_magnitude(torch.fft.rfft(signal))
    if spec.padding != "none":
        mode = "reflect" if spec.padding == "reflect" else "constant"
        signal = functional.pad(signal, (spec.frame_samples // 2,) * 2, mode)
    frames = signal.unfold(1, spec.frame_samples, spec.hop_samples)
    if spec.remove_mean:
        frames = frames - frames.mean(dim=2, keepdim=True)
    if spec.preemphasis:
        frames = frames - spec.preemphasis * torch.cat([frames[..., :1], frames[..., :-1]], dim=2)
    window, mel_filters = _get_window_and_filters(spec, audio.device)
    spectrogram = _compute_magnitude(torch.fft.rfft(frames * window, spec.n_fft)) ** spec.power
    spectrogram = spectrogram[..., spec.bins] if mel_filters is None else spectrogram @ mel_filters
    return spectrogram.clamp(min=spec.log_floor).log() if spec.log_floor else spectrogram


def _compute_magnitude(spectra: Tensor) -> Tensor:
    # Several times faster than abs() on a CPU.
    return (spectra.real.square() + spectra.imag.square()).sqrt()


@cache
@torch.inference_mode(False)
def _get_window_and_filters(spec: Input, device: torch.device) -> tuple[Tensor, Tensor | None]:
    mel_filters = torch.tensor(get_mel_filters(spec), device=device) if spec.mels else None
    return torch.tensor(get_window_function(spec), device=device), mel_filters
