"""Special files, Git LFS pointers, and images that a format cannot hold."""

import os

import numpy as np
import pytest
from helpers import make_noise_image, save_image, write_mask_dataset
from recordings import make_numbered_frames, write_video

from enformer_mm.data.source import DataSource
from enformer_mm.data.tracks.videos import annotated_videos
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.images import encode_image, read_image
from enformer_mm.files.inputs import find_inputs, open_video
from enformer_mm.files.text import read_json
from enformer_mm.jobs.check import check


def write_lfs_pointer(path):
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")


INVALID_FILES = pytest.mark.parametrize(
    ("create_file", "message"), [(os.mkfifo, "named pipe"), (write_lfs_pointer, "git lfs pull")]
)


@INVALID_FILES
@pytest.mark.parametrize(
    ("name", "read_file"),
    [
        ("a.png", read_image),
        ("a.dcm", read_image),
        ("IM0001", read_image),
        ("a.mp4", open_video),
        ("a.json", read_json),
    ],
)
def test_readers_report_pipe_or_lfs_pointer(tmp_path, create_file, message, name, read_file):
    create_file(tmp_path / name)
    with pytest.raises(UserError, match=message):
        read_file(tmp_path / name)


@INVALID_FILES
@pytest.mark.parametrize("name", ["a.boxes.csv", "a.txt", "a.zip", "a_annotations/0.xml"])
def test_track_readers_report_pipe_or_lfs_pointer(tmp_path, create_file, message, name):
    write_video(tmp_path / "a.mkv", make_numbered_frames(2))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    create_file(tmp_path / name)
    with pytest.raises(UserError, match=message):
        annotated_videos(DataSource(str(tmp_path)), ["polyp"])


def test_find_inputs_excludes_special_files(tmp_path):
    save_image(tmp_path / "a.png", make_noise_image(0))
    for name in ("b.png", "c.mp4", "pipe"):
        os.mkfifo(tmp_path / name)
    inputs = find_inputs([tmp_path], errors := ErrorCollector())
    assert [source.name for source in inputs] == ["a"]
    assert len(errors.messages) == 2


def test_check_ignores_unrelated_pipe(tmp_path):
    write_mask_dataset(tmp_path, "abc")
    os.mkfifo(tmp_path / "pipe")
    os.mkfifo(tmp_path / "images/pipe")
    assert len(check(tmp_path).table.samples) == 3


def test_encode_image_rejects_width_beyond_jpeg_limit():
    with pytest.raises(UserError, match="70000×2 is too large"):
        encode_image(np.zeros((2, 70_000, 3), np.uint8), ".jpg")
