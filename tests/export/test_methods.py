"""Tests each component of the papers against its formula or its intended effect."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

from edge_asd.models.inputs import Input
from edge_asd_export import students
from edge_asd_export.corpus import ClipDataset, ClipInfo, Corpus
from edge_asd_export.distillation import nrft
from edge_asd_export.distillation.discriminative import (
    SubClusterAdaCos,
    apply_mixup,
    build_schedule,
    get_batch_indices,
)
from edge_asd_export.distillation.features import concatenate_views
from edge_asd_export.distillation.labels import assign_labels, compute_cluster_count
from edge_asd_export.distillation.recipes import DistillationSettings
from edge_asd_export.network import compute_input
from tests.fixtures.recordings import make_clip


@pytest.mark.parametrize(
    ("build_network", "parameter_count", "embedding_dim"),
    [(students.build_dis_single, 2_495_568, 256), (students.build_dis_multi, 5_000_432, 512)],
)
def test_students_have_the_published_size(build_network, parameter_count, embedding_dim):
    student = build_network().eval()
    assert sum(parameter.numel() for parameter in student.parameters()) == parameter_count
    assert student.forward_audio(torch.zeros(1, 160_000, 1)).shape == (1, embedding_dim)


def test_student_spectrogram_matches_normalised_torch_stft():
    spec, signal = students.build_dis_single().inputs[1], torch.from_numpy(make_clip(0)[:, 0])
    window = torch.hann_window(1024)
    stft = torch.stft(signal, 1024, 512, window=window, pad_mode="constant", return_complex=True)
    expected = stft.abs()[13:] / window.norm()
    np.testing.assert_allclose(spec.compute_tensor(make_clip(0)[None])[0].T, expected, atol=1e-5)


@given(
    st.builds(
        Input,
        name=st.just("x"),
        kind=st.sampled_from(["waveform", "spectrum", "frames", "frames"]),
        channel=st.integers(0, 1),
        frame_samples=st.sampled_from([400, 1024]),
        window=st.sampled_from(["hann", "symmetric_hann", "povey"]),
        padding=st.sampled_from(["none", "zeros", "reflect"]),
        remove_mean=st.booleans(),
        preemphasis=st.sampled_from([0, 0.97]),
        power=st.sampled_from([1, 2]),
        mels=st.sampled_from([0, 40]),
        mel_style=st.sampled_from(["kaldi", "htk", "slaney"]),
        log_floor=st.sampled_from([None, 1e-3]),
    ),
    st.integers(1, 2),
)
def test_torch_front_end_matches_the_runtime_front_end(spec, channels):
    audio = make_clip(0)[None, :8000, :channels]
    expected = spec.compute_tensor(audio)
    assert expected.dtype == np.float32
    actual = compute_input(spec, torch.from_numpy(audio))
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_sub_cluster_adacos_matches_its_formula():
    torch.manual_seed(0)
    criterion, embeddings, labels = SubClusterAdaCos(3, 5), torch.randn(4, 5), torch.rand(4, 3).softmax(1)
    expected = 0
    for embedding, weights in zip(embeddings, labels, strict=True):
        cosines = [torch.cosine_similarity(embedding, centre, dim=0).item() for centre in criterion.centres]
        terms = np.exp(math.sqrt(2) * math.log(47) * np.array(cosines)).reshape(3, 16)
        expected -= weights.numpy() @ np.log(terms.sum(1) / terms.sum()) / 4
    assert criterion(embeddings, labels).item() == pytest.approx(expected, rel=1e-5)


def test_mixup_mixes_audio_and_labels_with_equal_weights_at_the_given_probability():
    torch.manual_seed(0)
    audio = torch.randn(400, 6, 2)
    mixed_audio, labels = apply_mixup(audio, torch.eye(400), 0.5)
    torch.testing.assert_close(mixed_audio, torch.einsum("ij,jsc->isc", labels, audio))
    assert 0.4 < (labels.diagonal() < 1).float().mean() < 0.6
    assert torch.equal(apply_mixup(audio, torch.eye(400), 0)[0], audio)


@given(st.integers(1, 30), st.integers(1, 40))
def test_each_epoch_is_a_permutation_of_the_clips(clip_count, batch_size):
    batches = [get_batch_indices(clip_count, step, batch_size, 0) for step in range(clip_count)]
    epochs = np.concatenate(batches).reshape(batch_size, clip_count)
    assert (np.sort(epochs) == np.arange(clip_count)).all()


def test_hyperparameters_match_the_papers_with_lower_bounds_for_small_datasets():
    def get_hyperparameters(clip_count, recipe="dis-multi"):
        schedule, batch_size = build_schedule(clip_count, DistillationSettings(recipe), 0)
        return schedule.steps, batch_size, schedule.learning_rate, schedule.warmup_steps

    assert get_hyperparameters(16_000) == (4000, 64, 1e-3, 0)
    assert get_hyperparameters(150) == (200, 16, 1e-3, 0)
    assert get_hyperparameters(16_000, "dis-na") == (50_000, 8, 1e-4, 5000)
    assert [compute_cluster_count(count, None, True) for count in (16, 150, 1000, 5000)] == [4, 8, 8, 40]
    assert [compute_cluster_count(150, 0.2, is_only_machine) for is_only_machine in (False, True)] == [1, 2]


def test_gevd_whitens_the_noise_and_sorts_components_by_variance_ratio():
    rng = np.random.default_rng(0)
    noise, features = rng.normal(size=(2, 2000, 6)) * [1, 2, 3, 1, 2, 3]
    features[:, 3] *= 4
    projection = nrft.fit_gevd(features, noise, 3)
    np.testing.assert_allclose(np.cov(noise @ projection, rowvar=False), np.eye(3), atol=0.06)
    assert np.abs(projection[:, 0]).argmax() == 3


def test_concatenated_views_have_equal_total_variance():
    rng = np.random.default_rng(0)
    views = {
        "wide": rng.normal(-60, 30, (50, 400)),
        "narrow": rng.normal(0, 0.1, (50, 2)),
        "constant": np.ones((50, 1)),
    }
    variances = concatenate_views(views, views).var(axis=0)
    np.testing.assert_allclose([variances[:400].sum(), variances[400:].sum()], 1)


def assign_classes(features, settings, attributes=None, target_flags=None, **reference_features):
    """Return the classes of one machine's clips, whose teacher features are the rows of `features`."""
    feature_table = np.concatenate([features, *reference_features.values()])
    datasets = {role: ClipDataset(None, [], 1) for role in ("normal", "noise", "clean", "test", "fault")}
    table_index = 0  # Stored as the clip's offset.
    for role, role_features in {"normal": features, **reference_features}.items():
        for index in range(len(role_features)):
            is_target, attribute = target_flags and target_flags[index], attributes and attributes[index]
            datasets[role].info.append(ClipInfo(table_index, 0, 1, "", is_target, attribute))
            table_index += 1
    extractor = SimpleNamespace(
        extract_views=lambda clips, title: {"x": feature_table[[clip.offset_bytes for clip in clips.info]]}
    )
    return assign_labels(Corpus(**datasets), settings, extractor).classes


