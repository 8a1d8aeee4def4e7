"""The features of a sequence of windows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

Views = dict[str, np.ndarray]


@dataclass(frozen=True)
class WindowFeatures:
    """The dictionaries map a view name to float32 (n, bands, dim), and are empty if n is 0.

    start_s: (n,), the offset of each window in its recording.
    levels: the spectrum in dB, for a view that holds the prominence of its peaks.
    error_scales: the predicted error of a view in the view's unit, if the model predicts one.
    """

    start_s: np.ndarray = field(default_factory=lambda: np.empty(0))
    views: Views = field(default_factory=dict)
    levels: Views = field(default_factory=dict)
    error_scales: Views = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.start_s)

    def __getitem__(self, rows: np.ndarray | slice) -> "WindowFeatures":
        groups = ({name: view[rows] for name, view in group.items()} for group in self._groups)
        return WindowFeatures(self.start_s[rows], *groups)

    @property
    def _groups(self) -> tuple[Views, Views, Views]:
        return self.views, self.levels, self.error_scales

    @staticmethod
    def concatenate(parts: Sequence["WindowFeatures"]) -> "WindowFeatures":
        parts = [part for part in parts if len(part)]
        if len(parts) <= 1:
            return parts[0] if parts else WindowFeatures()
        groups = (
            {name: np.concatenate([group[name] for group in part_groups]) for name in part_groups[0]}
            for part_groups in zip(*(part._groups for part in parts), strict=True)
        )
        return WindowFeatures(np.concatenate([part.start_s for part in parts]), *groups)
