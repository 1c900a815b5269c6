"""Annotation readers: boxes, empty outlines, tool-specific forms and identifiers."""

import base64
import json
import os
from zipfile import ZipFile

import cv2
import numpy as np
import pytest
from helpers import make_noise_image, save_image
from PIL import Image
from pycocotools import mask as coco_mask

from enformer_mm.data.annotations.documents import read_document
from enformer_mm.data.label_map import LabelMap
from enformer_mm.data.layouts import image_index
from enformer_mm.data.source import DataSource
from enformer_mm.data.table import list_table, read_table
from enformer_mm.errors import UserError
from enformer_mm.report.manifest import write_manifest

HEIGHT, WIDTH = 60, 80
TRIANGLE = [(10, 10), (50, 10), (10, 40)]
TRIANGLE_AREA = 600
TRIANGLE_BOX = [(10, 10), (50, 10), (50, 40), (10, 40)]
FORMATS = ("coco", "cvat", "labelme", "label_studio", "yolo")


def read_data(root, **options):
    return read_table(DataSource(str(root), **options))


def write_file(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(contents if isinstance(contents, str) else json.dumps(contents))


def write_images(root, count, seed=0):
    for index in range(count):
        save_image(root / f"{index}.png", make_noise_image([seed, index], HEIGHT, WIDTH))


def create_region(points, label="polyp"):
    percentages = [[100 * x / WIDTH, 100 * y / HEIGHT] for x, y in points]
    return {"points": percentages, "polygonlabels": [label]}


def create_coco(annotations, image_count=1):
    return {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(image_count)],
        "annotations": [{"image_id": 0, "category_id": 1} | item for item in annotations],
        "categories": [{"id": 1, "name": "polyp"}],
    }


def write_export(root, format_name, polygons_by_image, seed=0):
    """Write one image per item of `polygons_by_image`, annotated in `format_name`."""
    write_images(root / "images", len(polygons_by_image), seed)
    annotations, elements, tasks = [], [], []
    for index, polygons in enumerate(polygons_by_image):
        rings = [[float(value) for point in points for value in point] for points in polygons]
        annotations += [{"image_id": index, "segmentation": [ring or [0, 0]]} for ring in rings]
        texts = [";".join(f"{x},{y}" for x, y in points) for points in polygons]
        shapes = "".join(f'<polygon label="polyp" points="{text}"/>' for text in texts)
        elements.append(
            f'<image name="{index}.png" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
        )
        result = [{"value": create_region(points)} for points in polygons]
        tasks.append({"data": {"image": f"{index}.png"}, "annotations": [{"result": result}]})
        if format_name == "labelme":
            shapes = [{"label": "polyp", "points": points} for points in polygons]
            write_file(root / f"images/{index}.json", {"shapes": shapes})
        if format_name == "yolo":
            lines = ["".join(f" {x / WIDTH} {y / HEIGHT}" for x, y in p) for p in polygons]
            write_file(root / f"labels/{index}.txt", "".join(f"0{line}\n" for line in lines))
    if format_name == "coco":
        write_file(root / "export.json", create_coco(annotations, len(polygons_by_image)))
    if format_name == "cvat":
        write_file(root / "export.xml", f"<annotations>{''.join(elements)}</annotations>")
    if format_name == "label_studio":
        write_file(root / "export.json", tasks)
    return root


def get_areas(table):
    return [sample.polyp_area * HEIGHT * WIDTH for sample in table.samples]


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(("angle", "is_closed"), [(0, False), (0, True), (25, False)])
def test_dataset_of_rectangles_is_rejected(tmp_path, format_name, angle, is_closed):
    boxes = [cv2.boxPoints(((40, 30), (20 + 4 * n, 16), angle)).tolist() for n in range(3)]
    write_export(tmp_path, format_name, [[[*box, box[0]] if is_closed else box] for box in boxes])
    with pytest.raises(UserError, match=r"3 of the 3 shapes of polyp .* are rectangles"):
        read_data(tmp_path)


def test_dataset_of_labelme_rectangles_is_rejected(tmp_path):
    write_images(tmp_path, 2)
    for index in range(2):
        shape = {"label": "polyp", "shape_type": "rectangle", "points": [[5, 5], [30 + index, 20]]}
        write_file(tmp_path / f"{index}.json", {"shapes": [shape]})
    with pytest.raises(UserError, match="boxes and not outlines"):
        read_data(tmp_path)


