"""Models whose input is a whole window: teachers, students and the CVAE."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.hops import HOP_SAMPLES
from edge_asd.config.schema import ScoringConfig
from edge_asd.errors import ConfigError
from edge_asd.models.backends.selection import SessionInputs, generate_probe_audio, open_session
from edge_asd.models.base import Model
from edge_asd.models.features import WindowFeatures
from edge_asd.models.manifest import Manifest
from edge_asd.models.pooling import pool_sequence

EMBEDDING_VIEW = "embedding"


@dataclass
class _WindowBuffer:
    """step_samples: between windows. hop_samples: the minimum interval between windows that run the graph."""

    audio: np.ndarray
    step_samples: int
    hop_samples: int
    first_sample: int = 0
    next_start: int = 0
    latest_features: WindowFeatures = field(default_factory=WindowFeatures)

    def push_block(
        self, block: np.ndarray, window_samples: int
    ) -> tuple[range, list[tuple[int, np.ndarray]]]:
        """Return the starts of the windows that `block` completes, and (start, audio) of those to compute."""
        audio, offset = np.concatenate([self.audio, block]), self.first_sample
        starts = range(self.next_start, offset + len(audio) - window_samples + 1, self.step_samples)
        self.next_start += len(starts) * self.step_samples
        self.first_sample = min(self.next_start, offset + len(audio))
        self.audio = audio[self.first_sample - offset :]
        due_starts = (start for start in starts if start % self.hop_samples < self.step_samples)
        return starts, [(start, audio[start - offset :][:window_samples]) for start in due_starts]

    def hold_features(self, starts: range, computed: WindowFeatures) -> WindowFeatures:
        """Return, for each of `starts`, the features of the latest window computed at or before it."""
        if not starts:
            return WindowFeatures()
        available = WindowFeatures.concatenate([self.latest_features, computed])
        self.latest_features = available[np.array([-1])]
        start_s = np.array(starts) / RATE_HZ
        return replace(available[available.start_s.searchsorted(start_s, "right") - 1], start_s=start_s)


class WindowedModel(Model):
    """Graphs return (batch, time, bands, dim), (batch, dim), or scores (batch,) if the scorer is direct.

    Each member of an ensemble has separate views, and therefore separate memory banks. With a
    `hop_samples` above 1 s, there is still a window each second, which repeats the latest output.
    """

    def __init__(
        self,
        directory: Path,
        manifest: Manifest,
        scoring: ScoringConfig,
        backend: str,
        cache_dir: Path | None,
    ) -> None:
        super().__init__(directory, manifest, scoring, backend, cache_dir)

        def build_probe_inputs() -> SessionInputs:
            return self._compute_inputs(list(generate_probe_audio(manifest.window_samples)))

        self.sessions = [
            open_session(directory / member, backend, cache_dir, probe=build_probe_inputs)
            for member in manifest.members
        ]
        # Report a GPU backend if any member uses one, so that callers start no worker processes.
        self.backend = max((session.backend for session in self.sessions), key=lambda name: name != "cpu")
        self._batch_size = min(session.batch_size for session in self.sessions)
        try:
            self.extract_short_clip(np.zeros((1, manifest.channels), np.float32))
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
            raise ConfigError(
                f"The graph in {directory} does not fit its manifest: {error} Export the model again."
            ) from error

    def create_stream(self, channels: int, stride: int = 1) -> _WindowBuffer:
        return _WindowBuffer(
            np.empty((0, channels), np.float32), stride * HOP_SAMPLES, self.manifest.hop_samples
        )

    def push_blocks(self, blocks: Sequence[tuple[_WindowBuffer, np.ndarray]]) -> list[WindowFeatures]:
        stream_windows = [stream.push_block(block, self.manifest.window_samples) for stream, block in blocks]
        pending = [window for _, windows in stream_windows for window in windows]
        batch_starts = range(0, len(pending), self._batch_size)
        features = WindowFeatures.concatenate(
            [self._run_batch(pending[start : start + self._batch_size]) for start in batch_starts]
        )
        ends = np.cumsum([len(windows) for _, windows in stream_windows])
        return [
            stream.hold_features(starts, features[end - len(windows) : end])
            for (stream, _), (starts, windows), end in zip(blocks, stream_windows, ends, strict=True)
        ]

    def extract_short_clip(self, audio: np.ndarray) -> WindowFeatures:
        return self._run_batch([(0, np.resize(audio, (self.manifest.window_samples, audio.shape[1])))])

    def _compute_inputs(self, windows: list[np.ndarray]) -> SessionInputs:
        return {
            spec.name: np.concatenate([spec.compute_tensor(audio[None]) for audio in windows])
            for spec in self.manifest.inputs
        }

    def _run_batch(self, windows: list[tuple[int, np.ndarray]]) -> WindowFeatures:
        inputs = self._compute_inputs([audio for _, audio in windows])
        views: dict[str, np.ndarray] = {}
        for member_number, session in enumerate(self.sessions, 1):
            output = session.run(inputs)[0]
            if self.manifest.shape == "sequence":
                pooled = pool_sequence(output, self.manifest)
            else:
                name = "likelihood" if self.manifest.scorer == "direct" else EMBEDDING_VIEW
                pooled = {name: output.reshape(len(windows), 1, -1)}
            suffix = f" {member_number}" if len(self.sessions) > 1 else ""
            views |= {name + suffix: view for name, view in pooled.items()}
        return WindowFeatures(np.array([start / RATE_HZ for start, _ in windows]), views)
