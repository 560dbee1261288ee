"""The grouped matmul as one call to PyTorch's ``grouped_mm``, with its sharp edges covered."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_CUDA_GROUPS = 1023


def why_not_native(device: torch.device, dtype: torch.dtype, num_experts: int) -> str | None:
    if dtype == torch.float64:
        return f"it takes bf16, fp16 or fp32, got {dtype}"
    if device.type not in ("cpu", "cuda", "meta"):
        return f"it needs a CPU or CUDA device, got {device}"
    if device.type == "cuda" and num_experts > _MAX_CUDA_GROUPS:
        return f"it takes at most {_MAX_CUDA_GROUPS} experts on CUDA, got {num_experts}"
    return None


def native_matmul(rows: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    """All experts in one call.

    PyTorch has a kernel for bf16 on sm_90 and sm_100, which leaves the sizes on the device.
    Anywhere else the call copies them to the host, and loops.
    """
    weight = weight.to(rows.dtype)
    num_rows, (_, out_size, in_size) = rows.shape[0], weight.shape
    if num_rows == 0:
        return rows @ weight[0].T
    # grouped_mm needs every row of every matrix to start on a 16-byte boundary.
    multiple = 16 // rows.element_size()
    in_padding, out_padding = -in_size % multiple, -out_size % multiple
    if in_padding or out_padding:
        rows, weight = F.pad(rows, (0, in_padding)), F.pad(weight, (0, in_padding, 0, out_padding))
    if not _is_packed(weight):
        weight = weight.clone(memory_format=torch.contiguous_format)

    # It never writes the rows past the last group. Selecting on both sides clears them, in
    # the output and in the gradient.
    ends = group_sizes.cumsum(0, dtype=torch.int32)
    in_a_group = torch.arange(num_rows, device=rows.device)[:, None] < ends[-1]
    out = F.grouped_mm(_row_major(rows.where(in_a_group, 0)), weight.mT, offs=ends)
    return _row_major(out.where(in_a_group, 0))[:, :out_size]


def _row_major(matrix: Tensor) -> Tensor:
    """Unlike ``contiguous``, this also sets the stride of a single row, and of the gradient."""
    return matrix.flatten().view(matrix.shape)


def _is_packed(weight: Tensor) -> bool:
    aligned = torch.compiler.is_compiling() or weight.data_ptr() % 16 == 0
    return aligned and (weight.is_contiguous() or weight.mT.is_contiguous())
