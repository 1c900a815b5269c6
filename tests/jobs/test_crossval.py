"""Tests of fold assignment and of the `crossval` job."""

import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from fast_training import fast_training  # noqa: F401
from helpers import (
    CLI_COMMAND,
    get_cli_error,
    load_checkpoint,
    make_subprocess_environment,
    read_csv_rows,
    read_scores,
    run_cli,
    to_strings,
)
from hypothesis import given
from hypothesis import strategies as st

import enformer_mm as em
from enformer_mm.data.folds import make_folds
from enformer_mm.data.samples import Sample
from enformer_mm.data.source import DataSource
from enformer_mm.data.synthetic import draw_polyp_set
from enformer_mm.data.table import SampleTable
from enformer_mm.errors import UserError

SHORT_RUN_OPTIONS = dict(epochs=1, steps=1, size=32)


@pytest.fixture
def single_thread(monkeypatch):
    """Limit torch to one thread in this process and its children, for deterministic results."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def make_sample_folds(samples, fold_count):
    return make_folds(SampleTable(DataSource("data"), "classification", (), samples), fold_count)


def make_sample(index, set_name="s", **fields):
    return Sample(str(index), set_name, Path(), **{"digest": str(index), "label": "a"} | fields)


def test_folds_preserve_class_proportions():
    labels = "a" * 80 + "b" * 15 + "c" * 5
    for fold in make_sample_folds(
        [make_sample(i, label=label) for i, label in enumerate(labels)], 5
    ):
        assert Counter(sample.label for sample in fold.held_out) == dict(a=16, b=3, c=1)


@given(
    st.lists(st.tuples(st.integers(0, 40), st.none() | st.sampled_from("abcdefg")), max_size=40),
    st.sampled_from([3, "set"]),
)
def test_folds_hold_out_each_image_once_with_its_group_and_duplicates(entries, fold_count):
    samples = [
        make_sample(i, "xy"[i % 2], digest=f"d{digest_index}", group=group)
        for i, (digest_index, group) in enumerate(entries)
    ]
    samples += [make_sample(100 + i, "xyz"[i]) for i in range(3)]
    folds = make_sample_folds(samples, fold_count)
    assert sorted(sample.name for f in folds for sample in f.held_out) == sorted(
        sample.name for sample in samples
    )
    for fold in folds:
        assert fold.held_out
        for key in ("digest", "group"):
            held_out = {getattr(sample, key) for sample in fold.held_out} - {None}
            assert held_out.isdisjoint(getattr(sample, key) for sample in fold.training)


def test_folds_exclude_test_split():
    samples = [make_sample(i, split="test" if i < 4 else "train") for i in range(10)]
    assert {
        sample.name
        for fold in make_sample_folds(samples, 2)
        for sample in fold.training + fold.held_out
    } == set("456789")


@pytest.mark.usefixtures("single_thread")
def test_killed_study_resumes_to_same_scores_and_opens_as_model(tmp_path):
    draw_polyp_set(data := tmp_path / "data", 30)
    command = ["crossval", "demo_seg", "--data", data, "--folds", 3, "--epochs", 2, "--size", 32]
    reference_study, interrupted_study = tmp_path / "uninterrupted", tmp_path / "interrupted"
    run_cli(*command, "--out", reference_study, "--device", "cpu,cpu")
    process = subprocess.Popen(
        to_strings(*CLI_COMMAND, *command, "--out", interrupted_study, "--device", "cpu"),
        env=make_subprocess_environment(),
    )
    while process.poll() is None and not (interrupted_study / "fold2/last.pth").exists():
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert "not all of its folds" in get_cli_error("test", interrupted_study)
    interrupted_study = interrupted_study.rename(tmp_path / "moved")
    run_cli(*command, "--out", interrupted_study, "--device", "cpu")
    assert read_scores(interrupted_study / "pooled") == read_scores(reference_study / "pooled")

    fold_by_image = {
        Path(row["image"]).stem: row["fold"] for row in read_csv_rows(reference_study / "folds.csv")
    }
    pooled_rows = {
        row["image"]: row for row in read_csv_rows(reference_study / "pooled/per_image.csv")
    }
    assert pooled_rows.keys() == fold_by_image.keys() == {f"{n:03}" for n in range(30)}
    fold_dice_scores = []
    for fold_number in "123":  # Each fold is an ordinary run that is tested on its held-out images.
        fold_scores = em.test(reference_study / f"fold{fold_number}", device="cpu")
        assert fold_scores.protocol["left_out"] == {}
        for row in read_csv_rows(fold_scores.directory / "per_image.csv"):
            assert fold_by_image[row["image"]] == fold_number
            assert float(row["peak"]) == pytest.approx(
                float(pooled_rows[row["image"]]["peak"]), abs=1e-3
            )
        fold_dice_scores.append(fold_scores.sets["data"]["mDice"])
    statistics = read_scores(reference_study / "pooled")["protocol"]["between_folds"]["data, mDice"]
    assert statistics["sd"] == pytest.approx(np.std(fold_dice_scores, ddof=1), abs=1e-3)
    assert (
        em.compare(reference_study / "pooled", interrupted_study / "pooled").differences[0].mean
        == 0
    )

    image = data / "images/000.png"
    fold_probabilities = [
        em.Predictor(reference_study / f"fold{n}")(image).probabilities for n in "123"
    ]
    assert np.allclose(
        em.Predictor(reference_study)(image).probabilities, np.mean(fold_probabilities, axis=0)
    )
    assert "every one of these images" in get_cli_error("test", reference_study, "--data", data)
    assert "other folds" in get_cli_error(*command, "--out", reference_study, "--folds", 2)
    assert "train_cfg differ" in get_cli_error(*command, "--out", reference_study, "--epochs", 3)


def test_study_is_evaluated_on_excluded_test_split(tmp_path, synthetic_class_dataset):
    paths = sorted(synthetic_class_dataset.glob("*/*.png"))
    rows = [f"{p},{p.parent.name},{'train' if i % 5 else 'test'}" for i, p in enumerate(paths)]
    (data := tmp_path / "all.csv").write_text("\n".join(["image,label,split", *rows]))
    em.crossval("demo_cls", data=data, folds=2, out=tmp_path / "study", **SHORT_RUN_OPTIONS)
    assert [summary["images"] for summary in em.test(tmp_path / "study").sets.values()] == [12]


def test_classifier_study_holds_out_one_centre_per_fold(tmp_path, synthetic_class_dataset):
    paths = sorted(synthetic_class_dataset.glob("*/*.png"))
    rows = [f"{path},{path.parent.name},centre {index % 2}" for index, path in enumerate(paths)]
    (tmp_path / "all.csv").write_text("\n".join(["image,label,set", *rows]))
    pooled_result = em.crossval(
        "demo_cls",
        data=tmp_path / "all.csv",
        folds="set",
        out=tmp_path / "out",
        **SHORT_RUN_OPTIONS,
    )
    assert {name: summary["images"] for name, summary in pooled_result.sets.items()} == {
        "centre 0": 30,
        "centre 1": 30,
    }
    assert "held-out sets, accuracy between folds" in repr(pooled_result)
    first_digests, second_digests = (
        set(load_checkpoint(tmp_path / f"out/fold{n}/best.pth")["meta"]["seen"]) for n in "12"
    )
    assert (len(first_digests), len(second_digests), first_digests & second_digests) == (
        30,
        30,
        set(),
    )


def test_study_excludes_training_images_of_initial_model(
    tmp_path, seg_run, synthetic_polyp_dataset
):
    data = shutil.copytree(synthetic_polyp_dataset, tmp_path / "data")
    pooled_result = em.crossval(
        start_from=seg_run, data=data, folds=2, out=tmp_path / "out", **SHORT_RUN_OPTIONS
    )
    assert (pooled_result.sets["data"]["images"], pooled_result.protocol["left_out"]) == (
        7,
        {"data": 63},
    )
    other_model = em.export(seg_run, tmp_path / "other_model.safetensors", int8=True)
    with pytest.raises(UserError, match="another --from"):
        em.crossval(
            start_from=other_model, data=data, folds=2, out=tmp_path / "out", **SHORT_RUN_OPTIONS
        )
