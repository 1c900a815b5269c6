"""The augmentations of the EnFormer paper."""

import numpy as np
from mmseg.registry import TRANSFORMS

from enformer_mm.augmentation.colour import adjust_colour, apply_unsharp_mask
from enformer_mm.augmentation.geometry import make_affine_matrix, make_grid_axis, warp_arrays
from enformer_mm.components.transforms import TrainingFrames

_MAX_SHIFT = 48 / 352


@TRANSFORMS.register_module()
class EnFormerFrames(TrainingFrames):
    """A pipeline step that loads training frames with the EnFormer paper's augmentations.

    The augmentations are horizontal and vertical flips, colour jitter, an unsharp mask, an affine
    transform and grid distortion.

    Args:
        size: The output height and width.
        prob: The probability of each augmentation. With 0, frames are only loaded and resized.
    """

    def __init__(self, size: int, prob: float = 0.5) -> None:
        super().__init__(size)
        self.prob = prob

    def augment_frame(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the augmented `image`, (size, size, 3) RGB, and `mask`, (size, size)."""
        flip_horizontally, flip_vertically, jitter, sharpen, affine, distort = (
            rng.random(6) < self.prob
        )
        if jitter:
            image = adjust_colour(
                image,
                brightness=rng.uniform(0.6, 1.4),
                contrast=rng.uniform(0.5, 1.5),
                saturation=rng.uniform(0.75, 1.25),
                hue=rng.uniform(-0.01, 0.01),
            )
        if sharpen:
            image = apply_unsharp_mask(
                image, sigma=rng.uniform(0.001, 2), amount=rng.uniform(0.2, 0.5)
            )
        matrix = make_affine_matrix(
            scale=(-1 if flip_horizontally else 1, -1 if flip_vertically else 1)
        )
        if affine:
            slope = np.tan(np.radians(rng.uniform(-22.5, 22.5)))
            shift = (rng.uniform(-_MAX_SHIFT, _MAX_SHIFT), rng.uniform(-_MAX_SHIFT, _MAX_SHIFT))
            matrix = (
                make_affine_matrix(degrees=rng.uniform(-90, 90), shear=slope, shift=shift) @ matrix
            )
        grid = None
        if distort:
            columns, rows = (make_grid_axis(self.size, rng.uniform(0.7, 1.3, 5)) for _ in range(2))
            grid = (columns, rows)
        image, mask = warp_arrays([image, mask], matrix, self.size, grid)
        return image, mask
