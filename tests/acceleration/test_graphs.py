"""CUDA graph tests: real graphs on a GPU, and on the CPU a fake that replays on fixed memory."""

import warnings
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from reduced_networks import build_reduced_network
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from enformer_mm.acceleration.compilation import compile_for_training
from enformer_mm.acceleration.cuda_graphs import GraphedMethod, supports_graph_capture
from enformer_mm.acceleration.plan import ExecutionMode, accelerate_network
from enformer_mm.engine.precision import disable_tf32


class FakeCudaGraph(TorchDispatchMode):
    """A fake CUDA graph that records ATen calls and replays them on the same storage."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append(
                (func, *tree_map_only(torch.Tensor, make_storage_alias, (args, kwargs, result)))
            )
        return result

    def replay(self):  # The name that `torch.cuda.CUDAGraph` has.
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                recomputed = func(*args, **(kwargs or {}))
                for static_output, new_output in zip(
                    tree_leaves(result), tree_leaves(recomputed), strict=True
                ):
                    if (
                        isinstance(static_output, torch.Tensor)
                        and static_output.data_ptr() != new_output.data_ptr()
                    ):
                        static_output.copy_(new_output)


def make_storage_alias(tensor):
    """Return a tensor that shares `tensor`'s storage, but not its version or autograd history."""
    storage_alias = torch.empty(0, dtype=tensor.dtype)
    return storage_alias.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        fake_cuda = Mock(
            CUDAGraph=FakeCudaGraph,
            graph=lambda graph, *_, **__: graph,
            device=nullcontext,
            stream=nullcontext,
            memory_allocated=lambda: 0,
            mem_get_info=lambda: (1, 1),
            OutOfMemoryError=MemoryError,
        )
        proxy = type(
            "Torch", (), {"cuda": fake_cuda, "__getattr__": lambda _, n: getattr(torch, n)}
        )
        monkeypatch.setattr("enformer_mm.acceleration.cuda_graphs.torch", proxy())
        fork_rng, item = torch.random.fork_rng, torch.Tensor.item
        monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: fork_rng([]))

        def read_item_with_warning(tensor):
            if fake_cuda.set_sync_debug_mode.call_args == (("warn",),):
                warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
            return item(tensor)

        monkeypatch.setattr(torch.Tensor, "item", read_item_with_warning)
    return torch.device(request.param)


def build_small_network(device):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1)]
    return nn.Sequential(*layers).to(device)


def test_graphed_training_matches_eager_with_gradient_accumulation(device):
    eager, network = build_small_network(device), build_small_network(device)
    graphed = GraphedMethod(network, network.forward)
    for module, forward in ((eager, eager), (network, graphed)):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        torch.manual_seed(1)
        for step, image_size in enumerate([8, 8, 12, 8, 12, 12, 8, 8], start=1):
            first_batch, second_batch = torch.randn(2, 4, 3, image_size, image_size, device=device)
            with torch.autocast(device.type, torch.bfloat16):
                loss = forward(first_batch).float().square().mean()
                if step % 3 == 0:  # As mmseg's cascades do.
                    loss += forward(second_batch).float().mean()
            loss.backward()
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert [graph is not None for graph in graphed.graphs.values()] == [True, True]
    torch.testing.assert_close(network.state_dict(), eager.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["enformer_lite_mini", "demo_seg"])
def test_graphs_preserve_gradients_with_shared_layers(device, name):
    gradients = []
    for graphs in (False, True):
        model = build_reduced_network(name).to(device).train()
        accelerate_network(model, ExecutionMode.TRAINING, device)
        compile_for_training(model, None, graphs=graphs)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        for side in (32, 32, 32, 64):
            with disable_tf32():
                model(torch.randn(2, 3, side, 64).to(device)).square().mean().backward()
        gradients.append(torch.cat([weight.grad.ravel() for weight in weights]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


@torch.no_grad()
def test_replay_does_not_call_forward_unless_a_layer_has_hooks(device):
    network, hook = build_small_network(device).eval(), Mock(return_value=None)
    graphed = GraphedMethod(network, method := Mock(wraps=network.forward))
    for images in torch.randn(2, 1, 3, 8, 8, device=device):
        graphed(images)
    method.reset_mock()
    torch.testing.assert_close(graphed(images + 1), network(images + 1))
    assert not method.called
    network[0].register_forward_hook(hook)
    graphed(images)
    assert hook.call_count == 1


@torch.no_grad()
def test_uncapturable_code_runs_eagerly(device):
    class CustomLayer(nn.Identity):
        pass

    assert not supports_graph_capture(nn.Sequential(CustomLayer()))
    synchronizing = GraphedMethod(nn.Identity(), lambda x: x * x.max().item())
    assert [synchronizing(torch.full([1], n, device=device)).item() for n in range(4)] == [
        0,
        1,
        4,
        9,
    ]
