"""Backend selection, the engine cache and probe validation.

Without a GPU, a fake implements TensorRT's interface with ONNX Runtime, and device buffers in host memory.
"""

import ctypes
import json
import logging
import os
import subprocess
import sys
from enum import Enum
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile

from edge_asd.errors import ConfigError, EdgeAsdError
from edge_asd.models.backends import tensorrt
from edge_asd.models.backends.cuda import BackendNotInstalledError, CudaDevice, GpuError
from edge_asd.models.backends.selection import generate_probe_audio, open_session
from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY, load_model
from edge_asd.models.manifest import read_manifest
from tests.fixtures.tensorrt import assert_compiles, assert_supported_by_tensorrt_10_3

without_cuda = pytest.mark.skipif(onnxruntime.get_device() == "GPU", reason="the CUDA provider is installed")
INPUT = np.arange(12, dtype=np.float32).reshape(4, 3) + 1


def write_graph(path, body="y = Mul(x, x)", width=3):
    header = f'<ir_version: 8, opset_import: ["": 17]> f (float[n, {width}] x) => (float[n, {width}] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {body} }}"), path)
    return path


@pytest.fixture
def graph(tmp_path):
    return write_graph(tmp_path / "model.onnx")


def open_test_session(graph, backend="tensorrt"):
    return open_session(graph, backend, graph.with_name("engines"), probe=lambda: {"x": INPUT[:2]})


def list_cached_engines(graph):
    return sorted(graph.with_name("engines").glob("*.engine"))


class FakeTensorRt:
    """Fakes TensorRT and the CUDA device. A plan is one build-count byte followed by the graph."""

    __name__, __version__, name, stream = "tensorrt", "10.3.0", "Orin (sm_87)", 0
    TensorIOMode = Enum("TensorIOMode", "INPUT OUTPUT")
    num_io_tensors = 2

    def __init__(self):
        self.build_count, self.unloadable_builds, self.output_factors = 0, set(), {}
        self.memory, self.addresses, self.batch_sizes = {}, {}, []
        self.Runtime, self.create_execution_context, self.activate_context = (
            lambda _: self,
            lambda: self,
            lambda: None,
        )
        self.get_tensor_name, self.get_tensor_dtype, self.nptype = "xy".__getitem__, lambda _: "f4", np.dtype
        self.get_tensor_mode = lambda name: self.TensorIOMode["INPUT" if name == "x" else "OUTPUT"]
        self.get_tensor_shape, self.set_tensor_address = lambda _: self.shape, self.addresses.__setitem__

    def build_engine(self, path):
        self.build_count += 1
        return bytes([self.build_count]) + path.read_bytes()

    def deserialize_cuda_engine(self, plan):
        self.build_number, self.session = plan[0], onnxruntime.InferenceSession(plan[1:])
        return None if self.build_number in self.unloadable_builds else self

    def set_input_shape(self, name, shape):
        self.shape = shape
        self.batch_sizes.append(shape[0])
        return shape[0] <= 16

    def execute_async_v3(self, stream):
        x = np.frombuffer(self.memory[self.addresses["x"]], np.float32).reshape(self.shape)
        y = self.session.run(None, {"x": x})[0] * np.float32(self.output_factors.get(self.build_number, 1))
        self.memory[self.addresses["y"]][:] = y.tobytes()
        return True

    def allocate_buffer(self, name, size):
        self.memory[name] = memoryview(bytearray(size))
        return name

    def upload_array(self, name, array):
        self.memory[name] = ctypes.string_at(array.ctypes.data, array.nbytes)
        return name

    def download_array(self, name, array):
        ctypes.memmove(array.ctypes.data, bytes(self.memory[name]), array.nbytes)


@pytest.fixture
def trt(monkeypatch):
    fake = FakeTensorRt()
    monkeypatch.setattr(tensorrt, "CudaDevice", lambda: fake)
    monkeypatch.setattr(tensorrt, "build_engine", fake.build_engine)
    monkeypatch.setattr(
        tensorrt, "load_tensorrt", lambda: (fake, SimpleNamespace(pop_error=lambda: "bad plan"))
    )
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    return fake


def test_engine_is_built_once_and_runs_batches(trt, graph):
    for backend in ("auto", "tensorrt"):
        session = open_test_session(graph, backend)
        assert (session.backend, session.batch_size) == ("tensorrt", 16)
        for x in (INPUT, INPUT[:1], np.asfortranarray(INPUT), INPUT.astype(float)):
            np.testing.assert_array_equal(session.run({"x": x})[0], x * x)
    assert trt.build_count == 1
    with pytest.raises(EdgeAsdError, match=r"shape \(20, 3\)"):
        session.run({"x": np.tile(INPUT, (5, 1))})


