"""A projection with a LoRA adapter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_ref._checks import check_finite
from moe_ref._tensors import FLOATS, check_tensor
from moe_ref.weights.quantized import Quantized


@dataclass(frozen=True, eq=False)
class LowRank:
    """The weight ``base + scale * b @ a``, which is never formed.

    :func:`~moe_ref.apply_experts` takes it for either projection, on every backend. Each of the
    three tensors gets a gradient only if it requires one.

    Args:
        base: ``[E, out, in]``, a tensor or a :class:`Quantized`.
        a: ``[E, r, in]``. Adapters may have any float dtype; they run in that of the experts.
        b: ``[E, out, r]``.
        scale: LoRA's ``alpha / r``.
    """

    base: Tensor | Quantized
    a: Tensor
    b: Tensor
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.base, Quantized):
            check_tensor("base", self.base, ("E", "out", "in"), FLOATS)
        num_experts, out_size, in_size = self.base.shape
        check_tensor("a", self.a, (num_experts, "r", in_size), FLOATS, self.device)
        check_tensor("b", self.b, (num_experts, out_size, self.a.shape[1]), FLOATS, self.device)
        check_finite("scale", self.scale)
        if self.a.shape[1] == 0:
            raise ValueError(f"a must have a rank of at least 1, got {list(self.a.shape)}")

    @property
    def shape(self) -> torch.Size:
        """That of ``base``."""
        return self.base.shape

    @property
    def dtype(self) -> torch.dtype:
        """That of ``base``."""
        return self.base.dtype

    @property
    def device(self) -> torch.device:
        """That of ``base``."""
        return self.base.device
