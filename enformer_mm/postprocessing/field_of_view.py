"""Detection of the endoscope's field of view between a recorded frame's borders and panels."""

import cv2
import numpy as np

from enformer_mm.data.annotations.geometry import compute_overlap
from enformer_mm.postprocessing.backgrounds import compute_channel_maximum
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.views import find_views, has_sharp_outline

_WORKING_SIZE = 128
_DARK_LEVEL = 32
_MIN_VIEW_FRACTION = 0.25
_MIN_SECOND_VIEW_FRACTION = 0.007


def find_field_of_view(image: np.ndarray) -> Box:
    """Return the bounding box of the tissue in the RGB `image`, or of the whole frame if none.

    Only black or flat rows and columns are excluded, so dark tissue is retained. The box covers all
    views of a multi-view frame.
    """
    height, width = image.shape[:2]
    downsampled = cv2.resize(image, (_WORKING_SIZE, _WORKING_SIZE))
    is_flat = (
        compute_channel_maximum(
            cv2.morphologyEx(downsampled, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        )
        <= 2
    )
    red, green = downsampled[..., 0].astype(int), downsampled[..., 1].astype(int)
    # The position guide that some systems draw beside the view.
    inset = is_flat & (green > red + 40)
    inset = cv2.morphologyEx(inset.view(np.uint8), cv2.MORPH_CLOSE, np.ones((15, 15), np.uint8))
    is_illuminated = (compute_channel_maximum(downsampled) > _DARK_LEVEL) | (
        red - downsampled[..., 2] > 8
    )
    tissue = (is_illuminated & (inset == 0)).view(np.uint8)
    tissue = cv2.morphologyEx(tissue, cv2.MORPH_OPEN, np.ones((7, 7), np.uint8))  # Drops text.
    count, _, stats, _ = cv2.connectedComponentsWithStats(tissue)
    if count > 1:
        x, y, w, h, _ = stats[1 + stats[1:, cv2.CC_STAT_AREA].argmax()].tolist()
        if w * h >= _MIN_VIEW_FRACTION * tissue.size:
            box = Box(
                x * width // _WORKING_SIZE,
                y * height // _WORKING_SIZE,
                -(-(x + w) * width // _WORKING_SIZE),
                -(-(y + h) * height // _WORKING_SIZE),
            )
            tissue[y : y + h, x : x + w] = 0
            if cv2.countNonZero(tissue) < _MIN_SECOND_VIEW_FRACTION * tissue.size:
                return box
            return _include_other_views(box, image)
    return Box(0, 0, width, height)


def _include_other_views(box: Box, image: np.ndarray) -> Box:
    """Return `box` extended over the separate views of `image` that lie mostly outside it."""
    views, contrast = find_views(image)
    scale = np.tile(np.divide(image.shape[1::-1], contrast.shape[::-1]), 2)
    boxes = [np.array(box)]
    for view in views:
        left, top, width, height = cv2.boundingRect(view)
        bounds = np.array([left, top, left + width, top + height]) * scale
        red, green, _, _ = cv2.mean(cv2.resize(image, view.shape[::-1]), view)
        is_graphic = green > red + 40 or np.median(contrast[view > 0]) == 0
        is_outside = compute_overlap(bounds, box, of_smaller=True) < 0.5
        if is_outside and not is_graphic and has_sharp_outline(view, contrast):
            boxes.append(bounds.round().astype(int))
    return Box(*np.min(boxes, axis=0)[:2].tolist(), *np.max(boxes, axis=0)[2:].tolist())
