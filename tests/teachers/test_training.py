"""Layers trained on top of a teacher: LoRA with its head, and noise-aware layers."""

import pytest
import torch

from edge_asd.audio.synthetic import Machine
from edge_asd.errors import EdgeAsdError
from edge_asd_export.simulation import SceneSimulator
from edge_asd_export.teachers.lora import LoraLinear, LoraNetwork
from edge_asd_export.teachers.noise_aware import NoiseAwareEncoder, NoiseAwareLayer, train_noise_aware
from tests.fixtures.teachers import FAMILIES, make_noise_aware, make_teacher, randomize_zero_parameters


def make_audio(channels=2, duration_s=10):
    return 0.05 * torch.randn(2, duration_s * 16_000, channels, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", [*FAMILIES, "whisper", "wav2vec2", "wavlm"])
def test_lora_is_initially_the_identity_and_merging_preserves_the_output(family):
    encoder, audio = make_teacher(family), make_audio()
    initial_tokens, original_keys = encoder.forward_audio(audio), encoder.state_dict().keys()
    model = LoraNetwork(encoder, keep_head=False)
    torch.testing.assert_close(encoder.forward_audio(audio), initial_tokens)

    merged = randomize_zero_parameters(model).merge_lora()
    assert merged.state_dict().keys() == original_keys
    assert (encoder.forward_audio(audio) - initial_tokens).abs().max() > 1e-3
    torch.testing.assert_close(merged.forward_audio(audio), encoder.forward_audio(audio), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["beats", "eat"])
def test_keep_head_exports_the_embedding_head(family):
    model, audio = (
        randomize_zero_parameters(LoraNetwork(make_teacher(family, depth=1), keep_head=True)),
        make_audio(),
    )
    merged = model.merge_lora()
    assert merged.forward_audio(audio).shape == (2, 256)
    assert not any(isinstance(module, LoraLinear) for module in merged.modules())
    torch.testing.assert_close(
        merged.forward_audio(audio), model.compute_embeddings(audio), atol=1e-4, rtol=0
    )


def test_dis_na_trains_only_the_head_and_lora_in_self_and_cross_attention():
    model = LoraNetwork(make_noise_aware("beats"), keep_head=False).train()
    model.compute_embeddings(make_audio(duration_s=2))[0].square().sum().backward()
    trained_names = {name for name, p in model.named_parameters() if p.grad is not None}
    assert {name for name in trained_names if not name.startswith("exact.")} == {
        f"encoder.{layer}.0.attention.{projection}.{factor}"
        for layer in ("teacher.blocks", "layers")
        for projection in ("query", "key", "value")
        for factor in ("up", "down")
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_untrained_noise_aware_layers_are_the_identity(family):
    base, audio = make_teacher(family), make_audio(duration_s=2)
    torch.testing.assert_close(NoiseAwareEncoder(base).forward_audio(audio), base.forward_audio(audio))


def test_noise_aware_layers_of_a_base_model_have_92_million_parameters():
    with torch.device("meta"):
        assert 12 * sum(p.numel() for p in NoiseAwareLayer(768).parameters()) // 10**6 == 92


def test_noise_aware_layers_reject_a_hugging_face_teacher():
    with pytest.raises(EdgeAsdError, match="BEATs, EAT or Dasheng"):
        NoiseAwareEncoder(make_teacher("wav2vec2"))


def test_missing_far_channel_equals_a_silent_far_channel():
    model, audio = make_noise_aware("dasheng"), make_audio(duration_s=2)
    close_only = model.forward_audio(audio[..., :1])
    assert torch.equal(close_only, model.forward_audio(audio * torch.tensor([1, 0])))
    assert not torch.allclose(close_only, model.forward_audio(audio))


@pytest.fixture(scope="module")
def simulators():
    signals = [Machine(seed).generate_audio(2) for seed in range(16)]
    return [SceneSimulator(signals[seed:8:2], signals[8 + seed :: 2], seed, room_count=2) for seed in (0, 1)]


@pytest.mark.parametrize("family", FAMILIES)
def test_training_reduces_held_out_loss_and_leaves_the_teacher_frozen(family, simulators):
    torch.manual_seed(0)
    model = NoiseAwareEncoder(make_teacher(family, depth=1))
    batches = [simulators[0].generate_batch(step, 4, 1.0) for step in range(24)]
    held_out = simulators[1].generate_batch(0, 16, 1.0)
    initial_loss = model.compute_loss(*held_out).item()
    train_noise_aware(model, batches.__getitem__, 24, learning_rate=3e-3)
    assert model.compute_loss(*held_out).item() < 0.95 * initial_loss
    torch.testing.assert_close(model.teacher.state_dict(), make_teacher(family, depth=1).state_dict())
