"""Fits a bank to its references."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.models.base import Model
from edge_asd.models.features import WindowFeatures
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.fitting.baseline import BaselineFitter
from edge_asd.scoring.fitting.features import extract_reference_features
from edge_asd.scoring.fitting.outliers import (
    OutlierInterval,
    compute_outlier_mask,
    find_outliers,
    remove_transitions,
)
from edge_asd.scoring.fitting.sampling import ReferenceWindows, WindowSampler
from edge_asd.scoring.fitting.scorer import fit_scorer
from edge_asd.scoring.fitting.segments import find_segments
from edge_asd.scoring.fitting.statistics import (
    compute_coverage,
    compute_outlier_limit,
    measure_approved_events,
)
from edge_asd.scoring.fitting.timeline import CalibrationTimeline
from edge_asd.scoring.known_faults import FaultClassifier, compute_fault_shifts
from edge_asd.scoring.references import Reference
from edge_asd.scoring.scorer import Scorer
from edge_asd.scoring.stop_detection import StopDetector
from edge_asd.utils.parallel import get_core_count, parallel_map

MIN_NORMAL_S = 60
MIN_CLIP_COUNT = 8
DEFAULT_FAULT_LABEL = "fault"
# Machine audio is autocorrelated: closer windows bias the threshold low even if they do not overlap.
_GUARD_S = 60
_MAX_CLIP_ENTRIES = 1200  # Allows one entry for every clip of a DCASE section.


def fit_bank(
    model: Model, references: Sequence[Reference], on_progress: Callable[[float], None] | None = None
) -> Bank:
    """Ignores recordings shorter than a window. `on_progress` receives each block's duration in seconds."""
    samplers = [WindowSampler(model.max_entries) for _ in range(model.manifest.channels)]
    approved_samplers = [WindowSampler(model.max_entries // 4) for _ in samplers]
    spectra: dict[str, list[np.ndarray]] = {"normal": [], "noise": []}
    durations_s, has_windows = np.zeros(len(references)), np.zeros(len(references), bool)
    lengths_s, duplicate_flags = np.zeros(len(references)), {}
    channels, repeated_s, excluded_s = 2, 0.0, 0.0
    baseline_fitter = BaselineFitter()
    selected = [(index, reference) for index, reference in enumerate(references) if reference.kind in spectra]
    for block in extract_reference_features(model, selected):
        reference = references[block.reference_index]
        durations_s[block.reference_index] += block.duration_s - block.repeated_s - block.excluded_s
        lengths_s[block.reference_index] += block.duration_s
        duplicate_flags[block.reference_index] = block.duplicate_flags
        excluded_s += block.excluded_s
        repeated_s += block.repeated_s
        has_windows[block.reference_index] |= len(block.spectra) > 0
        spectra[reference.kind].append(block.spectra)
        baseline_fitter.push_block(reference, block.audio)
        if reference.kind == "normal":
            channels = min(channels, block.channels)
            destinations = approved_samplers if reference.approved else samplers
            for sampler, windows in zip(destinations, block.windows, strict=False):
                sampler.add_windows(windows)
        if on_progress:
            on_progress(block.duration_s)
    durations_s *= has_windows
    is_calibration = [reference.kind == "normal" and not reference.approved for reference in references]
    normal_s = float(durations_s[is_calibration].sum())
    # Short bursts between digital silence add to `normal_s`, but produce no windows.
    usable_s = min(normal_s, len(samplers[0].get_uniform_sample()) * model.window_s)
    _validate_duration(model, usable_s, repeated_s)

    # A short recording may be the only one of its mode, so its windows must be able to match each other.
    guard_s = np.maximum(model.window_s, np.minimum(_GUARD_S, (durations_s - model.window_s) / 4))
    names = [reference.name for reference in references]
    coreset, sample = samplers[:channels][-1].select_coreset(), samplers[:channels][-1].get_uniform_sample()
    sampler_pairs = list(zip(samplers, approved_samplers, strict=True))[:channels]
    fit_channel = partial(_fit_channel_scorer, model, references, guard_s, normal_s)
    scorer, sample_scores = fit_channel(*sampler_pairs[-1], [])
    timeline = CalibrationTimeline(
        model,
        Bank(model.fingerprint, len(sampler_pairs), names, [scorer], None, {"normal_s": normal_s}),
        references,
        lengths_s * is_calibration * has_windows,
        duplicate_flags,
        ReferenceWindows.concatenate([sample, coreset]),
        samplers[0].is_complete,
    )
    outliers = find_outliers(timeline, coreset)
    segments = find_segments(timeline, compute_outlier_mask(timeline.windows, outliers, model.window_s))
    outliers = remove_transitions(timeline, outliers, segments)
    if any(outlier.is_excluded for outlier in outliers):
        scorer, sample_scores = fit_channel(*sampler_pairs[-1], outliers)
    scorers = [*(fit_channel(*pair, outliers)[0] for pair in sampler_pairs[:-1]), scorer]

    running, background = (np.concatenate(parts) if parts else np.empty(0) for parts in spectra.values())
    mode_durations_s: dict[str, float] = defaultdict(float)
    for reference, duration_s in zip(references, durations_s, strict=True):
        if reference.kind == "normal" and reference.label:
            mode_durations_s[reference.label] += duration_s
    stop_detector = StopDetector.fit(running, background) if len(background) else None
    bank = Bank(model.fingerprint, channels, names, scorers, stop_detector, {"normal_s": normal_s})

    def describe_span(index: int, start_s: float, end_s: float) -> dict[str, Any]:
        return {"reference": names[index], "start_s": start_s, "end_s": end_s}

    bank.summary.update(
        noise_s=float(durations_s[[reference.kind == "noise" for reference in references]].sum()),
        repeated_s=repeated_s,
        excluded_s=excluded_s,
        entries=len(scorer.origins),
        modes=dict(mode_durations_s),
        outliers=[
            describe_span(outlier.reference_index, outlier.start_s, outlier.end_s)
            | {"excluded": outlier.is_excluded}
            for outlier in outliers
        ],
        segments=[[describe_span(*span) for span in timeline.split_span(*segment)] for segment in segments],
        approved=measure_approved_events(bank, sampler_pairs[-1][1].get_uniform_sample(), model.window_s),
        coverage=compute_coverage(scorers[-1], sample, normal_s),
        held_out=bank.compute_threshold().normalize_scores(sample_scores).round(3).tolist(),
    )
    return fit_known_faults(model, replace(bank, baseline=baseline_fitter.build_baseline()), references)


def _fit_channel_scorer(
    model: Model,
    references: Sequence[Reference],
    guard_s: np.ndarray,
    normal_s: float,
    sampler: WindowSampler,
    approved_sampler: WindowSampler,
    outliers: list[OutlierInterval],
) -> tuple[Scorer, np.ndarray]:
    """Return `fit_scorer` for one channel count. Outliers stay in the sample, as frequent ones are noise."""
    approved = approved_sampler.select_coreset()
    coreset = sampler.select_coreset(model.max_entries - len(approved))
    inliers = coreset[~compute_outlier_mask(coreset, outliers, model.window_s)]
    entries, sample = ReferenceWindows.concatenate([inliers, approved]), sampler.get_uniform_sample()
    scorer, sample_scores = fit_scorer(model.manifest, entries, sample, guard_s, references, normal_s)
    is_inlier = scorer.held_out_scores[0] <= compute_outlier_limit(scorer.held_out_scores[0])
    return replace(scorer, held_out_scores=scorer.held_out_scores[:, is_inlier]), sample_scores


def _validate_duration(model: Model, normal_s: float, repeated_s: float) -> None:
    if round(normal_s) < (min_s := max(MIN_NORMAL_S, 6 * model.window_s)):
        detail = f" ({repeated_s:.0f} s more are silence, or copies or loops of it)" if repeated_s else ""
        raise EdgeAsdError(
            f"Too little audio: {normal_s:.0f} s of normal audio in recordings of {model.window_s:g} s or "
            f"more{detail}, and a bank needs {min_s:.0f} s. Record ten minutes or more."
        )


def fit_clips(model: Model, references: Sequence[Reference]) -> Bank:
    """Fit a bank for `score_clip` to normal clips of any length, holding out one whole clip at a time.

    The references must be serializable by cloudpickle, as worker processes may read them.
    """
    references = [reference for reference in references if reference.kind == "normal"]
    _validate_clip_count(len(references), "normal clips")
    max_entries = max(model.max_entries, min(len(references), _MAX_CLIP_ENTRIES))
    channels = min(_read_channel_count(references[0]), 2)
    sampler = WindowSampler(max_entries)
    extract_coreset = partial(_extract_clip_coreset, model, references, channels, max_entries)
    # A copy of a clip would be at distance 0 from it, which makes the local scale 0.
    digests = set()
    for digest, windows in parallel_map(
        extract_coreset, range(len(references)), get_core_count(model.backend)
    ):
        if digest not in digests:
            digests.add(digest)
            sampler.add_windows(windows)
    _validate_clip_count(len(digests), "distinct normal clips")
    guard_s = np.full(len(references), np.inf)
    entries, sample = sampler.select_coreset(), sampler.get_uniform_sample()
    scorer, _ = fit_scorer(model.manifest, entries, sample, guard_s, references, span_s=np.inf)
    names = [reference.name for reference in references]
    return Bank(model.fingerprint, channels, names, [scorer], None, {"normal_s": len(names) * model.window_s})


def _validate_clip_count(count: int, description: str) -> None:
    if count < MIN_CLIP_COUNT:
        raise EdgeAsdError(f"Too little audio: {count} {description}, and a bank needs {MIN_CLIP_COUNT}.")


def _extract_clip_coreset(
    model: Model, references: Sequence[Reference], channels: int, max_entries: int, index: int
) -> tuple[bytes, ReferenceWindows]:
    """Return the digest of a clip's samples, and its windows."""
    digest = hashlib.sha256()

    def read_blocks() -> Iterator[np.ndarray]:
        for block in references[index].blocks():
            if min(block.shape[1], 2) != channels:
                raise InputError(
                    f"{references[index].name}: its number of channels is {block.shape[1]}, "
                    f"expected {channels} as in {references[0].name}."
                )
            digest.update(block.tobytes())
            yield block[:, : model.manifest.channels]

    sampler = WindowSampler(max_entries)
    for features in model.iter_features(read_blocks()):
        sampler.add_windows(ReferenceWindows.from_features(features, index))
    return digest.digest(), sampler.select_coreset()


def fit_known_faults(model: Model, bank: Bank, references: Sequence[Reference]) -> Bank:
    """Return a copy of `bank` whose known faults are exactly those in `references`.

    This takes seconds, as the normal audio is not processed again. A model with a direct scorer has no
    features to fit a classifier to, and is adapted on the workstation instead.
    """
    references = [reference for reference in references if reference.kind in ("fault", "peer")]
    labels = sorted({_get_fault_label(reference) for reference in references if reference.kind == "fault"})
    classifiers = []
    for channel_count, scorer in enumerate(bank.scorers if labels else [], 1):
        if scorer.index:
            channels = bank.channels if scorer is bank.scorers[-1] else channel_count
            examples = {}
            for label in labels:
                labelled = [reference for reference in references if _get_fault_label(reference) == label]
                examples[label] = _compute_mean_shift(model, bank, labelled, channels)
            classifiers.append(FaultClassifier.fit(scorer.index, scorer.origins, scorer.guard_s, examples))
    return replace(bank, fault_classifiers=classifiers, summary=bank.summary | {"faults": labels})


def _compute_mean_shift(
    model: Model, bank: Bank, references: Sequence[Reference], channels: int
) -> tuple[np.ndarray, float]:
    """Return the mean feature shift of one fault, and the number of independent windows in that mean."""
    # A single-channel recording must be compared with the single-channel scorer.
    channels = min(channels, model.manifest.channels, *map(_read_channel_count, references))
    peers = WindowFeatures.concatenate(
        [_sample_features(model, reference, channels) for reference in references if reference.kind == "peer"]
    )
    index, shifts, window_counts = bank.get_scorer(channels).index, [], []
    assert index is not None
    for reference in references:
        if reference.kind == "fault":
            features = _sample_features(model, reference, channels)
            shifts.append(compute_fault_shifts(index, features, peers).mean(axis=0))
            window_counts.append(1 + features.start_s[-1] / model.window_s)
    return np.average(shifts, axis=0, weights=window_counts), sum(window_counts)


def _sample_features(model: Model, reference: Reference, channels: int) -> WindowFeatures:
    sampler = WindowSampler(1)
    for features in model.iter_features(block[:, :channels] for block in reference.blocks()):
        sampler.add_windows(ReferenceWindows.from_features(features, 0))
    return sampler.get_uniform_sample().features


def _get_fault_label(reference: Reference) -> str:
    return reference.label or DEFAULT_FAULT_LABEL


def _read_channel_count(reference: Reference) -> int:
    return next(iter(reference.blocks())).shape[1]
