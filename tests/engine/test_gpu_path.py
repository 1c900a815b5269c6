"""CPU tests of the GPU optimizations. The tests that require a GPU are in test_cuda.py."""

import copy
import logging
import shutil
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import REPOSITORY_ROOT, load_checkpoint, make_noise_image
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.model import ExponentialMovingAverage
from mmengine.optim import LinearLR, OptimWrapper
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from networks import build_network
from torch.overrides import TorchFunctionMode

import enformer_mm as em
from enformer_mm.acceleration.plan import ExecutionMode, accelerate_network
from enformer_mm.engine import distributed, hooks
from enformer_mm.engine.averaging import BatchedMovingAverage
from enformer_mm.engine.batches import BatchToDeviceHook, collate_stacked
from enformer_mm.engine.optim_wrapper import EnformerOptimWrapper, configure_optim_wrapper
from enformer_mm.engine.process_group import GPU_OFFSET_VARIABLE, LaunchOptions
from enformer_mm.engine.run_config import apply_launch_options
from enformer_mm.engine.runner import EnformerRunner
from enformer_mm.errors import UserError
from enformer_mm.inference.torch_backend import resize_on_device
from enformer_mm.postprocessing.resize import resize_frame

CPU = torch.device("cpu")
PER_MODULE_LR_OPTIONS = {
    "optim_wrapper.paramwise_cfg": dict(custom_keys={"encoders.0": dict(lr_mult=0.1)})
}
GRADIENT_CLIPPING_OPTIONS = {"optim_wrapper.clip_grad": dict(max_norm=1.0)}


def run_short_training(directory, data, config="demo_seg", *, options, **train_arguments):
    train_arguments = dict(epochs=1, size=32, device="cpu") | train_arguments
    return em.train(config, data=data, work_dir=directory, cfg_options=options, **train_arguments)


def register_extra_hook(monkeypatch, hook):
    """Register `hook` in every runner that is built afterwards."""
    register_default_hooks = EnformerRunner.register_default_hooks

    def register_hooks(runner, *arguments):
        register_default_hooks(runner, *arguments)
        runner.register_hook(hook, 0)

    monkeypatch.setattr(EnformerRunner, "register_default_hooks", register_hooks)


class SyncCounter(TorchFunctionMode, Hook):
    """A hook that counts the calls per training step that would synchronize with a GPU."""

    SYNCING_METHODS = frozenset(
        [
            "item",
            "tolist",
            "numpy",
            "cpu",
            "nonzero",
            "__bool__",
            "__float__",
            "__int__",
            "new_tensor",
        ]
    )

    def __init__(self):
        super().__init__()
        self.counts, self.step = Counter(), None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_list_indexing = func.__name__ == "__getitem__" and any(
            isinstance(value, list)
            for value in (args[1] if isinstance(args[1], tuple) else args[1:])
        )
        # Integer tensors are on the host: the loader's, and the EMA's step count.
        if (
            func.__name__ in self.SYNCING_METHODS and args[0].is_floating_point()
        ) or is_list_indexing:
            self.counts[self.step] += 1
        return func(*args, **kwargs or {})

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.step = batch_idx

    def after_train_epoch(self, runner):
        self.step = None


@pytest.mark.parametrize("config", ["demo_seg", "demo_cls"])
def test_training_synchronizes_only_at_log_intervals(
    tmp_path, synthetic_polyp_dataset, synthetic_class_dataset, config, monkeypatch
):
    register_extra_hook(monkeypatch, sync_counter := SyncCounter())
    options = GRADIENT_CLIPPING_OPTIONS | {
        "total_batch_size": 2,
        "default_hooks.logger.interval": 3,
    }
    options["custom_hooks"] = [dict(type="EMAHook", update_buffers=True)]
    if config == "demo_seg":
        options["model.decode_head.upsample"] = 4
    with sync_counter:
        run_short_training(
            tmp_path,
            synthetic_polyp_dataset if config == "demo_seg" else synthetic_class_dataset,
            config,
            steps=7,
            options=options,
        )
    assert [sync_counter.counts[step] for step in range(7)] == [0, 0, 1, 0, 0, 1, 1]
    log = next(tmp_path.rglob("*.log")).read_text()
    assert log.count("grad_norm: ") == 2


