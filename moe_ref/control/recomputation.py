"""Changing how layers route, in a way that activation checkpointing repeats faithfully.

A checkpoint runs its layers again during ``backward()``. By then the ``with`` block may have ended,
or another may have begun, and one backward pass may cover calls from several blocks and from none.
So each checkpoint keeps the decisions of its first run, such as the ids or K, and its recomputation
reads them back in the same order.
"""

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from moe_ref._compat import (
    enclosing_checkpoints,
    next_node_number,
    running_backward,
    running_node_number,
)
from moe_ref._models.hooks import recomputing, reinstalled_in_backward
from moe_ref._models.layers import RoutedLayer
from moe_ref._models.search import entry_points

_Key = tuple[str, nn.Module]  # the name of a control, and a layer's module


@dataclass(eq=False)
class Control:
    """One ``with`` block of ``replay_routing`` or ``override_routing``."""

    name: str
    # Called as attach(layer, choose). The layer then asks `choose` in each run, and routes as usual
    # if the answer is None.
    attach: Callable[[RoutedLayer, Callable[..., Any]], AbstractContextManager[Any]]
    # Gives the answer in a first run, from the layer and the arguments of `choose`.
    decide: Callable[..., Any]
    # The numbers of the autograd nodes that were made inside the block.
    first_node: int = field(default_factory=next_node_number)
    end_node: float = math.inf

    @contextmanager
    def applied(self, model: nn.Module, layers: list[RoutedLayer]) -> Iterator[None]:
        """Control ``layers`` until the block ends, and again whenever backward repeats them."""

        def install(stack: ExitStack) -> None:
            for layer in layers:
                stack.enter_context(_attached(layer, self))

        # The layers count as well as the model, because a user may call only a part of it.
        called = dict.fromkeys([*entry_points(model, layers), *(each.block for each in layers)])
        try:
            with ExitStack() as stack:
                stack.enter_context(reinstalled_in_backward(called, install))
                install(stack)
                yield
        finally:
            self.end_node = next_node_number()

    def made_running_node(self) -> bool:
        return self.first_node <= running_node_number() < self.end_node


@dataclass
class _FirstRun:
    """The decisions that each layer was given in the first run of one activation checkpoint."""

    decisions: dict[_Key, list[Any]] = field(default_factory=lambda: defaultdict(list))
    repeated: Counter[tuple[_Key, int | None]] = field(default_factory=Counter)

    def next_decision(self, key: _Key) -> Any:
        place = key, running_backward()  # a retained graph is recomputed in each backward pass
        if self.repeated[place] == len(self.decisions[key]):
            raise RuntimeError(
                f"one activation checkpoint ran a layer both inside and outside {key[0]}; "
                "give each of those calls a checkpoint of its own"
            )
        self.repeated[place] += 1
        return self.decisions[key][self.repeated[place] - 1]


# The keys are checkpoints, so the decisions are freed together with the autograd graph.
_FIRST_RUNS: weakref.WeakKeyDictionary[object, _FirstRun] = weakref.WeakKeyDictionary()

# Several blocks of one control are active if they nest, or if one backward pass covers them all.
# They share one attachment, so that each run of the layer is given exactly one decision.
_ACTIVE: dict[_Key, tuple[list[tuple[RoutedLayer, Control]], ExitStack]] = {}


@contextmanager
def _attached(layer: RoutedLayer, control: Control) -> Iterator[None]:
    key = control.name, layer.module
    active, attachment = _ACTIVE.setdefault(key, ([], ExitStack()))
    active.append((layer, control))
    try:
        if len(active) == 1:
            attachment.enter_context(control.attach(layer, lambda *args: _choose(active, *args)))
        yield
    finally:
        active.remove((layer, control))
        if not active:
            del _ACTIVE[key]
            attachment.close()


def _choose(active: list[tuple[RoutedLayer, Control]], *args: Any) -> Any:
    """The innermost block's decision, or in a recomputation the decision of the first run."""
    layer, control = active[-1]
    key = control.name, layer.module
    recording, repeating = enclosing_checkpoints()
    first_run = None if repeating is None else _FIRST_RUNS.get(repeating)
    if not recomputing():
        decision = control.decide(layer, *args)
    elif first_run is not None and key in first_run.decisions:
        decision = first_run.next_decision(key)
    elif any(each.made_running_node() for _, each in active):
        raise RuntimeError(
            f"{layer.name!r} ran during backward(), but {control.name} cannot tell which forward "
            "pass it repeats; recompute it with torch.utils.checkpoint.checkpoint"
        )
    else:
        decision = None  # the first run was outside any block, so the layer routes as usual
    for checkpoint in recording:
        _FIRST_RUNS.setdefault(checkpoint, _FirstRun()).decisions[key].append(decision)
    return decision
