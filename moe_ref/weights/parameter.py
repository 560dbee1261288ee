"""A quantised projection in the place of a module's parameter."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_ref._compat import map_instances, tensor_without_data, writes_to
from moe_ref._tensors import FLOATS
from moe_ref.weights.quantized import Quantized

aten = torch.ops.aten
_FROZEN = "packed experts are frozen; to merge an adapter or train them, load the model unquantised"
_PARTS = ("codes", "scales", "row_scales")


class PackedWeight(Tensor):
    """A tensor that holds a ``Quantized``, with the shape and dtype of the unquantised weight.

    So PEFT, optimisers and ``model.to`` find what they expect, under the usual name. A cast
    changes the dtype in which the experts run, and no scale. Our backends :func:`unwrap` it.
    Any other operation reads a dequantised copy, and one that would write to it raises.
    """

    codes: Tensor
    scales: Tensor
    row_scales: Tensor | None

    def __new__(cls, packed: Quantized, dtype: torch.dtype, transposed: bool = False) -> Any:
        experts, rows, columns = packed.shape
        shape = (experts, columns, rows) if transposed else (experts, rows, columns)
        return tensor_without_data(cls, shape, dtype, packed.device)

    def __init__(self, packed: Quantized, dtype: torch.dtype, transposed: bool = False) -> None:
        self.codes, self.scales, self.row_scales = packed.codes, packed.scales, packed.row_scales
        self.format, self.block, self.transposed = packed.format, packed.block, transposed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format}, {list(self.shape)}, {self.dtype}, {self.device})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """PyTorch's own would take the new shape and dtype, and leave the codes as they are."""
        if not isinstance(value, PackedWeight):
            raise RuntimeError(_FROZEN)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        vars(self).update(vars(value))

    def dequantized(self) -> Tensor:
        weight = unwrap(self).dequantize(self.dtype)
        return weight.mT.contiguous() if self.transposed else weight

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self, kwargs = args[0], kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if any(isinstance(tensor, cls) for tensor in writes_to(op, args, kwargs)):
            return _overwrite(op, *args)
        if not op.is_view:
            return _read(op, args, kwargs)
        with torch.inference_mode(self.is_inference()):  # a view has to be of its base's kind
            return _read(op, args, kwargs)

    # With these two, `Module.to` and the compiler can take it apart and put it together.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in _PARTS if getattr(self, name) is not None]
        return names, (self.format, self.block, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], options: Any, *sizes: Any) -> Tensor:
        format, block, dtype, transposed = options
        return PackedWeight(Quantized(format, block=block, **parts), dtype, transposed)


def _read(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    self = args[0]
    if op in (aten.detach.default, aten.alias.default):
        return PackedWeight(unwrap(self), self.dtype, self.transposed)
    if op in (aten.clone.default, aten._to_copy.default):
        dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
        if dtype in FLOATS:
            names, (format, block, _, transposed) = self.__tensor_flatten__()
            parts = {name: getattr(self, name).to(device, copy=True) for name in names}
            return PackedWeight.__tensor_unflatten__(parts, (format, block, dtype, transposed))
    args, kwargs = map_instances(PackedWeight, PackedWeight.dequantized, (args, kwargs))
    return op(*args, **kwargs)


def _overwrite(op: Any, self: Any, source: Any = None, *_: Any) -> Tensor:
    """Allow ``copy_`` from a ``PackedWeight`` of the same format, or from equal values.

    ``load_state_dict`` does the first, and DDP's broadcast does the second.
    """
    if op is aten.copy_.default:
        kind = (self.format, self.block, self.transposed)
        if isinstance(source, PackedWeight) and kind == (
            source.format,
            source.block,
            source.transposed,
        ):
            for name in self.__tensor_flatten__()[0]:
                setattr(self, name, getattr(source, name).to(self.device, copy=True))
            return self
        if self.dequantized().equal(source.to(self.device)):
            return self
    raise RuntimeError(_FROZEN)  # after a TypeError, `+=` would go on to try `+`


def frozen(packed: Quantized, dtype: torch.dtype, transposed: bool = False) -> nn.Parameter:
    return nn.Parameter(PackedWeight(packed, dtype, transposed), requires_grad=False)


def unwrap(weight: Any) -> Any:
    """A ``PackedWeight``'s ``Quantized``, which is ``[E, out, in]``; anything else as it is."""
    if not isinstance(weight, PackedWeight):
        return weight
    parts = (weight.codes, weight.scales, weight.block, weight.row_scales)
    return Quantized(weight.format, *parts, _trusted=True)
