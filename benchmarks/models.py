"""Accuracy, CPU and memory of the embedded model, the students, the CVAE and the DCASE baseline.

    python benchmarks/models.py DATA [--folds 5] [--steps N] [--keep DIR]

DATA holds machines/<name>/{normal,anomaly}, stream/gear_{calibration,normal,fault}.flac and trainable/esc10.
Each fold holds out every fifth normal clip. The students and the CVAE train on the remaining normal clips of
all machines, excluding the gear. A bank, mixture or baseline autoencoder is then fitted for each machine.
A fold takes about 25 minutes of CPU. With --keep, an interrupted run resumes.
"""

# Imports that load torch or ONNX Runtime are deferred, so that they do not count towards a memory figure.

import argparse
import json
import multiprocessing
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import baseline
import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import find_audio, read
from edge_asd.evaluation.metrics import compute_auc
from edge_asd_export import cost

FOLD_COUNT, NOISE_CLIP_COUNT, WINDOW_SAMPLES = 5, 100, 10 * RATE_HZ
Clips = Sequence[np.ndarray]
Scorer = Callable[[np.ndarray], float]

STUDENT_RECIPES = ("dis-multi-pl", "dis-multi-nrft", "dis-multi-machine", "dis-single-pl")
SYSTEM_TITLES = {
    "embedded": "Embedded model",
    "teacher": "Teacher: clustering features, nearest neighbour",
    "dis-multi-machine": "Dis-multi, machine labels only",
    "dis-multi-pl": "Dis-multi, pseudo-labels",
    "torch": "... in PyTorch, before export",
    "fp16": "... in FP16",
    "int8": "... in INT8",
    "dis-multi-nrft": "Dis-multi, pseudo-labels after NRFT",
    "dis-single-pl": "Dis-single, pseudo-labels",
    "cvae": "CVAE, with a GMM for each machine",
    "baseline": "DCASE baseline autoencoder",
}


