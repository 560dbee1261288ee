"""The baseline: the best that plain PyTorch gives, as sort, grouped_mm and torch.compile."""

import torch
import torch.nn.functional as F


def baseline(x, expert_ids, weights, gate_up_proj, down_proj):
    order, ends = sort_by_expert(expert_ids, len(down_proj))
    tokens = order // expert_ids.shape[1]
    gate, up = F.grouped_mm(x[tokens], gate_up_proj.mT, offs=ends).chunk(2, dim=-1)
    return weighted_sum(F.grouped_mm(F.silu(gate) * up, down_proj.mT, offs=ends), order, weights)


def sort_by_expert(expert_ids, num_experts):
    sorted_ids, order = expert_ids.flatten().sort(stable=True)
    experts = torch.arange(num_experts, device=order.device)
    return order, torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)


def weighted_sum(rows, order, weights):
    positions = torch.arange(len(order), device=order.device)
    slots = rows[torch.empty_like(order).scatter_(0, order, positions)].view(*weights.shape, -1)
    return (slots.float() * weights[..., None]).sum(dim=1).to(rows.dtype)


def baseline_layer(top_k, router_weight, gate_up_proj, down_proj, x):
    tokens = x.flatten(0, -2)
    logits, expert_ids = F.linear(tokens.float(), router_weight.float()).topk(top_k)
    return baseline(tokens, expert_ids, logits.softmax(dim=-1), gate_up_proj, down_proj).view_as(x)


def compiled(function):
    """Each shape gets code of its own, however many shapes there are."""
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, dynamic=False, fullgraph=True)
