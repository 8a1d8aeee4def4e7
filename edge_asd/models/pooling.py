"""Temporal pooling. A sequence is (windows, time, bands, dim); a view is (windows, bands, dim)."""

import numpy as np

from edge_asd.models.manifest import Manifest


def pool_relative_deviation(sequence: np.ndarray, gamma: float) -> np.ndarray:
    """Relative deviation pooling (RDP): in each band, frames far from the mean have more weight."""
    mean = sequence.mean(axis=1)
    deviation = (sequence - mean[:, None]).transpose(0, 2, 1, 3)
    distance = np.sqrt(np.einsum("nbtd,nbtd->nbt", deviation, deviation))
    weights = (1 + distance / np.maximum(distance.max(axis=2, keepdims=True), 1e-20)) ** gamma
    weights /= weights.sum(axis=2, keepdims=True)
    return mean + (weights[:, :, None] @ deviation)[:, :, 0]


def pool_sequence(sequence: np.ndarray, manifest: Manifest) -> dict[str, np.ndarray]:
    """Return the views that `manifest.method` compares."""
    pooling_functions = {
        "mean": lambda: sequence.mean(axis=1),
        "max": lambda: sequence.max(axis=1),
        "rdp": lambda: pool_relative_deviation(sequence, manifest.rdp_gamma),
    }
    view_names = {"multi_view": tuple(pooling_functions), "adabeam": ("mean", "max")}.get(
        manifest.method, (manifest.pooling,)
    )
    views = {name: pooling_functions[name]() for name in view_names}
    if manifest.method == "freq_ap":
        return {name: view.reshape(len(view), 1, -1) for name, view in views.items()}
    if manifest.method == "global_ap":
        return {name: view.mean(axis=1, keepdims=True) for name, view in views.items()}
    return views
