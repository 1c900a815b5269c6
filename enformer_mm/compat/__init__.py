"""The only code that patches OpenMMLab: one module per upstream defect, each with its reason.

Importing a module applies its patch. This package applies the patches that both plugins need.
"""

from enformer_mm.compat import (
    albumentations_check,
    find_loader,
    image_decoder,
    input_size,
    missing_ops,
    upstream_checkpoints,
)

__all__ = [
    "albumentations_check",
    "find_loader",
    "image_decoder",
    "input_size",
    "missing_ops",
    "upstream_checkpoints",
]
