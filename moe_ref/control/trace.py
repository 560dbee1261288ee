"""The experts that each token was sent to, and the file that holds them."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moe_ref._checks import check_choice, check_int, check_type
from moe_ref._io import CHECKSUM, load_tensors, save_tensors
from moe_ref._models.search import find_layers
from moe_ref._tensors import INTEGERS, check_expert_ids, check_tensor
from moe_ref.routing import count_load

_FORMAT, _FORMAT_VERSION = "moe_ref.RoutingTrace", "2"  # version 1 is the same without a checksum
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_STORED_INTEGERS = tuple(dict.fromkeys((*INTEGERS, *_UNSIGNED)))  # samplers store unsigned ones too
_COLUMNS = ("lengths", "token_ids", "generated")


class RoutingTrace:
    """The experts chosen for every real token of N samples, in each layer.

    The samples lie back to back, without padding, so a trace fits the same text however it is
    padded or batched. :func:`~moe_ref.record_routing` makes one, and :meth:`from_sampler` takes
    another engine's ids. The arguments are kept as attributes, on the CPU.

    Args:
        expert_ids: For each layer's name, ``[T, K]``. A token that the layer did not see has
            the empty id E.
        num_experts: Each layer's E. It may name layers that never ran.
        lengths: ``[N]``, the tokens of each sample. They add up to T.
        token_ids: ``[T]``, with -1 where unknown. Replay checks them.
        generated: ``[N]``, true for a sample from ``generate``. Its last token was sampled but
            may never have been run, so the trace may lack it.
        fill: What to do with placeholders. For a token that it never routed, an inference engine
            stores -1 (in an unsigned dtype, its largest value), or one expert in all K slots
            (which cannot be detected if K is 1).
            ``"refuse"`` raises, and ``"route"`` lets the router choose there in a replay.
            ``"keep"`` takes a repeated expert as a real choice.
    """

    def __init__(
        self,
        expert_ids: Mapping[str, Tensor],
        num_experts: Mapping[str, int],
        lengths: Tensor,
        token_ids: Tensor | None = None,
        generated: Tensor | None = None,
        *,
        fill: str = "refuse",
    ) -> None:
        check_choice("fill", fill, ("refuse", "route", "keep"))
        check_type("expert_ids", expert_ids, Mapping)
        check_type("num_experts", num_experts, Mapping)
        check_tensor("lengths", lengths, ("N",), _STORED_INTEGERS)
        lengths = lengths.cpu().long()
        if (lengths < 0).any():
            raise ValueError(f"lengths must be 0 or more, got {int(lengths.min())}")
        total = sum(lengths.tolist())
        for name in {**num_experts, **expert_ids}:
            check_int(f"num_experts[{name!r}]", num_experts.get(name), minimum=1)
        checked = {}
        for name, ids in expert_ids.items():
            check_tensor(f"expert_ids[{name!r}]", ids, (total, "K"), _STORED_INTEGERS)
            signed = _as_signed(ids.cpu(), num_experts[name])
            checked[name] = _without_fill(name, signed, num_experts[name], fill)
            check_expert_ids(checked[name], num_experts[name])
        token_ids = torch.full((total,), -1) if token_ids is None else token_ids
        generated = torch.zeros(len(lengths), dtype=torch.bool) if generated is None else generated
        check_tensor("token_ids", token_ids, (total,), _STORED_INTEGERS)
        check_tensor("generated", generated, lengths.shape, (torch.bool,))

        self.expert_ids = checked
        self.num_experts = dict(num_experts)
        self.lengths = lengths
        self.token_ids = token_ids.cpu().long()
        self.generated = generated.cpu()

    @classmethod
    def from_sampler(
        cls, model: nn.Module, samples: Sequence[Any], *, fill: str = "refuse"
    ) -> "RoutingTrace":
        """Build a trace from the expert ids that an inference engine stored, for ``model``.

        Args:
            model: It gives the layers' names and sizes.
            samples: For each sample, an array, tensor or nested list of any integer type:
                ``[tokens, L, K]`` for the model's L MoE layers, in order. It covers the prompt
                and the answer, with or without the last token.
            fill: As for :class:`RoutingTrace`.
        """
        num_experts = {layer.name: layer.num_experts for layer in find_layers(model)}
        arrays = [np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids) for ids in samples]
        check_int("the number of samples", len(arrays), minimum=1)
        layers_and_slots = (len(num_experts), *arrays[0].shape[-1:])
        for index, ids in enumerate(arrays):
            if ids.dtype.kind not in "iu" or ids.shape[1:] != layers_and_slots:
                raise ValueError(
                    f"samples[{index}] must be integers of shape [tokens, {len(num_experts)}, K], "
                    f"with any dense layers left out, got {ids.dtype} of shape {list(ids.shape)}"
                )
        most = max(num_experts.values())
        ids_TLK = torch.cat([_as_signed(torch.from_numpy(ids.copy()), most) for ids in arrays])
        expert_ids = dict(zip(num_experts, ids_TLK.unbind(dim=1), strict=True))
        lengths = torch.tensor([len(ids) for ids in arrays])
        generated = torch.ones(len(arrays), dtype=torch.bool)
        return cls(expert_ids, num_experts, lengths, generated=generated, fill=fill)

    def __getattr__(self, name: str) -> object:
        if not vars(self) and not name.startswith("__"):
            raise RuntimeError(f"read trace.{name} after its `with record_routing` block has ended")
        raise AttributeError(f"RoutingTrace has no attribute {name!r}")

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        if not vars(self):
            return "RoutingTrace(recording)"
        layers, tokens = len(self.expert_ids), len(self.token_ids)
        return f"RoutingTrace(layers={layers}, samples={len(self)}, tokens={tokens})"

    def sample(self, index: int) -> dict[str, Tensor]:
        """Return one sample's ids in each layer, ``[its length, K]``."""
        return self.select([index]).expert_ids

    def select(self, samples: Sequence[int] | Tensor) -> "RoutingTrace":
        """Return a trace of these samples, in this order: a minibatch."""
        indices = torch.as_tensor(samples, device="cpu")
        check_tensor("samples", indices, ("n",), INTEGERS if indices.numel() else None)
        indices = indices.long()
        if ((indices < -len(self)) | (indices >= len(self))).any():
            raise ValueError(f"samples must lie in 0..{len(self) - 1}, got {indices.tolist()}")
        lengths = self.lengths[indices]
        shift = self.lengths.cumsum(0)[indices] - lengths.cumsum(0)
        rows = torch.arange(int(lengths.sum())) + shift.repeat_interleave(lengths)
        expert_ids = {name: ids[rows] for name, ids in self.expert_ids.items()}
        columns = lengths, self.token_ids[rows], self.generated[indices]
        return RoutingTrace(expert_ids, self.num_experts, *columns, fill="keep")

    def count_load(self) -> dict[str, Tensor]:
        """Return how many tokens chose each expert, as an ``[E]`` tensor for each layer."""
        return {
            name: count_load(ids, self.num_experts[name]) for name, ids in self.expert_ids.items()
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. A save that fails leaves an older file as it was."""
        tensors = {name: getattr(self, name) for name in _COLUMNS}
        for index, (name, num_experts) in enumerate(self.num_experts.items()):
            if name in self.expert_ids:
                dtype = torch.uint8 if num_experts < 2**8 else torch.int32
                dtype = torch.int16 if 2**8 <= num_experts < 2**15 else dtype
                tensors[f"expert_ids.{index}"] = self.expert_ids[name].to(dtype)
        layers = json.dumps(list(self.num_experts.items()))
        metadata = {"format": _FORMAT, "version": _FORMAT_VERSION, "layers": layers}
        save_tensors(path, tensors, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "RoutingTrace":
        """Read a file that :meth:`save` wrote. Nothing in it is executed; a damaged one raises."""
        tensors, metadata = load_tensors(path)
        try:
            if metadata.get("format") != _FORMAT:
                raise ValueError("it does not hold the tensors of a trace")
            if (version := metadata.get("version")) not in ("1", _FORMAT_VERSION):
                raise ValueError(f"this release reads versions 1 and 2, got {version}")
            if version != "1" and CHECKSUM not in metadata:
                raise ValueError("its checksum is missing")
            num_experts = dict(json.loads(metadata["layers"]))
            columns = {name: tensors.pop(name) for name in _COLUMNS}
            names = {f"expert_ids.{index}": name for index, name in enumerate(num_experts)}
            expert_ids = {name: tensors.pop(key) for key, name in names.items() if key in tensors}
            if tensors:
                raise ValueError(f"it holds tensors that belong to no layer: {list(tensors)}")
            return cls(expert_ids, num_experts, **columns, fill="keep")
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if type(error) is KeyError else error
            raise ValueError(f"{path} is not a usable routing trace: {cause}") from error


def _as_signed(ids: Tensor, num_experts: int) -> Tensor:
    """The ids in int64. An unsigned dtype stores the placeholder -1 as its largest value."""
    if ids.dtype in (torch.uint8, torch.uint16, torch.uint32):
        largest, ids = torch.iinfo(ids.dtype).max, ids.long()
        return ids.masked_fill(ids == largest, -1) if largest > num_experts else ids
    return ids.long()


def _without_fill(name: str, ids_TK: Tensor, num_experts: int, fill: str) -> Tensor:
    """Empty the slots that hold an engine's placeholder. In a replay, the router chooses there."""
    if fill == "keep":
        return ids_TK
    filled_TK = ids_TK == -1
    if ids_TK.shape[1] > 1:  # no router picks one expert K times
        filled_TK |= (ids_TK == ids_TK[:, :1]).all(dim=1, keepdim=True) & (ids_TK < num_experts)
    if fill == "refuse" and filled_TK.any():
        token = int(filled_TK.nonzero()[0, 0])
        raise ValueError(
            f"expert_ids[{name!r}] must be a router's choices, got {ids_TK[token].tolist()} for "
            f"token {token}. Inference engines store such a placeholder for a token that they "
            'never routed; pass fill="route" to let the router choose there'
        )
    return ids_TK.masked_fill(filled_TK, num_experts)
