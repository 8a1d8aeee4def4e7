"""TensorRT engines: built and cached on the device that runs them."""

import hashlib
import importlib.util
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edge_asd.models.backends.cuda import (
    GPU_BATCH_SIZE,
    BackendNotInstalledError,
    BrokenInstallationError,
    CudaDevice,
    GpuError,
)
from edge_asd.utils.files import atomic_write_bytes, chown_to_parent_owner, file_sha256, make_directory

log = logging.getLogger(__name__)

MAX_CACHED_ENGINES = 16  # The member count of the largest ensemble.
_DIGEST_BYTES = 32


class TensorRtSession:
    backend, batch_size = "tensorrt", GPU_BATCH_SIZE

    def __init__(self, plan: bytes, gpu: CudaDevice) -> None:
        trt, logger = load_tensorrt()
        self._gpu, self._lock, self._runtime = gpu, threading.Lock(), trt.Runtime(logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._context: Any = None if self._engine is None else self._engine.create_execution_context()
        if self._context is None:
            raise GpuError(f"TensorRT does not load the engine: {logger.pop_error()}")
        # Tensors are enumerated in the graph's order.
        self._input_dtypes: dict[str, np.dtype] = {}
        self._output_dtypes: dict[str, np.dtype] = {}
        for name in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
            is_input = self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            dtypes = self._input_dtypes if is_input else self._output_dtypes
            dtypes[name] = np.dtype(trt.nptype(self._engine.get_tensor_dtype(name)))

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Run a batch of at most `batch_size` windows."""
        arrays = {
            name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in self._input_dtypes.items()
        }
        context, gpu = self._context, self._gpu
        with self._lock:
            gpu.activate_context()
            for name, array in arrays.items():
                if not context.set_input_shape(name, array.shape):
                    raise GpuError(f"the engine rejects input {name} of shape {array.shape}")
                context.set_tensor_address(name, gpu.upload_array(name, array))
            outputs = {
                name: np.empty(tuple(context.get_tensor_shape(name)), dtype)
                for name, dtype in self._output_dtypes.items()
            }
            for name, array in outputs.items():
                context.set_tensor_address(name, gpu.allocate_buffer(name, array.nbytes))
            if not context.execute_async_v3(gpu.stream):
                raise GpuError(f"TensorRT failed: {load_tensorrt()[1].pop_error()}")
            for name, array in outputs.items():
                gpu.download_array(name, array)
        return list(outputs.values())


def open_engine(
    path: Path, cache_dir: Path | None, validate: Callable[[TensorRtSession], None]
) -> TensorRtSession:
    """Return the cached engine if it passes `validate`. Otherwise build, validate and cache a new one."""
    if importlib.util.find_spec("tensorrt"):
        load_tensorrt()  # A missing driver would hide a broken installation.
    gpu, (trt, _) = CudaDevice(), load_tensorrt()
    # An engine is valid for one GPU, TensorRT version and graph. A large graph has an external data file.
    graph_files = (path, path.with_name(f"{path.name}.data"))
    checksums = [file_sha256(file) for file in graph_files if file.exists()]
    key = hashlib.sha256(repr([gpu.name, trt.__name__, trt.__version__, GPU_BATCH_SIZE, checksums]).encode())
    cache_path = cache_dir and cache_dir / f"{key.hexdigest()[:32]}.engine"
    if cache_path:
        try:
            engine = TensorRtSession(_read_plan(cache_path), gpu)
            validate(engine)
        except FileNotFoundError:
            pass
        except (GpuError, OSError) as error:
            log.warning("Rebuilding the cached engine %s: %s", cache_path, error)
        else:
            with suppress(OSError):
                cache_path.touch()
            return engine

    log.warning("Building a TensorRT engine of %s for the %s. This can take minutes.", path, gpu.name)
    plan = build_engine(path)
    engine = TensorRtSession(plan, gpu)
    validate(engine)
    if cache_path:
        try:
            _cache_plan(cache_path, plan)
        except OSError as error:
            log.warning("The engine cannot be cached, so the next start builds it again: %s", error)
    return engine


def build_engine(path: Path) -> bytes:
    """Compile a graph whose only dynamic axis is the batch, and return the serialized engine."""
    trt, logger = load_tensorrt()
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # The bindings raise TypeError for a null pointer.
        raise GpuError(f"TensorRT does not start: {logger.pop_error()}") from error
    # Strong typing takes each layer's precision from the graph, and is the only mode in TensorRT 11.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        raise GpuError(f"TensorRT cannot parse {path}: {logger.pop_error()}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.clear_flag(trt.BuilderFlag.TF32)  # TF32 would round the layers that the export kept in FP32.
    for tensor in map(network.get_input, range(network.num_inputs)):
        shapes = [
            [batch_size if size < 0 else size for size in tensor.shape]
            for batch_size in (1, 4, GPU_BATCH_SIZE)
        ]
        profile.set_shape(tensor.name, *shapes)
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise GpuError(f"TensorRT cannot build {path}: {logger.pop_error()}")
    return bytes(plan)


@cache
def load_tensorrt() -> tuple[Any, Any]:
    """Return the TensorRT or TensorRT-RTX module and its logger, of which it allows one per process."""
    name = next(filter(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx")), None)
    if name is None:
        raise BackendNotInstalledError(
            "this Python cannot import TensorRT (docs/models.md says how to add it)"
        )
    try:
        trt = importlib.import_module(name)
        version = trt.__version__
    except Exception as error:  # The import loads shared libraries, and can raise OSError or RuntimeError.
        raise BrokenInstallationError(f"TensorRT is installed, but `import {name}` fails: {error}") from error
    if name == "tensorrt" and int(version.split(".")[0]) < 10:
        raise BrokenInstallationError(f"TensorRT is at version {version}, expected 10 or later")

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        """Records the first error message, because a failed TensorRT call only returns None."""

        first_error = ""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.first_error = self.first_error or message

        def pop_error(self) -> str:
            message, self.first_error = self.first_error, ""
            return " ".join(message.split()) or "no error was logged"

    return trt, Logger()


def _read_plan(path: Path) -> bytes:
    """Verify the checksum first: TensorRT does not validate a plan, and can crash on a corrupt one."""
    with path.open("rb") as file:
        digest, plan = file.read(_DIGEST_BYTES), file.read()
    if hashlib.sha256(plan).digest() != digest:
        raise GpuError("it is damaged (SHA-256 mismatch)")
    return plan


def _cache_plan(path: Path, plan: bytes) -> None:
    make_directory(path.parent)
    atomic_write_bytes(path, hashlib.sha256(plan).digest() + plan)
    chown_to_parent_owner(path)
    lru_order = sorted(path.parent.glob("*.engine"), key=lambda file: (file == path, file.stat().st_mtime))
    for expired_path in lru_order[:-MAX_CACHED_ENGINES]:
        expired_path.unlink()
