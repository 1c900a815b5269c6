"""Directory layouts: splits, sets, pairing of images and masks, groups, and error reports."""

import pytest
from helpers import make_noise_image, make_rectangle_mask, save_image, write_mask_dataset
from PIL import Image

from enformer_mm.data.source import DataSource
from enformer_mm.data.table import read_table
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.inputs import find_inputs


def read_data(root, task="segmentation", **options):
    return read_table(DataSource(str(root), **options), task)


def summarize_sets(table):
    return [
        (name, samples[0].split, len(samples)) for name, samples in table.group_by_set().items()
    ]


def test_reader_detects_benchmark_split_and_single_set_layouts(tmp_path):
    for directory in (
        "b/TrainDataset",
        "b/TestDataset/X",
        "b/TestDataset/Y",
        "t/Train",
        "t/val",
        "one",
    ):
        write_mask_dataset(tmp_path / directory, "ab")
    named = [("X", "test", 2), ("Y", "test", 2)]
    assert summarize_sets(read_data(tmp_path / "b")) == [("TrainDataset", "train", 2), *named]
    assert summarize_sets(read_data(tmp_path / "b/TestDataset")) == named
    assert summarize_sets(read_data(tmp_path / "t")) == [("Train", "train", 2), ("val", "val", 2)]
    assert summarize_sets(read_data(tmp_path / "one")) == [("one", None, 2)]


def test_reader_separates_test_sets_and_reports_unused_directories(tmp_path):
    for directory in (
        "store/X",
        "store/Y",
        "other/test/CVC-300",
        "other/test/CVC-ColonDB",
        "other/extra",
    ):
        write_mask_dataset(tmp_path / directory, "a")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/TestDataset").symlink_to(tmp_path / "store")
    assert list(read_data(tmp_path / "linked").group_by_set()) == ["X", "Y"]
    assert list(read_data(tmp_path / "other").group_by_set()) == ["CVC-300", "CVC-ColonDB"]
    assert (
        "extra: they have no annotation, or are outside"
        in read_data(tmp_path / "other").warnings[0]
    )


def test_pairing_tolerates_name_variations(tmp_path):
    pairs = {
        "a.JPG": "a.png",
        "b.tif": "b.tiff",
        "c 1.2.png": "c 1.2_mask.png",
        "caf\u00e9.png": "cafe\u0301.png",
        "p/d.png": "p/d.png",
        "p/e.png": "e.png",
    }
    for seed, (image, mask) in enumerate(pairs.items()):
        save_image(tmp_path / "ORIGINAL" / image, make_noise_image(seed))
        save_image(tmp_path / "Ground Truth" / mask, make_rectangle_mask())
    for non_image_name in (".DS_Store", "._a.png", "Thumbs.db", "README.md"):
        (tmp_path / "ORIGINAL" / non_image_name).write_text("x")
    mask_paths = {s.image: s.annotation.path for s in read_data(tmp_path).samples}
    assert mask_paths == {
        tmp_path / "ORIGINAL" / i: tmp_path / "Ground Truth" / m for i, m in pairs.items()
    }


def test_groups_derive_from_directories_or_pattern(tmp_path):
    write_mask_dataset(tmp_path / "nested", ["ann/1", "bob/1"])
    write_mask_dataset(tmp_path / "split/ann", "1")
    write_mask_dataset(tmp_path / "split/bob", "1")
    write_mask_dataset(tmp_path / "flat", ["ann_1", "bob_1"])
    for table in (
        read_data(tmp_path / "nested"),
        read_data(tmp_path / "split"),
        read_data(tmp_path / "flat", group_by="(.*)_"),
    ):
        assert [sample.group for sample in table.samples] == ["ann", "bob"]
    for layout in ("flat", "nested"):
        with pytest.raises(UserError, match="matches no name"):
            read_data(tmp_path / layout, group_by="zzz")
    with pytest.raises(UserError, match="Missed: bob_1"):
        read_data(tmp_path / "flat", group_by="ann")
    with pytest.raises(UserError, match="not a regular expression"):
        read_data(tmp_path / "flat", group_by="(")


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        (["NBI/patient1/a", "WLI/patient1/a", "WLI/patient2/a"], ["patient1"] * 2 + ["patient2"]),
        (["0412/case1/a", "0412/case2/a", "Bob/P1/a"], ["0412", "0412", "Bob"]),
        (["Ann/video1/a", "Ann/video2/a", "Bob/video1/a"], ["Ann", "Ann", "Bob"]),
    ],
)
def test_grouping_selects_patient_directory(tmp_path, names, groups):
    assert [
        sample.group for sample in read_data(write_mask_dataset(tmp_path, names)).samples
    ] == groups


