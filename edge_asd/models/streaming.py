"""The embedded model's shape: it processes each sample once, and buffers the features of recent hops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided

from edge_asd import views
from edge_asd.audio.hops import HOP_SAMPLES, HopBuffer
from edge_asd.config.schema import ScoringConfig
from edge_asd.models.backends.selection import open_session
from edge_asd.models.base import Model
from edge_asd.models.features import Views, WindowFeatures
from edge_asd.models.frontend import embedded, modulation
from edge_asd.models.frontend.embedded import BAND_COUNT, MEL_COUNT
from edge_asd.models.frontend.prominence import compute_prominence
from edge_asd.models.manifest import Manifest
from edge_asd.models.pooling import pool_sequence

HopFeatures = dict[str, np.ndarray]
_MIN_BATCH_HOPS = 8  # Amortizes the overhead of a call.
_MAX_BATCH_HOPS_PER_STREAM = 16
_MAX_STFT_HOPS = 3  # The short frames of more hops do not fit in the CPU cache.
_POOLED_VIEWS = (views.LEVEL, views.PEAKS, views.FLUCTUATION)
# Features with a noisy estimate in each bin use fewer, wider bands. All others use BAND_COUNT.
_BAND_COUNTS = {views.FLUCTUATION: 4, views.FLUX: 4, views.MODULATION: 1}


@dataclass
class _StreamState:
    stride: int
    window_hops: int
    hop_buffer: HopBuffer = field(default_factory=HopBuffer)
    recent_features: HopFeatures = field(default_factory=dict)
    hop_count: int = 0
    next_start: int = 0

    def append_hops(self, new_features: HopFeatures, new_hop_count: int) -> tuple[range, HopFeatures]:
        """Return the start hops and the features (windows, hops, ...) of the completed windows."""
        self.hop_count += new_hop_count
        self.recent_features = {
            name: np.concatenate([values[-self.window_hops :], new_features[name]])
            for name, values in self.recent_features.items()
        } or new_features
        starts = range(self.next_start, self.hop_count - self.window_hops + 1, self.stride)
        self.next_start += len(starts) * self.stride
        return starts, {
            name: self._split_windows(values[starts[0] - self.hop_count :], len(starts))
            for name, values in self.recent_features.items()
            if starts
        }

    def _split_windows(self, values: np.ndarray, window_count: int) -> np.ndarray:
        """Return (hops, ...) as overlapping (window_count, window_hops, ...), without a copy."""
        strides = (self.stride * values.strides[0], *values.strides)
        return as_strided(values, (window_count, self.window_hops, *values.shape[1:]), strides)


class StreamingModel(Model):
    """Its members are the hop network and the window network. Single-channel input uses neither."""

    def __init__(
        self,
        directory: Path,
        manifest: Manifest,
        scoring: ScoringConfig,
        backend: str,
        cache_dir: Path | None,
    ) -> None:
        if (scoring.method or manifest.method) == "multi_view":
            manifest = manifest.model_copy(update={"rescaling": "density"})
        super().__init__(directory, manifest, scoring, backend, cache_dir)
        # `backend` is ignored: a round trip to the GPU takes longer than these graphs do on the CPU.
        self.backend = "cpu"
        self.sessions = [open_session(directory / member, "cpu") for member in manifest.members]

    def create_stream(self, channels: int, stride: int = 1) -> _StreamState:
        return _StreamState(stride, self.manifest.window_samples // HOP_SAMPLES)

    def push_blocks(self, blocks: Sequence[tuple[_StreamState, np.ndarray]]) -> list[WindowFeatures]:
        results: list[list[WindowFeatures]] = [[] for _ in blocks]
        for batch in _iter_batches([stream.hop_buffer.push_block(block) for stream, block in blocks]):
            audio = np.ascontiguousarray(np.concatenate([hops for _, hops in batch]), np.float32)
            audio -= audio.mean(axis=2, keepdims=True)  # A DC offset leaks into the lowest bins.
            hop_features = self._compute_hop_features(audio)
            stream_indices: list[int] = []
            starts: list[int] = []
            completed, offset = [], 0
            for index, hops in batch:
                rows = slice(offset, offset := offset + len(hops))
                stream_starts, windows = blocks[index][0].append_hops(
                    {name: values[rows] for name, values in hop_features.items()}, len(hops)
                )
                stream_indices += [index] * len(stream_starts)
                starts += stream_starts
                completed += [windows] if stream_starts else []
            if len(completed) > 1:
                completed = [
                    {name: np.concatenate([windows[name] for windows in completed]) for name in hop_features}
                ]
            if completed:
                pooled = self._pool_windows(np.array(starts, float), completed[0])
                for index in set(stream_indices):
                    first_row = stream_indices.index(index)
                    results[index].append(pooled[first_row : first_row + stream_indices.count(index)])
        return [WindowFeatures.concatenate(parts) for parts in results]

    def extract_short_clip(self, audio: np.ndarray) -> WindowFeatures:
        hop_count = max(1, len(audio) // HOP_SAMPLES)
        whole_hops = np.resize(audio, (hop_count * HOP_SAMPLES, audio.shape[1]))
        return self.push_blocks([(_StreamState(1, hop_count), whole_hops)])[0]

    def get_band_hz(self, view: str, band: int) -> tuple[int, int] | None:
        if self.manifest.method in ("freq_ap", "global_ap") or view in (views.MODULATION, views.ENVELOPE):
            return None
        if view == views.NEW_MODULATION:
            return int(modulation.BAND_RATES_HZ[0]), int(modulation.BAND_RATES_HZ[-1])
        if view == views.NEW_RHYTHM:
            rates_hz = np.split(modulation.ENVELOPE_RATES_HZ, BAND_COUNT)[band]
            return int(rates_hz[0]), int(rates_hz[-1]) + 1
        edges_hz = embedded.compute_band_edges_hz(_BAND_COUNTS.get(view, BAND_COUNT) + 1)
        return round(edges_hz[band]), round(edges_hz[band + 1])

    def _compute_hop_features(self, audio: np.ndarray) -> HopFeatures:
        """audio: float32 (hops, channels, HOP_SAMPLES)."""
        is_dual_channel, starts = audio.shape[1] == 2, range(0, len(audio), _MAX_STFT_HOPS)
        frames = np.concatenate(
            [embedded.compute_log_mel(audio[start : start + _MAX_STFT_HOPS]) for start in starts]
        )
        denoised, *hidden = self.sessions[0].run({"frames": frames}) if is_dual_channel else [frames[:, 0]]
        if self.manifest.method != "multi_view":
            return {"frames": denoised}
        mel_features = (
            embedded.compute_dual_channel_features(frames, denoised, hidden[0])
            if is_dual_channel
            else {"summaries": embedded.compute_hop_statistics(denoised)}
        )
        return {
            **mel_features,
            **embedded.compute_fine_spectra(audio),
            "flux": np.abs(np.diff(denoised, axis=1)).mean(axis=1),
            "envelope": modulation.compute_envelope_power(audio[:, 0]),
            "modulation": modulation.compute_band_modulation_power(audio[:, 0]),
        }

    def _pool_windows(self, start_s: np.ndarray, hop_features: HopFeatures) -> WindowFeatures:
        """hop_features: arrays (windows, hops, ...)."""
        if "frames" in hop_features:
            sequence = hop_features["frames"].reshape(len(start_s), -1, BAND_COUNT, MEL_COUNT // BAND_COUNT)
            return WindowFeatures(start_s, pool_sequence(sequence, self.manifest))
        error_scales = {}
        if "pair" in hop_features:
            estimates = self.sessions[1].run(embedded.build_window_inputs(hop_features))
            pooled, spectrum_db = (estimate[:, 0] for estimate in estimates)
            log_errors = [*estimates[0][:, 1].swapaxes(0, 1), estimates[1][:, 1]]
            error_scales = {
                name: np.exp(log_error)
                for name, log_error in zip((*_POOLED_VIEWS, views.TONES), log_errors, strict=True)
            }
        else:
            pooled = embedded.pool_hop_statistics(hop_features["summaries"])
            # A mean in dB suppresses tones of the background noise that last for only a few hops.
            spectrum_db = embedded.power_to_db(hop_features["fine"]).mean(axis=(1, 2))
        modulation_db = embedded.power_to_db(hop_features["modulation"].mean(axis=1))
        levels = {
            views.TONES: spectrum_db,
            views.ENVELOPE: embedded.power_to_db(hop_features["envelope"].mean(axis=1) + 1e-3),
            # Averaging adjacent carrier bands halves the variance of the estimate.
            views.MODULATION: (modulation_db[:, ::2] + modulation_db[:, 1::2]) / 2,
        }
        window_views = dict(zip(_POOLED_VIEWS, pooled.swapaxes(0, 1), strict=True))
        window_views[views.FLUX] = embedded.power_to_db(np.square(hop_features["flux"].mean(axis=1)))
        window_views |= {name: compute_prominence(level_db) for name, level_db in levels.items()}
        return WindowFeatures(start_s, *map(_split_bands, (window_views, levels, error_scales)))


def _split_bands(group: Views) -> Views:
    return {
        name: values.reshape(len(values), _BAND_COUNTS.get(name, BAND_COUNT), -1)
        for name, values in group.items()
    }


def _iter_batches(stream_audio: Sequence[np.ndarray]) -> Iterator[list[tuple[int, np.ndarray]]]:
    """Batch the hops of streams with equal channel counts, as (index, (hops, channels, HOP_SAMPLES))."""
    for channel_count in {audio.shape[1] for audio in stream_audio}:
        batch = []
        for index, audio in enumerate(stream_audio):
            if audio.shape[1] != channel_count:
                continue
            hops = audio.reshape(-1, HOP_SAMPLES, channel_count).swapaxes(1, 2)
            for start in range(0, len(hops), _MAX_BATCH_HOPS_PER_STREAM):
                batch.append((index, hops[start : start + _MAX_BATCH_HOPS_PER_STREAM]))
                if sum(len(batched_hops) for _, batched_hops in batch) >= _MIN_BATCH_HOPS:
                    yield batch
                    batch = []
        if batch:
            yield batch
