"""Hash routing: a table, not the logits, picks a token's experts.

Give a layer its table with ``layer.router.hash_table = table``, which checks it.
"""

import numpy as np
import torch
from torch import Tensor

from moe_ref._checks import check_int, check_top_k
from moe_ref._tensors import FLOATS, INTEGERS, check_tensor, values_are_readable
from moe_ref.routing.forced import forced_routing

__all__ = ["balanced_table", "random_table", "round_robin_table"]


def round_robin_table(vocab_size: int, num_experts: int, top_k: int) -> Tensor:
    """Return the ``[V, K]`` table whose row ``v`` is ``v, v + 1, ...`` modulo E.

    A new hash layer starts with this one.
    """
    check_int("vocab_size", vocab_size, minimum=1)
    check_int("num_experts", num_experts, minimum=1)
    check_top_k(top_k, num_experts)
    return (torch.arange(vocab_size)[:, None] + torch.arange(top_k)) % num_experts


def random_table(vocab_size: int, num_experts: int, top_k: int, *, seed: int = 0) -> Tensor:
    """Return a ``[V, K]`` hash table that gives each token id K distinct, random experts.

    All experts appear in the table equally often, to within 1. The same seed gives the same table.
    """
    check_int("vocab_size", vocab_size, minimum=1)
    return forced_routing(vocab_size, num_experts, top_k, seed=seed)


def balanced_table(token_counts: Tensor, num_experts: int, top_k: int, *, seed: int = 0) -> Tensor:
    """Return a ``[V, K]`` hash table that balances the experts' load on a given text.

    ``token_counts`` (``[V]``) says how often each token id occurs in the text. Frequencies work as
    well as counts. The tokens are assigned from the most common to the least, and each gets the K
    experts with the least load so far. Tokens with a count of 0 get random experts.

    Perfect balance may be impossible: whatever the table, the busiest expert's load is at least the
    count of the most common token.
    """
    counts = _read_counts(token_counts)
    table = random_table(len(counts), num_experts, top_k, seed=seed).cpu().numpy()
    generator, load = np.random.default_rng(seed), np.zeros(num_experts)
    for token in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        # Without noise, K experts that get the same token would have equal loads from then on.
        # They would always be picked together, and act as one large expert. The noise is
        # proportional to the token's count, so it shrinks as the tokens get rarer.
        noisy_load = load + counts[token] * generator.random(num_experts)
        table[token] = noisy_load.argsort()[:top_k]
        load[table[token]] += counts[token]
    return torch.from_numpy(table).to(token_counts.device)


def _read_counts(token_counts: Tensor) -> np.ndarray:
    check_tensor("token_counts", token_counts, ("V",), (*INTEGERS, *FLOATS))
    if len(token_counts) == 0:
        raise ValueError("token_counts must hold a count for at least 1 token, got none")
    counts = token_counts.detach().cpu().double()
    if len(bad := counts[~(counts.isfinite() & (counts >= 0))]):
        raise ValueError(f"token_counts must be finite and at least 0, got {float(bad[0])}")
    return counts.numpy()


def look_up(table: Tensor, token_ids: Tensor, mask: Tensor | None, num_experts: int) -> Tensor:
    """Return each token's row of the table. Where ids cannot be checked, a bad one is empty."""
    check_token_ids(token_ids, mask, vocab_size=len(table))
    token_ids = token_ids.long()  # a uint8 index would be read as a mask
    unknown = (token_ids < 0) | (token_ids >= len(table))
    return table[token_ids.masked_fill(unknown, 0)].masked_fill(unknown[:, None], num_experts)


def check_token_ids(token_ids: Tensor, mask: Tensor | None, vocab_size: int) -> None:
    """Raise if a real token's id is outside the vocabulary. On a GPU this is a host sync."""
    if token_ids.numel() == 0 or not values_are_readable(token_ids):
        return
    real_ids = token_ids if mask is None else token_ids.where(mask, 0)
    lowest, highest = torch.stack(real_ids.aminmax()).tolist()
    if lowest < 0 or highest >= vocab_size:
        raise ValueError(
            f"token_ids must lie in 0..{vocab_size - 1} on unmasked rows, "
            f"got {lowest if lowest < 0 else highest}"
        )


def check_table(table: Tensor, vocab_size: int, num_experts: int, top_k: int) -> None:
    """Raise unless every one of the V rows holds K distinct experts."""
    check_tensor("hash_table", table, (vocab_size, top_k), INTEGERS)
    if not values_are_readable(table):
        return
    rows = table.long().sort(dim=-1).values
    bad = (rows[:, 0] < 0) | (rows[:, -1] >= num_experts) | (rows.diff(dim=-1) == 0).any(dim=-1)
    if bad.any():
        row = int(bad.nonzero()[0])
        raise ValueError(
            f"hash_table must hold {top_k} distinct experts from 0..{num_experts - 1} in every "
            f"row, got {table[row].tolist()} in row {row}"
        )
