import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sklearn_metrics

from edge_asd.evaluation import metrics
from edge_asd.evaluation.metrics import ScoreHistogram, compute_confidence_intervals

SCORES_WITH_TIES = st.lists(st.integers(-8, 8), min_size=1, max_size=60)


@given(SCORES_WITH_TIES, SCORES_WITH_TIES)
def test_metrics_match_scikit_learn(normal, anomalous):
    labels, scores = [0] * len(normal) + [1] * len(anomalous), normal + anomalous
    expected_auc = sklearn_metrics.roc_auc_score(labels, scores)
    assert metrics.compute_auc(normal, anomalous) == pytest.approx(expected_auc)
    expected_pauc = sklearn_metrics.roc_auc_score(labels, scores, max_fpr=0.1)
    assert metrics.compute_pauc(normal, anomalous) == pytest.approx(expected_pauc)
    expected_aupr = sklearn_metrics.average_precision_score(labels, scores)
    assert metrics.compute_aupr(normal, anomalous) == pytest.approx(expected_aupr)
    fpr, tpr, _ = sklearn_metrics.roc_curve(labels, scores, drop_intermediate=False)
    np.testing.assert_allclose(metrics.compute_roc_curve(normal, anomalous), [fpr, tpr])
    histogram = ScoreHistogram.from_scores(normal, anomalous)
    assert histogram.compute_tpr(0.1) == pytest.approx(tpr[fpr <= 0.1].max())


def test_pauroc_is_the_mean_tpr_below_max_fpr():
    assert metrics.compute_pauroc(np.arange(200), [198.5, 500, 0], 0.01) == pytest.approx((1 / 3 + 2 / 3) / 2)


@pytest.mark.parametrize("normal", [[], [0.0, np.nan]])
def test_empty_or_nan_scores_are_rejected(normal):
    with pytest.raises(ValueError, match="NaN"):
        metrics.compute_auc(normal, [1.0])


def test_interval_is_wide_for_few_perfectly_separated_clips():
    histogram = ScoreHistogram.from_scores([0, 1, 2], [5, 6, 7])
    [(low, high)] = compute_confidence_intervals(histogram, [lambda draw: draw.compute_pauroc(1)])
    assert low < 0.5
    assert high == pytest.approx(1)


def test_interval_at_a_fixed_threshold_is_the_exact_binomial_interval():
    histogram = ScoreHistogram.from_scores(np.zeros(100_000), [1] * 30 + [-1] * 20)
    [interval] = compute_confidence_intervals(histogram, [lambda draw: draw.compute_tpr(0.01)])
    assert interval == pytest.approx(stats.binomtest(30, 50).proportion_ci(), abs=0.015)


def test_intervals_have_nominal_coverage_and_bounded_width():
    rng = np.random.default_rng(0)
    expected = [stats.norm.cdf(2 / np.sqrt(2)), stats.norm.cdf(2 - stats.norm.ppf(0.9))]
    functions = [lambda draw: draw.compute_pauroc(1), lambda draw: draw.compute_tpr(0.1)]
    histograms = [ScoreHistogram.from_scores(*rng.normal([[0], [2]], 1, (2, 100))) for _ in range(40)]
    intervals = np.array([compute_confidence_intervals(histogram, functions) for histogram in histograms])
    assert ((intervals[..., 0] <= expected) & (expected <= intervals[..., 1])).mean(0).min() >= 0.92
    assert np.ptp(intervals, axis=-1).mean(0)[0] < 0.12
