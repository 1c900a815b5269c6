"""Tests that need a GPU. tools/check_gpu.sh runs them."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from fused_norm_errors import measure_fused_norm_errors
from helpers import REPOSITORY_ROOT, load_checkpoint, make_subprocess_environment, to_strings

import enformer_mm as em
from enformer_mm.acceleration.fused_norm import supports_fused_norm

pytestmark = pytest.mark.cuda


def train_on_gpu(directory, data, **options):
    return em.train("demo_seg", data=data, work_dir=directory, size=64, device="cuda", **options)


def compute_dice(run, data, **options):
    return em.test(run, data=data, device="cuda", **options).sets["polyps"]["Dice"]


def predict_probabilities(data, model, device, **options):
    frames = sorted((data / "images").iterdir())[:5]
    predictor = em.Predictor(model, device, batch_size=3, **options)
    return np.concatenate([result.probabilities.ravel() for result in predictor(frames)])


@pytest.fixture(scope="module")
def gpu_run(tmp_path_factory, synthetic_polyp_dataset):
    return train_on_gpu(tmp_path_factory.mktemp("runs") / "gpu", synthetic_polyp_dataset)


def test_gpu_run_learns_and_resumes_on_cpu(gpu_run, synthetic_polyp_dataset):
    assert compute_dice(gpu_run, synthetic_polyp_dataset) > 0.8
    assert len(em.train(work_dir=gpu_run, resume=True, epochs=9, device="cpu").history) == 9


def test_float32_inference_matches_cpu(gpu_run, synthetic_polyp_dataset):
    gpu_probabilities, cpu_probabilities = (
        predict_probabilities(synthetic_polyp_dataset, gpu_run, device)
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(gpu_probabilities, cpu_probabilities, atol=2e-4)


def test_float16_training_learns_with_loss_scaling(tmp_path, synthetic_polyp_dataset, monkeypatch):
    monkeypatch.setattr(
        "enformer_mm.engine.optim_wrapper.get_autocast_dtype", lambda device: torch.float16
    )
    assert (
        compute_dice(train_on_gpu(tmp_path, synthetic_polyp_dataset), synthetic_polyp_dataset) > 0.8
    )
    assert "loss_scaler" in load_checkpoint(tmp_path / "last.pth")["optimizer"]


def test_classifier_learns_on_gpu(tmp_path, synthetic_class_dataset):
    run = em.train("demo_cls", data=synthetic_class_dataset, work_dir=tmp_path, device="cuda")
    assert run.history[-1]["loss"] < run.history[0]["loss"]


@pytest.mark.parametrize("keys", [["compile"], ["cuda_graphs"], ["compile", "cuda_graphs"]])
def test_training_learns_with_compile_and_cuda_graphs(tmp_path, synthetic_polyp_dataset, keys):
    assert (
        compute_dice(
            train_on_gpu(tmp_path, synthetic_polyp_dataset, cfg_options=dict.fromkeys(keys, True)),
            synthetic_polyp_dataset,
        )
        > 0.8
    )


def test_compiled_inference_handles_partial_batch(gpu_run, synthetic_polyp_dataset):
    compiled_probabilities = predict_probabilities(
        synthetic_polyp_dataset, gpu_run, "cuda", amp=True, compile=True
    )
    assert (
        np.abs(
            compiled_probabilities - predict_probabilities(synthetic_polyp_dataset, gpu_run, "cpu")
        ).mean()
        < 0.005
    )


def test_onnx_cuda_provider_matches_cpu(tmp_path, gpu_run, synthetic_polyp_dataset):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    em.export(gpu_run, path := tmp_path / "model.onnx")
    assert "CUDAExecutionProvider" in em.Predictor(path, "cuda").backends[0].session.get_providers()
    gpu_probabilities, cpu_probabilities = (
        predict_probabilities(synthetic_polyp_dataset, path, device) for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(gpu_probabilities, cpu_probabilities, atol=1e-3)


def test_dist_train_runs_on_available_gpus(tmp_path, synthetic_polyp_dataset):
    """Run dist_train.sh, which uses NCCL and SyncBatchNorm if there are two or more GPUs."""
    options = ["--data", synthetic_polyp_dataset, "--work-dir", tmp_path, "--size", 64]
    command = [REPOSITORY_ROOT / "tools/dist_train.sh", "demo_seg", 4, *options]
    environment = make_subprocess_environment(PYTHON=sys.executable)
    subprocess.run(
        to_strings(*command, "--cfg-options", "sync_bn=torch"), env=environment, check=True
    )
    assert load_checkpoint(tmp_path / "last.pth")["meta"]["iter"] == 8 * 56 // 8
    assert compute_dice(tmp_path, synthetic_polyp_dataset, processes=2) > 0.8


@pytest.mark.parametrize("options", [{"sync_bn": "torch"}, {"cuda_graphs": True}])
def test_nccl_trains_with_world_size_one(tmp_path, synthetic_polyp_dataset, options):
    """Run the collectives and the DDP wrapper on a single GPU."""
    torch.cuda.set_device(0)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        run = train_on_gpu(tmp_path, synthetic_polyp_dataset, cfg_options=options)
    finally:
        torch.distributed.destroy_process_group()
    assert compute_dice(run, synthetic_polyp_dataset) > 0.8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("channels", "groups", "side_length"), [(24, 4, 9), (320, 32, 22), (64, 32, 200)]
)
def test_fused_norm_matches_torch_in_float64(channels, groups, side_length, dtype):
    assert supports_fused_norm(torch.device("cuda"))
    errors = measure_fused_norm_errors(channels, groups, side_length, dtype, "cuda")
    assert max(errors) < (1e-5 if dtype is torch.float32 else 5e-3)


def test_predictor_replays_graphs_for_new_frames(gpu_run, synthetic_polyp_dataset):
    frames = sorted((synthetic_polyp_dataset / "images").iterdir())[:11]
    gpu_predictor = em.Predictor(gpu_run, "cuda", batch_size=2, cuda_graphs=True)
    cpu_predictor = em.Predictor(gpu_run, "cpu")
    for actual, expected in zip(gpu_predictor(frames), cpu_predictor(frames), strict=True):
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=2e-4)
    assert any(gpu_predictor.backends[0].network.graphs.values())
