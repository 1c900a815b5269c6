"""Prediction maps from other tools, in every equivalent encoding."""

import cv2
import numpy as np
import pytest
from helpers import make_noise_image, make_rectangle_mask, save_image, write_mask_dataset
from PIL import Image

from enformer_mm.data.source import DataSource
from enformer_mm.data.table import list_table
from enformer_mm.errors import UserError
from enformer_mm.postprocessing.detection import OperatingPoint
from enformer_mm.scoring.maps import MapScorer, find_maps

MASK_255 = make_rectangle_mask()
MASK_01, EMPTY_MASK = MASK_255 // 255, np.zeros_like(MASK_255)
SOFT_MASK = cv2.GaussianBlur(MASK_255, (3, 3), 0.6)


def make_palette_image(colours):
    image = Image.fromarray(MASK_01)
    image.putpalette(colours)
    return image


def score_maps(directory, maps, **options):
    write_mask_dataset(directory / "data", "ab")
    for name, pixels in maps.items():
        save_image(directory / f"maps/{name}.png", pixels)
    table = list_table(DataSource(str(directory / "data"), **options))
    rows = MapScorer(OperatingPoint()).score_datasets(find_maps(directory / "maps", table))
    return [row.values for row, _ in rows]


@pytest.mark.parametrize(
    "pixels",
    [
        MASK_01,
        MASK_01 * 100,
        MASK_01 > 0,
        MASK_01.astype(np.uint16),
        SOFT_MASK.astype(np.uint16),
        SOFT_MASK.astype(np.uint16) * 257,
        make_palette_image([0, 0, 0, 128, 0, 0]),
        make_palette_image([68, 1, 84, 253, 231, 37]),
        np.dstack([SOFT_MASK, EMPTY_MASK, EMPTY_MASK]),
        np.dstack([EMPTY_MASK, EMPTY_MASK, MASK_01 * 100]),
        np.dstack([EMPTY_MASK, EMPTY_MASK, EMPTY_MASK, SOFT_MASK]),
        np.dstack([~EMPTY_MASK, ~EMPTY_MASK, ~EMPTY_MASK, SOFT_MASK]),
    ],
)
def test_perfect_map_scores_one_in_any_encoding(tmp_path, pixels):
    assert [row["Dice"] for row in score_maps(tmp_path, dict(a=pixels, b=pixels))] == [1, 1]


@pytest.mark.parametrize("colours", [cv2.COLORMAP_JET, cv2.COLORMAP_HOT, cv2.COLORMAP_VIRIDIS])
def test_scorer_rejects_colour_heat_maps(tmp_path, colours):
    heat_map = cv2.applyColorMap(cv2.GaussianBlur(MASK_255, (9, 9), 2), colours)[..., ::-1]
    with pytest.raises(UserError, match=r"a\.png: a colour .*heat map"):
        score_maps(tmp_path, dict(a=heat_map, b=MASK_255))


def test_scorer_does_not_rescale_one_low_probability_map(tmp_path):
    assert [row["Dice"] for row in score_maps(tmp_path, dict(a=MASK_01, b=SOFT_MASK))] == [0, 1]


def test_low_probability_maps_of_polyp_free_frames_have_zero_false_alarm_rate(tmp_path):
    save_image(tmp_path / "clean/c.png", make_noise_image(5))
    maps = {"data/a": SOFT_MASK, "data/b": SOFT_MASK, "polyp-free/c": MASK_01}
    assert score_maps(tmp_path, maps, negatives=str(tmp_path / "clean"))[2]["false_alarm_rate"] == 0


def test_low_probability_maps_of_empty_masks_have_zero_false_alarm_rate(tmp_path):
    for name, mask, levels in (("a", SOFT_MASK, SOFT_MASK), ("clean", 0 * MASK_01, MASK_01)):
        save_image(tmp_path / f"data/test/{name}/images/x.png", make_noise_image(len(name)))
        save_image(tmp_path / f"data/test/{name}/masks/x.png", mask)
        save_image(tmp_path / f"maps/{name}/x.png", levels)
    table = list_table(DataSource(str(tmp_path / "data")))
    _, (negative_row, _) = MapScorer(OperatingPoint()).score_datasets(
        find_maps(tmp_path / "maps", table)
    )
    assert negative_row.values["false_alarm_rate"] == 0
