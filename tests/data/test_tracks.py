"""Discovery, parsing and validation of box tracks in each supported format."""

import zipfile

import pytest
from helpers import save_image, write_mask_dataset
from recordings import make_numbered_frames, write_video

from enformer_mm.data.source import DataSource
from enformer_mm.data.tracks.videos import annotated_videos, list_polyp_free_videos
from enformer_mm.errors import UserError

FRAMES = make_numbered_frames(5)
EXPECTED = [(1, "7", (10, 20, 30, 50)), (2, "7", (12, 20, 32.5, 50)), (2, "8", (60, 5, 70, 15))]
BOXES_CSV = "frame,id,left,top,right,bottom\n1,7,10,20,30,50\n2,7,12,20,32.5,50\n2,8,60,5,70,15\n"
MOT = "2,7,10,20,20,30,1,1,1.0\n3,7,12,20,20.5,30,1,1,1.0\n3,8,60,5,10,10,1,1,1.0\n"
CVAT = """<?xml version="1.0" encoding="utf-8"?>
<annotations><version>1.1</version>
<meta><task><start_frame>0</start_frame><stop_frame>4</stop_frame><frame_filter></frame_filter>
<original_size><width>128</width><height>96</height></original_size></task></meta>
<track id="7" label="Polyp">
  <box frame="1" outside="0" xtl="10" ytl="20" xbr="30" ybr="50"/>
  <box frame="2" outside="0" xtl="12" ytl="20" xbr="32.5" ybr="50"/>
  <box frame="3" outside="1" xtl="12" ytl="20" xbr="32.5" ybr="50"/></track>
<track id="8" label="Polyp"><polygon frame="2" outside="0" points="60,9;65,5;70,15"/></track>
</annotations>"""


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def read_videos(directory, **options):
    return annotated_videos(DataSource(str(directory), **options), ["polyp"])


def list_boxes(video):
    return sorted(box[:3] for box in video.tracks.boxes if not box.is_ignored)


def write_voc(directory, first=0):
    for frame in range(5):
        objects = "".join(
            "<object><name>lesion</name><unique_id>{}</unique_id><box_id>1</box_id><bndbox>"
            "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>".format(
                name, *edges
            )
            for box_frame, name, edges in EXPECTED
            if box_frame == frame
        )
        size = "<size><width>128</width><height>96</height></size>"
        text = f"<annotation><source><database>cosmoimd</database></source>{size}{objects}"
        write_text(directory / f"001-002_{frame + first}.xml", text + "</annotation>")


@pytest.fixture
def video_directory(tmp_path):
    write_video(tmp_path / "a.mp4", FRAMES, codec="libx264")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.boxes.csv", BOXES_CSV),
        (
            "A.Boxes.CSV",
            "\ufeff" + BOXES_CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        ),
        ("a.boxes.csv", BOXES_CSV.title().replace(",", ", ") + "4,,,,,\n,,,,,\n\n"),
        ("a.txt", MOT),
        ("a.txt", MOT.replace("1,1,1.0", "1,-1,-1,-1").replace(",", " ")),
        ("a/gt/gt.txt", MOT + "1,9,0,0,5,5,0,2,1.0\n"),
        ("gt/gt.txt", MOT),
        ("a.xml", CVAT),
        ("a.mp4.xml", CVAT),
        ("a/annotations.xml", CVAT),
    ],
)
def test_all_formats_yield_equal_boxes(video_directory, name, text):
    write_text(video_directory / name, text)
    (video,) = read_videos(video_directory)
    assert (video.name, list_boxes(video)) == ("a", EXPECTED)
    assert list_boxes(read_videos(video_directory / "a.mp4")[0]) == EXPECTED


@pytest.mark.parametrize(("name", "text"), [("annotations.xml", CVAT), ("gt/gt.txt", MOT)])
def test_reader_opens_zipped_export(video_directory, name, text):
    with zipfile.ZipFile(video_directory / "a.zip", "w") as archive:
        archive.writestr(name, text)
    assert list_boxes(read_videos(video_directory)[0]) == EXPECTED


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("first", [0, 1])
def test_reader_finds_voc_beside_video(tmp_path, name, first):
    write_video(tmp_path / name, FRAMES, codec="libx264")
    write_voc(tmp_path / "a_annotations", first)
    assert list_boxes(read_videos(tmp_path)[0]) == EXPECTED


def test_single_video_ignores_sibling_files(video_directory):
    write_text(video_directory / "a.xml", CVAT)
    write_video(video_directory / "a.mkv", FRAMES)
    with pytest.raises(UserError, match=r"fits both a\.mkv and a\.mp4"):
        read_videos(video_directory)
    (video_directory / "other").mkdir()
    (video_directory / "other/gone").symlink_to(video_directory / "nowhere")
    assert list_boxes(read_videos(video_directory / "a.mp4")[0]) == EXPECTED


def test_reader_opens_real_colon_layout(tmp_path, caplog):
    for number, frame in enumerate(FRAMES):
        save_image(tmp_path / f"001-002_frames/001-002_{number}.jpg", frame)
    write_voc(tmp_path / "001-002_annotations")
    write_voc(tmp_path / "001-003_annotations")
    with pytest.raises(UserError, match=r"video_info\.csv"):
        read_videos(tmp_path)
    write_text(
        tmp_path / "video_info.csv", "unique_video_name,age,fps\n001-001,1,25\n001-002,1,50.0\n"
    )
    (video,) = read_videos(tmp_path)
    assert (video.name, list_boxes(video)) == ("001-002", EXPECTED)
    assert [frame.seconds for frame in video.open().read_frames()] == [0, 0.02, 0.04, 0.06, 0.08]
    assert "not using 001-003_annotations," in caplog.text


