"""The `imdecode_backend='enformer'` option of `LoadImageFromFile`.

OpenCV silently decodes CVC-ClinicDB's TIFFs as greyscale, and accepts truncated JPEGs. The
inference APIs require a first transform named `LoadImageFromFile`, so it is patched instead of
replaced. Other backends are unaffected.
"""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import LoadImageFromFile

from enformer_mm.files.images import read_image

BACKEND = "enformer"


def add_backend(transform_class: Any) -> None:
    """Patch `transform_class` to support `BACKEND`, which accepts a path or a BGR array."""
    upstream_transform = transform_class.transform

    def transform(self: Any, results: dict[str, Any]) -> dict[str, Any]:
        if self.imdecode_backend != BACKEND:
            return upstream_transform(self, results)
        image = results.get("img")
        if image is None:
            image = cv2.cvtColor(read_image(Path(results["img_path"])), cv2.COLOR_RGB2BGR)
        if self.to_float32:
            image = image.astype(np.float32)
        results.setdefault("img_path", None)
        results.update(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])
        return results

    transform_class.transform = transform


add_backend(LoadImageFromFile)
