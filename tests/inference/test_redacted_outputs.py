"""Tests that outputs redact the side panel, whose text is the only magenta in the input."""

import base64
import json
import re

import av
import cv2
import numpy as np
import pytest
from helpers import save_image
from recordings import write_video

import enformer_mm as em
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.inference.video import procedure, result_writer

TISSUE, MASK = generate_frame(np.random.default_rng(0))
PANEL_WIDTH = 300 - TISSUE.shape[1]


def make_frame():
    panel = np.full((len(TISSUE), PANEL_WIDTH, 3), (50, 50, 90), np.uint8)
    for row in (30, 60, 90):
        cv2.putText(panel, "ROE 1950", (4, row), 0, 0.7, (255, 0, 255), 2)
    return np.hstack([panel, TISSUE])


def has_magenta_text(image):
    return bool((image[..., ::2].min(axis=2) > image[..., 1] + 100.0).sum() > 30)


def read_embedded_images(path):
    encoded = re.findall(r"base64,([\w+/=]+)", path.read_text())
    return [cv2.imdecode(np.frombuffer(base64.b64decode(text), np.uint8), 1) for text in encoded]


def detect_text_in_video_outputs(output_directory):
    """Return one bool per image in `output_directory`: whether it contains magenta text.

    The images are the overlay video's frames, followed by the page's single thumbnail.
    """
    with av.open(str(output_directory / "videos/a.mp4")) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    assert np.median(np.abs(frames[0].astype(int) - make_frame())[:, PANEL_WIDTH:]) < 4
    (thumbnail,) = read_embedded_images(output_directory / "videos/a.html")
    return [has_magenta_text(image) for image in (*frames, thumbnail)]


@pytest.mark.parametrize("redact", [True, False])
def test_predict_redacts_unless_disabled(tmp_path, redact):
    write_video(tmp_path / "in/a.mkv", [make_frame()] * 3)
    save_image(tmp_path / "in/b.png", make_frame())
    options = {} if redact else {"redact": False}
    em.predict("polyp-v1", tmp_path / "in", out=tmp_path / "out", **options)
    assert detect_text_in_video_outputs(tmp_path / "out") == [not redact] * 4
    assert has_magenta_text(cv2.imread(str(tmp_path / "out/overlays/b.jpg"))) != redact


def test_report_redacts_embedded_images(tmp_path):
    save_image(tmp_path / "data/images/a.png", make_frame())
    save_image(tmp_path / "data/masks/a.png", np.pad(MASK, ((0, 0), (PANEL_WIDTH, 0))))
    em.test("polyp-v1", data=tmp_path / "data", out=tmp_path / "out")
    assert list(map(has_magenta_text, read_embedded_images(tmp_path / "out/report.html"))) == [
        False
    ]


def test_resumed_job_redacts_unredacted_journal(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mkv", [make_frame()] * 5)
    add_segment = result_writer.VideoResultWriter.add_segment

    def add_unredacted_segment(self, *arguments):
        self._redact = False
        add_segment(self, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(procedure, "SEGMENT_FRAME_COUNT", 3)
        patch.setattr(result_writer.VideoResultWriter, "add_segment", add_unredacted_segment)
        with pytest.raises(KeyboardInterrupt):
            em.predict("polyp-v1", path, out=tmp_path / "out")
    (record_path,) = tmp_path.rglob("note.json")
    record = json.loads(record_path.read_text())
    del record["state"]["unredacted"]
    record_path.write_text(json.dumps(record))
    em.predict("polyp-v1", path, out=tmp_path / "out")
    assert detect_text_in_video_outputs(tmp_path / "out") == [False] * 6
