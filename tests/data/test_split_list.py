"""A run resumes only on the data that it started with."""

import json

import numpy as np
import pytest
from helpers import make_noise_image, make_rectangle_mask, save_image, write_mask_dataset

from enformer_mm.data.source import DataSource
from enformer_mm.data.split_list import restore_split, write_split
from enformer_mm.data.splits import split_table
from enformer_mm.data.table import read_table
from enformer_mm.errors import UserError


def read_directory(root):
    return read_table(DataSource(str(root)))


def write_stored_split(root, version, unused=0):
    """Write a split file for `root` in format `version`, and return its path and the split.

    Omit the first `unused` validation images.
    """
    table, path = read_directory(root), root.with_name("splits.json")
    split = split_table(table)
    del split["val"][:unused]
    write_split(path, split, table)
    if version == 1:
        lists = {
            split_name: [dict(set=s.set_name, name=s.name, digest=s.digest) for s in samples]
            for split_name, samples in split.items()
        }
        path.write_text(json.dumps({"format": 1, **lists}))
    return path, split


@pytest.fixture
def data_directory(tmp_path):
    return write_mask_dataset(tmp_path / "data", map(str, range(30)))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("unused", [0, 2])
def test_restore_split_accepts_moved_data(data_directory, version, unused):
    path, split = write_stored_split(data_directory, version, unused)
    restored = restore_split(
        path, read_directory(data_directory.rename(data_directory.with_name("moved")))
    )
    for split_name, samples in split.items():
        assert [s.digest for s in restored[split_name]] == [s.digest for s in samples]


@pytest.mark.parametrize("version", [1, 2])
def test_restore_split_rejects_added_and_changed_images(data_directory, version):
    path, split = write_stored_split(data_directory, version)
    write_mask_dataset(data_directory, ["new"], seed=1)
    with pytest.raises(UserError, match=r"new\.png: added since.*--from"):
        restore_split(path, read_directory(data_directory))
    save_image(split["train"][0].image, make_noise_image(99))
    with pytest.raises(UserError, match="missing or changed"):
        restore_split(path, read_directory(data_directory))


@pytest.mark.parametrize(("name", "old", "new"), [("3", "train", "test"), ("x", "test", "train")])
def test_restore_split_rejects_an_image_that_changed_split(tmp_path, name, old, new):
    write_mask_dataset(tmp_path / "data/train", map(str, range(20)))
    data_directory = write_mask_dataset(tmp_path / "data/test", "xy", seed=1).parent
    path, _ = write_stored_split(data_directory, 2)
    for kind in ("images", "masks"):
        (data_directory / old / kind / f"{name}.png").rename(
            data_directory / new / kind / f"{name}.png"
        )
    with pytest.raises(UserError, match="moved into or out of the test split"):
        restore_split(path, read_directory(data_directory))


def test_restore_split_rejects_a_changed_mask_but_accepts_a_resaved_one(data_directory):
    path, split = write_stored_split(data_directory, 2)
    mask = split["train"][0].annotation.path
    save_image(mask, make_rectangle_mask() > 0)
    restore_split(path, read_directory(data_directory))
    save_image(mask, np.roll(make_rectangle_mask(), 1))
    with pytest.raises(UserError, match="its annotation has changed"):
        restore_split(path, read_directory(data_directory))


@pytest.mark.parametrize("version", [1, 2])
def test_restore_split_rejects_a_renamed_class(tmp_path, version):
    for n in range(20):
        save_image(tmp_path / f"data/{'ab'[n % 2]}/{n}.png", make_noise_image(n))
    path, _ = write_stored_split(tmp_path / "data", version)
    (tmp_path / "data/a").rename(tmp_path / "data/z")
    with pytest.raises(UserError, match="its class has changed"):
        restore_split(path, read_directory(tmp_path / "data"))
