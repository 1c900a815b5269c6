"""The base class of `PolypDataset` and `KvasirDataset`: one split of a sample table."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from mmengine.dataset import BaseDataset

from enformer_mm.compat.image_decoder import BACKEND
from enformer_mm.components.frame_cache import FrameCache
from enformer_mm.data.leakage import require_disjoint_groups
from enformer_mm.data.samples import Sample
from enformer_mm.data.source import OPTION_NAMES, DataSource
from enformer_mm.data.splits import SPLIT_NAMES, remove_cross_split_copies, split_table
from enformer_mm.data.table import read_table
from enformer_mm.errors import UserError
from enformer_mm.files.images import read_image
from enformer_mm.postprocessing.field_of_view import find_field_of_view
from enformer_mm.postprocessing.resize import resize_frame, resize_mask
from enformer_mm.tasks.task import Task


class DatasetStep:
    """The base class of pipeline steps that need a reference to their dataset."""

    def attach_dataset(self, dataset: TableDataset) -> None:
        """Bind the step to `dataset`. Called before data loader workers start."""
        raise NotImplementedError


class TableDataset(BaseDataset):
    """One split of a dataset in any supported layout.

    Args:
        data_root: A directory or a manifest.
        split: 'train', 'val' or 'test'.
        pipeline: Transforms or their configs.
        samples: The split's samples, if a runner has already selected them.
        **options: The fields of `DataSource`, and the options of mmengine's `BaseDataset`.
    """

    task_type: ClassVar[type[Task]]
    reads_sample_table = True
    """Tells shared layers that the dataset takes the options of `DataSource`."""

    def __init__(
        self,
        data_root: str,
        split: str = "train",
        pipeline: Sequence[Any] = (),
        samples: Sequence[Sample] | None = None,
        **options: Any,
    ) -> None:
        if split not in SPLIT_NAMES:
            raise UserError(f"split={split!r} must be one of {', '.join(SPLIT_NAMES)}.")
        self.source = DataSource.from_options({"data_root": str(data_root), **options})
        if samples is None:
            samples, task = self._read_split(split, (options.get("metainfo") or {}).get("classes"))
            options["metainfo"] = {**(options.get("metainfo") or {}), "classes": task.output_names}
        if not samples:
            raise UserError(f"{data_root}: has no {split} images.")
        self.samples = list(samples)
        self._caches: dict[int, FrameCache] = {}
        options = {key: value for key, value in options.items() if key not in OPTION_NAMES}
        options.setdefault("test_mode", split != "train")
        steps = [self.adapt_step(step) if isinstance(step, dict) else step for step in pipeline]
        super().__init__(data_root=str(data_root), pipeline=steps, **options)
        for step in self.pipeline.transforms:
            if isinstance(step, DatasetStep):
                step.attach_dataset(self)

    def adapt_step(self, step: dict[str, Any]) -> dict[str, Any]:
        """Return the pipeline config `step`, adapted to decode every supported file format."""
        return (
            {**step, "imdecode_backend": BACKEND}
            if step.get("type") == "LoadImageFromFile"
            else step
        )

    def get_task_fields(self, sample: Sample) -> dict[str, Any]:
        """Return a dict of the task-specific pipeline inputs for `sample`."""
        raise NotImplementedError

    def load_data_list(self) -> list[dict[str, Any]]:
        """Return a list with one pipeline input dict per sample."""
        return [
            {"img_path": str(sample.image), "position": index, **self.get_task_fields(sample)}
            for index, sample in enumerate(self.samples)
        ]

    def prepare_data(self, idx: int) -> Any:
        """Return the pipeline's output for index `idx`, with its `Sample` added to the metainfo."""
        data_info = self.get_data_info(idx)
        sample = data_info["sample"] = self.samples[data_info["position"]]
        packed = self.pipeline(data_info)
        data_samples = (packed or {}).get("data_samples", [])
        for data_sample in data_samples if isinstance(data_samples, list) else [data_samples]:
            data_sample.set_metainfo({"sample": sample})
        return packed

    def reserve_cache(self, size: int) -> None:
        """Create the cache of frames resized to `size` × `size`."""
        self._caches[size] = FrameCache(len(self.samples), size)

    def load_frame(self, index: int, size: int, crop: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the RGB image and class index mask of sample `index`, resized to `size`.

        On a cache miss, decode the frame and, if `crop` is set, crop it to the field of view.
        """
        if cached := self._caches[size].get_frame(index):
            return cached
        sample = self.samples[index]
        image = read_image(sample.image)
        window = find_field_of_view(image).slices if crop else (slice(None), slice(None))
        image = np.rint(resize_frame(image[window], size)).astype(np.uint8)
        mask = np.zeros((size, size), np.uint8)
        if sample.annotation:
            mask = resize_mask(sample.read_labels()[window], size)
        self._caches[size].store_frame(index, image, mask)
        return image, mask

    def _read_split(
        self, split: str, output_names: Sequence[str] | None
    ) -> tuple[Sequence[Sample], Task]:
        """Read the sample table, and return the samples of `split` and the task."""
        table = read_table(self.source, self.task_type.type_name)
        task = (
            self.task_type.from_settings(output_names, {})
            if output_names
            else self.task_type(table.classes)
        )
        table = table.remap_classes(task.classes)
        if all(sample.split == "test" for sample in table.samples):
            return table.samples if split == "test" else [], task
        if split == "train":
            require_disjoint_groups(table)
        return remove_cross_split_copies(split_table(table), drop=False)[split], task
