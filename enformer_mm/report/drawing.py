"""Drawing of outlines, labels, thumbnails and contact sheets. All colours are RGB."""

import base64
import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from enformer_mm.files.images import encode_image
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.redaction import redact_frame

GROUND_TRUTH_COLOUR = (0, 230, 118)
PREDICTION_COLOUR = (64, 196, 255)
type Colour = tuple[int, int, int]
_CLASS_COLOURS = (PREDICTION_COLOUR, (255, 214, 0), (224, 100, 255), (255, 128, 0), (140, 130, 255))
"""These contrast with tissue, with `GROUND_TRUTH_COLOUR` and with black text."""


def make_palette(class_count: int) -> list[Colour]:
    """Return a list of RGB colours: black for the background, then `class_count` class colours."""
    colours = [(0, 0, 0), *_CLASS_COLOURS[:class_count]]
    for index in range(len(colours), class_count + 1):  # Golden-ratio steps separate the hues.
        red, green, blue = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.45 + index % 2 * 0.3, 255)
        colours.append((round(red), round(green), round(blue)))
    return colours


def list_class_masks(labels: np.ndarray) -> list[tuple[np.ndarray, Colour]]:
    """Return a (bool mask, colour) pair for each foreground class in (H, W) `labels`."""
    colours = make_palette(int(labels.max()))
    masks = ((labels == index, colours[index]) for index in range(1, len(colours)))
    return [(mask, colour) for mask, colour in masks if mask.any()]


def draw_outline(
    image: np.ndarray, mask: np.ndarray, colour: Colour, box: Box | None = None
) -> None:
    """Draw the contours of `mask` on `image`, in place.

    `mask` covers `box` if that is set. Otherwise it is resized to cover the whole image.
    """
    pixels = mask.view(np.uint8)
    if not box and mask.shape != image.shape[:2]:
        pixels = (cv2.resize(pixels * np.uint8(255), image.shape[1::-1]) > 127).view(np.uint8)
    offset = box[:2] if box else (0, 0)
    contours, _ = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=offset)
    cv2.drawContours(image, contours, -1, colour, max(2, min(image.shape[:2]) // 250), cv2.LINE_AA)


def draw_label(
    image: np.ndarray, text: str, x: int, y: int, colour: Colour = PREDICTION_COLOUR
) -> None:
    """Draw `text` in place, with its lower left corner at (x, y), shifted to lie inside `image`."""
    font, scale = cv2.FONT_HERSHEY_SIMPLEX, max(min(image.shape[:2]) / 800, 0.4)
    text = text.encode("ascii", "replace").decode()
    (width, height), _ = cv2.getTextSize(text, font, scale, 1)
    x, y = max(min(x, image.shape[1] - width - 6), 0), max(y, height + 8)
    cv2.rectangle(image, (x, y - height - 8), (x + width + 6, y), colour, cv2.FILLED)
    cv2.putText(image, text, (x + 3, y - 4), font, scale, (0, 0, 0), 1, cv2.LINE_AA)


def render_thumbnail(
    image: np.ndarray, outlines: Sequence[tuple[np.ndarray, Colour]] = (), size: int = 320
) -> np.ndarray:
    """Return `image` resized to a longer side of `size`, with `outlines` drawn on it."""
    height, width = image.shape[:2]
    scale = size / max(height, width)
    shape = (max(round(width * scale), 1), max(round(height * scale), 1))
    thumbnail = cv2.resize(image, shape, interpolation=cv2.INTER_AREA)
    for mask, colour in outlines:
        draw_outline(thumbnail, mask, colour)
    return thumbnail


def encode_data_uri(image: np.ndarray) -> str:
    """Encode the RGB `image` as a JPEG data URI."""
    return "data:image/jpeg;base64," + base64.b64encode(encode_image(image, ".jpg")).decode()


def redact_data_uri(uri: str) -> str:
    """Return the JPEG data URI `uri` with the pixels outside the field of view set to black."""
    encoded = np.frombuffer(base64.b64decode(uri.partition(",")[2]), np.uint8)
    return encode_data_uri(redact_frame(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))))


def render_contact_sheet(
    tiles: Sequence[tuple[np.ndarray, str]], column_count: int = 6, size: int = 240
) -> np.ndarray:
    """Return a grid of the (image, caption) pairs in `tiles`, each `size` pixels wide."""
    caption_height, column_count = 26, min(column_count, len(tiles))
    sheet = np.full(
        (-(-len(tiles) // column_count) * (size + caption_height), column_count * size, 3),
        24,
        np.uint8,
    )
    for index, (image, text) in enumerate(tiles):
        top, left = index // column_count * (size + caption_height), index % column_count * size
        cell = sheet[top : top + size + caption_height, left : left + size]
        thumbnail = render_thumbnail(image, size=size - 6)
        y, x = caption_height + (size - thumbnail.shape[0]) // 2, (size - thumbnail.shape[1]) // 2
        cell[y : y + thumbnail.shape[0], x : x + thumbnail.shape[1]] = thumbnail
        text, half_length = text.encode("ascii", "replace").decode(), size // 18
        text = (
            f"{text[: half_length - 1]}..{text[1 - half_length :]}"
            if len(text) > 2 * half_length
            else text
        )
        cv2.putText(cell, text, (5, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (235,) * 3, 1, cv2.LINE_AA)
    return sheet
