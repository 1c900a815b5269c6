"""Augmentations for real procedures, where most frames have no polyp and equipment varies.

Positive and negative frames typically come from different sources, so a network could separate them
by colour, borders or captions. Here positives are also synthesized from negatives and vice versa,
and both get the same colour, border and caption augmentations.
"""

import cv2
import numpy as np
from mmseg.registry import TRANSFORMS

from enformer_mm.augmentation.colour import (
    add_noise,
    adjust_colour,
    adjust_gamma,
    apply_jpeg_compression,
    apply_motion_blur,
    apply_shading,
    apply_unsharp_mask,
    reduce_polyp_contrast,
)
from enformer_mm.augmentation.composites import (
    add_borders,
    add_caption,
    add_debris,
    blend_region,
    make_mosaic,
    sample_paste_position,
    sample_polyp_free_window,
)
from enformer_mm.augmentation.geometry import make_affine_matrix, make_centring_matrix, warp_arrays
from enformer_mm.components.dataset import TableDataset
from enformer_mm.components.transforms import TrainingFrames
from enformer_mm.postprocessing.lesions import get_lesion_mask

type ImageAndMask = tuple[np.ndarray, np.ndarray]
SMALL_POLYP_AREA_RANGE = (0.002, 0.03)
"""The minimum and maximum area of a pasted small polyp, as fractions of the frame."""


