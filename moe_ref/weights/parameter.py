"""A quantised projection in the place of a module's parameter.

A ``PackedWeight`` has the shape and dtype of the unquantised weight, but no memory for it. PyTorch
sends every operation on it to ``__torch_dispatch__``, which sorts them into four kinds:

- A copy, a move or a slice of whole experts is applied to the codes and scales.
- Any other view is a ``_View``, which notes its place in the weight and dequantises nothing.
- An operation that reads values gets a temporary, dequantised copy of the experts that it reads.
- An operation that writes raises, because the write would be lost with that copy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_ref._compat import map_instances, tensor_without_data, writes_to
from moe_ref._tensors import FLOATS
from moe_ref.weights.quantized import Quantized, matrix_of

aten = torch.ops.aten
_PARTS = ("codes", "scales", "row_scales")
_DEQUANTIZE = "call model.dequantize() first, or load the model unquantised"
_FROZEN = f"quantised experts are frozen; to change, train or merge into them, {_DEQUANTIZE}"
_NO_MEMORY = (
    "a quantised weight is stored as codes and scales, so it has no array of floats to share with "
    "NumPy, a kernel or accelerate's disk offload; weight.dequantize() returns such an array"
)


class _Frozen(Tensor):
    """What a ``PackedWeight`` and its views have in common: they can be read but not changed."""

    # PyTorch does not dispatch the next few methods, so each needs an answer of its own.
    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value:
            raise RuntimeError(_FROZEN)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """PyTorch's own would take the new shape and dtype, and leave the codes as they are."""
        if not isinstance(self, PackedWeight) or not isinstance(value, PackedWeight):
            raise RuntimeError(_FROZEN)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        vars(self).update(vars(value))

    def apply_(self, function: Any) -> Tensor:
        raise RuntimeError(_FROZEN)

    def share_memory_(self) -> Tensor:
        for part in _whole(self).parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in _whole(self).parts())

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def _refuse_to_share_memory(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(_NO_MEMORY)

    numpy = __dlpack__ = _refuse_to_share_memory

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self, kwargs = args[0], kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if any(isinstance(tensor, _Frozen) for tensor in writes_to(op, args, kwargs)):
            return _write(op, *args)
        if op.is_view and isinstance(self, _Frozen):
            with torch.inference_mode(self.is_inference()):  # a view has to be of its base's kind
                return _view(op, self, args[1:], kwargs)
        if (
            isinstance(self, PackedWeight)
            and (result := _on_parts(op, *args, **kwargs)) is not None
        ):
            return result
        args, kwargs = map_instances(_Frozen, lambda each: each.dequantize(), (args, kwargs))
        return op(*args, **kwargs)


class PackedWeight(_Frozen):
    """A tensor that holds a ``Quantized``, with the shape and dtype of the unquantised weight.

    So PEFT, optimisers and ``model.to`` find what they expect, under the usual name. A cast
    changes the dtype in which the experts run, and no scale. Our backends :func:`unwrap` it.
    """

    codes: Tensor
    scales: Tensor
    row_scales: Tensor | None
    format: str
    block: tuple[int, int]
    transposed: bool  # the shape is [E, in, out], although the codes are always [E, out, in]

    def __new__(
        cls, weight: Any, dtype: Any = None, transposed: bool = False, requires_grad: bool = False
    ) -> Any:
        if isinstance(weight, PackedWeight):
            # accelerate moves a parameter by calling its class as if that were nn.Parameter.
            return nn.Parameter(weight, requires_grad)
        if not isinstance(weight, Quantized):
            raise TypeError(f"only a quantised weight can replace a quantised one; {_DEQUANTIZE}")
        experts, rows, columns = weight.shape
        shape = (experts, columns, rows) if transposed else (experts, rows, columns)
        self = tensor_without_data(cls, shape, dtype, weight.device)
        for name in _PARTS:
            part = getattr(weight, name)
            setattr(self, name, None if part is None else part.contiguous())
        self.format, self.block, self.transposed = weight.format, weight.block, transposed
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format}, {list(self.shape)}, {self.dtype}, {self.device})"

    def __setstate__(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        """Check what ``torch.load`` has read, because the kernels trust these shapes."""
        weight = Quantized(state["format"], block=state["block"], **{n: state[n] for n in _PARTS})
        checked = PackedWeight(weight, self.dtype, state["transposed"])
        if checked.shape != self.shape:
            raise ValueError(f"the stored {self.shape} weight has the codes of {checked!r}")
        vars(self).update(state | vars(checked))

    def parts(self) -> list[Tensor]:
        """The tensors that hold the weight. The first axis of each indexes the experts."""
        return [part for part in (self.codes, self.scales, self.row_scales) if part is not None]

    def with_parts(self, parts: Sequence[Tensor], dtype: torch.dtype | None = None) -> Any:
        """A weight of the same format that is held in other tensors."""
        options = (self.format, self.block, dtype or self.dtype, self.transposed)
        return self.__tensor_unflatten__(dict(zip(_PARTS, parts, strict=False)), options)

    def dequantize(self) -> Tensor:
        """A copy of the values in an ordinary tensor."""
        weight, out = unwrap(self), self.codes.new_empty(self.shape, dtype=self.dtype)
        for expert in range(len(out)):
            matrix = matrix_of(weight, expert)
            out[expert] = matrix.T if self.transposed else matrix
        return out

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return unwrap(self).nbytes

    def element_size(self) -> float:  # type: ignore[override]
        """The bytes held for each weight. ``get_memory_footprint`` multiplies it by their count."""
        return self.nbytes / max(self.numel(), 1)

    # With these two, `Module.to` and the compiler can take it apart and put it together.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in _PARTS if getattr(self, name) is not None]
        return names, (self.format, self.block, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], options: Any, *sizes: Any) -> Tensor:
        format, block, dtype, transposed = options
        weight = Quantized(format, block=block, **parts, _trusted=True)
        return PackedWeight(weight, dtype, transposed)

    # With these two, `fully_shard` gathers the codes and scales, and not the dequantised weight.
    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: nn.Module, policy: Any
    ) -> tuple[list[Tensor], None]:
        if size[0] % mesh.size():
            raise ValueError(
                f"fully_shard needs a number of ranks that divides the {size[0]} quantised "
                f"experts, got {mesh.size()}; or pass the quantised weights as ignored_params"
            )
        return [part.view(torch.uint8) for part in self.parts()], None

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        if out is not None:  # It is the result of the first call, whose memory was just refilled.
            return None
        parts = [data.view(own.dtype) for data, own in zip(gathered, self.parts(), strict=True)]
        return self.with_parts(parts, dtype), ()