def test_reader_warns_about_blank_frame_shared_by_patients(tmp_path):
    write_mask_dataset(tmp_path, ["p1/a", "p1/black", "p2/a", "p2/black"])
    for patient in ("p1", "p2"):
        save_image(tmp_path / f"images/{patient}/black.png", 0 * make_noise_image(0))
    (warning,) = read_data(tmp_path).warnings
    assert "p1/black.png" in warning


def test_reader_reports_all_errors_together(tmp_path):
    write_mask_dataset(tmp_path, ["fine", "duplicate", "small", "cut"])
    save_image(tmp_path / "images/p/unpaired.png", make_noise_image(9))
    save_image(tmp_path / "masks/q/unpaired.png", make_rectangle_mask())
    save_image(tmp_path / "images/duplicate.jpg", make_noise_image(8))
    save_image(tmp_path / "masks/small.png", make_rectangle_mask(12, 16))
    (tmp_path / "images/cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(UserError, match="5 problems") as error:
        read_data(tmp_path)
    for fragment in (
        "p/unpaired.png: no mask",
        "q/unpaired.png: a mask with no",
        "duplicate.jpg",
        "16×12",
        "cut.png",
    ):
        assert fragment in str(error.value)


def test_missing_directory_error_includes_download_links(tmp_path):
    with pytest.raises(UserError, match=r"(?s)TrainDataset.*drive\.google\.com"):
        read_data(tmp_path / "absent")


def test_class_reader_reports_all_errors_together(tmp_path):
    for seed, name in enumerate(
        ["train/a/1", "train/b/1", "test/a/1", "test/c/1", "train/unlabelled"]
    ):
        save_image(tmp_path / f"{name}.png", make_noise_image(seed))
    (tmp_path / "train/empty").mkdir()
    (tmp_path / "train/a/bad.jpg").write_text("no")
    with pytest.raises(UserError, match="4 problems") as error:
        read_data(tmp_path, "classification")
    for fragment in (
        "empty: this class has no images",
        "bad.jpg",
        "unlabelled.png",
        "test has a, c",
    ):
        assert fragment in str(error.value)


def test_find_inputs_assigns_unique_names(tmp_path):
    for name in ("a/x.png", "b/x.png", "b/y.png", "b/y.jpg", "b/deep/z.png"):
        save_image(tmp_path / name, make_noise_image(0))
    inputs = find_inputs(
        [tmp_path / "a/x.png", tmp_path / "b", tmp_path / "b/x.png"], ErrorCollector()
    )
    assert sorted(source.name for source in inputs) == ["a/x", "b/x", "deep/z", "y.jpg", "y.png"]


def test_reader_reports_repeated_cause_once(tmp_path):
    write_mask_dataset(tmp_path, map(str, range(40)))
    for n in range(30):
        save_image(tmp_path / f"masks/{n}.png", make_rectangle_mask(12 + n % 3, 16))
    with pytest.raises(UserError, match="30 problems") as error:
        read_data(tmp_path)
    assert str(error.value).count("Save both at one size") == 1
    assert "29 more" in str(error.value)
    assert len(str(error.value).splitlines()) == 3


def test_negatives_reject_frames_outside_split_directories(tmp_path):
    write_mask_dataset(tmp_path / "data", "abc")
    for seed, name in enumerate(["train/1", "test/2", "more/3", "4"]):
        save_image(tmp_path / f"clean/{name}.png", make_noise_image(seed))
    with pytest.raises(UserError, match=r"(?s)more: is outside.*4\.png: is outside"):
        read_data(tmp_path / "data", negatives=str(tmp_path / "clean"))


@pytest.mark.parametrize("link", ["bob", "bob/images", "ann/images/video2"])
def test_reader_rejects_dangling_symlink(tmp_path, link):
    write_mask_dataset(tmp_path / "ann", "ab")
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match=f"{link}: a link to nothing"):
        read_data(tmp_path)


def test_reader_rejects_same_image_in_two_classes(tmp_path):
    for seed, name in ((0, "a/1"), (1, "a/2"), (2, "b/3"), (0, "b/4")):
        save_image(tmp_path / f"{name}.png", make_noise_image(seed))
    with pytest.raises(UserError, match=r"4\.png: the same image is in another class.*1\.png"):
        read_data(tmp_path, "classification")


def test_exif_rotated_image_requires_unambiguous_mask_orientation(tmp_path):
    def create_exif(orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        return exif

    write_mask_dataset(tmp_path, "a")
    save_image(tmp_path / "images/a.png", make_noise_image(0, 32, 24), exif=create_exif(6))
    assert read_data(tmp_path).samples[0].size == (24, 32)
    save_image(tmp_path / "images/a.png", make_noise_image(0), exif=create_exif(3))
    with pytest.raises(UserError, match=r"a\.png: has an EXIF tag"):
        read_data(tmp_path)
    save_image(tmp_path / "masks/a.png", make_rectangle_mask(), exif=create_exif(3))
    assert read_data(tmp_path).samples[0].polyp_area
