"""`TrainingImageIndex` matches copies of a model's training images, and nothing else."""

import json

import cv2
import numpy as np
import pytest
from helpers import make_noise_image, make_rectangle_mask, save_image, write_mask_dataset

from enformer_mm.data.evaluation_set import select_unseen_samples
from enformer_mm.data.source import DataSource
from enformer_mm.data.splits import remove_cross_split_copies, split_table
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.data.table import read_table
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.files.images import read_image

COPIES = {
    "square.png": lambda image: cv2.resize(image, (352, 352)),
    "nearest.png": lambda image: cv2.resize(image, (256, 256), interpolation=cv2.INTER_NEAREST),
    "small.jpg": lambda image: cv2.resize(image, (128, 96), interpolation=cv2.INTER_AREA),
    "flipped.jpg": np.fliplr,
    "rotated.jpg": np.rot90,
    "both.jpg": lambda image: np.rot90(np.flipud(cv2.resize(image, (224, 224))), 3),
}


def read_directory(root):
    return read_table(DataSource(str(root)))


def write_dataset(directory, images, **options):
    for name, image in images.items():
        save_image(directory / "images" / name, np.ascontiguousarray(image), **options)
        save_image(
            (directory / "masks" / name).with_suffix(".png"), make_rectangle_mask(*image.shape[:2])
        )
    return read_directory(directory)


def make_copies(images):
    return {f"{n}-{name}": copy(i) for n, i in enumerate(images) for name, copy in COPIES.items()}


def generate_images(count, seed=0):
    return [generate_frame(np.random.default_rng([seed, n]))[0] for n in range(count)]


def assign_file_names(images):
    return {f"{n}.png": image for n, image in enumerate(images)}


def test_index_matches_copies_of_real_frames(tmp_path, real_data_directory):
    directories = ("polyp/TestDataset/CVC-ClinicDB", "polyp-free/test", "capsule/test", "neopolyp")
    paths = [
        sorted(p for p in (real_data_directory / f).rglob("*.*") if "masks" not in p.parts)
        for f in directories
    ]
    images = [read_image(path) for members in paths for path in members[::15][:4]]
    stored = json.dumps(
        TrainingImageIndex.from_samples(
            write_dataset(tmp_path / "a", assign_file_names(images)).samples
        ).to_json()
    )
    copies = write_dataset(tmp_path / "b", make_copies(images), quality=50).samples
    assert TrainingImageIndex.from_json(json.loads(stored)).find_matches(copies) == copies


def test_neighbouring_frames_are_not_copies(real_data_directory):
    table = read_directory(real_data_directory / "polyp")
    training_index = TrainingImageIndex.from_samples(table.group_by_set()["TrainDataset"])
    evaluation_set = select_unseen_samples(table, training_index)
    assert len(evaluation_set.samples) == 100 + 62 + 60
    assert len(json.dumps(training_index.to_json())) < 250 * 1450


def test_only_new_images_are_scored(tmp_path):
    old, new = generate_images(5), generate_images(40, seed=1)
    training_index = TrainingImageIndex.from_samples(
        write_dataset(tmp_path / "a", assign_file_names(old)).samples
    )
    evaluation_set = select_unseen_samples(
        write_dataset(tmp_path / "b", make_copies(old) | assign_file_names(new)), training_index
    )
    assert {sample.name for sample in evaluation_set.samples} == set(map(str, range(40)))
    assert evaluation_set.get_protocol()["left_out"] == {"b": 30}


def test_index_distinguishes_low_contrast_and_synthetic_images(tmp_path):
    def draw_disc(x):
        ramp = np.tile(np.arange(240, dtype=np.uint8)[:, None], (240, 1, 3))
        return cv2.circle(ramp, (x, 120), 12, (255, 255, 255), -1)

    def make_images(n):
        return [
            np.full((64, 64, 3), 100 + n, np.uint8),
            make_noise_image(n, 400, 400),
            draw_disc(40 + 12 * n),
        ]

    training_index = TrainingImageIndex.from_samples(
        write_dataset(tmp_path / "a", assign_file_names(make_images(0))).samples
    )
    assert not training_index.find_matches(
        write_dataset(tmp_path / "b", assign_file_names(make_images(1))).samples
    )
    assert (
        len(
            training_index.find_matches(
                write_dataset(tmp_path / "c", assign_file_names(make_images(0))).samples
            )
        )
        == 3
    )


def test_index_without_fingerprints_matches_exact_copies(tmp_path):
    samples = write_dataset(tmp_path, assign_file_names(generate_images(2))).samples
    assert (
        TrainingImageIndex.from_json({"seen": [samples[1].digest], "epoch": 3}).find_matches(
            samples
        )
        == samples[1:]
    )
    assert not TrainingImageIndex.from_json({})


def test_shared_groups_are_counted_and_not_stored_by_name(tmp_path):
    training_index = TrainingImageIndex.from_samples(
        read_directory(write_mask_dataset(tmp_path / "a", ["ann/1", "bob/1"])).samples
    )
    test_table = read_directory(
        write_mask_dataset(tmp_path / "b", ["ann/2", "ann/3", "cy/1"], seed=1)
    )
    assert select_unseen_samples(test_table, training_index).get_protocol()["shared_groups"] == {
        "b": 1
    }
    assert '"ann"' not in json.dumps(training_index.to_json())


@pytest.mark.parametrize("seed", [0, 1])
def test_duplicates_are_assigned_to_same_split(tmp_path, seed):
    write_dataset(tmp_path, make_copies(generate_images(12)))
    split = split_table(read_table(DataSource(str(tmp_path), split_seed=seed)))
    assignments = {
        (s.name.split("-")[0], split_name) for split_name, members in split.items() for s in members
    }
    assert len(assignments) == 12


def test_rescaled_test_image_is_excluded_from_training(tmp_path):
    images = generate_images(12)
    write_dataset(tmp_path / "train", assign_file_names(images))
    write_dataset(tmp_path / "test", {"x.jpg": cv2.resize(images[3], (224, 224))})
    split = remove_cross_split_copies(split_table(read_directory(tmp_path)), drop=False)
    assert {s.name for s in split["train"] + split["val"]} == set(map(str, range(12))) - {"3"}
