"""What the router and the layer return. Both are pytrees."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Routing:
    """Where each of T tokens goes. Read the fields by name: more may be added.

    Attributes:
        expert_ids: ``[T, K]`` int32, best first unless given or hashed, before any drop. A masked
            token has the empty id E. Expert choice gives ``[T, E]``: slot ``e`` holds ``e`` or is
            empty.
        weights: ``[T, K]`` in fp32 (fp64 for fp64 input); 0 wherever ``kept`` is false.
        kept: ``[T, K]``, true for the slots that reach an expert.
        logits: ``[T, E]`` in the dtype of ``weights``; 0 for a masked token.
    """

    expert_ids: Array
    weights: Array
    kept: Array
    logits: Array

    @property
    def kept_ids(self) -> Array:
        """``expert_ids`` with the dropped slots emptied, which is what the experts are given."""
        return jnp.where(self.kept, self.expert_ids, self.logits.shape[-1])


class MoEOutput(NamedTuple):
    """What :func:`moe` returns. These four fields never change."""

    output: Array
    """The shape and dtype of ``x``."""
    aux_loss: Array
    """A scalar to add to the training loss, coefficients applied."""
    routing: Routing
    """Where the tokens went, with the leading dimensions of ``x`` flattened to T."""
    load: Array
    """``[E]`` int32, the real tokens that chose each expert, before any drop."""
