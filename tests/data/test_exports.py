"""Each reader, on data in the layout of its tool or publisher."""

import json

import numpy as np
import pytest
from exports import (
    EXPORTS,
    Export,
    make_labels,
    write_coco,
    write_labelme,
    write_wcebleedgen,
    write_yolo_with_class_list,
)
from helpers import make_noise_image, make_rectangle_mask, save_image, write_mask_dataset

from enformer_mm.data.source import DataSource
from enformer_mm.data.splits import split_table
from enformer_mm.data.table import list_table, read_table
from enformer_mm.errors import UserError
from enformer_mm.jobs.check import check


def read_data(root, task=None, **options):
    return read_table(DataSource(str(root), **options), task)


def create_export(write_export, directory):
    write_export(data := Export(directory / "data"))
    return data


@pytest.mark.parametrize("write_export", EXPORTS)
def test_export_and_its_manifest_give_expected_samples(tmp_path, write_export):
    data = create_export(write_export, tmp_path)
    table = check(data.root, out=tmp_path / "out", **data.options).table
    assert table.classes == data.classes
    assert {sample.image for sample in table.samples} == data.rows.keys()
    warnings = [text for text in table.warnings if "are rectangles" not in text]  # All are.
    assert [text.split()[2] for text in warnings] == ["1"] * data.unannotated_count
    for sample in table.samples:
        truth, expected = data.rows[sample.image]
        assert {key: getattr(sample, key) for key in expected} == expected
        if truth is not None:
            tolerance = 0.01 if sample.annotation and "jp" in sample.annotation.path.suffix else 0
            assert np.mean(sample.read_labels() != truth) <= tolerance
    manifest_table = read_data(tmp_path / "out/manifest.csv")
    assert (manifest_table.classes, manifest_table.samples) == (table.classes, table.samples)
    assert split_table(manifest_table) == split_table(table)
    assert list_table(table.source, test_only=True).samples


def test_labelled_masks_support_both_tasks(tmp_path):
    check(create_export(write_wcebleedgen, tmp_path).root, out=tmp_path / "out")
    for data in ("data", "out/manifest.csv"):
        assert read_data(tmp_path / data, "classification").classes == ("bleeding", "non-bleeding")


def test_data_accepts_single_annotation_file(tmp_path):
    root = create_export(write_coco, tmp_path).root
    table = read_data(root / "annotations/instances_val2017.json")
    assert [s.image for s in table.samples] == [root / "val2017/0.jpg", root / "val2017/1.jpg"]


def test_classes_option_selects_merges_and_ignores_labels(tmp_path):
    root = create_export(write_coco, tmp_path).root
    for classes, numbers in (
        ("x=snare", [0, 0, 1]),
        ("x=polyp+snare", [0, 1, 1]),
        ("polyp,ignore=snare", [0, 1, 255]),
    ):
        sample = next(
            s for s in read_data(root, classes=classes).samples if s.image.match("val*/0.jpg")
        )
        assert np.array_equal(sample.read_labels(), np.uint8(numbers)[make_labels(8, 2)])
    with pytest.raises(UserError, match=r"no annotation has polip.*they have polyp, snare"):
        read_data(root, classes="polyp=polip")


def test_classes_option_merges_class_directories(synthetic_class_dataset):
    table = read_data(synthetic_class_dataset, classes="lesion=polyp+bleeding,normal")
    assert (table.classes, len(table.samples)) == (("lesion", "normal"), 45)
    assert "dyed" in table.warnings[0]


def test_label_studio_reader_rasterizes_brush_and_ellipse(tmp_path):
    # The output of Label Studio's converter for `make_rectangle_mask()`.
    rle = [
        *bytes.fromhex(
            "00000c00391bff041f00c7fff8fc031fffe3f00c7fff8fc031"
            "fffe3f00c7fff8fc031fffe3f00c7fff8fc031ffff041f0000"
        )
    ]
    size = dict(original_width=32, original_height=24)
    ellipse = dict(x=50, y=50, radiusX=25, radiusY=12.5, rotation=90, ellipselabels=["polyp"])
    regions = dict(a=dict(rle=rle, brushlabels=["polyp"]), b=ellipse)
    tasks = [dict(image=f"{k}.png", annotation_id=1, tag=[v | size]) for k, v in regions.items()]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    for seed, name in enumerate("ab"):
        save_image(tmp_path / f"{name}.png", make_noise_image(seed))
    stroke, rotated = (sample.read_labels() for sample in read_data(tmp_path).samples)
    assert np.array_equal(stroke, make_rectangle_mask() > 0)
    assert (rotated.any(axis=1).sum(), rotated.any(axis=0).sum()) == (16, 6)