def test_masks_filled_from_boxes_cause_a_warning(tmp_path):
    write_images(tmp_path / "images", 6)
    for index in range(6):
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[5:25, 5 : 20 + index] = 255
        save_image(tmp_path / f"masks/{index}.png", mask)
    assert "filled rectangle" in read_data(tmp_path).warnings[0]
    save_image(tmp_path / "masks/3.png", 255 * np.tri(HEIGHT, WIDTH, -30, np.uint8))
    assert not read_data(tmp_path).warnings


def test_one_rectangle_among_quadrilaterals_is_read_with_a_warning(tmp_path):
    rhombus, trapezoid = [(10, 30), (40, 20), (70, 30), (40, 40)], [(5, 5), (45, 5), *TRIANGLE[:2]]
    table = read_data(write_export(tmp_path, "yolo", [[TRIANGLE_BOX], [rhombus], [trapezoid]]))
    assert get_areas(table)[:2] == pytest.approx([1200, 600], rel=0.05)
    assert [warning.split(" in ")[0] for warning in table.warnings] == [
        "1 of the 3 shapes of polyp"
    ]


def test_rectangle_warning_counts_detailed_yolo_polygons(tmp_path):
    hexagon = [(10, 20), (20, 10), (40, 10), (50, 20), (40, 30), (20, 30)]
    table = read_data(write_export(tmp_path, "yolo", [[TRIANGLE_BOX], [hexagon], [hexagon]]))
    assert table.warnings[0].startswith("1 of the 3 shapes of polyp")


@pytest.mark.parametrize("format_name", FORMATS)
def test_rasterization_propagates_programming_errors(tmp_path, monkeypatch, format_name):
    (sample,) = read_data(write_export(tmp_path, format_name, [[TRIANGLE]])).samples

    def raise_value_error(*_arguments):
        raise ValueError("a bug")

    monkeypatch.setattr(LabelMap, "get_index", raise_value_error)
    with pytest.raises(ValueError, match="a bug"):
        sample.read_labels()


@pytest.mark.parametrize("format_name", FORMATS)
def test_rectangle_around_an_outline_is_not_rasterized(tmp_path, format_name):
    table = read_data(write_export(tmp_path, format_name, [[TRIANGLE, TRIANGLE_BOX]]))
    assert (get_areas(table), table.warnings) == (pytest.approx([TRIANGLE_AREA], rel=0.1), [])


@pytest.mark.parametrize("format_name", ["coco", "cvat", "label_studio", "yolo"])
@pytest.mark.parametrize(("left", "is_accompanying"), [(10, True), (18, True), (55, False)])
def test_box_is_ignored_only_if_it_accompanies_an_outline(
    tmp_path, format_name, left, is_accompanying
):
    write_export(tmp_path, format_name, [[TRIANGLE]])
    name = {"yolo": "labels/0.txt", "cvat": "export.xml"}.get(format_name, "export.json")
    text = (tmp_path / name).read_text()
    if format_name == "yolo":
        contents = text + f"0 {(left + 20) / WIDTH} {25 / HEIGHT} 0.5 0.5"
    elif format_name == "cvat":
        box = f'<box label="polyp" xtl="{left}" ytl="10" xbr="{left + 40}" ybr="40"/>'
        contents = text.replace("</image>", f"{box}</image>")
    elif format_name == "coco":
        contents = json.loads(text)
        box = {"image_id": 0, "category_id": 1, "segmentation": [], "bbox": [left, 10, 40, 30]}
        contents["annotations"].append(box)
    else:
        contents = json.loads(text)
        box = {"x": left / 0.8, "y": 10 / 0.6, "width": 50, "height": 50}
        contents[0]["annotations"][0]["result"].append(
            {"value": box | {"rectanglelabels": ["polyp"]}}
        )
    write_file(tmp_path / name, contents)
    if is_accompanying:
        assert get_areas(read_data(tmp_path)) == pytest.approx([TRIANGLE_AREA], rel=0.05)
    else:
        with pytest.raises(UserError, match="with a box"):
            read_data(tmp_path)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(
    "points",
    [[], [(9, 9)], [(5, 5), (20, 15), (50, 35)], [(90, 9), (110, 9), (100, 40)]],
    ids=["no points", "one point", "collinear", "outside"],
)
def test_polygon_that_encloses_no_pixel_is_rejected(tmp_path, format_name, points):
    with pytest.raises(UserError, match="encloses no pixel"):
        read_data(write_export(tmp_path, format_name, [[TRIANGLE], [points]]))


