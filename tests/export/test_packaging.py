import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from torch import nn

from edge_asd.errors import ConfigError, EdgeAsdError
from edge_asd.models.features import WindowFeatures
from edge_asd.models.inputs import Input
from edge_asd.models.loader import load_model
from edge_asd.utils import parallel
from edge_asd_export import graphs
from edge_asd_export.network import Network
from edge_asd_export.packaging import package, repackage_model
from edge_asd_export.validation import ValidationSet, compute_rank_correlation, with_torch_backend
from tests.fixtures.recordings import make_clip, write_clips

CLIPS = [make_clip(seed, 2) for seed in range(16)]


class TinyNetwork(Network):
    """gain: scales the activations inside `front`. offset: added before `linear`, and subtracted after."""

    window_s = 2.0
    inputs = (Input(name="mel", kind="frames", power=2, mels=32),)

    def __init__(self, seed=0, gain=1.0, offset=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.front, self.offset = LogFrontEnd(gain), offset
        self.linear = nn.Linear(32, 64, bias=False)

    def forward(self, mel):
        log_mel = self.front(mel)
        return (self.linear(log_mel + self.offset) - self.offset * self.linear.weight.sum(1)).mean(1)


class LogFrontEnd(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.weight = gain, nn.Parameter(torch.eye(32))

    def forward(self, mel):
        return (mel * self.gain @ self.weight / self.gain + 1e-10).log()


@pytest.fixture(scope="module")
def ensemble_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ensemble") / "model"
    package([TinyNetwork(0), TinyNetwork(1)], directory, CLIPS, name="pair", extras={"notes.txt": b"extra"})
    return directory


def test_export_with_low_rank_correlation_is_rejected_and_writes_nothing(tmp_path):
    with pytest.raises(EdgeAsdError, match="In int8 the model no longer ranks clips"):
        package([TinyNetwork(offset=1e5)], tmp_path / "model", CLIPS, name="lossy", precision="int8")
    assert not list(tmp_path.iterdir())


def test_rank_correlation_ignores_rounding_among_tied_scores():
    original, exported = np.random.default_rng(0).normal(0, 1e-6, (2, 32)) + np.maximum(np.arange(-15, 17), 0)
    assert compute_rank_correlation(original, exported) == pytest.approx(1)
    assert compute_rank_correlation(original, exported[::-1]) < 0
    assert compute_rank_correlation(original, exported * np.nan) == 0


def test_torch_backend_is_not_replaced_by_the_graphs_in_a_worker(ensemble_directory, tmp_path, monkeypatch):
    """A worker would reload the model from its directory, and validate the graphs against themselves."""
    networks = [TinyNetwork(2), TinyNetwork(3)]
    package(networks, tmp_path / "model", CLIPS, name="other")
    validation_set = ValidationSet.from_clips(CLIPS, networks[0].window_samples, 1)
    expected = validation_set.compute_scores(load_model(tmp_path / "model"))
    monkeypatch.setattr(parallel, "WORKER_START_DELAY_S", 0)
    actual = validation_set.compute_scores(with_torch_backend(load_model(ensemble_directory), networks))
    np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "network", [TinyNetwork(gain=1e9), TinyNetwork(offset=7e4)], ids=["by_module_name", "by_measured_range"]
)
def test_nodes_that_would_overflow_fp16_stay_in_fp32(network, tmp_path):
    package([network], tmp_path / "model", CLIPS, name="overflow", precision="fp16")
    # ONNX Runtime computes FP16 in FP32 on a CPU. The reference evaluator rounds and overflows like a GPU.
    feed = {"mel": TinyNetwork.inputs[0].compute_tensor(CLIPS[0][None])}
    (output,) = ReferenceEvaluator(str(tmp_path / "model/model.onnx")).run(None, feed)
    expected = TinyNetwork().forward_audio(torch.from_numpy(CLIPS[0][None])).detach()
    np.testing.assert_allclose(output, expected, atol=0.1)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_large_weights_are_saved_in_one_hashed_external_file(precision, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_EMBEDDED_WEIGHT_BYTES", 0)
    package([TinyNetwork()], tmp_path / "model", CLIPS, name="large", precision=precision)
    file_names = {"model.onnx", "model.onnx.data"}
    assert {path.name for path in (tmp_path / "model").iterdir()} == {*file_names, "manifest.json"}
    assert set(load_model(tmp_path / "model").manifest.sha256) == file_names


def test_repackage_preserves_one_view_per_ensemble_member_and_extra_files(ensemble_directory, tmp_path):
    repackage_model(ensemble_directory, tmp_path / "int8", CLIPS, "int8")
    views = load_model(tmp_path / "int8").extract_features(CLIPS[0]).views
    for seed, view in enumerate(views.values()):
        expected = TinyNetwork(seed).forward_audio(torch.from_numpy(CLIPS[0][None])).detach()
        np.testing.assert_allclose(view[:, 0], expected, atol=0.1)
    assert len(views) == 2
    assert (tmp_path / "int8/notes.txt").read_bytes() == b"extra"
    with pytest.raises(EdgeAsdError, match="already int8"):
        repackage_model(tmp_path / "int8", tmp_path / "fp16", CLIPS, "fp16")


@given(st.lists(st.integers(0, 80_000), max_size=5), st.integers(1, 3))
def test_features_do_not_depend_on_block_boundaries(ensemble_directory, boundaries, stride):
    model = load_model(ensemble_directory)
    expected, stream = model.extract_features(make_clip(0))[::stride], model.create_stream(2, stride)
    blocks = np.split(make_clip(0), sorted(boundaries))
    actual = WindowFeatures.concatenate([model.push_blocks([(stream, block)])[0] for block in blocks])
    np.testing.assert_equal(vars(actual), vars(expected))


def make_manifest_editor(**changes):
    def edit_manifest(directory):
        path = directory / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit_manifest


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda directory: (directory / "manifest.json").write_text("{"), "is not JSON"),
        (lambda directory: (directory / "model-2.onnx").unlink(), "lacks model-2.onnx"),
        (lambda directory: (directory / "model-1.onnx").write_bytes(b"truncated"), "is damaged"),
        (make_manifest_editor(format=3), "newer edge-asd"),
        (make_manifest_editor(members=["../model.onnx"]), "members.0"),
        (make_manifest_editor(window_samples=48_000), "does not fit its manifest"),
    ],
)
def test_corrupt_model_is_rejected_with_the_cause(ensemble_directory, tmp_path, corrupt_model, message):
    corrupt_model(shutil.copytree(ensemble_directory, tmp_path / "model"))
    with pytest.raises(ConfigError, match=message):
        load_model(tmp_path / "model")


