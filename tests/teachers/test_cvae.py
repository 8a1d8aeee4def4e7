import json

import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

from edge_asd.audio.synthetic import MACHINE_RMS, Machine, generate_fault
from edge_asd.errors import EdgeAsdError
from edge_asd.evaluation.metrics import compute_auc
from edge_asd.models.loader import load_model
from edge_asd_export.cli import main
from edge_asd_export.cvae import adaptation, training
from edge_asd_export.cvae.adaptation import adapt_cvae, augment_patches
from edge_asd_export.cvae.model import PATCH_FRAMES, WEIGHTS_FILE, FrozenMixture, load_cvae
from edge_asd_export.cvae.patches import PatchDataset
from edge_asd_export.cvae.training import fit_mixture, train_cvae


@pytest.fixture(scope="module", autouse=True)
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "BATCH_SIZE", 4)
        patch.setattr(adaptation, "PATCHES_PER_CLASS", 4)
        yield


def make_clips(seeds, fault_db=None):
    gain = 0 if fault_db is None else MACHINE_RMS * 10 ** (fault_db / 20)
    return [Machine().generate_audio(10, seed) + gain * generate_fault("tone", 10) for seed in seeds]


@pytest.fixture(scope="module")
def normal_clips():
    return make_clips(range(16))


@pytest.fixture(scope="module")
def model(normal_clips):
    return train_cvae(normal_clips, steps=12, device="cpu")


@given(st.integers(1, 4), st.sampled_from([1e-2, 1, 30]))
def test_mixture_matches_scikit_learn_at_any_distance(component_count, query_scale):
    rng = np.random.default_rng(component_count)
    points = rng.normal(size=(300, 16)) @ rng.normal(size=(16, 16)) / 10
    reference = GaussianMixture(component_count, reg_covar=1e-5, random_state=0).fit(points)
    mixture = FrozenMixture(
        *map(torch.from_numpy, (reference.weights_, reference.means_, reference.precisions_cholesky_))
    )
    queries = query_scale * rng.normal(size=(8, 16))
    scores = mixture(torch.from_numpy(queries).float())
    np.testing.assert_allclose(scores, -reference.score_samples(queries), rtol=1e-4, atol=1e-3)


def test_training_is_deterministic_and_detects_a_high_snr_fault(model, normal_clips):
    held_out_clips = make_clips(range(20, 26))
    assert compute_auc(model.score(held_out_clips), model.score(make_clips(range(30, 36), fault_db=0))) == 1
    assert (
        train_cvae(normal_clips, steps=12, device="cpu").score(held_out_clips).tolist()
        == model.score(held_out_clips).tolist()
    )


def test_regularisation_bounds_the_minimum_variance(model, normal_clips):
    def compute_min_variance(regularisation):
        whitening = fit_mixture(model, normal_clips[:8], regularisation, device="cpu").exact.mixture.whitening
        return float(torch.linalg.matrix_norm(whitening, 2).max() ** -2)

    assert compute_min_variance(0) < 1e-5 <= compute_min_variance(1e-5) * 1.001


def test_adaptation_detects_a_low_snr_fault_and_preserves_the_mixture(model, normal_clips):
    held_out_clips, fault_clips = make_clips(range(20, 28)), make_clips(range(30, 38), fault_db=-15)
    initial_scores = model.score(held_out_clips + fault_clips)
    adapted = adapt_cvae(model, normal_clips, make_clips([40], fault_db=-15), steps=50, device="cpu")
    assert compute_auc(adapted.score(held_out_clips), adapted.score(fault_clips)) > max(
        0.9, compute_auc(initial_scores[:8], initial_scores[8:])
    )
    torch.testing.assert_close(adapted.exact.mixture.state_dict(), model.exact.mixture.state_dict())
    assert model.score(held_out_clips + fault_clips).tolist() == initial_scores.tolist()


def test_splits_are_disjoint_and_cover_all_frames():
    dataset = PatchDataset(
        [Machine().generate_audio(100), Machine().generate_audio(3), Machine().generate_audio(5)]
    )
    first, second = (set((starts[:, None] + np.arange(PATCH_FRAMES)).flat) for starts in dataset.split_starts)
    assert not first & second
    assert len(first | second) == len(dataset.frames)