@pytest.mark.parametrize("format_name", FORMATS)
def test_single_point_beside_an_outline_causes_a_warning(tmp_path, format_name):
    table = read_data(write_export(tmp_path, format_name, [[TRIANGLE, [(70, 50)]]]))
    assert get_areas(table) == pytest.approx([TRIANGLE_AREA], rel=0.1)
    assert "fewer than three points on 1 images" in table.warnings[0]


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize(
    ("size", "counts", "message"),
    [
        ((HEIGHT, WIDTH), [900, 30, 30, 30], "has 990 pixels"),
        ((HEIGHT, WIDTH), [900, 30, 9000], "has 9930 pixels"),
        ((HEIGHT, WIDTH), [HEIGHT * WIDTH], "encloses no pixel"),
        ((10, 10), [50, 50], "does not fit"),
    ],
)
def test_invalid_coco_rle_is_rejected(tmp_path, is_compressed, size, counts, message):
    rle = {"size": list(size), "counts": counts}
    if is_compressed:
        rle["counts"] = coco_mask.frPyObjects(rle, *size)["counts"].decode()
    write_images(tmp_path, 1)
    write_file(tmp_path / "export.json", create_coco([{"segmentation": rle}]))
    with pytest.raises(UserError, match=message):
        read_data(tmp_path)


def test_compressed_rle_matches_pycocotools(tmp_path):
    expected = np.random.default_rng(0).random((HEIGHT, WIDTH)) < np.linspace(-0.3, 0.6, WIDTH)
    rle = coco_mask.encode(np.asfortranarray(expected))
    write_images(tmp_path, 1)
    segmentation = rle | {"counts": rle["counts"].decode()}
    write_file(tmp_path / "export.json", create_coco([{"segmentation": segmentation}]))
    assert np.array_equal(read_data(tmp_path).samples[0].read_labels(), expected)


def test_yolo_confidence_is_not_a_coordinate(tmp_path):
    path = write_export(tmp_path, "yolo", [[TRIANGLE]]) / "labels/0.txt"
    write_file(path, path.read_text().strip() + " 0.8\n")
    write_file(tmp_path / "labels/README.txt", "Exported on Monday")
    write_file(tmp_path / "template.yaml", "{{ names }}: [")
    table = read_data(tmp_path)
    assert get_areas(table) == pytest.approx([TRIANGLE_AREA], rel=0.05)
    assert "not ground truth" in table.warnings[0]
    write_file(path, path.read_text() + "0 0.1 oops")
    with pytest.raises(UserError, match=r"0\.txt: line 2 "):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("description", "prefix", "expected_areas"),
    [("path: .\nTrain", "data/", [TRIANGLE_AREA, 0]), ("train", "./", [TRIANGLE_AREA])],
    ids=["CVAT", "another tool"],
)
def test_listed_yolo_frame_without_labels_is_negative_only_for_cvat(
    tmp_path, description, prefix, expected_areas
):
    write_export(tmp_path, "yolo", [[TRIANGLE], []])
    (tmp_path / "labels/1.txt").unlink()
    write_file(tmp_path / "data.yaml", f"names: [polyp]\n{description}: frames.txt")
    write_file(tmp_path / "frames.txt", f"{prefix}images/0.png\n{prefix}images/1.png")
    assert get_areas(read_data(tmp_path)) == pytest.approx(expected_areas, rel=0.05)


def test_cvat_frame_without_a_mask_is_polyp_free_unless_it_has_a_box(tmp_path):
    write_images(tmp_path / "JPEGImages", 4)
    mask = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    mask[:10, :20] = 250, 50, 83
    save_image(tmp_path / "SegmentationClass/0.png", mask)
    write_file(tmp_path / "labelmap.txt", "background:0,0,0::\npolyp:250,50,83::")
    write_file(tmp_path / "ImageSets/Segmentation/default.txt", "0\n1\n2")
    write_file(tmp_path / "Annotations/2.xml", "<annotation><object></object></annotation>")
    assert get_areas(read_data(tmp_path)) == pytest.approx([200, 0])


