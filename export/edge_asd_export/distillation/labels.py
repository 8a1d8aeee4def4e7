"""Assigns a class to each normal clip: its machine, subdivided by attribute or by cluster."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from edge_asd.errors import EdgeAsdError
from edge_asd_export.corpus import ClipDataset, Corpus, select_evenly
from edge_asd_export.distillation import nrft
from edge_asd_export.distillation.features import FeatureExtractor, concatenate_views
from edge_asd_export.distillation.recipes import DEFAULT_CLUSTER_PERCENT, RECIPES, DistillationSettings

# The paper's ratio gives 8 clusters for 1,000 clips. A machine with fewer clips still gets 8, provided that
# the mean cluster size is at least MIN_CLIPS_PER_CLUSTER.
MIN_DEFAULT_CLUSTERS = 8
MIN_CLIPS_PER_CLUSTER = 4
MIN_REFERENCE_CLIPS = 4
MAX_REFERENCE_CLIPS = 500


@dataclass(frozen=True)
class ClassLabels:
    """classes: int, (normal clips,), zero-based. descriptions: the source of each machine's classes."""

    classes: np.ndarray
    descriptions: dict[str, str]


def compute_cluster_count(clip_count: int, percent: float | None, is_only_machine: bool) -> int:
    """Return k for k-means. The only machine gets at least 2, since no other provides a second class."""
    min_count = min(MIN_DEFAULT_CLUSTERS, clip_count // MIN_CLIPS_PER_CLUSTER) if percent is None else 1
    proportional_count = round(clip_count * (percent or DEFAULT_CLUSTER_PERCENT) / 100)
    return min(clip_count, max(proportional_count, min_count, 2 if is_only_machine else 1))


def validate_recipe(corpus: Corpus, settings: DistillationSettings) -> None:
    """Raise EdgeAsdError if `corpus` lacks the labels or references of the recipe. Runs no teacher."""
    recipe = RECIPES[settings.recipe]
    clips_by_machine = {
        machine: corpus.normal.select_clips(indices)
        for machine, indices in corpus.normal.group_by_machine().items()
    }
    if recipe.labels == "machine" and len(clips_by_machine) < 2:
        raise EdgeAsdError(
            f"--recipe {settings.recipe} classifies machines and needs at least two, but the recordings have "
            "only one. Give each machine a directory, or use a recipe with pseudo-labels."
        )
    if recipe.labels == "attributes" and not any(
        _has_attributes(clips, settings) for clips in clips_by_machine.values()
    ):
        raise EdgeAsdError(
            f"--recipe {settings.recipe} needs attributes in DCASE file names, but found none. "
            "Use a recipe with pseudo-labels."
        )
    for machine, clips in clips_by_machine.items():
        if (
            recipe.nrft == "always"
            and not _has_attributes(clips, settings)
            and not _select_nrft_reference(corpus, machine)
        ):
            noise_count = len(corpus.noise.select_machine(machine))
            clean_count = len(corpus.clean.select_machine(machine))
            raise EdgeAsdError(
                f"--recipe {settings.recipe} needs {MIN_REFERENCE_CLIPS} clips or 20 s of noise or clean "
                f"audio for {machine or 'the machine'}, but found {noise_count} noise and {clean_count} "
                "clean clips. Give --noise or --clean, or use a recipe without NRFT."
            )


def assign_labels(corpus: Corpus, settings: DistillationSettings, extractor: FeatureExtractor) -> ClassLabels:
    recipe, indices_by_machine = RECIPES[settings.recipe], corpus.normal.group_by_machine()
    classes, descriptions, class_count = np.zeros(len(corpus.normal), int), {}, 0
    for machine, indices in indices_by_machine.items():
        clips = corpus.normal.select_clips(indices)
        if recipe.labels != "machine" and _has_attributes(clips, settings):
            clip_labels, method = [f"{clip.target} {clip.attribute}" for clip in clips.info], "attributes"
        elif recipe.labels == "pseudo":
            is_only_machine = len(indices_by_machine) == 1
            clip_labels, method = _cluster_clips(corpus, machine, clips, settings, extractor, is_only_machine)
        else:
            clip_labels, method = [""] * len(indices), "the machine label"
        unique_labels, label_indices = np.unique(clip_labels, return_inverse=True)
        classes[indices] = class_count + label_indices
        class_count += len(unique_labels)
        description = f"{len(indices)} clips in {len(unique_labels)} classes, by {method}"
        descriptions[machine or "the machine"] = description
    if class_count < 2:
        raise EdgeAsdError(
            f"Clustering the teacher's features gave {class_count} class, but training needs at least 2. "
            "Check that the clips are not copies of one recording."
        )
    return ClassLabels(classes, descriptions)


def _has_attributes(clips: ClipDataset, settings: DistillationSettings) -> bool:
    return not settings.ignore_attributes and len({clip.attribute for clip in clips.info}) > 1


def _select_nrft_reference(corpus: Corpus, machine: str) -> tuple[str, ClipDataset] | None:
    """Return the NRFT method and its reference clips, or None if there are too few."""
    for method, dataset in (("PCA", corpus.clean), ("GEVD", corpus.noise)):
        if len(clips := dataset.select_machine(machine)) >= MIN_REFERENCE_CLIPS:
            return method, clips.select_clips(select_evenly(len(clips), MAX_REFERENCE_CLIPS))
    return None


def _cluster_clips(
    corpus: Corpus,
    machine: str,
    clips: ClipDataset,
    settings: DistillationSettings,
    extractor: FeatureExtractor,
    is_only_machine: bool,
) -> tuple[list[str], str]:
    """Return the cluster label of each clip, and a description of the method."""
    recipe, method = RECIPES[settings.recipe], "k-means"
    views = extractor.extract_views(clips, f"Teacher on {machine or 'the recordings'}")
    features = concatenate_views(views, reference_views=views)
    if not np.isfinite(features).all():
        raise EdgeAsdError(
            f"Features of {machine or 'the recordings'} contain NaN or inf "
            f"(--teacher {settings.teacher or 'embedded'}). Check that the checkpoint is not corrupt."
        )
    if recipe.nrft != "never" and len(clips) > 1 and (reference := _select_nrft_reference(corpus, machine)):
        nrft_method, reference_clips = reference
        reference_features = concatenate_views(
            extractor.extract_views(reference_clips, "Teacher on the reference"), reference_views=views
        )
        if nrft_method == "PCA":
            projection = nrft.fit_pca(reference_features, settings.nrft_dimensions)
        else:
            projection = nrft.fit_gevd(features, reference_features, settings.nrft_dimensions)
        features, method = features @ projection, f"k-means after {nrft_method}"
    # The noise-aware paper clusters the source domain, and makes the target domain one additional class.
    clustered_mask = np.array([recipe.network != "tokens" or not clip.target for clip in clips.info])
    cluster_ids = np.full(len(clips), -1)
    if clustered_mask.any():
        cluster_count = compute_cluster_count(
            int(clustered_mask.sum()), settings.cluster_percent, is_only_machine
        )
        kmeans = KMeans(cluster_count, n_init=10, random_state=settings.seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # Duplicate clips leave clusters empty.
            cluster_ids[clustered_mask] = kmeans.fit_predict(features[clustered_mask])
    return cluster_ids.astype(str).tolist(), method
