"""The fitted state of one machine for one model, and its serialization."""

import io
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edge_asd.errors import EdgeAsdError
from edge_asd.scoring.baseline import OperatingPoint, SpectrumBaseline
from edge_asd.scoring.index import FeatureIndex
from edge_asd.scoring.known_faults import FaultClassifier, FeatureScaler
from edge_asd.scoring.memory_bank import MemoryBank
from edge_asd.scoring.persistence import HORIZON_S, compute_sustained_levels
from edge_asd.scoring.scorer import Scorer
from edge_asd.scoring.spectral_peaks import ModulationBank, ToneBank
from edge_asd.scoring.stop_detection import StopDetector
from edge_asd.scoring.threshold import Threshold, fit_threshold

FORMAT = 1
# The fraction of the false-alarm budget that all known faults share.
FAULT_BUDGET_FRACTION = 0.1
_SUSTAINED_BUDGET_FRACTION = 0.3
# In standard deviations, for multi-view scores. A calibration underestimates the tails of later scores.
_MIN_TAIL_SCALE, _MIN_SUSTAINED_TAIL_SCALE = 0.2, 0.066
# The variance of minute-long averages needs this much audio. With less, their threshold is raised.
_SUSTAINED_SETTLED_S = 2400
WINDOW_STRIDE = 2  # Adjacent windows overlap by 90 %, so fitting uses every second one.


@dataclass(frozen=True)
class Bank:
    """scorers, fault_classifiers: one for the close microphone, and a second for both, if both are used."""

    fingerprint: str
    channels: int
    references: list[str]
    scorers: list[Scorer]
    stop_detector: StopDetector | None
    summary: dict[str, Any]
    fault_classifiers: list[FaultClassifier] = field(default_factory=list)
    baseline: SpectrumBaseline | None = None

    def get_scorer(self, channels: int | None = None) -> Scorer:
        return self.scorers[0 if channels == 1 else -1]

    def get_fault_classifier(self, channels: int | None = None) -> FaultClassifier | None:
        return self.fault_classifiers[0 if channels == 1 else -1] if self.fault_classifiers else None

    def compute_threshold(self, false_alarms_per_week: float = 1.0, channels: int | None = None) -> Threshold:
        scorer = self.get_scorer(channels)
        fault_fraction = FAULT_BUDGET_FRACTION * bool(self.fault_classifiers)
        return fit_threshold(
            scorer.held_out_scores[0],
            self.summary["normal_s"],
            false_alarms_per_week,
            budget_fraction=1 - _SUSTAINED_BUDGET_FRACTION - fault_fraction,
            min_tail_scale=0 if scorer.weights is None else _MIN_TAIL_SCALE,
        )

    def compute_sustained_threshold(self, false_alarms_per_week: float, channels: int | None) -> Threshold:
        """Return the threshold for accumulated evidence, from held-out intervals of the same length."""
        scorer, normal_s = self.get_scorer(channels), self.summary["normal_s"]
        evidence = scorer.held_out_scores[1]
        # Raw distances have no natural unit, so their bound is relative to the spread of single windows.
        min_tail_scale = float(evidence.std()) / 2 if scorer.weights is None else _MIN_SUSTAINED_TAIL_SCALE
        return fit_threshold(
            compute_sustained_levels(evidence, HORIZON_S // WINDOW_STRIDE),
            normal_s,
            false_alarms_per_week,
            budget_fraction=_SUSTAINED_BUDGET_FRACTION,
            min_tail_scale=min_tail_scale * max(1, _SUSTAINED_SETTLED_S / normal_s) ** 0.5,
        )

    def to_bytes(self) -> bytes:
        """Return an .npz file with the arrays and a JSON tree that refers to them.

        The tree stores class and field names: increment FEATURES_REVISION when renaming one.
        """
        arrays: dict[str, Any] = {}

        def encode_value(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                arrays[key := str(len(arrays))] = value
                return {"$array": key}
            return {
                "$type": type(value).__name__,
                **{key: getattr(value, key) for key in value.__dataclass_fields__},
            }

        tree = np.frombuffer(json.dumps(self, default=encode_value).encode(), np.uint8)
        np.savez(buffer := io.BytesIO(), format=FORMAT, tree=tree, **arrays)
        return buffer.getvalue()

    @staticmethod
    def read_summary(data: bytes) -> dict[str, Any]:
        """Return the summary of a serialized bank of any FEATURES_REVISION."""
        with np.load(io.BytesIO(data)) as arrays:
            return json.loads(arrays["tree"].tobytes())["summary"]

    @staticmethod
    def from_bytes(data: bytes) -> "Bank":
        """Raise EdgeAsdError if `data` has another format, or class or field names of another revision."""
        with np.load(io.BytesIO(data)) as arrays:
            if arrays["format"] != FORMAT:
                raise EdgeAsdError(
                    f"The bank has format {arrays['format']}, from a newer edge-asd; expected {FORMAT}. "
                    "Upgrade edge-asd."
                )

            def decode_node(node: dict[str, Any]) -> Any:
                if isinstance(node.get("$array"), str):
                    return arrays[node["$array"]]
                if not isinstance(node.get("$type"), str):
                    return node
                type_name = node.pop("$type")
                try:
                    return _SERIALIZED_TYPES[type_name](**node)
                except (KeyError, TypeError):
                    raise EdgeAsdError(
                        f"The fit is from another release: type {type_name} with fields {sorted(node)} "
                        "is unknown. Run `edge-asd bank rebuild`."
                    ) from None

            return json.loads(arrays["tree"].tobytes(), object_hook=decode_node)


_SERIALIZED_TYPES = {
    cls.__name__: cls
    for cls in (
        Bank,
        FaultClassifier,
        FeatureScaler,
        MemoryBank,
        FeatureIndex,
        ModulationBank,
        OperatingPoint,
        Scorer,
        SpectrumBaseline,
        ToneBank,
        StopDetector,
    )
}
