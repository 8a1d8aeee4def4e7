"""The inputs of a windowed graph. Spectra are computed here because TensorRT 10 has no FFT operator."""

from functools import cache
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field
from scipy import fft

from edge_asd.audio import RATE_HZ
from edge_asd.config.schema import Section
from edge_asd.models.frontend.spectrum import build_hann_window, build_mel_filters


class Input(Section):
    """One input of a graph, computed from one channel multiplied by `gain`.

    waveform  (batch, samples)
    spectrum  (batch, bins): the magnitude of the whole window's FFT
    frames    (batch, frames, bins): a spectrogram, which the remaining fields describe
    """

    name: str
    kind: Literal["waveform", "spectrum", "frames"]
    channel: int = Field(0, ge=0, le=1, description="A missing far channel is filled with zeros")
    gain: float = 1.0
    frame_samples: int = Field(1024, ge=16, le=65_536)
    hop_samples: int = Field(512, ge=16)
    n_fft: int = Field(1024, ge=16, le=65_536)
    window: Literal["hann", "symmetric_hann", "povey"] = "hann"
    padding: Literal["none", "zeros", "reflect"] = Field("none", description="Half a frame at each end")
    remove_mean: bool = Field(False, description="Subtract the mean of each frame")
    preemphasis: float = 0.0
    power: Literal[1, 2] = 1
    mels: int = Field(0, ge=0, le=512, description="0 keeps the linear bins from low_hz to high_hz")
    mel_style: Literal["kaldi", "htk", "slaney"] = "htk"
    low_hz: float = Field(0, ge=0, lt=RATE_HZ / 2)
    high_hz: float = Field(RATE_HZ / 2, gt=0, le=RATE_HZ / 2)
    log_floor: float | None = Field(
        None, gt=0, description="Clamp to this minimum, then take the natural log"
    )

    @property
    def bins(self) -> slice:
        bins_per_hz = self.n_fft / RATE_HZ
        return slice(int(np.ceil(self.low_hz * bins_per_hz)), int(self.high_hz * bins_per_hz) + 1)

    def compute_tensor(self, audio: np.ndarray) -> np.ndarray:
        """audio: float32 (batch, samples, channels)."""
        signal = audio[..., self.channel] if self.channel < audio.shape[2] else np.zeros_like(audio[..., 0])
        signal = signal * np.float32(self.gain)
        if self.kind == "waveform":
            return signal
        if self.kind == "spectrum":
            return np.abs(fft.rfft(signal))
        if self.padding != "none":
            pad_widths = ((0, 0), (self.frame_samples // 2,) * 2)
            signal = (
                np.pad(signal, pad_widths, "reflect")
                if self.padding == "reflect"
                else np.pad(signal, pad_widths)
            )
        frames = sliding_window_view(signal, self.frame_samples, axis=1)[:, :: self.hop_samples]
        if self.remove_mean:
            frames = frames - frames.mean(axis=2, keepdims=True)
        if self.preemphasis:
            frames = frames - self.preemphasis * np.concatenate([frames[..., :1], frames[..., :-1]], axis=2)
        spectra = fft.rfft(frames * get_window_function(self), self.n_fft)
        levels = np.abs(spectra if self.mels else spectra[..., self.bins])
        if self.power == 2:
            levels *= levels
        if self.mels:
            levels = levels @ get_mel_filters(self)
        return np.log(np.maximum(levels, np.float32(self.log_floor))) if self.log_floor else levels


@cache
def get_window_function(spec: Input) -> np.ndarray:
    if spec.window == "hann":
        return build_hann_window(spec.frame_samples)
    return (np.hanning(spec.frame_samples) ** (0.85 if spec.window == "povey" else 1)).astype(np.float32)


@cache
def get_mel_filters(spec: Input) -> np.ndarray:
    """Return the mel filters, float32 (bins, mels)."""
    if spec.mel_style == "htk":
        return build_mel_filters(spec.n_fft, spec.mels, spec.low_hz, spec.high_hz)
    axis, limits = fft.rfftfreq(spec.n_fft, 1 / RATE_HZ), np.array([spec.low_hz, spec.high_hz])
    if spec.mel_style == "kaldi":  # The triangles are linear on the mel axis, with unit peak.
        axis = np.log1p(axis / 700)
        edges = np.linspace(np.log1p(spec.low_hz / 700), np.log1p(spec.high_hz / 700), spec.mels + 2)
        peaks = np.ones(spec.mels)
    else:  # Slaney's scale is linear below 1 kHz and logarithmic above. The triangles have unit area.
        log_step = np.log(6.4) / 27
        limits = np.minimum(limits, 1000) * 3 / 200 + np.log(np.maximum(limits, 1000) / 1000) / log_step
        mel = np.linspace(limits[0], limits[1], spec.mels + 2)
        edges = np.minimum(mel, 15) * 200 / 3 * np.exp(log_step * np.maximum(mel - 15, 0))
        peaks = 2 / (edges[2:] - edges[:-2])
    triangles = [np.interp(axis, edges[i : i + 3], [0, peak, 0]) for i, peak in enumerate(peaks)]
    return np.stack(triangles, axis=1).astype(np.float32)
