"""Geometric augmentations, composed so that a frame is resampled only once.

Matrices are 3×3, and act on coordinates that run from -0.5 to 0.5 across the frame.
"""

import cv2
import numpy as np


def make_affine_matrix(
    *,
    degrees: float = 0,
    shear: float = 0,
    scale: tuple[float, float] = (1, 1),
    shift: tuple[float, float] = (0, 0),
) -> np.ndarray:
    """Return the 3×3 matrix that scales, shears, rotates clockwise and translates, in that order.

    A negative `scale` flips the axis, and `shear` is a slope.
    """
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.eye(3)
    matrix[:2, :2] = np.array([[cos, -sin], [sin, cos]]) @ [[1, shear], [0, 1]] @ np.diag(scale)
    matrix[:2, 2] = shift
    return matrix


def make_centring_matrix(mask: np.ndarray) -> np.ndarray:
    """Return the 3×3 matrix that moves the centroid of a non-empty square `mask` to the centre."""
    y, x = (np.argwhere(mask).mean(axis=0) / len(mask) - 0.5).tolist()
    return make_affine_matrix(shift=(-x, -y))


def make_grid_axis(size: int, cell_scales: np.ndarray) -> np.ndarray:
    """Return the source coordinates of `size` pixels, with equal cells scaled by `cell_scales`."""
    edges = np.concatenate([[0], np.cumsum(cell_scales)])
    positions = np.linspace(0, size - 1, len(edges))
    return np.interp(np.arange(size), positions, edges * (size - 1) / edges[-1])


def warp_arrays(
    arrays: list[np.ndarray],
    matrix: np.ndarray,
    size: int,
    grid: tuple[np.ndarray, np.ndarray] | None = None,
) -> list[np.ndarray]:
    """Return the square `arrays` warped by `matrix`, then `grid`, to `size` × `size` pixels."""
    inverse_matrix = (
        _make_pixel_matrix(len(arrays[0])) @ np.linalg.inv(_make_pixel_matrix(size) @ matrix)
    )[:2]
    interpolation_modes = [
        cv2.INTER_NEAREST if array.ndim == 2 else cv2.INTER_LINEAR for array in arrays
    ]
    if grid is None:
        return [
            cv2.warpAffine(array, inverse_matrix, (size, size), flags=mode | cv2.WARP_INVERSE_MAP)
            for array, mode in zip(arrays, interpolation_modes, strict=True)
        ]
    columns, rows = grid
    x, y = (
        (a * columns).astype(np.float32) + (b * rows + c).astype(np.float32)[:, None]
        for a, b, c in inverse_matrix
    )
    return [
        cv2.remap(array, x, y, mode)
        for array, mode in zip(arrays, interpolation_modes, strict=True)
    ]


def _make_pixel_matrix(size: int) -> np.ndarray:
    """Return the 3×3 matrix from normalised to pixel coordinates in a `size` × `size` frame."""
    return make_affine_matrix(scale=(size, size), shift=((size - 1) / 2, (size - 1) / 2))
