"""Fused GroupNorm and SiLU for CUDA devices."""

import logging
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_logger = logging.getLogger(__name__)


class FusedGroupNorm(nn.GroupNorm):
    """A GroupNorm that can also apply the following SiLU in the same Triton kernels."""

    def apply_with_silu(self, x: Tensor) -> Tensor:
        """Return SiLU(GroupNorm(`x`)) for the (B, C, H, W) CUDA tensor `x`."""
        from enformer_mm.acceleration.norm_kernels import GroupNormSiLU

        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else x.dtype
        with torch.cuda.device_of(x):
            return GroupNormSiLU.apply(x, self.weight, self.bias, self.num_groups, self.eps, dtype)


def apply_norm_silu(norm: nn.Module, x: Tensor) -> Tensor:
    """Return SiLU(`norm(x)`), using the fused kernels if `norm` is a `FusedGroupNorm`."""
    if isinstance(norm, FusedGroupNorm):
        return norm.apply_with_silu(x)
    return F.silu(norm(x), inplace=not torch.is_grad_enabled())


@cache
def supports_fused_norm(device: torch.device) -> bool:
    """Return whether the Triton kernels run on `device` and match torch's results.

    Triton needs Linux, a recent GPU and a C compiler, so support is verified by running the
    kernels.
    """
    try:
        fused, expected = (
            _run_forward_and_backward(norm_type, device)
            for norm_type in (FusedGroupNorm, nn.GroupNorm)
        )
        torch.testing.assert_close(fused, expected, atol=1e-2, rtol=1e-3)
    except Exception as error:
        _logger.info(
            f"GroupNorm runs unfused, and slower, since Triton does not work here: {error}"
        )
        return False
    return True


@torch.inference_mode(False)
@torch.enable_grad()
def _run_forward_and_backward(
    norm_type: type[nn.GroupNorm], device: torch.device
) -> tuple[Tensor, ...]:
    """Return the output and gradients of `norm_type` and SiLU for a fixed input."""
    norm = norm_type(4, 48, device=device)
    x = torch.arange(2 * 48 * 144.0, device=device).sin().view(2, 48, 12, 12).requires_grad_()
    y = apply_norm_silu(norm, x)
    return y, *torch.autograd.grad(y, (x, norm.weight, norm.bias), x.detach().cos())
