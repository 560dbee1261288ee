"""Gathering, one layer at a time, the statistics that a quantiser needs for each expert."""

import math
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_ref._checks import check_choice, check_int, check_type
from moe_ref._models.batches import check_batches, evaluating
from moe_ref._models.hooks import compilation_suspended, weights_loaded
from moe_ref._models.layers import RoutedLayer
from moe_ref._models.search import find_layers
from moe_ref._tensors import at_least_fp32, without_autocast
from moe_ref.control.blockwise import BlockRunner
from moe_ref.control.bypass import observe_experts
from moe_ref.control.override import override_routing


@dataclass(frozen=True, eq=False)
class LayerStatistics:
    """What one layer's experts saw. The dicts' keys are ``"gate_up"`` and ``"down"``.

    Attributes:
        name: The layer's name.
        weights: The model's own weights, as ``[E, out, in]`` views. Write to them to quantise.
        hessians: ``[E, in, in]`` in fp32: the sum of ``x xᵀ`` over an expert's rows. Under
            bypass, all E experts share one ``"gate_up"`` matrix, so do not change it in place.
        shared_hessians: ``[in, in]`` for the shared expert; empty if there is none.
        rows: ``[E]`` int64, the rows that each expert saw.
        starved: The experts that saw fewer than ``min_rows``.
    """

    name: str
    weights: dict[str, Tensor]
    hessians: dict[str, Tensor]
    shared_hessians: dict[str, Tensor]
    rows: Tensor
    starved: list[int]


@dataclass(frozen=True, eq=False)
class LayerReport:
    """What is left of a layer's calibration once its Hessians are freed.

    Attributes:
        tokens: The real tokens that the layer saw.
        rows: ``[E]`` int64, the rows that each expert saw.
        starved: The experts that saw fewer than ``min_rows``.
        result: What ``finish`` returned.
    """

    tokens: int
    rows: Tensor
    starved: list[int]
    result: Any


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    finish: Callable[[LayerStatistics], Any] | None = None,
    *,
    routing: int | str = "native",
    layers: Collection[str] | None = None,
    min_rows: int | None = None,
    wait_for_layer_completion: bool = True,
    propagate_error: bool = False,
) -> dict[str, LayerReport]:
    """Collect the experts' input statistics one layer at a time, and pass them to ``finish``.

    Args:
        model: Built on ``MoELayer``, or using transformers' experts interface. It runs in
            evaluation mode, without gradients.
        batches: Each is the model's input: a tensor, a tuple of arguments or a dict of keywords.
        finish: Called with each layer's :class:`LayerStatistics`. It may change that layer's
            weights.
        routing: Which rows an expert sees. With ``"native"`` it sees those routed to it, and with
            ``"bypass"`` all of them. With a number or ``"all"``, it sees those routed to it under
            :func:`~moe_ref.override_routing` with that ``top_k``.
        layers: The names of the layers to calibrate; by default all.
        min_rows: An expert with fewer rows is starved. By default 0.5% of the tokens.
        wait_for_layer_completion: Finish and free a layer before the next starts. If false,
            ``finish`` runs in a second thread while the next layer collects its statistics. The
            result is the same and comes sooner, but two layers' Hessians are in memory at once.
        propagate_error: Feed each layer the output of the finished layers before it, not of the
            original ones. It costs a second pass, and needs ``wait_for_layer_completion=True``.
    """
    batches = _check_arguments(batches, finish, routing, min_rows)
    _check_order(wait_for_layer_completion, propagate_error)
    found = find_layers(model)
    waiting = _chosen_layers(found, layers)
    reports: list[Future[dict[str, LayerReport]]] = []

    with evaluating(model), ExitStack() as stack, ThreadPoolExecutor(max_workers=1) as worker:
        stack.enter_context(compilation_suspended())
        runner = BlockRunner(model, found, batches)  # it runs one batch, which needs no override
        if routing not in ("native", "bypass"):
            stack.enter_context(override_routing(model, routing))

        for index, block in enumerate(runner.blocks):
            inside = [layer for layer in waiting if block in (layer.module, *layer.ancestors)]
            waiting = [layer for layer in waiting if layer not in inside]
            sums = _Sums(inside, bypass=routing == "bypass")
            with observe_experts(model, inside, sums.add, sums.bypass, sums.add_tokens):
                runner.run(index)
            if reports:
                reports[-1].result()  # so that at most one layer is being finished
            if wait_for_layer_completion:
                reports.append(Future())
                reports[-1].set_result(sums.finish(finish, min_rows))
            else:
                reports.append(worker.submit(sums.finish, finish, min_rows))
            if not waiting:
                break
            if propagate_error and inside:
                runner.run(index)
            runner.advance()
        done = {name: report for future in reports for name, report in future.result().items()}
    # A layer that never runs, such as an unused prediction head, is an error only if it was asked
    # for by name, or if no layer ran at all.
    if missed := [layer.name for layer in waiting if layers is not None or not done]:
        raise ValueError(
            f"the layers to calibrate must run when the model is called, but {missed} never ran"
        )
    return done


