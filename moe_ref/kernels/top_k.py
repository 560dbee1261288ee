"""The router after its matmul, as one kernel each way: score, bias, groups, top-k, normalise.

In PyTorch these steps are a sort and a dozen small kernels. Here a token's E logits stay in
registers throughout. ``ROUTER`` is a ``config.RouterConfig``.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_ref.config import RouterConfig
from moe_ref.kernels.launch import LaunchPlan, aligned
from moe_ref.kernels.numerics import round_to
from moe_ref.kernels.tiling import ceil_div, power_of_two

_LOWEST = tl.constexpr(-(2**31))
_LOGITS_PER_PROGRAM = 512


@triton.jit
def _places(values: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Rank along the last axis: 0 for the best value, 1 for the next, ``COUNT`` for the rest.

    Values are compared as integers with the same order, in which NaN is the largest and the two
    zeros are equal. Ties go to the lowest index, as in a stable sort.
    """
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    keys = tl.where(values == values, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), 0x7FFFFFFF)
    keys = tl.where(allowed, keys, _LOWEST)
    lanes = tl.zeros_like(keys) + tl.arange(0, keys.shape[-1])
    places = tl.full(keys.shape, COUNT, tl.int32)
    for place in range(COUNT):
        is_best = keys == tl.max(keys, axis=-1, keep_dims=True)
        wins = lanes == tl.min(tl.where(is_best, lanes, keys.shape[-1]), axis=-1, keep_dims=True)
        places, keys = tl.where(wins, place, places), tl.where(wins, _LOWEST, keys)
    return places


@triton.jit
def _softplus(z: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(z))
    rounded = 1 + small  # the ratio below undoes this rounding, as log1p would
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
    return tl.maximum(z, 0.0) + log1p


