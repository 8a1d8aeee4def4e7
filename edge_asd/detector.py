"""Converts 16 kHz audio to anomaly scores. No I/O, threads or clocks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from edge_asd.errors import EdgeAsdError
from edge_asd.models.base import Model
from edge_asd.models.features import WindowFeatures
from edge_asd.scoring.bank import FAULT_BUDGET_FRACTION, Bank
from edge_asd.scoring.scorer import split_batches
from edge_asd.scoring.stop_detection import WindowSpectrumStream
from edge_asd.views import REPORTED_NAMES

_MAX_REPORTED_BANDS = 3
# A window resembles a known fault if that fault's matched filter scores above this value.
_RESEMBLANCE_THRESHOLD = 0.5
# Clips are scored individually, without an on delay. About 1 normal clip in 40 exceeds this threshold.
_CLIP_FALSE_ALARMS_PER_WEEK = 500


@dataclass(frozen=True)
class WindowScore:
    start_s: float
    end_s: float
    score: float
    """0 is the median of normal audio, and 1 is the alarm threshold."""
    view: str
    """The type of change that contributes most to the score."""
    bands_hz: tuple[tuple[int, int], ...]
    """The bands in which that view deviates, largest deviation first. Empty if the model has no bands."""
    off: bool
    resembles: str | None
    nearest: tuple[str, float]
    """The reference name and start time in seconds of the nearest normal window."""
    evidence: float = 0.0
    """The window's evidence for a faint fault. Values of 1 or more that last for minutes raise an alarm."""


class Detector:
    """Scores one stream against one bank. With `channels` = 1 it uses only the close microphone."""

    def __init__(
        self, model: Model, bank: Bank, channels: int | None = None, false_alarms_per_week: float = 1.0
    ) -> None:
        if bank.fingerprint != model.fingerprint:
            raise EdgeAsdError(
                f"The bank is for model {bank.fingerprint[:8]}, but {model.fingerprint[:8]} is loaded."
            )
        self.model, self.bank = model, bank
        self.channels = min(channels or bank.channels, bank.channels, model.manifest.channels)
        self.threshold = bank.compute_threshold(false_alarms_per_week, self.channels)
        self._sustained_threshold = bank.compute_sustained_threshold(false_alarms_per_week, self.channels)
        self._scorer = bank.get_scorer(self.channels)
        self._fault_classifier = bank.get_fault_classifier(self.channels)
        self._fault_false_alarms_per_week = FAULT_BUDGET_FRACTION * false_alarms_per_week
        self._components = [
            (REPORTED_NAMES.get(name, name), model.get_band_hz(name, band))
            for name, band in self._scorer.components
        ]
        self.reset_state()

    def reset_state(self) -> None:
        """Discard the buffered audio, so that no window spans a gap or two recordings."""
        self._stream = self.model.create_stream(self.channels)
        self._spectrum_stream = WindowSpectrumStream(self.model.window_s)

    def push_block(self, block: np.ndarray) -> list[WindowScore]:
        """Return the windows that `block` completes. block: float32 (samples, channels) at 16 kHz."""
        return score_batch([(self, block)])[0]

    def score_features(
        self, features: WindowFeatures, stopped: Sequence[bool] | None = None
    ) -> list[WindowScore]:
        """Score precomputed windows. stopped: for each window, whether the machine is off."""
        return [
            window
            for rows in split_batches(len(features))
            for window in self._score_windows(features[rows], None if stopped is None else stopped[rows])
        ]

    def _score_windows(self, features: WindowFeatures, stopped: Sequence[bool] | None) -> list[WindowScore]:
        features = self._scorer.compensate_features(features)
        distances = self._scorer.compute_distances(features)
        raw_scores, raw_evidence = self._scorer.fuse_distances(distances)
        scores, fault_labels = self._apply_known_faults(features, self.threshold.normalize_scores(raw_scores))
        evidence = self._sustained_threshold.normalize_scores(raw_evidence).tolist()
        z_scores = self._scorer.compute_z_scores(distances)
        results = []
        for row, (start_s, score) in enumerate(zip(features.start_s.tolist(), scores.tolist(), strict=True)):
            reference_index, offset_s = self._scorer.origins[
                np.bincount(distances.nearest[row]).argmax()
            ].tolist()
            view, bands_hz = self._attribute_score(z_scores[row])
            results.append(
                WindowScore(
                    start_s=start_s,
                    end_s=start_s + self.model.window_s,
                    score=score,
                    view=view,
                    bands_hz=bands_hz,
                    off=stopped is not None and stopped[row],
                    resembles=fault_labels[row],
                    nearest=(self.bank.references[int(reference_index)], offset_s),
                    evidence=evidence[row],
                )
            )
        return results

    def _apply_known_faults(
        self, features: WindowFeatures, scores: np.ndarray
    ) -> tuple[np.ndarray, list[str | None]]:
        """Return the maximum of `scores` and the fault scores, and the fault that each window resembles."""
        if not (classifier := self._fault_classifier) or not (index := self._scorer.index):
            return scores, [None] * len(scores)
        label_indices, fault_scores = classifier.classify_vectors(
            index.compute_vectors(features.views), self._fault_false_alarms_per_week
        )
        labels = [
            classifier.labels[label_index] if is_match else None
            for label_index, is_match in zip(
                label_indices, fault_scores > _RESEMBLANCE_THRESHOLD, strict=True
            )
        ]
        return np.maximum(scores, fault_scores), labels

    def _attribute_score(self, z_scores: np.ndarray) -> tuple[str, tuple[tuple[int, int], ...]]:
        """Return the view with the largest z-score, and its bands above half of that z-score."""
        if not self._components:
            return "model", ()
        order = np.argsort(-z_scores).tolist()
        view, max_z_score = self._components[order[0]][0], z_scores[order[0]]
        dominant_count = max(1, int((z_scores > max_z_score / 2).sum()))
        dominant = (self._components[index] for index in order[:dominant_count])
        # Several components can report the same band of one view.
        bands_hz = dict.fromkeys(band for name, band in dominant if name == view and band)
        return view, tuple(bands_hz)[:_MAX_REPORTED_BANDS]

    def _detect_stops(self, block: np.ndarray, features: WindowFeatures) -> list[bool] | None:
        if not (stop_detector := self.bank.stop_detector):
            return None
        return stop_detector.detect_stops(self._spectrum_stream.push_block(block, features.start_s)).tolist()


def score_batch(blocks: Sequence[tuple[Detector, np.ndarray]]) -> list[list[WindowScore]]:
    """Push each block to its detector. The windows of detectors that share a model run as one batch."""
    features: dict[int, WindowFeatures] = {}
    for model in {detector.model for detector, _ in blocks}:
        jobs = {
            index: (detector._stream, block[:, : detector.channels])
            for index, (detector, block) in enumerate(blocks)
            if detector.model is model
        }
        features.update(zip(jobs, model.push_blocks(list(jobs.values())), strict=True))
    return [
        detector.score_features(features[index], detector._detect_stops(block, features[index]))
        for index, (detector, block) in enumerate(blocks)
    ]


def score_clip(model: Model, bank: Bank, audio: np.ndarray | Iterable[np.ndarray]) -> float:
    """Return the mean window score of a clip of any length, given as one array or as blocks."""
    detector = Detector(model, bank, false_alarms_per_week=_CLIP_FALSE_ALARMS_PER_WEEK)
    blocks = (
        block[:, : detector.channels] for block in ([audio] if isinstance(audio, np.ndarray) else audio)
    )
    scores = [
        window.score
        for features in model.iter_features(blocks)
        for window in detector.score_features(features)
    ]
    return float(np.mean(scores))
