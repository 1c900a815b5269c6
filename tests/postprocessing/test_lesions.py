"""Assignment of one class to each lesion."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from enformer_mm.postprocessing.boxes import Box
from enformer_mm.postprocessing.maps import ModelOutput, ProbabilityMap
from enformer_mm.tasks.segmentation import SegmentationTask

TASK = SegmentationTask(("adenoma", "hyperplastic", "snare"))
FRAME, FRAME_BOX = np.zeros((100, 120, 3), np.uint8), Box(0, 0, 120, 100)


def predict_patches(*patches):
    """Return the prediction for `patches`, each a box with its three class probabilities."""
    values = np.zeros((4, 100, 120), np.float32)
    for box, probabilities in patches:
        values[(slice(None), *Box(*box).slices)] = np.reshape([1, *probabilities], (4, 1, 1))
    return TASK.build_prediction(FRAME, [ModelOutput(values, are_logits=False)], FRAME_BOX)


def summarize_polyps(prediction):
    return sorted((polyp.label, polyp.box, polyp.area) for polyp in prediction.polyps)


def test_lesion_class_follows_summed_probability_not_pixel_count():
    result = predict_patches(((10, 10, 40, 30), (0.45, 0.55, 0)), ((40, 10, 60, 30), (0.9, 0.1, 0)))
    assert summarize_polyps(result) == [("adenoma", (10, 10, 60, 30), 1000)]
    assert result.polyps[0].class_confidence == pytest.approx(0.6 * 0.45 + 0.4 * 0.9)


def test_confident_speckles_do_not_split_lesion():
    speckles = [
        ((x, y, x + 3, y + 3), (0, 1, 0)) for x in range(12, 66, 9) for y in range(12, 66, 9)
    ]
    assert summarize_polyps(predict_patches(((10, 10, 70, 70), (1, 0, 0)), *speckles)) == [
        ("adenoma", (10, 10, 70, 70), 3600)
    ]


@pytest.mark.parametrize("probabilities", [(1, 0, 0), (0.55, 0.45, 0)])
def test_small_polyp_stays_separate_from_adjacent_snare(probabilities):
    result = predict_patches(((0, 0, 60, 40), (0, 0.01, 0.99)), ((60, 10, 70, 20), probabilities))
    assert summarize_polyps(result) == [
        ("adenoma", (60, 10, 70, 20), 100),
        ("snare", (0, 0, 60, 40), 2400),
    ]
    assert np.bincount(result.labels.ravel()).tolist() == [9500, 100, 0, 2400]


def test_prediction_separates_adjacent_and_isolated_lesions():
    result = predict_patches(
        ((0, 0, 20, 20), (1, 0, 0)),
        ((20, 0, 40, 20), (0, 0, 1)),
        ((40, 0, 60, 20), (0, 1, 0)),
        ((90, 90, 92, 92), (0.3, 0.4, 0.3)),
    )
    assert [(label, area) for label, _, area in summarize_polyps(result)] == [
        ("adenoma", 400),
        ("hyperplastic", 400),
        ("hyperplastic", 4),
        ("snare", 400),
    ]
    assert [row[-2] for row in result.get_rows()] == [polyp.label for polyp in result.polyps]
    assert predict_patches().get_rows() == [[0, *[None] * (len(TASK.columns) - 1)]]


def test_probability_map_averages_class_probabilities():
    logits = np.random.default_rng(0).normal(0, 3, (2, 4, 100, 120)).astype(np.float32)
    expected = (expit(logits[:, :1]) * softmax(logits[:, 1:], axis=1)).mean(axis=0)
    probability_map = ProbabilityMap(
        [ModelOutput(model_logits) for model_logits in logits], FRAME_BOX
    )
    assert probability_map.compute_class_probabilities(FRAME_BOX) == pytest.approx(
        expected, abs=1e-6
    )
    assert probability_map.compute_probabilities(FRAME_BOX) == pytest.approx(
        expected.sum(axis=0), abs=1e-6
    )


@pytest.mark.parametrize("seed", range(5))
def test_multiclass_mask_matches_single_class_mask(seed):
    logits = np.random.default_rng(seed).normal(0, 8, (4, 6, 7)).astype(np.float32)
    window, settings = Box(7, 3, 110, 96), {"min_area": 0.01}
    multiclass = TASK.override_settings(settings).build_prediction(
        FRAME, [ModelOutput(logits)], window
    )
    binary = (
        SegmentationTask(("polyp",))
        .override_settings(settings)
        .build_prediction(FRAME, [ModelOutput(logits[:1])], window)
    )
    assert np.array_equal(multiclass.mask, binary.mask)
    assert sum(polyp.area for polyp in multiclass.polyps) == binary.mask.sum() > 0
