import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from recordings import decode_frame_number, make_numbered_frames, make_tissue_image, write_video

from enformer_mm.files.video.sources import DamagedSpan
from enformer_mm.postprocessing.boxes import Box
from enformer_mm.report.procedure import Procedure, render_finding_thumbnail
from enformer_mm.tracking.events import Event

THUMBNAIL = render_finding_thumbnail(make_tissue_image(0), Box(30, 30, 60, 60))


def make_event(track_id, label, first_frame, last_frame, best_frame, rank):
    return Event(
        track_id,
        label,
        first_frame / 25,
        last_frame / 25,
        0.9,
        last_frame - first_frame + 1,
        best_frame,
        best_frame / 25,
        rank,
    )


@pytest.fixture
def open_procedure_page(tmp_path, browser_page):
    """Yield a function that writes and opens a procedure page, and returns the browser page.

    On teardown, assert that the page raised no error and requested no file outside `tmp_path`.
    """
    errors, requests = [], set()
    browser_page.on("pageerror", lambda error: errors.append(error))
    browser_page.on("request", lambda request: requests.add(request.url))

    def load_page(events, seconds, video="a.mp4", name="a", damage=()):
        procedure = Procedure(name, name, round(25 * seconds), seconds, events, damage)
        procedure.write_page(tmp_path / "a.html", Path(video), [THUMBNAIL] * len(events))
        browser_page.goto((tmp_path / "a.html").as_uri())
        return browser_page

    yield load_page
    assert not errors
    assert all(url.startswith(("data:", tmp_path.as_uri())) for url in requests)


def read_displayed_frame_number(page):
    page.wait_for_function("(v => v.readyState > 1 && !v.seeking)(document.querySelector('video'))")
    page.add_style_tag(content="video { max-height: none }")
    page.evaluate("document.querySelector('video').controls = false")
    screenshot = cv2.imdecode(np.frombuffer(page.locator("video").screenshot(), np.uint8), 1)
    return decode_frame_number(cv2.resize(screenshot, (128, 96)))


def test_page_seeks_to_exact_frame_on_click(tmp_path, open_procedure_page):
    write_video(tmp_path / "#1? 50%.mp4", make_numbered_frames(100), codec="libx264")
    events = [make_event(1, "polyp", 10, 10, 10, 2), make_event(2, "polyp", 50, 90, 57, 1)]
    page = open_procedure_page(events, 4, "#1? 50%.mp4", damage=[DamagedSpan(1, 1.5)])
    assert "1.00–1.50 s lost" in page.text_content("header")
    assert page.locator(".card strong").all_text_contents() == ["polyp #2", "polyp #1"]
    page.locator(".card").first.click()
    assert read_displayed_frame_number(page) == 57
    page.locator("rect").first.click()
    assert read_displayed_frame_number(page) == 10
    assert page.text_content(".card.chosen strong") == "polyp #1"
    lane = page.locator(".lane svg")
    lane.click(position={"x": lane.bounding_box()["width"] * 0.955, "y": 10})
    assert read_displayed_frame_number(page) == 95


def test_page_escapes_user_text(open_procedure_page):
    labels = ["</script><b>x", "<!--<script>", '"><i onclick=a()>', "All classes"]
    events = [make_event(n, label, n, n, n, 1) for n, label in enumerate(labels, start=1)]
    page = open_procedure_page(events, 1, "javascript:a()", "<b>name")
    assert page.locator("b, i").count() == 0
    assert page.text_content("h1") == "<b>name"
    assert page.locator(".card strong").all_text_contents() == [
        f"{label} #{n}" for n, label in enumerate(labels, start=1)
    ]
    page.select_option("#class", index=4)
    assert page.locator(".card strong").all_text_contents() == ["All classes #4"]
    page.wait_for_selector("#no-video")


def test_page_paginates_thousand_findings(open_procedure_page):
    events = [make_event(n, "polyp", 90 * n, 90 * n + 5, 90 * n, 1001 - n) for n in range(1, 1001)]
    page = open_procedure_page(events, 3700)
    assert page.locator("img").count() == 24
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    start_time = time.perf_counter()
    page.locator("rect").nth(499).dispatch_event("click")
    assert page.text_content(".card.chosen") == "polyp #5000:30:00.0–0:30:00.26 frames, peak 0.90"
    assert page.text_content("#position") == "481–504 of 1000"
    assert time.perf_counter() - start_time < 5


def test_page_shows_message_without_findings(open_procedure_page):
    assert open_procedure_page([], 10).text_content("#position") == "Nothing was found"
