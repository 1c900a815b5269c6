import base64
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import make_rectangle_mask, run_cli, save_image, write_mask_dataset

import enformer_mm as em
from enformer_mm.data.samples import Sample
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.files.images import read_image
from enformer_mm.postprocessing.detection import OperatingPoint
from enformer_mm.report.classification import ClassificationScores
from enformer_mm.report.segmentation import SegmentationScores
from enformer_mm.scoring.classification import ClassifiedSample
from enformer_mm.scoring.segmentation import score_image

PANEL_WIDTH = 110


@pytest.fixture
def open_report(browser_page):
    """Yield a function that opens the report in a directory and returns the browser page.

    On teardown, assert that the page raised no error and requested no other file.
    """
    errors, requests = [], []
    browser_page.on("pageerror", lambda error: errors.append(error))
    browser_page.on("request", lambda request: requests.append(request.url))

    def load_page(directory):
        browser_page.goto((directory / "report.html").as_uri())
        assert browser_page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return browser_page

    yield load_page
    assert not errors
    assert len([url for url in requests if not url.startswith("data:")]) == 1


def test_report_sorts_filters_and_escapes_names(tmp_path, open_report):
    names = ["<b>x", "=1+1", "<!--<script>", '"><img src=x onerror=a()>']
    write_mask_dataset(tmp_path / "<i>set", names)
    for shift, name in enumerate(names):
        save_image(
            tmp_path / "maps" / f"{name}.png", np.roll(make_rectangle_mask(), 4 * shift, axis=1)
        )
    run_cli("score", tmp_path / "maps", tmp_path / "<i>set", "--out", tmp_path / "out")
    page = open_report(tmp_path / "out")
    assert page.locator("b, i").count() == 0
    assert page.locator(".gallery img").count() == 4
    name_cells = page.locator("#images td:nth-child(2)")
    for expected in (names[::-1], names):
        page.get_by_role("button", name="mDice").click()
        assert name_cells.all_text_contents() == expected
    page.fill("#filter", "1+1")
    assert name_cells.all_text_contents() == ["=1+1"]


def test_classification_report_shows_confusion_matrix(cls_run, open_report):
    page = open_report(cls_run / "test")
    assert sum(int(text or 0) for text in page.locator(".confusion td").all_text_contents()) == 12


def test_report_paginates_ten_thousand_images(tmp_path, monkeypatch, open_report):
    # The intervals are not under test.
    monkeypatch.setattr("enformer_mm.scoring.intervals.RESAMPLE_COUNT", 10)
    write_mask_dataset(tmp_path, "a")
    sample = Sample("a", "set", tmp_path / "images/a.png")
    row, curves = score_image(
        sample, make_rectangle_mask(), make_rectangle_mask() > 0, OperatingPoint()
    )
    rows = (
        (replace(row, sample=replace(sample, name=f"frame {i}")), curves) for i in range(10_000)
    )
    SegmentationScores(rows, OperatingPoint(), {"model": "m"}).save_results(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 1.5e6
    page = open_report(tmp_path)
    page.click("#next")
    assert page.text_content("#position") == "21–40 of 10000"


@pytest.fixture
def side_panel_dataset(tmp_path):
    """Return the path of a single-frame dataset with a blue side panel and magenta text."""
    tissue, mask = generate_frame(np.random.default_rng(0))
    panel = np.full((len(tissue), PANEL_WIDTH, 3), (50, 50, 90), np.uint8)
    for row in (30, 60, 90):
        cv2.putText(panel, "ROE 1950", (4, row), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 0, 255), 2)
    frame = np.hstack([panel, tissue])
    assert count_text_pixels(frame) > 300
    save_image(tmp_path / "data/images/a.png", frame)
    save_image(tmp_path / "data/masks/a.png", np.pad(mask, ((0, 0), (PANEL_WIDTH, 0))))
    return tmp_path / "data"


def count_text_pixels(image):
    return np.count_nonzero(image[..., ::2].min(axis=2) > image[..., 1] + 100.0)


def assert_panel_is_redacted(thumbnail, dataset):
    """Assert that `thumbnail`, resized from the frame in `dataset`, has only the panel redacted."""
    frame_width = read_image(dataset / "images/a.png").shape[1]
    boundary = PANEL_WIDTH * thumbnail.shape[1] // frame_width
    assert count_text_pixels(thumbnail) == 0
    assert thumbnail[:, : boundary - 16].max() < 16  # The margins allow for JPEG artefacts.
    assert thumbnail[:, boundary:].mean() > 40


def read_single_thumbnail(directory):
    (encoded,) = re.findall(r"base64,([\w+/=]+)", (directory / "report.html").read_text())
    return cv2.imdecode(np.frombuffer(base64.b64decode(encoded), np.uint8), cv2.IMREAD_COLOR_RGB)


def test_contact_sheet_is_redacted_outside_field_of_view(tmp_path, side_panel_dataset):
    em.check(side_panel_dataset, out=tmp_path / "out")
    sheet = read_image(tmp_path / "out/contact_sheet.jpg")
    assert count_text_pixels(sheet) == 0
    centre = 26 + sheet.shape[1] // 2  # The only tile is square, below a 26-pixel caption.
    assert_panel_is_redacted(sheet[centre - 50 : centre + 50, 5:-3], side_panel_dataset)


def test_segmentation_report_is_redacted_outside_field_of_view(tmp_path, side_panel_dataset):
    save_image(tmp_path / "maps/a.png", read_image(side_panel_dataset / "masks/a.png")[..., 0])
    em.score(tmp_path / "maps", side_panel_dataset, out=tmp_path / "out")
    assert_panel_is_redacted(read_single_thumbnail(tmp_path / "out"), side_panel_dataset)


def test_classification_report_is_redacted_outside_field_of_view(tmp_path, side_panel_dataset):
    sample = Sample("a", "set", side_panel_dataset / "images/a.png")
    misclassified = ClassifiedSample(sample, 0, np.array([0.1, 0.9]))
    ClassificationScores([misclassified], "ab", {"model": "m"}).save_results(tmp_path)
    assert_panel_is_redacted(read_single_thumbnail(tmp_path), side_panel_dataset)
