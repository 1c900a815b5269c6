import shutil
import signal
import subprocess
import sys
import tracemalloc
from collections import defaultdict

import av
import cv2
import numpy as np
import pydicom
import pytest
from camera import simulate_camera
from helpers import (
    REPOSITORY_ROOT,
    get_cli_error,
    make_subprocess_environment,
    read_csv_rows,
    read_scores,
    run_cli,
    save_image,
    write_mask_dataset,
)
from recordings import make_tissue_image, write_video

import enformer_mm as em
from enformer_mm.data.annotations.geometry import compute_overlap
from enformer_mm.errors import UserError
from enformer_mm.files.images import encode_image, read_image
from enformer_mm.inference.video import procedure
from enformer_mm.tracking.events import Detection, EventLog, FindingSmoother

POLYP_FREE_FRAME = make_tissue_image(0)
LEFT_BOX, RIGHT_BOX = (16, 32, 40, 56), (80, 16, 104, 48)


def make_polyp_frame(*boxes):
    """Return a copy of `POLYP_FREE_FRAME` with a blue rectangle at each non-None box in `boxes`."""
    image = POLYP_FREE_FRAME.copy()
    for left, top, right, bottom in filter(None, boxes):
        image[top:bottom, left:right] = (150, 90, 255)
    return image


