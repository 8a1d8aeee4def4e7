"""Runs a graph in ONNX Runtime, with the CPU or CUDA execution provider."""

import platform
from pathlib import Path

import numpy as np
import onnxruntime

from edge_asd.errors import ConfigError
from edge_asd.models.backends.cuda import GPU_BATCH_SIZE, BackendNotInstalledError, GpuError


class OnnxSession:
    def __init__(
        self, path: Path, backend: str = "cpu", threads: int = 1, fallback_reason: str | None = None
    ) -> None:
        """fallback_reason: why a GPU backend that is installed does not run this graph."""
        self.backend, self.fallback_reason = backend, fallback_reason
        # On a CPU, a batch of one window fits in the cache and is faster.
        self.batch_size = 1 if backend == "cpu" else GPU_BATCH_SIZE
        provider, provider_options = (
            ("CPUExecutionProvider", {}) if backend == "cpu" else ("CUDAExecutionProvider", {"use_tf32": "0"})
        )
        if provider not in onnxruntime.get_available_providers():
            raise BackendNotInstalledError(
                "this ONNX Runtime has no CUDA provider (replace it with onnxruntime-gpu)"
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if platform.machine() == "x86_64":
            # The integer kernels saturate on processors without VNNI, so INT8 graphs compute in floats.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                path, options, [(provider, provider_options)], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
            if backend == "cpu":
                raise ConfigError(
                    f"{path} does not load: {error}. Copy or export the model again."
                ) from error
            raise GpuError(f"the CUDA provider does not load the graph: {error}") from error
        if provider not in self._session.get_providers():  # It falls back to the CPU with only a warning.
            raise GpuError(
                "ONNX Runtime could not start its CUDA provider (check the driver, CUDA and cuDNN)"
            )

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        return self._session.run(None, inputs)
