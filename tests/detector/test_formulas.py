"""Compares the vectorized code with reference loops written from the papers' formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.models.features import WindowFeatures
from edge_asd.models.manifest import Manifest
from edge_asd.models.pooling import pool_relative_deviation, pool_sequence
from edge_asd.scoring.fitting.sampling import (
    ReferenceWindows,
    WindowSampler,
    oversample_view,
    sample_smote_pairs,
)
from edge_asd.scoring.memory_bank import MemoryBank
from edge_asd.scoring.threshold import compute_exceedance_probability, fit_threshold

seeds, sizes = st.integers(0, 2**31), st.integers(1, 5)


def sample_gaussian(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compute_nearest_distances(bank, queries):
    return bank.compute_distances(queries, bank.find_neighbours(queries)[..., :1]).T


def compute_distance(u, v, cosine):
    return 1 - u @ v / np.linalg.norm(u) / np.linalg.norm(v) if cosine else np.linalg.norm(u - v)


@given(seeds, st.integers(2, 30), sizes, sizes, st.floats(0, 30))
def test_rdp_weights_frames_by_distance_from_mean(seed, frame_count, band_count, dim, gamma):
    sequence = sample_gaussian(seed, frame_count, band_count, dim)
    for band, pooled in enumerate(pool_relative_deviation(sequence[None], gamma)[0]):
        band_vectors = sequence[:, band].astype(float)
        errors = [np.linalg.norm(frame - band_vectors.mean(axis=0)) for frame in band_vectors]
        weights = [(1 + error / max(errors)) ** gamma for error in errors]
        expected = sum(weight * frame for weight, frame in zip(weights, band_vectors, strict=True)) / sum(
            weights
        )
        np.testing.assert_allclose(pooled, expected, atol=1e-4)


def test_rdp_of_constant_sequence_is_constant():
    np.testing.assert_array_equal(
        pool_relative_deviation(np.full((1, 4, 2, 3), 5, np.float32), 8), np.full((1, 2, 3), 5)
    )


@given(seeds, st.integers(1, 20), sizes, st.integers(2, 6), st.booleans())
def test_beam_selects_nearest_neighbour_per_band(seed, entry_count, band_count, dim, cosine):
    entries, queries = (
        sample_gaussian(seed, entry_count, band_count, dim),
        sample_gaussian(seed + 1, 3, band_count, dim),
    )
    expected = [
        [
            min(compute_distance(query[band], entry[band], cosine) for entry in entries)
            for band in range(band_count)
        ]
        for query in queries
    ]
    np.testing.assert_allclose(
        compute_nearest_distances(MemoryBank.from_view(entries, cosine), queries), expected, atol=1e-4
    )


@given(seeds, st.integers(8, 20), sizes, st.booleans())
def test_varmin_subtracts_offsets_before_minimum(seed, entry_count, band_count, cosine):
    entries, query = (
        sample_gaussian(seed, entry_count, band_count, 4),
        sample_gaussian(seed + 1, 1, band_count, 4),
    )
    bank = MemoryBank.from_view(entries, cosine).fit_varmin(np.eye(entry_count, dtype=bool))
    actual = compute_nearest_distances(bank, query)[0]
    for band in range(band_count):
        band_vectors = entries[:, band].astype(float)
        neighbours = [
            sorted((compute_distance(u, v, cosine), j) for j, v in enumerate(band_vectors) if j != i)
            for i, u in enumerate(band_vectors)
        ]
        spacing = [np.mean([value for value, _ in row[:4]]) for row in neighbours]
        min_distances = [row[0][0] for row in neighbours]
        neighbour_spacing = [spacing[row[0][1]] for row in neighbours]
        alpha = np.cov(min_distances, neighbour_spacing, ddof=0)[0, 1] / np.var(neighbour_spacing)
        expected = min(
            compute_distance(query[0, band], band_vectors[i], cosine) - alpha * spacing[i]
            for i in range(entry_count)
        )
        assert actual[band] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        ("beam", {"mean": (1, 3, 4)}),
        ("adabeam", {"mean": (1, 3, 4), "max": (1, 3, 4)}),
        ("freq_ap", {"mean": (1, 1, 12)}),
        ("global_ap", {"mean": (1, 1, 4)}),
    ],
)
def test_pooling_method_determines_view_shapes(method, shapes):
    sequence = sample_gaussian(0, 1, 7, 3, 4)
    views = pool_sequence(sequence, Manifest(name="", shape="sequence", method=method))
    assert {name: view.shape for name, view in views.items()} == shapes
    assert views["mean"].mean() == pytest.approx(sequence.mean(), abs=1e-6)


def test_smote_interpolates_target_domain_up_to_20_percent():
    vectors, is_target = sample_gaussian(0, 1000, 3), np.arange(1000) >= 990
    parents, weights = sample_smote_pairs(vectors, is_target, np.eye(1000, dtype=bool), cosine=False)
    synthetic_entries = oversample_view(vectors[:, None], parents, weights, cosine=False)[1000:, 0]
    assert len(synthetic_entries) == 188
    assert is_target[parents].all()
    first, second = vectors[parents.T]
    path_length = np.linalg.norm(synthetic_entries - first, axis=1) + np.linalg.norm(
        second - synthetic_entries, axis=1
    )
    np.testing.assert_allclose(path_length, np.linalg.norm(second - first, axis=1), atol=1e-5)


@given(seeds, st.integers(0, 2999))
def test_coreset_retains_rare_window(seed, rare_index):
    view = sample_gaussian(seed, 3000, 2, 4)
    view[rare_index] += 12
    sampler = WindowSampler(40)
    for start in range(0, 3000, 100):
        rows = slice(start, start + 100)
        sampler.add_windows(
            ReferenceWindows(WindowFeatures(np.arange(3000.0)[rows], {"v": view[rows]}), np.zeros(100, int))
        )
    assert len(sampler.select_coreset()) == 40
    assert rare_index in sampler.select_coreset().features.start_s
    assert 1000 <= len(sampler.get_uniform_sample()) <= 2000
    assert (sampler.select_coreset().features.start_s < 1000).sum() >= 5


@pytest.mark.parametrize("budget", [0.1, 1, 20])
def test_threshold_meets_budget_for_exponential_tail(budget):
    threshold = fit_threshold(np.random.default_rng(0).exponential(size=200_000), 600, budget)
    assert np.exp(-threshold.level) == pytest.approx(compute_exceedance_probability(budget), rel=0.2)
    assert threshold.normalize_scores(np.array([threshold.median, threshold.level])).tolist() == [0, 1]
