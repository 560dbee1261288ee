"""Split packed sequences over ranks (context parallelism), and estimate KL divergence with K3."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from moe_ref._checks import check_choice, check_int
from moe_ref._tensors import FLOATS, INTEGERS, check_tensor
from moe_ref.parallel.collectives import (
    all_gather,
    check_same,
    gather_objects,
    only_group,
    raising_together,
)


def document_lengths(position_ids: Tensor) -> list[int]:
    """Return the length of each document in a packed sequence, from its ``[S]`` position ids.

    A new document starts at every position id that is not greater than the one before it. For
    example, ``[0, 1, 2, 0, 1]`` gives ``[3, 2]``.
    """
    check_tensor("position_ids", position_ids, ("S",), INTEGERS)
    positions = position_ids.long()
    starts = (positions.diff(prepend=positions[:1]) <= 0).nonzero()[:, 0]
    return starts.diff(append=starts.new_tensor([len(positions)])).tolist()


def shard_positions(lengths: Sequence[int], num_ranks: int, order: str = "contiguous") -> Tensor:
    """Return the positions of a packed sequence that each rank holds.

    The result is ``[P, N]``, with -1 for padding.

    ``"contiguous"`` cuts the whole sequence into P runs. ``"zigzag"``, which evens out causal
    attention in a ring, cuts each document into 2P chunks and gives rank p the chunks p and
    ``2P - 1 - p``. The sequence, or each document, is first padded at its end so that it
    divides evenly.
    """
    lengths = _checked_lengths(lengths)
    check_int("num_ranks", num_ranks, minimum=1)
    check_choice("order", order, ("contiguous", "zigzag"))
    places = torch.arange(sum(lengths))
    if order == "contiguous" or not lengths:
        return _pad_and_split(places, num_ranks)
    documents = [_pad_and_split(document, 2 * num_ranks) for document in places.split(lengths)]
    halves = [half[:num_ranks] for chunks in documents for half in (chunks, chunks.flip(0))]
    return torch.cat(halves, dim=1)


def gather_sequence(
    shard: Tensor, lengths: Sequence[int], mesh: DeviceMesh, order: str = "contiguous"
) -> Tensor:
    """Undo :func:`shard_positions`: from each rank's ``[N, ...]`` to ``[S, ...]`` on every rank.

    Padding is left out. This is for metrics, so the result carries no gradient.
    """
    group = only_group(mesh)
    with raising_together(group):
        positions = shard_positions(lengths, group.size(), order)
        check_tensor("shard", shard, None)
        check_tensor("shard", shard, (positions.shape[1], *shard.shape[1:]))
    kind = (tuple(shard.shape), shard.dtype)
    settings = {
        "lengths": _checked_lengths(lengths),
        "order": order,
        "the shape and dtype of shard": kind,
    }
    check_same(gather_objects(settings, [group]))
    everything = all_gather(shard, len(shard), group).wait()
    positions = positions.flatten()
    padding = int((positions < 0).sum())  # these entries are -1, so they sort first
    return everything[positions.argsort()[padding:].to(shard.device)]


def per_sample_k3(
    trainer_logprobs: Tensor,
    sampler_logprobs: Tensor,
    lengths: Sequence[int],
    mask: Tensor | None = None,
) -> Tensor:
    """The mean of ``exp(d) - 1 - d`` over each packed sample, in fp64: ``[len(lengths)]``.

    ``d`` is the trainer's log-probability of a sampled token minus the sampler's. K3 estimates
    KL(sampler || trainer), is never negative, and is about ``d ** 2 / 2``. A sample with no
    token that counts gives 0.

    Args:
        trainer_logprobs: ``[S]``, the samples back to back.
        sampler_logprobs: ``[S]``.
        lengths: The lengths of the samples. They add up to S.
        mask: ``[S]``, true for the tokens that count. The others may hold anything.
    """
    lengths = _checked_lengths(lengths)
    check_tensor("trainer_logprobs", trainer_logprobs, (sum(lengths),), FLOATS)
    shape, device = trainer_logprobs.shape, trainer_logprobs.device
    check_tensor("sampler_logprobs", sampler_logprobs, shape, FLOATS, device)
    if mask is None:
        mask = torch.ones(shape, dtype=torch.bool, device=device)
    check_tensor("mask", mask, shape, (torch.bool,), device)

    d = (trainer_logprobs.double() - sampler_logprobs.double()).where(mask, 0)
    k3 = d.expm1() - d  # exp(d) - 1 would lose every digit of a small d ** 2 / 2
    samples = zip(k3.split(lengths), mask.split(lengths), strict=True)
    means = [values.sum() / counted.sum().clamp(min=1) for values, counted in samples]
    return torch.stack(means) if means else k3


def _pad_and_split(places: Tensor, parts: int) -> Tensor:
    size = -(-len(places) // parts)
    return F.pad(places, (0, parts * size - len(places)), value=-1).view(parts, size)


def _checked_lengths(lengths: Sequence[int]) -> list[int]:
    values = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if not isinstance(values, list | tuple):
        raise TypeError(f"lengths must be a list of ints, got {lengths!r}")
    for length in values:
        check_int("each of lengths", length, minimum=0)
    return list(values)