def test_reader_opens_mot_sequence(tmp_path):
    for number, frame in enumerate(FRAMES, start=1):
        save_image(tmp_path / f"seq/img1/{number:06}.png", frame)
    write_text(tmp_path / "seq/gt/gt.txt", MOT)
    write_text(tmp_path / "seq/seqinfo.ini", "[Sequence]\nimDir=img1\nframeRate=10\n")
    (video,) = read_videos(tmp_path)
    assert list_boxes(video) == EXPECTED
    assert [(f.number, f.seconds) for f in video.open().read_frames()][:2] == [(0, 0), (1, 0.1)]


def test_cvat_reader_handles_keyframes_rotation_and_frame_step(video_directory):
    write_text(
        video_directory / "a.xml",
        """<annotations><meta><job><stop_frame>4</stop_frame><frame_filter>step=2</frame_filter>
        </job></meta><track id="0" label="x"><box frame="0" xtl="0" ytl="0" xbr="10" ybr="10"/>
        <box frame="4" xtl="20" ytl="10" xbr="40" ybr="20" rotation="90"/></track>
        <track id="1" label="x"><ellipse frame="0" cx="50" cy="50" rx="5" ry="9"/></track>
        </annotations>""",
    )
    (video,) = read_videos(video_directory)
    assert list(video.tracks.frames) == [0, 2, 4]
    assert [value for *_, edges in list_boxes(video) for value in edges] == pytest.approx(
        [0, 0, 10, 10, 45, 41, 55, 59, 12.5, 2.5, 22.5, 17.5, 25, 5, 35, 25]
    )


def test_several_labels_require_classes_option(video_directory):
    write_text(video_directory / "a.xml", CVAT.replace('"8" label="Polyp"', '"8" label="snare"'))
    with pytest.raises(UserError, match=r"--classes 'polyp=Polyp\+snare'"):
        read_videos(video_directory)
    assert list_boxes(read_videos(video_directory, classes="polyp")[0]) == EXPECTED[:2]
    assert read_videos(video_directory, classes="polyp,ignore=snare")[0].tracks.boxes[2].is_ignored


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.md", "", "has no a.boxes.csv"),
        ("b.boxes.csv", BOXES_CSV, "no video has this name"),
        ("a.boxes.csv", "", "lacks its header"),
        ("a.boxes.csv", BOXES_CSV.replace("right", "width"), "lacks its header"),
        ("a.boxes.csv", BOXES_CSV + "3,7,50,50,10,10", "line 5: left 50"),
        ("a.boxes.csv", BOXES_CSV + "3,7,nan,50,60,60", "line 5: left nan"),
        ("a.boxes.csv", BOXES_CSV + "3,,5,5,10,10", "line 5: the box has no id"),
        ("a.boxes.csv", BOXES_CSV + "0.12,7,5,5,10,10", "not an integer"),
        ("a.boxes.csv", BOXES_CSV + "5,7,5,5,10,10", "has 5 frames"),
        ("a.boxes.csv", BOXES_CSV + "3,7,500,5,600,10", "outside the 128×96"),
        ("a.boxes.csv", BOXES_CSV.split()[0] + "\n3,7,0.1,0.1,0.5,0.5", "in pixels"),
        (
            "a.boxes.csv",
            BOXES_CSV + "3,9,5,5,10,10\n4,10,5,5,10,10",
            "3 of its 4 ids have only one",
        ),
        ("a.txt", "0,1,5,5,10,10", "from 1"),
        ("a.txt", "Seen by Dr A", "line 1"),
        ("a.xml", CVAT[:300], "CVAT for video"),
        ("a.xml", CVAT.replace("128", "1920"), "1920×96"),
        ("a.xml", "<annotations><image/></annotations>", "no tracks"),
        ("a.zip", "?", "an export that contains"),
    ],
)
def test_reader_rejects_invalid_tracks(video_directory, name, text, message):
    write_text(video_directory / name, text)
    with pytest.raises(UserError, match=message):
        read_videos(video_directory)


def test_mot_reader_rejects_class_missing_from_labels(video_directory):
    write_text(video_directory / "gt/gt.txt", MOT + "1,9,0,0,5,5,1,2,1.0\n")
    write_text(video_directory / "gt/labels.txt", "polyp\n")
    with pytest.raises(UserError, match="line 4: class 2 is not in labels"):
        read_videos(video_directory)


def test_image_dataset_ignores_unannotated_video(video_directory):
    assert read_videos(write_mask_dataset(video_directory, "ab")) == []


def test_nested_negatives_use_only_test_split(video_directory):
    write_text(video_directory / "a.boxes.csv", BOXES_CSV)
    for name in ("train/b.mkv", "test/c.mkv"):
        write_video(video_directory / "clean" / name, FRAMES)
    source = DataSource(str(video_directory), negatives=str(video_directory / "clean"))
    assert [video.name for video in annotated_videos(source, ["polyp"])] == ["a"]
    assert [(v.name, v.set_name) for v in list_polyp_free_videos(source)] == [("c", "polyp-free")]
