"""Rewrites must compute the same outputs and gradients as the unoptimized network."""

import copy
import subprocess
import sys

import pytest
import torch
from helpers import REPOSITORY_ROOT, make_subprocess_environment
from networks import build_network
from reduced_networks import build_reduced_network
from timm.models.vision_transformer import Block

from enformer_mm.acceleration import buffers
from enformer_mm.acceleration.compilation import TENSOR_METHODS
from enformer_mm.acceleration.layers import OneDnnLinear, PackedLinear, unfuse_attention
from enformer_mm.acceleration.plan import ExecutionMode, accelerate_network
from enformer_mm.acceleration.recompute import CheckpointedBlock, enable_activation_checkpointing
from enformer_mm.deployment.float32_lowering import Float32Lowering
from enformer_mm.deployment.int8_lowering import Int8Lowering
from enformer_mm.seg.rewrites.head import MemoryEfficientHead

CPU = torch.device("cpu")
INTERPRETER_SCRIPT = """
import torch
import triton.language as tl
from fused_norm_errors import measure_fused_norm_errors

from enformer_mm.acceleration import norm_kernels

errors = measure_fused_norm_errors(24, 4, 9, torch.float32, "cpu")
errors += measure_fused_norm_errors(40, 4, 13, torch.float32, "cpu")
# With few chunks, a small feature map already has several tiles per program.
norm_kernels.MAX_CHUNKS = tl.constexpr(4)
errors += measure_fused_norm_errors(2, 2, 23, torch.float32, "cpu")
print(max(errors))
"""


def compute_output_and_gradients(model, inputs):
    output = model(inputs)
    weights = torch.linspace(-1, 1, output.numel(), dtype=output.dtype).view(output.shape)
    return [output, *torch.autograd.grad((output * weights).sum(), list(model.parameters()))]


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(num_classes=3, upsample=2),
        dict(upsample=3),
        dict(upsample=1, in_channels=[8] * 5, num_decoded=1),
        dict(fusion=None, in_channels=[8], num_decoded=1),
        dict(in_channels=[8] * 5, num_decoded=1),
        dict(in_channels=[8] * 6, num_decoded=2),
        dict(in_channels=[8] * 6, num_decoded=2, upsample=2),
        dict(fusion=None, in_channels=[8, 8], in_index=[4, 5], num_decoded=2),
    ],
)
def test_head_rewrite_preserves_outputs_and_gradients(options):
    head = build_network(
        dict(type="FusionDecoderHead", in_channels=[8] * 4, channels=16, groups=4) | options
    ).double()
    shapes = [(16, 24), (8, 12), (4, 6), (2, 3), (16, 24), (64, 96)]
    inputs = [torch.randn(2, 8, *shape, dtype=torch.float64) for shape in shapes]
    reference = compute_output_and_gradients(head, inputs)
    accelerate_network(head, ExecutionMode.TRAINING, CPU)
    assert isinstance(head, MemoryEfficientHead)
    torch.testing.assert_close(
        compute_output_and_gradients(head, inputs), reference, rtol=1e-10, atol=1e-10
    )


@pytest.mark.parametrize("name", ["demo_seg", "demo_cls"])
@pytest.mark.parametrize(
    "options", [{}, dict(mixed=True), dict(compiled=True), dict(recompute=True)]
)
def test_training_rewrites_preserve_gradients_after_deepcopy(name, options):
    reference, images = build_network(name).double(), torch.randn(2, 3, 64, 32, dtype=torch.float64)
    for layer in reference.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    rewritten = copy.deepcopy(reference)
    accelerate_network(rewritten, ExecutionMode.TRAINING, CPU, **options)
    rewritten = copy.deepcopy(rewritten)
    results = [
        (compute_output_and_gradients(network, images), network.state_dict())
        for network in (rewritten, reference)
    ]
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    "name", ["demo_seg", "demo_cls", "enformer_lite_mini", "enformer_fast", "enformer"]
)
@torch.no_grad()
def test_inference_rewrites_preserve_outputs(name, monkeypatch):
    monkeypatch.setattr("enformer_mm.acceleration.strips._STRIP_ELEMENTS", 2**13 + 2**12)
    monkeypatch.setattr("enformer_mm.acceleration.buffers._POOLED_SIZES", range(2**10, 2**26))
    monkeypatch.setattr("enformer_mm.deployment.float32_lowering._SMALL_MAP", 0)
    reference = build_reduced_network(name).double()
    images = torch.randn(2, 3, 64, 32, dtype=torch.float64)
    reference(images)  # Updates the running statistics.
    for parameter in reference.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    rewritten, exported = copy.deepcopy(reference.eval()), copy.deepcopy(reference)
    accelerate_network(rewritten, ExecutionMode.INFERENCE, CPU)
    unfuse_attention(rewritten)
    accelerate_network(exported, ExecutionMode.EXPORT, CPU)
    assert len(rewritten.state_dict()) < len(reference.state_dict())
    outputs = [rewritten(images), rewritten(images)]
    for lowering in (Float32Lowering(), Int8Lowering()):
        with lowering:
            outputs.append(exported(images))
    torch.testing.assert_close(outputs, [reference(images)] * 4, rtol=1e-9, atol=1e-9)


