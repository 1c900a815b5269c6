"""Errors of the Triton GroupNorm against torch's."""

import torch
import torch.nn.functional as F


def measure_fused_norm_errors(channels, groups, side, dtype, device):
    """Return the relative errors of `GroupNormSiLU`'s output and gradients against torch's."""
    from enformer_mm.acceleration.norm_kernels import GroupNormSiLU

    torch.manual_seed(0)
    x, grad = (torch.randn(2, 2, channels, side, side + 1, device=device) * 2 + 1).to(dtype)
    inputs = [
        tensor.requires_grad_() for tensor in (x.clone(), *torch.randn(2, channels, device=device))
    ]
    reference_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    y = GroupNormSiLU.apply(*inputs, groups, 1e-5, dtype)
    expected = F.silu(F.group_norm(reference_inputs[0], groups, *reference_inputs[1:]))
    pairs = zip(
        (y, *torch.autograd.grad(y, inputs, grad)),
        (expected, *torch.autograd.grad(expected, reference_inputs, grad.double())),
        strict=True,
    )
    return [((tensor - reference).norm() / reference.norm()).item() for tensor, reference in pairs]
