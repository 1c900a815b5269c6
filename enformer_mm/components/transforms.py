"""Pipeline steps that both plugins use. As everywhere in OpenMMLab, `results['img']` is BGR."""

from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS

from enformer_mm.components.dataset import DatasetStep, TableDataset
from enformer_mm.postprocessing.resize import resize_frame

type Results = dict[str, Any]


@TRANSFORMS.register_module()
class ResizeFrame(BaseTransform):
    """A pipeline step that resizes the image, not the mask, as `Predictor` and exported models do.

    Args:
        size: The output height and width.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def transform(self, results: Results) -> Results:
        """Resize the image in `results`.

        Args:
            results: The pipeline's data dict, with `img` of shape (H, W, 3).

        Returns:
            `results`, with `img` of shape (size, size, 3) and the new `img_shape`.
        """
        results.update(img=resize_frame(results["img"], self.size), img_shape=(self.size,) * 2)
        return results


class TrainingFrames(DatasetStep, BaseTransform):
    """A pipeline step that loads frames from the dataset's cache and augments them.

    Subclasses implement `augment_frame`.

    Args:
        size: The output height and width.
    """

    crop = False
    """Whether frames are cropped to the endoscope's field of view."""
    oversampling = 1.0
    """The ratio of the cached size to `size`; above 1 for recipes that zoom in."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.cached_size = round(size * self.oversampling)

    def attach_dataset(self, dataset: TableDataset) -> None:
        """Bind the step to `dataset` and reserve its frame cache."""
        self.dataset = dataset
        dataset.reserve_cache(self.cached_size)

    def load_frame(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the RGB image and class indices of the sample at `index`, at `cached_size`."""
        return self.dataset.load_frame(index, self.cached_size, self.crop)

    def augment_frame(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the augmented RGB `image` and class index `mask`, from `cached_size` to `size`."""
        raise NotImplementedError

    def transform(self, results: Results) -> Results:
        """Load and augment one frame.

        Args:
            results: The pipeline's data dict, whose `position` is the sample's index in the
                dataset.

        Returns:
            `results`, with a BGR `img` of shape (size, size, 3), `gt_seg_map`, `img_shape`,
            `ori_shape` and `seg_fields`. For segmentation, `gt_seg_map` is (size, size).
        """
        rng = np.random.default_rng(np.random.randint(2**31 - 1))  # noqa: NPY002 - runners seed this
        image, mask = self.augment_frame(*self.load_frame(results["position"]), rng)
        results.update(img=cv2.cvtColor(image, cv2.COLOR_RGB2BGR), gt_seg_map=mask)
        results.update(img_shape=mask.shape, ori_shape=mask.shape, seg_fields=["gt_seg_map"])
        return results
