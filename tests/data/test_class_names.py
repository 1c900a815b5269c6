"""Spelling variants of class names, untrained classes and inverted masks."""

import json
import re
import shlex

import numpy as np
import pytest
from helpers import make_noise_image, make_rectangle_mask, save_image, write_mask_dataset

import enformer_mm
from enformer_mm.data.class_names import find_probable_typos
from enformer_mm.errors import UserError


def write_class_directories(root, names):
    for index in range(4 * len(names)):
        save_image(root / names[index % len(names)] / f"{index}.png", make_noise_image(index))
    return root


def write_outlines(root, labels, seed=0):
    for index, label in enumerate(labels):
        save_image(root / f"{index}.png", make_noise_image([seed, index]))
        shapes = [{"label": label, "points": [[2, 2], [20, 3], [12, 18]]}]
        document = {"shapes": shapes, "imagePath": f"{index}.png"}
        (root / f"{index}.json").write_text(json.dumps(document))
    return root


def get_directories_by_class(table):
    return {
        name: sorted({s.image.parent.name for s in table.samples if s.label == name})
        for name in table.classes
    }


def get_suggested_options(root):
    """Return the `--classes` values suggested by the error that `check(root)` raises."""
    with pytest.raises(UserError) as error:
        enformer_mm.check(root)
    suggestions = re.findall(r"--classes ('[^']+'|\S+)", str(error.value))
    return [shlex.split(text.removesuffix("."))[0] for text in suggestions]


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("negative=HP-,cancer", {"cancer": ["cancer"], "negative": ["HP-"]}),
        ("positive=HP+,cancer", {"cancer": ["cancer"], "positive": ["HP+"]}),
        ("any=HP++HP-,cancer", {"any": ["HP+", "HP-"], "cancer": ["cancer"]}),
    ],
)
def test_signs_distinguish_labels(tmp_path, option, expected):
    write_class_directories(tmp_path, ["HP+", "HP-", "cancer"])
    assert get_directories_by_class(enformer_mm.check(tmp_path, classes=option).table) == expected


def test_token_without_punctuation_selects_only_an_unambiguous_label(tmp_path):
    write_class_directories(tmp_path, ["HP+", "HP-", "IIa+IIc"])
    table = enformer_mm.check(tmp_path, classes="mixed=IIa IIc,HP-").table
    assert get_directories_by_class(table) == {"HP-": ["HP-"], "mixed": ["IIa+IIc"]}
    with pytest.raises(UserError, match=r"HP could mean HP\+ or HP-"):
        enformer_mm.check(tmp_path, classes="HP,mixed=IIa IIc")


def test_spelling_variants_are_one_class(tmp_path):
    write_class_directories(tmp_path, ["Z Line", "z-line", "z_line ", "bbps-1-2", "bbps-12"])
    groups = get_directories_by_class(enformer_mm.check(tmp_path).table).values()
    assert sorted(groups) == [["Z Line", "z-line", "z_line "], ["bbps-1-2"], ["bbps-12"]]


@pytest.mark.parametrize("placeholder", ["no_label", "Unlabelled", "NaN", "_", "?"])
def test_placeholder_is_not_a_class(tmp_path, placeholder):
    write_class_directories(tmp_path, ["polyp", "normal", placeholder])
    table = enformer_mm.check(tmp_path).table
    assert table.classes == ("normal", "polyp")
    assert any("Not using 4 images" in warning for warning in table.warnings)


def test_outline_without_a_label_requires_a_class(tmp_path):
    (option,) = get_suggested_options(write_outlines(tmp_path / "mixed", ["adenoma", ""] * 2))
    table = enformer_mm.check(tmp_path / "mixed", classes=option).table
    assert table.classes == ("adenoma",)
    assert all(sample.polyp_area for sample in table.samples)
    table = enformer_mm.check(write_outlines(tmp_path / "unnamed", [""] * 4)).table
    assert table.classes == ("polyp",)
    assert all(sample.polyp_area for sample in table.samples)


def test_probable_typo_is_rejected_with_suggested_options(tmp_path):
    merged, separate = get_suggested_options(write_outlines(tmp_path, ["polyp", "polyps"] * 5))
    assert enformer_mm.check(tmp_path, classes=merged).table.classes == ("polyp",)
    assert enformer_mm.check(tmp_path, classes=separate).table.classes == ("polyp", "polyps")


@pytest.mark.parametrize("typo", ["adenmoa", "adenomas", "adnoma", "adenona", "denoma"])
def test_find_probable_typos_detects_single_edits(typo):
    assert list(find_probable_typos(["adenoma", "normal", typo])) == [("adenoma", typo)]


def test_clinical_grades_are_not_typos():
    names = """Ip Is Isp IIa IIb SSA TSA esophagitis-a esophagitis-b grade1 grade2 gradeA gradeB
        typeii typeiii TypeI TypeV neoplastic non-neoplastic hyperplastic normal abnormal"""
    assert not list(find_probable_typos(names.split()))


def test_segmentation_class_absent_from_training_is_rejected(tmp_path):
    write_outlines(tmp_path / "train", ["adenoma"] * 10)
    write_outlines(tmp_path / "test", ["adenoma", "serrated"], seed=1)
    with pytest.raises(UserError, match=r"1\.json: has the class serrated"):
        enformer_mm.check(tmp_path)
    assert enformer_mm.check(tmp_path, classes="polyp=adenoma+serrated").table.classes == ("polyp",)


def test_inverted_masks_are_rejected_with_suggested_options(tmp_path):
    write_mask_dataset(tmp_path, "abcd")
    for path in (tmp_path / "masks").iterdir():
        save_image(path, ~make_rectangle_mask())
    inverted, unchanged = get_suggested_options(tmp_path)[:2]
    for option, expected in (
        (inverted, make_rectangle_mask() > 0),
        (unchanged, make_rectangle_mask() == 0),
    ):
        sample = enformer_mm.check(tmp_path, classes=option).table.samples[0]
        assert np.array_equal(sample.read_labels(), expected)


def test_one_inverted_mask_is_rejected_but_one_large_polyp_is_not(tmp_path):
    write_mask_dataset(tmp_path / "data", "abcd")
    save_image(tmp_path / "data/masks/a.png", np.pad(np.full((20, 28), 255, np.uint8), 2))
    assert len(enformer_mm.check(tmp_path / "data").table.samples) == 4
    save_image(tmp_path / "data/masks/b.png", ~make_rectangle_mask())
    with pytest.raises(UserError, match=r"b\.png: the mask looks inverted"):
        enformer_mm.score(tmp_path / "data/masks", tmp_path / "data")
