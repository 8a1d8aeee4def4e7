import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from edge_asd.audio.synthetic import Machine
from edge_asd.errors import EdgeAsdError
from edge_asd_export.teachers.loader import load_teacher
from tests.fixtures.teachers import write_checkpoint
from tests.teachers.references import make_audio

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


def encode_with_transformers(source, audio):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(source)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    with torch.no_grad():
        return encoder(**extractor(audio[0].numpy(), sampling_rate=16_000, return_tensors="pt"))[0]


def assert_close(tokens, expected):
    np.testing.assert_allclose(tokens, expected, atol=1e-3 * float(expected.abs().max()))


def test_pretrained_whisper_loads_by_repo_id_and_matches_transformers():
    try:
        model = load_teacher("openai/whisper-tiny", 30)
    except EdgeAsdError as error:
        if "Hugging Face hub failed" not in str(error):
            raise
        pytest.skip("the Hugging Face hub is unreachable")
    audio = make_audio().repeat(1, 3)
    assert_close(
        model.forward_audio(audio[..., None])[:, :, 0], encode_with_transformers("openai/whisper-tiny", audio)
    )

    clips = np.stack([Machine(machine).generate_audio(4, seed) for machine in (0, 1) for seed in (0, 1)])
    vectors = load_teacher("openai/whisper-tiny", 4).compute_embeddings(torch.from_numpy(clips)[..., None])
    assert torch.cdist(vectors, vectors).argsort()[:, 1].tolist() == [1, 0, 3, 2]


def test_waveform_encoder_matches_transformers(tmp_path):
    directory = write_checkpoint("wav2vec2", tmp_path)
    assert_close(
        load_teacher(directory).forward_audio(make_audio()[..., None])[:, :, 0],
        encode_with_transformers(directory, make_audio()),
    )


def test_ast_matches_transformers_in_time_major_order(tmp_path):
    directory = write_checkpoint("ast", tmp_path)
    expected = encode_with_transformers(directory, make_audio())[:, 2:].reshape(1, 5, 64, 32).transpose(1, 2)
    assert_close(load_teacher(directory).forward_audio(make_audio()[..., None]), expected[:, :63])


def test_missing_weights_are_rejected(tmp_path):
    weights_path = write_checkpoint("wav2vec2", tmp_path) / "model.safetensors"
    save_file(
        {name: value for name, value in load_file(weights_path).items() if "q_proj" not in name}, weights_path
    )
    with pytest.raises(EdgeAsdError, match="lacks 2 weights"):
        load_teacher(weights_path.parent)


def test_custom_code_and_pickles_are_not_executed(tmp_path):
    directory = write_checkpoint("wav2vec2", tmp_path)
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(EdgeAsdError, match="safetensors"):
        load_teacher(directory)

    (directory / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (directory / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    with pytest.raises(EdgeAsdError, match="custom code"):
        load_teacher(directory)
    assert not (tmp_path / "executed").exists()


def test_non_audio_model_is_rejected(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(EdgeAsdError, match="cannot be a teacher"):
        load_teacher(tmp_path)
