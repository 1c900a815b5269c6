"""Segmentation accuracy on frames with a recorder's side panel, with and without cropping.

    python benchmarks/borders.py MODEL DATA UNMASKED PANEL

Each test image of DATA, and each polyp frame of UNMASKED, is pasted into the field of view of a
polyp-free frame from the directory PANEL that has a wide side panel.
"""

import sys
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np

from enformer_mm import Predictor
from enformer_mm.data.source import DataSource
from enformer_mm.data.table import list_table
from enformer_mm.errors import ErrorCollector
from enformer_mm.files.directories import list_images
from enformer_mm.files.images import read_image
from enformer_mm.postprocessing.field_of_view import find_field_of_view
from enformer_mm.report.tables import Table, format_score
from enformer_mm.scoring.operating import compute_overlap_scores


def paste_into_panel(
    image: np.ndarray, mask: np.ndarray, panel_frame: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `panel_frame` with `image` pasted into its field of view, and the aligned `mask`."""
    window, box = find_field_of_view(image).slices, find_field_of_view(panel_frame)
    size = (box.right - box.left, box.bottom - box.top)
    composite, composite_mask = panel_frame.copy(), np.zeros(panel_frame.shape[:2], bool)
    composite[box.slices] = cv2.resize(image[window], size, interpolation=cv2.INTER_AREA)
    composite_mask[box.slices] = cv2.resize(mask[window] * np.uint8(255), size) > 127
    return composite, composite_mask


model, data, unmasked, panel = sys.argv[1:]
frames = map(read_image, list_images(Path(panel), ErrorCollector()).values())
panel_frames = cycle(
    [frame for frame in frames if find_field_of_view(frame).left > 0.25 * frame.shape[1]]
)
cases = [(s.image, s) for s in list_table(DataSource(data), test_only=True).samples]
cases += [(path, None) for path in list_images(Path(unmasked), ErrorCollector()).values()]
predictor, results = Predictor(model), defaultdict(lambda: defaultdict(list))
for image_path, sample in cases:
    image = read_image(image_path)
    mask = sample.read_labels() > 0 if sample else np.zeros(image.shape[:2], bool)
    for frame, (input_image, truth) in (
        ("as it is", (image, mask)),
        ("with a side panel", paste_into_panel(image, mask, next(panel_frames))),
    ):
        for predictor.crop in (False, True):
            prediction, values = (
                predictor(input_image),
                results[frame, "yes" if predictor.crop else "no"],
            )
            values["test polyps flagged" if sample else "unmasked flagged"].append(
                bool(prediction.polyps)
            )
            if truth.any():
                values["Dice"].append(compute_overlap_scores(prediction.mask, truth)["Dice"])
keys = ("Dice", "test polyps flagged", "unmasked flagged")
rows = [
    [*case, *(format_score(np.mean(values[key])) for key in keys)]
    for case, values in results.items()
]
print(Table(["frame", "cropped", *keys], rows, label_column_count=2).to_markdown())