@triton.jit
def _log_score(z: tl.tensor, ROUTER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of the score, and its slope."""
    if ROUTER.score == "softmax":
        return z, tl.full(z.shape, 1, tl.float32)
    elif ROUTER.score == "sigmoid":
        return -_softplus(-z), tl.sigmoid(-z)
    else:
        softplus = _softplus(z)
        log = tl.where(z < -40, z, tl.log(softplus))
        return 0.5 * log, 0.5 * tl.where(z < -40, 1.0, tl.sigmoid(z) / softplus)


@triton.jit
def _softmax(values: tl.tensor, among: tl.tensor) -> tl.tensor:
    values = tl.where(among, values, -float("inf"))
    powers = tl.exp(values - tl.max(values, axis=1, keep_dims=True))
    return tl.where(among, powers / tl.sum(powers, axis=1, keep_dims=True), 0.0)


@triton.jit
def _scores(z: tl.tensor, exists: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    if ROUTER.score == "softmax":
        return _softmax(z, exists)
    elif ROUTER.score == "sigmoid":
        return tl.sigmoid(z)
    else:
        return tl.exp(_log_score(z, ROUTER)[0])


@triton.jit
def _weights(z: tl.tensor, exists: tl.tensor, chosen: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    if ROUTER.normalize:
        return _softmax(_log_score(z, ROUTER)[0], chosen)
    else:
        return _scores(z, exists, ROUTER)


@triton.jit(do_not_specialize=["T"])
def route_kernel(
    logits_ptr: tl.tensor,  # [T, E]
    bias_ptr: tl.tensor | None,  # [E]
    ids_ptr: tl.tensor,  # [T, K]
    weights_ptr: tl.tensor,  # [T, K]
    kept_ptr: tl.tensor,  # [T, K]
    T: tl.tensor,
    K: tl.constexpr,
    ROUTER: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Select K experts for each token and weigh them. Each group is padded to ``BLOCK_N`` lanes."""
    tokens = (tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    lanes = tl.arange(0, BLOCK_G * BLOCK_N)[None, :]
    experts = lanes // BLOCK_N * GROUP_SIZE + lanes % BLOCK_N
    is_expert = (lanes // BLOCK_N < GROUPS) & (lanes % BLOCK_N < GROUP_SIZE)
    exists = is_expert & (tokens < T)
    z = tl.load(logits_ptr + tokens * (GROUPS * GROUP_SIZE) + experts, mask=exists, other=0.0)

    ranking, allowed = z, exists
    if bias_ptr is not None or GROUPS > 1:
        ranking = _scores(z, exists, ROUTER)
    if bias_ptr is not None:
        ranking += tl.load(bias_ptr + experts, mask=is_expert, other=0.0)
    if GROUPS > 1:
        by_group = ranking.reshape(BLOCK_T, BLOCK_G, BLOCK_N)
        in_group = exists.reshape(BLOCK_T, BLOCK_G, BLOCK_N)
        counted = _places(by_group, in_group, ROUTER.group_top_n) < ROUTER.group_top_n
        group_score = tl.sum(tl.where(counted, by_group, 0.0), axis=2)
        is_group = tl.arange(0, BLOCK_G)[None, :] < GROUPS
        kept = _places(group_score, is_group, ROUTER.top_groups) < ROUTER.top_groups
        allowed = (in_group & kept[:, :, None]).reshape(BLOCK_T, BLOCK_G * BLOCK_N)

    places = _places(ranking, allowed, K)
    chosen = exists & (places < K)
    weights = ROUTER.scale * _weights(z, exists, chosen, ROUTER)
    tl.store(ids_ptr + tokens * K + places, experts + tl.zeros_like(places), mask=chosen)
    tl.store(weights_ptr + tokens * K + places, weights, mask=chosen)
    tl.store(kept_ptr + tokens * K + places, chosen, mask=chosen)


@triton.jit(do_not_specialize=["T"])
def route_backward_kernel(
    logits_ptr: tl.tensor,  # [T, E]
    ids_ptr: tl.tensor,  # [T, K]
    dweights_ptr: tl.tensor,  # [T, K]
    dlogits_ptr: tl.tensor,  # [T, E]
    T: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    ROUTER: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """Spread the K gradients over the E experts, then go back through the weights' formula."""
    tokens = (tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    experts = tl.arange(0, BLOCK_E)[None, :]
    exists = (tokens < T) & (experts < E)
    z = tl.load(logits_ptr + tokens * E + experts, mask=exists, other=0.0)

    grad, chosen = tl.zeros(z.shape, tl.float32), tl.zeros(z.shape, tl.int1)
    for k in range(K):
        here = experts == tl.load(ids_ptr + tokens * K + k, mask=tokens < T, other=0)
        grad = tl.where(here, tl.load(dweights_ptr + tokens * K + k, mask=tokens < T), grad)
        chosen |= here

    weights = _weights(z, exists, chosen, ROUTER)
    if ROUTER.normalize or ROUTER.score == "softmax":  # raising one weight lowers the others
        grad -= tl.sum(grad * weights, axis=1, keep_dims=True)
    dlogits = ROUTER.scale * grad * weights * _log_score(z, ROUTER)[1]
    dlogits = round_to(tl.where(weights == 0, 0.0, dlogits), dlogits_ptr.dtype.element_ty)
    tl.store(dlogits_ptr + tokens * E + experts, dlogits, mask=exists)


@functools.cache
def _forward_plan(
    device: torch.device,
    dtypes: tuple[torch.dtype | None, ...],
    num_experts: int,
    top_k: int,
    score: Any,
    normalize: bool,
    scale: float,
    num_groups: int,
    top_groups: int,
    group_top_n: int,
) -> LaunchPlan:
    router = RouterConfig(
        score,
        normalize=normalize,
        scale=scale,
        num_groups=num_groups,
        top_groups=top_groups,
        group_top_n=group_top_n,
    )
    groups = num_groups if top_groups < num_groups else 1
    block_g, block_n = power_of_two(groups), power_of_two(num_experts // groups)
    return LaunchPlan(
        route_kernel,
        K=top_k,
        ROUTER=router,
        GROUPS=groups,
        GROUP_SIZE=num_experts // groups,
        BLOCK_T=ceil_div(_LOGITS_PER_PROGRAM, block_g * block_n),
        BLOCK_G=block_g,
        BLOCK_N=block_n,
    )


# The fields of a RouterConfig that the kernels read, as the plain values that an operator takes.
WEIGHING_SCHEMA = "str score, bool normalize, float scale"
GROUPS_SCHEMA = "int num_groups, int top_groups, int group_top_n"


def empty_choices(logits: Tensor, bias: Tensor | None, top_k: int, *router: Any) -> list[Tensor]:
    shape, dtypes = (logits.shape[0], top_k), (torch.int64, torch.float32, torch.bool)
    return [logits.new_empty(*shape, dtype=dtype) for dtype in dtypes]


def forward(logits: Tensor, bias: Tensor | None, top_k: int, *router: Any) -> list[Tensor]:
    """From the logits and the selection bias to ids, weights and which slots are kept."""
    (num_tokens, num_experts), outputs = logits.shape, empty_choices(logits, bias, top_k)
    dtypes = (logits.dtype, None if bias is None else bias.dtype)
    plan = _forward_plan(logits.device, dtypes, num_experts, top_k, *router)
    grid = (ceil_div(num_tokens, plan.constants["BLOCK_T"]), 1, 1)
    bias = None if bias is None else aligned(bias)
    plan.launch(grid, aligned(logits), bias, *outputs, num_tokens)
    return outputs


@functools.cache
def _backward_plan(
    device: torch.device,
    dtypes: tuple[torch.dtype, ...],
    num_experts: int,
    top_k: int,
    score: Any,
    normalize: bool,
    scale: float,
) -> LaunchPlan:
    block_e = power_of_two(num_experts)
    return LaunchPlan(
        route_backward_kernel,
        E=num_experts,
        K=top_k,
        ROUTER=RouterConfig(score, normalize=normalize, scale=scale),
        BLOCK_T=ceil_div(_LOGITS_PER_PROGRAM, block_e),
        BLOCK_E=block_e,
    )


def empty_grad(logits: Tensor, ids: Tensor, dweights: Tensor, dtype: Any, *weighing: Any) -> Tensor:
    return logits.new_empty(*logits.shape, dtype=dtype)


def backward(
    logits: Tensor, ids: Tensor, dweights: Tensor, dtype: torch.dtype, *weighing: Any
) -> Tensor:
    """From the gradient of the routing weights to that of the logits, in ``dtype``."""
    (num_tokens, num_experts), dlogits = logits.shape, empty_grad(logits, ids, dweights, dtype)
    dtypes = (logits.dtype, dweights.dtype, dtype)
    plan = _backward_plan(logits.device, dtypes, num_experts, ids.shape[1], *weighing)
    grid = (ceil_div(num_tokens, plan.constants["BLOCK_T"]), 1, 1)
    inputs = (aligned(logits), aligned(ids), aligned(dweights))
    plan.launch(grid, *inputs, dlogits, num_tokens)
    return dlogits
