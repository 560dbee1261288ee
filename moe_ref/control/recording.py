"""Recording the ids that the routers choose."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from moe_ref._models.batches import Batch, BatchSlice
from moe_ref._models.layers import LayerRun, RoutedLayer
from moe_ref._models.search import find_layers
from moe_ref._models.tracking import Tracker
from moe_ref.control.trace import RoutingTrace


@contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingTrace]:
    """Record the experts that every real token is sent to, before any drop.

    ``model`` is built on ``MoELayer``, or uses transformers' experts interface. Each call adds
    its samples, unless it continues the previous call's KV cache, as ``generate``'s steps do.
    Padding is left out, and so are the runs that activation checkpointing repeats. Read the trace
    after the block.
    """
    layers = find_layers(model)
    tracker = Tracker(model, layers)
    num_experts = {layer.name: layer.num_experts for layer in layers}
    runs: list[tuple[BatchSlice, Tensor]] = []

    def note(layer: RoutedLayer, run: LayerRun) -> None:
        where = tracker.locate(layer.name, run.input)
        num_experts[where.key] = num_experts[layer.name]
        runs.append((where, run.chosen_TK.to("cpu", torch.int32, copy=True)))

    trace = RoutingTrace.__new__(RoutingTrace)  # filled in when the block ends
    try:
        with ExitStack() as stack:
            stack.enter_context(tracker.following())
            for layer in layers:
                stack.enter_context(layer.on_run(note))
            yield trace
    finally:
        vars(trace).update(vars(_assemble(runs, num_experts)))


def _assemble(runs: list[tuple[BatchSlice, Tensor]], num_experts: dict[str, int]) -> RoutingTrace:
    """Write each run's ids into its batch's grid of tokens, then keep the real tokens."""
    batches = list(dict.fromkeys(where.batch for where, _ in runs))
    if not batches:
        return RoutingTrace({}, num_experts, torch.zeros(0, dtype=torch.int64))
    by_layer: dict[str, list[tuple[BatchSlice, Tensor]]] = defaultdict(list)
    for run in runs:
        by_layer[run[0].key].append(run)

    expert_ids = {}
    for key, layer_runs in by_layer.items():
        slots, empty = max(ids.shape[1] for _, ids in layer_runs), num_experts[key]
        grids: dict[Batch, Tensor] = {b: torch.full((*b.real.shape, slots), empty) for b in batches}
        for where, ids_TK in layer_runs:  # in order, so a column that ran again is overwritten
            width = where.columns.stop - where.columns.start
            target = grids[where.batch][:, where.columns, : ids_TK.shape[1]]
            target.copy_(ids_TK.view(len(target), width, ids_TK.shape[1])[:, : target.shape[1]])
        expert_ids[key] = torch.cat([grid[batch.real] for batch, grid in grids.items()])
    return RoutingTrace(
        expert_ids,
        num_experts,
        lengths=torch.cat([batch.real.sum(dim=1) for batch in batches]),
        token_ids=torch.cat([batch.tokens[batch.real] for batch in batches]),
        generated=torch.cat([torch.full((len(b.real),), b.generated) for b in batches]),
        fill="keep",  # a caller who passed expert_ids may have repeated an expert on purpose
    )
