"""Routing whose slots are mostly empty, as expert choice gives: ``[T, E]`` for T x K choices.

The backends size their buffers by the slots. Here each filled slot runs as a token of its own,
so memory and time follow the work. Finding them is a host sync on a GPU.
"""

from typing import Any

import torch
from torch import Tensor

from moe_ref._tensors import at_least_fp32
from moe_ref.backends.table import ExpertBlock
from moe_ref.weights import ExpertWeights


def run_filled_slots(
    run: ExpertBlock, x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights
) -> Tensor:
    """Call the backend ``run`` on the N filled slots alone, if they are at most half of all."""
    filled_TK = (expert_ids >= 0) & (expert_ids < experts.num_experts)
    token_N, slot_N = filled_TK.nonzero(as_tuple=True)
    if not 0 < 2 * len(token_N) <= filled_TK.numel():
        return run(x, expert_ids, weights, experts)
    runs = (token_N, filled_TK.sum(dim=1))
    ids_N1, weights_N1 = expert_ids[token_N, slot_N, None], weights[token_N, slot_N, None]
    rows_ND = run(_Repeat.apply(x, *runs), ids_N1, weights_N1, experts)
    return _AddUp.apply(rows_ND, *runs)


# Each of these two is the other's backward pass. Autograd would scatter-add, in no fixed order.
class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, token_N: Tensor, count_T: Tensor) -> Tensor:
        ctx.runs = (token_N, count_T)
        return x_TD[token_N]

    @staticmethod
    def backward(ctx: Any, grad_ND: Tensor) -> tuple[Tensor, None, None]:
        return _AddUp.apply(grad_ND, *ctx.runs), None, None


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows_ND: Tensor, token_N: Tensor, count_T: Tensor) -> Tensor:
        ctx.runs = (token_N, count_T)
        sums_TD = torch.segment_reduce(at_least_fp32(rows_ND), "sum", lengths=count_T, unsafe=True)
        return sums_TD.to(rows_ND.dtype)

    @staticmethod
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor, None, None]:
        return _Repeat.apply(grad_TD, *ctx.runs), None, None
