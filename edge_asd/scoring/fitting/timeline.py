"""The calibration's recordings on one time axis, for scoring one part of them against another."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.models.base import Model
from edge_asd.scoring.bank import WINDOW_STRIDE, Bank
from edge_asd.scoring.fitting.features import compute_window_mask
from edge_asd.scoring.fitting.sampling import ReferenceWindows
from edge_asd.scoring.fitting.statistics import score_held_out
from edge_asd.scoring.references import Reference

_READ_S = 60


class CalibrationTimeline:
    """A time is an offset in seconds in the concatenated recordings. Approved events are not on the axis.

    windows: a subset of the calibration's windows, in order of time; all of them for up to about an hour.
    """

    def __init__(
        self,
        model: Model,
        bank: Bank,
        references: Sequence[Reference],
        lengths_s: np.ndarray,
        duplicate_flags: Mapping[int, bytearray],
        windows: ReferenceWindows,
        is_complete: bool,
    ) -> None:
        """bank: the preliminary fit. lengths_s: (references,), 0 for those that are not on the axis."""
        self.references, self.lengths_s, self.window_s = references, lengths_s, model.window_s
        self.offsets_s = np.cumsum(lengths_s) - lengths_s
        self.total_s = float(lengths_s.sum())
        self.scorer = bank.get_scorer()
        self.entry_times_s = self.get_times_s(self.scorer.origins)
        self.windows = windows[np.unique(self.get_times_s(windows.origins), return_index=True)[1]]
        self.times_s = self.get_times_s(self.windows.origins)
        self._model, self._bank, self._channels = model, bank, bank.channels
        self._duplicate_flags, self._is_complete = duplicate_flags, is_complete

    def get_times_s(self, origins: np.ndarray) -> np.ndarray:
        """Return (n,) for `origins` (n, 2), with -inf for approved events, which precede all audio."""
        indices = origins[:, 0].astype(int)
        return np.where(self.lengths_s[indices] > 0, self.offsets_s[indices] + origins[:, 1], -np.inf)

    def split_span(self, start_s: float, end_s: float) -> list[tuple[int, float, float]]:
        """Return the reference index, start and end of each recording's share of a span of the axis."""
        starts_s, ends_s = (
            np.clip(time_s - self.offsets_s, 0, self.lengths_s) for time_s in (start_s, end_s)
        )
        indices = np.flatnonzero(ends_s - starts_s > 1e-3).tolist()
        return [(index, float(starts_s[index]), float(ends_s[index])) for index in indices]

    def read_windows(self, start_s: float, end_s: float) -> tuple[ReferenceWindows, np.ndarray]:
        """Return all windows that start from `start_s` to `end_s`, and their times."""
        windows, times_s = self.windows, self.times_s
        if not self._is_complete:
            spans = self.split_span(start_s, end_s + self.window_s + 1)
            windows = ReferenceWindows.concatenate([self._extract_windows(*span) for span in spans])
            times_s = self.get_times_s(windows.origins)
        is_selected = (times_s >= start_s) & (times_s <= end_s)
        return windows[is_selected], times_s[is_selected]

    def _extract_windows(self, index: int, start_s: float, end_s: float) -> ReferenceWindows:
        reference, first_s = self.references[index], int(start_s // WINDOW_STRIDE * WINDOW_STRIDE)
        stream, parts = self._model.create_stream(self._channels, WINDOW_STRIDE), []
        for second in range(first_s, math.ceil(end_s), _READ_S):
            audio = reference.read_samples(second * RATE_HZ, round(min(second + _READ_S, end_s) * RATE_HZ))
            (features,) = self._model.push_blocks([(stream, audio[:, : self._channels])])
            features = replace(features, start_s=features.start_s + first_s)
            mask = compute_window_mask(
                reference, self._duplicate_flags[index], features.start_s, self.window_s
            )
            parts.append(ReferenceWindows.from_features(features[mask], index))
        return ReferenceWindows.concatenate(parts)

    def score_windows(self, windows: ReferenceWindows, exclusion_mask: np.ndarray) -> np.ndarray:
        """See `score_held_out`."""
        return score_held_out(self._bank, windows, exclusion_mask)

    def mask_entries(self, start_s: float, end_s: float) -> np.ndarray:
        """Return bool (entries,): True for those that overlap a window starting from `start_s` to `end_s`."""
        return (self.entry_times_s > start_s - self.window_s) & (self.entry_times_s < end_s + self.window_s)