def test_optimizer_merges_groups_with_equal_settings(tmp_path, synthetic_polyp_dataset):
    run_short_training(tmp_path, synthetic_polyp_dataset, steps=1, options=PER_MODULE_LR_OPTIONS)
    groups = load_checkpoint(tmp_path / "last.pth")["optimizer"]["param_groups"]
    assert [group["initial_lr"] for group in groups] == pytest.approx([3e-4, 3e-3])
    assert sum(len(group["params"]) for group in groups) == len(
        [*build_network("demo_seg").parameters()]
    )


def test_optimizer_resumes_exactly_from_unmerged_state():
    def build_optimizer(wrapper, weights, **options):
        groups = [dict(params=[weight], lr=(0.1, 0.01)[i % 2]) for i, weight in enumerate(weights)]
        wrapper = wrapper(torch.optim.AdamW(groups), **options)
        return wrapper, LinearLR(wrapper, end=9, by_epoch=False)

    def run_step(wrapper, scheduler, weights):
        wrapper.update_params(sum((weight**3).sum() for weight in weights))
        scheduler.step()

    weights = [torch.randn(size, requires_grad=True) for size in range(1, 6)]
    upstream = build_optimizer(OptimWrapper, weights)
    run_step(*upstream, weights)
    copied_weights = copy.deepcopy(weights)
    wrapper, scheduler = build_optimizer(EnformerOptimWrapper, copied_weights, device_type="cpu")
    wrapper.load_state_dict(copy.deepcopy(upstream[0].state_dict()))
    scheduler.load_state_dict(wrapper.merge_scheduler_state(upstream[1].state_dict()))
    for _ in range(3):
        run_step(*upstream, weights)
        run_step(wrapper, scheduler, copied_weights)
    assert len(wrapper.optimizer.param_groups) == 2
    assert scheduler.base_values == [0.1, 0.01, 0.001]
    torch.testing.assert_close(copied_weights, weights, rtol=0, atol=0)


def test_format_1_run_resumes_with_merged_groups(tmp_path):
    fixture_directory = REPOSITORY_ROOT / "tests/fixtures/format1"
    run, initial_checkpoint = (
        shutil.copytree(fixture_directory / "seg", tmp_path / "run"),
        load_checkpoint(fixture_directory / "seg/last.pth"),
    )
    assert len(initial_checkpoint["optimizer"]["param_groups"]) > 2
    epochs = initial_checkpoint["meta"]["epoch"] + 1
    em.train(
        work_dir=run, resume=True, data=fixture_directory / "polyps", epochs=epochs, device="cpu"
    )
    resumed_checkpoint = load_checkpoint(run / "last.pth")
    assert len(resumed_checkpoint["optimizer"]["param_groups"]) == 2
    assert {int(value["step"]) for value in resumed_checkpoint["optimizer"]["state"].values()} == {
        resumed_checkpoint["meta"]["iter"]
    }


