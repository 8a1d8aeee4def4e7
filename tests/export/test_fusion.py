"""Fused models, and windowed models with a hop above one second."""

import json
import pickle
import shutil

import numpy as np
import pytest

from edge_asd.audio import RATE_HZ
from edge_asd.audio.synthetic import generate_fault
from edge_asd.detector import Detector
from edge_asd.errors import ConfigError
from edge_asd.models.features import WindowFeatures
from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY, load_model
from edge_asd.models.manifest import read_manifest
from edge_asd_export.validation import fit_clip_bank
from tests.fixtures.recordings import make_clip, run_edge_asd_export


@pytest.fixture(scope="module")
def fused_directory(tmp_path_factory, distill_command):
    output_directory = tmp_path_factory.mktemp("fused") / "model"
    distill_command(output_directory, "--recipe", "dis-single", "--fuse", "--window-s", 5, "--hop-s", 3)
    return output_directory


def copy_model(source_directory, output_directory, **manifest_changes):
    shutil.copytree(source_directory, output_directory)
    path = output_directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | manifest_changes))
    return output_directory


@pytest.mark.parametrize("channel_count", [1, 2])
def test_fused_views_are_the_embedded_views_and_a_unit_embedding(fused_directory, tmp_path, channel_count):
    embedded = load_model(
        copy_model(EMBEDDED_MODEL_DIRECTORY, tmp_path / "model", window_samples=5 * RATE_HZ)
    )
    fused = pickle.loads(pickle.dumps(load_model(fused_directory)))
    for audio in (make_clip(0, 7)[:, :channel_count], make_clip(0, 2)[:, :channel_count]):
        actual, expected = fused.extract_features(audio), embedded.extract_features(audio)
        np.testing.assert_allclose(np.linalg.norm(actual.views.pop("embedding"), axis=2), 1, rtol=1e-5)
        np.testing.assert_equal(vars(actual), vars(expected))


@pytest.mark.parametrize(
    ("stride", "block_samples", "expected_rows"),
    [(1, 7001, [0, 0, 0, 3, 3, 3, 6, 6]), (1, 10**6, [0, 0, 0, 3, 3, 3, 6, 6]), (2, 7001, [0, 0, 4, 6])],
)
def test_windows_between_hops_repeat_the_latest_embedding(
    fused_directory, tmp_path, stride, block_samples, expected_rows
):
    audio, model = make_clip(1, 12), load_model(fused_directory)
    every_second = load_model(copy_model(fused_directory, tmp_path / "model", hop_samples=RATE_HZ))
    expected = every_second.extract_features(audio).views["embedding"]
    streams = [model.create_stream(2, stride) for _ in range(2)]
    parts = [
        model.push_blocks(
            [(streams[0], -audio[start : start + 3000]), (streams[1], audio[start:][:block_samples])]
        )[1]
        for start in range(0, len(audio), block_samples)
    ]
    actual = WindowFeatures.concatenate(parts)
    assert actual.start_s.tolist() == list(range(0, 8, stride))
    assert len(np.unique(expected, axis=0)) == 8
    np.testing.assert_array_equal(actual.views["embedding"], expected[expected_rows])


def test_fused_bank_scores_both_parts_and_detects_a_fault(fused_directory):
    model = load_model(fused_directory)
    detector = Detector(model, fit_clip_bank(model, [make_clip(seed) for seed in range(16)]))
    assert {"embedding", "level", "lost_tone"} <= {name for name, _ in detector.bank.scorers[0].components}
    (normal,) = detector.push_block(make_clip(20))
    detector.reset_state()
    (fault,) = detector.push_block(
        make_clip(20) + 0.05 * generate_fault("leak", 5, 0)[:, None] * np.float32([1, 0.1])
    )
    assert normal.score < 1 < fault.score


def test_export_converts_only_the_student_of_a_fused_model(fused_directory, recordings, tmp_path):
    run_edge_asd_export(
        "export", fused_directory, recordings, "--out", tmp_path / "model", "--precision", "fp16"
    )
    original, converted = read_manifest(fused_directory), read_manifest(tmp_path / "model")
    assert (converted.shape, converted.precision, converted.hop_samples) == ("fused", "fp16", 3 * RATE_HZ)
    assert [name for name in original.members if converted.sha256[name] != original.sha256[name]] == [
        "model.onnx"
    ]


def test_only_models_that_need_format_2_use_it(fused_directory, student_directory):
    fused, student = (
        json.loads((path / "manifest.json").read_text()) for path in (fused_directory, student_directory)
    )
    assert (fused["format"], student["format"], "hop_samples" in student) == (2, 1, False)


@pytest.mark.parametrize(
    "changes",
    [
        {"hop_samples": 6 * RATE_HZ},
        {"hop_samples": 24000},
        {"window_samples": 72000},
        {"members": ["model.onnx"]},
    ],
)
def test_inconsistent_manifest_is_rejected_with_its_key(fused_directory, tmp_path, changes):
    with pytest.raises(ConfigError, match=next(iter(changes))):
        load_model(copy_model(fused_directory, tmp_path / "model", **changes))
