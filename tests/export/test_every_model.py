"""End-to-end tests of each network architecture in each precision, from torch to the daemon."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from edge_asd.audio.synthetic import generate_fault
from edge_asd.store.history import History
from edge_asd_export import students, validation
from edge_asd_export.packaging import package, repackage_model
from tests.fixtures import teachers
from tests.fixtures.recordings import make_clip, parse_json_lines, run_edge_asd, write_audio
from tests.fixtures.tensorrt import assert_compiles

WINDOW_S = 4.5
PRECISIONS = ("fp32", "fp16", "int8")


@torch.no_grad()
def make_student(build_network):
    """Return an untrained student whose batch normalisation has running statistics of audio."""
    torch.manual_seed(0)
    network = build_network(WINDOW_S)
    for module in network.modules():
        module.momentum = 1
    audio = np.stack([make_clip(seed, WINDOW_S, seed % 4) for seed in range(8)])
    network.forward_audio(torch.from_numpy(audio))
    return network


NETWORK_FACTORIES = {
    "dis-single": lambda: make_student(students.build_dis_single),
    "dis-multi": lambda: make_student(students.build_dis_multi),
    **teachers.NETWORK_FACTORIES,
}


@pytest.fixture(scope="module")
def audio_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audio")
    fault_audio = make_clip(99, 11) + 0.1 * generate_fault("tone", 11)[:, None]
    normal_path = write_audio(directory / "normal.wav", make_clip(100, 60))
    return normal_path, write_audio(directory / "fault.wav", fault_audio)


@pytest.mark.parametrize("name", NETWORK_FACTORIES)
def test_network_exports_compiles_and_runs_in_the_daemon(name, audio_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MIN_RANK_CORRELATION", 0.6)  # Random weights barely separate clips.
    torch.manual_seed(0)
    network = NETWORK_FACTORIES[name]()
    if name not in (*teachers.FAMILIES, "whisper", "ast", "cvae"):
        network.window_s = WINDOW_S
    clips = [make_clip(seed, network.window_s) for seed in range(16)]
    report = package([network], tmp_path / "fp32", clips, name=name)
    assert report.output_error < 1e-4
    assert report.rank_agreement > 0.99
    for precision in PRECISIONS[1:]:
        assert (
            repackage_model(tmp_path / "fp32", tmp_path / precision, clips, precision).size_mb
            < report.size_mb
        )

    # Validation has scored every precision. The commands run one per network, in round-robin order.
    model_directory = tmp_path / PRECISIONS[list(NETWORK_FACTORIES).index(name) % 3]
    options = ("--model", model_directory, "--state", tmp_path / "state")
    normal_path, fault_path = audio_paths
    run_edge_asd("calibrate", "normal", normal_path, *options)
    scores = [
        line["score"] for line in parse_json_lines(run_edge_asd("score", fault_path, "--json", *options))
    ]
    assert len(scores) == 1 + int(11 - network.window_s)
    assert np.isfinite(scores).all()
    subprocess.run([sys.executable, "-m", "edge_asd", "run", "--input", fault_path, *options], check=True)
    assert History(tmp_path / "state").list_machines()

    for precision in PRECISIONS:
        assert_compiles(tmp_path / precision / "model.onnx")