FORMAT_1 = """{"format": 1, "name": "kept", "shape": "embedding", "members": ["model.onnx"], "sha256": {},
"precision": "fp32", "window_samples": 16000, "channels": 1, "scorer": "bank", "distance": "cosine",
"method": "beam", "pooling": "mean", "rdp_gamma": 4.0, "rescaling": "smote", "provenance": {},
"inputs": [{"name": "x", "kind": "frames", "channel": 0, "gain": 2.0, "frame_samples": 1024,
"hop_samples": 512, "n_fft": 1024, "window": "hann", "padding": "none", "remove_mean": false,
"preemphasis": 0.0, "power": 1,
"mels": 0, "mel_style": "htk", "low_hz": 984.0, "high_hz": 1016.0, "log_floor": null}]}"""


def test_format_1_model_produces_the_pinned_features(tmp_path):
    graph = """<ir_version: 8, opset_import: ["": 17]>
    kept (float[n, 30, 3] x) => (float[n, 3] y) { y = ReduceMean<axes = [1], keepdims = 0>(x) }"""
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "model.onnx")
    (tmp_path / "manifest.json").write_text(FORMAT_1)
    tone = np.sin(2 * np.pi * np.arange(16_000) / 16).astype(np.float32)
    features = load_model(tmp_path).extract_features(tone[:, None])
    np.testing.assert_allclose(features.views["embedding"], [[[256, 512, 256]]], 1e-5)


def test_documented_custom_network_example_runs(tmp_path, monkeypatch):
    documentation = (Path(__file__).parents[2] / "docs/models.md").read_text()
    monkeypatch.chdir(tmp_path)
    write_clips(tmp_path / "recordings")
    exec(documentation.split("```python")[1].split("```")[0], {})
    assert load_model("my-model").manifest.distance == "euclidean"
