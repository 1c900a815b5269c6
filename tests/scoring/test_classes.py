"""Per-class scores, checked against scikit-learn, and the decoding of predicted class masks."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import make_noise_image, save_image
from sklearn import metrics

import enformer_mm as em
from enformer_mm.data.samples import IGNORE_INDEX, Sample
from enformer_mm.errors import UserError
from enformer_mm.files.class_masks import write_class_mask
from enformer_mm.postprocessing.detection import OperatingPoint
from enformer_mm.postprocessing.lesions import ClassMask
from enformer_mm.report.drawing import make_palette
from enformer_mm.report.segmentation import SegmentationScores
from enformer_mm.scoring.calibration import (
    blend_class_scores,
    choose_operating_point,
    compute_class_scores,
)
from enformer_mm.scoring.segmentation import score_image

NAMES = ("a", "b", "c")


def score_labels(predicted, truth, name="x", operating_point=None):
    levels, mask = np.uint8(255) * (predicted > 0), ClassMask(predicted, NAMES)
    sample = Sample(name, "s", Path())
    return score_image(sample, levels, truth, operating_point or OperatingPoint(), None, mask)


def summarise_pairs(pairs):
    return SegmentationScores([score_labels(*pair) for pair in pairs], OperatingPoint(), {}).sets[
        "s"
    ]


def make_squares(*class_indices):
    """Return a label map with a row of disjoint squares, one per entry of `class_indices`."""
    labels = np.zeros((12, 12 * len(class_indices)), np.uint8)
    for index, class_index in enumerate(class_indices):
        labels[2:10, 12 * index + 2 : 12 * index + 10] = class_index
    return labels


def test_overlap_scores_match_scikit_learn_on_valid_pixels():
    rng = np.random.default_rng(0)

    def make_random_blocks(values):
        return rng.choice(values, (4, 5)).astype(np.uint8).repeat(4, 0).repeat(4, 1)

    truths = [
        make_random_blocks(values)
        for values in ([0, 1, 2, IGNORE_INDEX], [0, 1], [0, 1, IGNORE_INDEX], [0], [0, 1, 2])
    ]
    pairs = [
        (np.where(make_random_blocks([0, 1]), truth % IGNORE_INDEX, make_random_blocks(4)), truth)
        for truth in truths
    ]
    summary = summarise_pairs(pairs)
    valid_pixels = [
        (truth[truth != IGNORE_INDEX], mask[truth != IGNORE_INDEX]) for mask, truth in pairs
    ]
    references = {"Dice": metrics.f1_score, "IoU": metrics.jaccard_score}
    references |= {"precision": metrics.precision_score, "recall": metrics.recall_score}
    for key, reference in references.items():
        for class_index, name in ((1, "a"), (2, "b")):
            expected = [
                reference(t == class_index, p == class_index)
                for t, p in valid_pixels
                if class_index in t
            ]
            assert summary["classes"][name][key] == pytest.approx(np.mean(expected))
            assert summary["classes"][name]["images"] == len(expected)
        merged = [reference(t > 0, p > 0) for t, p in valid_pixels if t.any()]
        assert summary[key] == pytest.approx(np.mean(merged))
    errors = [
        metrics.mean_absolute_error(1.0 * (t > 0), 1.0 * (p > 0))
        for t, p in valid_pixels
        if t.any()
    ]
    assert summary["MAE"] == pytest.approx(np.mean(errors))
    macro = [
        metrics.f1_score(t, p, labels=np.unique(t[t > 0]), average="macro")
        for t, p in valid_pixels
        if t.any()
    ]
    assert summary["class_Dice"] == pytest.approx(np.mean(macro))
    absent = summary["classes"]["c"]
    assert (absent["images"], "Dice" in absent) == (0, False)
    assert absent["false_alarm_rate"] == np.mean([3 in p for _, p in valid_pixels])


def test_lesion_confusion_matches_scikit_learn():
    rng = np.random.default_rng(1)
    truth, predicted = rng.choice(4, (2, 30, 4), p=[0.2, 0.5, 0.2, 0.1])
    summary = summarise_pairs(
        (make_squares(*p), make_squares(*t)) for p, t in zip(predicted, truth, strict=True)
    )
    is_matched = (truth > 0) & (predicted > 0)
    assert (
        summary["lesion_confusion"]
        == metrics.confusion_matrix(truth[is_matched], predicted[is_matched]).tolist()
    )
    assert summary["lesion_accuracy"] == metrics.accuracy_score(
        truth[is_matched], predicted[is_matched]
    )
    assert summary["majority_accuracy"] == np.mean(truth[is_matched] == 1)
    low, high = summary["intervals"]["lesion_accuracy"]
    assert low < summary["lesion_accuracy"] < high
    for class_index, entry in enumerate(summary["classes"].values(), 1):
        pair = truth.ravel() == class_index, predicted.ravel() == class_index
        assert entry["lesion_recall"] == pytest.approx(metrics.recall_score(*pair))
        assert entry["lesion_precision"] == pytest.approx(metrics.precision_score(*pair))


def test_adjacent_lesions_of_different_classes_count_separately():
    truth = np.zeros((60, 60), np.uint8)
    truth[:50, :50], truth[50:53, :3] = 3, 1
    assert summarise_pairs([(truth, truth)])["lesion_confusion"] == [
        [1, 0, 0],
        [0, 0, 0],
        [0, 0, 1],
    ]


def test_scores_pool_rows_with_different_operating_points():
    rows = [
        score_labels(make_squares(1), make_squares(1), operating_point=OperatingPoint(threshold))
        for threshold in (0.3, 0.7)
    ]
    pooled = SegmentationScores(pickle.loads(pickle.dumps(rows)), OperatingPoint(), {})
    assert "each model's own operating point" in str(pooled)
    assert pooled.sets["s"]["lesion_accuracy"] == 1


def test_validation_score_includes_class_and_upweights_rare_classes():
    truth, predicted = make_squares(1, 2, 1), make_squares(1, 2, 2)
    levels = np.uint8(255) * (predicted > 0)
    levels[:, 12:24] = levels[:, 12:24] * 0.6
    by_class = np.float32([predicted == class_index for class_index in (1, 2, 3)])
    class_scores = compute_class_scores(
        levels, by_class, truth, [OperatingPoint(), OperatingPoint(0.5, 0, 0.9)]
    )
    assert class_scores == pytest.approx(
        np.array([[2 / 3] * 2, [2 / 3, 0], [np.nan] * 2]), nan_ok=True
    )

    common, rare, negative = [[1.0], [np.nan]], [[np.nan], [0.0]], [[np.nan], [np.nan]]
    scores = blend_class_scores(np.ones((11, 1)), np.array([*[common] * 9, rare, negative]))
    assert scores.mean() == pytest.approx((10 * (3 * 1 + 1 * 0.5) / 4 + 1) / 11)


def test_calibration_rejects_operating_point_with_zero_class_recall():
    has_polyp, groups = np.arange(60) < 20, [None] * 60
    scores = np.array([[1.0, 0.9]] * 20 + [[0.0, 1.0]] * 40)
    by_class = np.full((60, 2, 2), np.nan)
    by_class[:20, 0], by_class[:2, 1] = 1, 1
    assert choose_operating_point(scores, has_polyp, groups, by_class) == 1
    by_class[:2, 1, 1] = 0
    assert choose_operating_point(scores, has_polyp, groups, by_class) == 0


COLOURS = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])
WRITERS = {
    "by colour": lambda path, labels: save_image(path, COLOURS[labels]),
    "by number": save_image,
    "by name": lambda path, labels: write_class_mask(
        path, np.uint8([0, 2, 1])[labels], ("b", "a"), make_palette(2)
    ),
}


def score_masks(directory, write_mask):
    pairs = (((1, 2), (1, 2)), ((2, 2), (1, 2)), ((0, 1), (1, 1)), ((0, 0), (2, 0)))
    for index, (predicted, truth) in enumerate(pairs):
        save_image(directory / f"data/images/{index}.png", make_noise_image(index, 12, 24))
        save_image(directory / f"data/masks/{index}.png", COLOURS[make_squares(*truth)])
        write_mask(directory / f"maps/{index}.png", make_squares(*predicted))
    return em.score(
        directory / "maps", directory / "data", classes="a=red,b=green", out=directory / "out"
    )


@pytest.mark.parametrize("encoding", WRITERS)
def test_score_reads_every_class_mask_encoding(tmp_path, encoding):
    (summary,) = score_masks(tmp_path, WRITERS[encoding]).sets.values()
    assert summary["lesion_confusion"] == [[2, 1], [0, 2]]
    assert summary["Dice"] == pytest.approx((1 + 1 + 2 / 3 + 0) / 4)


def test_score_merges_classes_for_binary_maps_and_rejects_unknown_values(tmp_path):
    binary = score_masks(
        tmp_path / "1", lambda path, labels: save_image(path, np.uint8(255) * (labels > 0))
    )
    assert "classes" not in binary.sets["data"]
    assert "name no classes" in str(binary)
    with pytest.raises(UserError, match="number them from 1 in this order: a, b"):
        score_masks(tmp_path / "2", lambda path, labels: save_image(path, labels * 70))

    by_class = score_masks(tmp_path / "3", save_image)
    assert "class_Dice" not in str(em.compare([by_class.directory, binary.directory]))
    single_class = score_masks(
        tmp_path / "4", lambda path, labels: save_image(path, np.minimum(labels, 1))
    )
    (difference,) = em.compare(
        [by_class.directory, single_class.directory], metrics=["Dice(b)"]
    ).differences
    assert difference.mean == pytest.approx(-(1 + 2 / 3 + 0) / 3)