def write_blue_detector(path, task_type, classes, training_index=()):
    """Write to `path` an ONNX model that predicts positive where the blue channel exceeds 200."""
    import onnx

    from enformer_mm.data.training_index import TrainingImageIndex
    from enformer_mm.tasks.model_info import ModelInfo, get_task_type

    output_graph = {
        "segmentation": ("B, H, W", "probabilities = Identity(map)"),
        "classification": (
            "B, 2",
            """flat = Flatten(map) yes = ReduceMax<axes = [1]>(flat)
            one = Constant<value_float = 1.0>() no = Sub(one, yes)
            probabilities = Concat<axis = 1>(yes, no)""",
        ),
    }[task_type]
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        blue (uint8[B, H, W, 3] images) => (float[{}] probabilities) {{
            two = Constant<value_int = 2>() middle = Constant<value_float = 200.0>()
            values = Cast<to = 1>(images) blue = Gather<axis = 3>(values, two)
            logits = Sub(blue, middle) map = Sigmoid(logits) {} }}""".format(*output_graph)
    )
    task = get_task_type(task_type).from_settings(classes, {})
    onnx.helper.set_model_props(
        model, ModelInfo("blue", task, 64, training_index or TrainingImageIndex()).to_metadata()
    )
    onnx.save(model, path)
    return path


@pytest.fixture
def detector(tmp_path):
    return write_blue_detector(tmp_path / "seg.onnx", "segmentation", ["background", "polyp"])


@pytest.fixture
def classifier(tmp_path):
    return write_blue_detector(tmp_path / "cls.onnx", "classification", ["bleed", "normal"])


@pytest.fixture
def two_polyp_video(tmp_path):
    """Write a video with two polyps, and return its path.

    The left polyp is in frames 5 to 29, and the right polyp in frames 12, 16, 20 and 24.
    """
    frames = [
        make_polyp_frame(
            LEFT_BOX if 5 <= n < 30 else None, RIGHT_BOX if n in (12, 16, 20, 24) else None
        )
        for n in range(35)
    ]
    return write_video(tmp_path / "in/a.mkv", frames)


def read_video_outputs(output_directory):
    return {
        str(path.relative_to(output_directory)): path.read_bytes()
        for path in output_directory.glob("videos/*")
    }


def test_predict_reports_one_event_per_polyp(tmp_path, detector, two_polyp_video):
    run_cli("predict", detector, two_polyp_video, "--out", tmp_path / "out")
    assert (tmp_path / "out/videos/a.events.csv").read_text().splitlines() == [
        "finding,first_seen,last_seen,peak_confidence,id,frames,best_frame,rank",
        "polyp,0.2,1.16,1.0,1,25,5,1",
        "polyp,0.48,0.96,1.0,2,4,12,2",
    ]
    lines = (tmp_path / "out/videos/a.detections.csv").read_text().splitlines()
    assert lines[0] == "frame,seconds,id,class,confidence,area,left,top,right,bottom"
    assert len(lines) == 1 + 25 + 4
    assert "12,0.48,2,polyp,1.0,768,80,16,104,48" in lines
    streamed_lines = [
        ",".join(
            map(
                str,
                (
                    prediction.frame,
                    prediction.seconds,
                    polyp.id,
                    polyp.label,
                    polyp.confidence,
                    polyp.area,
                    *polyp.box,
                ),
            )
        )
        for prediction in em.Predictor(detector).video(two_polyp_video)
        for polyp in prediction.polyps
    ]
    assert streamed_lines == lines[1:]
    assert not (tmp_path / "out/.enformer-unfinished").exists()


def test_predict_keeps_short_confident_event(tmp_path, classifier):
    write_video(
        tmp_path / "a.mkv",
        [make_polyp_frame(LEFT_BOX if n in (20, 21) else None) for n in range(40)],
    )
    result = em.predict(classifier, tmp_path / "a.mkv", out=tmp_path / "out")
    events = [
        (event.finding, event.first_seen, event.last_seen, event.frames)
        for event in result.videos["a"].events
    ]
    assert events == [("normal", 0, 1.56, 38), ("bleed", 0.8, 0.84, 2)]
    findings = [row["finding"] for row in read_csv_rows(tmp_path / "out/videos/a.frames.csv")]
    assert findings == ["normal"] * 20 + ["bleed"] * 2 + ["normal"] * 18


def test_smoother_drops_isolated_low_confidence_frames_and_fills_gaps():
    smoother, confidences = FindingSmoother(window=5), {".": 0, "x": 0.6, "X": 0.9}
    labels = [
        smoother.add_frame(second, None if symbol == "." else "x", confidences[symbol]) or "."
        for second, symbol in enumerate("...x.....X.....xxxx.xx.....")
    ]
    assert "".join(labels) == ".........x.......xxxxxx...."


def test_event_log_drops_only_short_low_confidence_tracks():
    log = EventLog()
    tracks = {1: (0.6, 3, 5), 2: (0.6, 4, 5), 3: (0.9, 1, 5), 4: (0.6, 1, 0)}  # 4 is a class.
    for track_id, (confidence, frame_count, area) in tracks.items():
        for frame in [*range(frame_count), frame_count - 1]:  # The last frame has two components.
            log.add_detection(Detection(frame, frame / 25, track_id, "a", confidence, area))
    assert [(event.id, event.frames, event.rank) for event in log.list_events(3.75)] == [
        (2, 4, 1),
        (3, 1, 2),
        (4, 1, 3),
    ]
    assert len(log.list_events(0)) == 4


def test_event_log_assigns_majority_class():
    log = EventLog()
    for frame, (label, confidence) in enumerate([("a", 0.6), ("b", 0.9), ("a", 0.6)]):
        log.add_detection(Detection(frame, frame / 10, 1, label, confidence, 5))
    (event,) = log.list_events()
    assert (event.finding, event.best_frame, event.peak_confidence) == ("a", 1, 0.9)


def test_overlay_handles_odd_size_and_variable_frame_rate(tmp_path, detector, monkeypatch):
    monkeypatch.setattr(procedure, "SEGMENT_FRAME_COUNT", 4)
    timestamps_ms = [0, 40, 50, 300, 333, 900]
    write_video(tmp_path / "a.mkv", [make_polyp_frame(LEFT_BOX)[:95, :127]] * 6, timestamps_ms)
    run_cli("predict", detector, tmp_path / "a.mkv", "--out", tmp_path / "out")
    rows = read_csv_rows(tmp_path / "out/videos/a.frames.csv")
    assert [float(row["seconds"]) for row in rows] == [
        timestamp / 1000 for timestamp in timestamps_ms
    ]
    with av.open(str(tmp_path / "out/videos/a.mp4")) as file:
        frames = list(file.decode(video=0))
    assert [round(frame.time * 1000) for frame in frames] == timestamps_ms
    assert (frames[0].width, frames[0].height, frames[0].format.name) == (128, 96, "yuv420p")
    difference = np.abs(
        frames[5].to_ndarray(format="rgb24").astype(int) - make_polyp_frame(LEFT_BOX)
    )
    assert np.median(difference) < 4
    assert difference[40:50, 16].mean() > 30  # The outline.


@pytest.mark.parametrize("overlay", ["--overlay", "--no-overlay"])
def test_procedure_page_plays_video(tmp_path, detector, browser_page, overlay):
    write_video(
        tmp_path / "a #1.mp4",
        [POLYP_FREE_FRAME] * 5 + [make_polyp_frame(LEFT_BOX)] * 5,
        codec="libx264",
    )
    run_cli("predict", detector, tmp_path / "a #1.mp4", "--out", tmp_path / "out", overlay)
    assert (tmp_path / "out/videos/a #1.mp4").exists() == (overlay == "--overlay")
    browser_page.goto((tmp_path / "out/videos/a #1.html").as_uri())
    browser_page.locator(".card").first.click()
    assert browser_page.evaluate("video.currentTime") >= 0.2
    browser_page.evaluate("video.play()")
    browser_page.wait_for_function("video.ended")
    assert browser_page.evaluate("[video.videoWidth, video.duration]") == [128, 0.4]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "ffv1", {}),
        ("a.avi", "mpeg4", {}),
        ("a.mp4", "mpeg4", {"movflags": "faststart"}),
        ("b.mp4", "mpeg4", {}),
    ],
)
def test_predict_reports_truncated_video(tmp_path, classifier, name, codec, options):
    images = [np.roll(POLYP_FREE_FRAME, 7 * i, axis=1) for i in range(50)]
    path = write_video(tmp_path / name, images, codec=codec, **options)
    run_cli("predict", classifier, path, "--out", tmp_path / "whole")
    assert len(read_csv_rows(tmp_path / f"whole/videos/{path.stem}.frames.csv")) == 50
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    message = get_cli_error("predict", classifier, path, "--out", tmp_path / "cut")
    assert name in message
    if name != "b.mp4":  # Its index was at the end.
        assert "–2.00 s lost" in message
        assert 10 < len(read_csv_rows(tmp_path / "cut/videos/a.frames.csv")) < 50


def test_predict_keeps_user_videos(tmp_path, detector, two_polyp_video):
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos/a.mp4").write_text("mine")
    assert "your own files" in get_cli_error(
        "predict", detector, two_polyp_video, "--out", tmp_path
    )
    assert (tmp_path / "videos/a.mp4").read_text() == "mine"


@pytest.mark.parametrize("encoding", ["frames", "jpeg", "h264"])
def test_predict_reads_dicom_video_without_leaking_patient_name(tmp_path, detector, encoding):
    frames = [make_polyp_frame(LEFT_BOX if n >= 4 else None) for n in range(10)]
    dicom_dataset = pydicom.Dataset()
    dicom_dataset.file_meta, dicom_dataset.PatientName = pydicom.FileMetaDataset(), "Doe^Jane"
    dicom_dataset.SOPClassUID, dicom_dataset.FrameTime = pydicom.uid.VideoEndoscopicImageStorage, 40
    dicom_dataset.set_pixel_data(np.stack(frames), "RGB", 8)
    if encoding == "jpeg":
        encoded_frames = [encode_image(frame, ".jpg") for frame in frames]
        encoded_frames[0] = encoded_frames[2] = bytes(100)
        dicom_dataset.PhotometricInterpretation = "YBR_FULL_422"
        dicom_dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        dicom_dataset.PixelData = pydicom.encaps.encapsulate(encoded_frames)
    elif encoding == "h264":
        stream = write_video(tmp_path / "a.mp4", frames, codec="libx264").read_bytes()
        dicom_dataset.file_meta.TransferSyntaxUID = pydicom.uid.MPEG4HP41
        dicom_dataset.PixelData = pydicom.encaps.encapsulate([stream], 7, has_bot=False)
    (tmp_path / "in").mkdir()
    dicom_dataset.save_as(tmp_path / "in/1.2.840.55", enforce_file_format=True)
    command = "predict", detector, tmp_path / "in", "--out", tmp_path / "out"
    assert (
        "0.08–0.12 s lost" in get_cli_error(*command)
        if encoding == "jpeg"
        else not run_cli(*command)
    )
    (event,) = read_csv_rows(tmp_path / "out/videos/1.2.840.55.events.csv")
    assert (event["first_seen"], event["last_seen"], event["frames"]) == ("0.16", "0.36", "6")
    assert not any(
        b"Doe^Jane" in contents for contents in read_video_outputs(tmp_path / "out").values()
    )


KILLED_JOB_SCRIPT = """
import os, signal, sys
import enformer_mm.version
enformer_mm.version.__version__ = "0.0.1"  # A journal must remain valid after an upgrade.
import enformer_mm as em
from enformer_mm.inference.video import procedure
from enformer_mm.inference.video.result_writer import VideoResultWriter
procedure.SEGMENT_FRAME_COUNT, indices = 10, iter(range(99))
write_frame = VideoResultWriter._write_frame
def write_frame_or_kill(*arguments):
    if next(indices) == 35 + 27:
        [file.flush() for file in arguments[-1].values()]
        os.kill(os.getpid(), signal.SIGKILL)
    write_frame(*arguments)