@pytest.mark.parametrize("reference_role", ["noise", "clean"])
def test_nrft_clusters_by_operating_mode_instead_of_noise(reference_role):
    rng = np.random.default_rng(0)
    modes = np.arange(100) % 2
    clean = rng.normal(0, 0.1, (100, 20)) + np.outer(modes, np.arange(20) == 0)
    noises = rng.normal(size=(2, 100, 20)) * np.where(np.arange(20) < 10, 0.1, 3)
    reference_features = {reference_role: clean if reference_role == "clean" else noises[1]}

    def compute_rand_score(recipe):
        settings = DistillationSettings(recipe, cluster_percent=2, nrft_dimensions=1)
        return adjusted_rand_score(modes, assign_classes(clean + noises[0], settings, **reference_features))

    assert compute_rand_score("dis-multi-pl") < 0.1 < 0.9 < compute_rand_score("dis-multi")


def test_attributes_take_precedence_and_dis_makes_the_target_domain_one_class():
    indices = np.arange(40)
    features = (indices % 2)[:, None] * 1.0
    attributes, target_flags = list(map(str, indices % 5)), list(indices >= 36)

    def assert_partition(expected, settings, **labels):
        assert adjusted_rand_score(expected, assign_classes(features, settings, **labels)) == 1

    assert_partition(indices % 5, DistillationSettings(), attributes=attributes)
    assert_partition(
        indices % 2,
        DistillationSettings(ignore_attributes=True),
        attributes=attributes,
        target_flags=target_flags,
    )
    assert_partition(
        np.where(target_flags, 2, indices % 2), DistillationSettings("dis"), target_flags=target_flags
    )