@pytest.mark.parametrize(("capability", "dtype"), [((9, 0), "bfloat16"), ((7, 0), "float16")])
def test_only_float16_scales_the_loss(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    wrapper_config = dict(type="AmpOptimWrapper", loss_scale="dynamic", optimizer=dict(type="SGD"))
    assert (
        configure_optim_wrapper(wrapper_config, torch.device("cuda"), mixed=True)["dtype"] == dtype
    )
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(1)
    optimizer = torch.optim.SGD(layer.parameters(), 1.0)
    wrapper = EnformerOptimWrapper(optimizer, "cpu", dtype, clip_grad=dict(max_norm=0.125))
    with wrapper.optim_context(layer):
        output = layer(torch.ones(1))
    wrapper.update_params(output.float().sum() / 4)
    assert output.dtype == getattr(torch, dtype)
    assert (layer.weight.item(), wrapper.deferred_scalars["grad_norm"]) == pytest.approx(
        (0.875, 0.25), 1e-4
    )
    assert ("loss_scaler" in wrapper.state_dict()) is (dtype == "float16")


@pytest.mark.parametrize("preprocessor_type", ["SegDataPreProcessor", "MultiScalePreProcessor"])
@pytest.mark.parametrize(("side_length", "max_label"), [(64, 255), (40, 255), (64, 300)])
def test_uint8_batch_transfer_preserves_values(preprocessor_type, side_length, max_label):
    def make_samples():
        torch.manual_seed(0)
        masks = torch.randint(max_label + 1, (3, 1, side_length, side_length))
        images = torch.randint(256, (3, 3, side_length, side_length), dtype=torch.uint8)
        return [
            dict(inputs=image, data_samples=SegDataSample(gt_sem_seg=PixelData(data=mask)))
            for image, mask in zip(images, masks, strict=True)
        ]

    def preprocess_batch(batch):
        batch = preprocessor(batch, training=True)
        return batch["inputs"], [sample.gt_sem_seg.data for sample in batch["data_samples"]]

    preprocessor = build_network(
        dict(
            type=preprocessor_type, mean=[9, 8, 7], std=[2, 3, 4], bgr_to_rgb=True, size_divisor=32
        )
    )
    expected = preprocess_batch(pseudo_collate(make_samples()))
    accelerate_network(preprocessor, ExecutionMode.TRAINING, CPU)
    batch = collate_stacked(make_samples(), with_labels=True)
    assert batch["inputs"].dtype == torch.uint8
    assert batch["gt_sem_seg"].dtype == (torch.uint8 if max_label == 255 else torch.int64)
    BatchToDeviceHook().before_train_iter(Config(dict(device="cpu")), 0, batch)
    torch.testing.assert_close(preprocess_batch(batch), expected, rtol=0, atol=0)


def test_batched_average_matches_mmengine():
    layer = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    averages = [
        average_type(layer, 0.1, interval=2, update_buffers=True)
        for average_type in (BatchedMovingAverage, ExponentialMovingAverage)
    ]
    for _ in range(6):
        layer(torch.randn(4, 3))
        layer[0].weight.data += 1
        for average in averages:
            average.update_parameters(layer)
    torch.testing.assert_close(*(average.state_dict() for average in averages), rtol=0, atol=0)


def test_training_continues_during_checkpoint_write(tmp_path, synthetic_polyp_dataset, monkeypatch):
    second_epoch_finished, write_checkpoint, saved_progress = (
        threading.Event(),
        hooks.write_checkpoint,
        [],
    )

    class SecondEpochHook(Hook):
        def after_train_epoch(self, runner):
            if runner.epoch == 1:
                second_epoch_finished.set()

    def write_checkpoint_after_second_epoch(path, contents):
        assert second_epoch_finished.wait(60)
        step_count = contents["state_dict"]["decode_head.fusion.fuse.1.num_batches_tracked"]
        saved_progress.append((len(contents["meta"]["history"]), int(step_count)))
        write_checkpoint(path, contents)

    register_extra_hook(monkeypatch, SecondEpochHook())
    monkeypatch.setattr(hooks, "write_checkpoint", write_checkpoint_after_second_epoch)
    run_short_training(tmp_path, synthetic_polyp_dataset, epochs=2, steps=1, options={})
    assert set(saved_progress) == {(1, 1), (2, 2)}


@pytest.mark.parametrize(("config", "expected_graph_count"), [("demo_seg", 3), ("demo_cls", 1)])
def test_network_compiles_once_without_graph_breaks(
    tmp_path, synthetic_polyp_dataset, synthetic_class_dataset, config, expected_graph_count
):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    data, ema_hooks = (
        synthetic_polyp_dataset if config == "demo_seg" else synthetic_class_dataset,
        [dict(type="EMAHook")],
    )
    histories = [
        run_short_training(
            tmp_path / str(index), data, config, epochs=2, steps=2, options=options
        ).history
        for index, compile_option in enumerate([False, dict(backend="eager", fullgraph=True)])
        for options in [{"compile": compile_option, "custom_hooks": ema_hooks}]
    ]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == expected_graph_count
    assert histories[1][-1]["loss"] == pytest.approx(histories[0][-1]["loss"], rel=0.02)


@pytest.mark.parametrize("name", ["enformer_lite_mini", "enformer"])
def test_paper_networks_train_without_graph_breaks(name):
    torch._dynamo.reset()
    small_encoders = [
        dict(type="TimmEncoder", model_name="pvt_v2_b0", depths=(1, 1, 1, 1)),
        dict(type="CBEncoder"),
    ]
    model = build_network(name, **(dict(encoders=small_encoders) if name == "enformer" else {}))
    accelerate_network(
        model, ExecutionMode.TRAINING, torch.device("cuda"), mixed=True, compiled=True
    )
    with torch.autocast("cpu", torch.bfloat16):
        logits = torch.compile(model, fullgraph=True, backend="eager")(torch.randn(2, 3, 64, 64))
    logits.float().sum().backward()
    assert all(parameter.grad is not None for parameter in model.decode_head.parameters())


def test_partial_batch_is_padded_to_avoid_recompilation(monkeypatch):
    recorded_calls = []

    def mock_compile(network, **options):
        return lambda x: (
            recorded_calls.append((len(x), torch.backends.cudnn.allow_tf32)),
            network(x),
        )[1]

    monkeypatch.setattr(torch, "compile", mock_compile)
    run, frames = (
        REPOSITORY_ROOT / "tests/fixtures/format1/seg",
        [make_noise_image(seed) for seed in range(5)],
    )
    compiled_predictor, eager_predictor = (
        em.Predictor(run, "cpu", batch_size=3, compile=value) for value in (True, False)
    )
    for actual, expected in zip(compiled_predictor(frames), eager_predictor(frames), strict=True):
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-4)
    assert recorded_calls == [(3, False), (3, False)]
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("shape", [(20, 30), (531, 617)])
def test_device_resize_matches_host(shape):
    frame = make_noise_image(0, *shape)[::-1, 2:]
    np.testing.assert_allclose(
        resize_on_device(frame, 64, CPU)[0], resize_frame(frame, 64), atol=0.05
    )


