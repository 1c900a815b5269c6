"""The set of frames that a track file annotates, and the parsing of its numbers."""

import zipfile

import pytest
from helpers import save_image
from recordings import make_numbered_frames, write_video

from enformer_mm.data.source import DataSource
from enformer_mm.data.tracks.tables import read_boxes_csv, read_mot
from enformer_mm.data.tracks.videos import annotated_videos, list_polyp_free_videos
from enformer_mm.errors import UserError

FRAME_COUNT = 60
HEADER = "frame,id,left,top,right,bottom\n"
VOC_OBJECT = (
    "<object><name>polyp</name><trackid>1</trackid><bndbox><xmin>10</xmin><ymin>20</ymin>"
    "<xmax>30</xmax><ymax>50</ymax></bndbox></object>"
)
FORMATS = ["csv", "mot", "voc", "cvat"]


@pytest.fixture(scope="module")
def video_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "a.mp4"
    return write_video(path, make_numbered_frames(FRAME_COUNT), codec="libx264").read_bytes()


@pytest.fixture
def directory(tmp_path, video_bytes):
    (tmp_path / "a.mp4").write_bytes(video_bytes)
    return tmp_path


def format_mot(frames):
    return "".join(f"{frame + 1},1,10,20,20,30,1,1,1.0\n" for frame in frames)


def write_track(directory, track_format, frames, label="polyp"):
    if track_format == "csv":
        rows = "".join(f"{frame},1,10,20,30,50\n" for frame in frames)
        (directory / "a.boxes.csv").write_text(HEADER + rows)
    elif track_format == "mot":
        (directory / "a.txt").write_text(format_mot(frames))
    elif track_format == "voc":
        (directory / "a_annotations").mkdir()
        for frame in frames:
            (directory / f"a_annotations/{frame}.xml").write_text(f"<a>{VOC_OBJECT}</a>")
    else:
        boxes = "".join(
            f'<box frame="{n}" outside="{int(n not in frames)}" xtl="10" ytl="20" xbr="30" '
            'ybr="50"/>'
            for n in sorted({*frames, *(frame + 1 for frame in frames)})
        )
        track = f'<track id="1" label="{label}">{boxes}</track>'
        (directory / "a.xml").write_text(f"<annotations>{track}</annotations>")


def load_tracks(directory):
    return annotated_videos(DataSource(str(directory)), ["polyp"])[0].tracks


def list_polyp_free_frames(tracks):
    frames_with_boxes = {box.frame for box in tracks.boxes}
    return [n for n in range(FRAME_COUNT) if n in tracks.frames and n not in frames_with_boxes]


@pytest.mark.parametrize("track_format", FORMATS)
@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        pytest.param(range(10, 41, 5), [*range(6), *range(45, 60)], id="regular"),
        pytest.param([10, 13, 21, 40], [*range(8), *range(43, 60)], id="irregular"),
        pytest.param([0, 30], range(31, 60), id="two keyframes"),
        pytest.param([0, 5, 10, 15, 40, 45, 50, 55], range(20, 36), id="sparse with a real gap"),
        pytest.param([*range(40), 45, 50], range(55, 60), id="dense, then sparse"),
        pytest.param([n for n in range(60) if n % 6 != 3], [], id="another frame rate"),
        pytest.param([*range(20), *range(25, 60)], range(20, 25), id="real gap"),
        pytest.param([*range(20), 22, *range(24, 60)], [20, 21, 23], id="brief return"),
    ],
)
def test_frames_between_keyframes_are_not_polyp_free(directory, track_format, frames, expected):
    write_track(directory, track_format, frames)
    tracks = load_tracks(directory)
    assert list_polyp_free_frames(tracks) == list(expected)
    assert all(frame in tracks.frames for frame in frames)


def test_frames_listed_as_empty_are_polyp_free(directory):
    rows = [f"{n},1,10,20,30,50\n" if n % 5 == 0 else f"{n},,,,,\n" for n in range(FRAME_COUNT)]
    (directory / "a.boxes.csv").write_text(HEADER + "".join(rows))
    assert len(list_polyp_free_frames(load_tracks(directory))) == 48


def test_sparse_track_is_ignored_in_frames_of_a_dense_track(directory):
    dense = "".join(f"{n},1,10,20,30,50\n" for n in range(5))
    (directory / "a.boxes.csv").write_text(HEADER + dense + "0,2,60,0,70,9\n4,2,80,0,90,9\n")
    tracks = load_tracks(directory)
    ignored = [(box.frame, box.edges[0]) for box in tracks.boxes if box.is_ignored]
    assert ignored == [(1, 65), (2, 70), (3, 75)]
    assert all(frame in tracks.frames for frame in range(5))


def test_annotation_gaps_in_real_clips_are_polyp_free(real_data_directory):
    tracks = load_tracks(real_data_directory / "clips")
    assert all(frame in tracks.frames for frame in range(206))
    assert len(tracks.boxes) == 135


