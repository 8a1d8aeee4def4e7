"""Ranks models by detection accuracy on the user's recordings, and by runtime cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.detector import score_clip
from edge_asd.errors import EdgeAsdError
from edge_asd.evaluation.metrics import compute_auc, compute_pauc
from edge_asd.evaluation.naming import Role, count_training_clips
from edge_asd.models.base import Model
from edge_asd.models.loader import load_model
from edge_asd.scoring.fitting.bank import MIN_CLIP_COUNT
from edge_asd.utils.parallel import parallel_map
from edge_asd.utils.progress import print_status, report_step_progress
from edge_asd_export.corpus import ClipDataset, Corpus, load_corpus, select_evenly
from edge_asd_export.cost import measure_cost
from edge_asd_export.packaging import get_model_size_mb
from edge_asd_export.validation import add_synthetic_faults, fit_clip_bank

SYNTHETIC_LEVELS_DB = (-25, -20, -15, -10, -5)
_MAX_SYNTHETIC_FAULTS = 60
_ROLES: tuple[Role, ...] = ("normal", "test", "fault")
_BOOTSTRAP_COUNT = 1000
# A bootstrap of fewer clips understates the uncertainty, down to an interval of zero width.
_MIN_VERDICT_CLIPS = 10

ClipScores = list[tuple[np.ndarray, np.ndarray]]
"""For each machine, the scores of its normal clips and of its faults."""


@dataclass(frozen=True)
class EvaluationSplit:
    """One machine's clips: `bank_clips` to fit a bank to, and the others to score."""

    bank_clips: ClipDataset
    normal_clips: ClipDataset
    fault_clips: Sequence[np.ndarray]


@dataclass(frozen=True)
class ModelResult:
    """One model's accuracy and cost. The field names are those of `--json`.

    auc, pauc: in percent, averaged over the machines.
    heard: whether some of the scored normal clips were in the model's training set.
    auc_gain, auc_gain_interval: `auc` less the first model's, and its 95 % confidence interval.
    verdict: "better" or "worse" than the first model if that interval excludes 0, else "inconclusive".
        None for the first model.
    """

    model: str
    precision: str
    auc: float
    pauc: float
    auc_by_machine: dict[str, float]
    cpu_ms: float
    memory_mb: float
    size_mb: float
    heard: bool
    auc_gain: float = 0.0
    auc_gain_interval: tuple[float, float] = (0.0, 0.0)
    verdict: Literal["better", "worse", "inconclusive"] | None = None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `rows` is sorted by descending AUC, then by ascending CPU time."""

    rows: list[ModelResult]
    normal_clips: int
    fault_clips: int
    synthetic_faults: bool
    problems: list[str]


def compare_models(recordings: Path, model_directories: Mapping[str, Path]) -> Comparison:
    """The first of `model_directories` is the reference for the other models' verdicts."""
    models = {name: load_model(directory, backend="cpu") for name, directory in model_directories.items()}
    window_s = max(model.manifest.window_samples for model in models.values()) / RATE_HZ
    with TemporaryDirectory() as work_directory:
        corpus = load_corpus(recordings, Path(work_directory), window_s, None, roles=_ROLES)
        splits = _split_corpus(corpus)
        with report_step_progress("Comparing", len(models)) as update_progress:
            results: list[ModelResult] = []
            all_scores = []
            for name, model in models.items():
                result, scores = _evaluate_model(name, model, splits)
                all_scores.append(scores)
                results.append(add_verdict(result, scores, all_scores[0]) if results else result)
                update_progress(len(results))
    return Comparison(
        rows=sorted(results, key=lambda result: (-round(result.auc, 1), result.cpu_ms)),
        normal_clips=sum(len(split.normal_clips) for split in splits.values()),
        fault_clips=sum(len(split.fault_clips) for split in splits.values()),
        synthetic_faults=not len(corpus.fault),
        problems=corpus.problems,
    )


