"""The MoE layer and the three modules inside it."""

from moe_ref.layer.moe import MoELayer, MoEOutput, checkpoint

__all__ = ["MoELayer", "MoEOutput", "checkpoint"]