def test_unfused_attention_preserves_gradients():
    block, tokens = Block(32, 4).double(), torch.randn(2, 9, 32, dtype=torch.float64)
    fused = compute_output_and_gradients(block, tokens)
    unfuse_attention(block)
    assert not block.attn.fused_attn
    torch.testing.assert_close(
        compute_output_and_gradients(block, tokens), fused, rtol=1e-10, atol=1e-10
    )


def test_buffer_pool_reuses_memory_only_after_last_view_is_deleted():
    template, shape = torch.zeros(1), (2**11, 2**10)
    first_tensor = buffers.allocate_pooled(template, *shape)
    address, view = first_tensor.data_ptr(), first_tensor[1:]
    del first_tensor
    second_tensor = buffers.allocate_pooled(template, *shape)
    assert second_tensor.data_ptr() != address
    del view
    assert buffers.allocate_pooled(template, *shape).data_ptr() == address


def test_onednn_linear_layers_match_torch():
    """Compare on integer values, which are exact in float32; oneDNN does not support float64."""
    layer, x = torch.nn.Linear(24, 40), torch.randint(-9, 9, (2, 7, 24)).float().requires_grad_()
    for parameter in layer.parameters():
        parameter.data = torch.randint_like(parameter, -9, 9)
    results = []
    for layer_type in (torch.nn.Linear, OneDnnLinear):
        layer.__class__ = layer_type
        results.append([y := layer(x), *torch.autograd.grad(y, [x, *layer.parameters()], y.sign())])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    layer.__class__ = PackedLinear
    with torch.no_grad():
        assert torch.equal(layer(x), results[0][0])


def test_with_cp_saves_fewer_activations_and_preserves_gradients(monkeypatch):
    monkeypatch.setattr("enformer_mm.acceleration.recompute._MAX_CHUNK_ELEMENTS", 2**15)
    images, results, saved_counts = torch.randn(2, 3, 64, 64, dtype=torch.float64), [], []

    def count_saved_elements(tensor):
        saved_counts[-1] += 0 if isinstance(tensor, torch.nn.Parameter) else tensor.numel()
        return tensor

    for with_cp in (False, True):
        saved_counts.append(0)
        model = build_reduced_network("enformer_lite_mini", with_cp=with_cp).double()
        accelerate_network(model, ExecutionMode.TRAINING, CPU)
        with torch.autograd.graph.saved_tensors_hooks(count_saved_elements, lambda tensor: tensor):
            results.append(compute_output_and_gradients(model, images))
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)
    assert saved_counts[1] < saved_counts[0] / 3


def test_with_cp_applies_only_to_its_submodule():
    model = build_network(
        "demo_seg", encoders=[dict(type="CBEncoder", widths=(8,) * 6, with_cp=True)]
    )
    accelerate_network(model, ExecutionMode.TRAINING, CPU)
    paths = [path for path, layer in model.named_modules() if isinstance(layer, CheckpointedBlock)]
    assert len(paths) == 12
    assert all(path.startswith("encoders.0") for path in paths)


def test_activation_checkpointing_matches_blocks_by_type_not_name():
    model = torch.nn.Sequential(Block(32, 4), type("Block", (torch.nn.Identity,), {})())
    enable_activation_checkpointing(model)
    assert [isinstance(block, CheckpointedBlock) for block in model] == [True, False]


def test_tensor_methods_exist_on_their_classes():
    assert TENSOR_METHODS
    assert all(hasattr(module_type, name) for module_type, name in TENSOR_METHODS.items())


@pytest.mark.parametrize("name", ["enformer_lite_mini", "enformer_fast"])
def test_network_compiles_without_graph_breaks_and_supports_bfloat16(name):
    model, images = build_reduced_network(name).eval(), torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        expected = model(images)
        accelerate_network(model, ExecutionMode.INFERENCE, CPU, compiled=True)
        torch.testing.assert_close(
            torch.compile(model, fullgraph=True, backend="eager")(images), expected
        )
        with torch.autocast("cpu", torch.bfloat16):
            assert (model(images).float().sigmoid() - expected.sigmoid()).abs().max() < 0.02


def test_fused_norm_matches_torch_in_triton_interpreter():
    pytest.importorskip("triton", "3.4")
    # A subprocess, since Triton reads TRITON_INTERPRET when it is imported.
    error = subprocess.check_output(
        [sys.executable, "-c", INTERPRETER_SCRIPT],
        cwd=REPOSITORY_ROOT / "tests",
        env=make_subprocess_environment(TRITON_INTERPRET="1"),
    )
    assert float(error) < 1e-5
