"""Interlaced video, and files with several video streams."""

from itertools import islice

import av
import numpy as np
import pytest
from recordings import make_numbered_frames, make_tissue_image, write_video

from enformer_mm.errors import UserError
from enformer_mm.files.video.reading import VideoFile

SCENE = make_tissue_image(0)


def interlace_fields(shift):
    """Return an interlaced frame of `SCENE`, shifted horizontally by `shift` pixels.

    The bottom field is shifted 12 pixels further than the top field.
    """
    frame = np.roll(SCENE, shift, axis=1)
    frame[1::2] = np.roll(SCENE, shift + 12, axis=1)[1::2]
    return frame


def measure_combing(image):
    """Return the mean amplitude of the luma alternation between adjacent rows of `image`."""
    return np.abs(np.diff(image @ (0.299, 0.587, 0.114), n=2, axis=0)).mean() / 4


def decode_frames(path, start=0):
    with av.open(path) as container:
        for frame in islice(container.decode(video=0), start, None):
            yield frame.to_ndarray(format="rgb24")


@pytest.mark.parametrize("speed", [0, 24], ids=["frozen", "moving"])
@pytest.mark.parametrize("codec", ["ffv1", "libx264", "mjpeg"])
def test_video_file_removes_unflagged_combing(tmp_path, codec, speed):
    path = write_video(
        tmp_path / "a.mkv", [interlace_fields(speed * n) for n in range(5)], codec=codec
    )
    frames = list(VideoFile(path).read_frames())
    assert [(f.number, f.seconds) for f in frames] == [(n, n / 25) for n in range(5)]
    assert min(map(measure_combing, decode_frames(path))) > 4
    assert max(measure_combing(frame.image) for frame in frames) < 1.5
    assert np.abs(frames[0].image.astype(int) - SCENE).mean() < 7
    resumed = [frame.image for frame in VideoFile(path).read_frames(3)]
    assert np.array_equal(resumed, [frame.image for frame in frames[3:]])


def test_video_file_deinterlaces_flagged_video_with_little_combing(tmp_path):
    def set_interlaced(stream):
        stream.codec_context.options |= {"flags": "+ildct", "qp": "4"}

    image = np.full((96, 128, 3), 60, np.uint8)
    image[40:46:2, 60:62] = 200
    path = write_video(tmp_path / "a.mp4", [image] * 2, codec="libx264", prepare=set_interlaced)
    assert np.ptp(next(VideoFile(path).read_frames()).image[40:45, 60]) < 30


def test_video_file_preserves_progressive_frames(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (8, 96, 128, 3), np.uint8)
    images = [*make_numbered_frames(4), *noise]
    path = write_video(tmp_path / "a.mkv", images)
    assert np.array_equal([frame.image for frame in VideoFile(path).read_frames()], images)


@pytest.mark.parametrize("name", ["fluid", "splash", "valve", "water"])
def test_video_file_preserves_real_progressive_frames(real_data_directory, name):
    path = real_data_directory / f"clips-unlabelled/{name}.mp4"
    pairs = zip(VideoFile(path).read_frames(), decode_frames(path), strict=True)
    assert {np.array_equal(frame.image, expected) for frame, expected in pairs} == {True}


def test_video_file_deinterlaces_real_unflagged_video(real_data_directory):
    path = real_data_directory / "clips-unlabelled/interlaced.mp4"
    frames = VideoFile(path).read_frames()
    images = {frame.number: frame.image if frame.number == 15 else None for frame in frames}
    assert list(images) == list(range(181))
    assert measure_combing(images[15]) < measure_combing(next(decode_frames(path, 15))) / 5


def write_streams(path, *frame_lists):
    with av.open(path, "w") as container:
        streams = [
            container.add_stream("libx264", 25, width=f[0].shape[1], height=f[0].shape[0])
            for f in frame_lists
        ]
        for stream, images in zip(streams, frame_lists, strict=True):
            for frame in [*map(av.VideoFrame.from_ndarray, images), None]:
                container.mux(stream.encode(frame))
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_video_file_rejects_second_video_stream(tmp_path, name):
    path = write_streams(
        tmp_path / name, make_numbered_frames(4), [make_tissue_image(1, 64, 64)] * 4
    )
    with pytest.raises(UserError, match=r"2 video streams.*-map 0:0 -c copy .* -map 0:1 -c copy"):
        VideoFile(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_video_file_ignores_thumbnail_stream(tmp_path, name):
    path = write_streams(tmp_path / name, [make_tissue_image(1, 192, 256)], make_numbered_frames(4))
    assert [frame.image.shape for frame in VideoFile(path).read_frames()] == [(96, 128, 3)] * 4
