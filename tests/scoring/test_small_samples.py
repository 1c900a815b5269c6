"""Intervals from few groups: their minimum widths, and their coverage in seeded simulations."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from enformer_mm.data.samples import Sample
from enformer_mm.scoring import classification, intervals, video
from enformer_mm.scoring.intervals import compare_ratios, estimate_mean
from enformer_mm.scoring.small_samples import FRACTION, PROPORTION, PROPORTION_DIFFERENCE, RATE

TRIAL_COUNT = 300
FRAME_COUNT = 20


def summarise_videos(delays=(), **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    counts = [dict.fromkeys(video.COUNTS, 0) | row for row in rows]
    return video.summarise_video_counts(counts, [None] * len(rows), delays)["intervals"]


def assert_interval_contains(interval, expected):
    assert interval[0] <= expected[0] + 1e-9
    assert interval[1] >= expected[1] - 1e-9


def compute_exact_binomial_interval(successes, trials):
    return stats.binomtest(successes, trials).proportion_ci()


def make_group_names(group_count, size=FRAME_COUNT):
    return [f"video{index // size}" for index in range(group_count * size)]


def test_rate_interval_is_exact_poisson_for_equal_videos():
    actual = summarise_videos(false_alarms=[2, 3], minutes=[0.128, 0.192])
    expected = stats.chi2.ppf([0.025, 0.975], [10, 12]) / 2 / 0.32
    assert actual["false_alarms_per_minute"] == pytest.approx(expected)


def test_proportion_interval_is_exact_binomial_for_equal_videos():
    actual = summarise_videos(polyps=[4] * 3, polyps_found=[3] * 3, polyp_tracks=[3] * 3)
    assert actual["polyp_sensitivity"] == pytest.approx(compute_exact_binomial_interval(9, 12))
    assert actual["tracks_per_polyp"] == pytest.approx((1, 1 - np.log(0.025) / 9))


def test_interval_includes_image_variance_for_equal_group_means():
    values = np.array([0.5, 0.7, 0.9, 0.6, 0.7, 0.8])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert_interval_contains(
        estimate_mean(values, make_group_names(2, 3), score_range=FRACTION)[1], expected
    )
    delays = values.reshape(2, 3).tolist()
    actual = summarise_videos(
        delays, polyps_found=[3, 3], seconds_waited=[2.1, 2.1], polyp_tracks=[3, 3]
    )
    assert_interval_contains(actual["seconds_to_detection"], expected)


def test_paired_interval_has_nonzero_width_without_discordant_pairs():
    bound = compute_exact_binomial_interval(0, 40).high
    _, actual = estimate_mean(np.zeros(40), make_group_names(2), score_range=PROPORTION_DIFFERENCE)
    assert actual == pytest.approx((-bound, bound))


@pytest.mark.parametrize("group_count", [2, 5])
def test_intervals_have_nonzero_width_for_perfect_classifier(group_count):
    rows = [
        classification.ClassifiedSample(
            Sample("a", "s", Path(), group=group), n % 2, np.eye(2)[n % 2]
        )
        for n, group in enumerate(make_group_names(group_count, 4))
    ]
    summary = classification.summarise_classifications(rows, "ab")
    for entry in (summary, *summary["per_class"].values()):
        assert all(
            low < 0.9 and high == pytest.approx(1) for low, high in entry["intervals"].values()
        )
    recall = summary["per_class"]["a"]["intervals"]["recall"]
    assert recall == pytest.approx(
        compute_exact_binomial_interval(2 * group_count, 2 * group_count)
    )


def test_interval_equals_bootstrap_for_many_groups():
    rng = np.random.default_rng(0)
    values, groups = (rng.random(90) < 0.2) * 1.0, make_group_names(30, 3)
    assert estimate_mean(values, groups, score_range=PROPORTION) == estimate_mean(values, groups)


def simulate_rate(rng, group_count, *, is_heterogeneous):
    minutes = rng.uniform(0.5, 3, group_count)
    alarms = rng.poisson(minutes * (rng.gamma(2, 1.5, group_count) if is_heterogeneous else 3))
    return estimate_mean(alarms, [None] * group_count, minutes, RATE)[1], 3


def simulate_proportion(rng, group_count, *, is_heterogeneous):
    trials = rng.integers(5, 40, group_count)
    successes = rng.binomial(trials, rng.beta(4, 1, group_count) if is_heterogeneous else 0.8)
    return estimate_mean(successes, [None] * group_count, trials, PROPORTION)[1], 0.8


def simulate_mean(rng, group_count, *, is_heterogeneous):
    means = np.repeat(
        rng.beta(8, 2, group_count) if is_heterogeneous else [0.8] * group_count, FRAME_COUNT
    )
    values = rng.beta(8 * means, 8 * (1 - means))
    return estimate_mean(values, make_group_names(group_count), score_range=FRACTION)[1], 0.8


def simulate_paired_proportion(rng, group_count, *, is_heterogeneous):
    rates = np.repeat(
        rng.beta(4, 1, group_count) if is_heterogeneous else [0.8] * group_count, FRAME_COUNT
    )
    differences = (rng.random(rates.size) < rates) * 1.0 - (rng.random(rates.size) < 0.7)
    return estimate_mean(
        differences, make_group_names(group_count), score_range=PROPORTION_DIFFERENCE
    )[1], 0.1


def simulate_paired_rate(rng, group_count, *, is_heterogeneous):
    minutes = rng.uniform(0.5, 3, group_count)
    expected = minutes * (rng.gamma(2, 1.5, group_count) if is_heterogeneous else 3)
    totals = np.column_stack([rng.poisson(expected), minutes, rng.poisson(expected / 2), minutes])
    return compare_ratios(totals, RATE)[1], -1.5


@pytest.mark.parametrize("is_heterogeneous", [False, True], ids=["equal groups", "varying groups"])
@pytest.mark.parametrize("group_count", [2, 3, 5])
@pytest.mark.parametrize(
    "simulate",
    [
        simulate_rate,
        simulate_proportion,
        simulate_mean,
        simulate_paired_proportion,
        simulate_paired_rate,
    ],
)
def test_intervals_reach_nominal_coverage_with_few_groups(
    monkeypatch, simulate, group_count, is_heterogeneous
):
    monkeypatch.setattr(intervals, "PERMUTATION_COUNT", 1)  # The p-value is not under test.
    rng = np.random.default_rng(0)
    trials = [
        simulate(rng, group_count, is_heterogeneous=is_heterogeneous) for _ in range(TRIAL_COUNT)
    ]
    coverage = np.mean([low <= expected <= high for (low, high), expected in trials])
    print(
        f"{simulate.__name__}, {group_count} groups, {is_heterogeneous=}: coverage {coverage:.3f}"
    )
    assert coverage >= 0.925  # Two standard errors below 95%.


def test_ratio_p_value_matches_exact_permutation_test():
    first, second = np.random.default_rng(0).poisson([[6], [4]], (2, 8))
    totals = np.column_stack([first, np.ones(8), second, np.ones(8)])
    expected = stats.permutation_test((second - first,), np.mean, permutation_type="samples")
    difference, _, p_value = compare_ratios(totals, RATE)
    assert difference == pytest.approx(expected.statistic)
    assert p_value == pytest.approx(expected.pvalue, abs=0.015)