@pytest.mark.parametrize(
    ("write_export", "path", "contents", "message"),
    [
        (
            write_yolo_with_class_list,
            "labels/3.txt",
            "1 .5 .5 .2 .2",
            "with a box, and not an outline",
        ),
        (write_yolo_with_class_list, "labels/3.txt", "2 0 0 1 0 1 1", "class 2, which has no name"),
        (write_yolo_with_class_list, "labels/3.txt", "1 0 0 40 0 40 40", "each from 0 to 1"),
        (write_yolo_with_class_list, "labels/x.txt", "", "labels with no image"),
        (write_labelme, "p1/0.json", '{"shapes": [', "not valid JSON"),
        (write_labelme, "p1/0.json", dict(shapes=[dict(label="polyp")]), "it lacks 'points'"),
        (
            write_labelme,
            "p1/0.json",
            dict(shapes=[], imagePath="0.jpg", imageWidth=9, imageHeight=9),
            "9×9",
        ),
        (
            write_labelme,
            "p1/x.json",
            dict(shapes=[], imagePath="x.jpg"),
            "an image that is not there",
        ),
        (write_labelme, "p1/x.json", dict(shapes=[], imagePath="0.jpg"), "annotated twice"),
    ],
)
def test_reader_reports_path_of_invalid_annotation(tmp_path, write_export, path, contents, message):
    data = create_export(write_export, tmp_path)
    data.write_text(path, contents)
    with pytest.raises(UserError, match=message) as error:
        read_data(data.root)
    assert path in str(error.value)


def test_unmatched_patient_row_fails_only_if_an_image_has_no_row(tmp_path):
    write_mask_dataset(tmp_path, "abc")
    rows = "filename,patient_id\na.png,1\nb.png,1\ngone.png,2\n"
    (tmp_path / "metadata.csv").write_text(rows)
    with pytest.raises(UserError, match=r"gone\.png"):
        read_data(tmp_path)
    (tmp_path / "metadata.csv").write_text(rows + "c.png,3")
    assert [sample.group for sample in read_data(tmp_path).samples] == ["1", "1", "3"]


@pytest.mark.parametrize(
    "tables",
    [
        ["image,patient,split\n1,1,train\n2,1,train\n3,2,test"],
        ["filename,case,set\n001.png,1,train\n002.png,1,train\n003.png,2,test"],
        ["patient_id,split\n1,train\n2,test", "image,patient_id\n001,1\n002,1\n003,2"],
    ],
    ids=["zeros stripped", "splits as sets", "splits by patient"],
)
def test_metadata_tables_assign_groups_and_splits(tmp_path, tables):
    write_mask_dataset(tmp_path, ["001", "002", "003"])
    for number, text in enumerate(tables):
        (tmp_path / f"{number}.csv").write_text(text)
    rows = [(sample.group, sample.split) for sample in read_data(tmp_path).samples]
    assert rows == [("1", "train"), ("1", "train"), ("2", "test")]


def test_split_table_matches_group_by_patients(tmp_path):
    write_mask_dataset(tmp_path, ["ann_1", "ann_2", "bob_1"])
    (tmp_path / "splits.csv").write_text("patient,split\nann,train\nbob,test")
    table = read_data(tmp_path, group_by="^[a-z]+")
    assert [sample.split for sample in table.samples] == ["train", "train", "test"]


def test_listing_ignores_results_table_beside_splits(tmp_path):
    write_mask_dataset(tmp_path / "train", "ab")
    (tmp_path / "results.csv").write_text("model,split,dice\nunet,val,0.8")
    assert len(read_data(tmp_path).samples) == 2


