"""The checks around the router: on the layer's arguments, and on a custom router's result."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moe_ref._compat import as_result
from moe_ref._tensors import (
    FLOATS,
    INTEGERS,
    check_expert_ids,
    check_tensor,
    empty_if_out_of_range,
    values_are_readable,
)
from moe_ref.config import MoEConfig
from moe_ref.routing import Routing, expert_capacity
from moe_ref.routing.capacity import keep_at_most


class Tokens(NamedTuple):
    """The arguments of ``MoELayer.forward`` as T rows."""

    x_TD: Tensor  # zeros for padding
    ids_T: Tensor | None
    mask_T: Tensor | None
    expert_ids_TK: Tensor | None
    shape: torch.Size  # of x as it was given

    @staticmethod
    def of(
        x: Tensor, ids: Tensor | None, mask: Tensor | None, expert_ids: Tensor | None, width: int
    ) -> "Tokens":
        check_tensor("x", x, None, FLOATS)
        if x.ndim < 2 or x.shape[-1] != width:
            raise ValueError(
                f"x must have shape [..., S, {width}] or [T, {width}], got {list(x.shape)}"
            )
        x_TD = x.flatten(0, -2)
        if ids is not None:
            check_tensor("token_ids", ids, x.shape[:-1], INTEGERS, x.device)
            ids = ids.flatten()
        if mask is not None:
            check_tensor("token_mask", mask, x.shape[:-1], (torch.bool,), x.device)
            mask = mask.flatten()
            x_TD = x_TD.where(mask[:, None], 0)  # select: padding may hold NaN
        if expert_ids is not None:
            check_tensor("expert_ids", expert_ids, None, INTEGERS, x.device)
            if expert_ids.ndim > 2:
                check_tensor("expert_ids", expert_ids, (*x.shape[:-1], "K"))
                expert_ids = expert_ids.flatten(0, -2)
        return Tokens(x_TD, ids, mask, expert_ids, x.shape)

    def without_padding(self, y_TD: Tensor) -> Tensor:
        """Put zeros in the rows of padding. It selects, since their gradient may hold NaN."""
        return y_TD if self.mask_T is None else y_TD.where(self.mask_T[:, None], 0)

    def by_sequence(self, rows: Tensor) -> Tensor:
        """``[T, ...]`` as ``[B, S, ...]``. An input of shape ``[T, D]`` is one sequence."""
        return rows.unflatten(0, (math.prod(self.shape[:-2]), self.shape[-2]))

    def restore(self, y_TD: Tensor) -> Tensor:
        return y_TD if len(self.shape) == 2 else as_result(y_TD, self.shape)


def check_and_limit(routing: Routing, tokens: Tokens, config: MoEConfig) -> Routing:
    """Check what a user's router returned, and apply the mask and the capacity for it."""
    _check_routing(routing, tokens.x_TD, config.num_experts)
    ids_TK, logits_TE = (
        empty_if_out_of_range(routing.expert_ids, config.num_experts),
        routing.logits,
    )
    if tokens.mask_T is not None:
        ids_TK = ids_TK.where(tokens.mask_T[:, None], config.num_experts)
        logits_TE = tokens.without_padding(logits_TE)
    if tokens.expert_ids_TK is not None:
        _check_obeyed(ids_TK, tokens.expert_ids_TK, tokens.mask_T)

    kept_TK = routing.kept & (ids_TK != config.num_experts)
    weights_TK = routing.weights.where(kept_TK, 0)
    routing = replace(
        routing, expert_ids=ids_TK, weights=weights_TK, kept=kept_TK, logits=logits_TE
    )
    if config.capacity_factor is None:
        return routing
    num_tokens = ids_TK.shape[0] if tokens.mask_T is None else tokens.mask_T.sum()
    capacity = expert_capacity(num_tokens, config.top_k, config.num_experts, config.capacity_factor)
    return keep_at_most(routing, capacity, config.drop_policy)


def _check_routing(routing: Routing, x_TD: Tensor, num_experts: int) -> None:
    if not isinstance(routing, Routing):
        raise TypeError(f"layer.router must return a Routing, got {type(routing).__name__}")
    ids, num_tokens, device = routing.expert_ids, x_TD.shape[0], x_TD.device
    check_tensor("the router's expert_ids", ids, (num_tokens, "K"), INTEGERS, device)
    check_tensor("the router's weights", routing.weights, ids.shape, FLOATS, device)
    check_tensor("the router's kept", routing.kept, ids.shape, (torch.bool,), device)
    check_tensor("the router's logits", routing.logits, (num_tokens, num_experts), FLOATS, device)
    if ids.is_cpu:  # the host would have to wait for a GPU
        check_expert_ids(ids, num_experts)


def _check_obeyed(ids_TK: Tensor, given_TK: Tensor, mask_T: Tensor | None) -> None:
    check_tensor("expert_ids", given_TK, ids_TK.shape)
    differ_T = (ids_TK != given_TK).any(dim=1)
    if values_are_readable(ids_TK) and (differ_T if mask_T is None else differ_T & mask_T).any():
        raise ValueError(
            "layer.router must use its fourth argument, expert_ids, when that is not None, but "
            "it returned different ids; forced and replayed routing depend on this"
        )
