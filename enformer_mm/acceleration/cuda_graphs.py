"""CUDA graph capture and replay, to avoid Python's kernel launch overhead.

Launching a network's kernels from Python takes longer than running them. A graph captures the
kernels of one call and replays them on the same memory, so it is correct only for code whose
control flow does not depend on tensor values. All other code runs eagerly.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

_CAPTURABLE_PACKAGES = {
    *("enformer_mm", "torch", "timm", "segmentation_models_pytorch"),
    *("mmengine", "mmcv", "mmseg", "mmpretrain"),
}
_MAX_GRAPH_COUNT = 4


def supports_graph_capture(network: nn.Module) -> bool:
    """Return whether every layer of `network` comes from a package in `_CAPTURABLE_PACKAGES`.

    A custom layer may generate random numbers or update counters in Python, which replay would
    skip.
    """
    packages = {type(layer).__module__.partition(".")[0] for layer in network.modules()}
    return packages <= _CAPTURABLE_PACKAGES


class GraphedMethod:
    """A wrapper of the tensor `method` of `module`, with a CUDA graph per recurring signature.

    The graphs share a memory pool, so a result is valid only until the next call.
    """

    def __init__(self, module: nn.Module, method: Callable[..., Any]) -> None:
        self.module, self.method = module, method
        self._layers, self._weights = list(module.modules()), list(module.parameters())
        self._retained_bytes: dict[Hashable, int] = {}
        self.graphs: dict[Hashable, _Graph | None] = {}

    def __call__(self, *args: Any) -> Any:
        inputs = tree_flatten(args)[0]
        trainable_weights = [
            weight for weight in self._weights if weight.requires_grad and torch.is_grad_enabled()
        ]
        signature = self._compute_signature(inputs, trainable_weights)
        with torch.cuda.device(inputs[0].device), _disable_autocast_cache():
            if signature in self._retained_bytes and signature not in self.graphs:
                self.graphs[signature] = self._capture_graph(
                    args, trainable_weights, self._retained_bytes[signature]
                )
            if graph := self.graphs.get(signature):
                return graph(*inputs, *trainable_weights)
            allocated_before, result = torch.cuda.memory_allocated(), self.method(*args)
            if signature:
                self._retained_bytes[signature] = torch.cuda.memory_allocated() - allocated_before
            return result

    def _compute_signature(
        self, inputs: Sequence[Any], trainable_weights: Sequence[Tensor]
    ) -> Hashable:
        """Return a graph cache key from the train modes, `inputs` shapes and trainable weights.

        Returns None if a backward pass is pending, an input is not a tensor, or a layer has hooks.
        """
        has_pending_backward = any(graph.awaits_backward for graph in self.graphs.values() if graph)
        all_tensors = all(isinstance(x, Tensor) for x in inputs)
        if has_pending_backward or not all_tensors or any(map(_has_hooks, self._layers)):
            return None
        modes = tuple(layer.training for layer in self._layers), torch.is_autocast_enabled()
        shapes = tuple((x.shape, x.dtype, x.requires_grad) for x in inputs)
        return modes, shapes, tuple(map(id, trainable_weights))

    def _capture_graph(
        self, args: Any, trainable_weights: Sequence[Tensor], retained_bytes: int
    ) -> _Graph | None:
        """Return a `_Graph` captured for `args`, or None if capture fails or exceeds a limit."""
        gc.collect()  # Graphs of an earlier run must not be destroyed during capture.
        torch.cuda.empty_cache()
        # A graph's memory pool is private, so leave an equal amount for other allocations.
        if (
            len(self.graphs) >= _MAX_GRAPH_COUNT
            or 2 * retained_bytes > torch.cuda.mem_get_info()[0]
        ):
            return None
        graph = _Graph(self, args, trainable_weights)
        return graph if graph.capture_passes(*self._pool_and_stream) else None

    @cached_property
    def _pool_and_stream(self) -> tuple[Any, torch.cuda.Stream]:
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()


class _Graph:
    """A captured forward pass and, if any tensor requires gradients, its backward pass."""

    def __init__(
        self, graphed_method: GraphedMethod, args: Any, trainable_weights: Sequence[Tensor]
    ) -> None:
        self._module, self._method = graphed_method.module, graphed_method.method
        inputs, self._input_spec = tree_flatten(args)
        self._inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        # Aliases share the weights' storage but not their hooks, so DDP's hooks do not run.
        self._aliases = {weight: nn.Parameter(weight.detach()) for weight in trainable_weights}
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.awaits_backward = False

    def __call__(self, *inputs_and_weights: Tensor) -> Any:
        return tree_unflatten(
            list(_ReplayFunction.apply(self, *inputs_and_weights)), self._output_spec
        )

    def capture_passes(self, pool: Any, stream: torch.cuda.Stream) -> bool:
        """Capture the forward and backward passes and return whether that succeeded.

        Capture fails if the method synchronizes with the device or runs out of memory.
        """
        with (
            _substitute_parameters(self._module, self._aliases),
            _preserve_buffers_and_rng(self._module),
        ):
            try:
                with torch.cuda.stream(stream):
                    self._run_warmup()  # Lazy library initialization may synchronize.
                    has_sync = _has_device_sync(self._run_warmup)
                if has_sync:
                    return False
                options: Any = {"stream": stream, "capture_error_mode": "thread_local"}
                with torch.cuda.graph(self._forward, pool, **options):
                    outputs = self._run_forward()
                if self._output_grads:
                    with torch.cuda.graph(self._backward, pool, **options):
                        self._input_grads = self._run_backward(outputs)
            except torch.cuda.OutOfMemoryError:
                return False
        self.has_grad = list(map(_requires_grad, outputs))
        self._static_outputs = list(map(_detach_output, outputs))
        return True

    def replay_forward(self, inputs: Sequence[Tensor]) -> list[Any]:
        """Copy `inputs` to the static input tensors, replay, and return the outputs."""
        for static_tensor, x in zip(self._inputs, inputs, strict=False):
            static_tensor.copy_(x)
        self._forward.replay()
        self.awaits_backward = bool(self._output_grads)
        return list(map(_detach_output, self._static_outputs))

    def replay_backward(self, grads: Sequence[Tensor]) -> Iterator[Tensor | None]:
        """Replay the backward pass for `grads`; return an iterator over the leaf gradients."""
        incoming_grads = (
            grad for grad, has_gradient in zip(grads, self.has_grad, strict=True) if has_gradient
        )
        for static_tensor, grad in zip(self._output_grads, incoming_grads, strict=True):
            static_tensor.copy_(grad)
        self._backward.replay()
        self.awaits_backward = False
        # Copy, or the next replay would overwrite an accumulated gradient.
        copies = iter(torch._foreach_mul([g for g in self._input_grads if g is not None], 1))
        return (grad if grad is None else next(copies) for grad in self._input_grads)

    def _run_warmup(self) -> None:
        outputs = self._run_forward()
        self._output_grads = [torch.zeros_like(y) for y in outputs if _requires_grad(y)]
        if self._output_grads:
            self._run_backward(outputs)

    def _run_forward(self) -> list[Any]:
        result = self._method(*tree_unflatten(self._inputs, self._input_spec))
        outputs, self._output_spec = tree_flatten(result)
        return outputs

    def _run_backward(self, outputs: Sequence[Any]) -> Sequence[Tensor | None]:
        roots = [y for y in outputs if _requires_grad(y)]
        leaves = [x for x in (*self._inputs, *self._aliases.values()) if x.requires_grad]
        with torch.autocast("cuda", enabled=False):
            return torch.autograd.grad(roots, leaves, self._output_grads, allow_unused=True)


class _ReplayFunction(torch.autograd.Function):
    """The autograd node that replays a `_Graph`."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, *inputs_and_weights: Tensor) -> tuple[Any, ...]:
        """Replay the forward graph.

        Args:
            ctx: The autograd context.
            graph: The captured forward and backward CUDA graphs.
            *inputs_and_weights: The flattened inputs, shaped as at capture, then the trainable
                parameters.

        Returns:
            The flattened outputs, shaped as at capture.
        """
        ctx.graph, outputs = graph, graph.replay_forward(inputs_and_weights)
        pairs = zip(outputs, graph.has_grad, strict=True)
        ctx.mark_non_differentiable(
            *(y for y, has_gradient in pairs if y is not None and not has_gradient)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Replay the backward graph for `grads`; return a gradient or None per forward input."""
        input_grads = ctx.graph.replay_backward(grads)
        return tuple(next(input_grads) if needed else None for needed in ctx.needs_input_grad)


@contextmanager
def _substitute_parameters(
    module: nn.Module, aliases: dict[Tensor, nn.Parameter]
) -> Iterator[None]:
    """Temporarily replace each parameter of `module` with its entry in `aliases`.

    `functional_call` is not used, since it fails to restore parameters of shared layers.
    """
    slots: list[Any] = [
        (layer._parameters, name, weight)
        for layer in module.modules()
        for name, weight in layer._parameters.items()
        if weight in aliases
    ]
    for parameters, name, weight in slots:
        parameters[name] = aliases[weight]
    try:
        yield
    finally:
        for parameters, name, weight in slots:
            parameters[name] = weight


@contextmanager
def _preserve_buffers_and_rng(module: nn.Module) -> Iterator[None]:
    """Restore the buffers of `module` and the RNG state on exit, undoing warm-up passes."""
    snapshots = [(buffer, buffer.clone()) for buffer in module.buffers()]
    torch.cuda.synchronize()
    with torch.random.fork_rng([torch.cuda.current_device()]):
        yield
    torch.cuda.synchronize()
    for buffer, snapshot in snapshots:
        buffer.data.copy_(snapshot)


@contextmanager
def _disable_autocast_cache() -> Iterator[None]:
    """Disable autocast's weight cache, whose entries would become stale inside a graph."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _has_device_sync(function: Callable[[], None]) -> bool:
    """Call `function` and return whether it ran a synchronizing CUDA operation."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        caught_warnings.clear()
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught_warnings)


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


def _requires_grad(output: Tensor | None) -> bool:
    return output is not None and output.requires_grad


def _detach_output(output: Tensor | None) -> Tensor | None:
    return None if output is None else output.detach()