def write_mot_export(directory, image_names, box_count, is_archive=False):
    if is_archive:
        with zipfile.ZipFile(directory / "a.zip", "w") as archive:
            archive.writestr("gt/gt.txt", format_mot(range(box_count)))
            for name in image_names:
                archive.writestr(f"img1/{name}", b"")
        return
    (directory / "a/gt").mkdir(parents=True)
    (directory / "a/gt/gt.txt").write_text(format_mot(range(box_count)))
    for name in image_names:
        save_image(directory / "a/img1" / name, make_numbered_frames(1)[0])


@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize("exported", [range(20, 26), range(0, 60, 10), range(7, 25, 3)])
def test_mot_frames_follow_cvat_image_names(directory, exported, is_archive):
    write_mot_export(directory, [f"frame_{n:06}.PNG" for n in exported], 4, is_archive)
    tracks = load_tracks(directory)
    assert [box.frame for box in tracks.boxes] == list(exported[:4])
    assert list_polyp_free_frames(tracks) == list(exported[4:])


def test_mot_sequence_preserves_frame_step(tmp_path):
    write_mot_export(tmp_path, [f"frame_{n:06}.png" for n in (10, 15, 20)], 3)
    (tmp_path / "a/seqinfo.ini").write_text("[Sequence]\nframeRate=10\n")
    (video,) = annotated_videos(DataSource(str(tmp_path)), ["polyp"])
    assert [box.frame for box in video.tracks.boxes] == [0, 5, 10]
    assert [frame.number for frame in video.open().read_frames()] == [0, 5, 10]


@pytest.mark.parametrize("names", [["frame_000009.png"], [f"{n:06}.jpg" for n in range(1, 5)]])
def test_mot_export_with_unknown_frames_is_rejected(directory, names):
    write_mot_export(directory, names, 4, is_archive=True)
    with pytest.raises(UserError, match="CVAT for video"):
        load_tracks(directory)


def load_negatives(directory, **options):
    return list_polyp_free_videos(DataSource("unused", negatives=str(directory), **options))


@pytest.mark.parametrize("track_format", FORMATS)
def test_negatives_with_tracks_are_rejected(directory, track_format):
    write_track(directory, track_format, range(3))
    with pytest.raises(UserError, match="Move it out of --negatives"):
        load_negatives(directory)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.xml",
            '<annotations><image id="0"><polygon points="1,1;5,1;3,4"/></image></annotations>',
        ),
        ("a.txt", "1,-1,10,20,20,30\n"),
        ("a.json", '{"annotations": [{"bbox": [1, 2, 3, 4]}]}'),
    ],
)
def test_negatives_with_untracked_shapes_are_rejected(directory, name, text):
    (directory / name).write_text(text)
    with pytest.raises(UserError, match="Move it out of --negatives"):
        load_negatives(directory)


def test_negatives_may_have_notes_and_other_labels(directory):
    (directory / "a.txt").write_text("Normal examination\n")
    (directory / "a.json").write_text('{"fps": 25}')
    write_track(directory, "cvat", [])
    assert len(load_negatives(directory)) == 1
    write_track(directory, "cvat", range(3), label="snare")
    assert len(load_negatives(directory, classes="polyp,background=snare")) == 1


@pytest.mark.parametrize(
    ("row", "frame", "edges"),
    [
        ("1,250;1;1,062;400;1,300;620", 1250, (1062, 400, 1300, 620)),
        ("12.500;1;1.062;400;1.300;620", 12500, (1062, 400, 1300, 620)),
        ("3;1;1,062.5;400;1,300;620", 3, (1062.5, 400, 1300, 620)),
        ("3;1;1.062,5;400;1.300;620", 3, (1062.5, 400, 1300, 620)),
        ("3;1;1\u00a0062;400;1'300;620", 3, (1062, 400, 1300, 620)),
        ("3.000;1;1.062;4.000;13.250;62.000", 3, (1.062, 4, 13.25, 62)),
        ("3;1;1,062;4;13,5;62", 3, (1.062, 4, 13.5, 62)),
    ],
)
def test_csv_reader_parses_thousands_and_decimal_separators(tmp_path, row, frame, edges):
    (path := tmp_path / "a.boxes.csv").write_text(HEADER.replace(",", ";") + row, "utf-8")
    (box,) = read_boxes_csv(path).boxes
    assert (box.frame, box.edges) == (frame, edges)


def test_unquoted_thousands_separator_is_rejected(tmp_path):
    (path := tmp_path / "a.boxes.csv").write_text(HEADER + "0,1,1,062,400,1300,620\n")
    with pytest.raises(UserError, match="thousands separator"):
        read_boxes_csv(path)


def test_mot_reader_parses_decimal_commas(tmp_path):
    (box,) = read_mot(tmp_path, b"1;1;10,5;20,5;20;30;1;1;1,0\n").boxes
    assert box.edges == (10.5, 20.5, 30.5, 50.5)
