"""The way to the Triton kernels, which are imported only once they are needed."""

import functools
import importlib
import os
import sys

import torch
from torch import Tensor

from moe_ref._compat import constant_when_compiling
from moe_ref.weights import ExpertWeights


def fused_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, in_fp8: bool = False
) -> Tensor:
    from moe_ref.kernels.ops import run_kernels

    return run_kernels(x, expert_ids, weights, experts, in_fp8=in_fp8)


def triton_is_fast(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and not why_not_triton(device, dtype) and not _interpreting()


def wants_triton(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the stages around the experts should use their kernels too."""
    if backend in ("triton", "triton_fp8"):
        return not why_not_triton(device, dtype)
    return backend == "auto" and triton_is_fast(device, dtype)


@constant_when_compiling
def why_not_triton(
    device: torch.device, dtype: torch.dtype, least: tuple[int, int] = (8, 0)
) -> str | None:
    if dtype == torch.float64:
        return f"it takes bf16, fp16 or fp32, got {dtype}"
    if failure := _load_kernels():
        return failure
    if _interpreting() or device.type == "meta":
        return None
    if device.type != "cuda" or torch.version.hip:
        return (
            f"it needs an NVIDIA GPU, got device {device}. To run the kernels slowly on a CPU, "
            "set TRITON_INTERPRET=1 before Triton is first imported"
        )
    if (capability := _capability(device)) < least:
        return f"it needs compute capability {least[0]}.{least[1]} or more, got {capability}"
    return None


@constant_when_compiling
def _interpreting() -> bool:
    return sys.modules["moe_ref.kernels.numerics"].INTERPRETED.value


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def _load_kernels() -> str | None:
    """Import the kernels, which registers their operators. Return why not, if that fails."""
    try:
        language = importlib.import_module("triton.language")
    except ImportError as error:
        return f"it needs Triton, which is made for Linux (pip install triton): {error}"
    compiled = type(language.sum).__name__ == "JITFunction"
    if compiled and os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET=1 was set after Triton was imported; set it before starting Python"
    for module in ("ops", "multiply", "router_op"):
        importlib.import_module(f"moe_ref.kernels.{module}")
    return None