@pytest.mark.parametrize("change", ["gpu", "version", "graph", "weights"])
def test_engine_cache_key_covers_gpu_version_and_graph(trt, graph, change):
    open_test_session(graph)
    {
        "gpu": lambda: setattr(trt, "name", "Thor (sm_110)"),
        "version": lambda: setattr(trt, "__version__", "10.7.0"),
        "graph": lambda: write_graph(graph, "y = Add(x, x)"),
        "weights": lambda: graph.with_name("model.onnx.data").write_bytes(b"other"),
    }[change]()
    open_test_session(graph)
    assert trt.build_count == len(list_cached_engines(graph)) == 2


@pytest.mark.parametrize("failure", ["damaged", "does not load", "differs from the CPU", "NaN"])
def test_invalid_cached_engine_is_rebuilt_and_cause_is_logged(trt, graph, failure, caplog):
    open_test_session(graph)
    (engine,) = list_cached_engines(graph)
    if failure == "damaged":
        engine.write_bytes(engine.read_bytes()[:-1])
    trt.unloadable_builds = {1} if failure == "does not load" else set()
    trt.output_factors = {1: np.nan if failure == "NaN" else 1.2}
    for _ in range(2):
        np.testing.assert_array_equal(open_test_session(graph).run({"x": INPUT})[0], INPUT * INPUT)
    assert trt.build_count == 2
    assert failure in caplog.text


@pytest.mark.parametrize(("factor", "cause"), [(np.nan, "NaN"), (np.inf, "NaN"), (1.1, "differs.* by 10%")])
def test_engine_failing_probe_is_not_used_or_cached(trt, graph, factor, cause, caplog):
    trt.output_factors = dict.fromkeys((1, 2), factor)
    with pytest.raises(EdgeAsdError, match=f"backend is tensorrt, but it .*{cause}"):
        open_test_session(graph)
    assert open_test_session(graph, "auto").backend == "cpu"
    assert "Not using tensorrt" in caplog.text
    assert not list_cached_engines(graph)


def test_unwritable_cache_is_not_fatal(trt, graph, caplog):
    graph.with_name("engines").write_text("not a directory")
    assert open_test_session(graph).backend == "tensorrt"
    assert "cannot be cached" in caplog.text


def test_cache_evicts_least_recently_used_engine(trt, graph, monkeypatch):
    monkeypatch.setattr(tensorrt, "MAX_CACHED_ENGINES", 2)
    for timestamp, trt.name in enumerate(("a", "b", "a", "c", "a")):
        open_test_session(graph)
        for file in list_cached_engines(graph):
            os.utime(file, (0, min(file.stat().st_mtime, timestamp)))
    assert (trt.build_count, len(list_cached_engines(graph))) == (3, 2)


def test_missing_backend_is_an_error_unless_auto(trt, graph, monkeypatch, caplog):
    def raise_missing_driver():
        raise BackendNotInstalledError("the driver is not installed")

    monkeypatch.setattr(tensorrt, "CudaDevice", raise_missing_driver)
    for backend, cause in (("tensorrt", "driver"), ("cuda", "onnxruntime-gpu")):
        with pytest.raises(ConfigError, match=f"backend is {backend}, but .*{cause}"):
            open_test_session(graph, backend)
    with caplog.at_level(logging.INFO):
        assert open_test_session(graph, "auto").backend == "cpu"
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert "runs on cpu" in caplog.text


