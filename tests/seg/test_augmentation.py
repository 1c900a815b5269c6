"""Training augmentations and per-pixel loss weights."""

import colorsys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import make_noise_image, make_rectangle_mask

from enformer_mm.augmentation.colour import (
    add_noise,
    adjust_colour,
    apply_jpeg_compression,
    apply_shading,
    reduce_polyp_contrast,
)
from enformer_mm.augmentation.composites import (
    add_borders,
    add_debris,
    make_mosaic,
    sample_paste_position,
    sample_polyp_free_window,
)
from enformer_mm.augmentation.geometry import make_affine_matrix, make_grid_axis, warp_arrays
from enformer_mm.postprocessing.field_of_view import find_field_of_view
from enformer_mm.seg.datasets import EnFormerFrames, PolypDataset, ProcedureFrames
from enformer_mm.seg.models import LesionWeights


def test_warp_arrays_rotates_and_flips_exactly():
    image = make_noise_image(0, 16, 16)
    assert np.array_equal(
        warp_arrays([image], make_affine_matrix(degrees=90), 16)[0], np.rot90(image, -1)
    )
    identity_grid = (make_grid_axis(16, np.ones(5)),) * 2
    assert np.array_equal(
        warp_arrays([image], make_affine_matrix(scale=(-1, 1)), 16, identity_grid)[0],
        image[:, ::-1],
    )


def test_adjust_colour_changes_brightness_saturation_and_hue():
    pixel = np.array([[[200, 100, 50]]], np.uint8)
    assert adjust_colour(pixel, brightness=0.5).tolist() == [[[100, 50, 25]]]
    assert adjust_colour(pixel, saturation=0).tolist() == [[[124] * 3]]
    original_hue, shifted_hue = (
        colorsys.rgb_to_hsv(*(rgb[0, 0] / 255))[0]
        for rgb in (pixel, adjust_colour(pixel, hue=0.05))
    )
    assert shifted_hue - original_hue == pytest.approx(0.05, abs=0.01)


def test_shading_noise_and_jpeg_have_expected_statistics():
    uniform_image = np.full((64, 64, 3), (200, 100, 50), np.uint8)
    shaded = apply_shading(uniform_image, np.array([[[0.5] * 3, [2] * 3]]))
    assert shaded[0, [0, -1]].tolist() == [[100, 50, 25], [255, 200, 100]]
    noise = add_noise(uniform_image, 4, np.random.default_rng(0)).astype(float) - uniform_image
    assert (noise.mean(), noise.std()) == pytest.approx((0, 4), abs=0.2)
    assert apply_jpeg_compression(uniform_image, 50) == pytest.approx(
        uniform_image.astype(float), abs=3
    )
    assert (
        apply_jpeg_compression(make_noise_image(0, 64, 64), 50).std()
        < 0.9 * make_noise_image(0, 64, 64).std()
    )


def test_camouflage_matches_surrounding_colour():
    image, mask = np.full((96, 96, 3), (180, 120, 100), np.uint8), np.zeros((96, 96), np.uint8)
    image[30:60, 30:60], mask[30:60, 30:60] = (200, 100, 90), 1
    camouflaged = reduce_polyp_contrast(image, mask, 1)
    assert camouflaged[45, 45].tolist() == pytest.approx([180, 120, 100], abs=2)
    assert np.array_equal(camouflaged[:25], image[:25])


@pytest.mark.parametrize("seed", range(12))
def test_geometric_augmentations_keep_masks_aligned(seed):
    rng, mask = np.random.default_rng(seed), make_rectangle_mask(96, 96) // 255
    image = np.dstack([mask * 255] * 3)
    for warped_image, warped_mask in (
        EnFormerFrames(96).augment_frame(image, mask, rng),
        ProcedureFrames(64, remove_prob=0, border_prob=0)._warp_frame(image, mask, rng),
        add_borders(image, mask, rng),
        make_mosaic([(image, mask), (image[::-1], mask[::-1])] * 2, rng),
    ):
        assert np.mean((warped_image[..., 0] > 110) != warped_mask) < 0.02


def test_close_up_centres_polyp_within_frame_bounds():
    image, mask = np.full((96, 96, 3), 150, np.uint8), np.zeros((96, 96), np.uint8)
    mask[4:28, 4:28] = 1
    for seed in range(10):
        close_up, close_up_mask = ProcedureFrames(64, close_prob=1)._warp_frame(
            image, mask, np.random.default_rng(seed)
        )
        assert close_up_mask.mean() > 1.8 * mask.mean()
        assert close_up[1:-1, 1:-1].min() == 150


