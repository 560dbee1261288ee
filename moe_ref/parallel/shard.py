"""Spreading the experts of a model's layers over ranks."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moe_ref._checks import check_type
from moe_ref._tensors import compute_dtype
from moe_ref.layer import MoELayer
from moe_ref.layer.exact import ExactExperts
from moe_ref.layer.experts import experts_inside, shardable_experts
from moe_ref.parallel.collectives import check_same, expert_mesh, gather_objects
from moe_ref.parallel.exchange import Dispatch, check_transport, combine, dispatch, find_places
from moe_ref.parallel.replicas import copy_from_first_rank, local_tensors
from moe_ref.routing import Routing

_Module = TypeVar("_Module", bound=nn.Module)


def shard_experts(
    module: _Module, mesh: DeviceMesh, transport: str = "all_to_all", *, capacity: int | None = None
) -> _Module:
    """Spread the experts of every :class:`~moe_ref.MoELayer` in ``module`` over ranks, in place.

    Expert weights become ``Shard(0)`` DTensors, and the layers are called as before, each rank
    with its own tokens. As under DDP, every rank first takes the first rank's parameters and
    buffers, except for those that are sharded already or are on the meta device on any rank.
    Call this before ``fully_shard`` and before making the optimiser.

    Args:
        module: A layer, or a model that holds some.
        mesh: Experts are spread along its only dimension, or the one named ``"ep"``, and
            copied along any others.
        transport: ``"all_to_all"`` or ``"all_gather"``; see :func:`dispatch`.
        capacity: The number of rows that each rank sends to each rank. Shapes are then static,
            and only the first call makes a host sync. Slots that do not fit are false in
            ``routing.kept``. ``None`` drops nothing.
    """
    check_type("module", module, nn.Module)
    ep_mesh = expert_mesh(mesh)
    layers = {name: each for name, each in module.named_modules() if isinstance(each, MoELayer)}

    # Compare the ranks' settings first. Any later check then fails on all ranks or on none.
    settings = {
        "the list of MoE layers": list(layers),
        "transport": transport,
        "capacity": capacity,
    }
    for name, layer in layers.items():
        settings |= {
            f"{key} of {name or 'the layer'}": value for key, value in _layer_settings(layer)
        }
    check_same(gather_objects(settings, mesh.get_all_groups()))
    if not layers:
        raise ValueError(f"module must hold at least one MoELayer, got {type(module).__name__}")
    for layer in layers.values():
        _check_layer(layer, ep_mesh.size(), transport, capacity)
    copy_from_first_rank(local_tensors(module), mesh)

    shards: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    for layer in layers.values():
        experts = shardable_experts(layer.experts)
        for name, weight in list(experts.named_parameters()):
            if weight not in shards:
                shards[weight] = _local_shard(weight, ep_mesh)
            experts.register_parameter(name, shards[weight])
        if isinstance(experts, ExactExperts):
            experts.sharded = True
        num_experts, fold = layer.config.num_experts, layer.exact.fold if layer.exact else None
        layer._transport = ExpertParallel(mesh, ep_mesh, num_experts, transport, capacity, fold)
    return module


class _SentTokens(NamedTuple):
    dispatched: Dispatch
    dtype: torch.dtype  # the tokens' own dtype; under autocast they are sent in 16 bits

    def wait(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.dispatched.wait()


@dataclass(frozen=True, eq=False)
class ExpertParallel:
    """The transport that :func:`shard_experts` gives a layer."""

    mesh: DeviceMesh
    ep_mesh: DeviceMesh
    num_experts: int
    transport: str
    capacity: int | None
    fold: str | None  # in exact mode

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> _SentTokens:
        dispatched = dispatch(
            x.to(compute_dtype(x)),
            expert_ids,
            weights,
            self.num_experts,
            self.ep_mesh,
            transport=self.transport,
            capacity=self.capacity,
            validate=False,
        )
        return _SentTokens(dispatched, x.dtype)

    def combine(self, results: Tensor, sent: _SentTokens) -> Tensor:
        return combine(results, sent.dispatched, fold=self.fold).to(sent.dtype)

    def admit(self, routing: Routing) -> Routing:
        if self.capacity is None:
            return routing
        num_ranks = self.ep_mesh.size()
        rank_TK = routing.kept_ids.long() // (self.num_experts // num_ranks)
        _, _, overflow = find_places(rank_TK, num_ranks, self.transport, self.capacity)
        weights = routing.weights.masked_fill(overflow, 0)
        return replace(routing, weights=weights, kept=routing.kept & ~overflow)

    def pool(self, load: Tensor) -> Tensor:
        load = load.to(torch.int64, copy=True)
        for group in self.mesh.get_all_groups():
            dist.all_reduce(load, group=group)
        return load

    def __deepcopy__(self, memo: Any) -> "ExpertParallel":
        return self  # a copy of a model talks to the same ranks

    def __repr__(self) -> str:
        capacity = "" if self.capacity is None else f", capacity={self.capacity}"
        return f"({self.ep_mesh.size()} ranks, {self.transport}{capacity})"


def _local_shard(weight: Tensor, ep_mesh: DeviceMesh) -> nn.Parameter:
    # A copy, so that the other ranks' experts can be freed.
    own = weight.detach().chunk(ep_mesh.size())[ep_mesh.get_local_rank()]
    own = own.clone(memory_format=torch.contiguous_format)
    shard = DTensor.from_local(own, ep_mesh, [Shard(0)], run_check=False)
    return nn.Parameter(shard, requires_grad=weight.requires_grad)


def _layer_settings(layer: MoELayer) -> list[tuple[str, Any]]:
    facts: dict[str, Any] = {
        "exact": layer.exact,
        "dtype": [weight.dtype for weight in layer.parameters()],
        "requires_grad": [weight.requires_grad for weight in layer.parameters()],
        "sharding": [type(weight).__name__ for weight in layer.experts.parameters()],
    }
    if layer.exact is not None:  # backends round differently, so the ranks must use the same one
        facts["backend"] = getattr(experts_inside(layer.experts), "backend", None)
    return list((asdict(layer.config) | facts).items())


def _check_layer(layer: MoELayer, num_ranks: int, transport: str, capacity: int | None) -> None:
    config, exact = layer.config, layer.exact
    check_transport(config.num_experts, num_ranks, transport, capacity)
    if any(isinstance(weight, DTensor) for weight in shardable_experts(layer.experts).parameters()):
        raise ValueError(
            "module must have unsharded experts: call shard_experts once, and before "
            "fully_shard; got experts that are DTensors already"
        )
    if config.router.selection != "top_k":
        raise ValueError(
            "sharding needs selection='top_k', since an expert would have to see every rank's "
            f"tokens to choose, got {config.router.selection!r}"
        )
    if exact is not None and exact.contributors % num_ranks:
        raise ValueError(
            f"contributors must be a multiple of the {num_ranks} ranks, got {exact.contributors}"
        )
    if exact is not None and capacity is not None:
        raise ValueError(
            "exact mode needs capacity=None, since overflow depends on the other tokens, "
            f"got {capacity}"
        )
