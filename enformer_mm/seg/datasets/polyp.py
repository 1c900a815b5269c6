"""An mmseg dataset of images and polyp masks."""

from typing import Any, ClassVar

from mmcv.transforms import BaseTransform
from mmseg.registry import DATASETS, TRANSFORMS

from enformer_mm.components.dataset import TableDataset
from enformer_mm.data.samples import Sample
from enformer_mm.report.drawing import make_palette
from enformer_mm.tasks.segmentation import SegmentationTask


@DATASETS.register_module()
class PolypDataset(TableDataset):
    """A segmentation dataset in any supported layout, with background 0 and classes from 1.

    The loading steps of an upstream pipeline are adapted to read every supported format.

    Args:
        data_root: A directory or a manifest.
        polyp_free_repeats: The number of times each polyp-free frame occurs in an epoch.
        **options: `split`, `pipeline` and `samples`, as documented in `TableDataset`; the fields of
            `DataSource`; and the options of mmengine's `BaseDataset`.
    """

    METAINFO: ClassVar = {"classes": ("background", "polyp"), "palette": [[0, 0, 0], [0, 230, 118]]}
    task_type = SegmentationTask

    def __init__(self, data_root: str, polyp_free_repeats: int = 1, **options: Any) -> None:
        self.polyp_free_repeats = polyp_free_repeats
        super().__init__(data_root, **options)
        if len(self._metainfo["palette"]) != (class_count := len(self._metainfo["classes"])):
            self._metainfo["palette"] = [list(colour) for colour in make_palette(class_count - 1)]

    def adapt_step(self, step: dict[str, Any]) -> dict[str, Any]:
        """Return the adapted config of `step`, with `LoadPolypMask` for `LoadAnnotations`.

        The steps nested in a `TestTimeAug` are adapted too.
        """
        if step.get("type") == "TestTimeAug":
            choices = [
                [self.adapt_step(nested_step) for nested_step in choice]
                for choice in step["transforms"]
            ]
            return {**step, "transforms": choices}
        if step.get("type") == "LoadAnnotations":  # It would treat polyp value 255 as ignored.
            return {"type": "mmseg.LoadPolypMask"}
        return super().adapt_step(step)

    def get_task_fields(self, sample: Sample) -> dict[str, Any]:
        """Return a dict of the initial `seg_fields` and `reduce_zero_label` for mmseg."""
        return {"seg_fields": [], "reduce_zero_label": False}

    def load_data_list(self) -> list[dict[str, Any]]:
        """Return the pipeline's input dicts, with each polyp-free frame repeated."""
        entries = super().load_data_list()
        polyp_free = [
            entry
            for entry, sample in zip(entries, self.samples, strict=True)
            if not sample.polyp_area
        ]
        return entries + polyp_free * (self.polyp_free_repeats - 1)


@TRANSFORMS.register_module()
class LoadPolypMask(BaseTransform):
    """A pipeline step that loads a sample's mask as class indices, at the original image size."""

    loads_annotations = True
    """Tells shared layers that this step reads the ground truth."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Load the sample's mask into `results`.

        Args:
            results: The pipeline's data dict, with the `sample` that `PolypDataset` provides.

        Returns:
            `results`, with `gt_seg_map` of shape (H, W), which is added to `seg_fields`.
        """
        results["gt_seg_map"] = results["sample"].read_labels()
        results["seg_fields"].append("gt_seg_map")
        return results
