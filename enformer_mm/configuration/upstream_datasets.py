"""Reading an upstream config's datasets: their pipelines, classes and file locations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATASETS

from enformer_mm.configuration.lookup import find_registered_classes, get_type_name
from enformer_mm.data.source import OPTION_NAMES

type DatasetConfig = dict[str, Any]
EVALUATION_LOADERS = ("test_dataloader", "val_dataloader")


def find_dataset_config(cfg: Config, *loaders: str) -> DatasetConfig:
    """Return the dataset config of the first of `loaders` that `cfg` defines, or an empty dict.

    Dataset wrappers are unwrapped. If a wrapper concatenates several datasets, the result is the
    first dataset's config, with `is_concatenated` set.
    """
    dataset = next((cfg[name].get("dataset") for name in loaders if cfg.get(name)), None) or {}
    while wrapped_dataset := dataset.get("dataset") or next(
        iter(dataset.get("datasets") or ()), None
    ):
        is_concatenated = dataset.get("is_concatenated") or len(dataset.get("datasets") or ()) > 1
        dataset = {**wrapped_dataset, "is_concatenated": is_concatenated}
    return dataset


def is_table_dataset(dataset: DatasetConfig) -> bool:
    """Return whether the `type` of `dataset` is a registered subclass of `TableDataset`."""
    return any(
        getattr(dataset_class, "reads_sample_table", False)
        for dataset_class in find_registered_classes(DATASETS, get_type_name(dataset, ""))
    )


def get_declared_classes(dataset: DatasetConfig, scope: str) -> list[str]:
    """Return the class names in the `dataset` config or its type's `METAINFO`, or an empty list.

    A `classes` value that is a file path is ignored.
    """
    with DATASETS.switch_scope_and_registry(scope) as registry:
        dataset_class = registry.get(dataset["type"]) if "type" in dataset else None
    metainfo = dataset.get("metainfo")
    for names in (
        None if is_table_dataset(dataset) else dataset.get("classes"),
        metainfo.get("classes") if isinstance(metainfo, dict) else None,
        getattr(dataset_class, "METAINFO", {}).get("classes"),
    ):
        if names and isinstance(names, list | tuple):
            return [str(name) for name in names]
    return []


def to_data_options(dataset: DatasetConfig, output_names: Sequence[str]) -> dict[str, Any]:
    """Return a dict of `DataSource` options that select the same files as the `dataset` config.

    The dict is empty if `dataset` sets `ann_file` or `is_concatenated`.
    """
    if not dataset or dataset.get("is_concatenated") or dataset.get("ann_file"):
        return {}
    root, prefix = Path(dataset.get("data_root") or "").absolute(), dataset.get("data_prefix") or ""
    if is_table_dataset(dataset):
        return {key: dataset[key] for key in OPTION_NAMES if key in dataset} | {
            "data_root": str(root)
        }
    prefixes: dict[str, Any] = (
        prefix if isinstance(prefix, dict) else {"img_path": prefix or dataset.get("split")}
    )
    image_directory = root / (prefixes.get("img_path") or "")
    if not prefixes.get("seg_map_path"):
        return {"data_root": str(image_directory)} if image_directory != Path.cwd() else {}
    mask_directory = root / prefixes["seg_map_path"]
    common_parent = next(path for path in image_directory.parents if path in mask_directory.parents)
    options = {
        "data_root": str(common_parent),
        "images": image_directory.relative_to(common_parent).as_posix(),
        "masks": mask_directory.relative_to(common_parent).as_posix(),
    }
    offset = int(bool(dataset.get("reduce_zero_label")))
    if len(output_names) > 2 or offset:
        rules = [f"{name}={index + offset}" for index, name in enumerate(output_names) if index]
        options["classes"] = ",".join([*rules, "ignore=0+255" if offset else "ignore=255"])
    return options
