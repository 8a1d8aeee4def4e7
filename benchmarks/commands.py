"""Times the commands as users call them, on small and large inputs, on one core and on all.

    python -m benchmarks.commands [--large] [--only calibrate,score,evaluate,report,start] [--work DIR]

--large adds 10 hours of calibration, 10,000 files and 64 machines, and needs 15 GB of disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
import soxr

from edge_asd.audio import RATE_HZ, synthetic
from edge_asd.store.banks import BankStore
from edge_asd.utils.formatting import format_duration
from tests.fixtures.history import fill_history

# A process inherits its parent's peak memory, so a minimal launcher starts and measures the command.
_LAUNCHER = """
import json, os, resource, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-int(sys.argv[1]):])
start_s = time.perf_counter()
status = subprocess.call([sys.executable, "-m", "edge_asd", *sys.argv[2:]], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
cpu_s = usage.ru_utime + usage.ru_stime
print(json.dumps([status, time.perf_counter() - start_s, cpu_s, usage.ru_maxrss / 1e3]))
"""
_CORE_COUNT = len(os.sched_getaffinity(0))
_NOT_RUNNING_EXIT_CODE = 3
_MAX_SINGLE_CORE_RUN_S = 60  # Longer runs are not repeated on one core.

# A title, and a function that prepares one run and returns its arguments.
Case = tuple[str, Callable[[], list[object]]]


def measure_command(arguments: list[object], core_count: int = _CORE_COUNT) -> list[float]:
    """Return wall seconds, CPU seconds, and the megabytes of the largest process."""
    command = [sys.executable, "-c", _LAUNCHER, str(core_count), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    status, *measurements = json.loads(process.stdout)
    if status not in (0, _NOT_RUNNING_EXIT_CODE):
        sys.exit(f"edge-asd {arguments[0]} failed:\n{process.stderr}")
    return measurements


@cache
def _generate_loops() -> tuple[np.ndarray, np.ndarray]:
    machine = synthetic.simulate_two_microphones(synthetic.Machine(3).generate_audio(60))
    return machine, np.random.default_rng(0).normal(0, 0.005, (1_000_003, 2)).astype(np.float32)


def get_segment(index: int) -> np.ndarray:
    """Return 10 s of an unbounded recording. Its two loops have coprime lengths, so no segment repeats."""
    sample_indices = np.arange(10 * RATE_HZ) + index * 10 * RATE_HZ
    machine, white_noise = _generate_loops()
    return machine[sample_indices % len(machine)] + white_noise[sample_indices % len(white_noise)]


def write_recording(
    path: Path, duration_s: int, rate_hz: int = RATE_HZ, first_segment: int = 0, channels: int = 2
) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with soundfile.SoundFile(path, "w", rate_hz, channels, "PCM_16") as file:
            for number in range(first_segment, first_segment + duration_s // 10):
                audio = get_segment(number)[:, :channels]
                file.write(audio if rate_hz == RATE_HZ else soxr.resample(audio, RATE_HZ, rate_hz))
    return path


def remove_directory(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    return directory


def get_calibrated_state(work_directory: Path, duration_s: int = 600) -> Path:
    state = work_directory / f"state-{duration_s}"
    if not BankStore(state, "machine").list_version_numbers():
        measure_command(
            [
                "calibrate",
                "normal",
                write_recording(work_directory / f"{duration_s}.wav", duration_s),
                "--state",
                state,
            ]
        )
    return state


def generate_calibrate_cases(work_directory: Path, large: bool) -> Iterator[Case]:
    clip = write_recording(work_directory / "clip.wav", 10, first_segment=5000)
    export = work_directory / "bank.zip"

    def generate_cases(duration_s: int) -> Iterator[Case]:
        size, state = format_duration(duration_s), work_directory / f"state-{duration_s}"
        audio = write_recording(work_directory / f"{duration_s}.wav", duration_s)
        yield (
            f"`calibrate normal`, {size}",
            lambda: ["calibrate", "normal", audio, "--state", remove_directory(state)],
        )
        if duration_s not in (600, 36_000):
            return
        yield f"First score, bank of {size}", lambda: ["score", clip, "--json", "--state", state]
        yield f"`bank list`, {size}", lambda: ["bank", "list", "--state", state]
        yield (
            f"`bank export`, {size}",
            lambda: export.unlink(True) or ["bank", "export", export, "--state", state],
        )
        if duration_s == 600:
            yield (
                f"`bank import`, {size}",
                lambda: ["bank", "import", export, "--state", remove_directory(work_directory / "new")],
            )

    for duration_s in (60, 600, 3600, 36_000)[: 4 if large else 2]:
        yield from generate_cases(duration_s)


def generate_score_cases(work_directory: Path, large: bool) -> Iterator[Case]:
    def make_case(title: str, path: Path) -> Case:
        return f"`score --json`, {title}", lambda: [
            "score",
            path,
            "--json",
            "--state",
            get_calibrated_state(work_directory),
        ]

    for count in (10, 1000, 10_000) if large else (10, 100):
        directory = remove_directory(work_directory / "files")
        directory.mkdir()
        for number in range(count):
            clip = write_recording(
                work_directory / f"clips/{number % 100}.wav", 10, first_segment=5000 + number % 100
            )
            (directory / f"{number}.wav").hardlink_to(clip)
        yield make_case(f"{count:,} files of 10 s", directory)
    duration_s = 3600 if large else 600
    long_path = write_recording(work_directory / f"48k-{duration_s}.wav", duration_s, 48_000)
    yield make_case(f"one file of {format_duration(duration_s)} at 48 kHz", long_path)


def generate_evaluate_cases(work_directory: Path, large: bool) -> Iterator[Case]:
    for count in (16, 1000, 10_000) if large else (16, 100):
        root = work_directory / f"clips-{count}"
        for number in range(count):
            name = ("train/normal", "test/normal", "train/normal", "test/anomaly")[number % 4]
            write_recording(root / f"fan/{name}_{number}.wav", 10, first_segment=number, channels=1)
        arguments: list[object] = ["evaluate", root, "--out", work_directory / "results"]
        yield f"`evaluate`, {count:,} mono clips, half to train", arguments.copy


def generate_report_cases(work_directory: Path, large: bool) -> Iterator[Case]:
    sizes = [(1, 1, 1, 1), (90, 1, 60, 20), (90, 16, 60, 12), (90, 64, 60, 3)]
    for days, machine_count, event_count, clip_count in sizes[: 4 if large else 2]:
        state = remove_directory(work_directory / "history")
        for name in map(str, range(machine_count)):
            shutil.copytree(
                get_calibrated_state(work_directory) / "banks/machine",
                state / "banks" / name,
                copy_function=os.link,
            )
            nearest = BankStore(state, name).read_current_version().recordings[0].id, 20
            fill_history(
                state, name, time.time(), days, event_count, clip_count, get_segment(5000), nearest=nearest
            )
        title = (
            f"`report`, {machine_count} x {days} d, {machine_count * event_count:,} events, "
            f"{machine_count * clip_count} with clips"
        )
        arguments: list[object] = ["report", "--state", state, "--out", work_directory / "report.html"]
        yield title, arguments.copy


def generate_start_cases(work_directory: Path, large: bool) -> Iterator[Case]:
    clip = write_recording(work_directory / "clip.wav", 10, first_segment=5000)
    state = get_calibrated_state(work_directory)
    yield "`--help`", lambda: ["--help"]
    yield "`status`", lambda: ["status", "--state", state]
    yield "`run --input`, start to first score and exit", lambda: ["run", "--input", clip, "--state", state]
    yield "`demo`, without its 5 s of animation", lambda: ["demo"]


CASE_GENERATORS = {
    "calibrate": generate_calibrate_cases,
    "score": generate_score_cases,
    "evaluate": generate_evaluate_cases,
    "report": generate_report_cases,
    "start": generate_start_cases,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(CASE_GENERATORS))
    parser.add_argument("--work", type=Path, help="keep the inputs here, for the next run")
    arguments = parser.parse_args()
    os.environ.pop("EDGE_ASD_CONFIG", None)
    print(f"| Command | CPU (s) | On 1 core (s) | On {_CORE_COUNT} cores (s) | Memory (MB) |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.only:
            for title, prepare_run in CASE_GENERATORS[name](
                arguments.work or Path(temporary_directory), arguments.large
            ):
                all_cores_s, cpu_s, megabytes = measure_command(prepare_run())
                one_core = (
                    f"{measure_command(prepare_run(), 1)[0]:.1f}" if cpu_s < _MAX_SINGLE_CORE_RUN_S else "-"
                )
                print(
                    f"| {title} | {cpu_s:.1f} | {one_core} | {all_cores_s:.1f} | {megabytes:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
