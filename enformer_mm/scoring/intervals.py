"""Seeded confidence intervals and paired tests whose sampling unit is the patient or video."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from enformer_mm.scoring.small_samples import (
    FRACTION,
    NONNEGATIVE,
    PROPORTION,
    PROPORTION_DIFFERENCE,
    UNBOUNDED,
    Bounds,
    ScoreRange,
    combine_intervals,
    compute_binomial_interval,
    compute_count_interval,
    compute_jackknife_interval,
    merge_intervals,
)

RESAMPLE_COUNT = 2000
POOLED_INTERVAL_GROUP_LIMIT = 30
"""Below this many groups, an interval includes that of the pooled counts or images."""
JACKKNIFE_GROUP_LIMIT = 10
"""Below this many groups, it also includes Student's t interval over the groups."""
METHOD = (
    f"95% BCa bootstrap, {RESAMPLE_COUNT} resamples of groups or else images, seed 0; widened to "
    f"exact and t intervals below {POOLED_INTERVAL_GROUP_LIMIT} of them"
)
PERMUTATION_COUNT = 10_000
DISTANCE_KEYS = ("HD95",)
"""The image scores that are measured in pixels. All others are fractions."""
type Interval = tuple[float, float] | None
type Row = tuple[Mapping[str, float], str | None]
"""An image's values, and its group."""


def sum_by_group(rows: np.ndarray, groups: Sequence[str | None]) -> np.ndarray:
    """Sum (N, K) `rows` within each group. A row whose group is None forms a separate group."""
    ids: dict[str | int, int] = {}
    index = [ids.setdefault(group or row, len(ids)) for row, group in enumerate(groups)]
    totals = np.zeros((len(ids), rows.shape[1]))
    np.add.at(totals, index, rows)
    return totals


def compute_bootstrap_intervals(
    totals: np.ndarray,
    statistic: Callable[[np.ndarray], np.ndarray],
    seed: int = 0,
    score_ranges: Sequence[ScoreRange] = (),
) -> list[Interval]:
    """Return a 95% confidence interval for each of the M outputs of `statistic`.

    The method is BCa, widened by Student's t as Hesterberg (2015) advises, because percentile
    intervals undercover with few groups. With one group every interval is None.

    Args:
        totals: (groups, K) sums per group.
        statistic: Maps sums to estimates, (..., K) to (..., M).
        score_ranges: Each output's range, for the jackknife t interval that is used with fewer than
            `JACKKNIFE_GROUP_LIMIT` groups. If empty, the outputs are unbounded.
    """
    group_count, grand_total = len(totals), totals.sum(axis=0)
    estimates = statistic(grand_total)
    if group_count < 2:
        return [None] * len(estimates)
    rng = np.random.default_rng(seed)
    resampled = []
    for batch_size in _iter_batch_sizes(RESAMPLE_COUNT, group_count):
        indices = (
            rng.integers(group_count, size=(batch_size, group_count))
            + group_count * np.arange(batch_size)[:, None]
        )
        multiplicities = np.bincount(indices.ravel(), minlength=indices.size).reshape(
            batch_size, group_count
        )
        resampled.append(statistic(multiplicities.astype(float) @ totals))
    leave_one_out = np.concatenate(
        [statistic(grand_total - totals[i : i + 1024]) for i in range(0, group_count, 1024)]
    )
    z = (
        stdtrit(group_count - 1, 0.975)
        * np.sqrt(group_count / (group_count - 1))
        * np.array([-1, 1])
    )
    columns = zip(estimates, np.concatenate(resampled).T, leave_one_out.T, strict=True)
    intervals: list[Interval] = []
    for index, (estimate, replicates, jackknife) in enumerate(columns):
        interval = _compute_bca_interval(estimate, replicates, jackknife, z)
        if group_count < JACKKNIFE_GROUP_LIMIT:
            score_range = score_ranges[index] if score_ranges else UNBOUNDED
            interval = merge_intervals(
                interval, compute_jackknife_interval(float(estimate), jackknife, score_range)
            )
        intervals.append(interval)
    return intervals


