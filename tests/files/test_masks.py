"""Decoding masks of every format, and mapping their values to classes."""

import pickle
import re

import cv2
import numpy as np
import pytest
from helpers import make_noise_image, make_rectangle_mask, save_image, write_mask_dataset
from PIL import Image

from enformer_mm.data.samples import IGNORE_INDEX
from enformer_mm.data.source import DataSource
from enformer_mm.data.table import read_table
from enformer_mm.errors import UserError
from enformer_mm.files.masks import read_mask

WHITE_MASK = make_rectangle_mask()
EXPECTED_MASK = WHITE_MASK > 0
BINARY_MASK = WHITE_MASK // 255
EMPTY_MASK = np.zeros_like(WHITE_MASK)


def make_palette_image(indices, colours):
    image = Image.frombytes("P", indices.shape[::-1], indices.tobytes())
    image.putpalette(colours)
    return image


STORED_MASKS = {
    "white.png": WHITE_MASK,
    "one.png": BINARY_MASK,
    "bits.png": EXPECTED_MASK,
    "deep.png": BINARY_MASK.astype(np.uint16) * 65535,
    "deep_one.png": BINARY_MASK.astype(np.uint16),
    "deep_255.tif": WHITE_MASK.astype(np.uint16),
    "float.tif": BINARY_MASK.astype(np.float32),
    "labelme.png": make_palette_image(BINARY_MASK, [0, 0, 0, 128, 0, 0]),
    "white_first.png": make_palette_image(1 - BINARY_MASK, [255, 255, 255, 0, 0, 0]),
    "coloured_ground.png": make_palette_image(BINARY_MASK, [68, 1, 84, 253, 231, 37]),
    "rgb.png": np.dstack([WHITE_MASK] * 3),
    "red.png": np.dstack([WHITE_MASK, EMPTY_MASK, EMPTY_MASK]),
    "rgba.png": np.dstack([WHITE_MASK, WHITE_MASK, WHITE_MASK, ~EMPTY_MASK]),
    "alpha.png": np.dstack([~EMPTY_MASK, ~EMPTY_MASK, ~EMPTY_MASK, WHITE_MASK]),
    "black_ink.png": np.dstack([EMPTY_MASK, EMPTY_MASK, EMPTY_MASK, WHITE_MASK]),
    "ringing.jpg": WHITE_MASK,
    "half.jpg": BINARY_MASK * 128,
    "red.jpg": np.dstack([WHITE_MASK, EMPTY_MASK, EMPTY_MASK]),
    "soft.png": cv2.GaussianBlur(WHITE_MASK, (3, 3), 0.6),
}


def read_sample_table(root, **options):
    return read_table(DataSource.from_options({"data_root": root, **options}))


@pytest.mark.parametrize("name", STORED_MASKS)
def test_read_mask_returns_same_regions_for_every_format(tmp_path, name):
    path = save_image(tmp_path / "masks" / name, STORED_MASKS[name])
    save_image(tmp_path / "images" / f"{path.stem}.jpg", make_noise_image(0))
    assert np.array_equal(read_mask(path).regions, EXPECTED_MASK)
    assert read_sample_table(tmp_path).samples[0].polyp_area == EXPECTED_MASK.mean()


