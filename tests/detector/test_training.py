"""The embedded model's simulation and training."""

import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner
from scipy.signal import coherence

from edge_asd.audio import RATE_HZ, synthetic
from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY, load_model
from edge_asd_export.cli import main
from edge_asd_export.embedded.objective import TorchOps, compute_window_inputs
from edge_asd_export.embedded.training import load_network
from edge_asd_export.simulation import SceneSimulator, rooms


def test_runtime_features_match_training_features(model):
    audio = synthetic.simulate_two_microphones(synthetic.Machine().generate_audio(10), snr_db=0)
    network, hops = (
        load_network(EMBEDDED_MODEL_DIRECTORY),
        torch.tensor(audio).reshape(1, 10, RATE_HZ, 2).transpose(2, 3),
    )
    with torch.no_grad():
        views, _ = network.window(
            **compute_window_inputs(network.hop, hops, TorchOps(torch.device("cpu")))[1]
        )
    actual = model.extract_features(audio).views
    for name, expected in zip(("level", "peaks", "fluctuation"), views[0, 0], strict=True):
        np.testing.assert_allclose(actual[name].ravel(), expected, rtol=1e-4, atol=1e-3)


def test_embedded_model_is_under_2_mb():
    assert sum(file.stat().st_size for file in EMBEDDED_MODEL_DIRECTORY.iterdir()) < 2_000_000


def test_scenes_are_reproducible_and_within_snr_range():
    def generate_scenes():
        return SceneSimulator(
            [synthetic.Machine().generate_audio(2)], [synthetic.generate_factory_noise(2)], room_count=2
        ).generate_batch(5, 32, 1, 2)

    close, far, clean = generate_scenes()
    assert all(map(torch.equal, generate_scenes(), (close, far, clean)))
    snr_db = 10 * torch.log10(clean.var(dim=1) / (close - clean).var(dim=1))
    assert -10.5 < snr_db.min() < -5
    assert 5 < snr_db.max() < 10.5


@pytest.mark.parametrize("seed", range(3))
def test_hall_has_its_reverberation_time_and_a_diffuse_tail(seed):
    rng = np.random.default_rng(seed)
    hall = rooms.sample_acoustics(rng, is_hall=True)
    responses = rooms.compute_responses(hall, rng)
    tails = responses[:, :, -RATE_HZ // 2 :]
    early_db, late_db = 10 * np.log10(np.square(tails).reshape(12, 2, -1).mean(axis=(0, 2)))
    assert 60 * 0.25 / (early_db - late_db) == pytest.approx(hall.rt60_s, rel=0.1)
    stationary_tails = tails * 10 ** (3 * np.arange(RATE_HZ // 2) / RATE_HZ / hall.rt60_s)
    frequencies_hz, tail_coherence = coherence(*stationary_tails, RATE_HZ, nperseg=512)
    assert tail_coherence[:, 1].mean() > 0.5 > 3 * tail_coherence[:, frequencies_hz > 4000].mean()


def test_hall_fraction_selects_the_number_of_long_responses():
    responses = rooms.simulate_room_responses(3, seed=0, hall_fraction=2 / 3)
    assert responses[..., rooms.ROOM_RESPONSE_SAMPLES :].any(axis=(1, 2, 3)).tolist() == [False, True, True]


@pytest.mark.parametrize("extra_options", [[], ["--from-scratch"]])
def test_train_embedded_is_reproducible_and_output_loads(tmp_path, model, extra_options):
    soundfile.write(tmp_path / "pump.wav", synthetic.Machine().generate_audio(4), RATE_HZ)
    trained = []
    for name in "ab":
        options = [
            "--machines",
            tmp_path,
            "--steps",
            3,
            "--batch",
            2,
            "--out",
            tmp_path / name,
            *extra_options,
        ]
        result = CliRunner().invoke(main, ["train-embedded", *map(str, options)])
        assert result.exit_code == 0, result.output
        trained.append(load_model(tmp_path / name))
    assert trained[0].fingerprint == trained[1].fingerprint != model.fingerprint
    audio = synthetic.simulate_two_microphones(synthetic.Machine().generate_audio(10))
    assert (
        np.abs(
            trained[0].extract_features(audio).views["level"] - model.extract_features(audio).views["level"]
        ).mean()
        < 3
    )
