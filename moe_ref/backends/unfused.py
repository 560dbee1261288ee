"""The expert block as its readable stages, one after another."""

from torch import Tensor

from moe_ref.grouped.linear import matmul_for
from moe_ref.reorder import permute, plan, unpermute
from moe_ref.weights import ExpertWeights


def unfused_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, backend: str
) -> Tensor:
    """The expert block in its four stages: plan, permute, grouped MLP, unpermute."""
    layout = plan(expert_ids, experts.num_experts)
    rows_RD = permute(x, layout)
    matmul = matmul_for(rows_RD, layout.group_sizes, backend, packed=len(experts.packed) > 0)
    rows_RD = experts.run(rows_RD, matmul)
    return unpermute(rows_RD, layout, weights)
