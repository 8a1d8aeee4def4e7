"""Latency and numerical error of each available backend, on full-size graphs with random weights.

    python -m benchmarks.backends --work DIR [--models dis-multi,beats] [--backends cpu_session,tensorrt]

The graphs are written to DIR once. Latencies cover only the graph and the copies to and from the GPU.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from edge_asd.audio.synthetic import Machine, simulate_two_microphones
from edge_asd.errors import EdgeAsdError
from edge_asd.models.backends.cuda import GPU_BATCH_SIZE
from edge_asd.models.backends.selection import Session, SessionInputs, generate_probe_audio, open_session
from edge_asd.utils.parallel import get_core_count
from edge_asd_export.graphs import export_network
from edge_asd_export.precision import convert_precision
from edge_asd_export.students import build_dis_multi
from edge_asd_export.teachers.noise_aware import NoiseAwareEncoder
from tests.fixtures import teachers

BASE_SIZES = {"width": 768, "depth": 12, "head_count": 12}
NETWORK_FACTORIES = {
    "dis-multi": build_dis_multi,
    "cvae": teachers.make_cvae,
    "beats": lambda: teachers.make_teacher("beats", **BASE_SIZES),
    "eat": lambda: teachers.make_teacher("eat", **BASE_SIZES),
    "dasheng": lambda: teachers.make_teacher("dasheng", **BASE_SIZES),
    "na-beats": lambda: teachers.randomize_zero_parameters(
        NoiseAwareEncoder(teachers.make_teacher("beats", **BASE_SIZES))
    ),
}
PRECISIONS = ("fp32", "fp16", "int8")


def write_benchmark_files(name: str, work_directory: Path) -> None:
    """Write the graph at each precision, and the inputs for the probe audio and a batch of windows."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = NETWORK_FACTORIES[name]()
    windows = np.stack(
        [
            simulate_two_microphones(Machine(seed).generate_audio(10), seed=seed)
            for seed in range(GPU_BATCH_SIZE)
        ]
    )
    audio = np.concatenate([generate_probe_audio(network.window_samples), windows])
    inputs = {spec.name: spec.compute_tensor(audio) for spec in network.inputs}
    export_network(network, work_directory / f"{name}-fp32.onnx")
    for precision in PRECISIONS[1:]:
        path = shutil.copyfile(
            work_directory / f"{name}-fp32.onnx", work_directory / f"{name}-{precision}.onnx"
        )
        convert_precision(path, precision, [slice_inputs(inputs, index, index + 1) for index in range(3)])
    np.savez(work_directory / f"{name}.npz", **inputs)


def slice_inputs(inputs: SessionInputs, start: int, stop: int) -> SessionInputs:
    return {name: values[start:stop] for name, values in inputs.items()}


def measure_min_latency_ms(session: Session, inputs: SessionInputs) -> float:
    """Return the minimum latency over at least two runs and at least 0.5 s."""
    latencies_s: list[float] = []
    while len(latencies_s) < 2 or sum(latencies_s) < 0.5:
        start_s = time.perf_counter()
        session.run(inputs)
        latencies_s.append(time.perf_counter() - start_s)
    return 1000 * min(latencies_s)


def measure_backend(path: Path, inputs: SessionInputs, backend: str) -> str:
    window, batch = slice_inputs(inputs, 2, 3), slice_inputs(inputs, 2, 2 + GPU_BATCH_SIZE)
    cpu_session = open_session(path, "cpu")
    if backend == "cpu":
        return f"{measure_min_latency_ms(cpu_session, window):.1f} ms per window"
    open_times_s = []
    with tempfile.TemporaryDirectory() as cache_directory:
        for _ in ("build", "cached"):
            start_s = time.perf_counter()
            session = open_session(
                path, backend, Path(cache_directory), probe=lambda: slice_inputs(inputs, 0, 2)
            )
            open_times_s.append(time.perf_counter() - start_s)
    expected = cpu_session.run(window)[0][0]
    error = np.linalg.norm(session.run(batch)[0][0] - expected) / np.linalg.norm(expected)
    return (
        f"{measure_min_latency_ms(session, window):.2f} ms per window, "
        f"{measure_min_latency_ms(session, batch) / GPU_BATCH_SIZE:.2f} batched; "
        f"{error:.1e} relative error against the CPU; "
        f"opens in {open_times_s[0]:.1f} s, or {open_times_s[1]:.1f} s when cached"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--models", default=",".join(NETWORK_FACTORIES))
    parser.add_argument("--precisions", default=",".join(PRECISIONS))
    parser.add_argument("--backends", default="cpu,cuda,tensorrt")
    args = parser.parse_args()
    names = args.models.split(",")
    args.work.mkdir(parents=True, exist_ok=True)
    if missing_names := [name for name in names if not (args.work / f"{name}.npz").exists()]:
        with ProcessPoolExecutor(max(1, get_core_count() // 2), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(write_benchmark_files, missing_names, [args.work] * len(missing_names)))
    for name in names:
        inputs = dict(np.load(args.work / f"{name}.npz"))
        for precision in args.precisions.split(","):
            for backend in args.backends.split(","):
                try:
                    result = measure_backend(args.work / f"{name}-{precision}.onnx", inputs, backend)
                except EdgeAsdError as error:
                    result = str(error)
                print(f"{name} {precision} {backend}: {result}", flush=True)


if __name__ == "__main__":
    main()
