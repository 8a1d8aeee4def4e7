"""The official DCASE score, CPU and memory of the baseline, the embedded model and the Dis-single students.

    python benchmarks/students.py ROOT [--seeds 1] [--steps N] [--keep DIR]

ROOT holds <machine>/train and <machine>/test of DCASE task 2 (2022 or later), with attributes and labels in
the file names. Each student trains on the training clips of all machines, with the first paper's settings.
The fused model is the pseudo-label student beside the embedded views. Training 2,000 clips needs a GPU, or
about half an hour of CPU per student. With --keep, an interrupted run resumes.
"""

# Imports that load torch or ONNX Runtime are deferred, so that they do not count towards a memory figure.

import argparse
import json
import sys
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import baseline
import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import read
from edge_asd_export import cost

BASELINE_STEPS = 10_000
SYSTEM_TITLES = {
    "baseline": "DCASE baseline autoencoder",
    "embedded": "Embedded model",
    "dis-single-machine": "Dis-single, machine labels",
    "dis-single-pl": "Dis-single, pseudo-labels",
    "dis-single-gt": "Dis-single, attributes",
    "fused": "Fused: embedded and pseudo-labels",
}


@dataclass(frozen=True)
class Run:
    root: Path
    work_directory: Path
    system: str
    seed: int
    steps: int | None

    def get_path(self, suffix: str = "") -> Path:
        return self.work_directory / f"{self.system}-{self.seed}{suffix}"

    def get_model_directory(self) -> Path:
        from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY

        return EMBEDDED_MODEL_DIRECTORY if self.system == "embedded" else self.get_path()


def train_student(run: Run) -> None:
    from edge_asd_export.distillation.pipeline import run_distillation
    from edge_asd_export.distillation.recipes import DistillationSettings

    is_fused = run.system == "fused"
    recipe = "dis-single-pl" if is_fused else run.system
    settings = DistillationSettings(
        recipe, ignore_attributes=recipe != "dis-single-gt", steps=run.steps, seed=run.seed, fuse=is_fused
    )
    run_distillation(run.root, run.get_path(), settings)


def score_baseline(run: Run, section: Any) -> Any:
    from edge_asd.evaluation.clips import SectionResult

    clips = [read(clip.path, 1) for clip in section.train]
    autoencoder = baseline.train_baseline(clips, run.steps or BASELINE_STEPS, run.seed)
    test_clips = [clip for clips in section.tests.values() for clip in clips]
    return SectionResult(section, {clip: autoencoder.score_clip(read(clip.path, 1)) for clip in test_clips})


def evaluate_run(run: Run) -> dict[str, float]:
    """Return the official score of all sections, and of each one. The result is cached in a file."""
    from edge_asd.evaluation.clips import evaluate_sections
    from edge_asd.evaluation.layout import find_sections
    from edge_asd.evaluation.summary import summarize_results
    from edge_asd.models.loader import load_model

    if not (result_path := run.get_path(".json")).exists():
        sections = find_sections(run.root)
        with run.get_path(".log").open("a") as log, redirect_stderr(log):
            if run.system == "baseline":
                results = [score_baseline(run, section) for section in sections]
            else:
                if not run.get_model_directory().exists():
                    train_student(run)
                results = list(
                    evaluate_sections(load_model(run.get_model_directory(), backend="cpu"), sections)
                )
        scores = {"Official": summarize_results(results).official_score}
        scores |= {result.section.machine: summarize_results([result]).official_score for result in results}
        result_path.write_text(json.dumps(scores))
        print(f"Done: {run.system}, seed {run.seed}: {scores}", file=sys.stderr, flush=True)
    return json.loads(result_path.read_text())


def measure_run_cost(run: Run) -> cost.RuntimeCost:
    """The bank holds the first section's training clips."""
    from edge_asd.evaluation.layout import find_sections
    from edge_asd.models.loader import load_model
    from edge_asd_export.validation import fit_clip_bank

    if run.system == "baseline":
        return cost.measure_in_subprocess(__file__, "--baseline-cost")
    clips = [read(clip.path, 1) for clip in find_sections(run.root)[0].train]
    bank = fit_clip_bank(load_model(run.get_model_directory(), backend="cpu"), clips)
    return cost.measure_cost(run.get_model_directory(), bank.to_bytes(), clips[0])


def print_table(scores: dict[str, list[dict[str, float]]], costs: dict[str, cost.RuntimeCost]) -> None:
    official, *machines = scores["embedded"][0]
    header = ["Model", official, "Range over seeds", *machines, "CPU ms/s", "Memory MB"]
    print(f"| {' | '.join(header)} |\n" + "|---" * len(header) + "|")
    for system, title in SYSTEM_TITLES.items():
        values = 100 * np.array([list(seed_scores.values()) for seed_scores in scores[system]])
        cells = [f"{mean:.1f}" for mean in values.mean(axis=0)]
        cells.insert(1, f"{values[:, 0].min():.1f} to {values[:, 0].max():.1f}" if len(values) > 1 else "")
        cells += [f"{costs[system].cpu_ms:.1f}", f"{costs[system].memory_mb:.0f}"]
        print(f"| {title} |", " | ".join(cells), "|")


def main() -> None:
    from edge_asd.utils.parallel import parallel_map

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds of each student")
    parser.add_argument("--steps", type=int, help="training steps of every model, for a smoke test")
    parser.add_argument("--keep", type=Path, help="keep the models and results in this directory")
    args = parser.parse_args()
    with TemporaryDirectory() as temp_directory:
        work_directory = args.keep or Path(temp_directory)
        work_directory.mkdir(exist_ok=True)
        runs = [
            Run(args.root, work_directory, system, seed, args.steps)
            for system in SYSTEM_TITLES
            for seed in range(1 if system in ("baseline", "embedded") else args.seeds)
        ]
        scores: dict[str, list[dict[str, float]]] = {system: [] for system in SYSTEM_TITLES}
        for run, run_scores in zip(runs, parallel_map(evaluate_run, runs), strict=True):
            scores[run.system].append(run_scores)
        print_table(scores, {run.system: measure_run_cost(run) for run in runs if run.seed == 0})


if __name__ == "__main__":
    if sys.argv[1:] == ["--baseline-cost"]:
        audio = np.random.default_rng(0).normal(0, 0.05, (10 * RATE_HZ, 1)).astype(np.float32)
        autoencoder = baseline.Baseline.create_random()
        cost.print_cost(lambda: autoencoder.score_clip(audio), 3)
    else:
        main()
