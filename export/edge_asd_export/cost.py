"""Measures a model's CPU time and memory on one core, in a subprocess that loads only the runtime."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from edge_asd.audio import RATE_HZ

_MIN_TIMED_HOPS = 5
_MIN_TIMED_CPU_S = 0.5


@dataclass(frozen=True)
class RuntimeCost:
    """cpu_ms: per second of 16 kHz audio. memory_mb: the peak resident set size of the process."""

    cpu_ms: float
    memory_mb: float


def measure_cost(model_directory: Path, bank_bytes: bytes, audio: np.ndarray) -> RuntimeCost:
    """Stream `audio`, of shape (samples, channels), in a loop through the model and its serialised bank."""
    with TemporaryDirectory() as input_directory:
        Path(input_directory, "bank").write_bytes(bank_bytes)
        np.save(Path(input_directory, "audio.npy"), audio)
        return measure_in_subprocess("-m", __name__, model_directory, input_directory)


def measure_in_subprocess(*arguments: str | Path) -> RuntimeCost:
    """Run single-threaded Python with `arguments`, which must name a program that calls `print_cost`."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, check=True)
    return RuntimeCost(**json.loads(result.stdout))


def print_cost(process_hop: Callable[[], object], warmup_hops: int, period_hops: int = 1) -> None:
    """Print the `RuntimeCost` of `process_hop`, which processes one second of audio, as JSON.

    period_hops: the period of its workload. Only whole periods are timed.
    """
    for _ in range(warmup_hops):
        process_hop()
    hop_count, start_s = 0, time.process_time()
    while (elapsed_s := time.process_time() - start_s) < _MIN_TIMED_CPU_S or hop_count < _MIN_TIMED_HOPS:
        for _ in range(period_hops):
            process_hop()
        hop_count += period_hops
    # getrusage would report the peak that this process inherits from its parent.
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps(asdict(RuntimeCost(1000 * elapsed_s / hop_count, int(peak_kib) * 1.024e-3))))


def _print_detector_cost(model_directory: Path, input_directory: Path) -> None:
    # Deferred, so that ONNX Runtime is not counted in the memory of other programs that call `print_cost`.
    from edge_asd.detector import Detector
    from edge_asd.models.loader import load_model
    from edge_asd.scoring.bank import Bank

    model, audio = load_model(model_directory, backend="cpu"), np.load(input_directory / "audio.npy")
    detector = Detector(model, Bank.from_bytes((input_directory / "bank").read_bytes()))
    hops = cycle(np.resize(audio, (max(1, len(audio) // RATE_HZ), RATE_HZ, audio.shape[1])))
    print_cost(
        lambda: detector.push_block(next(hops)),
        int(model.window_s) + 2,
        model.manifest.hop_samples // RATE_HZ,
    )


if __name__ == "__main__":
    _print_detector_cost(*map(Path, sys.argv[1:]))
