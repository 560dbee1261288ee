"""The record of one routing decision."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Routing:
    """Where each of T tokens goes. Read the fields by name: more may be added.

    Attributes:
        expert_ids: ``[T, K]``, the chosen experts, dropped slots included. The best comes first,
            unless the ids were overridden or hashed. A masked token has the empty id E. Expert
            choice gives ``[T, E]``, in which slot ``e`` holds ``e`` or is empty.
        weights: ``[T, K]`` in fp32 (fp64 for fp64 input); 0 wherever ``kept`` is false.
        kept: ``[T, K]``, true for the slots that reach an expert.
        logits: ``[T, E]`` in the dtype of ``weights``; 0 for a masked token.
    """

    expert_ids: Tensor
    weights: Tensor
    kept: Tensor
    logits: Tensor

    @property
    def kept_ids(self) -> Tensor:
        """``expert_ids`` with the dropped slots emptied, which is what the experts are given."""
        if not torch.compiler.is_compiling() and "_no_drops" in vars(self):
            return self.expert_ids
        return torch.where(self.kept, self.expert_ids, self.logits.shape[-1])


def with_no_drops(routing: Routing) -> Routing:
    """Note that every chosen slot is kept, which saves ``kept_ids`` two launches."""
    if not torch.compiler.is_compiling():
        vars(routing)["_no_drops"] = True  # It is no field, so ``replace`` does not copy it.
    return routing


# Lets DDP, FSDP, CUDA graphs and export find the tensors inside.
torch.export.register_dataclass(Routing, serialized_type_name="moe_ref.Routing")
