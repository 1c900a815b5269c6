"""Manifests, in the forms that users write and spreadsheets export."""

import pytest
from helpers import make_noise_image, read_csv_rows, save_image, write_mask_dataset

from enformer_mm.data.source import DataSource
from enformer_mm.data.table import read_table
from enformer_mm.errors import UserError
from enformer_mm.jobs.check import check

VALID_MANIFEST = """\
image,mask,group,split
images/a.png,masks/a.png,Zoë,train
images/b.png,none,Bob,train
images/c.png,masks/c.png,Cy,test
"""


def read_manifest_text(data_directory, text, encoding="utf-8"):
    (data_directory / "list.csv").write_bytes(text.encode(encoding))
    return read_table(DataSource(str(data_directory / "list.csv")))


@pytest.fixture
def data_directory(tmp_path):
    return write_mask_dataset(tmp_path / "data", "abc")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (VALID_MANIFEST, "utf-8"),
        (VALID_MANIFEST.replace("\n", "\r\n"), "utf-8-sig"),
        ("sep=;\n" + VALID_MANIFEST.replace(",", ";").replace("/", "\\"), "cp1252"),
        (VALID_MANIFEST.replace(",", "\t"), "utf-16"),
        ("Our study,,,\n,,,\n" + VALID_MANIFEST.replace(",", " , ") + ",,,\n", "utf-8"),
        (
            VALID_MANIFEST.replace("image,", "Image,")
            .replace("none", "None")
            .replace("test", "TEST"),
            "utf-8",
        ),
    ],
)
def test_manifest_accepts_encodings_and_dialects(data_directory, text, encoding):
    rows = [
        (s.name, s.group, s.split, s.polyp_area > 0)
        for s in read_manifest_text(data_directory, text, encoding).samples
    ]
    assert rows == [
        ("a", "Zoë", "train", True),
        ("b", "Bob", "train", False),
        ("c", "Cy", "test", True),
    ]


def test_manifest_skips_row_with_empty_mask_cell(data_directory):
    table = read_manifest_text(data_directory, VALID_MANIFEST.replace("none", ""))
    assert [sample.name for sample in table.samples] == ["a", "c"]
    assert "1 rows with no annotation" in table.warnings[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("image,", "picture,", "no column named image"),
        ("images/b", "images/x", "line 3: no such image"),
        ("masks/c", "masks/x", r"x\.png: no such file"),
        ("Cy,test", "Cy,holdout", "line 4: its split is not"),
        ("Cy", "bob", "one group in several ways"),
        ("images/b.png", "images/a.png", "line 3: contradicts"),
        ("split\nimages/a.png,masks/a.png,Zoë,train", "set\nimages/a.png,none,,..", "not a safe"),
    ],
)
def test_manifest_rejects_invalid_rows(data_directory, old, new, message):
    with pytest.raises(UserError, match=message):
        read_manifest_text(data_directory, VALID_MANIFEST.replace(old, new))


@pytest.mark.parametrize("missing_path", ["images/a.png", "images"])
def test_missing_image_does_not_match_same_name_in_other_directory(data_directory, missing_path):
    (data_directory / missing_path).rename(data_directory.with_name("elsewhere"))
    if missing_path != "images":
        save_image(data_directory / "other/a.png", make_noise_image(9))
    with pytest.raises(UserError, match=r"line 2: no such image"):
        read_manifest_text(data_directory, VALID_MANIFEST)


def test_manifest_escapes_and_restores_formula_like_labels(tmp_path):
    for n in range(4):
        save_image(tmp_path / f"data/{['=1+1', '-ve'][n % 2]}/{n}.png", make_noise_image(n))
    check(tmp_path / "data", out=tmp_path / "out")
    assert {row["label"] for row in read_csv_rows(tmp_path / "out/manifest.csv")} == {
        "'=1+1",
        "'-ve",
    }
    assert read_table(DataSource(str(tmp_path / "out/manifest.csv"))).classes == ("-ve", "=1+1")


def test_check_does_not_overwrite_edited_manifest(data_directory, tmp_path):
    for _ in range(2):
        check(data_directory, out=tmp_path / "out")
    (tmp_path / "out/manifest.csv").write_text(VALID_MANIFEST)
    with pytest.raises(UserError, match=r"manifest\.csv would be replaced"):
        check(data_directory, out=tmp_path / "out")


def test_manifest_without_group_column_uses_patient_directories(tmp_path):
    names = [f"patient{n // 2}/{n}" for n in range(4)]
    for n, name in enumerate(names):
        save_image(tmp_path / f"{name}.png", make_noise_image(n))
    table = read_manifest_text(
        tmp_path, "id,target\n" + "".join(f"{name},{name[-1]}\n" for name in names)
    )
    assert [sample.group for sample in table.samples] == ["patient0"] * 2 + ["patient1"] * 2
