"""Tests of proposals' review status, metadata removal, crash recovery and round trips."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from helpers import FORMAT_1_DIRECTORY, make_noise_image, read_csv_rows, save_image
from PIL import Image, PngImagePlugin

import enformer_mm as em
from enformer_mm.data.source import DataSource
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.data.table import list_table, read_table
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.inputs import find_inputs
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.inference.proposals import ProposalOptions, write_proposals
from enformer_mm.tasks.segmentation import SegmentationTask

FORMATS = ("coco", "labelme", "yolo")
MODEL_PATH = FORMAT_1_DIRECTORY.with_name("format2") / "seg.onnx"
LESION = np.s_[10:30, 20:50]
NOTCH = np.s_[10:20, 20:35]


class FakePredictor:
    """A stub that predicts `LESION` minus `NOTCH`, or an empty mask if the first pixel is black.

    It raises an out-of-memory error for an image whose height is `failing_height`.
    """

    task = SegmentationTask(("polyp",))

    def __init__(self, failing_height=None):
        self.failing_height = failing_height

    def stream_items(self, items, get_pixels):
        for item in list(items):  # Prefetch, as `Predictor` does.
            image = get_pixels(item)
            if len(image) == self.failing_height:
                raise RuntimeError("BFCArena: Failed to allocate memory for requested buffer")
            labels = np.zeros(image.shape[:2], np.uint8)
            labels[LESION], labels[NOTCH] = image[0, 0].any(), 0
            result = {"labels": labels, "values": labels * 0.8, "probabilities": labels * 0.8}
            yield item, SimpleNamespace(image=image, polyps=[None] * labels.max(), **result)


def write_frames(directory, names=("a", "b", "empty")):
    for name in names:
        pixels = make_noise_image(list(os.fsencode(name)), 48, 64)
        pixels[0, 0] = 0 if name == "empty" else 255
        save_image(directory / f"{name}.png", pixels)
    return directory


def run_proposals(inputs, output_directory, format_name, predictor=None, redact=False):
    errors, options = ErrorCollector(), ProposalOptions(format_name, 1.0, redact)
    with OutputDirectory(output_directory) as outputs:
        sources = find_inputs([inputs], errors)
        result = write_proposals(predictor or FakePredictor(), sources, outputs, errors, options)
    errors.raise_if_any()
    return result


def list_ground_truth(directory, **options):
    samples = list_table(DataSource(str(directory), **options), "segmentation").samples
    return sorted(sample.image.stem for sample in samples)


def list_ranked_images(output_directory):
    return sorted(
        Path(row["image"]).stem for row in read_csv_rows(output_directory / "uncertainty.csv")
    )


def edit_json(path, edit, **options):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document, **options))


def delete_first_polygon(directory, format_name):
    """Delete the polygon of image "a" from the annotations in `directory`, keeping other fields."""
    if format_name == "coco":
        edit_json(directory / "instances_default.json", lambda d: d["annotations"].pop(0))
    elif format_name == "labelme":
        edit_json(directory / "a.json", lambda d: d["shapes"].clear())
    else:
        (directory / "labels/default/a.txt").write_text("")


@pytest.mark.parametrize("format_name", FORMATS)
def test_only_reviewed_proposals_are_ground_truth_after_a_copy(tmp_path, format_name):
    run_proposals(write_frames(tmp_path / "in"), tmp_path / "out", format_name)
    copied_directory = tmp_path / "copy"
    shutil.copytree(
        tmp_path / "out/annotations", copied_directory, ignore=shutil.ignore_patterns(".*")
    )
    with pytest.raises(UserError, match="3 of 3 annotations are model-labelled"):
        list_ground_truth(copied_directory)
    delete_first_polygon(copied_directory, format_name)
    assert list_ground_truth(copied_directory) == ["a"]
    (copied_directory / "reviewed.txt").write_text(
        f"./{next(copied_directory.rglob('empty.png')).relative_to(copied_directory)}\r\n"
    )
    assert list_ground_truth(copied_directory) == ["a", "empty"]


def test_resaved_labelme_file_counts_as_reviewed(tmp_path):
    run_proposals(write_frames(tmp_path / "in"), tmp_path / "out", "labelme")
    edit_json(tmp_path / "out/annotations/empty.json", lambda _: None, indent=2)
    assert list_ground_truth(tmp_path / "out/annotations") == ["empty"]


@pytest.mark.parametrize("format_name", FORMATS)
def test_manifest_does_not_make_proposals_ground_truth(tmp_path, format_name):
    run_proposals(write_frames(tmp_path / "in"), tmp_path / "out", format_name)
    assert "model-labelled" in str(em.check(tmp_path / "out/annotations", out=tmp_path / "checked"))
    with pytest.raises(UserError, match="3 of 3 annotations are model-labelled"):
        list_ground_truth(tmp_path / "checked/manifest.csv")


def test_proposals_without_checksums_are_recognised_by_their_formatting(tmp_path):
    directory = write_frames(tmp_path / "yolo/images").parent
    header = '# model-labelled\ntrain: images\nval: images\nnames: ["polyp"]\n'
    (directory / "data.yaml").write_text(header)
    (directory / "labels").mkdir()
    for name, text in (
        ("a", "0 0.100000 0.100000 0.500000 0.100000 0.500000 0.500000\n"),
        ("b", "0 0.1 0.1 0.5 0.1 0.5 0.6\n"),
        ("empty", ""),
    ):
        (directory / f"labels/{name}.txt").write_text(text)
    assert list_ground_truth(directory) == ["b"]


def test_predicted_masks_are_not_ground_truth(tmp_path):
    for seed in range(2):
        save_image(
            tmp_path / f"data/images/{seed}.png", generate_frame(np.random.default_rng(seed))[0]
        )
    em.predict(MODEL_PATH, tmp_path / "data/images", out=tmp_path / "out", device="cpu")
    shutil.move(tmp_path / "out/masks", tmp_path / "data/masks")
    corrected_mask = np.array(Image.open(tmp_path / "data/masks/1.png"))
    corrected_mask[LESION] = 255 - corrected_mask[LESION]
    save_image(tmp_path / "data/masks/1.png", corrected_mask)
    assert list_ground_truth(tmp_path / "data") == ["1"]


def test_proposal_frames_preserve_pixels_and_omit_metadata(tmp_path):
    png_metadata = PngImagePlugin.PngInfo()
    png_metadata.add_itxt("patient", "SECRET", zip=True)
    inputs = [
        save_image(
            tmp_path / "in/a.jpg",
            make_noise_image(0, 48, 64),
            comment=b"SECRET",
            icc_profile=b"SECRET",
        ),
        save_image(tmp_path / "in/b.png", make_noise_image(1, 48, 64), pnginfo=png_metadata),
    ]
    for path in inputs:
        path.write_bytes(path.read_bytes() + b"SECRET")
    run_proposals(tmp_path / "in", tmp_path / "out", "labelme")
    for path in inputs:
        output_path = tmp_path / f"out/annotations/{path.stem}.png"
        with Image.open(output_path) as frame, Image.open(path) as original:
            assert np.array_equal(frame, original)
            assert frame.info == {}
        assert b"SECRET" not in output_path.read_bytes()


def test_frames_are_black_outside_the_field_of_view(tmp_path):
    tissue = np.array(
        Image.fromarray(generate_frame(np.random.default_rng(0))[0]).resize((320, 320))
    )
    frame = np.pad(tissue, ((0, 0), (200, 0), (0, 0)))
    frame[20:28, 10:90:4] = 255
    save_image(tmp_path / "in/a.png", frame)
    run_proposals(tmp_path / "in", tmp_path / "out", "coco", redact=True)
    output_image = np.array(Image.open(tmp_path / "out/annotations/a.png"))
    assert not output_image[:, :200].any()
    assert np.array_equal(output_image[100:220, 300:420], frame[100:220, 300:420])


@pytest.mark.parametrize("format_name", FORMATS)
def test_rerun_does_not_recreate_deleted_annotations(tmp_path, format_name):
    inputs, directory = write_frames(tmp_path / "in", "ab"), tmp_path / "out/annotations"
    run_proposals(inputs, tmp_path / "out", format_name)
    if format_name == "coco":
        path = directory / "instances_default.json"
        edit_json(path, lambda d: (d["images"].pop(0), d["annotations"].pop(0)))
    else:
        next(path for path in directory.rglob("a.*") if path.suffix != ".png").unlink()
    result = run_proposals(write_frames(inputs, "c"), tmp_path / "out", format_name)
    assert (len(result.rows), result.kept, result.removed) == (1, 1, 1)
    samples = read_table(DataSource(str(directory))).samples
    assert sorted(sample.name for sample in samples) == ["b", "c"]


@pytest.mark.parametrize("is_restart", [False, True])
@pytest.mark.parametrize("format_name", FORMATS)
def test_proposal_job_resumes_after_kill_at_any_write(
    tmp_path, monkeypatch, format_name, is_restart
):
    inputs, output_directory = write_frames(tmp_path / "in", "ab"), tmp_path / "out"
    if is_restart:
        run_proposals(inputs, output_directory, format_name)
        shutil.rmtree(output_directory / "annotations")
    snapshots = []

    def wrap_with_snapshot(function):
        def call_after_snapshot(*arguments, **options):
            snapshots.append(shutil.copytree(output_directory, tmp_path / str(len(snapshots))))
            return function(*arguments, **options)

        return call_after_snapshot

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", wrap_with_snapshot(Path.replace))
        patch.setattr(
            OutputDirectory, "record_request", wrap_with_snapshot(OutputDirectory.record_request)
        )
        run_proposals(inputs, output_directory, format_name)
    assert len(snapshots) > 10
    for snapshot in snapshots:
        run_proposals(inputs, snapshot, format_name)
        samples = list_table(DataSource(str(snapshot / "annotations"))).samples
        assert sorted(sample.name for sample in samples) == ["a", "b"]
        assert list_ranked_images(snapshot) == ["a", "b"]


def test_out_of_memory_error_affects_only_its_image(tmp_path):
    inputs = write_frames(tmp_path / "in", "ac")
    save_image(inputs / "b.png", make_noise_image(0, 99, 64))
    save_image(inputs / "d.png", make_noise_image(0, 1, 65_501))
    with pytest.raises(UserError) as error:
        run_proposals(inputs, tmp_path / "out", "labelme", FakePredictor(failing_height=99))
    assert "b.png: out of memory" in str(error.value)
    assert "d.png: its size (65501×1)" in str(error.value)
    assert list_ranked_images(tmp_path / "out") == ["a", "c"]


def test_predict_rejects_other_settings_until_results_are_deleted(tmp_path):
    inputs, output_directory = (
        write_frames(tmp_path / "in", [os.fsdecode(b"M\xfcller")]),
        tmp_path / "out",
    )
    for batch_size in (1, 2):
        em.predict(
            MODEL_PATH,
            inputs,
            out=output_directory,
            device="cpu",
            batch_size=batch_size,
            min_area=0.99,
        )
    assert len(read_csv_rows(output_directory / "predictions.csv")) == 1
    write_frames(other_inputs := tmp_path / "other", "b")
    for options, expected in (
        ({"min_area": 0.5}, "--min-area was 0.99, and is now 0.5"),
        ({"min_area": 0.99, "tta": True}, "--tta was False"),
        ({"min_area": 0.99, "redact": False}, "--redact was True"),
    ):
        with pytest.raises(UserError, match=expected):
            em.predict(MODEL_PATH, other_inputs, out=output_directory, device="cpu", **options)
    for name in ("masks", "overlays"):
        shutil.rmtree(output_directory / name)
    (output_directory / "predictions.csv").unlink()
    assert (
        em.predict(MODEL_PATH, other_inputs, out=output_directory, device="cpu").rows[0]["image"]
        == "b"
    )


def assert_lesions_match(directory):
    samples = read_table(DataSource(str(directory)), "segmentation").samples
    assert sorted(sample.image.stem for sample in samples) == ["a", "b"]
    expected = np.zeros((48, 64), np.uint8)
    expected[LESION], expected[NOTCH] = 1, 0
    assert all(np.array_equal(sample.read_labels(), expected) for sample in samples)


def test_cvat_round_trip_preserves_yolo_proposals(tmp_path):
    """Simulate CVAT, which imports each key but `names` as a subset, from images/SUBSET."""
    run_proposals(write_frames(tmp_path / "in", "ab"), tmp_path / "out", "yolo")
    proposal_directory, export_directory = tmp_path / "out/annotations", tmp_path / "export"
    subsets = yaml.safe_load((proposal_directory / "data.yaml").read_text())
    assert subsets.pop("names") == ["polyp"]
    ((subset, image_directory),) = subsets.items()
    root, subset_directory = image_directory.split("/")
    assert root == "images"
    shutil.copytree(proposal_directory / image_directory, export_directory / "images" / subset)
    (export_directory / "labels" / subset).mkdir(parents=True)
    for path in (proposal_directory / "labels" / subset_directory).iterdir():
        class_index, *values = path.read_text().split()
        line = " ".join([class_index, *(f"{float(value):.6f}" for value in values)])
        (export_directory / "labels" / subset / path.name).write_text(f"{line}\n")
    (export_directory / "data.yaml").write_text(
        f"names:\n  0: polyp\npath: .\n{subset}: images/{subset}\n"
    )
    assert_lesions_match(export_directory)


def test_cvat_round_trip_preserves_coco_proposals(tmp_path):
    """Simulate CVAT, which reads instances_SUBSET.json and exports only the standard fields."""
    run_proposals(write_frames(tmp_path / "in", "ab"), tmp_path / "out", "coco")
    (path,) = (tmp_path / "out").glob("annotations/instances_*.json")
    document = json.loads(path.read_text())
    fields = "id", "file_name", "width", "height"
    document["images"] = [{key: image[key] for key in fields} for image in document["images"]]
    document["info"] = {"contributor": "", "description": ""}
    shutil.copytree(tmp_path / "in", tmp_path / "export/images/default")
    (tmp_path / "export/annotations").mkdir()
    (tmp_path / "export/annotations" / path.name).write_text(json.dumps(document))
    assert_lesions_match(tmp_path / "export")


def test_label_studio_round_trip_preserves_coco_proposals(tmp_path):
    """Simulate Label Studio, which converts an annotation to a box and a polygon, in percent."""
    run_proposals(write_frames(tmp_path / "in", "ab"), tmp_path / "out", "coco")
    document = json.loads((tmp_path / "out/annotations/instances_default.json").read_text())
    scale, tasks = np.array([100 / 64, 100 / 48]), []
    for image, annotation in zip(document["images"], document["annotations"], strict=True):
        box = (np.reshape(annotation["bbox"], (2, 2)) * scale).ravel().tolist()
        values = {
            "rectanglelabels": dict(zip(("x", "y", "width", "height"), box, strict=True)),
            "polygonlabels": {
                "points": (np.reshape(annotation["segmentation"], (-1, 2)) * scale).tolist()
            },
        }
        size = {"original_width": image["width"], "original_height": image["height"]}
        result = [
            {
                "id": shape_type,
                "type": shape_type,
                "value": {**value, shape_type: ["polyp"]},
                **size,
            }
            for shape_type, value in values.items()
        ]
        url = f"/data/local-files/?d={image['file_name']}"
        tasks.append({"data": {"image": url}, "annotations": [{"result": result}]})
    (tmp_path / "in/export.json").write_text(json.dumps(tasks))
    assert_lesions_match(tmp_path / "in")


def test_predict_rejects_no_overlay_if_unrecorded_overlay_exists(tmp_path):
    (tmp_path / "out/videos").mkdir(parents=True)
    for name in ("a.mp4", "out/videos/a.mp4", "out/videos/a.html"):
        (tmp_path / name).write_text("contents")
    with pytest.raises(UserError, match="--overlay was True"):
        em.predict(MODEL_PATH, tmp_path / "a.mp4", out=tmp_path / "out", overlay=False)