@TRANSFORMS.register_module()
class ProcedureFrames(TrainingFrames):
    """The training frame loader of `enformer_fast` and, with the last six options, `polyp_v1`.

    With several classes, `small_prob` and `camouflage_prob` are ignored, since a lesion's size and
    colour are evidence of its class.

    Args:
        size: The output height and width.
        remove_prob: The probability that a polyp frame is cropped to a polyp-free window, or that
            normal tissue is pasted over its polyp.
        paste_prob: The probability that a polyp is pasted into a polyp-free frame. Normal tissue is
            pasted by the same method with half that probability, so that a seam does not indicate a
            polyp.
        border_prob: The probability of adding synthetic video recorder borders.
        small_prob: The probability that a small polyp is pasted into a frame, in addition to its
            existing polyps. A patch of normal tissue is pasted with the same probability.
        mosaic_prob: The probability that a frame is tiled with three others, so that one training
            sample contains four frames at half size. A polyp-free frame is tiled only with
            polyp-free images.
        camouflage_prob: The probability that polyps are recoloured to match the surrounding tissue.
        close_prob: The probability of a close-up, in which a polyp covers a large fraction of the
            frame.
        debris_prob: The probability of adding patches that simulate stool.
        equipment_prob: The probability of each of these augmentations: non-uniform illumination, a
            simulated imaging mode, noise and JPEG compression.
    """

    crop = True
    oversampling = 1.5

    def __init__(
        self,
        size: int,
        remove_prob: float = 0.18,
        paste_prob: float = 0.35,
        border_prob: float = 0.5,
        small_prob: float = 0,
        mosaic_prob: float = 0,
        camouflage_prob: float = 0,
        close_prob: float = 0,
        debris_prob: float = 0,
        equipment_prob: float = 0,
    ) -> None:
        super().__init__(size)
        self.remove_prob, self.paste_prob, self.border_prob = remove_prob, paste_prob, border_prob
        self.small_prob, self.mosaic_prob, self.close_prob = small_prob, mosaic_prob, close_prob
        self.camouflage_prob, self.equipment_prob = camouflage_prob, equipment_prob
        self.debris_prob = debris_prob

    def attach_dataset(self, dataset: TableDataset) -> None:
        """Bind the step to `dataset` and index the frames whose polyps can be pasted."""
        super().attach_dataset(dataset)
        self.paste_source_indices = [
            i for i, sample in enumerate(dataset.samples) if 0 < sample.polyp_area < 0.2
        ]
        if len(dataset.metainfo["classes"]) > 2:
            self.small_prob = self.camouflage_prob = 0

    def augment_frame(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> ImageAndMask:
        """Return the augmented `image`, (size, size, 3) RGB, and `mask`, (size, size)."""
        random_value = rng.random()
        if mask.any():
            if random_value < self.remove_prob:
                image, mask = self._remove_polyps(image, mask, rng)
        elif self.paste_source_indices and random_value < 1.5 * self.paste_prob:
            image, mask = self._paste_region(image, rng, with_polyp=random_value < self.paste_prob)
        image = self._match_polyp_colour(image, mask, rng)
        if _should_apply(self.mosaic_prob, rng):
            other_tiles = [self._sample_mosaic_tile((image, mask), rng) for _ in range(3)]
            image, mask = make_mosaic([(image, mask), *other_tiles], rng)
        elif self.paste_source_indices:
            for with_polyp in (False, True):
                if _should_apply(self.small_prob, rng):
                    image, mask = self._paste_small_region(image, mask, rng, with_polyp=with_polyp)
        if _should_apply(self.debris_prob, rng):
            image = add_debris(image, mask, rng)
        if rng.random() < 0.2:
            image = add_caption(image, rng)
        image, mask = self._warp_frame(image, mask, rng)
        image = self._add_imaging_artifacts(self._jitter_colour(image, rng), rng)
        if rng.random() < self.border_prob:
            image, mask = add_borders(image, mask, rng)
        return image, mask

    def _remove_polyps(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> ImageAndMask:
        """Return `image` and `mask` with the polyps cropped out or covered by normal tissue.

        Both are returned unchanged if `mask` has no polyp-free window.
        """
        if not (window := sample_polyp_free_window(mask, 0.4, rng)):
            return image, mask
        tissue = cv2.resize(image[window.slices], mask.shape)
        if np.mean(mask > 0) < 0.12 and rng.random() < 0.6:  # Keeps folds and the lumen in view.
            tissue = blend_region(
                image, tissue, cv2.dilate(mask, np.ones((len(mask) // 20,) * 2, np.uint8))
            )
        return tissue, np.zeros_like(mask)

    def _sample_mosaic_tile(
        self, first_tile: ImageAndMask, rng: np.random.Generator
    ) -> ImageAndMask:
        """Return a randomly oriented (image, mask) tile, polyp-free if `first_tile` is."""
        image, mask = self.load_frame(int(rng.integers(len(self.dataset.samples))))
        if get_lesion_mask(mask).any() and not get_lesion_mask(first_tile[1]).any():
            image, mask = self._remove_polyps(image, mask, rng)
            image, mask = first_tile if mask.any() else (image, mask)
        image = self._match_polyp_colour(image, mask, rng)
        image, mask = warp_arrays([image, mask], _sample_orientation(rng), len(mask))
        return image, mask

    def _match_polyp_colour(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        if (polyp_mask := get_lesion_mask(mask)).any() and _should_apply(self.camouflage_prob, rng):
            return reduce_polyp_contrast(image, polyp_mask, rng.uniform(0.5, 1.2))
        return image

    def _sample_source_frame(
        self, rng: np.random.Generator, *, with_polyp: bool
    ) -> ImageAndMask | None:
        """Return the image and mask of a random frame to paste from, or None if it is unusable.

        If `with_polyp` is False, the image is a resized polyp-free crop of that frame.
        """
        source_frame, region = self.load_frame(rng.choice(self.paste_source_indices))
        if not with_polyp:
            if not (window := sample_polyp_free_window(region, 0.4, rng)):
                return None
            source_frame = cv2.resize(source_frame[window.slices], region.shape)
        return (source_frame, region) if get_lesion_mask(region).any() else None

    def _paste_region(
        self, image: np.ndarray, rng: np.random.Generator, *, with_polyp: bool
    ) -> ImageAndMask:
        """Paste a polyp, or tissue unless `with_polyp`, into `image`; return (image, mask)."""
        empty_mask = np.zeros(image.shape[:2], np.uint8)
        if not (source_frame := self._sample_source_frame(rng, with_polyp=with_polyp)):
            return image, empty_mask
        scale, shift = rng.uniform(0.4, 1.1), (rng.uniform(-0.3, 0.3), rng.uniform(-0.3, 0.3))
        image, region = _blend_source_region(image, source_frame, scale, shift, rng)
        return image, region if with_polyp else empty_mask

    def _paste_small_region(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator, *, with_polyp: bool
    ) -> ImageAndMask:
        """Paste a small polyp, or tissue unless `with_polyp`; return the new `image` and `mask`."""
        area = np.exp(rng.uniform(*np.log(SMALL_POLYP_AREA_RANGE)))
        position = sample_paste_position(image, mask, 1.5 * np.sqrt(area / np.pi), rng)
        if not (
            position and (source_frame := self._sample_source_frame(rng, with_polyp=with_polyp))
        ):
            return image, mask
        scale = min(np.sqrt(area / get_lesion_mask(source_frame[1]).mean()), 1)
        # Anti-alias before downscaling, or sharpness would identify the pasted region.
        blurred = cv2.GaussianBlur(source_frame[0], (0, 0), 0.5 / scale)
        image, region = _blend_source_region(
            image, (blurred, source_frame[1]), scale, position, rng
        )
        mask = np.where(get_lesion_mask(region) | (mask == 0), region, mask) if with_polyp else mask
        return self._match_polyp_colour(image, region, rng), mask

    def _warp_frame(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> ImageAndMask:
        """Return `image` and `mask` at `size`, after one random flip, rotation, zoom and shift."""
        matrix, polyp_mask = _sample_orientation(rng), get_lesion_mask(mask)
        if _should_apply(self.close_prob, rng):
            zoom = rng.uniform(1.4, 2.2)
            centring_matrix = make_centring_matrix(polyp_mask) if polyp_mask.any() else np.eye(3)
            max_shift = (1 - 1 / zoom) / 2  # A larger shift would move the view outside the frame.
            centring_matrix[:2, 2] = centring_matrix[:2, 2].clip(-max_shift, max_shift)
            matrix = matrix @ make_affine_matrix(scale=(zoom, zoom)) @ centring_matrix
        elif rng.random() < 0.6:
            zoom, aspect_factor = np.exp(rng.uniform([-0.3, -0.15], [0.45, 0.15]))
            shift_x, shift_y = rng.uniform(-1, 1, 2) * max(0.08, (zoom - 1) / 2)
            scale = (zoom * aspect_factor, zoom / aspect_factor)
            matrix = (
                make_affine_matrix(
                    degrees=rng.uniform(-30, 30), scale=scale, shift=(shift_x, shift_y)
                )
                @ matrix
            )
        warped_image, warped_mask = warp_arrays([image, mask], matrix, self.size)
        # A frame with a small remnant of a polyp is neither positive nor negative.
        if get_lesion_mask(warped_mask).mean() < 0.3 * polyp_mask.mean():
            warped_image, warped_mask = warp_arrays([image, mask], np.eye(3), self.size)
        return warped_image, warped_mask

    def _jitter_colour(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `image` with random gamma, colour jitter, and motion blur or an unsharp mask."""
        if rng.random() < 0.8:
            image = adjust_colour(
                adjust_gamma(image, np.exp(rng.uniform(-0.3, 0.3))),
                brightness=rng.uniform(0.7, 1.3) * rng.uniform(0.88, 1.12, 3),
                contrast=rng.uniform(0.8, 1.2),
                saturation=rng.uniform(0.6, 1.4),
                hue=rng.uniform(-0.04, 0.04),
            )
        if rng.random() < 0.08:  # Narrow-band and dyed views differ widely in hue.
            image = adjust_colour(
                image, saturation=rng.uniform(0.2, 1), hue=rng.uniform(-0.15, 0.3)
            )
        if rng.random() < 0.12:
            image = apply_motion_blur(
                image, rng.uniform(0.01, 0.05) * self.size, rng.uniform(0, 180)
            )
        elif rng.random() < 0.5:
            image = apply_unsharp_mask(
                image, sigma=rng.uniform(0.5, 1.5), amount=rng.uniform(-1, 1)
            )
        return image

    def _add_imaging_artifacts(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `image` with random shading, channel mixing, noise and JPEG compression."""
        if _should_apply(self.equipment_prob, rng):
            log_gain = rng.uniform(-0.7, 0.35, (3, 3, 1)) + rng.uniform(-0.06, 0.06, (3, 3, 3))
            image = apply_shading(image, np.exp(log_gain))
        # Enhanced imaging modes mix channels but preserve grey.
        if _should_apply(self.equipment_prob, rng):
            mixing_matrix = rng.normal(0, 0.18, (3, 3))
            mixing_matrix += np.eye(3) - mixing_matrix.mean(axis=1, keepdims=True)
            image = cv2.transform(image, np.exp(rng.normal(0, 0.1, (3, 1))) * mixing_matrix)
        if _should_apply(self.equipment_prob, rng):
            image = add_noise(image, rng.uniform(1, 6), rng)
        if _should_apply(self.equipment_prob, rng):
            image = apply_jpeg_compression(image, int(rng.integers(45, 95)))
        return image


def _should_apply(prob: float, rng: np.random.Generator) -> bool:
    """Return True with probability `prob`.

    A probability of 0 consumes no random number, so disabled options do not change seeded output.
    """
    return prob > 0 and rng.random() < prob


def _sample_orientation(rng: np.random.Generator) -> np.ndarray:
    """Return the affine matrix of a random rotation by a multiple of 90° and a random flip."""
    return make_affine_matrix(degrees=90 * int(rng.integers(4)), scale=(rng.choice([-1, 1]), 1))


def _blend_source_region(
    image: np.ndarray,
    source_frame: ImageAndMask,
    scale: float,
    shift: tuple[float, float],
    rng: np.random.Generator,
) -> ImageAndMask:
    """Blend the masked region of `source_frame` into `image`; return (image, region labels).

    The region is centred, randomly rotated, scaled by `scale` and translated by `shift`.
    """
    matrix = make_affine_matrix(degrees=rng.uniform(0, 360), scale=(scale, scale), shift=shift)
    tissue, labels = warp_arrays(
        list(source_frame),
        matrix @ make_centring_matrix(get_lesion_mask(source_frame[1])),
        len(image),
    )
    region = get_lesion_mask(labels).view(np.uint8)
    # Exclude the source frame's black corners.
    tissue = np.where(tissue.max(axis=2, keepdims=True) > 24, tissue, image)
    # Keep only those ignored pixels of the source frame that are near the region.
    neighbourhood = cv2.dilate(region, np.ones((len(image) // 10 | 1,) * 2, np.uint8))
    return blend_region(image, tissue, region), labels * neighbourhood
