"""Small inputs of the kinds that break expert kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_ref._tensors import at_least_fp32
from moe_ref.config import Activation


@dataclass(frozen=True)
class Case:
    """A recipe for one call. The sizes all differ, so that a swapped axis cannot pass."""

    tokens: int = 12
    hidden_size: int = 32
    expert_size: int = 24
    num_experts: int = 4
    top_k: int = 2
    ids: tuple[tuple[int, ...], ...] | None = None  # random distinct experts if None
    activation: str | Activation = "swiglu"
    bias: bool = False
    interleaved: bool = False
    layout: str = "contiguous"  # or "transposed" weights, or "strided" everything
    poison: bool = False  # put NaN in every input that no slot reads

    def build(self, dtype: torch.dtype, device: torch.device | str) -> dict[str, Any]:
        """The arguments of ``apply_experts``, by name. Options at their default are left out."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int, scale: float) -> Tensor:
            # With so few distinct values, the first projection is exact in bf16. So rounding
            # cannot move a value to the other side of a clamp's limit, or of ReLU's corner.
            return (torch.randint(-2, 3, shape, generator=generator) * scale).to(dtype)

        experts, hidden, size = self.num_experts, self.hidden_size, self.expert_size
        width = 2 * size if Activation.of(self.activation).gated else size
        if self.ids is None:
            ids = torch.rand(self.tokens, experts, generator=generator).argsort()[:, : self.top_k]
        else:
            ids = torch.tensor(self.ids)
        tensors = {
            "x": draw(len(ids), hidden, scale=0.5),
            "expert_ids": ids,
            "weights": at_least_fp32(torch.empty(ids.shape, dtype=dtype)).uniform_(
                0.1, 1.1, generator=generator
            ),
            "gate_up_proj": draw(experts, width, hidden, scale=0.25),
            "down_proj": (torch.randn(experts, hidden, size, generator=generator) / 4).to(dtype),
        }
        if self.bias:
            tensors["gate_up_bias"] = draw(experts, width, scale=0.5)
            tensors["down_bias"] = draw(experts, hidden, scale=0.5)
        if self.poison:
            _poison(tensors, experts)

        arguments: dict[str, Any] = {
            name: _lay_out(tensor.to(device), self.layout) for name, tensor in tensors.items()
        }
        if self.activation != "swiglu":
            arguments["activation"] = self.activation
        if self.interleaved:
            arguments["interleaved"] = True
        return arguments


def _poison(tensors: dict[str, Tensor], num_experts: int) -> None:
    ids = tensors["expert_ids"]
    tensors["x"][(ids == num_experts).all(dim=1)] = torch.nan
    tensors["weights"][ids == num_experts] = torch.nan
    idle = ~torch.isin(torch.arange(num_experts), ids)
    for name in tensors.keys() - {"x", "expert_ids", "weights"}:
        tensors[name][idle] = torch.nan


def _lay_out(tensor: Tensor, layout: str) -> Tensor:
    if layout == "transposed" and tensor.ndim == 3:
        return tensor.mT.contiguous().mT
    if layout == "strided":  # every second element of a buffer of junk, and misaligned
        junk = torch.nan if tensor.is_floating_point() else -7
        buffer = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), junk)
        return buffer[..., 1::2].copy_(tensor)
    return tensor.contiguous()


# No projection can equal these limits. Exactly on a limit, two gradients would both be right.
_CLAMPED = Activation("swiglu", limit=1.53)
_GPT_OSS = Activation("swiglu", limit=1.53, alpha=1.702, up_offset=1.0)
_ODD_GROUPS = ((0,),) + ((2,),) * 17 + ((3,),) * 129
_WITH_HOLES = ((0, 4), (4, 4), (2, 0), (4, 2), (4, 4))

CASES = {
    "plain": Case(),
    "no tokens": Case(tokens=0),
    "one token": Case(tokens=1),
    "idle experts": Case(ids=((0, 2),) * 4),
    "one expert takes all": Case(ids=((2,),) * 8),
    "every expert for every token": Case(top_k=4),
    "repeated ids": Case(ids=((1, 1), (0, 3), (3, 3))),
    "empty slots": Case(ids=_WITH_HOLES),
    "only empty slots": Case(ids=((4, 4),) * 3),
    "NaN that no slot uses": Case(ids=_WITH_HOLES, poison=True),
    "odd sizes": Case(hidden_size=6, expert_size=10, ids=_ODD_GROUPS),
    "several tiles": Case(tokens=70, hidden_size=264, expert_size=136, num_experts=3),
    "square gate_up_proj": Case(hidden_size=16, expert_size=8),
    "square down_proj": Case(hidden_size=16, expert_size=16),
    "transposed weights": Case(layout="transposed"),
    "strided views": Case(layout="strided"),
    "interleaved": Case(interleaved=True),
    "biases": Case(bias=True, ids=_WITH_HOLES, poison=True),
    "clamped swiglu": Case(activation=_CLAMPED),
    "gpt-oss": Case(activation=_GPT_OSS, bias=True, interleaved=True, layout="transposed"),
    "geglu": Case(activation="geglu"),
    "relu2": Case(activation="relu2", bias=True),
    "gelu": Case(activation="gelu"),
    "relu": Case(activation="relu", layout="transposed"),
}