def test_augmentation_gain_is_at_most_6_db():
    gains_db = augment_patches(torch.zeros(50, PATCH_FRAMES, 64)) * 10 / np.log(10)
    assert 4 < gains_db.abs().max() <= 6


@pytest.mark.parametrize(
    ("clips", "message"),
    [
        ([], r"4\.13 s or more"),
        ([np.ones(16_000)] * 20, r"4\.13 s or more"),
        (make_clips([0]), "Too little audio"),
        ([np.zeros(160_000)] * 8, "silent"),
        ([np.full(160_000, np.nan)], "NaN"),
    ],
)
def test_unusable_audio_is_rejected(clips, message):
    with pytest.raises(EdgeAsdError, match=message):
        train_cvae(clips)


def run_cvae(*arguments):
    return CliRunner().invoke(main, ["cvae", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, normal_clips):
    """A directory with recordings/, fault.wav, and the model/ that `cvae train` writes."""
    directory = tmp_path_factory.mktemp("cvae")
    (directory / "recordings").mkdir()
    for index, clip in enumerate(normal_clips):
        soundfile.write(directory / f"recordings/{index}.wav", clip, 16_000, "FLOAT")
    soundfile.write(directory / "fault.wav", make_clips([40], fault_db=-10)[0][:32_000], 16_000, "FLOAT")
    result = run_cvae(
        "train", directory / "recordings", "--out", directory / "model", "--steps", 12, "--json"
    )
    assert json.loads(result.stdout)["output_error"] < 1e-4
    return directory


def test_runtime_scores_match_torch_after_train_and_adapt(work_directory, model):
    arguments = [work_directory / "model", work_directory / "recordings"]
    arguments += ["--fault", work_directory / "fault.wav", "--steps", 10]
    assert run_cvae("adapt", *arguments, "--out", work_directory / "adapted").exit_code == 0
    (fault_clip,) = make_clips([41], fault_db=-10)
    raw_scores = {}
    for name in ("model", "adapted"):
        exported = load_model(work_directory / name)
        assert exported.manifest.scorer == "direct"
        raw_scores[name] = exported.extract_features(fault_clip[:, None]).views["likelihood"].item()
        assert raw_scores[name] == pytest.approx(
            load_cvae(work_directory / name).score([fault_clip])[0], rel=1e-4
        )
    assert raw_scores["adapted"] != raw_scores["model"]


def test_compare_accepts_a_cvae_model(work_directory):
    arguments = ["compare", str(work_directory / "recordings"), str(work_directory / "model"), "--json"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    assert str(work_directory / "model") in result.stdout


def test_adapt_rejects_invalid_fault_input_without_writing_output(work_directory, tmp_path):
    soundfile.write(tmp_path / "click.wav", np.linspace(0, 1, 800), 16_000)
    soundfile.write(tmp_path / "silence.wav", np.zeros(32_000), 16_000)
    for fault_options, message in [
        ([], "no usable recording of a fault"),
        (["--fault", work_directory / "recordings/3.wav"], "also among the normal recordings"),
        (["--fault", tmp_path / "click.wav"], "too short"),
        (["--fault", tmp_path / "silence.wav"], "is silent"),
    ]:
        result = run_cvae(
            "adapt",
            work_directory / "model",
            work_directory / "recordings",
            *fault_options,
            "--out",
            tmp_path / "out",
        )
        assert result.exit_code == 1
        assert message in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"click.wav", "silence.wav"}


def test_corrupt_or_newer_weights_are_rejected(model, tmp_path):
    content = model.to_bytes()
    for modified_content, message in [
        (content[:-1], "corrupt"),
        (content.replace(b'format":"1', b'format":"2'), "newer"),
    ]:
        (tmp_path / WEIGHTS_FILE).write_bytes(modified_content)
        with pytest.raises(EdgeAsdError, match=message):
            load_cvae(tmp_path)
