"""The forms that the experts' weights can take."""

from moe_ref.weights.expert_weights import ExpertWeights as ExpertWeights
from moe_ref.weights.expert_weights import LowRank
from moe_ref.weights.expert_weights import Projection as Projection
from moe_ref.weights.quantized import Quantized, quantize

__all__ = ["LowRank", "Quantized", "quantize"]