class _View(_Frozen):
    """Part of a ``PackedWeight``. Its strides and offset refer to the dequantised weight."""

    whole: PackedWeight

    def __new__(cls, whole: PackedWeight, shape: Any, strides: Any, offset: int) -> Any:
        self = tensor_without_data(cls, shape, whole.dtype, whole.device, strides, offset)
        self.whole = whole
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dequantize())

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantize()

    def dequantize(self) -> Tensor:
        """Only the experts that the view reaches are dequantised."""
        if self.numel() == 0:
            return self.whole.codes.new_empty(self.shape, dtype=self.dtype)
        start, per_expert = int(self.storage_offset()), math.prod(self.whole.shape[1:])
        last = start + sum(
            (n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True)
        )
        experts = _experts(self.whole, start // per_expert, last // per_expert + 1).dequantize()
        return experts.as_strided(self.shape, self.stride(), start % per_expert)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    data_ptr = _Frozen._refuse_to_share_memory

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["whole"], self.storage_offset()

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], offset: int, shape: Any, strides: Any) -> Any:
        return _View(parts["whole"], shape, strides, offset)


def _whole(tensor: Any) -> PackedWeight:
    return tensor.whole if isinstance(tensor, _View) else tensor


def _experts(weight: PackedWeight, start: int, stop: int) -> PackedWeight:
    return weight.with_parts([part[start:stop] for part in weight.parts()])