def estimate_mean(
    values: np.ndarray,
    groups: Sequence[str | None],
    weights: np.ndarray | None = None,
    score_range: ScoreRange = UNBOUNDED,
) -> tuple[float, Interval]:
    """Return `sum(values) / sum(weights)`, by default the mean, and its confidence interval.

    Args:
        score_range: The score's range. If `score_range.is_count`, `weights` are binomial trial
            counts or Poisson exposures.
    """
    weights = np.ones(len(values)) if weights is None else weights
    rows = np.column_stack([values, weights])
    totals = sum_by_group(rows, groups)
    totals = totals[totals[:, 1] > 0]
    mean = float(values.sum() / weights.sum())
    (interval,) = compute_bootstrap_intervals(
        totals, lambda sums: sums[..., :1] / sums[..., 1:], score_ranges=[score_range]
    )
    if score_range == PROPORTION or (
        score_range == FRACTION and len(totals) < JACKKNIFE_GROUP_LIMIT
    ):
        interval = replace_degenerate_interval(mean, interval, len(totals))
    if interval and len(totals) < POOLED_INTERVAL_GROUP_LIMIT:
        rows = rows[weights > 0]
        if score_range.is_count or len(rows) > len(totals):
            interval = merge_intervals(interval, _compute_pooled_interval(rows, score_range))
    return mean, interval


def _compute_pooled_interval(rows: np.ndarray, score_range: ScoreRange) -> Bounds:
    """Return the interval of the (N, 2) values and weights in `rows`, treated as independent."""
    numerator, denominator = rows.sum(axis=0).tolist()
    if score_range == PROPORTION_DIFFERENCE:  # Only the discordant pairs carry information.
        discordant = [float((sign * rows[:, 0]).clip(min=0).sum()) for sign in (1, -1)]
        intervals = [compute_binomial_interval(count, denominator) for count in discordant]
        return combine_intervals([count / denominator for count in discordant], intervals, (1, -1))
    if score_range.is_count:
        return compute_count_interval(numerator, denominator, score_range)
    jackknife = (numerator - rows[:, 0]) / (denominator - rows[:, 1])
    return compute_jackknife_interval(numerator / denominator, jackknife, score_range)


def estimate_means(
    rows: Sequence[Row],
    keys: Sequence[str],
    ratios: Mapping[str, tuple[str, str]],
    rate_keys: Container[str],
) -> dict[str, Any]:
    """Return a dict of the mean of each of `keys` over the `rows` defining it, and `intervals`.

    Args:
        ratios: Maps the key of each ratio of summed counts to its (numerator key, denominator key).
        rate_keys: The keys of the scores that are binomial proportions.
    """
    means: dict[str, float] = {}
    intervals = {}
    for key in keys:
        numerator, denominator = ratios.get(key, (key, None))
        defined_rows = [
            (scores, group)
            for scores, group in rows
            if (scores[denominator] if denominator else key in scores)
        ]
        if not defined_rows:
            continue
        groups = [group for _, group in defined_rows]
        values = np.array([scores[numerator] for scores, _ in defined_rows])
        weights = (
            np.array([scores[denominator] for scores, _ in defined_rows]) if denominator else None
        )
        score_range = (
            PROPORTION if key in rate_keys else NONNEGATIVE if key in DISTANCE_KEYS else FRACTION
        )
        means[key], intervals[key] = estimate_mean(values, groups, weights, score_range)
    return {**means, "intervals": intervals}


def replace_degenerate_interval(rate: float, interval: Interval, group_count: int) -> Interval:
    """Return the exact binomial interval if `rate` is 0 or 1, and otherwise `interval`.

    Resampling such a rate gives an interval of zero width.
    """
    if interval is None or 0 < rate < 1:
        return interval
    lower_bound = 0.025 ** (1 / group_count)
    return (lower_bound, 1.0) if rate else (0.0, 1 - lower_bound)


