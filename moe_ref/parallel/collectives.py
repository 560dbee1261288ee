"""The collectives that move rows between ranks, and the checks that the ranks agree.

Ranks that disagree on a shape or an option would exchange garbage, or hang. So they compare their
settings first, and all of them raise the same error. Nothing in this file adds rows together.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from moe_ref._checks import check_type
from moe_ref._compat import assert_on_device

_TEXT_BYTES = 128  # the room for a rank's settings in the exchange before a dispatch
# The pairs of (group name, settings) on which this rank has already seen the whole group agree.
_AGREED: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class InFlight:
    """A buffer that a collective is still filling."""

    buffer: Tensor
    work: Any

    def wait(self) -> Tensor:
        self.work.wait()
        return self.buffer


def all_to_all(rows: Tensor, send: Sequence[int], receive: Sequence[int], group: Any) -> InFlight:
    """Start sending ``send[r]`` rows to each rank r, and receiving ``receive[r]`` from it."""
    rows = rows.detach().contiguous()
    buffer = rows.new_empty(sum(receive), *rows.shape[1:])
    work = dist.all_to_all_single(buffer, rows, list(receive), list(send), group, async_op=True)
    return InFlight(buffer, work)


def all_gather(rows: Tensor, length: int, group: Any) -> InFlight:
    """Start collecting every rank's rows, each cut or padded with zeros to ``length``."""
    padded = rows.new_zeros(length, *rows.shape[1:])
    padded[: len(rows)] = rows.detach()[:length]
    buffer = rows.new_empty(group.size() * length, *rows.shape[1:])
    # Newer versions of PyTorch have renamed this collective.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return InFlight(buffer, gather(buffer, padded, group, async_op=True))


def expert_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The one dimension of ``mesh`` that experts are spread along."""
    check_mesh(mesh)
    if mesh.ndim == 1:
        return mesh
    if "ep" not in (mesh.mesh_dim_names or ()):
        raise ValueError(
            f"mesh must have one dimension, or one named 'ep', got shape {tuple(mesh.shape)} "
            f"with mesh_dim_names={mesh.mesh_dim_names}"
        )
    return mesh["ep"]


def only_group(mesh: DeviceMesh) -> Any:
    """The process group of a mesh that must have one dimension."""
    check_mesh(mesh)
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, got shape {tuple(mesh.shape)}")
    return mesh.get_group()


def check_mesh(mesh: DeviceMesh) -> None:
    check_type("mesh", mesh, DeviceMesh)
    if mesh.get_coordinate() is None:
        raise ValueError(
            f"mesh must include this rank, {dist.get_rank()}, got {mesh.mesh.tolist()}"
        )


def gather_objects(value: Any, groups: Sequence[Any]) -> dict[int, Any]:
    """Return every rank's ``value``, keyed by rank.

    To reach a whole mesh, pass the process group of each of its dimensions.
    """
    values = {dist.get_rank(): value}
    for group in groups:
        parts: list[Any] = [None] * group.size()
        dist.all_gather_object(parts, values, group)
        values = {rank: each for part in parts for rank, each in part.items()}
    return dict(sorted(values.items()))


def check_same(settings: Mapping[int, Mapping[str, Any]]) -> None:
    """Raise if ranks differ in a setting. Every rank has these values, so all raise together."""
    (first, expected), *others = settings.items()
    for rank, actual in others:
        for name in {**expected, **actual}:
            if actual.get(name) != expected.get(name):
                raise ValueError(
                    f"{name} must be the same on every rank, got {expected.get(name)} on "
                    f"rank {first} and {actual.get(name)} on rank {rank}"
                )


@contextmanager
def raising_together(group: Any) -> Iterator[None]:
    """If a check in the block fails on one rank, raise on all, so that none is left waiting."""
    failure = None
    try:
        yield
    except (TypeError, ValueError) as error:
        failure = (type(error), str(error))
    for rank, theirs in gather_objects(failure, [group]).items():
        if theirs is not None:
            kind, message = theirs
            raise kind(f"{message} (on rank {rank})")


def exchange_counts(
    counts_P: Tensor, num_tokens: int, settings: dict[str, Any], group: Any
) -> tuple[list[int], list[int], int]:
    """Tell each rank how many rows it will be sent, and check that the ranks' settings agree.

    Return the number of rows to send to each rank, the number to expect from each, and the token
    count of the longest batch. This is a host sync.
    """
    answer = _exchange_headers(counts_P, num_tokens, _as_text(settings), group)
    *rows, send = torch.cat([answer, counts_P[:, None]], dim=1).T.tolist()
    receive, lengths, *words = rows
    _check_same_settings(words, settings, group)
    return send, receive, max(lengths)


def check_agreement(counts_P: Tensor, settings: dict[str, Any], group: Any) -> None:
    """Check that the ranks' settings agree, for a dispatch with a fixed capacity.

    Such a dispatch should not make the host wait for the GPU. So the host reads the answers only
    the first time that it sends these settings. Later calls compare them on the GPU.
    """
    text = _as_text(settings)
    theirs = _exchange_headers(counts_P, 0, text, group)[:, 2:]
    if theirs.is_cpu or (group.group_name, text) not in _AGREED:
        _check_same_settings(theirs.T.tolist(), settings, group)
        _AGREED.add((group.group_name, text))
    else:
        message = f"dispatch needs the same on every rank: {'; '.join(settings)}"
        assert_on_device((theirs == _as_int64(text, theirs.device)).all(), message)


def _exchange_headers(counts_P: Tensor, num_tokens: int, text: str, group: Any) -> Tensor:
    """Return one row from each rank, with what that rank is about to send.

    A row holds the number of rows for this rank, the sender's T, and its settings as text.
    """
    words = _as_int64(text, counts_P.device).expand(len(counts_P), -1)
    sizes = torch.stack([counts_P, torch.full_like(counts_P, num_tokens)], dim=1)
    one_each = [1] * len(counts_P)
    return all_to_all(torch.cat([sizes, words], dim=1), one_each, one_each, group).wait()


def _as_text(settings: dict[str, Any]) -> str:
    return "|".join(map(str, settings.values()))


@functools.cache  # because each copy to the GPU would make the host wait
def _as_int64(text: str, device: torch.device) -> Tensor:
    padded = bytearray(text.encode().ljust(_TEXT_BYTES)[:_TEXT_BYTES])
    with torch.inference_mode(False):
        return torch.frombuffer(padded, dtype=torch.int64).to(device)


def _check_same_settings(words: list[list[int]], settings: dict[str, Any], group: Any) -> None:
    by_rank = list(zip(*words, strict=True))
    if len(set(by_rank)) > 1:
        texts = (torch.tensor(each, device="cpu").numpy().tobytes().decode() for each in by_rank)
        values = (dict(zip(settings, text.rstrip().split("|"), strict=True)) for text in texts)
        check_same(dict(zip(dist.get_process_group_ranks(group), values, strict=True)))