def _split_corpus(corpus: Corpus) -> dict[str, EvaluationSplit]:
    splits = {}
    for machine, indices in corpus.normal.group_by_machine().items():
        bank_clips, normal_clips = corpus.normal.select_clips(indices), corpus.test.select_machine(machine)
        if not len(normal_clips):
            bank_size = count_training_clips(len(indices))
            bank_clips, normal_clips = bank_clips[:bank_size], bank_clips[bank_size:]
        fault_clips: Sequence[np.ndarray] = corpus.fault.select_machine(machine)
        if not len(corpus.fault):
            base_indices = select_evenly(len(normal_clips), _MAX_SYNTHETIC_FAULTS // 2)
            base_clips = [normal_clips[index] for index in base_indices]
            fault_clips = add_synthetic_faults(base_clips * 2, SYNTHETIC_LEVELS_DB)
        if len(bank_clips) >= MIN_CLIP_COUNT and len(fault_clips):
            splits[machine] = EvaluationSplit(bank_clips, normal_clips, fault_clips)
        else:
            print_status(
                f"Not compared: {machine}, which has {len(indices)} normal clips and "
                f"{len(fault_clips)} faults."
            )
    if not splits:
        raise EdgeAsdError(
            "No machine has both 10 normal clips and a fault. Put each machine's clips in one directory."
        )
    return splits


def _evaluate_model(
    name: str, model: Model, splits: Mapping[str, EvaluationSplit]
) -> tuple[ModelResult, ClipScores]:
    auc_by_machine, paucs, scores = {}, [], []
    for machine, split in splits.items():
        bank = fit_clip_bank(model, split.bank_clips, [clip.target for clip in split.bank_clips.info])
        compute_score = partial(score_clip, model, bank)
        normal_scores = list(parallel_map(compute_score, split.normal_clips))
        fault_scores = list(parallel_map(compute_score, split.fault_clips))
        auc_by_machine[machine] = 100 * compute_auc(normal_scores, fault_scores)
        paucs.append(100 * compute_pauc(normal_scores, fault_scores))
        scores.append((np.array(normal_scores), np.array(fault_scores)))
    cost = measure_cost(model.directory, bank.to_bytes(), split.normal_clips[0])
    training_digests = model.manifest.provenance.get("recordings", {}).get("sample", "").split()
    scored_digests = {clip.digest for split in splits.values() for clip in split.normal_clips.info}
    result = ModelResult(
        model=name,
        precision=model.manifest.precision,
        auc=float(np.mean(list(auc_by_machine.values()))),
        pauc=float(np.mean(paucs)),
        auc_by_machine=auc_by_machine,
        cpu_ms=cost.cpu_ms,
        memory_mb=cost.memory_mb,
        size_mb=get_model_size_mb(model),
        heard=not scored_digests.isdisjoint(training_digests),
    )
    return result, scores


def add_verdict(result: ModelResult, scores: ClipScores, reference_scores: ClipScores) -> ModelResult:
    """Compare two models' mean AUC by a paired bootstrap, which resamples the same clips for both."""
    rng, gains, resampled_gains = np.random.default_rng(0), [], []
    for machine_scores, machine_reference_scores in zip(scores, reference_scores, strict=True):
        wins, reference_wins = (
            np.sign(fault - normal[:, None]) / 2
            for normal, fault in (machine_scores, machine_reference_scores)
        )
        pair_gains = 100 * (wins - reference_wins)
        normal_weights, fault_weights = (
            rng.multinomial(count, np.full(count, 1 / count), _BOOTSTRAP_COUNT) / count
            for count in pair_gains.shape
        )
        gains.append(pair_gains.mean())
        resampled_gains.append((normal_weights @ pair_gains * fault_weights).sum(axis=1))
    low, high = np.quantile(np.mean(resampled_gains, axis=0), [0.025, 0.975]).tolist()
    clip_count = min(sum(map(len, group)) for group in zip(*scores, strict=True))
    result = replace(result, auc_gain=float(np.mean(gains)), auc_gain_interval=(low, high))
    if clip_count < _MIN_VERDICT_CLIPS or low <= 0 <= high:
        return replace(result, verdict="inconclusive")
    return replace(result, verdict="better" if low > 0 else "worse")