def test_missing_image_does_not_match_same_name_in_other_directory(tmp_path):
    for seed, name in enumerate(["p1/b", "p2/a"]):
        save_image(tmp_path / f"{name}.png", make_noise_image(seed))
    tasks = [dict(image=f"p1/{name}.png", annotation_id=1) for name in "ab"]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    with pytest.raises(UserError, match="an image that is not there"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,patient\na,Doe, J\nb,2", "more cells than the header"),
        ("photo,split\na,train\nb,test", "no column named image"),
        ("image,split\nx,train\ny,test", "not there"),
        ("image,patient\nx,1\ny,2", "not there"),
    ],
)
def test_listing_rejects_unusable_metadata_table(tmp_path, text, message):
    (write_mask_dataset(tmp_path, "ab") / "list.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("photo,patient\na,1\nb,1", "no column named image"),
        ("image,patient\na,1\nb,", "1 images have no patient"),
        ("image,width\nx,1,2", None),
    ],
)
def test_listing_warns_about_incomplete_patient_table(tmp_path, text, warning):
    (write_mask_dataset(tmp_path, "ab") / "list.csv").write_text(text)
    assert [warning in text for text in read_data(tmp_path).warnings] == ([True] if warning else [])


def test_patient_table_applies_to_annotation_file_and_negatives(tmp_path):
    for seed, name in enumerate(["a", "b", "clean/a", "clean/c"]):
        save_image(tmp_path / f"{name}.png", make_noise_image(seed))
    tasks = [dict(image=f"{name}.png", annotation_id=1) for name in "ab"]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    (tmp_path / "patients.csv").write_text("image,patient\na,1\nb,2\nc,1")
    table = read_data(tmp_path / "export.json", "segmentation", negatives=str(tmp_path / "clean"))
    assert [sample.group for sample in table.samples] == ["1", "2", None, "1"]


def test_label_studio_reader_rejects_unsupported_geometry(tmp_path):
    region = dict(original_width=32, original_height=24, imageDataURL="", bitmasklabels=["polyp"])
    save_image(tmp_path / "a.png", make_noise_image(0))
    (tmp_path / "e.json").write_text(json.dumps([dict(image="a.png", annotation_id=1, t=[region])]))
    with pytest.raises(UserError, match="with a bitmask"):
        read_data(tmp_path)


def test_class_names_ignore_letter_case(tmp_path):
    for seed, label in enumerate(["Polyp", "polyp"]):
        shape = dict(label=label, points=[[2, 2], [20, 2], [20, 20]])
        save_image(tmp_path / f"{seed}.png", make_noise_image(seed))
        (tmp_path / f"{seed}.json").write_text(
            json.dumps(dict(shapes=[shape], imagePath=f"{seed}.png"))
        )
    table = read_data(tmp_path)
    assert (table.classes, [s.read_labels().max() for s in table.samples]) == (("polyp",), [1, 1])


def test_split_lists_reject_conflicting_and_missing_images(tmp_path):
    write_mask_dataset(tmp_path, "abc")
    (tmp_path / "train.txt").write_text("a\nb\nlost")
    (tmp_path / "test.txt").write_text("b")
    with pytest.raises(UserError, match=r"(?s)b\.png: is listed for test and for train.*\(lost\)"):
        read_data(tmp_path)


@pytest.mark.parametrize(("image", "mask"), [("raw/{}", "drawn/{}"), ("{}", "{}_roi")])
def test_class_reader_rejects_centres_with_unrecognised_masks(tmp_path, image, mask):
    for n in range(8):
        centre = tmp_path / ["Oslo", "Rome"][n % 2]
        save_image(centre / f"{image.format(n)}.png", make_noise_image(n))
        save_image(centre / f"{mask.format(n)}.png", make_rectangle_mask())
    with pytest.raises(UserError, match="manifest"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    "directories", [("left", "right"), ("patient1", "patient2"), ("images", "x")]
)
def test_class_reader_rejects_unknown_layout(tmp_path, directories):
    for n in range(3):
        save_image(tmp_path / directories[0] / f"{n}.png", make_noise_image(n))
        save_image(
            tmp_path / directories[1] / f"m{n}.png",
            make_rectangle_mask() if "left" in directories else make_noise_image(n + 3),
        )
    with pytest.raises(UserError, match=rf"(?s){directories[1]}/: 3 \.png.*manifest"):
        read_data(tmp_path)
