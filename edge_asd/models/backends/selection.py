"""Selects the backend of a graph. A GPU backend is used only if its output matches the CPU's on a probe."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np

from edge_asd.audio.synthetic import Machine, simulate_two_microphones
from edge_asd.errors import ConfigError, EdgeAsdError
from edge_asd.models.backends.cuda import BackendNotInstalledError, BrokenInstallationError, GpuError
from edge_asd.models.backends.onnx import OnnxSession
from edge_asd.models.backends.tensorrt import open_engine

log = logging.getLogger(__name__)

SessionInputs = dict[str, np.ndarray]
# Relative to the output's norm. FP16 or INT8 rounding in another order stays below it; an overflow does not.
MAX_RELATIVE_ERROR = 0.05


class Session(Protocol):
    backend: str
    batch_size: int
    """The most efficient number of windows per `run` call."""

    def run(self, inputs: SessionInputs) -> list[np.ndarray]: ...


def open_session(
    path: Path,
    backend: str = "auto",
    cache_dir: Path | None = None,
    threads: int = 1,
    probe: Callable[[], SessionInputs] | None = None,
) -> Session:
    """Open the graph on `backend`. `auto` selects the first usable one of tensorrt, cuda and cpu.

    cache_dir: the cache of TensorRT engines.
    probe: returns the inputs on which a GPU must match the CPU. Without it, only the CPU is available.
    """
    if backend == "cpu" or (backend == "auto" and probe is None):
        return OnnxSession(path, "cpu", threads)
    if probe is None:
        raise ConfigError(f"backend is {backend}, but {path} runs on the CPU only. Set it to auto or cpu.")

    @cache
    def run_cpu_probe() -> tuple[SessionInputs, list[np.ndarray]]:
        inputs = probe()
        return inputs, OnnxSession(path, "cpu", threads).run(inputs)

    validate = partial(_validate_session, run_cpu_probe)
    fallback_reasons: list[str] = []
    for name in ("tensorrt", "cuda") if backend == "auto" else (backend,):
        try:
            session = (
                open_engine(path, cache_dir, validate)
                if name == "tensorrt"
                else OnnxSession(path, name, fallback_reason="; ".join(fallback_reasons) or None)
            )
            if name == "cuda":
                validate(session)
        except GpuError as error:
            is_missing = isinstance(error, BackendNotInstalledError)
            if backend != "auto":
                # A restart can fix a busy or uninitialized GPU, but not a missing library.
                error_class = ConfigError if is_missing else EdgeAsdError
                raise error_class(
                    f"backend is {name}, but {error}. Fix that, or set backend to auto."
                ) from error
            if is_missing and not isinstance(error, BrokenInstallationError):
                log.debug("Not using %s: %s", name, error)
            else:
                fallback_reasons.append(f"Not using {name}: {error}")
                log.warning("%s", fallback_reasons[-1])
        else:
            log.info("%s runs on %s", path, name)
            return session
    log.info("%s runs on cpu", path)
    return OnnxSession(path, "cpu", threads, "; ".join(fallback_reasons) or None)


def generate_probe_audio(sample_count: int) -> np.ndarray:
    """Return (2, sample_count, 2): a machine at a low level, and at full scale, where FP16 can overflow."""
    audio = simulate_two_microphones(np.resize(Machine().generate_audio(2), sample_count))
    return np.stack([audio / 30, audio / np.abs(audio).max()])


def _validate_session(
    run_cpu_probe: Callable[[], tuple[SessionInputs, list[np.ndarray]]], session: Session
) -> None:
    inputs, expected_outputs = run_cpu_probe()
    try:
        outputs = session.run(inputs)
    except Exception as error:
        raise GpuError(f"it fails on a probe: {error}") from error
    shapes, expected_shapes = ([array.shape for array in arrays] for arrays in (outputs, expected_outputs))
    if shapes != expected_shapes:
        raise GpuError(f"its output shapes are {shapes}, expected {expected_shapes} as on the CPU")
    for output, expected in zip(outputs, expected_outputs, strict=True):
        if not np.isfinite(output).all():
            raise GpuError("it returns NaN or infinity on a probe (export the model with --precision fp32)")
        # Compare per window, because a high-level window would mask an error in a low-level one.
        vectors = np.stack([output - expected, expected]).reshape(2, len(expected), -1).astype(float)
        error_norms, expected_norms = np.linalg.norm(vectors, axis=2)
        min_norm = 1 if expected.ndim == 1 else 1e-20  # A raw score's error does not shrink near zero.
        relative_error = (error_norms / np.maximum(expected_norms, min_norm)).max()
        if not relative_error <= MAX_RELATIVE_ERROR:
            raise GpuError(
                f"it differs from the CPU by {relative_error:.0%} on a probe "
                f"(expected at most {MAX_RELATIVE_ERROR:.0%})"
            )
