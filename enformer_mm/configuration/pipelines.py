"""Inspection and derivation of data pipelines, both square-resize ones and upstream ones."""

from typing import Any

from mmengine.config import Config
from mmengine.registry import TRANSFORMS

from enformer_mm.configuration.lookup import (
    find_registered_classes,
    get_config_value,
    has_model_flag,
)

type Step = dict[str, Any]
_IMAGE_LOADER = "LoadImageFromFile"
_PACKING_STEPS = ("PackSegInputs", "PackInputs")
_UPSTREAM_INFERENCE_KEYS = (
    "model.decode_head.align_corners",
    "model.data_preprocessor.test_cfg",
    "model.data_preprocessor.pad_size_divisor",
)
SQUARE_RESIZE_HINT = (
    "`enformer convert … --size N` replaces that pipeline by a square resize to N×N."
)


def get_step_name(step: Step) -> str:
    """Return the `type` of `step` without its scope prefix."""
    return str(step["type"]).rpartition(".")[2]


def build_array_pipeline(cfg: Config) -> list[Step]:
    """Return the test pipeline of `cfg`, adapted to decoded frames without annotations."""
    steps = cfg.test_dataloader.dataset.pipeline
    loader: Step = next(filter(_is_image_loader, steps), {})
    return [
        {
            "type": _IMAGE_LOADER,
            "imdecode_backend": "enformer",
            "to_float32": loader.get("to_float32", False),
        },
        *(step for step in steps if not (_is_image_loader(step) or _is_annotation_loader(step))),
    ]


def has_square_resize(cfg: Config) -> bool:
    """Return whether `cfg` tests with only `ResizeFrame` and one unpadded forward pass."""
    if not (
        has_model_flag(cfg, "model", "predicts_in_one_pass")
        or cfg.model.get("type") == "ImageClassifier"  # An upstream class cannot set the flag.
    ):
        return False
    step_names = map(get_step_name, build_array_pipeline(cfg)[1:])
    return (
        [name for name in step_names if name not in _PACKING_STEPS] == ["ResizeFrame"]
        and not uses_sliding_window(cfg)
        and not any(get_config_value(cfg, key) for key in _UPSTREAM_INFERENCE_KEYS)
    )


def uses_sliding_window(cfg: Config) -> bool:
    """Return whether `cfg.model.test_cfg` selects sliding-window inference."""
    return get_config_value(cfg, "model.test_cfg.mode") == "slide"


def derive_train_pipeline(test_pipeline: list[Step]) -> list[Step]:
    """Return `test_pipeline` with the image and annotation loading steps moved to the start.

    Training requires that order, so that the masks are resized with the images.
    """
    return sorted(
        test_pipeline,
        key=lambda step: (not _is_image_loader(step), not _is_annotation_loader(step)),
    )


def _is_image_loader(step: Step) -> bool:
    return get_step_name(step) == _IMAGE_LOADER


def _is_annotation_loader(step: Step) -> bool:
    """Return whether `step` is upstream's `LoadAnnotations` or sets `loads_annotations`."""
    name = get_step_name(step)
    return name == "LoadAnnotations" or any(
        getattr(step_class, "loads_annotations", False)
        for step_class in find_registered_classes(TRANSFORMS, name)
    )
