"""The interface that all model shapes implement."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.config.schema import ScoringConfig
from edge_asd.errors import EdgeAsdError
from edge_asd.models.backends.selection import Session
from edge_asd.models.features import WindowFeatures
from edge_asd.models.manifest import Manifest, read_manifest

# Part of every fingerprint. Increment it when a code change alters the features, the fit or the class and
# field names that `Bank.to_bytes` stores, so that cached fits are rebuilt from their reference audio.
FEATURES_REVISION = 14


class Model(ABC):
    """A feature extractor without per-recording state, so machines and threads can share one instance.

    It is pickled by reference: the receiving process reopens `directory`, once per process.
    """

    backend: str
    sessions: list[Session]

    def __init__(
        self,
        directory: Path,
        manifest: Manifest,
        scoring: ScoringConfig,
        backend: str,
        cache_dir: Path | None,
    ) -> None:
        """The keys that are set in `scoring` override those of `manifest` in `self.manifest`."""
        overrides = scoring.model_dump(exclude_none=True, exclude={"max_entries"})
        self.directory = directory
        self.manifest = manifest.model_copy(update=overrides)
        self.max_entries = scoring.max_entries
        self.window_s = manifest.window_samples / RATE_HZ
        settings = self.manifest.model_dump_json(exclude={"name", "provenance"})
        digest = hashlib.sha256(f"{FEATURES_REVISION} {self.max_entries} {settings}".encode())
        for member in manifest.members:
            with (directory / member).open("rb") as graph_file:
                while chunk := graph_file.read(1 << 20):
                    digest.update(chunk)
        self.fingerprint = digest.hexdigest()
        self._reopen_arguments = directory.absolute(), scoring, backend, cache_dir

    @property
    def backend_warning(self) -> str | None:
        """Why `backend: auto` rejected a GPU backend that is installed."""
        reasons = (getattr(session, "fallback_reason", None) for session in self.sessions)
        return next(filter(None, reasons), None)

    @abstractmethod
    def create_stream(self, channels: int, stride: int = 1) -> Any:
        """Return the state of a new recording, which produces every `stride`-th window."""

    @abstractmethod
    def push_blocks(self, blocks: Sequence[tuple[Any, np.ndarray]]) -> list[WindowFeatures]:
        """Append each (stream, block) pair's block to its stream, and return the completed windows of each.

        A block is float32 (samples, channels).
        """

    @abstractmethod
    def extract_short_clip(self, audio: np.ndarray) -> WindowFeatures:
        """Return one window for a clip that is shorter than `window_s`."""

    def iter_features(self, blocks: Iterable[np.ndarray]) -> Iterator[WindowFeatures]:
        """Yield the windows of a clip as its blocks complete them. Every clip yields at least one window."""
        stream, initial_blocks = None, []
        for block in blocks:
            if stream is None:
                initial_blocks.append(block)
                if sum(map(len, initial_blocks)) < self.manifest.window_samples:
                    continue
                stream, block = self.create_stream(block.shape[1]), np.concatenate(initial_blocks)
            yield self.push_blocks([(stream, block)])[0]
        if stream is None:
            yield self.extract_short_clip(np.concatenate(initial_blocks))

    def extract_features(self, audio: np.ndarray) -> WindowFeatures:
        """Return all windows of `audio`, float32 (samples, channels)."""
        return WindowFeatures.concatenate(list(self.iter_features([audio])))

    def get_band_hz(self, view: str, band: int) -> tuple[int, int] | None:
        """Return the frequency range of a band of a view, or None if the model does not define it."""
        return None

    def with_sessions(self, sessions: Sequence[Any]) -> "Model":
        """Return a copy that runs `sessions` instead of the graphs in `directory`. It cannot be pickled."""
        model = object.__new__(type(self))
        vars(model).update(vars(self), sessions=list(sessions), backend="external")
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        if self.backend == "external":
            raise TypeError(f"A model with external sessions cannot be reopened from {self.directory}.")
        directory, scoring, requested_backend, cache_dir = self._reopen_arguments
        # If `auto` fell back to the CPU, the receiving process must not probe the GPU again.
        backend = "cpu" if self.backend == "cpu" else requested_backend
        return _reopen_model, (type(self), directory, scoring, backend, cache_dir, self.fingerprint)


@lru_cache(maxsize=4)
def _reopen_model(
    model_class: type[Model],
    directory: Path,
    scoring: ScoringConfig,
    backend: str,
    cache_dir: Path | None,
    expected_fingerprint: str,
) -> Model:
    model = model_class(directory, read_manifest(directory), scoring, backend, cache_dir)
    if model.fingerprint != expected_fingerprint:
        raise EdgeAsdError(
            f"The model {directory} changed while in use: its fingerprint is {model.fingerprint[:8]}, "
            f"expected {expected_fingerprint[:8]}. Run the command again."
        )
    return model