@pytest.mark.parametrize(
    ("gpu_count", "name", "variables", "expected"),
    [
        (4, "cuda:1", {"LOCAL_RANK": 2}, 1),
        (4, "cuda", {"LOCAL_RANK": 2}, 2),
        (1, "cuda", {"LOCAL_RANK": 3}, 0),
        (1, "cuda:0", {"LOCAL_RANK": 3}, 0),
        (4, "cuda:2", {"LOCAL_RANK": 1, GPU_OFFSET_VARIABLE: 1}, 3),
    ],
)
def test_choose_device_selects_gpu_for_rank(monkeypatch, gpu_count, name, variables, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, str(value))
    assert distributed.choose_device(name).index == expected


@pytest.mark.parametrize(
    ("gpu_count", "name", "expected_message"), [(1, "cuda", "fewer"), (2, "cuda:0", "one GPU")]
)
def test_init_distributed_rejects_shared_gpu(monkeypatch, gpu_count, name, expected_message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    for variable in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(variable, "2")
    with pytest.raises(UserError, match=expected_message):
        distributed.init_distributed(name, "pytorch")


@pytest.mark.parametrize(
    ("gpu_count", "device", "expected_count"),
    [(1, None, 1), (3, "cuda", 2), (4, "cuda:3", 1), (1, "cpu", 4)],
)
def test_fewer_gpus_keep_total_batch_size(monkeypatch, caplog, gpu_count, device, expected_count):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    cfg = Config(dict(work_dir=".", optim_wrapper={}, train_dataloader=dict(batch_size=3)))
    with caplog.at_level(logging.WARNING):
        launch_options = apply_launch_options(cfg, LaunchOptions(device, 4))
    assert launch_options.processes == expected_count
    assert (cfg.get("total_batch_size") or expected_count * 3) == 12
    assert len(caplog.records) == (expected_count < 4)


def test_sync_bn_converts_on_gpus_and_warns_on_cpus(monkeypatch, caplog):
    monkeypatch.setattr(distributed.dist, "is_distributed", lambda: True)
    monkeypatch.setattr(distributed.dist, "is_main_process", lambda: True)
    monkeypatch.setattr(distributed, "MMDistributedDataParallel", lambda model, **options: model)
    for device, expected_type in (
        ("cuda:0", torch.nn.SyncBatchNorm),
        ("cpu", torch.nn.BatchNorm2d),
    ):
        model = distributed.wrap_model_in_ddp(
            build_network("demo_seg"), torch.device(device), {"sync_bn": "torch"}
        )
        assert type(model.decode_head.fusion.fuse[1]) is expected_type
        assert ("sync_bn needs GPUs" in caplog.text) is (device == "cpu")
