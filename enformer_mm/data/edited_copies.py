"""Matching an image to a stored thumbnail after a small crop or a change of tone.

The query is a 24×24 thumbnail, and the reference a 12×12 one. Crop margins and a tone curve are
fitted so that the query predicts the reference's inner 10×10 cells, which every allowed crop
retains. A copy leaves almost no residual, whereas the next frame of a video does.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

QUERY_THUMBNAIL_SIZE = 24
_MAX_CROP = 0.052
"""The largest margin on each side, as a fraction of the width or height."""
_RESIZE_SHIFT = 0.003
"""How far resizing and rounding can move an edge the other way."""
_MAX_GAIN = 1.5
_MIN_TOLERANCE, _MAX_TOLERANCE = 1.0, 2.2
"""RMS grey levels. Rounding leaves 0.4, and the benchmark's closest distinct frames leave 1.3."""
_MAX_CELL_RATIO = 6
"""The largest residual of one cell, in tolerances. More means that the content differs there."""
_MIN_CORRELATION, _SEARCH_RADIUS = 0.8, 0.45
_NEIGHBOUR_COUNT, _CANDIDATE_COUNT, _ITERATION_COUNT = 8, 3, 3
_BATCH_SIZE = 256
_INNER_EDGES = np.arange(1, 12, dtype=np.float32) / 12
_TABLE_STEPS = 4800


def find_edited_copies(
    query_thumbnails: np.ndarray,
    references: np.ndarray,
    query_aliasing: np.ndarray,
    reference_aliasing: np.ndarray,
) -> Iterator[tuple[int, int]]:
    """Yield (i, j) where `query_thumbnails[i]` is a cropped or tone-mapped `references[j]`.

    Args:
        query_thumbnails: (N, 24, 24) thumbnails, which are compared in all eight orientations.
        references: (M, 12, 12) thumbnails decoded from stored fingerprints.
        query_aliasing: (N,) multipliers of the minimum match tolerance for `query_thumbnails`,
            greater than 1 for low-resolution images.
        reference_aliasing: (M,) multipliers of the minimum match tolerance for `references`.
    """
    for rows, columns, views in _iter_candidates(query_thumbnails, references):
        targets = references[columns, 1:-1, 1:-1].astype(np.float32)
        aliasing = np.maximum(query_aliasing[rows], reference_aliasing[columns])
        is_copy = _verify_candidates(views, targets, aliasing)
        yield from zip(rows[is_copy].tolist(), columns[is_copy].tolist(), strict=True)


