"""Sending tokens to the experts in a trace, with the weights that the router gives now."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import nn

from moe_ref._checks import check_type
from moe_ref.control.batches import LayerInput
from moe_ref.control.layers import Choice, RoutedLayer, find_layers
from moe_ref.control.patching import again_in_backward, eagerly, recomputing
from moe_ref.control.reading import TraceReader
from moe_ref.control.recall import FirstRun, recall
from moe_ref.control.trace import RoutingTrace
from moe_ref.control.tracking import Tracker


@contextmanager
def replay_routing(model: nn.Module, trace: RoutingTrace) -> Iterator[None]:
    """Make every router choose the ids in ``trace``. Weights are recomputed, so it still learns.

    Calls take the trace's samples in order, in batches of any size and with any padding, or
    packed into rows with ``position_ids``, and start again after the last. Other layers, sizes,
    tokens or lengths raise; so does leaving the block with part of the trace unused.
    ``backward()`` may come after the block.
    """
    check_type("trace", trace, RoutingTrace)
    layers = [replace(layer, name=_name_in(trace, layer)) for layer in find_layers(model)]
    _check_layers(layers, trace)
    tracker, reader = Tracker(model, layers), TraceReader(trace)
    replayed = [_ReplayedLayer(layer, tracker, reader) for layer in layers]

    def install(stack: ExitStack) -> None:
        stack.enter_context(eagerly())
        for each in replayed:
            stack.enter_context(_steering(each))

    with tracker.following(), again_in_backward(tracker.entries, install), ExitStack() as stack:
        install(stack)
        yield
    reader.check_finished()


class _ReplayedLayer:
    def __init__(self, layer: RoutedLayer, tracker: Tracker, reader: TraceReader) -> None:
        self.layer, self.tracker, self.reader = layer, tracker, reader
        self.runs: list[FirstRun] = []

    def look_up(self, given: LayerInput) -> Choice | None:
        x, layer = given.x, self.layer
        if (found := self.reader.read(self.tracker.locate(layer.name, given))) is None:
            return None
        ids_TK, free_T = found  # padding is free, and so is a token that was never run
        if not layer.may_choose_none(ids_TK.shape[1]):
            free_T |= (ids_TK == layer.num_experts).all(dim=-1)
        choice = Choice(ids_TK.to(x.device), free_T.to(x.device) if free_T.any() else None)
        if self.tracker.generation is None and not torch.is_inference_mode_enabled():
            self.runs.append(FirstRun.of(x, choice))
        return choice


# A backward pass may bring back several replays of one module. They share a hook, so that a
# checkpoint's second run is matched against the first runs of them all.
_STEERED: dict[nn.Module, tuple[list[_ReplayedLayer], ExitStack]] = {}


@contextmanager
def _steering(replayed: _ReplayedLayer) -> Iterator[None]:
    module = replayed.layer.module
    active, hook = _STEERED.get(module, ([], ExitStack()))
    asked: set[tuple[object, ...]] = set()

    def choose(given: LayerInput) -> Choice | None:
        if not recomputing():
            return active[-1].look_up(given)
        return recall([run for each in set(active) for run in each.runs], given.x, asked)

    if not active:
        hook.enter_context(replayed.layer.steered(choose))
        _STEERED[module] = active, hook
    active.append(replayed)
    try:
        yield
    finally:
        active.remove(replayed)
        if not active:
            _STEERED.pop(module)[1].close()


def _name_in(trace: RoutingTrace, layer: RoutedLayer) -> str:
    """Older traces of a PEFT model have the wrappers in their names."""
    wrapped = re.compile(rf"base_model\.model\.{re.escape(layer.name)}(\.experts(\.base_layer)*)?")
    return next(filter(wrapped.fullmatch, trace.num_experts), layer.name)


def _check_layers(layers: list[RoutedLayer], trace: RoutingTrace) -> None:
    recorded = {name.partition("#")[0]: count for name, count in trace.num_experts.items()}
    present = {layer.name: layer.num_experts for layer in layers}
    for name in {**present, **recorded}:
        if recorded.get(name) != present.get(name):
            raise ValueError(
                f"trace must have the model's layers: {name!r} has {present.get(name, 'no')} "
                f"experts in the model, got {recorded.get(name, 'no')} experts in the trace"
            )