def default_min_rows(tokens: int) -> int:
    return max(1, math.ceil(tokens / 200))


class _Sums:
    """The Hessians and row counts of the MoE layers in one block, summed over the batches."""

    def __init__(self, layers: list[RoutedLayer], bypass: bool) -> None:
        self.layers, self.bypass = layers, bypass
        self.tokens = {layer.name: 0 for layer in layers}
        self.rows = {layer.name: [0] * layer.num_experts for layer in layers}
        self.routed: dict[str, dict[str, Tensor]] = {layer.name: {} for layer in layers}
        self.shared: dict[str, dict[str, Tensor]] = {layer.name: {} for layer in layers}

    def add_tokens(self, name: str, tokens: Tensor) -> None:
        self.tokens[name] += len(tokens)

    def add(self, name: str, expert: int | str, projection: str, rows: Tensor) -> None:
        if isinstance(expert, str):
            sums, index, count = self.shared[name], 0, 1
        elif self.bypass and projection == "gate_up":  # every expert is given the same rows
            sums, index, count = self.routed[name], expert, 1
        else:
            sums, index, count = self.routed[name], expert, len(self.rows[name])
        if isinstance(expert, int) and projection == "down":
            self.rows[name][expert] += len(rows)
        if index < count:
            rows = at_least_fp32(rows)
            if projection not in sums:
                sums[projection] = rows.new_zeros(count, rows.shape[1], rows.shape[1])
            with without_autocast(rows):
                sums[projection][index].addmm_(rows.T, rows)

    @torch.no_grad()
    def finish(
        self, finish: Callable[[LayerStatistics], Any] | None, min_rows: int | None
    ) -> dict[str, LayerReport]:
        reports = {}
        for layer in self.layers:
            name = layer.name
            enough = default_min_rows(self.tokens[name]) if min_rows is None else min_rows
            starved = [expert for expert, count in enumerate(self.rows[name]) if count < enough]
            rows = torch.tensor(self.rows[name])
            routed = {key: h.expand(len(rows), -1, -1) for key, h in self.routed.pop(name).items()}
            shared = {key: h[0] for key, h in self.shared.pop(name).items()}
            result = None
            if finish is not None:
                with weights_loaded(layer.block, keep_changes=True):
                    first, down = layer.stored_weights()
                    if down.is_meta:
                        raise ValueError(
                            f"the experts of {name!r} must be in memory or have an offload hook of "
                            "their own, but only a module around them loads their weights"
                        )
                    weights = {"gate_up": first.detach(), "down": down.detach()}
                    result = finish(LayerStatistics(name, weights, routed, shared, rows, starved))
            reports[name] = LayerReport(self.tokens[name], rows, starved, result)
        return reports


def _check_arguments(
    batches: Iterable[Any], finish: object, routing: int | str, min_rows: int | None
) -> list[Any]:
    check_batches(batches)
    if finish is not None and not callable(finish):
        raise TypeError(f"finish must be callable or None, got {finish!r}")
    if isinstance(routing, str):
        check_choice("routing, if not a number,", routing, ("native", "bypass", "all"))
    if min_rows is not None:
        check_int("min_rows", min_rows, minimum=0)
    if not (batches := list(batches)):
        raise ValueError("batches must hold at least 1 batch, got 0")
    return batches


def _check_order(wait_for_layer_completion: bool, propagate_error: bool) -> None:
    check_type("wait_for_layer_completion", wait_for_layer_completion, bool)
    check_type("propagate_error", propagate_error, bool)
    if propagate_error and not wait_for_layer_completion:
        raise ValueError("propagate_error=True needs wait_for_layer_completion=True, got False")


def _chosen_layers(found: list[RoutedLayer], layers: Collection[str] | None) -> list[RoutedLayer]:
    if layers is None:
        return found
    names = [layer.name for layer in found]
    if isinstance(layers, str) or not layers or not set(layers) <= set(names):
        raise ValueError(f"layers must be a list of names among {names}, got {layers!r}")
    return [layer for layer in found if layer.name in layers]
