"""Spectrograms and audio excerpts that compare an event with normal audio."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import soundfile
from matplotlib.image import imsave

from edge_asd.audio import RATE_HZ
from edge_asd.models.frontend.spectrum import build_mel_filters, compute_mel_edges_hz, compute_stft
from edge_asd.utils.formatting import Span, format_band, merge_spans
from edge_asd.views import NEW_RHYTHM
from edge_asd_calibration.report.charts import encode_data_uri

EXCERPT_S = 10
_FRAME_SAMPLES, _HOP_SAMPLES, _MEL_COUNT = 1024, 400, 128
_MEL_EDGES_HZ = compute_mel_edges_hz(_MEL_COUNT + 2, 0, RATE_HZ / 2)
_MIN_COLOR_RANGE_DB, _MAX_COLOR_RANGE_DB = 25, 70


def compute_axis_percent(frequency_hz: float) -> float:
    """Return the vertical position of `frequency_hz` in a spectrogram, in percent from the bottom."""
    centers_percent = (np.arange(_MEL_COUNT) + 0.5) * 100 / _MEL_COUNT
    return round(float(np.interp(frequency_hz, _MEL_EDGES_HZ[1:-1], centers_percent)), 1)


FREQUENCY_TICKS = [(f"{hz / 1000:g}", compute_axis_percent(hz)) for hz in (500, 1000, 2000, 4000, 7000)]


@dataclass(frozen=True)
class Excerpt:
    spectrogram_uri: str
    audio_uri: str
    duration_s: float


@dataclass(frozen=True)
class BandMarker:
    label: str
    bottom_percent: float
    top_percent: float


@dataclass(frozen=True)
class Comparison:
    event: Excerpt
    normal: Excerpt | None
    bands: list[BandMarker]


def build_comparison(
    event: np.ndarray, normal: np.ndarray | None, view: str | None, bands_hz: Sequence[Span]
) -> Comparison:
    """Render the close channel of `event` and `normal`, both (n_samples, n_channels).

    They share one colour scale and one gain, which preserves their level difference.
    """
    signals = [audio[:, 0] - audio[:, 0].mean() for audio in (event, normal) if audio is not None]
    powers = [_compute_mel_power(signal) for signal in signals]
    levels_db = [10 * np.log10(power) for power in powers]
    low_db, high_db = np.quantile(np.concatenate(levels_db)[::3], [0.02, 0.999])
    low_db = high_db - np.clip(high_db - low_db, _MIN_COLOR_RANGE_DB, _MAX_COLOR_RANGE_DB)
    gain = 0.8 / max(1e-4, *(abs(signal).max() for signal in signals))
    excerpts = [
        Excerpt(_encode_jpeg(level_db, low_db, high_db), _encode_mp3(gain * signal), len(signal) / RATE_HZ)
        for signal, level_db in zip(signals, levels_db, strict=True)
    ]
    markers = []
    # The bands of NEW_RHYTHM are modulation rates, which have no position on the frequency axis.
    for low_hz, high_hz in merge_spans(bands_hz if view != NEW_RHYTHM else ()):
        label = format_band(low_hz, high_hz)
        band_mask = (_MEL_EDGES_HZ[2:] > low_hz) & (_MEL_EDGES_HZ[:-2] < high_hz)
        if normal is not None and band_mask.any():
            power_ratio = powers[0][:, band_mask].mean() / powers[1][:, band_mask].mean()
            label += f" ({10 * np.log10(power_ratio):+.1f} dB)"
        markers.append(BandMarker(label, compute_axis_percent(low_hz), compute_axis_percent(high_hz)))
    return Comparison(excerpts[0], excerpts[1] if normal is not None else None, markers)


def _compute_mel_power(signal: np.ndarray) -> np.ndarray:
    """signal: (n_samples,). Returns (n_frames, _MEL_COUNT), with at least one frame."""
    signal = np.pad(signal, (0, max(0, _FRAME_SAMPLES - len(signal))))
    power = abs(compute_stft(signal, _FRAME_SAMPLES, _HOP_SAMPLES)) ** 2
    return power @ build_mel_filters(_FRAME_SAMPLES, _MEL_COUNT) + 1e-12


def _encode_jpeg(level_db: np.ndarray, low_db: float, high_db: float) -> str:
    buffer = io.BytesIO()
    imsave(buffer, level_db.T, low_db, high_db, "magma", "jpeg", "lower", pil_kwargs={"quality": 80})
    return encode_data_uri("image/jpeg", buffer.getvalue())


def _encode_mp3(signal: np.ndarray) -> str:
    """MP3 is the only compressed format that all browsers play."""
    soundfile.write(buffer := io.BytesIO(), signal, RATE_HZ, format="MP3")
    return encode_data_uri("audio/mpeg", buffer.getvalue())