def test_embedded_labelme_image_is_read_and_round_trips_through_manifest(tmp_path):
    write_images(tmp_path / "data/p1", 1)
    write_images(tmp_path, 1, seed=1)
    image_data = base64.b64encode((tmp_path / "0.png").read_bytes()).decode()
    contents = {"shapes": [{"label": "polyp", "points": TRIANGLE}], "imagePath": "0.png"}
    write_file(tmp_path / "data/p1/0.json", contents)
    write_file(tmp_path / "data/p2/0.json", contents | {"imageData": image_data})
    table = read_data(tmp_path / "data")
    assert [sample.image.name for sample in table.samples] == ["0.png", "0.json"]
    assert table.samples[0].digest != table.samples[1].digest
    write_manifest(tmp_path / "manifest.csv", table)
    assert read_data(tmp_path / "manifest.csv").samples == table.samples


def test_non_utf8_labelme_error_reports_the_encoding(tmp_path):
    write_images(tmp_path, 1)
    contents = {"shapes": [{"label": "ポリープ", "points": TRIANGLE}]}
    (tmp_path / "0.json").write_bytes(json.dumps(contents, ensure_ascii=False).encode("sjis"))
    with pytest.raises(UserError, match=r"^\S*0\.json: is not UTF-8.*Save it as UTF-8"):
        read_data(tmp_path)


def test_exif_rotated_image_with_stored_size_error_reports_the_tag(tmp_path):
    exif = Image.Exif()
    exif[274] = 8
    Image.fromarray(make_noise_image(0, HEIGHT, WIDTH)).save(tmp_path / "0.jpg", exif=exif)
    write_file(tmp_path / "0.json", {"shapes": [], "imageHeight": HEIGHT, "imageWidth": WIDTH})
    with pytest.raises(UserError, match=r"0\.jpg: .*EXIF"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("vis_data/scalars.json", '{"loss": 1}\n{"loss": 0.5}'),
        ("settings.json", "// comment\n{}"),
        ("empty.json", ""),
        ("statistics.json", {"images": 1, "annotations": 1, "categories": 1}),
        ("model.json", {"shapes": [[1, 3, 352, 352]]}),
        ("report.xml", "<report><br></report>"),
    ],
)
def test_unrelated_file_in_export_is_ignored(tmp_path, name, contents):
    write_file(write_export(tmp_path, "coco", [[TRIANGLE]]) / name, contents)
    assert len(read_data(tmp_path).samples) == 1


def test_truncated_export_is_rejected(tmp_path):
    text = (write_export(tmp_path, "coco", [[TRIANGLE]]) / "export.json").read_text()
    write_file(tmp_path / "second.json", text[:40])
    with pytest.raises(UserError, match=r"second\.json: not valid JSON"):
        read_data(tmp_path)


@pytest.mark.parametrize("control", ["choice", "histology", "data"])
def test_label_studio_reader_accepts_any_choices_control_name(tmp_path, control):
    write_images(tmp_path, 2)
    tasks = [
        {"site": "Oslo", "photo": f"{n}.png", "id": n, control: name, "annotation_id": n + 1}
        for n, name in enumerate(["adenoma", "normal"])
    ]
    write_file(tmp_path / "export.json", tasks)
    assert [sample.label for sample in read_data(tmp_path).samples] == ["adenoma", "normal"]


def test_label_studio_reader_merges_geometry_and_label_controls(tmp_path):
    write_images(tmp_path, 1)
    geometry = {"points": create_region(TRIANGLE)["points"]}
    controls = {"data": [geometry], "annotations": [geometry | {"labels": ["adenoma"]}]}
    task = {"remark": "like 7.png, but flat", "url": "0.png", "id": 1, "annotation_id": 1}
    write_file(tmp_path / "export.json", [task | controls])
    table = read_data(tmp_path)
    assert table.classes == ("adenoma",)
    assert get_areas(table) == pytest.approx([TRIANGLE_AREA], rel=0.05)


