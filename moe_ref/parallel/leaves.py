"""The canonical fold across ranks, for leaves that you computed yourself.

Every rank has some contributors' leaves for all the rows, and owns some of the rows. Rows are
matched by id, so it does not matter how they were cut up: by sequence, in zigzag or by batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from moe_ref._checks import check_choice, check_int, check_type
from moe_ref._tensors import INTEGERS, check_tensor
from moe_ref.backends.exact_stages import fold_leaves
from moe_ref.config import Exact
from moe_ref.fold import check_partials
from moe_ref.parallel.collectives import (
    all_gather,
    all_to_all,
    check_same,
    gather_objects,
    only_group,
    raising_together,
)


class Rows(NamedTuple):
    """Identifies the rows of a buffer, so that ranks can match them."""

    ids: Tensor
    """``[N]`` integers that name the rows, the same on every rank, such as positions."""
    valid: Tensor
    """``[N]``, false for padding, whose ids and values are never read."""


def fold_across_ranks(
    leaves: Tensor,
    rows: Rows,
    owned: Rows,
    mesh: DeviceMesh,
    exact: Exact,
    *,
    transport: str = "variable",
    chunk_rows: int = 4096,
) -> Tensor:
    """Sum each row's partial results across ranks, in the fixed order that exact mode uses.

    Each row has C partial results, called leaves, one from each contributor (a slice of the
    experts). The leaves are sent to the rank that owns the row, and summed there. The order of the
    additions is fixed, so the sum is bit-identical on any number of ranks.

    The result is ``[len(owned.ids), D]``, with zeros for padding. In the backward pass each leaf
    gets its row's gradient, and padding gets zero. A bad argument on one rank raises on every rank.

    Args:
        leaves: ``[C / P, N, D]``. Rank p of P holds contributors ``p * C / P`` onwards.
        rows: The N rows of ``leaves``, in any order. Every owned row must be among them.
        owned: The rows that this rank wants. No id may have two owners.
        mesh: The P ranks, as one dimension.
        exact: The number of contributors, C, and the version of the fold.
        transport: ``"variable"`` sends each owner just its rows; ``"all_to_all"`` pads those to
            one length; ``"all_gather"`` sends everything to everyone. All give the same bits.
            What :func:`dispatch` calls ``"all_to_all"`` is ``"variable"`` here.
        chunk_rows: At most this many of an owner's rows travel at once.
    """
    group = only_group(mesh)
    with raising_together(group):
        _check_arguments(leaves, rows, owned, exact, transport, chunk_rows, group.size())
    settings = {
        "exact": exact,
        "transport": transport,
        "chunk_rows": chunk_rows,
        "the width and dtype of leaves": (leaves.shape[2], leaves.dtype),
        "whether leaves needs a gradient": leaves.requires_grad and torch.is_grad_enabled(),
    }
    own_ids = owned.ids[owned.valid].long()
    gathered = gather_objects((group.rank(), len(own_ids), settings), [group])
    check_same({rank: theirs for rank, (_, _, theirs) in gathered.items()})
    counts = [count for _, count in sorted(each[:2] for each in gathered.values())]

    ids = all_gather(own_ids, max(1, *counts), group).wait().view(len(counts), -1)
    wanted = torch.cat([each[:count] for each, count in zip(ids, counts, strict=True)])
    with raising_together(group):
        sources = _find_rows(wanted, rows).split(counts)
    route = _Route(sources, owned.valid.nonzero()[:, 0], transport, chunk_rows, group)
    return _FoldAcrossRanks.apply(leaves, route, len(owned.ids), exact.fold)


@dataclass(frozen=True)
class _Route:
    """Which rows this rank sends to each owner, and where the rows that it owns belong."""

    sources: tuple[Tensor, ...]  # for each owner, where its rows are in this rank's leaves
    targets: Tensor  # where this rank's own rows go in its result
    transport: str
    chunk_rows: int
    group: Any

    def chunks(self) -> Iterator[tuple[list[Tensor], Tensor]]:
        for start in range(0, max(map(len, self.sources)), self.chunk_rows):
            part = slice(start, start + self.chunk_rows)
            yield [source[part] for source in self.sources], self.targets[part]


def _send_to_owners(buckets: list[Tensor], transport: str, group: Any) -> Tensor:
    """Give bucket p (``[rows, C / P, D]``) to rank p. Returns ``[P, own rows, C / P, D]``."""
    ranks, sizes = group.size(), [len(bucket) for bucket in buckets]
    own = sizes[group.rank()]
    if transport == "variable":
        received = all_to_all(torch.cat(buckets), sizes, [own] * ranks, group).wait()
        return received.view(ranks, own, *received.shape[1:])
    padded = torch.nn.utils.rnn.pad_sequence(buckets, batch_first=True)
    if transport == "all_gather":
        received = (
            all_gather(padded, ranks, group).wait().unflatten(0, (ranks, ranks))[:, group.rank()]
        )
    else:
        received = all_to_all(padded, [1] * ranks, [1] * ranks, group).wait()
    return received[:, :own]


class _FoldAcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaves: Tensor, route: _Route, num_owned: int, fold: str) -> Tensor:
        ctx.route, ctx.shape = route, leaves.shape
        out = leaves.new_zeros(num_owned, leaves.shape[2])
        for sources, targets in route.chunks():
            buckets = [leaves.transpose(0, 1)[source] for source in sources]
            received = _send_to_owners(buckets, route.transport, route.group)
            out[targets] = fold_leaves(received.transpose(1, 2).flatten(0, 1), fold)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        route, grad_rows = ctx.route, grad.new_zeros(ctx.shape[1:])
        for sources, targets in route.chunks():
            longest = max(map(len, sources))
            received = all_gather(grad[targets], longest, route.group).wait().split(longest)
            for source, part in zip(sources, received, strict=True):
                grad_rows[source] = part[: len(source)]
        return grad_rows.expand(ctx.shape), None, None, None


def _find_rows(wanted: Tensor, rows: Rows) -> Tensor:
    """The index in ``rows`` of each wanted id."""
    index = rows.valid.nonzero()[:, 0]
    ids, order = rows.ids[index].long().sort()
    for name, values in (("owned.ids, over all ranks,", wanted.sort().values), ("rows.ids", ids)):
        if len(repeated := values[1:][values[1:] == values[:-1]]):
            raise ValueError(f"{name} must name each valid row once, got {int(repeated[0])} twice")
    if len(missing := wanted[~torch.isin(wanted, ids)]):
        raise ValueError(f"rows must include every owned row, but id {int(missing[0])} is missing")
    return index[order[torch.searchsorted(ids, wanted)]]


def _check_arguments(
    leaves: Tensor,
    rows: Rows,
    owned: Rows,
    exact: Exact,
    transport: str,
    chunk_rows: int,
    num_ranks: int,
) -> None:
    check_type("exact", exact, Exact)
    check_choice("transport", transport, ("variable", "all_to_all", "all_gather"))
    check_int("chunk_rows", chunk_rows, minimum=1)
    if exact.contributors % num_ranks:
        raise ValueError(
            f"contributors must be a multiple of the {num_ranks} ranks, got {exact.contributors}"
        )
    check_tensor("leaves", leaves, (exact.contributors // num_ranks, "N", "D"))
    check_partials("leaves", leaves, exact.fold)
    for name, each, length in (("rows", rows, leaves.shape[1]), ("owned", owned, "N")):
        check_type(name, each, Rows)
        check_tensor(f"{name}.ids", each.ids, (length,), INTEGERS, leaves.device)  # type: ignore[arg-type]
        check_tensor(f"{name}.valid", each.valid, each.ids.shape, (torch.bool,), leaves.device)