def _view(op: Any, self: _Frozen, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a view operator on a tensor without values, and take the same part of the weight."""
    whole = _whole(self)
    if self is whole and op in (aten.detach.default, aten.alias.default):
        return whole.with_parts(whole.parts())
    per_expert = math.prod(whole.shape[1:])

    def part_at(place: Tensor) -> Tensor:
        if place.dtype != whole.dtype:
            raise RuntimeError(_NO_MEMORY)
        first, inside = divmod(int(place.storage_offset()), per_expert)
        if place.shape[1:] == whole.shape[1:] and place.is_contiguous() and not inside:
            return _experts(whole, first, first + len(place))
        return _View(whole.detach(), place.shape, place.stride(), int(place.storage_offset()))  # type: ignore[arg-type]

    empty = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
    place = empty.as_strided(self.shape, self.stride(), self.storage_offset())
    return map_instances(Tensor, part_at, op(place, *args, **kwargs))


def _on_parts(op: Any, self: PackedWeight, *args: Any, **kwargs: Any) -> Any:
    """The result of an operator that needs no dequantised values, or None for any other."""
    dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device

    def each_part(function: Callable[[Tensor], Tensor]) -> Tensor:
        return self.with_parts([function(part) for part in self.parts()], dtype)

    if op is aten.is_pinned.default:
        return self.codes.is_pinned()
    if op is aten._pin_memory.default:
        return each_part(Tensor.pin_memory)
    if dtype not in FLOATS:
        return None
    if op in (aten.clone.default, aten._to_copy.default):
        return each_part(lambda part: part.to(device, copy=True))
    # `to_empty` and `fully_shard` allocate with these two, and then copy the weights in.
    if op is aten.empty_like.default:
        return each_part(lambda part: _zeros(part, len(part), device))
    if op is aten.new_zeros.default and len(size := args[0]) == 3:
        if tuple(size[1:]) != self.shape[1:]:
            raise ValueError(
                f"a quantised weight can be sharded or resized only along the experts' axis, 0; "
                f"got the shape {list(size)} for {self!r}"
            )
        return each_part(lambda part: _zeros(part, size[0], device))
    return None


def _zeros(like: Tensor, num_experts: int, device: torch.device) -> Tensor:
    return like.new_zeros((num_experts, *like.shape[1:]), device=device)


def _write(op: Any, self: Any, *args: Any) -> Any:
    """Allow only what ``load_state_dict``, ``fully_shard`` and DDP need, which loses nothing.

    That is a copy or a broadcast of codes and scales, or a copy of the values that are there.
    """
    if op is aten.copy_.default:
        source = args[0]
        if isinstance(self, PackedWeight) and _storage(source) == _storage(self):
            for part, new in zip(self.parts(), source.parts(), strict=True):
                part.copy_(new)
            return self
        if self.dequantize().equal(source.to(self.device).expand_as(self)):
            return self
        raise RuntimeError(f"{_FROZEN}. Only a weight of the same format can be copied into them")
    if op.name() == "c10d::broadcast_" and self[0].numel() == _whole(self[0]).numel():
        for part in _whole(self[0]).parts():
            _, work = op([part.view(torch.uint8)], *args)
            dist.Work.unbox(work).wait()
        return self, work
    raise RuntimeError(_FROZEN)  # after a TypeError, `+=` would go on to try `+`


def _storage(weight: Tensor) -> Any:
    if not isinstance(weight, PackedWeight):
        return None
    parts = [(part.shape, part.dtype) for part in weight.parts()]
    return weight.format, weight.block, weight.transposed, parts


def frozen(weight: Quantized, dtype: torch.dtype, transposed: bool = False) -> nn.Parameter:
    return nn.Parameter(PackedWeight(weight, dtype, transposed), requires_grad=False)


def unwrap(weight: Any) -> Any:
    """A ``PackedWeight``'s ``Quantized``, which is ``[E, out, in]``; anything else as it is."""
    if not isinstance(weight, PackedWeight):
        return weight
    parts = (weight.codes, weight.scales, weight.block, weight.row_scales)
    return Quantized(weight.format, *parts, _trusted=True)


def as_projection(weight: Any) -> Any:
    """What a backend can read, for a weight that a user took from a quantised model."""
    if not isinstance(weight, _Frozen):
        return weight
    stored = weight.mT if _whole(weight).transposed and weight.ndim == 3 else weight
    return unwrap(stored) if isinstance(stored, PackedWeight) else weight.dequantize()


def is_quantized(weight: Any) -> bool:
    """Whether this is a ``PackedWeight``, or a ``DTensor`` whose shards are."""
    return isinstance(weight.to_local() if hasattr(weight, "to_local") else weight, PackedWeight)


# By default, `torch.load` builds only the classes that have been registered with it.
torch.serialization.add_safe_globals([PackedWeight])
