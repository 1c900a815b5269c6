"""The round trip of proposals from a model to an annotation format, and back as DATA."""

import json
import shutil
from functools import partial

import av
import cv2
import numpy as np
import pytest
from helpers import get_cli_error, make_noise_image, read_csv_rows, run_cli, save_image
from pycocotools.coco import COCO

import enformer_mm as em
from enformer_mm.data.source import DataSource
from enformer_mm.data.synthetic import generate_frame
from enformer_mm.data.table import read_table
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.report.annotations import FORMATS, Proposal


def compute_dice(first_mask, second_mask):
    return 2 * np.sum(first_mask & second_mask) / (np.sum(first_mask) + np.sum(second_mask))


def read_proposals(output_directory):
    return read_table(DataSource(str(output_directory / "annotations")))


def write_frames(directory, seeds):
    for seed in seeds:
        save_image(directory / f"{seed}.png", generate_frame(np.random.default_rng(seed))[0])
    return directory


def make_complex_labels():
    labels = np.zeros((200, 260), np.uint8)
    cv2.circle(labels, (70, 90), 65, 1, -1)
    for centre, radius in (((50, 70), 22), ((95, 115), 12)):
        cv2.circle(labels, centre, radius, 0, -1)
    cv2.circle(labels, (50, 70), 9, 2, -1)  # A component inside a hole.
    cv2.ellipse(labels, (240, 185), (50, 25), 30, 0, 360, 1, -1)  # Clipped at the corner.
    labels[5, 200] = labels[20:23, 180:215] = 2
    return labels


@pytest.mark.parametrize("format_name", FORMATS)
def test_annotation_round_trip_preserves_holes_and_lesions(tmp_path, format_name):
    expected_labels = make_complex_labels()
    with OutputDirectory(tmp_path) as outputs:
        writer = FORMATS[format_name](outputs, ("adenoma", "no: yes"))
        with outputs.stage_files("a") as staging_directory:
            save_image(
                staging_directory / writer.image_directory / "a.png",
                make_noise_image(0, *expected_labels.shape),
            )
            writer.write_annotation(staging_directory, Proposal("a", ".png", expected_labels))
        writer.write_shared_files()
    table = read_proposals(tmp_path)
    assert table.classes == ("adenoma", "no: yes")
    labels = table.samples[0].read_labels()
    assert min(compute_dice(labels == n, expected_labels == n) for n in (1, 2)) >= 0.98
    assert labels[115, 95] == 0
    if format_name == "coco":
        coco = COCO(tmp_path / "annotations/instances_default.json")
        coverage = sum(coco.annToMask(annotation) for annotation in coco.anns.values())
        assert compute_dice(coverage > 0, expected_labels > 0) >= 0.98
        assert (
            max(len(annotation["segmentation"][0]) for annotation in coco.anns.values()) <= 2 * 80
        )


@pytest.mark.parametrize("format_name", FORMATS)
def test_proposals_load_as_data_and_keep_corrections(tmp_path, seg_run, format_name):
    inputs, output_directory = write_frames(tmp_path / "in", range(3)), tmp_path / "out"
    run_cli(
        "predict",
        seg_run,
        inputs,
        "--format",
        format_name,
        "--out",
        output_directory,
        "--device",
        "cpu",
    )
    predictor, samples = em.Predictor(seg_run, "cpu"), read_proposals(output_directory).samples
    assert len(samples) == 3
    for sample in samples:
        assert compute_dice(sample.read_labels() > 0, predictor(sample.image).mask) >= 0.98
    path = samples[0].annotation.path
    path.write_text(corrected_text := path.read_text() + "\n")
    result = em.predict(
        seg_run, write_frames(inputs, [3]), format=format_name, out=output_directory, device="cpu"
    )
    assert (len(result.rows), result.kept, path.read_text()) == (1, 3, corrected_text)
    assert len(read_proposals(output_directory).samples) == 4
    uncertainties = [
        float(row["uncertainty"]) for row in read_csv_rows(output_directory / "uncertainty.csv")
    ]
    assert len(uncertainties) == 4
    assert uncertainties == sorted(uncertainties, reverse=True)


def test_deleted_proposal_is_not_rewritten_until_directory_is_deleted(tmp_path, seg_run):
    inputs, output_directory = write_frames(tmp_path / "in", range(2)), tmp_path / "out"
    run_predict = partial(
        em.predict, seg_run, inputs, format="labelme", out=output_directory, device="cpu"
    )
    run_predict()
    for suffix in ("png", "json"):
        (output_directory / f"annotations/0.{suffix}").unlink()
    assert (
        run_predict().removed,
        [sample.name for sample in read_proposals(output_directory).samples],
    ) == (
        1,
        ["1"],
    )
    shutil.rmtree(output_directory / "annotations")
    assert len(run_predict().rows) == 2


def test_video_proposals_form_one_group_of_distinct_frames(tmp_path, seg_run):
    scenes = [cv2.resize(generate_frame(np.random.default_rng(n))[0], (160, 128)) for n in range(5)]
    scenes.append(0 * scenes[0])
    for name, scene_indices in (("test", [0, 1, 1, 0, 2]), ("b", [5, 3, 4])):
        with av.open(tmp_path / f"{name}.mp4", "w") as container:
            stream = container.add_stream("libx264", 10, width=160, height=128)
            for scene in np.repeat(scene_indices, 5):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(scenes[scene], "rgb24")))
            container.mux(stream.encode(None))
    videos = [tmp_path / "test.mp4", tmp_path / "b.mp4"]
    result = em.predict(seg_run, videos, format="labelme", every=0.5, out=tmp_path / "out")
    assert result.near_duplicates == 3
    assert sorted(row["seconds"] for row in result.rows if "test" in row["source"][-8:]) == [
        0,
        0.5,
        2,
    ]
    rows = [(sample.group, sample.split) for sample in read_proposals(tmp_path / "out").samples]
    assert rows == [("b", None)] * 2 + [("test_video", None)] * 3


def test_proposals_reject_invalid_options_and_name_conflicts(tmp_path, seg_run, cls_run):
    inputs, output_options = write_frames(tmp_path / "in", [0]), ["--out", tmp_path / "out"]
    assert "needs --format" in get_cli_error(
        "predict", seg_run, inputs, *output_options, "--every", 2
    )
    assert "segmentor" in get_cli_error(
        "predict", cls_run, inputs, *output_options, "--format", "coco"
    )
    run_cli("predict", seg_run, inputs, *output_options, "--format", "labelme")
    assert "in labelme format" in get_cli_error(
        "predict", seg_run, inputs, *output_options, "--format", "yolo"
    )
    original_annotation = json.loads((tmp_path / "out/annotations/0.json").read_text())
    save_image(inputs / "0.png", make_noise_image(0))
    assert "another image" in get_cli_error(
        "predict", seg_run, inputs, *output_options, "--format", "labelme"
    )
    assert json.loads((tmp_path / "out/annotations/0.json").read_text()) == original_annotation
