"""Source signals for the simulated machines and noises.

Both use the same signal generators. A network can then separate them only by spatial cues, so it preserves
fault signals that were not in its training data.
"""

from collections.abc import Sequence

import numpy as np
import soxr

from edge_asd.audio import RATE_HZ, synthetic
from edge_asd.audio.synthetic import normalize_rms, sample_log_uniform
from edge_asd.utils.parallel import get_core_count, parallel_map

_DURATION_S = 10
_SAMPLE_COUNT = _DURATION_S * RATE_HZ
_MAX_WORKER_BYTES = 2**31  # Each worker process gets a copy of the recordings.


def generate_signal_pool(
    recordings: Sequence[np.ndarray], count: int, seed: int, is_noise: bool
) -> list[np.ndarray]:
    """Return `count` mixtures of synthetic signals and speed-perturbed `recordings`: 10 s at unit RMS."""

    def generate_mixture(index: int) -> np.ndarray:
        rng = np.random.default_rng([11, seed, is_noise, index])
        noise_floor = synthetic.generate_broadband(rng, rng, _SAMPLE_COUNT)
        noise_floor = noise_floor * 10 ** rng.uniform(-1.5 if is_noise else -1, 0.2)
        components = (
            _generate_component(rng, recordings, 0.65 if is_noise else 0.35)
            for _ in range(rng.integers(1, 3 if is_noise else 5))
        )
        scaled_components = (10 ** rng.uniform(-1, 0) * component for component in components)
        return normalize_rms(sum(scaled_components, noise_floor))

    max_copy_count = _MAX_WORKER_BYTES // max(1, sum(recording.nbytes for recording in recordings))
    return list(parallel_map(generate_mixture, range(count), max(1, min(get_core_count(), max_copy_count))))


def _generate_component(
    rng: np.random.Generator, recordings: Sequence[np.ndarray], recording_probability: float
) -> np.ndarray:
    if recordings and rng.random() < recording_probability:
        return _resample_excerpt(rng, recordings[int(rng.integers(len(recordings)))])
    if rng.random() < 0.2:
        signal = synthetic.generate_fault(rng.choice(synthetic.FAULTS), _DURATION_S, int(rng.integers(2**31)))
    else:
        generate_source = synthetic.SOURCE_GENERATORS[rng.integers(len(synthetic.SOURCE_GENERATORS))]
        signal = generate_source(rng, rng, _SAMPLE_COUNT)
    if rng.random() < 0.3:  # A periodic gate models a machine cycle or intermittent operation.
        phase_cycles = rng.random() + np.arange(_SAMPLE_COUNT) / (RATE_HZ * sample_log_uniform(rng, 0.5, 12))
        slope = sample_log_uniform(rng, 3, 100)
        signal = signal * np.clip(slope * (np.sin(2 * np.pi * phase_cycles) - rng.uniform(-0.5, 0.95)), 0, 1)
    return normalize_rms(signal)


def _resample_excerpt(rng: np.random.Generator, recording: np.ndarray) -> np.ndarray:
    """Return a random excerpt at 0.85 to 1.5 times its speed, or zeros if under 0.1 s of it is non-zero."""
    start = rng.integers(max(1, len(recording) - 2 * _SAMPLE_COUNT))
    excerpt = np.trim_zeros(recording[start : start + 2 * _SAMPLE_COUNT])
    if len(excerpt) < RATE_HZ // 10:
        return np.zeros(_SAMPLE_COUNT, np.float32)
    excerpt = soxr.resample(excerpt, RATE_HZ * sample_log_uniform(rng, 0.85, 1.5), RATE_HZ, "LQ")
    return normalize_rms(np.resize(excerpt, _SAMPLE_COUNT))
