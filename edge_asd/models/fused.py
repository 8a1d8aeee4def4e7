"""The embedded model and a site's own model, whose views are scored together in one bank."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge_asd.config.schema import ScoringConfig
from edge_asd.models.base import Model
from edge_asd.models.features import WindowFeatures
from edge_asd.models.manifest import Manifest
from edge_asd.models.streaming import StreamingModel
from edge_asd.models.windowed import EMBEDDING_VIEW, WindowedModel


class FusedModel(Model):
    """Both parts complete the same windows, because the window lasts a whole number of hops."""

    def __init__(
        self,
        directory: Path,
        manifest: Manifest,
        scoring: ScoringConfig,
        backend: str,
        cache_dir: Path | None,
    ) -> None:
        super().__init__(directory, manifest, scoring, backend, cache_dir)
        self._embedded = StreamingModel(directory, manifest.get_streaming_part(), scoring, backend, cache_dir)
        self._student = WindowedModel(directory, manifest.get_windowed_part(), scoring, backend, cache_dir)
        self.sessions = [*self._embedded.sessions, *self._student.sessions]
        self.backend = self._student.backend

    def create_stream(self, channels: int, stride: int = 1) -> tuple[Any, Any]:
        return self._embedded.create_stream(channels, stride), self._student.create_stream(channels, stride)

    def push_blocks(self, blocks: Sequence[tuple[tuple[Any, Any], np.ndarray]]) -> list[WindowFeatures]:
        embedded = self._embedded.push_blocks([(streams[0], block) for streams, block in blocks])
        student = self._student.push_blocks([(streams[1], block) for streams, block in blocks])
        return list(map(_merge_views, embedded, student))

    def extract_short_clip(self, audio: np.ndarray) -> WindowFeatures:
        return _merge_views(self._embedded.extract_short_clip(audio), self._student.extract_short_clip(audio))

    def get_band_hz(self, view: str, band: int) -> tuple[int, int] | None:
        return None if view.startswith(EMBEDDING_VIEW) else self._embedded.get_band_hz(view, band)


def _merge_views(embedded: WindowFeatures, student: WindowFeatures) -> WindowFeatures:
    """A student is trained on cosine distances, which the Euclidean distance of unit vectors preserves."""
    unit_views = {
        name: view / (np.linalg.norm(view, axis=2, keepdims=True) + np.float32(1e-12))
        for name, view in student.views.items()
    }
    return replace(embedded, views=embedded.views | unit_views)
