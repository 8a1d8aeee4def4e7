"""Fits a scorer to held-out distances, which exclude the entries close in time to the query."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.config.schema import Rescaling
from edge_asd.models.features import WindowFeatures
from edge_asd.models.manifest import Manifest
from edge_asd.scoring.fitting.fusion import fit_fusion, fit_limits, fit_local_scales
from edge_asd.scoring.fitting.sampling import ReferenceWindows, oversample_view, sample_smote_pairs
from edge_asd.scoring.fitting.statistics import compute_inlier_mask
from edge_asd.scoring.index import FeatureIndex, flatten_views
from edge_asd.scoring.references import Reference
from edge_asd.scoring.scorer import Scorer, compute_exclusion_mask
from edge_asd.views import TONES

# Factors for the squared distance to entries that are inside the guard interval but do not overlap the query.
# With local scales they are chosen if nothing else is as similar, so a speed sweep or a mode that occurs once
# keeps its own scale. The embedded views need less of a penalty, as their tolerances allow for drift.
_LOCAL_GUARD_PENALTY, _EMBEDDED_GUARD_PENALTY = 2**2, 1.2**2


def fit_scorer(
    manifest: Manifest,
    entries: ReferenceWindows,
    sample: ReferenceWindows,
    guard_s: np.ndarray,
    references: Sequence[Reference],
    span_s: float,
) -> tuple[Scorer, np.ndarray]:
    """Return the scorer, and the held-out score of each window of `sample`.

    span_s: the operating time that the references sample; inf for clips drawn independently of each other.
    """
    window_s, rescaling = manifest.window_samples / RATE_HZ, _select_rescaling(manifest, references)
    guard_penalty = np.inf
    if rescaling == "density":
        guard_penalty = _EMBEDDED_GUARD_PENALTY if TONES in entries.features.views else _LOCAL_GUARD_PENALTY
    penalties, entry_penalties = (
        _compute_penalties(windows.origins, entries.origins, guard_s, window_s, guard_penalty)
        for windows in (sample, entries)
    )
    scorer = Scorer(entries.origins, guard_s)
    if manifest.scorer != "direct":
        features, cosine = entries.features, manifest.distance == "cosine"
        if rescaling == "smote":
            is_target = np.array([reference.target for reference in references])[entries.reference_indices]
            features, parents = _oversample_target(features, is_target, entry_penalties > 1, cosine)
            scorer = replace(scorer, origins=np.concatenate([scorer.origins, scorer.origins[parents[:, 0]]]))
            penalties = np.concatenate([penalties, penalties[:, parents].max(axis=2, initial=1)], axis=1)
        index = FeatureIndex.from_features(features, cosine, interpolate=rescaling == "density")
        if rescaling == "varmin":
            banks = {name: bank.fit_varmin(entry_penalties > 1) for name, bank in index.memory_banks.items()}
            index = replace(index, memory_banks=banks)
        comparisons = index.compare_features(features[:1])
        components = [(name, band) for name, distances, *_ in comparisons for band in range(len(distances))]
        local_scales = fit_local_scales(index, features, entry_penalties) if index.interpolate else {}
        scorer = replace(scorer, index=index, components=components, local_scales=local_scales)
    distances = scorer.compute_held_out_distances(sample.features, penalties)
    if manifest.method == "multi_view" and scorer.index:
        scorer = fit_fusion(scorer, distances.values, span_s)
    else:
        scorer = replace(
            scorer, centre=distances.values.mean(axis=0), scale=distances.values.std(axis=0) + 1e-6
        )
    # Clips (infinite guard_s) are scored without an on delay, so their transients count as normal variance.
    is_inlier = compute_inlier_mask(scorer.fuse_distances(distances)[0], sample.origins, window_s)
    is_inlier |= np.isinf(guard_s).all()
    if scorer.weights is not None:
        deviations = (scorer.compute_z_scores(distances) * distances.stability)[is_inlier]
        scorer = replace(scorer, limits=fit_limits(scorer, deviations))
    scores = scorer.fuse_distances(distances)
    return replace(scorer, held_out_scores=scores[:, is_inlier]), scores[0]


def _select_rescaling(manifest: Manifest, references: Sequence[Reference]) -> Rescaling:
    """Several named operating modes need local scales, unless the model has another local rescaling."""
    modes = {
        reference.label for reference in references if reference.kind == "normal" and not reference.approved
    }
    is_local = manifest.rescaling == "varmin" or manifest.scorer == "direct"
    return "density" if len(modes) > 1 and not is_local else manifest.rescaling


def _compute_penalties(
    query_origins: np.ndarray,
    entry_origins: np.ndarray,
    guard_s: np.ndarray,
    window_s: float,
    guard_penalty: float,
) -> np.ndarray:
    """Return (queries, entries) for `MemoryBank.find_neighbours`. A clip is always held out whole."""
    overlap_s = np.where(np.isinf(guard_s), np.inf, window_s)
    penalties = np.ones((len(query_origins), len(entry_origins)), np.float32)
    penalties[compute_exclusion_mask(query_origins, entry_origins, guard_s)] = guard_penalty
    penalties[compute_exclusion_mask(query_origins, entry_origins, overlap_s)] = np.inf
    return penalties


def _oversample_target(
    features: WindowFeatures, is_target: np.ndarray, exclusion_mask: np.ndarray, cosine: bool
) -> tuple[WindowFeatures, np.ndarray]:
    """Return `features` followed by SMOTE entries, and the parent rows (k, 2) of those."""
    vectors = flatten_views(features.views.values())
    parents, weights = sample_smote_pairs(vectors, is_target, exclusion_mask, cosine)
    groups = (
        {name: oversample_view(view, parents, weights, cosine) for name, view in group.items()}
        for group in (features.views, features.levels, features.error_scales)
    )
    return WindowFeatures(
        np.concatenate([features.start_s, features.start_s[parents[:, 0]]]), *groups
    ), parents
