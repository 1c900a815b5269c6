"""An mmpretrain dataset of images with one class label each."""

from typing import Any

from mmpretrain.registry import DATASETS

from enformer_mm.components.dataset import TableDataset
from enformer_mm.data.samples import Sample
from enformer_mm.tasks.classification import ClassificationTask


@DATASETS.register_module()
class KvasirDataset(TableDataset):
    """A classification dataset in any supported layout.

    The classes are those of the data in sorted order, unless `metainfo` lists them.

    Args:
        data_root: A directory or a manifest.
        split: 'train', 'val' or 'test'.
        pipeline: Transforms or their configs.
        samples: The split's samples, if a runner has already selected them.
        **options: The fields of `DataSource`, and the options of mmengine's `BaseDataset`.
    """

    task_type = ClassificationTask

    @property
    def CLASSES(self) -> list[str]:  # noqa: N802 - mmpretrain's name
        """The class names, in label order."""
        return self._metainfo["classes"]

    def get_task_fields(self, sample: Sample) -> dict[str, Any]:
        """Return a dict with the class index of `sample` under `gt_label`."""
        return {"gt_label": self.CLASSES.index(str(sample.label))}