@dataclass(frozen=True)
class Fold:
    data_directory: Path
    work_directory: Path
    index: int
    steps: int | None

    def get_path(self, name: str) -> Path:
        return self.work_directory / f"{name}-{self.index}"

    def split_files(self, machine_directory: Path) -> tuple[list[Path], list[Path], list[Path]]:
        """Return the training files (also used for the bank), the held-out normal files and the anomalies."""
        normal = sorted((machine_directory / "normal").iterdir())
        held_out = normal[self.index :: FOLD_COUNT]
        training = [path for path in normal if path not in held_out]
        return training, held_out, find_audio([machine_directory / "anomaly"])

    def list_machines(self) -> list[Path]:
        return sorted((self.data_directory / "machines").iterdir())

    def load_training_clips(self) -> Clips:
        return [read(path, 1) for machine in self.list_machines() for path in self.split_files(machine)[0]]

    def load_gear_clips(self, split: str) -> Clips:
        audio = read(self.data_directory / f"stream/gear_{split}.flac", 1)
        return list(audio[: len(audio) // WINDOW_SAMPLES * WINDOW_SAMPLES].reshape(-1, WINDOW_SAMPLES, 1))

    def compute_aucs(self, fit_scorer: Callable[[Clips], Scorer]) -> dict[str, float]:
        """Return the AUC of each machine. The gear is fitted last, so its bank file remains."""
        aucs = {}
        for machine in (*self.list_machines(), None):
            if machine:
                splits = [[read(path, 1) for path in paths] for paths in self.split_files(machine)]
                training, normal, anomalous = splits
            else:
                training, normal, anomalous = map(self.load_gear_clips, ("calibration", "normal", "fault"))
            score = fit_scorer(training)
            auc = compute_auc([*map(score, normal)], [*map(score, anomalous)])
            aucs[machine.name if machine else "gear"] = auc
        return aucs


def train_student(fold: Fold, recipe: str) -> None:
    import torch

    from edge_asd.models.loader import load_model
    from edge_asd_export.corpus import load_corpus, select_evenly
    from edge_asd_export.distillation.pipeline import DistillationRun
    from edge_asd_export.distillation.recipes import DistillationSettings
    from edge_asd_export.packaging import package
    from edge_asd_export.sources import Source

    settings = DistillationSettings(recipe, ignore_attributes=True, steps=fold.steps, seed=fold.index)
    noise_paths = find_audio([fold.data_directory / "trainable/esc10"])
    noise_sources = [
        Source(noise_paths[index], "noise") for index in select_evenly(len(noise_paths), NOISE_CLIP_COUNT)
    ]
    with TemporaryDirectory(dir=fold.work_directory) as temp_directory:
        recordings = Path(temp_directory, "recordings")
        for machine in fold.list_machines():
            (recordings / machine.name).mkdir(parents=True)
            for path in fold.split_files(machine)[0]:
                (recordings / machine.name / path.name).symlink_to(path.resolve())
        corpus = load_corpus(recordings, Path(temp_directory), extra_sources=noise_sources)
        run = DistillationRun(corpus, load_model(), settings, Path(temp_directory))
        network, _ = run.train_member(settings)
        torch.save(network.state_dict(), fold.get_path(f"{recipe}-weights"))
        print(package([network], fold.get_path(recipe), corpus.normal, name=recipe).lines(), file=sys.stderr)


def load_dis_multi(weights_path: Path) -> Any:
    import torch

    from edge_asd_export import students

    network = students.build_dis_multi()
    network.load_state_dict(torch.load(weights_path))
    return network.eval()


def score_bank_model(fold: Fold, system: str) -> dict[str, float]:
    from edge_asd.detector import score_clip
    from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY, load_model
    from edge_asd_export import validation
    from edge_asd_export.packaging import repackage_model

    fp32_directory = fold.get_path("dis-multi-pl")
    if system in ("fp16", "int8"):
        report = repackage_model(fp32_directory, fold.get_path(system), fold.load_training_clips(), system)
        print(report.lines(), file=sys.stderr)
    directories = {"embedded": EMBEDDED_MODEL_DIRECTORY, "torch": fp32_directory}
    model = load_model(directories.get(system, fold.get_path(system)), backend="cpu")
    if system == "torch":
        model = validation.with_torch_backend(model, [load_dis_multi(fold.get_path("dis-multi-pl-weights"))])

    def fit_scorer(clips: Clips) -> Scorer:
        bank = validation.fit_clip_bank(model, clips)
        fold.get_path(f"{system}-bank").write_bytes(bank.to_bytes())
        return lambda audio: score_clip(model, bank, audio)

    return fold.compute_aucs(fit_scorer)


def score_teacher(fold: Fold, system: str) -> dict[str, float]:
    from edge_asd.models.loader import load_model
    from edge_asd_export.distillation.features import compute_clip_views, concatenate_views

    model = load_model()

    def fit_scorer(clips: Clips) -> Scorer:
        clip_views = [compute_clip_views(model, audio) for audio in clips]
        reference_views = {name: np.stack([views[name] for views in clip_views]) for name in clip_views[0]}
        references = concatenate_views(reference_views, reference_views)

        def compute_distance(audio: np.ndarray) -> float:
            query_views = {name: view[None] for name, view in compute_clip_views(model, audio).items()}
            query = concatenate_views(query_views, reference_views)
            return float(np.linalg.norm(references - query, axis=1).min())

        return compute_distance

    return fold.compute_aucs(fit_scorer)


def score_cvae(fold: Fold, system: str) -> dict[str, float]:
    from edge_asd.models.loader import load_model
    from edge_asd_export import validation
    from edge_asd_export.cvae.training import MIN_STEPS, fit_mixture, train_cvae
    from edge_asd_export.packaging import package

    network = train_cvae(fold.load_training_clips(), fold.index, fold.steps or MIN_STEPS)

    def fit_scorer(clips: Clips) -> Scorer:
        nonlocal network
        network = fit_mixture(network, clips, seed=fold.index)
        return lambda audio: float(network.score([audio], "cpu")[0])

    aucs = fold.compute_aucs(fit_scorer)
    if fold.index == 0:
        package([network], fold.get_path(system), clips := fold.load_gear_clips("calibration"), name=system)
        bank = validation.fit_clip_bank(load_model(fold.get_path(system), backend="cpu"), clips)
        fold.get_path(f"{system}-bank").write_bytes(bank.to_bytes())
    return aucs


def score_baseline(fold: Fold, system: str) -> dict[str, float]:
    return fold.compute_aucs(
        lambda clips: baseline.train_baseline(clips, fold.steps or 400, fold.index).score_clip
    )


def measure_system_cost(fold: Fold, system: str) -> cost.RuntimeCost | None:
    from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY

    if system == "teacher":
        return None
    if system in ("torch", "baseline"):
        return cost.measure_in_subprocess(
            __file__, "--hop-cost", system, fold.get_path("dis-multi-pl-weights")
        )
    model_directory = EMBEDDED_MODEL_DIRECTORY if system == "embedded" else fold.get_path(system)
    bank_bytes = fold.get_path(f"{system}-bank").read_bytes()
    return cost.measure_cost(model_directory, bank_bytes, fold.load_gear_clips("fault")[0])


def print_hop_cost(system: str, weights_path: str) -> None:
    """Measure a system that the daemon cannot run: one full window per hop, without a bank search."""
    audio = np.random.default_rng(0).normal(0, 0.05, (WINDOW_SAMPLES, 1)).astype(np.float32)
    if system == "baseline":
        detector = baseline.Baseline.create_random()
        cost.print_cost(lambda: detector.score_clip(audio), 3)
        return
    import torch

    network = load_dis_multi(Path(weights_path))
    with torch.inference_mode():
        cost.print_cost(lambda: network.forward_audio(torch.from_numpy(audio[None])), 3)


def run_cached(job: Callable[[Fold, str], Any], fold: Fold, system: str) -> Any:
    """Return the cached result of `job`, running it first, with stderr in a log file, if there is none."""
    result_path = fold.get_path(f"{system}-{job.__name__}")
    if not result_path.exists():
        if job is not score_bank_model or system not in STUDENT_RECIPES:
            shutil.rmtree(fold.get_path(system), ignore_errors=True)  # The export of an interrupted job.
        with fold.get_path(f"{system}-log").open("a") as log, redirect_stderr(log):
            result_path.write_text(json.dumps(job(fold, system)))
        print(f"Done: {job.__name__}, {system}, fold {fold.index}", file=sys.stderr, flush=True)
    return json.loads(result_path.read_text())


def print_table(aucs: dict[str, list[dict[str, float]]], costs: dict[str, cost.RuntimeCost | None]) -> None:
    """AUCs are averaged over folds, then over the machines of a type, then over types."""
    machines_by_type = defaultdict(list)
    for machine in aucs["embedded"][0]:
        machines_by_type[machine.rstrip("0123456789")].append(machine)
    del machines_by_type["gear"]
    header = ["Model", "Mean AUC", *machines_by_type, "Gear, worst fold", "CPU ms/s", "Memory MB"]
    print(f"| {' | '.join(header)} |\n" + "|---" * len(header) + "|")
    for system, title in SYSTEM_TITLES.items():
        type_means = [
            100 * np.mean([fold_aucs[machine] for fold_aucs in aucs[system] for machine in machines])
            for machines in machines_by_type.values()
        ]
        min_gear_auc = 100 * min(fold_aucs["gear"] for fold_aucs in aucs[system])
        cells = [f"{value:.1f}" for value in (np.mean(type_means), *type_means, min_gear_auc)]
        usage = costs[system]
        cells += [f"{usage.cpu_ms:.1f}", f"{usage.memory_mb:.0f}"] if usage else ["", ""]
        print(f"| {title} |", " | ".join(cells), "|")


def main() -> None:
    from edge_asd.utils.parallel import get_core_count

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--folds", type=int, default=FOLD_COUNT, choices=range(1, FOLD_COUNT + 1))
    parser.add_argument("--steps", type=int, help="training steps of every model, for a smoke test")
    parser.add_argument("--keep", type=Path, help="keep the models and results in this directory")
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with (
        TemporaryDirectory() as temp_directory,
        ProcessPoolExecutor(get_core_count(), multiprocessing.get_context("spawn")) as pool,
    ):
        work_directory = args.keep or Path(temp_directory)
        work_directory.mkdir(exist_ok=True)
        folds = [Fold(args.data, work_directory, index, args.steps) for index in range(args.folds)]

        def submit_folds(job: Callable[[Fold, str], Any], system: str) -> list[Any]:
            return [pool.submit(run_cached, job, fold, system) for fold in folds]

        training_futures = [submit_folds(train_student, STUDENT_RECIPES[0])]
        scoring_futures = {"cvae": submit_folds(score_cvae, "cvae")}
        training_futures += [submit_folds(train_student, recipe) for recipe in STUDENT_RECIPES[1:]]
        jobs = {"baseline": score_baseline, "teacher": score_teacher, "embedded": score_bank_model}
        scoring_futures |= {system: submit_folds(job, system) for system, job in jobs.items()}
        for recipe, futures in zip(STUDENT_RECIPES, training_futures, strict=True):
            for future in futures:
                future.result()
            systems = ("torch", "int8", "fp16", recipe) if recipe == STUDENT_RECIPES[0] else (recipe,)
            scoring_futures |= {system: submit_folds(score_bank_model, system) for system in systems}
        aucs = {
            system: [future.result() for future in futures] for system, futures in scoring_futures.items()
        }
        print_table(aucs, {system: measure_system_cost(folds[0], system) for system in SYSTEM_TITLES})


if __name__ == "__main__":
    if sys.argv[1:2] == ["--hop-cost"]:
        print_hop_cost(*sys.argv[2:])
    else:
        main()
