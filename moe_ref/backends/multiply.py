"""The router-weight multiply, on whichever path can run."""

import torch
from torch import Tensor

from moe_ref._checks import check_choice
from moe_ref._tensors import FLOATS, check_tensor
from moe_ref.backends.fused import triton_is_fast, why_not_triton
from moe_ref.multiply import ChunkedMultiply


def router_weight_multiply(
    x: Tensor, weights: Tensor, out_dtype: torch.dtype | None = None, *, backend: str = "auto"
) -> Tensor:
    """Return ``(x.float() * weights.float()).to(out_dtype)``, with no fp32 copy of ``x``.

    The result and the gradient of ``x`` have the very bits of that formula. ``x`` is kept for
    backward only if ``weights`` needs a gradient. An fp64 input is multiplied in fp64.

    Args:
        x: ``[R, D]``, one expert output per row.
        weights: ``[R]`` or ``[R, 1]``.
        out_dtype: By default the dtype of ``x``.
        backend: ``"triton"``; ``"reference"``, which works through the rows in chunks; or
            ``"auto"``, which takes Triton on a GPU that has it.
    """
    check_choice("backend", backend, ("auto", "triton", "reference"))
    check_tensor("x", x, ("R", "D"), FLOATS)
    check_tensor("weights", weights, None, FLOATS, x.device)
    check_tensor("weights", weights, (x.shape[0], 1) if weights.ndim == 2 else (x.shape[0],))
    out_dtype = x.dtype if out_dtype is None else out_dtype
    if out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be one of {FLOATS}, got {out_dtype!r}")
    wide = torch.float64 if torch.float64 in (x.dtype, weights.dtype) else torch.float32
    widest = torch.promote_types(wide, out_dtype)
    weights = weights.flatten().to(wide)

    if backend == "triton" and (reason := why_not_triton(x.device, widest)):
        raise ValueError(f"backend='triton' cannot run: {reason}")
    if backend == "triton" or (backend == "auto" and triton_is_fast(x.device, widest)):
        from moe_ref.kernels.multiply import FusedMultiply

        return FusedMultiply.apply(x, weights, out_dtype)
    return ChunkedMultiply.apply(x, weights, out_dtype)
