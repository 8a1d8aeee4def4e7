import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from edge_asd.errors import EdgeAsdError
from edge_asd_export.teachers.beats import BEATs
from edge_asd_export.teachers.dasheng import Dasheng
from edge_asd_export.teachers.eat import EAT
from edge_asd_export.teachers.loader import load_teacher
from tests.fixtures.teachers import (
    FAMILIES,
    LAYOUT_FACTORIES,
    make_random_checkpoint,
    make_teacher,
    save_checkpoint,
    write_checkpoint,
)
from tests.teachers import references


@pytest.mark.parametrize("name", ["beats", "beats-audioset", "eat", "dasheng"])
def test_tokens_match_an_independent_implementation(name):
    model = make_teacher("beats", finetuned=True) if name == "beats-audioset" else make_teacher(name)
    expected = np.load(references.REFERENCE_PATH)[name]
    audio = references.make_audio()[..., None]
    runtime_input = torch.from_numpy(model.inputs[0].compute_tensor(audio.numpy()))
    for frames in (model.compute_inputs(audio)[0], runtime_input):
        tokens = model.encode_tokens(frames)[0, :: references.TOKEN_STRIDE]
        np.testing.assert_allclose(tokens, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("family", "grid_shape"), [("beats", (62, 8)), ("eat", (63, 8)), ("dasheng", (250, 1))]
)
def test_teacher_is_frozen_and_records_its_provenance(family, grid_shape, tmp_path):
    path = write_checkpoint(family, tmp_path)
    model = load_teacher(str(path))
    audio = references.make_audio()[..., None]
    assert model.forward_audio(audio).shape == (1, *grid_shape, 32)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(model.compute_embeddings(audio), model.train().compute_embeddings(audio))
    weights_path = path / "model.safetensors" if family == "eat" else path
    sha256 = hashlib.sha256(weights_path.read_bytes()).hexdigest()
    assert model.provenance == {"family": family, "source": path.name, "sha256": sha256}


@pytest.mark.parametrize("family", ["beats", "eat"])
def test_token_grid_is_indexed_by_time_then_band(family):
    model = make_teacher(family, depth=1)
    frames = torch.randn(1, 998, 128, generator=torch.Generator().manual_seed(0))
    perturbed = frames.clone()
    perturbed[:, 20 * 16 : 21 * 16, 5 * 16 : 6 * 16] *= -3
    token_change = (model(perturbed) - model(frames))[0].norm(dim=2)
    assert divmod(int(token_change.argmax()), 8) == (20, 5)


@pytest.mark.parametrize(
    ("build_network", "expected_millions"),
    [
        (lambda: BEATs(LAYOUT_FACTORIES["beats"](768, 12, 12)[0]), 90.31),
        (lambda: EAT(LAYOUT_FACTORIES["eat"](768, 12, 12)[0], position_count=0), 85.25),
        (lambda: Dasheng({"embed_dim": 1536}), 1134.05),  # The paper's 1133.66 excludes position embeddings.
    ],
)
def test_parameter_counts_match_the_published_models(build_network, expected_millions):
    with torch.device("meta"):
        assert sum(p.numel() for p in build_network().parameters()) / 1e6 == pytest.approx(
            expected_millions, abs=0.01
        )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("expected_error", ["is missing", "has shape", "contains NaN", "is unknown"])
def test_error_names_the_invalid_weight(family, expected_error, tmp_path):
    config, weights = make_random_checkpoint(family)
    name = next(name for name in weights if name.endswith(("1.fc2.weight", "1.mlp.fc2.weight")))
    weight = weights.pop(name)
    weights |= {
        "is missing": {},
        "has shape": {name: weight[1:].clone()},
        "contains NaN": {name: weight * torch.nan},
        "is unknown": {name: weight, f"{name}_2": weight.clone()},
    }[expected_error]
    with pytest.raises(EdgeAsdError, match=f"{name}.*{expected_error}"):
        load_teacher(save_checkpoint(family, tmp_path, config, weights))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("beats", {"layer_norm_first": True}, "layer_norm_first"),
        ("beats", {"encoder_attention_heads": 5}, "5 heads"),
        ("beats", {"encoder_embed_dim": "32"}, "is invalid"),
        ("beats", {"max_distance": 80}, "max_distance"),
        ("beats", {"encoder_layers": 1}, "is unknown"),
        ("eat", {"layer_norm_first": True}, "layer_norm_first"),
        ("dasheng", {"hop_size": 320}, "hop_size"),
        ("dasheng", {"patch_stride": [64, 2]}, "overlapping"),
    ],
)
def test_unsupported_config_value_is_rejected(family, overrides, message, tmp_path):
    config, weights = make_random_checkpoint(family)
    with pytest.raises(EdgeAsdError, match=message):
        load_teacher(save_checkpoint(family, tmp_path, config | overrides, weights))


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_is_not_executed(tmp_path):
    config, weights = make_random_checkpoint("beats")
    path = save_checkpoint(
        "beats", tmp_path, config | {"note": TouchOnUnpickle(tmp_path / "executed")}, weights
    )
    with pytest.raises(EdgeAsdError, match="pickled code is never run"):
        load_teacher(path)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("family", ["beats", "eat"])
@pytest.mark.parametrize("retained_fraction", [0, 0.001, 0.5])
def test_truncated_checkpoint_is_rejected(family, retained_fraction, tmp_path):
    path = write_checkpoint(family, tmp_path)
    weights_path = path / "model.safetensors" if path.is_dir() else path
    weights_path.write_bytes(
        weights_path.read_bytes()[: int(retained_fraction * weights_path.stat().st_size)]
    )
    with pytest.raises(EdgeAsdError, match="cannot be read as a checkpoint"):
        load_teacher(path)


def test_error_names_a_path_that_is_not_a_checkpoint(tmp_path):
    (tmp_path / "page.pt").write_text("<!DOCTYPE html><title>Sign in</title>")
    torch.save([1, 2], tmp_path / "list.pt")
    torch.save({"cfg": {}, "model": {"weight": torch.ones(1)}}, tmp_path / "other.pt")
    (tmp_path / "empty").mkdir()
    for name in ("page.pt", "list.pt", "other.pt", "empty", "absent", "absent/beats.pt"):
        with pytest.raises(EdgeAsdError, match=name):
            load_teacher(tmp_path / name)


def test_fp16_safetensors_match_the_fp32_checkpoint(tmp_path):
    config, weights = make_random_checkpoint("dasheng")
    fp16_weights = {name: weight.half() for name, weight in weights.items()}
    save_file(fp16_weights, tmp_path / "Dasheng.SAFETENSORS", {"config": json.dumps(config)})
    audio = references.make_audio()[..., None]
    tokens = load_teacher(tmp_path / "Dasheng.SAFETENSORS").forward_audio(audio)
    torch.testing.assert_close(tokens, make_teacher("dasheng").forward_audio(audio), atol=0.02, rtol=0)


def test_window_longer_than_the_position_embedding_is_rejected(tmp_path):
    path = write_checkpoint("dasheng", tmp_path)
    assert load_teacher(path, 10.08).forward_audio(torch.randn(1, 161_280, 1)).shape[1] == 252
    with pytest.raises(EdgeAsdError, match=r"1 to 10\.08 s, not 12 s"):
        load_teacher(path, 12)
