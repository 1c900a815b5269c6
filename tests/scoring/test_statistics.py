from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from enformer_mm.data.samples import Sample
from enformer_mm.scoring.classification import ClassifiedSample, summarise_classifications
from enformer_mm.scoring.intervals import (
    apply_holm_correction,
    compute_paired_p_value,
    estimate_mean,
    replace_degenerate_interval,
)


def simulate_dice_scores(rng, count):
    """Return `count` scores from Beta(9, 1), zeroed with probability 0.05 (mean 0.95 × 0.9)."""
    return rng.beta(9, 1, count) * (rng.random(count) > 0.05)


def simulate_video_scores(rng, video_count=12, frame_count=15):
    """Return zero-mean scores correlated within each video, and the group name of each score.

    There are `video_count` videos of `frame_count` frames.
    """
    values = rng.normal(size=(video_count, 1)) + 0.3 * rng.normal(size=(video_count, frame_count))
    return values.ravel(), [f"v{i // frame_count}" for i in range(values.size)]


@pytest.mark.parametrize(
    ("simulate", "mean"),
    [
        (lambda rng: (simulate_dice_scores(rng, 60), [None] * 60), 0.855),
        (lambda rng: ((rng.random(100) < 0.15) * 1.0, [None] * 100), 0.15),
        (simulate_video_scores, 0),
    ],
    ids=["skewed", "rate", "grouped"],
)
def test_intervals_reach_nominal_coverage(monkeypatch, simulate, mean):
    monkeypatch.setattr("enformer_mm.scoring.intervals.RESAMPLE_COUNT", 400)  # For speed.
    rng = np.random.default_rng(0)
    intervals = np.array([estimate_mean(*simulate(rng))[1] for _ in range(1000)])
    coverage = np.mean((intervals[:, 0] <= mean) & (mean <= intervals[:, 1]))
    print(f"coverage {coverage}")
    assert 0.925 <= coverage <= 0.975


@pytest.mark.parametrize(
    "simulate",
    [
        lambda rng: (simulate_dice_scores(rng, 60) - simulate_dice_scores(rng, 60), [None] * 60),
        simulate_video_scores,
    ],
    ids=["images", "grouped"],
)
def test_paired_p_value_has_nominal_false_positive_rate(monkeypatch, simulate):
    # A permutation test is valid with any number of permutations.
    monkeypatch.setattr("enformer_mm.scoring.intervals.PERMUTATION_COUNT", 399)
    rng = np.random.default_rng(0)
    rate = np.mean([compute_paired_p_value(*simulate(rng)) < 0.05 for _ in range(1000)])
    print(f"false positives {rate}")
    assert 0.03 <= rate <= 0.07


def test_paired_p_value_matches_exact_permutation_test():
    differences = np.random.default_rng(1).normal(0.7, 1, 12)
    exact = stats.permutation_test((differences,), np.mean, permutation_type="samples").pvalue
    assert compute_paired_p_value(differences, [None] * 12) == pytest.approx(exact, abs=0.005)


def test_holm_correction_adjusts_sorted_p_values():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx(
        [0.03, 0.06, 0.06, 0.02]
    )


def test_zero_rate_uses_exact_binomial_interval():
    assert replace_degenerate_interval(0, (0, 0), 20) == pytest.approx(
        tuple(stats.binomtest(0, 20).proportion_ci())
    )


@pytest.mark.filterwarnings("ignore:A single label")
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=2, max_size=40))
def test_classification_scores_match_scikit_learn(pairs):
    """Compare on `pairs` that include a never-predicted class and classes without samples."""
    truth, predicted = np.array(pairs).T
    summary = summarise_classifications(
        [ClassifiedSample(Sample("a", "s", Path()), t, np.eye(4)[p]) for t, p in pairs], "abcd"
    )
    present = sorted(set(truth))
    options = dict(labels=present, zero_division=0)
    keys = ("precision", "recall", "F1")
    expected = dict(
        zip(
            keys, metrics.precision_recall_fscore_support(truth, predicted, **options), strict=False
        )
    )
    one_vs_rest = [(truth != c, predicted != c) for c in present]
    expected["specificity"] = [metrics.recall_score(*pair, zero_division=0) for pair in one_vs_rest]
    expected["MCC"] = [metrics.matthews_corrcoef(*pair) for pair in one_vs_rest]
    if len(present) == 1:  # One-vs-rest scores need a second class.
        del expected["specificity"], expected["MCC"]
    names = ["abcd"[c] for c in present]
    assert [name for name, entry in summary["per_class"].items() if "F1" in entry] == names
    for key, values in expected.items():
        assert [summary["per_class"][name][key] for name in names] == pytest.approx(list(values))
        assert summary[key] == pytest.approx(np.mean(values))
    assert summary["accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    mcc = pytest.approx(metrics.matthews_corrcoef(truth, predicted))
    assert summary.get("multiclass_MCC") == (mcc if len(present) > 1 else None)
    assert (
        summary["confusion_matrix"]
        == metrics.confusion_matrix(truth, predicted, labels=range(4)).tolist()
    )
