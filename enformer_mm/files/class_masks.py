"""Masks of class indices, stored as palette PNGs with the class names in a text chunk."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from enformer_mm.files.atomic import replace_atomically
from enformer_mm.files.images import open_image
from enformer_mm.files.mask_values import Colour

_CLASS_NAMES_KEY = "classes"


def write_class_mask(
    path: Path, labels: np.ndarray, names: Sequence[str], palette: Sequence[Colour]
) -> None:
    """Write (H, W) `labels` as a palette PNG. `names` starts at index 1, and `palette` at 0."""
    image, png_info = Image.fromarray(labels), PngInfo()
    image.putpalette(bytes(chain(*palette)))
    png_info.add_text(_CLASS_NAMES_KEY, json.dumps(["background", *names]))
    with replace_atomically(path) as temporary_path:
        # With fewer bits, as Pillow would choose for a short palette, not every tool can read it.
        image.save(temporary_path, "PNG", pnginfo=png_info, bits=8, compress_level=1)


def read_class_mask(path: Path) -> tuple[np.ndarray, tuple[str, ...]] | None:
    """Return the label array and class names at `path`, or None if it is not a class mask."""
    with open_image(path) as image, suppress(KeyError, TypeError, json.JSONDecodeError):
        if image.mode == "P":
            return np.asarray(image), tuple(map(str, json.loads(image.info[_CLASS_NAMES_KEY])[1:]))
    return None