def compute_paired_p_value(
    differences: np.ndarray, groups: Sequence[str | None], seed: int = 0
) -> float:
    """Return the two-sided p-value of a sign-flip permutation test on `differences` by group."""
    totals = sum_by_group(differences[:, None], groups)[:, 0]
    rng, observed = np.random.default_rng(seed), abs(totals.sum())
    extreme_count = 0
    for batch_size in _iter_batch_sizes(PERMUTATION_COUNT, len(totals)):
        signs = rng.integers(2, size=(batch_size, len(totals)), dtype=np.int8) * 2.0 - 1
        extreme_count += int(np.count_nonzero(np.abs(signs @ totals) >= observed - 1e-12))
    return (extreme_count + 1) / (PERMUTATION_COUNT + 1)


def compare_ratios(
    totals: np.ndarray, score_range: ScoreRange, seed: int = 0
) -> tuple[float, Interval, float]:
    """Return the difference of the ratios in `totals` (second minus first), its CI and p-value.

    The two-sided test swaps the two models' counts within each group at random.

    Args:
        totals: (groups, 4): the first model's numerator and denominator, then the second's.
        score_range: The range of one model's ratio.
    """

    def subtract_ratios(sums: np.ndarray) -> np.ndarray:
        # A resample without a denominator, such as no detection, takes the overall ratio.
        ratios = np.broadcast_to(overall_ratios, sums[..., ::2].shape).copy()
        np.divide(sums[..., ::2], sums[..., 1::2], out=ratios, where=sums[..., 1::2] > 1e-9)
        return np.diff(ratios)

    totals = totals[totals[:, 1::2].any(axis=1)]
    grand_total = totals.sum(axis=0)
    overall_ratios = grand_total[::2] / grand_total[1::2]
    difference, width = (
        float(overall_ratios[1] - overall_ratios[0]),
        score_range.high - score_range.low,
    )
    (interval,) = compute_bootstrap_intervals(
        totals, subtract_ratios, seed, [ScoreRange(-width, width)]
    )
    if interval and score_range.is_count and len(totals) < POOLED_INTERVAL_GROUP_LIMIT:
        exact_intervals = [
            compute_count_interval(numerator, denominator, score_range)
            for numerator, denominator in grand_total.reshape(2, 2)
        ]
        interval = merge_intervals(
            interval, combine_intervals(overall_ratios.tolist(), exact_intervals, (-1, 1))
        )
    rng = np.random.default_rng(seed)
    swap_effects = np.roll(totals, 2, axis=1) - totals
    extreme_count = 0
    for batch_size in _iter_batch_sizes(PERMUTATION_COUNT, len(totals)):
        swapped = grand_total + rng.integers(2, size=(batch_size, len(totals))) @ swap_effects
        extreme_count += int(
            np.count_nonzero(np.abs(subtract_ratios(swapped)) >= abs(difference) - 1e-9)
        )
    return difference, interval, (extreme_count + 1) / (PERMUTATION_COUNT + 1)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted for multiple comparisons by the Holm-Bonferroni method."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(
        np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    )
    return np.minimum(corrected, 1).tolist()


def _iter_batch_sizes(total: int, width: int) -> Iterator[int]:
    """Yield batch sizes that sum to `total`, limited to about 2¹⁸ elements in rows of `width`."""
    step = max(2**18 // width, 1)
    return (min(step, total - start) for start in range(0, total, step))


def _compute_bca_interval(
    estimate: float, replicates: np.ndarray, jackknife: np.ndarray, z: np.ndarray
) -> Bounds:
    """Return the bias-corrected and accelerated interval at the two normal quantiles `z`."""
    fraction_below = (
        np.mean(replicates < estimate - 1e-12) + np.mean(replicates <= estimate + 1e-12)
    ) / 2
    bias = ndtri(np.clip(fraction_below, 1 / RESAMPLE_COUNT, 1 - 1 / RESAMPLE_COUNT))
    influence = jackknife.mean() - jackknife
    acceleration = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5 + 1e-300)
    shifted = bias + z
    low, high = np.quantile(
        replicates, ndtr(bias + shifted / np.maximum(1 - acceleration * shifted, 1e-3))
    )
    return float(low), float(high)