def test_polyp_free_windows_contain_no_mask_pixels():
    mask, rng = np.zeros((96, 96), np.uint8), np.random.default_rng(0)
    mask[10:30, 10:30] = 1
    assert not any(mask[sample_polyp_free_window(mask, 0.4, rng).slices].any() for _ in range(20))
    assert sample_polyp_free_window(mask * 0 + 1, 0.4, rng) is None


def test_procedure_frames_converts_positives_and_negatives(synthetic_polyp_dataset):
    recipe, rng = ProcedureFrames(64), np.random.default_rng(0)
    dataset = PolypDataset(synthetic_polyp_dataset, pipeline=[recipe])
    transitions = {
        (sample.polyp_area > 0, bool(recipe.augment_frame(*recipe.load_frame(index), rng)[1].any()))
        for index, sample in list(enumerate(dataset.samples)) * 3
    }
    assert len(transitions) == 4


def test_debris_excludes_polyps_and_borders():
    image, mask = (
        np.full((96, 96, 3), (180, 110, 100), np.uint8),
        make_rectangle_mask(96, 96) // 255,
    )
    image[:16] = 0
    augmented = [add_debris(image, mask, np.random.default_rng(seed)) for seed in range(10)]
    changed = (np.array(augmented) != image).any(axis=(0, 3))
    assert changed.mean() > 0.1
    assert not changed[:16].any()
    assert not changed[mask > 0].any()


def test_paste_coordinates_exclude_polyps_and_dark_pixels():
    image, mask = np.full((96, 96, 3), 150, np.uint8), np.zeros((96, 96), np.uint8)
    image[:48], mask[:, :48] = 0, 1
    rng = np.random.default_rng(0)
    positions = np.array([sample_paste_position(image, mask, 0.1, rng) for _ in range(30)])
    assert positions.min() > 0.1
    assert positions.max() < 0.4
    assert sample_paste_position(image, mask, 0.3, rng) is None


@pytest.mark.parametrize(
    "option", ["mosaic", "camouflage", "close", "debris", "equipment", "small"]
)
def test_options_preserve_polyp_presence_except_small_prob(synthetic_polyp_dataset, option):
    baseline, variant = (
        ProcedureFrames(64, remove_prob=0, paste_prob=0, **options)
        for options in ({}, {f"{option}_prob": 1})
    )
    dataset, presence_changes = (
        PolypDataset(synthetic_polyp_dataset, pipeline=[baseline, variant]),
        set(),
    )
    for index, sample in enumerate(dataset.samples):
        (baseline_image, _), (variant_image, mask) = (
            recipe.augment_frame(*recipe.load_frame(index), np.random.default_rng(index))
            for recipe in (baseline, variant)
        )
        assert not (sample.polyp_area and np.array_equal(baseline_image, variant_image))
        presence_changes.add(int(mask.any()) - (sample.polyp_area > 0))
    assert presence_changes == ({0, 1} if option == "small" else {0})


def test_lesion_weights_upweight_small_lesions_and_margins():
    labels = torch.zeros(2, 1, 96, 96, dtype=torch.long)
    labels[0, 0, :30, :30] = labels[0, 0, 60:70, 60:70] = labels[0, 0, 90, 10] = 1
    labels[0, 0, :5, 90:] = 255
    weights = LesionWeights(SimpleNamespace(ignore_index=255)).sample(labels.float(), labels)
    rows, columns = [10, 65, 71, 90, 45, 2], [10, 65, 65, 10, 45, 92]
    assert weights[0, rows, columns].tolist() == [1, 3, 3, 6, 1, 1]
    assert (weights[1] == 1).all()


def test_field_of_view_excludes_side_panel():
    frame = np.full((400, 640, 3), 12, np.uint8)
    frame[20:380, 240:620] = make_noise_image(0, 360, 380) // 8 + np.uint8([180, 90, 80])
    frame[250:, :240] = (45, 185, 145)
    frame[30:36, 10:120] = 255
    assert find_field_of_view(frame) == pytest.approx((240, 20, 620, 380), abs=8)
    assert find_field_of_view(frame * 0) == (0, 0, 640, 400)
