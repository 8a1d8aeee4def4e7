"""Validates that an exported model ranks clips as its original does. Both run the daemon's scoring path."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.stats import iqr, spearmanr
from threadpoolctl import threadpool_limits

from edge_asd.audio import RATE_HZ, synthetic
from edge_asd.detector import score_clip
from edge_asd.errors import EdgeAsdError
from edge_asd.models.base import Model
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.fitting.bank import MIN_CLIP_COUNT, fit_clips
from edge_asd.scoring.references import Reference
from edge_asd_export.corpus import crop_or_tile, select_evenly
from edge_asd_export.network import Network
from edge_asd_export.precision import InputFeed

MIN_RANK_CORRELATION = 0.95
_ROUNDING_TOLERANCE = 1e-3  # Relative to the interquartile range of the original scores.
_MAX_VALIDATION_CLIPS = 32
_TIMING_REPEATS = 3


@dataclass(frozen=True)
class ValidationSet:
    """Windows of the user's audio, each float32, (samples, channels).

    bank_windows: normal audio to fit a bank to. query_windows: other audio, with and without a fault.
    """

    bank_windows: list[np.ndarray]
    query_windows: list[np.ndarray]

    @staticmethod
    def from_clips(clips: Sequence[np.ndarray], window_samples: int, channels: int) -> "ValidationSet":
        if len(clips) < 2 * MIN_CLIP_COUNT:
            raise EdgeAsdError(
                f"Too few clips to validate the model: got {len(clips)}, "
                f"expected at least {2 * MIN_CLIP_COUNT}."
            )
        indices = select_evenly(len(clips), _MAX_VALIDATION_CLIPS)
        windows = [crop_or_tile(clips[index][:, :channels], window_samples) for index in indices]
        return ValidationSet(windows[::2], windows[1::2] + add_synthetic_faults(windows[1::2], (-20, -10, 0)))

    def compute_scores(self, model: Model) -> np.ndarray:
        bank = fit_clip_bank(model, self.bank_windows)
        return np.array([score_clip(model, bank, audio) for audio in self.query_windows])

    def collect_feeds(self, model: Model) -> list[InputFeed]:
        """Return the daemon's inputs to the graphs. Faults are included, so that INT8 ranges cover them."""
        recorder = _RecordingSession(model.sessions[0])
        recording_model = model.with_sessions([recorder])
        for audio in self.bank_windows + add_synthetic_faults(self.bank_windows[::2], (0,), seed=1000):
            recording_model.extract_features(audio)
        return recorder.feeds


def add_synthetic_faults(
    clips: Sequence[np.ndarray], levels_db: Sequence[float], seed: int = 0
) -> list[np.ndarray]:
    """Return copies of `clips` with a fault added to channel 0, at `levels_db` relative to its RMS level."""
    faulty_clips = []
    for index, clip in enumerate(clips):
        kind = synthetic.FAULTS[index % len(synthetic.FAULTS)]
        gain = clip[:, 0].std() * 10 ** (levels_db[index % len(levels_db)] / 20)
        faulty_clip = clip.copy()
        faulty_clip[:, 0] += gain * synthetic.generate_fault(kind, len(clip) / RATE_HZ, seed + index)
        faulty_clips.append(faulty_clip)
    return faulty_clips


def fit_clip_bank(model: Model, clips: Sequence[np.ndarray], target_flags: Sequence[bool] = ()) -> Bank:
    """Fit a bank to normal `clips` as `edge-asd evaluate` does. `target_flags` marks the target domain."""

    def make_reference(index: int) -> Reference:
        is_target = bool(target_flags) and target_flags[index]
        return Reference(str(index), lambda: [clips[index]], target=is_target)

    return fit_clips(model, [make_reference(index) for index in range(len(clips))])


def with_torch_backend(model: Model, networks: Sequence[Network]) -> Model:
    """Return a copy of `model` that runs `networks`, from which it was exported, instead of its graphs."""
    return model.with_sessions([_TorchSession(network) for network in networks])


def compute_output_error(model: Model, networks: Sequence[Network], audio: np.ndarray) -> float:
    """Return the maximum difference from torch, front end included, relative to the maximum output."""
    feed = {spec.name: spec.compute_tensor(audio[None]) for spec in model.manifest.inputs}
    errors = []
    for session, network in zip(model.sessions, networks, strict=True):
        with torch.no_grad():
            expected = network.forward_audio(torch.from_numpy(audio[None])).numpy()
        errors.append(np.abs(session.run(feed)[0] - expected).max() / np.abs(expected).max())
    return float(max(errors))


def compute_rank_correlation(original: np.ndarray, exported: np.ndarray) -> float:
    """Return Spearman's correlation of two score arrays, or 0 if either is constant or not finite."""
    if not all(np.isfinite(scores).all() and np.ptp(scores) > 0 for scores in (original, exported)):
        return 0.0
    # The scores of near-identical clips differ only by rounding, so their order is arbitrary.
    unchanged_mask = np.abs(exported - original) <= _ROUNDING_TOLERANCE * iqr(original)
    return float(spearmanr(original, np.where(unchanged_mask, original, exported)).statistic)


def measure_window_cpu_ms(model: Model, audio: np.ndarray) -> float:
    """Return the minimum single-threaded CPU time of feature extraction for the window `audio`."""
    previous_thread_count, durations_s = torch.get_num_threads(), []
    torch.set_num_threads(1)
    with threadpool_limits(1, "blas"):
        for _ in range(_TIMING_REPEATS):
            start_s = time.thread_time()
            model.extract_features(audio)
            durations_s.append(time.thread_time() - start_s)
    torch.set_num_threads(previous_thread_count)
    return 1000 * min(durations_s)


class _TorchSession:
    """Runs a torch network through the interface of an inference session."""

    def __init__(self, network: Network) -> None:
        self._network = network

    @torch.no_grad()
    def run(self, inputs: InputFeed) -> list[np.ndarray]:
        return [self._network(*map(torch.from_numpy, inputs.values())).numpy()]


class _RecordingSession:
    """Wraps an inference session, and records a copy of each input feed."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self.feeds: list[InputFeed] = []

    def run(self, inputs: InputFeed) -> list[np.ndarray]:
        self.feeds.append({name: values.copy() for name, values in inputs.items()})
        return self._session.run(inputs)
