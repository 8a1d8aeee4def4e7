"""The prominence of spectral peaks above their local background."""

import numpy as np

# Prominence is relative to the median of the 32 surrounding bins, which is evaluated at every eighth bin.
_MEDIAN_WIDTH_BINS, _MEDIAN_STEP_BINS = 32, 8


def compute_prominence(level_db: np.ndarray) -> np.ndarray:
    """Return the level of each bin of `level_db` (..., bins) above the local median, in dB."""
    bin_count = level_db.shape[-1]
    starts = np.arange(0, bin_count, _MEDIAN_STEP_BINS) - (_MEDIAN_WIDTH_BINS - _MEDIAN_STEP_BINS) // 2
    starts = np.clip(starts, 0, bin_count - _MEDIAN_WIDTH_BINS)
    neighbourhoods = level_db[..., starts[:, None] + np.arange(_MEDIAN_WIDTH_BINS)]
    median = np.sort(neighbourhoods)[..., _MEDIAN_WIDTH_BINS // 2, None]
    return (level_db.reshape(*level_db.shape[:-1], -1, _MEDIAN_STEP_BINS) - median).reshape(level_db.shape)
