"""Video containers, damaged files, timestamps, orientation and capture devices."""

import shutil
import socket
import zipfile
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from helpers import make_noise_image, save_image
from PIL import Image
from recordings import decode_frame_number, make_numbered_frames, write_video

from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.inputs import find_inputs
from enformer_mm.files.video.reading import VideoFile
from enformer_mm.files.video.sources import CaptureDevice, format_damaged_spans
from enformer_mm.files.video.timestamps import FrameClock
from enformer_mm.files.video.writing import SegmentWriter, concatenate_segments

FRAMES = make_numbered_frames(60)


def corrupt_packets(path, first, last=None):
    """Overwrite 64 bytes of the video at `path`, starting at packet index `first`.

    If `last` is given, instead zero all bytes from packet `first` up to packet `last`.
    """
    with av.open(path) as file:
        positions = [packet.pos for packet in file.demux(video=0)]
    with path.open("r+b") as file:
        file.seek(positions[first])
        file.write(bytes(positions[last] - positions[first]) if last else b"\xff" * 64)


@pytest.mark.parametrize(
    ("name", "container", "codec", "start"),
    [
        ("a.m2ts", "mpegts", "libx264", 0),
        ("a.VOB", "vob", "mpeg2video", 0),
        ("a.mxf", "mxf", "mpeg2video", 0),
        ("a.flv", "flv", "libx264", 0),
        ("a.avi", "avi", "libx264", 0),
        ("a.h264", "h264", "libx264", 0),
        ("a.dat", "mpeg", "mpeg2video", 0),
        ("100%d", "mp4", "libx264", 0),
        ("a.ts", "mpegts", "libx264", 3600),
        ("a.mkv", "matroska", "libx264", 3600),
        ("a.mp4", "mp4", "libx264", 3600),
    ],
)
def test_video_file_starts_at_zero_in_every_container(tmp_path, name, container, codec, start):
    times = [1000 * start + 40 * number for number in range(30)]
    write_video(tmp_path / name, FRAMES[:30], times, codec, container)
    (source,) = find_inputs([tmp_path], ErrorCollector())
    assert source.is_video
    video = VideoFile(source.path)
    decoded = [
        (frame.number, frame.seconds, decode_frame_number(frame.image))
        for frame in video.read_frames()
    ]
    assert decoded == [(number, round(number * 0.04, 2), number) for number in range(30)]
    assert video.damage == []


def test_find_inputs_logs_skipped_files(tmp_path, caplog):
    video = write_video(tmp_path / "a.ts", FRAMES[:5], codec="libx264")
    save_image(tmp_path / "b.png", make_noise_image(0))
    (tmp_path / "notes.txt").write_text("FFmpeg would play this.\n" * 500)
    pages = [Image.fromarray(frame) for frame in FRAMES[:6]]
    pages[0].save(tmp_path / "report.pdf", save_all=True, append_images=pages[1:])
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        archive.write(video, "a.ts")
    for number in range(50):
        (tmp_path / f"{number}.json").write_text("{}")
    inputs = find_inputs([tmp_path], ErrorCollector())
    assert [(source.name, source.is_video) for source in inputs] == [("a", True), ("b", False)]
    (message,) = caplog.messages
    assert all(text in message for text in ("notes.txt", "report.pdf", "z.zip", "43 more"))


def test_video_file_loses_one_frame_per_corrupt_packet(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, codec="mjpeg")
    corrupt_packets(path, 10, 11)
    video = VideoFile(path)
    decoded = [(frame.number, decode_frame_number(frame.image)) for frame in video.read_frames()]
    assert decoded == [(number, number) for number in range(60) if number != 10]
    assert "0.40–0.44 s lost" in format_damaged_spans(video.damage)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.flv"])
def test_video_file_preserves_timestamps_after_damage(tmp_path, name):
    options = {"cluster_time_limit": "1"} if name == "a.mkv" else {}
    path = write_video(tmp_path / name, FRAMES, codec="libx264", **options)
    corrupt_packets(path, 22, 27)
    video = VideoFile(path)
    frames = list(video.read_frames())
    assert len(frames) >= 48
    for frame in frames[:20] + frames[-20:]:
        assert frame.number == decode_frame_number(frame.image) == round(frame.seconds * 25)
    lost_seconds = sum(end - start for start, end in video.damage)
    assert lost_seconds == pytest.approx(0.04 * (60 - len(frames)), abs=1e-6)
    assert all(0.7 < start <= end < 1.3 for start, end in video.damage)


def test_video_file_omits_frame_count_of_fragmented_mp4(tmp_path):
    video = VideoFile(
        write_video(tmp_path / "a.mp4", FRAMES, codec="libx264", movflags="frag_keyframe")
    )
    assert (video.frame_count, len(list(video.read_frames())), video.damage) == (None, 60, [])


