"""Sending tokens to the experts in a trace, with the weights that the router gives now.

In a forward pass, a layer looks up its ids in the trace by sample and position. Activation
checkpointing later repeats the layer without the model's call, which held those positions.
``recomputation.py`` then gives the layer the ids of its first run.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from moe_ref._checks import check_type
from moe_ref._models.batches import UNKNOWN_TOKEN, Batch, BatchSlice
from moe_ref._models.hooks import compilation_suspended
from moe_ref._models.layers import Choice, Chooser, LayerInput, RoutedLayer
from moe_ref._models.search import find_layers
from moe_ref._models.tracking import Tracker
from moe_ref.control.recomputation import Control
from moe_ref.control.trace import RoutingTrace


@contextmanager
def replay_routing(model: nn.Module, trace: RoutingTrace) -> Iterator[None]:
    """Make every router choose the experts that ``trace`` recorded.

    The routing weights are computed afresh, so the routers still get gradients.

    Calls take the trace's samples in order, and start again after the last sample. The batches may
    have any size and any padding, or be packed into rows with ``position_ids``. If the layers,
    sizes, tokens or lengths differ from the trace's, the call raises. Leaving the block with part
    of the trace unused raises too. ``backward()`` may come after the block.
    """
    check_type("trace", trace, RoutingTrace)
    layers = [replace(layer, name=_name_in(trace, layer)) for layer in find_layers(model)]
    _check_layers(layers, trace)
    tracker, reader = Tracker(model, layers), _TraceReader(trace)

    def look_up(layer: RoutedLayer, given: LayerInput) -> Choice | None:
        if (found := reader.read(tracker.locate(layer.name, given))) is None:
            return None
        # The router chooses for padding, and for a token that the sampler never ran.
        ids_TK, free_T = found
        if not layer.may_choose_none(ids_TK.shape[1]):
            free_T |= (ids_TK == layer.num_experts).all(dim=-1)
        device = given.x.device
        return Choice(ids_TK.to(device), free_T.to(device) if free_T.any() else None)

    with tracker.following(), Control("replay_routing", _forcing, look_up).applied(model, layers):
        yield
    reader.check_finished()


@contextmanager
def _forcing(layer: RoutedLayer, choose: Chooser) -> Iterator[None]:
    with compilation_suspended(), layer.with_forced_ids(choose):
        yield


def _name_in(trace: RoutingTrace, layer: RoutedLayer) -> str:
    """The layer's name in ``trace``. Stored traces of a PEFT model may include PEFT's wrappers."""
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


class _TraceReader:
    """Hands out a trace's samples, in order, to the batches that the model is called on."""

    def __init__(self, trace: RoutingTrace) -> None:
        self.trace, self.offsets = trace, trace.lengths.cumsum(0) - trace.lengths
        self.batch: Batch | None = None
        self.samples = range(0)  # the samples in the current batch
        self.first_B = torch.zeros(0)  # the first sample in each row of that batch
        self.packed_B = torch.zeros(0)  # whether the row holds several samples

    def read(self, where: BatchSlice) -> tuple[Tensor, Tensor] | None:
        """The ids of one run, ``[T, K]``, and which of its rows the trace does not cover."""
        trace, key, (rows, known_T) = self.trace, where.key, self._rows(where)
        if key not in trace.num_experts:
            raise ValueError(
                f"trace must hold every run of a layer, but it has no record of {key!r}; replay "
                "on a model that runs its layers as the recorded model did"
            )
        if (recorded := trace.expert_ids.get(key)) is None:
            return None
        ids_TK = torch.full((len(known_T), recorded.shape[1]), trace.num_experts[key])
        ids_TK[known_T] = recorded[rows]
        return ids_TK, ~known_T

    def check_finished(self) -> None:
        self._check_lengths(complete=True)
        if 0 < self.samples.stop < len(self.trace):
            raise ValueError(
                f"trace has {len(self.trace)} samples, but only {self.samples.stop} were "
                "replayed; use trace.select(...) to replay a part of it"
            )

    def _rows(self, where: BatchSlice) -> tuple[Tensor, Tensor]:
        """The trace's rows for the tokens that it covers, and which tokens those are."""
        if where.batch is not self.batch:
            self._advance(where.batch)
        self._check_lengths(complete=False)
        sample_BS, position_BS = (each[:, where.columns] for each in self._places(where.batch))
        known_BS = where.real & (position_BS < self.trace.lengths[sample_BS])
        samples, positions = sample_BS[known_BS], position_BS[known_BS]
        rows = self.offsets[samples] + positions

        then, now = self.trace.token_ids[rows], where.batch.tokens[:, where.columns][known_BS]
        for n in ((then != now) & (then != UNKNOWN_TOKEN) & (now != UNKNOWN_TOKEN)).nonzero()[:1]:
            raise ValueError(
                f"trace has token {int(then[n])} at position {int(positions[n])} of sample "
                f"{int(samples[n])}, got {int(now[n])}; replay the same text, in the same order"
            )
        return rows, known_BS.flatten()

    def _places(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each token's sample, and its position there."""
        before_BS = batch.real.cumsum(dim=1) - 1  # real tokens before this one in its row
        further_BS = batch.document_starts() & (before_BS > 0) & self.packed_B[:, None]
        sample_BS = self.first_B[:, None] + further_BS.cumsum(dim=1)
        return sample_BS, before_BS - (before_BS * further_BS).cummax(dim=1).values

    def _advance(self, batch: Batch) -> None:
        self._check_lengths(complete=True)
        start = stop = 0 if self.samples.stop == len(self.trace) else self.samples.stop
        lengths, first, packed = self.trace.lengths.tolist(), [], []
        documents, tokens = (each.sum(1).tolist() for each in (batch.document_starts(), batch.real))
        for count, length in zip(documents, tokens, strict=True):
            # A packed row counts as one sample if it was recorded as one. Otherwise each of its
            # documents is a sample.
            is_packed = count > 1 and lengths[stop : stop + 1] != [length]
            first.append(stop)
            packed.append(is_packed)
            stop += count if is_packed else 1
        if stop > len(lengths):
            raise ValueError(
                f"trace has {len(lengths) - start} samples left, got a batch of {stop - start}"
            )
        self.batch, self.samples = batch, range(start, stop)
        self.first_B, self.packed_B = torch.tensor(first).long(), torch.tensor(packed).bool()

    def _check_lengths(self, complete: bool) -> None:
        """Raise if a sample is longer than recorded, or is shorter once the batch is complete."""
        if self.batch is None:
            return
        trace, (start, stop) = self.trace, (self.samples.start, self.samples.stop)
        got = (self._places(self.batch)[0][self.batch.real] - start).bincount(
            minlength=stop - start
        )
        lengths, generated = trace.lengths[start:stop], trace.generated[start:stop]
        # A generated sample may have a last token that was never run, or be cut at a stop word.
        wrong = (got > lengths + generated) | ((got < lengths) & ~generated & complete)
        for n in wrong.nonzero()[:1]:
            raise ValueError(
                f"trace has {int(lengths[n])} tokens in sample {start + int(n)}, got "
                f"{int(got[n])}; replay the same text, in the same order"
            )