VideoResultWriter._write_frame = write_frame_or_kill
em.predict(sys.argv[1], sys.argv[2], out=sys.argv[3])
"""


def test_killed_job_resumes_with_identical_outputs(
    tmp_path, detector, two_polyp_video, monkeypatch
):
    shutil.copy(two_polyp_video, tmp_path / "in/b.mkv")
    command = [sys.executable, "-c", KILLED_JOB_SCRIPT, detector, tmp_path / "in", tmp_path / "out"]
    assert (
        subprocess.run(command, env=make_subprocess_environment(), cwd=REPOSITORY_ROOT).returncode
        == -signal.SIGKILL
    )
    assert not list(tmp_path.glob("out/videos/b.*"))
    shutil.copytree(tmp_path / "out", tmp_path / "other")
    frames, predict = [], em.Predictor._predict_images

    def count_frames(self, images, *arguments):
        frames.extend(images)
        return predict(self, images, *arguments)

    monkeypatch.setattr(procedure, "SEGMENT_FRAME_COUNT", 10)
    monkeypatch.setattr(em.Predictor, "_predict_images", count_frames)
    resumed = em.predict(detector, tmp_path / "in", out=tmp_path / "out")
    assert len(frames) == 15
    uninterrupted = em.predict(detector, tmp_path / "in", out=tmp_path / "whole")
    assert read_video_outputs(tmp_path / "out") == read_video_outputs(tmp_path / "whole")
    assert resumed.videos["a"].events == uninterrupted.videos["a"].events
    frames.clear()
    shutil.rmtree(tmp_path / "other/videos")  # Only the journal of the other threshold remains.
    em.predict(detector, tmp_path / "in", out=tmp_path / "other", threshold=0.6)
    assert len(frames) == 70


def test_peak_memory_is_independent_of_frame_count(tmp_path, detector, monkeypatch):
    # Hashing allocates a 64 MiB read buffer, which would hide any growth.
    monkeypatch.setattr(procedure, "hash_input", str)
    monkeypatch.setattr(procedure, "SEGMENT_FRAME_COUNT", 10)
    peak_bytes = []
    for frame_count in (2, 20, 160):  # The first run performs the lazy imports.
        path = write_video(
            tmp_path / f"{frame_count}.avi",
            [make_polyp_frame(LEFT_BOX)] * frame_count,
            codec="mpeg4",
        )
        tracemalloc.start()
        assert (
            em.predict(detector, path, out=tmp_path / "out").videos[f"{frame_count}"].frames
            == frame_count
        )
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.5 * peak_bytes[1]


def test_capture_device_is_not_prefetched(detector, monkeypatch):
    class FakeCapture:
        reads = 0
        isOpened = release = get = set = lambda *_: 1  # noqa: N815

        def read(self):
            FakeCapture.reads += 1
            return True, make_polyp_frame(LEFT_BOX)[..., ::-1]

    monkeypatch.setattr(cv2, "VideoCapture", lambda _: FakeCapture())
    results = em.Predictor(detector, batch_size=8).video(0)
    for count, result in zip((1, 2, 3), results, strict=False):
        assert (FakeCapture.reads, result.polyps[0].id, result.polyps[0].box) == (
            count,
            1,
            LEFT_BOX,
        )


@pytest.mark.parametrize("source", ["missing.mp4", ".", None, -1])
def test_predictor_rejects_invalid_video_source_eagerly(detector, source):
    with pytest.raises(UserError):
        em.Predictor(detector).video(source)


@pytest.mark.parametrize("smooth", ["-1", "nan"])
def test_predict_rejects_invalid_smoothing_window(tmp_path, detector, two_polyp_video, smooth):
    assert "seconds" in get_cli_error(
        "predict", detector, two_polyp_video, "--out", tmp_path / "out", "--smooth", smooth
    )


def test_trained_model_tracks_moving_polyp(tmp_path, seg_run, synthetic_polyp_dataset):
    image, mask = (
        read_image(synthetic_polyp_dataset / "images/000.png"),
        read_image(synthetic_polyp_dataset / "masks/000.png"),
    )
    poses = [(0.1 * np.sin(n / 3), 0, n, 1) for n in range(20)]
    frames = simulate_camera(
        image, (mask[..., 0] > 0).view(np.uint8), poses, size=image.shape[1::-1]
    )
    write_video(tmp_path / "a.mkv", [frame for frame, _ in frames])
    events = em.predict(seg_run, tmp_path / "a.mkv", out=tmp_path / "out").videos["a"].events
    assert next(event for event in events if event.rank == 1).frames >= 18


def test_shipped_model_tracks_real_polyp(tmp_path, real_data_directory):
    em.predict(
        "polyp-v1",
        real_data_directory / "clip/two_polyps.mp4",
        out=tmp_path,
        device="cpu",
        overlay=False,
    )

    def parse_box(row):
        return [float(row[column]) for column in ("left", "top", "right", "bottom")]

    rows = read_csv_rows(real_data_directory / "clip/two_polyps.boxes.csv")
    annotated_boxes, frames_by_track = (
        {row["frame"]: parse_box(row) for row in rows if row["id"] == "1"},
        defaultdict(set),
    )
    for row in read_csv_rows(tmp_path / "videos/two_polyps.detections.csv"):
        if compute_overlap(parse_box(row), annotated_boxes[row["frame"]], of_smaller=True) >= 0.5:
            frames_by_track[row["id"]].add(row["frame"])
    assert max(map(len, frames_by_track.values())) >= 42
    assert len(read_csv_rows(tmp_path / "videos/two_polyps.events.csv")) <= 3


def write_box_annotations(video):
    """Write boxes for `video`: `LEFT_BOX` in frames 3 to 29, and an undetected box in 0 to 2."""
    rows = [(n, 1, *LEFT_BOX) for n in range(3, 30)] + [(n, 2, 50, 70, 60, 80) for n in (0, 1, 2)]
    lines = ["frame,id,left,top,right,bottom", *(",".join(map(str, row)) for row in rows)]
    video.with_suffix(".boxes.csv").write_text("\n".join(lines))


def test_video_evaluation_reports_expected_scores(
    tmp_path, detector, two_polyp_video, browser_page, capsys
):
    write_box_annotations(two_polyp_video)
    write_video(
        tmp_path / "clean/<b>x.mkv",
        [make_polyp_frame(LEFT_BOX if n == 3 else None) for n in range(25)],
    )
    write_video(tmp_path / "clean/y.mkv", [POLYP_FREE_FRAME] * 50)
    options = "--data", tmp_path / "in", "--negatives", tmp_path / "clean"
    run_cli("test", detector, *options, "--out", tmp_path / "out")
    sets = read_scores(tmp_path / "out")["sets"]
    expected = {
        "polyp_sensitivity": 1 / 2,
        "frame_sensitivity": 25 / 30,
        "box_precision": 25 / 29,
        "seconds_to_detection": 0.08,
        "false_alarms_per_minute": 60 / 1.4,
    }
    assert {key: sets["in"][key] for key in expected} == pytest.approx(expected)
    assert sets["polyp-free"]["false_alarms_per_minute"] == pytest.approx(20)
    low, high = sets["polyp-free"]["intervals"]["false_alarms_per_minute"]
    assert low == 0
    assert high > 5.57 / (3 / 60)  # The exact Poisson limit for one alarm in three seconds.
    assert "polyp_sensitivity" not in sets["polyp-free"]
    assert "42.857" in capsys.readouterr().out
    assert [row["frames_found"] for row in read_csv_rows(tmp_path / "out/per_polyp.csv")] == [
        "0",
        "25",
    ]
    browser_page.goto((tmp_path / "out/report.html").as_uri())
    assert browser_page.locator("b").count() == 0
    assert browser_page.get_by_text("missed").count() == 1
    run_cli("compare", tmp_path / "out", "--out", tmp_path / "c")
    assert float(read_csv_rows(tmp_path / "c/scores.csv")[0]["polyp_sensitivity"]) == 1 / 2


@pytest.mark.parametrize("with_images", [False, True])
def test_evaluation_scores_negative_videos_with_images(tmp_path, detector, with_images):
    write_video(tmp_path / "clean/a.mkv", [make_polyp_frame(LEFT_BOX)] * 25)
    if with_images:
        save_image(tmp_path / "clean/b.png", POLYP_FREE_FRAME)
    data = write_mask_dataset(tmp_path / "set", "abc")
    result = em.test(detector, data=data, negatives=tmp_path / "clean", out=tmp_path / "out")
    sets = read_scores(tmp_path / "out")["sets"]
    assert (
        list(sets) == list(result.sets) == ["set", "polyp-free", "polyp-free videos"][: len(sets)]
    )
    assert list(sets.values())[1 + with_images]["false_alarms_per_minute"] == pytest.approx(60)
    run_cli("compare", tmp_path / "out", "--out", tmp_path / "compared")


def test_evaluation_excludes_video_with_training_frame(tmp_path, two_polyp_video):
    from enformer_mm.data.source import DataSource
    from enformer_mm.data.table import read_table
    from enformer_mm.data.training_index import TrainingImageIndex

    write_mask_dataset(tmp_path / "set", "ab")
    save_image(
        tmp_path / "set/images/a.png", cv2.resize(make_polyp_frame(LEFT_BOX, RIGHT_BOX), (256, 192))
    )
    save_image(
        tmp_path / "set/masks/a.png", np.pad(np.full((10, 10), 255, np.uint8), ((91,), (123,)))
    )
    save_image(tmp_path / "set/images/blank.png", 0 * POLYP_FREE_FRAME)
    save_image(tmp_path / "set/masks/blank.png", 0 * POLYP_FREE_FRAME[..., 0])
    training_index = TrainingImageIndex.from_samples(
        read_table(DataSource(str(tmp_path / "set"))).samples
    )
    model = write_blue_detector(
        tmp_path / "m.onnx", "segmentation", ["background", "polyp"], training_index
    )
    write_box_annotations(two_polyp_video)
    with pytest.raises(UserError, match="inflated"):
        em.test(model, data=tmp_path / "in", out=tmp_path / "out")
    write_box_annotations(
        write_video(tmp_path / "in/b.mkv", [0 * POLYP_FREE_FRAME] + [make_tissue_image(1)] * 30)
    )
    result = em.test(model, data=tmp_path / "in", out=tmp_path / "out")
    assert result.sets["in"]["videos"] == 1
    assert "Left out a:" in repr(result)
