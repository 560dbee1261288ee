"""The quantised formats. In each, a weight is a small code times the scale of its block.

A format says what the codes mean, how large a block is, and how its scale is chosen.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu  # the second holds powers of two
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(E4M3)


def to_e2m1(values: Tensor) -> Tensor:
    """Bit 3 is the sign, and bits 0 to 2 index ``E2M1_VALUES``. A tie goes to the even index."""
    size = values.abs()
    halves, ones, twos = (2 * size).round(), size.round(), (size / 2).round()  # the three spacings
    index = torch.where(size < 2, halves, torch.where(size < 4, ones + 2, twos + 4))
    return _pack(index.clamp(max=7) + 8 * (values < 0))


def from_e2m1(codes: Tensor) -> Tensor:
    sizes = torch.tensor(E2M1_VALUES, dtype=torch.float32, device=codes.device)
    return torch.cat([sizes, -sizes])[_unpack(codes).int()]


def to_int4(values: Tensor) -> Tensor:
    """The value plus 8, which is not two's complement."""
    return _pack(values.round().clamp(-8, 7) + 8)


def from_int4(codes: Tensor) -> Tensor:
    return _unpack(codes).float() - 8


def _pack(nibbles: Tensor) -> Tensor:
    """Two neighbouring columns share a byte. The even one is in the low half."""
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)


def _unpack(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


# From each block's largest magnitude to its scale, and to the matrix's if there is one.
def fp8_scales(largest: Tensor) -> tuple[Tensor, None]:
    return largest / 448, None


def mxfp4_scales(largest: Tensor) -> tuple[Tensor, None]:
    """The power of two that brings the largest into [4, 8). What is then above 6 is clipped."""
    exponent = largest.view(torch.int32) >> 23
    return (exponent - 2).to(torch.uint8).view(E8M0), None


def nvfp4_scales(largest: Tensor) -> tuple[Tensor, Tensor]:
    """The blocks' scales are FP8, so they need a scale of their own to be in range."""
    of_matrix = largest.max() / (6 * 448)
    return to_e4m3((largest / (6 * of_matrix)).clamp(min=2**-9)), of_matrix


def int4_scales(largest: Tensor) -> tuple[Tensor, None]:
    """The code -8 stands for more than the block's largest, which must not overflow its dtype."""
    fp16, bf16 = torch.finfo(torch.float16).max, torch.finfo(torch.bfloat16).max
    limit = torch.where(largest <= fp16, 8160, bf16 / 8)  # 8160 is the last bf16 below fp16 / 8
    return (largest / 7.5).minimum(limit).bfloat16(), None


class Format(NamedTuple):
    code: str
    bits: int
    encode: Callable[[Tensor], Tensor]  # fp32 to the nearest code
    decode: Callable[[Tensor], Tensor]
    block: tuple[int, int | None]  # the rows and columns that share a scale; None is all
    scales: Callable[[Tensor], tuple[Tensor, Tensor | None]]


FORMATS = {
    "fp8_block": Format("e4m3", 8, to_e4m3, Tensor.float, (128, 128), fp8_scales),
    "fp8_row": Format("e4m3", 8, to_e4m3, Tensor.float, (1, None), fp8_scales),
    "mxfp4": Format("e2m1", 4, to_e2m1, from_e2m1, (1, 32), mxfp4_scales),
    "nvfp4": Format("e2m1", 4, to_e2m1, from_e2m1, (1, 16), nvfp4_scales),
    "int4": Format("int4", 4, to_int4, from_int4, (1, 32), int4_scales),
}
