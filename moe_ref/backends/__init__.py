"""The functions that have more than one implementation, and the choice among them."""

from moe_ref.backends.expert_block import apply_experts
from moe_ref.backends.multiply import router_weight_multiply
from moe_ref.backends.table import choose_backend

__all__ = ["apply_experts", "choose_backend", "router_weight_multiply"]