def test_read_mask_treats_noisy_black_jpeg_as_empty(tmp_path):
    mask = read_mask(save_image(tmp_path / "a.jpg", make_noise_image(0)[..., 0] // 40))
    assert not mask.regions.any()
    assert not mask.values


@pytest.mark.parametrize(("first_label", "second_label"), [(1, 2), (1, 255), (128, 255)])
@pytest.mark.parametrize("is_single_file", [False, True])
def test_read_table_requires_selection_between_two_labels(
    tmp_path, first_label, second_label, is_single_file
):
    write_mask_dataset(tmp_path, "ab")
    mixed_mask = BINARY_MASK * second_label
    mixed_mask[:5, :5] = first_label * is_single_file
    save_image(
        tmp_path / "masks/a.png", BINARY_MASK * (second_label if is_single_file else first_label)
    )
    save_image(tmp_path / "masks/b.png", mixed_mask)
    with pytest.raises(
        UserError,
        match=rf"(?s)\.png: .*several labels.*--classes polyp={first_label}\+{second_label}",
    ):
        read_sample_table(tmp_path)
    assert (
        read_sample_table(tmp_path, polyp_values=(second_label,)).samples[1].polyp_area
        == EXPECTED_MASK.mean()
    )


def test_read_table_rejects_class_absent_from_masks(tmp_path):
    write_mask_dataset(tmp_path, "a")
    with pytest.raises(UserError, match=r"no annotation has 1, .*they have 255"):
        read_sample_table(tmp_path, classes="polyp=1")


@pytest.mark.parametrize("quality", [75, 95])
def test_read_mask_rejects_jpeg_with_values_zero_and_one(tmp_path, quality):
    with pytest.raises(UserError, match="JPEG does not keep"):
        read_mask(
            save_image(tmp_path / "a.jpg", make_rectangle_mask(90, 120) // 255, quality=quality)
        )


def make_two_class_labels():
    labels = np.zeros((90, 120), np.uint8)
    cv2.circle(labels, (40, 45), 25, 1, -1)
    cv2.circle(labels, (75, 45), 14, 2, -1)
    return labels


@pytest.mark.parametrize(
    ("name", "colours", "classes"),
    [
        ("a.png", [(255, 0, 0), (0, 255, 0)], "a=red,b=green"),
        ("a.jpg", [(255, 0, 0), (0, 255, 0)], "a=red,b=green"),
        ("a.jpg", [(255, 128, 0), (0, 90, 255)], "a=#ff8000,b=#005aff"),
        ("a.png", [(128, 0, 0), (255, 0, 0)], "a=#800000,b=#ff0000"),
        ("a.gif", [(128, 0, 0), (0, 128, 0)], "a=red,b=green"),
        ("a.jpg", [(255,) * 3, (128,) * 3], "a=white,b=128"),
        ("a.png", [(200,) * 3, (255,) * 3], "a=200,b=255"),
    ],
)
def test_read_table_requires_names_for_several_labels(tmp_path, name, colours, classes):
    expected = make_two_class_labels()
    save_image(tmp_path / "images/a.png", make_noise_image(0, 90, 120))
    save_image(tmp_path / "masks" / name, np.uint8([(0, 0, 0), *colours])[expected])
    with pytest.raises(UserError, match="several labels") as error:
        read_sample_table(tmp_path)
    suggested_classes = re.search(r"--classes (\S+)", str(error.value))[1]
    assert (
        np.mean(
            read_sample_table(tmp_path, classes=suggested_classes).samples[0].read_labels()
            == (expected > 0)
        )
        > 0.99
    )
    table = read_sample_table(tmp_path, classes=classes)
    assert table.classes == ("a", "b")
    assert np.mean(table.samples[0].read_labels() == expected) > 0.99
    assert table.samples[0].class_areas[1] == pytest.approx(np.mean(expected == 2), rel=0.1)


def test_remap_classes_reindexes_labels_and_preserves_ignore_index(tmp_path):
    expected = make_two_class_labels()
    expected[:2] = 255
    save_image(tmp_path / "images/a.png", make_noise_image(0, 90, 120))
    save_image(tmp_path / "masks/a.png", expected)
    table = read_sample_table(tmp_path, classes="a=1,b=2,ignore=255")
    assert np.array_equal(table.samples[0].read_labels(), expected)
    sample = pickle.loads(pickle.dumps(table.remap_classes(["b", "c", "a"]).samples[0]))
    assert sample.class_areas == (np.mean(expected == 2), 0, np.mean(expected == 1))
    assert sample.read_labels()[[0, 45, 45], [0, 30, 80]].tolist() == [IGNORE_INDEX, 3, 1]
    with pytest.raises(UserError, match=r"has a, b, but the model knows a, c.*--classes a="):
        table.remap_classes(["a", "c"])
    single_class_table = read_sample_table(tmp_path, classes="b=2").remap_classes(["polyp"])
    assert np.array_equal(single_class_table.samples[0].read_labels(), expected == 2)


def test_read_table_decodes_published_masks(real_data_directory):
    neopolyp = read_sample_table(
        real_data_directory / "as-shipped/neopolyp",
        images="train",
        masks="train_gt",
        classes="polyp=red+green",
    )
    percentages = [100 * sample.polyp_area for sample in neopolyp.samples]
    assert percentages == pytest.approx([1.65, 6.01, 4.43, 8.62, 2.30], abs=0.01)
    for sample in read_sample_table(real_data_directory / "as-shipped/clinicdb").samples:
        png = cv2.imread(
            str(real_data_directory / f"polyp/TrainDataset/masks/{sample.name}.png"), 0
        )
        assert np.array_equal(sample.read_labels(), png > 128)
