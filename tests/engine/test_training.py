"""Tests of training, fine-tuning and resuming."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from fast_training import fast_training  # noqa: F401
from helpers import (
    REPOSITORY_ROOT,
    get_cli_error,
    have_equal_weights,
    load_checkpoint,
    read_csv_rows,
    read_scores,
    run_cli,
    write_mask_dataset,
)
from mmengine.optim import OptimWrapper

from enformer_mm.checkpoints.runs import RunDirectory
from enformer_mm.configuration.loading import load_config
from enformer_mm.data.synthetic import draw_polyp_set
from enformer_mm.engine import memory
from enformer_mm.engine.hooks import RunCheckpointHook
from enformer_mm.engine.loaders import StepSampler
from enformer_mm.engine.schedule import OneCycle

TINY_OPTIONS = ["--epochs", 1, "--size", 32, "--device", "cpu"]
ONE_STEP_OPTIONS = [*TINY_OPTIONS, "--steps", 1]


@pytest.fixture(scope="module")
def tiny_dataset(tmp_path_factory):
    """Return the directory of a dataset of 20 small images, 16 of them in the training split."""
    return write_mask_dataset(tmp_path_factory.mktemp("tiny") / "data", range(20))


def test_run_converges_and_writes_its_files(seg_run):
    for name in (
        "config.py",
        "splits.json",
        "best.pth",
        "last.pth",
        "curves.png",
        "test/report.html",
    ):
        assert (seg_run / name).is_file()
    result = read_scores(seg_run / "test")
    assert result["sets"]["polyps"]["Dice"] > 0.8
    assert (result["sets"]["polyps"]["images"], result["protocol"]["left_out"]) == (
        7,
        {"polyps": 63},
    )
    best_score = max(
        entry["polyp/score"] for entry in load_checkpoint(seg_run / "last.pth")["meta"]["history"]
    )
    assert load_checkpoint(seg_run / "best.pth")["meta"]["history"][-1]["polyp/score"] == best_score


def test_score_reproduces_test_scores_from_saved_maps(tmp_path, seg_run):
    draw_polyp_set(tmp_path / "new", 6, seed=5)
    run_cli("test", seg_run, "--data", tmp_path / "new", "--out", tmp_path / "tested", "--tta")
    run_cli("score", tmp_path / "tested/maps", tmp_path / "new", "--out", tmp_path / "scored")
    assert read_scores(tmp_path / "scored")["sets"] == read_scores(tmp_path / "tested")["sets"]
    assert read_scores(tmp_path / "tested")["sets"]["new"]["Dice"] > 0.8


def test_config_with_checkpoint_uses_trained_input_size(tmp_path, seg_run, synthetic_polyp_dataset):
    run_cli(
        "test",
        "demo_seg",
        seg_run / "best.pth",
        "--data",
        synthetic_polyp_dataset,
        "--out",
        tmp_path,
        "--device",
        "cpu",
    )
    assert read_scores(tmp_path)["sets"] == read_scores(seg_run / "test")["sets"]


def test_fine_tuning_inherits_training_image_index(
    tmp_path, seg_run, synthetic_polyp_dataset, capsys
):
    new_data, fine_tuned_run = tmp_path / "new_data", tmp_path / "tuned"
    draw_polyp_set(new_data, 20, seed=1)
    run_cli(
        "train",
        "--from",
        seg_run,
        "--data",
        new_data,
        "--work-dir",
        fine_tuned_run,
        "--freeze-encoders",
        *ONE_STEP_OPTIONS,
    )
    assert " before, " in capsys.readouterr().out
    assert have_equal_weights(seg_run / "best.pth", fine_tuned_run / "last.pth", "encoders")
    assert not have_equal_weights(seg_run / "best.pth", fine_tuned_run / "last.pth", "decode_head")

    merged_data = tmp_path / "moved"
    draw_polyp_set(merged_data, 3, seed=2)
    for prefix, source in (("a", synthetic_polyp_dataset), ("b", new_data)):
        for path in source.glob("*/*.png"):
            shutil.copyfile(path, merged_data / path.parent.name / f"{prefix}{path.name}")
    run_cli("test", fine_tuned_run, "--data", merged_data)
    held_out_names = {
        prefix + entry["name"]
        for prefix, run in (("a", seg_run), ("b", fine_tuned_run))
        for entry in json.loads((run / "splits.json").read_text())["test"]
    }
    assert {
        row["image"] for row in read_csv_rows(fine_tuned_run / "test/per_image.csv")
    } == held_out_names | {
        "000",
        "001",
        "002",
    }


def test_run_splits_negatives_and_stores_calibrated_operating_point(tmp_path, tiny_dataset):
    draw_polyp_set(tmp_path / "clean", 10, seed=3)
    shutil.rmtree(tmp_path / "clean/masks")  # --negatives rejects frames with annotated lesions.
    data = ["--data", tiny_dataset, "--negatives", tmp_path / "clean/images"]
    run = tmp_path / "run"
    options = [*ONE_STEP_OPTIONS, "--cfg-options", "val_evaluator.calibrate=True"]
    run_cli("train", "demo_seg", *data, "--work-dir", run, *options)
    run_cli("test", run, *data)
    assert "false_alarm_rate" in read_scores(run / "test")["sets"]["polyp-free"]
    operating_point = load_checkpoint(run / "best.pth")["meta"]["operating_point"]
    assert len(operating_point) == 3
    assert operating_point.items() <= read_scores(run / "test")["protocol"].items()


def test_copied_run_resumes_with_moved_data_without_changing_original(
    tmp_path, seg_run, synthetic_polyp_dataset
):
    original_contents = {path: path.read_bytes() for path in seg_run.glob("*.*")}
    copied_run, data = (
        shutil.copytree(seg_run, tmp_path / "copy"),
        shutil.copytree(synthetic_polyp_dataset, tmp_path / "data"),
    )
    resume_command = ["train", "--resume", "--work-dir", copied_run, "--data", data]
    assert "different input size" in get_cli_error(*resume_command, "--size", 32)
    assert "not of enformer" in get_cli_error("train", "enformer", *resume_command[1:])
    run_cli(*resume_command, "--epochs", 9)
    assert load_checkpoint(copied_run / "last.pth")["meta"]["epoch"] == 9
    assert original_contents == {path: path.read_bytes() for path in original_contents}
    name = json.loads((copied_run / "splits.json").read_text())["train"][0]["name"]
    for path in data.glob(f"*/{name}.png"):
        path.unlink()
    assert f"{name}: this run used the image" in get_cli_error(*resume_command)


def test_retesting_keeps_first_result_and_score_excludes_same_images(
    tmp_path, seg_run, synthetic_polyp_dataset
):
    run = shutil.copytree(seg_run, tmp_path / "run")
    for _ in range(2):
        run_cli("test", run, "--data", synthetic_polyp_dataset, "--tta")
    assert [
        read_scores(directory)["protocol"]["tta"] for directory in sorted(run.glob("test*"))
    ] == [
        False,
        True,
    ]
    run_cli("score", run / "test/maps", synthetic_polyp_dataset, "--out", tmp_path / "scored")
    assert read_scores(tmp_path / "scored")["sets"] == read_scores(run / "test")["sets"]
    assert read_scores(tmp_path / "scored")["protocol"]["left_out"] == {"polyps": 63}


def test_fine_tuning_excludes_trained_images_from_validation(
    tmp_path, seg_run, synthetic_polyp_dataset
):
    data, run = shutil.copytree(synthetic_polyp_dataset, tmp_path / "data"), tmp_path / "run"
    draw_polyp_set(tmp_path / "more", 40, seed=9)
    for path in (tmp_path / "more").glob("*/*.png"):
        path.rename(data / path.parent.name / f"new{path.name}")
    run_cli(
        "train",
        "--from",
        seg_run,
        "--data",
        data,
        "--work-dir",
        run,
        "--split-seed",
        1,
        *ONE_STEP_OPTIONS,
    )
    initial_split, fine_tuning_split = (
        json.loads((directory / "splits.json").read_text()) for directory in (seg_run, run)
    )
    assert 0 < len(fine_tuning_split["val"]) < 11
    assert not {entry["digest"] for entry in initial_split["train"]} & {
        entry["digest"] for entry in fine_tuning_split["val"]
    }


def test_train_preserves_user_config_and_detects_edit_on_resume(tmp_path, tiny_dataset):
    text = f"_base_ = {str(REPOSITORY_ROOT / 'configs/demo_seg.py')!r}\n"
    (config := tmp_path / "config.py").write_text(text)
    train_command = ["train", config, "--data", tiny_dataset, *ONE_STEP_OPTIONS, "--work-dir"]
    assert "would be replaced" in get_cli_error(*train_command, tmp_path)
    assert config.read_text() == text
    run_cli(*train_command, tmp_path / "run")
    config.write_text(text + "total_batch_size = 4\n")
    assert "has changed since" in get_cli_error(*train_command, tmp_path / "run", "--resume")


@pytest.mark.parametrize(("best_from", "expected"), [(0, 2), (3, 4), (9, 2)])
def test_checkpoint_hook_selects_best_epoch(best_from, expected):
    hook = RunCheckpointHook("score", best_from)
    hook.history = [
        dict(epoch=n, score=score) for n, score in enumerate([0.9, 0.9, 0.6, 0.7, 0.5], 1)
    ]
    assert hook._find_best_entry()["epoch"] == expected


def test_checkpoint_hook_ignores_unsaved_epoch_after_resume(tmp_path):
    torch.save({"meta": {"epoch": 2}, "state_dict": {"w": torch.ones(1)}}, tmp_path / "best.pth")
    history = [dict(epoch=2, score=0.9), dict(epoch=3, score=0.8)]
    hook = RunCheckpointHook("score", best_from=3)
    runner = SimpleNamespace(is_resuming=True, directory=RunDirectory(tmp_path))
    hook.after_load_checkpoint(runner, {"meta": {"history": history}})
    hook.history.append(dict(epoch=4, score=0.7))
    assert hook._find_best_entry()["epoch"] == 4


def test_memory_estimate_detects_step_that_exceeds_ram(monkeypatch):
    # Lite Mini saves about 1 GiB of activations for each of the 16 images in a step.
    cfg = load_config("enformer_lite_mini")
    cfg.device = "cpu"
    for gibibytes, expected in ((16, True), (40, False)):
        monkeypatch.setattr(memory, "get_physical_memory", lambda size=gibibytes * 2**30: size)
        assert memory.is_memory_insufficient(cfg) is expected


def test_train_and_test_reject_invalid_arguments(tmp_path, seg_run, tiny_dataset):
    train_command = ["train", "demo_seg", "--data", tiny_dataset, "--work-dir"]
    assert "--resume" in get_cli_error(*train_command, seg_run)
    assert "inside the input" in get_cli_error(*train_command, tiny_dataset / "run")
    assert "multiple of 32" in get_cli_error(*train_command, tmp_path, "--size", 100)
    assert "shared evenly" in get_cli_error(*train_command, tmp_path, "--accumulate", 3)
    for option, expected_message in (
        ("optim_wraper.optimizer.lr=1", "nothing reads optim_wraper"),
        ("model.decode_head.chanels=8", "chanels"),
        ("train_dataloader.batch_size=2", "contradicts total_batch_size"),
    ):
        assert expected_message in get_cli_error(*train_command, tmp_path, "--cfg-options", option)
    assert "not classes" in get_cli_error("train", "demo_cls", *train_command[2:], tmp_path)
    assert "enformer_lite_mini" in get_cli_error("train", "no_such_config")
    assert "--no-pretrained" in get_cli_error(
        "train", "enformer_lite_mini", *train_command[2:], tmp_path
    )
    assert "not a trained run" in get_cli_error("test", tmp_path)
    assert "do not fit" in get_cli_error(
        "test",
        "enformer_lite_mini",
        seg_run / "best.pth",
        "--data",
        tiny_dataset,
        "--out",
        tmp_path,
    )


def test_gradient_accumulation_preserves_step_count(tmp_path, tiny_dataset):
    for accumulation_count in (1, 2):
        run = tmp_path / str(accumulation_count)
        options = ["--work-dir", run, "--accumulate", accumulation_count, *TINY_OPTIONS]
        run_cli("train", "demo_seg", "--data", tiny_dataset, *options)
        assert load_checkpoint(run / "last.pth")["optimizer"]["state"][0]["step"] == 16 // 8


def test_mixed_precision_run_logs_to_tensorboard(tmp_path, tiny_dataset):
    backend = "visualizer.vis_backends.0.type=TensorboardVisBackend"
    options = ["--work-dir", tmp_path, *ONE_STEP_OPTIONS, "--amp", "--cfg-options", backend]
    run_cli("train", "demo_seg", "--data", tiny_dataset, *options)
    assert b"polyp/score" in next(tmp_path.rglob("events.out.tfevents*")).read_bytes()


def test_step_sampler_yields_same_images_for_any_process_count(monkeypatch):
    def sample_epoch(rank, world_size):
        monkeypatch.setattr("mmengine.dataset.sampler.get_dist_info", lambda: (rank, world_size))
        return list(StepSampler(range(37), seed=0, total_batch_size=16))

    single_process_entries = sample_epoch(0, 1)
    assert len({index for index, _ in single_process_entries}) == 32
    assert sorted(single_process_entries[:16]) == sorted(
        entry for rank in range(4) for entry in sample_epoch(rank, 4)[:4]
    )


@pytest.mark.parametrize("accumulation_count", [1, 2])
def test_one_cycle_matches_torch_scheduler(accumulation_count):
    def build_optimizer():
        return torch.optim.AdamW(
            [{"params": [torch.zeros(1, requires_grad=True)], "lr": lr} for lr in (1e-4, 1e-3)]
        )

    actual_optimizer, reference_optimizer = build_optimizer(), build_optimizer()
    scheduler = OneCycle(
        OptimWrapper(actual_optimizer, accumulation_count),
        end=50 * accumulation_count,
        by_epoch=False,
    )
    reference_scheduler = torch.optim.lr_scheduler.OneCycleLR(
        reference_optimizer, [1e-4, 1e-3], total_steps=50
    )
    for _ in range(50):
        for actual, reference in zip(
            actual_optimizer.param_groups, reference_optimizer.param_groups, strict=True
        ):
            assert (actual["lr"], *actual["betas"]) == pytest.approx(
                (reference["lr"], *reference["betas"]), rel=1e-9
            )
        reference_optimizer.step()
        reference_scheduler.step()
        for _ in range(accumulation_count):
            scheduler.step()
