"""Analytic 95% intervals, which widen the bootstrap's where there are few groups.

A bootstrap interval lies within the groups' range, and has zero width if the groups are equal.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit

type Bounds = tuple[float, float]
_TAIL_PROBABILITY = 0.025


@dataclass(frozen=True)
class ScoreRange:
    """The range of a score, and whether it is a ratio of event counts."""

    low: float = -inf
    high: float = inf
    is_count: bool = False


UNBOUNDED = ScoreRange()
NONNEGATIVE = ScoreRange(0)
FRACTION = ScoreRange(0, 1)
SIGNED_FRACTION = ScoreRange(-1, 1)
PROPORTION = ScoreRange(0, 1, is_count=True)
PROPORTION_DIFFERENCE = ScoreRange(-1, 1, is_count=True)
RATE = ScoreRange(0, is_count=True)


def compute_binomial_interval(successes: float, trials: float) -> Bounds:
    """Return the exact (Clopper-Pearson) interval of `successes / trials`; both may be floats."""
    failures = trials - successes
    low = betaincinv(successes, failures + 1, _TAIL_PROBABILITY) if successes > 0 else 0
    high = betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY) if failures > 0 else 1
    return float(low), float(high)


def compute_poisson_interval(events: float, exposure: float) -> Bounds:
    """Return the exact (Garwood) interval of `events / exposure`."""
    low = gammaincinv(events, _TAIL_PROBABILITY) if events > 0 else 0
    return float(low / exposure), float(gammaincinv(events + 1, 1 - _TAIL_PROBABILITY) / exposure)


def compute_count_interval(numerator: float, denominator: float, score_range: ScoreRange) -> Bounds:
    """Return the exact interval of `numerator / denominator`.

    The interval is binomial if `score_range` is bounded, and Poisson otherwise.
    """
    shifted_numerator = numerator - score_range.low * denominator
    if score_range.high == inf:
        low, high = compute_poisson_interval(shifted_numerator, denominator)
        return score_range.low + low, score_range.low + high
    width = score_range.high - score_range.low
    low, high = compute_binomial_interval(shifted_numerator / width, denominator)
    return float(score_range.low + width * low), float(score_range.low + width * high)


def compute_jackknife_interval(
    estimate: float, jackknife: np.ndarray, score_range: ScoreRange
) -> Bounds:
    """Return Student's t interval from the leave-one-out estimates in `jackknife`.

    A non-negative score has a skewed distribution near its bounds, so the result is merged with the
    binomial or Poisson interval for the effective sample size, which is the sample size with the
    same margin of error.
    """
    sample_count = len(jackknife)
    margin = float(
        stdtrit(sample_count - 1, 1 - _TAIL_PROBABILITY)
        * np.sqrt((sample_count - 1) * jackknife.var())
    )
    intervals = [
        (max(estimate - margin, score_range.low), min(estimate + margin, score_range.high))
    ]
    if score_range.low == 0 and margin > 1e-6 and 0 < estimate < score_range.high:
        unit_variance = estimate if score_range.high == inf else estimate * (1 - estimate)
        effective_size = unit_variance * (ndtri(1 - _TAIL_PROBABILITY) / margin) ** 2
        intervals.append(
            compute_count_interval(estimate * effective_size, effective_size, score_range)
        )
    return merge_intervals(*intervals)


def combine_intervals(
    estimates: Sequence[float], intervals: Sequence[Bounds], coefficients: Sequence[float]
) -> Bounds:
    """Return the interval of the sum of independent `estimates`, weighted by `coefficients`.

    The distances to the terms' limits add in quadrature, as their standard errors would.
    """
    centre = float(np.dot(coefficients, estimates))
    offsets = (np.array(intervals) - np.array(estimates)[:, None]) * np.array(coefficients)[:, None]
    lower_margin, upper_margin = np.linalg.norm(np.sort(offsets, axis=1), axis=0).tolist()
    return centre - lower_margin, centre + upper_margin


def merge_intervals(*intervals: Bounds) -> Bounds:
    """Return the smallest interval that contains all of `intervals`."""
    return min(low for low, _ in intervals), max(high for _, high in intervals)
