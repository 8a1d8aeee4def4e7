"""Extracts a teacher's features of each clip, for clustering."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edge_asd.models.base import Model
from edge_asd.utils.files import atomic_write
from edge_asd.utils.parallel import get_core_count, parallel_map
from edge_asd.utils.progress import report_step_progress
from edge_asd_export.corpus import ClipDataset
from edge_asd_export.teachers.encoder import Encoder
from edge_asd_export.training import distributed
from edge_asd_export.workspace import compute_digest

Views = dict[str, np.ndarray]

_CLIPS_PER_CACHE_FILE = 256
_ENCODER_BATCH_SIZE = 8
_MIN_CLIPS_PER_WORKER = 32  # Fewer do not amortise the start-up of a worker process.


class FeatureExtractor:
    """Caches features in `cache_directory`, for a resumed run and for the other ratios of a sweep.

    per_band: concatenate an encoder's mean token of each frequency band, instead of using its embedding.
    """

    def __init__(self, teacher: Model | Encoder, cache_directory: Path, per_band: bool = False) -> None:
        self._teacher, self._cache_directory, self._per_band = teacher, cache_directory, per_band

    def extract_views(self, clips: ClipDataset, title: str) -> Views:
        """Return a (clips, dim) array for each view of the teacher. `title` labels the progress bar."""
        self._cache_directory.mkdir(parents=True, exist_ok=True)
        chunk_views = []
        with report_step_progress(title, len(clips)) as update_progress:
            for start in range(0, len(clips), _CLIPS_PER_CACHE_FILE):
                chunk = clips[start : start + _CLIPS_PER_CACHE_FILE]
                cache_path = self._cache_directory / f"{compute_digest(chunk.info)}.npz"
                if not cache_path.exists():
                    clip_views = []
                    for views in self._iter_clip_views(chunk):
                        clip_views.append(views)
                        update_progress(start + len(clip_views))
                    arrays: dict[str, Any] = {
                        name: np.stack([views[name] for views in clip_views]) for name in clip_views[0]
                    }
                    with atomic_write(cache_path) as file:
                        np.savez(file, **arrays)
                with np.load(cache_path) as cached:
                    chunk_views.append(dict(cached))
        return {name: np.concatenate([views[name] for views in chunk_views]) for name in chunk_views[0]}

    def _iter_clip_views(self, clips: ClipDataset) -> Iterator[Views]:
        teacher = self._teacher
        if isinstance(teacher, Encoder):
            return self._iter_encoder_views(teacher, clips)
        worker_count = min(get_core_count(teacher.backend), 1 + len(clips) // _MIN_CLIPS_PER_WORKER)
        return parallel_map(partial(compute_clip_views, teacher), clips, worker_count)

    @torch.no_grad()
    def _iter_encoder_views(self, teacher: Encoder, clips: ClipDataset) -> Iterator[Views]:
        device = distributed.get_device()
        teacher.to(device)
        for start in range(0, len(clips), _ENCODER_BATCH_SIZE):
            indices = range(start, min(start + _ENCODER_BATCH_SIZE, len(clips)))
            audio = clips.load_batch(indices, teacher.window_samples).to(device)
            if self._per_band:
                vectors = teacher.forward_audio(audio).mean(1).flatten(1)
            else:
                vectors = teacher.compute_embeddings(audio)
            yield from ({"tokens": vector} for vector in vectors.cpu().numpy())
        teacher.cpu()


def compute_clip_views(model: Model, audio: np.ndarray) -> Views:
    """Return each view of the clip `audio` as a vector: the mean over its windows."""
    views = model.extract_features(audio[:, : model.manifest.channels]).views
    return {name: view.mean(axis=0).ravel() for name, view in views.items()}


def concatenate_views(views: Views, reference_views: Views) -> np.ndarray:
    """Concatenate (clips, dim) views, each divided by its total standard deviation in `reference_views`.

    Views of any dimension and unit then have equal weight.
    """
    scales = {name: np.sqrt(view.var(axis=0, dtype=float).sum()) for name, view in reference_views.items()}
    return np.concatenate([view / (scales[name] or 1) for name, view in views.items()], axis=1)
