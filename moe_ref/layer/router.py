"""The router's parameters and buffers."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_ref.backends.fused_router import route_tokens
from moe_ref.config import MoEConfig
from moe_ref.layer.experts import init_like_linear
from moe_ref.routing import Routing, drop_over_capacity
from moe_ref.routing.hashing import check_table, look_up, round_robin_table


class Router(nn.Module):
    """Turns tokens ``[T, D]`` into a :class:`~moe_ref.Routing`."""

    selection_bias: Tensor | None
    hash_table: Tensor | None

    def __init__(self, config: MoEConfig, backend: str, **factory: Any) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        router, num_experts = config.router, config.num_experts
        self.weight = nn.Parameter(torch.empty(num_experts, config.hidden_size, **factory))
        self.bias = nn.Parameter(torch.empty(num_experts, **factory)) if router.logit_bias else None

        bias = table = None
        if router.selection_bias:
            bias = self.weight.new_empty(num_experts, dtype=torch.float32)
        if router.hash_vocab_size is not None:
            table = self.weight.new_empty(router.hash_vocab_size, config.top_k, dtype=torch.int64)
        self.register_buffer("selection_bias", bias)
        self.register_buffer("hash_table", table)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_like_linear(self.weight)
        for bias in (self.bias, self.selection_bias):
            if bias is not None:
                nn.init.zeros_(bias)
        if self.hash_table is not None:
            vocab_size, top_k = self.hash_table.shape
            self.hash_table.copy_(round_robin_table(vocab_size, self.config.num_experts, top_k))

    def forward(
        self,
        x: Tensor,
        token_ids: Tensor | None = None,
        token_mask: Tensor | None = None,
        expert_ids: Tensor | None = None,
    ) -> Routing:
        config = self.config
        if expert_ids is None and self.hash_table is not None:
            if token_ids is None:
                raise ValueError("hash routing needs token_ids, one for each token, got None")
            expert_ids = look_up(self.hash_table, token_ids, token_mask, config.num_experts)
        routing = self.select(x, token_mask, expert_ids)
        if config.capacity_factor is not None:
            routing = drop_over_capacity(routing, config.capacity_factor, config.drop_policy)
        return routing

    def select(self, x: Tensor, token_mask: Tensor | None, expert_ids: Tensor | None) -> Routing:
        top_k, router = self.config.top_k, self.config.router
        inputs = (self.selection_bias, token_mask, expert_ids)
        return route_tokens(x, self.weight, self.bias, top_k, router, *inputs, self.backend)

    def _check_table(self, table: Tensor) -> None:
        config = self.config
        if config.router.hash_vocab_size is None:
            raise ValueError(
                "hash_table needs RouterConfig(hash_vocab_size=V), but this router has "
                "hash_vocab_size=None"
            )
        check_table(table, config.router.hash_vocab_size, config.num_experts, config.top_k)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "hash_table" and (value is not None or self.hash_table is not None):
            self._check_table(value)
            value = value.to(self.weight.device if self.weight.is_cuda else None, torch.int64)
        if name == "selection_bias" and isinstance(value, Tensor):
            value = value.float()
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.hash_table is not None and prefix + "hash_table" in state_dict:
            self._check_table(state_dict[prefix + "hash_table"])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The bias follows the module to another device but not to another dtype: in bf16 a
        # step of 0.001 is lost once the bias passes 0.5.
        bias = self.selection_bias
        super()._apply(fn, recurse)
        moved = self.selection_bias
        if bias is not None and moved is not None and moved.dtype != bias.dtype:
            self.selection_bias = bias.to(moved.device)
        return self

    def extra_repr(self) -> str:
        router = self.config.router
        selection = "hash" if router.hash_vocab_size else router.selection
        return f"score={router.score!r}, selection={selection!r}"
