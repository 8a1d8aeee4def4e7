"""Extracts the features of references with the same streaming code as the daemon."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.models.base import Model
from edge_asd.scoring.bank import WINDOW_STRIDE
from edge_asd.scoring.fitting.duplicates import DuplicateDetector, split_chunks
from edge_asd.scoring.fitting.sampling import ReferenceWindows
from edge_asd.scoring.references import Reference
from edge_asd.scoring.stop_detection import WindowSpectrumStream
from edge_asd.utils.formatting import Span
from edge_asd.utils.parallel import get_core_count, prefetch_items


@dataclass(frozen=True)
class ReferenceFeatures:
    """The features of one block of one reference.

    windows: one item for each channel count, from 1. spectra: (n, bands) in dB, for stop detection.
    audio: the block without its excluded seconds.
    duplicate_flags: 1 for each second of the reference so far that is a duplicate or digital silence.
    """

    reference_index: int
    duration_s: float
    repeated_s: float
    excluded_s: float
    channels: int
    windows: list[ReferenceWindows]
    spectra: np.ndarray
    audio: np.ndarray
    duplicate_flags: bytearray


def extract_reference_features(
    model: Model, references: Iterable[tuple[int, Reference]]
) -> Iterator[ReferenceFeatures]:
    """Yield features by block, without duplicate or excluded windows. Each stream uses a thread."""
    duplicate_detector = DuplicateDetector()
    with ThreadPoolExecutor(min(2, get_core_count(model.backend))) as pool:
        for index, reference in references:
            spectrum_stream = WindowSpectrumStream(model.window_s)
            if deduplicate := reference.kind == "normal" and not reference.approved:
                duplicate_detector.start_reference(reference)
            streams: list[object] = []
            duplicate_flags = bytearray()
            for block in prefetch_items(split_chunks(reference.blocks())):
                channels = min(block.shape[1], 2)
                channel_counts = range(1, min(channels, model.manifest.channels) + 1)
                streams = streams or [model.create_stream(count, WINDOW_STRIDE) for count in channel_counts]
                jobs = [[(streams[count - 1], block[:, :count])] for count in channel_counts]
                pending_features = pool.map(model.push_blocks, jobs)
                seconds = len(duplicate_flags) + np.arange(math.ceil(len(block) / RATE_HZ))
                is_duplicate = np.zeros(len(seconds), bool)
                if deduplicate:
                    is_duplicate[: len(block) // RATE_HZ] = duplicate_detector.push_block(block)
                    is_duplicate[len(block) // RATE_HZ :] = is_duplicate[-2:].any()
                duplicate_flags += is_duplicate.tobytes()
                is_excluded = _compute_overlap_mask(reference.excluded, seconds, 1)
                lengths_s = np.minimum(1, len(block) / RATE_HZ - np.arange(len(seconds)))
                stream_features = [features for (features,) in pending_features]
                start_s = stream_features[0].start_s
                mask = compute_window_mask(reference, duplicate_flags, start_s, model.window_s)
                yield ReferenceFeatures(
                    reference_index=index,
                    duration_s=len(block) / RATE_HZ,
                    repeated_s=float(lengths_s[is_duplicate & ~is_excluded].sum()),
                    excluded_s=float(lengths_s[is_excluded].sum()),
                    channels=channels,
                    windows=[
                        ReferenceWindows.from_features(features[mask], index) for features in stream_features
                    ],
                    spectra=spectrum_stream.push_block(block, start_s)[mask],
                    audio=block[~is_excluded.repeat(RATE_HZ)[: len(block)]] if is_excluded.any() else block,
                    duplicate_flags=duplicate_flags,
                )


def compute_window_mask(
    reference: Reference, duplicate_flags: bytearray, start_s: np.ndarray, window_s: float
) -> np.ndarray:
    """Return bool (n,): True for the windows that are at most half duplicate, and not excluded."""
    window_hops = max(1, int(window_s))
    duplicate_counts = [sum(duplicate_flags[start : start + window_hops]) for start in start_s.astype(int)]
    is_unique = 2 * np.array(duplicate_counts) <= window_hops
    return is_unique & ~_compute_overlap_mask(reference.excluded, start_s, window_s)


def _compute_overlap_mask(spans: Sequence[Span], start_s: np.ndarray, duration_s: float) -> np.ndarray:
    lows_s, highs_s = np.reshape(spans, (-1, 2)).T
    return ((start_s[:, None] < highs_s) & (start_s[:, None] + duration_s > lows_s)).any(axis=1)