def test_image_tagged_as_polyp_without_an_outline_is_rejected(tmp_path):
    write_export(tmp_path, "labelme", [[TRIANGLE], []])
    write_file(tmp_path / "images/1.json", {"shapes": [], "flags": {"Polyp": True}})
    with pytest.raises(UserError, match=r"1\.json: tags an image as Polyp"):
        read_data(tmp_path)


def create_cvat_xml(meta="", attributes="", children=""):
    image = f'<image name="0.png" width="9" height="9" {attributes}>{children}</image>'
    return f"<annotations><meta>{meta}</meta>{image}</annotations>"


def create_coco_with_fields(**fields):
    return create_coco([]) | {"images": [{"id": 0, "file_name": "0.png", **fields}]}


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (create_coco_with_fields(video_id=3, frame_id=9), {"video_id": "3"}),
        (create_coco_with_fields(extra={"patient": {"id": 4, "age": 60}}), {"patient_id": "4"}),
        (
            create_coco_with_fields(video_id=1) | {"videos": [{"id": 1, "name": "a", "mrn": 5}]},
            {"video_id": "a", "mrn": "5"},
        ),
        (create_coco([{"attributes": {"exam": "e1"}, "group_id": 2}]), {"exam": "e1"}),
        ({"shapes": [], "PatientID": "p1", "flags": {"case": "c"}}, dict(PatientID="p1", case="c")),
        (
            {"shapes": [], "flags": {"patient_2": True, "patient_3": False}},
            {"patient": "patient_2"},
        ),
        ({"shapes": [{"label": "polyp", "points": TRIANGLE, "group_id": 1}]}, {}),
        ([{"image": "0.png", "study": "s1", "annotation_id": 1}], {"study": "s1"}),
        (
            [{"data": {"file": "0.png", "patient": 7}, "annotations": [{"result": []}]}],
            {"patient": "7"},
        ),
        (
            create_cvat_xml(children='<tag label="x"><attribute name="mrn">8</attribute></tag>'),
            {"mrn": "8"},
        ),
        (
            create_cvat_xml(
                "<project><tasks><task><id>1</id><name>batch</name></task><task><id>2</id><mode>"
                "interpolation</mode><source>a.mp4</source></task></tasks></project>",
                'task_id="2"',
            ),
            {"video": "a.mp4"},
        ),
        (create_cvat_xml("<task><name>patient 5</name></task>"), {"patient": "patient 5"}),
        (create_cvat_xml("<task><name>batch 1</name><mode>annotation</mode></task>"), {}),
    ],
)
def test_identifiers_are_extracted(tmp_path, contents, expected):
    write_file(path := tmp_path / ("a.xml" if isinstance(contents, str) else "a.json"), contents)
    (entry,) = read_document(path)
    assert dict(entry.identifiers) == expected


def test_coco_video_field_sets_the_group(tmp_path):
    write_images(tmp_path, 3)
    contents = create_coco([], 3)
    for image, video_id in zip(contents["images"], [7, 7, 8], strict=True):
        image["video_id"] = video_id
    write_file(tmp_path / "export.json", contents)
    first, second, third = (sample.group for sample in read_data(tmp_path).samples)
    assert first == second != third


def test_duplicate_stem_lookup_indexes_each_image_once(tmp_path, monkeypatch):
    calls, get_directory = [], image_index._get_directory_from_end
    monkeypatch.setattr(
        image_index,
        "_get_directory_from_end",
        lambda image, depth: calls.append(image) or get_directory(image, depth),
    )
    images = [tmp_path / f"p{n}/images/0.png" for n in range(50)]
    index = image_index.ImageIndex(images)
    assert [
        index.find_image(f"D:\\p{n}\\images\\0.png", tmp_path / "a.csv") for n in range(50)
    ] == images
    assert len(calls) == 2 * len(images)


def test_yolo_listing_scans_the_root_a_constant_number_of_times(tmp_path, monkeypatch):
    scandir, paths, scan_counts = os.scandir, [], []
    monkeypatch.setattr(os, "scandir", lambda path: paths.append(path) or scandir(path))
    for patient_count in (2, 6):
        root = tmp_path / str(patient_count)
        for index in range(patient_count):
            write_export(root / f"p{index}", "yolo", [[TRIANGLE]])
        assert len(list_table(DataSource(str(root))).samples) == patient_count
        scan_counts.append(paths.count(root))
    assert scan_counts[0] == scan_counts[1]


