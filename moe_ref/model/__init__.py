"""A small language model that trains with every kind of MoE layer."""

from moe_ref.model.architecture import ModelConfig
from moe_ref.model.block import KVCache
from moe_ref.model.training import Checkpoint, accumulate_gradients, load_text, sample_batch
from moe_ref.model.transformer import ModelOutput, Transformer

__all__ = [
    "Checkpoint",
    "KVCache",
    "ModelConfig",
    "ModelOutput",
    "Transformer",
    "accumulate_gradients",
    "load_text",
    "sample_batch",
]