@pytest.mark.filterwarnings("ignore:Specified provider")
@without_cuda
def test_cuda_provider_fallback_to_cpu_is_an_error(graph, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(EdgeAsdError, match="could not start its CUDA provider"):
        open_test_session(graph, "cuda")


def test_graph_without_probe_runs_on_cpu_only(trt, graph):
    assert open_session(graph, "auto").backend == "cpu"
    with pytest.raises(ConfigError, match="CPU only"):
        open_session(graph, "tensorrt")


def test_invalid_graph_error_names_the_file(trt, graph):
    graph.write_text("not a graph")
    with pytest.raises(ConfigError, match=r"model\.onnx does not load"):
        open_test_session(graph, "cpu")


@pytest.fixture
def model_directory(tmp_path):
    """A model that embeds a one-second window as its squared samples."""
    write_graph(tmp_path / "model.onnx", width=16_000)
    inputs = [{"name": "x", "kind": "waveform"}]
    manifest = {"name": "squares", "shape": "embedding", "window_samples": 16_000, "inputs": inputs}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    return tmp_path


def test_windows_of_multiple_streams_are_batched(trt, model_directory):
    model = load_model(model_directory)
    chunks = np.random.default_rng(0).random((20, 16_000, 1), np.float32)
    results = model.push_blocks([(model.create_stream(1), chunk) for chunk in chunks])
    assert (model.backend, trt.batch_sizes[-2:]) == ("tensorrt", [16, 4])
    np.testing.assert_array_equal(
        [features.views["embedding"].ravel() for features in results], chunks[..., 0] ** 2
    )


@pytest.mark.parametrize(
    ("module_text", "expected"),
    [
        ("raise ImportError('libnvdla_compiler.so: cannot open')", "libnvdla_compiler.so: cannot open"),
        ("import tensorrt_libs", "No module named 'tensorrt_libs'"),
        ("__version__ = '8.6.2'", "version 8.6.2, expected 10"),
    ],
)
@without_cuda
def test_broken_tensorrt_is_a_warning_with_its_cause(
    model_directory, monkeypatch, caplog, module_text, expected
):
    (model_directory / "tensorrt.py").write_text(module_text)
    monkeypatch.syspath_prepend(model_directory)
    monkeypatch.setattr(tensorrt, "load_tensorrt", tensorrt.load_tensorrt.__wrapped__)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    try:
        model = load_model(model_directory)
        with pytest.raises(ConfigError, match=expected):
            load_model(model_directory, backend="tensorrt")
    finally:
        sys.modules.pop("tensorrt", None)
    assert model.backend == "cpu"
    assert expected in model.backend_warning
    assert [record.levelname for record in caplog.records if expected in record.message] == ["WARNING"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_engine_built_by_root_belongs_to_the_owner_of_the_state_directory(trt, graph):
    os.chown(graph.parent, 4321, 4322)
    open_test_session(graph)
    (engine_path,) = list_cached_engines(graph)
    assert {(path.stat().st_uid, path.stat().st_gid) for path in (engine_path, engine_path.parent)} == {
        (4321, 4322)
    }


@without_cuda
def test_daemon_exits_with_config_error_if_backend_is_missing(model_directory):
    (model_directory / "config.yaml").write_text("backend: cuda")
    soundfile.write(model_directory / "audio.wav", generate_probe_audio(32_000)[0], 16_000)
    options = {"config": "config.yaml", "model": ".", "state": "state", "input": "audio.wav"}
    flags = [f"--{name}={model_directory / path}" for name, path in options.items()]
    result = subprocess.run([sys.executable, "-m", "edge_asd", "run", *flags], capture_output=True, text=True)
    assert result.returncode == 78
    assert "backend is cuda, but this ONNX Runtime has no CUDA provider" in result.stderr


def test_embedded_model_runs_on_cpu(trt):
    model = load_model(backend="auto")
    assert (model.backend, trt.build_count) == ("cpu", 0)


@pytest.mark.parametrize("member", read_manifest(EMBEDDED_MODEL_DIRECTORY).members)
def test_embedded_graphs_compile(member):
    assert_compiles(EMBEDDED_MODEL_DIRECTORY / member)


def test_probe_has_low_level_and_full_scale_windows():
    low_peak, high_peak = np.abs(generate_probe_audio(48_000)).max(axis=(1, 2))
    assert low_peak < 0.03
    assert high_peak == 1


def test_builder_reports_unsupported_operator(graph):
    assert_compiles(graph)
    write_graph(graph, "y = Det(x)")
    with pytest.raises(AssertionError, match="Det"):
        assert_supported_by_tensorrt_10_3(graph)
    with pytest.raises(GpuError, match="cannot parse"):
        tensorrt.build_engine(graph)


@pytest.fixture
def gpu():
    try:
        return CudaDevice()
    except GpuError as error:
        pytest.skip(str(error))


def test_arrays_round_trip_through_real_gpu(gpu):
    for size in (3, 100_000, 5):
        sent, received = np.random.default_rng(size).random(size), np.empty(size)
        gpu.upload_array("x", sent)
        gpu.download_array("x", received)
        np.testing.assert_array_equal(received, sent)
    with pytest.raises(GpuError, match="out of memory"):
        gpu.allocate_buffer("huge", 1 << 50)


def test_engine_runs_on_real_gpu(gpu, graph):
    try:
        tensorrt.load_tensorrt()
    except BackendNotInstalledError as error:
        pytest.skip(str(error))
    for _ in ("built", "cached"):
        np.testing.assert_allclose(open_test_session(graph).run({"x": INPUT})[0], INPUT * INPUT)
