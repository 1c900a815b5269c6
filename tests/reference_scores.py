"""A direct, unoptimized implementation of the benchmark metrics from their definitions."""

import numpy as np
from scipy import ndimage


def compute_reference_scores(levels, truth):
    probabilities = levels / np.iinfo(levels.dtype).max
    if probabilities.max() > probabilities.min():
        probabilities = (levels.astype(float) - levels.min()) / (
            int(levels.max()) - int(levels.min())
        )
    if levels.dtype == np.uint16:
        probabilities = np.floor(probabilities * 255 + 0.5) / 255
    binary_masks = [probabilities >= threshold for threshold in np.linspace(1, 0, 256)]
    return {
        "mDice": np.mean(
            [2 * (binary & truth).sum() / (binary.sum() + truth.sum()) for binary in binary_masks]
        ),
        "mIoU": np.mean(
            [(binary & truth).sum() / (binary | truth).sum() for binary in binary_masks]
        ),
        "MAE": np.abs(probabilities - truth).mean(),
        "mEm": np.mean([compute_e_measure(binary, truth) for binary in binary_masks]),
        "Sm": compute_s_measure(probabilities, truth),
        "wFm": compute_weighted_f_measure(probabilities, truth),
    }


def compute_e_measure(binary, truth):
    if truth.all():
        return binary.sum() / (truth.size - 1)
    centred_prediction, centred_truth = binary - binary.mean(), truth - truth.mean()
    return (
        (1 + 2 * centred_prediction * centred_truth / (centred_prediction**2 + centred_truth**2))
        ** 2
        / 4
    ).sum() / (truth.size - 1)


def compute_s_measure(probabilities, truth):
    if truth.all():
        return probabilities.mean()

    def compute_object_score(x):
        return 2 * x.mean() / (x.mean() ** 2 + 1 + (x.std(ddof=1) if x.size > 1 else 0))

    def compute_region_score(x, y):
        is_constant = np.ptp(x) == 0, np.ptp(y) == 0
        if any(is_constant):
            return float(all(is_constant))
        (x_variance, covariance), (_, y_variance) = np.cov(x.ravel(), y.ravel())
        return (
            4
            * x.mean()
            * y.mean()
            * covariance
            / ((x.mean() ** 2 + y.mean() ** 2) * (x_variance + y_variance))
        )

    foreground_fraction = truth.mean()
    object_score = foreground_fraction * compute_object_score(probabilities[truth]) + (
        1 - foreground_fraction
    ) * compute_object_score(1 - probabilities[~truth])
    row, column = np.floor(np.argwhere(truth).mean(axis=0) + 1.5).astype(int)
    quadrants = [
        np.s_[:row, :column],
        np.s_[:row, column:],
        np.s_[row:, :column],
        np.s_[row:, column:],
    ]
    region_score = sum(
        probabilities[quadrant].size
        * compute_region_score(probabilities[quadrant], truth[quadrant] * 1.0)
        for quadrant in quadrants
        if probabilities[quadrant].size
    )
    return max((object_score + region_score / probabilities.size) / 2, 0)


def compute_weighted_f_measure(probabilities, truth):
    error = np.abs(probabilities - truth)
    distance, nearest = ndimage.distance_transform_edt(~truth, return_indices=True)
    blurred = ndimage.gaussian_filter(error[tuple(nearest)], 5, mode="constant", radius=3)
    foreground_errors = np.minimum(error, blurred)[truth]
    true_positives = truth.sum() - foreground_errors.sum()
    false_positives = (error * (2 - 0.5 ** (distance / 5)))[~truth].sum()
    recall, precision = (
        1 - foreground_errors.mean(),
        true_positives / (true_positives + false_positives + 1e-15),
    )
    return 2 * recall * precision / (recall + precision + 1e-15)