def read_with_negatives(tmp_path, negatives="negatives", **options):
    root = write_export(tmp_path / "data", "coco", [[TRIANGLE]], seed=9)
    table = read_data(root, negatives=str(tmp_path / negatives), **options)
    return [sample for sample in table.samples if sample.set_name == "polyp-free"]


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("negatives", ["negatives", "negatives/images"])
def test_negatives_with_outlines_are_rejected(tmp_path, format_name, negatives):
    write_export(tmp_path / "negatives", format_name, [[], []])
    assert len(read_with_negatives(tmp_path, negatives)) == 2
    write_export(tmp_path / "negatives", format_name, [[], [TRIANGLE]])
    with pytest.raises(UserError, match=r"marks a lesion on a frame of --negatives \(\S*1\.png"):
        read_with_negatives(tmp_path, negatives)


@pytest.mark.parametrize("mask_name", ["masks/0.png", "images/0_mask.png"])
def test_masks_among_negatives_are_not_frames(tmp_path, mask_name):
    write_images(tmp_path / "negatives/images", 1)
    save_image(tmp_path / "negatives" / mask_name, np.zeros((HEIGHT, WIDTH), np.uint8))
    assert [(s.name, s.group) for s in read_with_negatives(tmp_path)] == [("images/0", None)]
    save_image(tmp_path / "negatives" / mask_name, np.tri(HEIGHT, WIDTH, dtype=np.uint8))
    with pytest.raises(UserError, match="marks a lesion"):
        read_with_negatives(tmp_path)


@pytest.mark.parametrize(
    ("name", "negative", "positive"),
    [
        ("0.xml", "<annotation/>", "<annotation><object><name>polyp</name></object></annotation>"),
        ("0.txt", "0", "1\n10 10 50 40"),
        ("boxes.json", {"0": {"bbox": []}}, {"0": {"bbox": [{"xmin": 1}]}}),
        ("0.json", *({"shapes": [], "flags": {name: True}} for name in ("normal", "polyp"))),
        ("labels.csv", "image,label\n0.png,no polyp\n5.png,polyp", "image,label\n0.png,Polyp"),
        ("labels.csv", "id,filename,has_polyp\n1,0.png,0", "id,filename,has_polyp\n1,0.png,1"),
        ("boxes.csv", "image,xmin,xmax\n0.png,,", "image,xmin,xmax\n0.png,0,30"),
    ],
)
def test_negatives_with_boxes_or_classes_are_rejected(tmp_path, name, negative, positive):
    write_images(tmp_path / "negatives", 1)
    write_file(tmp_path / "negatives" / name, negative)
    assert len(read_with_negatives(tmp_path)) == 1
    write_file(tmp_path / "negatives" / name, positive)
    with pytest.raises(UserError, match=f"{name}: marks a lesion"):
        read_with_negatives(tmp_path)


def test_negatives_accept_labels_excluded_by_classes_option(tmp_path):
    write_images(tmp_path / "negatives/no_masks", 1)
    write_images(tmp_path / "negatives/seg_1", 1, seed=1)
    shapes = [{"label": "bubble", "points": TRIANGLE}]
    write_file(tmp_path / "negatives/seg_1/0.json", {"shapes": shapes})
    assert len(read_with_negatives(tmp_path, classes="polyp")) == 2


def test_negatives_with_a_positive_workbook_row_are_rejected(tmp_path):
    write_images(tmp_path / "negatives", 2)
    rows = [("Findings",), ("image", "diagnosis"), ("0.png", "normal"), ("1.png", "adenoma")]
    cell = '<table:table-cell office:value-type="string" office:string-value="{}"/>'
    xml = "".join(
        f"<table:table-row>{''.join(map(cell.format, r))}</table:table-row>" for r in rows
    )
    with ZipFile(tmp_path / "negatives/findings.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="a">{xml}</table:table>')
    with pytest.raises(UserError, match=r"^\S*findings\.ods: marks a lesion .*1\.png"):
        read_with_negatives(tmp_path)
