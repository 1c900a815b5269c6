"""The augmentations of the GastroFuse-Net paper."""

import numpy as np
from mmpretrain.registry import TRANSFORMS

from enformer_mm.augmentation.colour import adjust_colour
from enformer_mm.augmentation.geometry import make_affine_matrix, warp_arrays
from enformer_mm.components.transforms import TrainingFrames


@TRANSFORMS.register_module()
class GastroFuseFrames(TrainingFrames):
    """A pipeline step that loads training frames with the GastroFuse-Net paper's augmentations.

    Each augmentation has probability 0.5: horizontal flip, vertical flip, rotation by 30°, 45° or
    60°, shear, crop, and brightness change.

    Args:
        size: The output height and width.
    """

    def augment_frame(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the augmented `image`, (size, size, 3) RGB, and `mask` unchanged."""
        flip_horizontally, flip_vertically, rotate, shear, crop, brighten = rng.random(6) < 0.5
        zoom = 1 / rng.uniform(0.8, 1) if crop else 1
        shift_x, shift_y = rng.uniform(-1, 1, 2) * (zoom - 1) / 2
        matrix = make_affine_matrix(
            degrees=rng.choice([30, 45, 60]) if rotate else 0,
            shear=rng.uniform(-0.2, 0.2) if shear else 0,
            scale=(-zoom if flip_horizontally else zoom, -zoom if flip_vertically else zoom),
            shift=(shift_x, shift_y),
        )
        (image,) = warp_arrays([image], matrix, self.size)
        return adjust_colour(image, brightness=rng.uniform(0.8, 1.2)) if brighten else image, mask