def iter_orientations(thumbnails: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the eight flips and rotations of (N, S, S) `thumbnails`."""
    flips = thumbnails, thumbnails[:, ::-1]
    return (
        np.rot90(flipped, rotation_count, (1, 2))
        for flipped in flips
        for rotation_count in range(4)
    )


def _iter_candidates(
    query_thumbnails: np.ndarray, references: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield batches of (query indices, reference indices, oriented query thumbnails).

    Each of `query_thumbnails` is paired with the `references` of highest correlation.
    """
    from scipy.spatial import KDTree

    reference_vectors = _normalize_cells(references[:, 1:-1, 1:-1])
    tree = KDTree(reference_vectors @ _build_search_basis())
    for start in range(0, len(query_thumbnails), _BATCH_SIZE):
        batch = query_thumbnails[start : start + _BATCH_SIZE]
        views = np.stack(list(iter_orientations(batch)), axis=1).astype(np.float32)
        pooling = np.repeat(np.eye(12, dtype=np.float32), 2, axis=1)[1:-1]
        vectors = _normalize_cells(pooling @ views @ pooling.T)
        _, neighbours = tree.query(
            vectors @ _build_search_basis(),
            _NEIGHBOUR_COUNT,
            eps=1,
            distance_upper_bound=_SEARCH_RADIUS,
        )
        is_valid = neighbours < len(references)
        neighbours *= is_valid
        correlations = (reference_vectors[neighbours] @ vectors[..., None])[..., 0] * is_valid
        correlations, neighbours = (a.reshape(len(batch), -1) for a in (correlations, neighbours))
        top_indices = np.argsort(-correlations, axis=1, kind="stable")[:, :_CANDIDATE_COUNT]
        rows, ranks = np.nonzero(
            np.take_along_axis(correlations, top_indices, 1) > _MIN_CORRELATION
        )
        if len(rows):
            candidate_indices = top_indices[rows, ranks]
            yield (
                start + rows,
                neighbours[rows, candidate_indices],
                views[rows, candidate_indices // _NEIGHBOUR_COUNT],
            )


def _normalize_cells(cells: np.ndarray) -> np.ndarray:
    """Return (..., 10, 10) `cells` as zero-mean unit vectors, invariant to gain and offset."""
    vectors = cells.reshape(*cells.shape[:-2], -1).astype(np.float32)
    vectors -= vectors.mean(axis=-1, keepdims=True)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1)


@cache
def _build_search_basis() -> np.ndarray:
    """Return the (100, 14) low-frequency DCT basis, which is least sensitive to small crops."""
    from scipy.fft import dct

    dct_basis = dct(np.eye(10, dtype=np.float32), axis=0, norm="ortho")
    frequencies = [(u, v) for u in range(5) for v in range(5 - u) if u or v]
    return np.stack([np.outer(dct_basis[u], dct_basis[v]).ravel() for u, v in frequencies], axis=1)


def _verify_candidates(views: np.ndarray, targets: np.ndarray, aliasing: np.ndarray) -> np.ndarray:
    """Return an (N,) bool mask of the (N, 24, 24) `views` that fit `targets` within tolerance."""
    cropped, adjusted = _fit_crop_and_tone_curve(views, targets)
    targets = targets.reshape(len(targets), -1)
    contrasts = targets.std(axis=1), cropped.std(axis=1)
    # A tone curve acts on each colour channel, so a strong one is only approximate in grey.
    tone_change = np.sqrt(np.square(targets - cropped).mean(axis=1))
    tolerance = np.clip(0.7 + 0.1 * tone_change, _MIN_TOLERANCE * aliasing, _MAX_TOLERANCE)
    tolerance = np.minimum(tolerance, contrasts[0] / 10)
    residuals = np.abs(targets - adjusted)
    error = np.maximum(
        np.sqrt(np.square(residuals).mean(axis=1)), residuals.max(axis=1) / _MAX_CELL_RATIO
    )
    return (error < tolerance) & (np.maximum(*contrasts) < _MAX_GAIN * np.minimum(*contrasts))


def _fit_crop_and_tone_curve(
    views: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit crop margins and a tone curve that map `views` to `targets`, by Gauss-Newton iteration.

    Returns:
        Two (N, 100) arrays of inner cells predicted from `views`: with only the crop applied, and
        with both the crop and the tone curve applied.
    """
    count = len(views)
    levels = views / 255
    # A quadratic covers gain, offset and gamma; the hinges cover clipping at white and at black.
    curves = np.stack(
        [levels, levels**2, np.maximum(levels - 0.8, 0), np.maximum(0.12 - levels, 0)], axis=1
    )
    targets = targets.reshape(count, -1, 1)
    margins = np.zeros((count, 2, 2), np.float32)
    for iteration in range(_ITERATION_COUNT + 1):
        weights, derivatives = _compute_resampling_weights(margins)
        vertical, horizontal = weights[:, 0], weights[:, 1].mT
        tone_features = (vertical[:, None] @ curves @ horizontal[:, None]).reshape(count, 4, -1)
        design = np.concatenate([tone_features, np.ones_like(tone_features[:, :1])], axis=1)
        if iteration == _ITERATION_COUNT:
            break
        gain = targets.std(axis=(1, 2)) / np.maximum(255 * tone_features[:, 0].std(axis=1), 1e-3)
        scaled = (views * gain[:, None, None])[:, None]
        gradients = (
            derivatives[:, 0] @ scaled @ horizontal[:, None],
            vertical[:, None] @ scaled @ derivatives[:, 1].mT,
        )
        jacobian = np.concatenate(gradients, axis=1).reshape(count, 4, -1)
        steps = _solve_least_squares(np.concatenate([jacobian, design], axis=1), targets)
        margins = _clip_margins(margins + steps[:, :4].reshape(count, 2, 2))
    return 255 * tone_features[:, 0], (design.mT @ _solve_least_squares(design, targets))[..., 0]


def _clip_margins(margins: np.ndarray) -> np.ndarray:
    """Return `margins` clipped to the crop range and to one sign per image pair.

    The shared sign constrains one image of a pair to be a crop of the other.
    """
    sign = np.where(margins.sum(axis=(1, 2), keepdims=True) < 0, np.float32(-1), np.float32(1))
    return sign * np.clip(sign * margins, -_RESIZE_SHIFT, _MAX_CROP)


def _compute_resampling_weights(margins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights that average query pixels into inner cells, and their derivatives.

    Args:
        margins: (N, 2, 2) crop margins, indexed by pair, axis and side, as fractions of the
            reference size. A margin is negative if the reference is the cropped image.

    Returns:
        (N, 2, 10, 24) weights, and (N, 2, 2, 10, 24) derivatives with respect to each margin.
    """
    extent = 1 - margins.sum(axis=2, keepdims=True)
    edges = (_INNER_EDGES - margins[..., :1]) / extent
    indices = np.rint(edges.clip(0, 1) * _TABLE_STEPS).astype(int)
    integrals, densities = (table[indices] for table in _build_spline_tables())
    weights = np.diff(integrals, axis=2) * (12 * extent[..., None])
    shifts = np.stack([edges - 1, edges], axis=2)[..., None]
    derivatives = (
        12 * np.diff(densities[:, :, None] * shifts, axis=3)
        - (weights / extent[..., None])[:, :, None]
    )
    return weights, derivatives


@cache
def _build_spline_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return lookup tables of cumulative cubic-spline weights and of their derivatives.

    Both have shape (`_TABLE_STEPS` + 1, 24) and are indexed by position and pixel.
    """
    from scipy.interpolate import CubicSpline

    cumulative = np.tri(QUERY_THUMBNAIL_SIZE + 1, QUERY_THUMBNAIL_SIZE, -1) / QUERY_THUMBNAIL_SIZE
    spline = CubicSpline(np.linspace(0, 1, QUERY_THUMBNAIL_SIZE + 1), cumulative, bc_type="natural")
    positions = np.linspace(0, 1, _TABLE_STEPS + 1)
    return spline(positions).astype(np.float32), spline(positions, 1).astype(np.float32)


def _solve_least_squares(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the (N, K, 1) least-squares coefficients that fit `design` to `targets`.

    `design` has shape (N, K, 100). Ridge regularization keeps the system nonsingular if `design`
    has all-zero rows.
    """
    design = design.astype(float)
    gram = design @ design.mT + 1e-6 * np.eye(design.shape[1])
    return np.linalg.solve(gram, design @ targets).astype(np.float32)