def test_video_file_reports_no_damage_for_pause(tmp_path):
    video = VideoFile(write_video(tmp_path / "a.mkv", FRAMES[:4], [0, 40, 30_000, 30_010]))
    assert [(f.number, f.seconds) for f in video.read_frames()] == [
        (0, 0),
        (1, 0.04),
        (2, 30),
        (3, 30.01),
    ]
    assert video.damage == []


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.wmv", "wmv2", {}),
        ("a.mp4", "libx264", {"movflags": "empty_moov", "frag_duration": "1500000"}),
    ],
)
def test_video_file_reports_no_damage_for_container_headers(tmp_path, name, codec, options):
    times = [40 * number + 200 * (number >= 45) for number in range(60)]
    video = VideoFile(write_video(tmp_path / name, FRAMES, times, codec, **options))
    decoded = [(frame.number, decode_frame_number(frame.image)) for frame in video.read_frames()]
    assert (decoded, video.damage) == ([(number, number) for number in range(60)], [])


def test_video_file_accepts_non_utf8_title(tmp_path):
    def set_title(stream):
        stream.container.metadata["title"] = "Muller"

    path = write_video(tmp_path / "a.avi", FRAMES[:3], codec="mjpeg", prepare=set_title)
    path.write_bytes(path.read_bytes().replace(b"Muller", "Müller".encode("latin-1")))
    assert len(list(VideoFile(path).read_frames())) == 3


@pytest.mark.parametrize(
    "timestamps",
    [[7, 8, 9, 0, 1, 2], [0, 1, 2, 500, 501, 502], [0, 1, 9, 3, 4, 5], [5, 6, 0, 8, 9, 10]],
    ids=["reset", "spliced", "one too late", "one too early"],
)
def test_frame_clock_corrects_resets_and_outliers(timestamps):
    clock = FrameClock(1, timestamps[0], allows_discontinuities=True)
    numbers_and_times = [
        clock.assign_timestamp(*pair)
        for pair in zip(timestamps, [*timestamps[1:], None], strict=True)
    ]
    assert numbers_and_times == [(number, number) for number in range(6)]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation_count", range(4))
def test_video_file_applies_display_matrix_and_aspect_ratio(tmp_path, rotation_count, mirrored):
    def set_display_matrix(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        if not hasattr(stream, "set_display_rotation"):
            pytest.skip("this PyAV cannot write the tag")
        stream.set_display_rotation(90 * rotation_count, hflip=mirrored)

    video = VideoFile(
        write_video(tmp_path / "a.mp4", FRAMES[5:7], None, "libx264", prepare=set_display_matrix)
    )
    expected = np.rot90(FRAMES[5], rotation_count)[:, :: -1 if mirrored else 1]
    image = next(video.read_frames()).image
    assert np.abs(image.astype(int) - expected).mean() < 6
    writer = SegmentWriter(tmp_path / "segment", video)
    writer.write_frame(image, 0)
    writer.close()
    concatenate_segments([tmp_path / "segment"], tmp_path / "out.mp4", video)
    with av.open(tmp_path / "out.mp4") as file:
        aspect_ratio = file.streams.video[0].sample_aspect_ratio
    assert aspect_ratio == (Fraction(3, 4) if rotation_count % 2 else Fraction(4, 3))


def test_video_file_rejects_playlist_without_opening_entries(tmp_path):
    write_video(tmp_path / "other.ts", FRAMES[:5], codec="libx264")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for target in (address, "other.ts"):
            lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", "#EXTINF:1,", target, "#EXT-X-ENDLIST"]
            (tmp_path / "a.m3u8").write_text("\n".join(lines))
            shutil.copy(tmp_path / "a.m3u8", tmp_path / "b.mp4")
            (tmp_path / "c.mp4").write_text(f"ffconcat version 1.0\nfile {target}\n")
            for name in ("a.m3u8", "b.mp4", "c.mp4"):
                with pytest.raises(UserError, match="not a readable video"):
                    VideoFile(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_capture_device_yields_frames_until_disconnected(monkeypatch):
    class FakeVideoCapture:
        def __init__(self, number):
            self.pending_frames = [frame[..., ::-1] for frame in FRAMES[:3]] if number == 1 else []
            open_captures.append(self)

        def isOpened(self):  # noqa: N802
            return bool(self.pending_frames)

        def read(self):
            return (True, self.pending_frames.pop(0)) if self.pending_frames else (False, None)

        def release(self):
            open_captures.remove(self)

        get = set = lambda *_: 0

    open_captures = []
    monkeypatch.setattr(cv2, "VideoCapture", FakeVideoCapture)
    frames = CaptureDevice(1).read_frames()
    captured = [next(frames) for _ in range(3)]
    assert all((frame.image == FRAMES[frame.number]).all() for frame in captured)
    assert 0 == captured[0].seconds < captured[1].seconds < captured[2].seconds
    with pytest.raises(UserError, match="stopped after 3 frames"):
        next(frames)
    assert not open_captures
    with pytest.raises(UserError, match="device 2 cannot be opened"):
        CaptureDevice(2)
