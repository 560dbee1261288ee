"""The select step: the only place where one kind of router differs from another."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref.config import RouterConfig
from moe_ref.routing.capacity import expert_capacity
from moe_ref.routing.scoring import scores


def best(values: Tensor, count: int) -> Tensor:
    """Indices of the largest values, best first. Unlike ``topk``, ties go to the lowest index."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


def select_top_k(
    logits_TE: Tensor, top_k: int, config: RouterConfig, bias_E: Tensor | None
) -> Tensor:
    """Each token picks its ``top_k`` best experts, within its best groups if there are any."""
    limited = config.top_groups < config.num_groups
    if bias_E is None and not limited:
        return best(logits_TE, top_k)  # scores have the same order, but saturate into ties
    ranking_TE = scores(logits_TE, config.score)
    if bias_E is not None:
        ranking_TE = ranking_TE + bias_E
    if limited:
        ranking_TE = keep_best_groups(ranking_TE, config)
    return best(ranking_TE, top_k)


def keep_best_groups(ranking_TE: Tensor, config: RouterConfig) -> Tensor:
    """Rule out the experts that are outside a token's ``top_groups`` best groups."""
    ranking_TGN = ranking_TE.unflatten(-1, (config.num_groups, -1))
    group_score_TG = ranking_TGN.topk(config.group_top_n, dim=-1).values.sum(dim=-1)
    excluded_TG = torch.ones_like(group_score_TG, dtype=torch.bool)
    excluded_TG = excluded_TG.scatter(-1, best(group_score_TG, config.top_groups), False)
    # -inf and not 0: a biased score can be negative.
    return ranking_TGN.masked_fill(excluded_TG[..., None], -torch.inf).flatten(-2)


def select_by_expert(
    logits_TE: Tensor, top_k: int, config: RouterConfig, mask_T: Tensor | None
) -> Tensor:
    """Each expert picks its ``ceil(T * K / E)`` best tokens. Returns ids ``[T, E]``."""
    num_tokens, num_experts = logits_TE.shape
    # Rank in log space, where small scores do not underflow into ties. Sigmoid and softplus keep
    # the order of the logits; softmax compares within a token first.
    ranking_TE = logits_TE.log_softmax(dim=-1) if config.score == "softmax" else logits_TE
    real_T = logits_TE.new_ones(num_tokens, dtype=torch.bool) if mask_T is None else mask_T
    ranking_ET = ranking_TE.where(real_T[:, None], -torch.inf).nan_to_num(torch.inf).T.contiguous()
    quota = expert_capacity(real_T.sum(), top_k, num_experts)
    # Sorting every token would take longer than the experts. So find the value in last place,
    # take the tokens above it, and fill up with the earliest of those that tie.
    leading_EC = ranking_ET.topk(expert_capacity(num_tokens, top_k, num_experts)).values
    last_E1 = F.pad(leading_EC, (1, 0), value=torch.inf).index_select(1, quota[None])
    above_ET, tied_ET = ranking_ET > last_E1, ranking_ET == last_E1
    fits_ET = above_ET.sum(dim=1, keepdim=True) + tied_ET.cumsum(dim=1) <= quota
    ids_E = torch.arange(num_experts, device=logits_TE.device)
    return torch.where((above_ET | (tied_ET & fits_ET)).T, ids_E, num_experts).contiguous()
