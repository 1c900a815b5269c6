"""Copies are recognised after a crop or a change of tone, from the stored 12×12 thumbnails."""

from base64 import b64decode
from pathlib import Path

import cv2
import numpy as np
import pytest

from enformer_mm.data.duplicates import compute_descriptor, link_near_duplicates
from enformer_mm.data.fingerprints import compute_fingerprint, make_thumbnail
from enformer_mm.data.samples import Sample
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.files.images import hash_pixels, read_image


def crop_image(image, top=0.0, bottom=0.0, left=0.0, right=0.0):
    height, width = image.shape[:2]
    rows = slice(round(top * height), height - round(bottom * height))
    return image[rows, round(left * width) : width - round(right * width)]


def adjust_tone(image, gain=1.0, offset=0.0, gamma=1.0):
    curve = 255 * np.linspace(0, 1, 256) ** gamma * gain + offset
    return np.rint(curve).clip(0, 255).astype(np.uint8)[image]


EDITS = {
    "1% all round": lambda image: crop_image(image, 0.01, 0.01, 0.01, 0.01),
    "4% of one side": lambda image: crop_image(image, right=0.04),
    "uneven crop": lambda image: crop_image(image, 0.03, 0.01, 0.0, 0.02),
    "brighter": lambda image: adjust_tone(image, gain=1.05),
    "darker": lambda image: adjust_tone(image, gain=0.8),
    "less contrast": lambda image: adjust_tone(image, gain=0.85, offset=20),
    "gamma": lambda image: adjust_tone(image, gamma=1.15),
    "combined": lambda image: cv2.resize(
        adjust_tone(crop_image(np.rot90(image), 0.02, 0.02, 0.03), gain=0.9), (352, 352)
    ),
}


def build_sample(image):
    image = np.ascontiguousarray(image)
    thumbnail = make_thumbnail(image)
    return Sample(
        "a",
        "s",
        Path(),
        digest=hash_pixels(image),
        fingerprint=compute_fingerprint(thumbnail, image.shape[:2]),
        descriptor=compute_descriptor(thumbnail),
    )


def generate_images(count, seed=0):
    return [generate_frame(np.random.default_rng([seed, n]))[0] for n in range(count)]


@pytest.fixture(params=["synthetic", "real"])
def images(request):
    if request.param == "synthetic":
        return generate_images(4)
    directory = request.getfixturevalue("real_data_directory") / "polyp/TrainDataset/images"
    return [read_image(path) for path in sorted(directory.iterdir())[3::400]]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_index_matches_edited_copies_in_both_directions(images, edit):
    originals = [build_sample(image) for image in images]
    copies = [build_sample(edit(image)) for image in images]
    for trained, tested in ((originals, copies), (copies, originals)):
        assert (
            TrainingImageIndex.from_json(
                TrainingImageIndex.from_samples(trained).to_json()
            ).find_matches(tested)
            == tested
        )


def test_index_ignores_other_images_and_camera_motion():
    images = generate_images(30)
    training_index = TrainingImageIndex.from_samples(
        build_sample(crop_image(image, left=0.04)) for image in images
    )
    others = [*generate_images(30, seed=1), *(crop_image(image, right=0.04) for image in images)]
    assert training_index.find_matches(map(build_sample, others)) == []


def test_index_stores_only_the_small_thumbnail():
    (stored,) = TrainingImageIndex.from_samples(map(build_sample, generate_images(1))).to_json()[
        "seen_fingerprints"
    ]
    assert len(b64decode(stored, validate=True)) == 12 * 12 + 1


def test_near_duplicates_are_linked_in_any_order(images):
    scenes = [[build_sample(crop_image(image, left=n / 100)) for n in range(3)] for image in images]
    samples = [sample for scene in scenes for sample in scene]
    links = list(link_near_duplicates(samples))
    assert len(links) == 2 * len(scenes)
    assert all(
        any(first in scene and second in scene for scene in scenes) for first, second in links
    )
    assert list(link_near_duplicates(samples[::-1])) == links
