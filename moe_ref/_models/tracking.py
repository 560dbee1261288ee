"""Which sample and position each of a layer's rows is, and which rows are padding.

A layer sees only a flat list of rows. The rest is in the arguments of the model's call: the shape
of the batch, the attention mask, and a KV cache that shows whether this call continues the previous
one. So hooks on the model note each call, and the first layer to run adds its tokens to a batch.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from moe_ref._models.batches import UNKNOWN_TOKEN, Batch, BatchSlice, Generation
from moe_ref._models.hooks import (
    compilation_suspended,
    eager_hook,
    first_present,
    named_arguments,
    patched,
    recomputing,
)
from moe_ref._models.layers import LayerInput, RoutedLayer
from moe_ref._models.search import entry_points, is_transformers_model

_CACHES = ("cache", "past_key_values")


@dataclass
class _Call:
    """One call of the model, or one round of layers that the user calls directly."""

    model: nn.Module | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    has_last_cache: bool = False  # it was given the cache of the call before
    cached: int | None = None  # the cache's length before the call, if the cache can tell
    columns: slice | None = None  # known once a layer has run
    runs: Counter[str] = field(default_factory=Counter)


class Tracker:
    """Follows the calls of a model, and locates each run of a layer in its batch."""

    def __init__(self, model: nn.Module, layers: list[RoutedLayer]) -> None:
        self.entries = entry_points(model, layers)
        self.generation: Generation | None = None
        self._call: _Call | None = None
        self._batch: Batch | None = None
        self._last_cache: object = None

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow calls and ``generate``, with ``torch.compile`` suspended."""
        with compilation_suspended(), self.following_calls(), ExitStack() as stack:
            for entry in self.entries:
                if callable(getattr(entry, "generate", None)):
                    stack.enter_context(patched(entry, "generate", self._follow_generate(entry)))
            yield

    @contextmanager
    def following_calls(self) -> Iterator[None]:
        """Follow calls only. A compiled model stays compiled between the hooks."""
        with ExitStack() as stack:
            for entry in self.entries:
                stack.enter_context(entry.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(entry.register_forward_hook(self._leave, always_call=True))
            try:
                yield
            finally:
                self._call = self._last_cache = None

    def is_inside_a_call(self) -> bool:
        return self._call is not None and self._call.model is not None

    def locate(self, name: str, given: LayerInput) -> BatchSlice:
        """Count one run of the layer ``name``, and return where its rows lie."""
        call, x = self._call, given.x
        if call is None or (call.model is None and call.runs[name]):
            call = self._call = _Call()
        if call.columns is None or self._batch is None:
            self._batch, call.columns = self._add_tokens(call, given)
        call.runs[name] += 1

        # A layer may stop short of the last columns, as multi-token prediction does.
        rows, width = len(self._batch.real), call.columns.stop - call.columns.start
        used = x.shape[-2] if x.ndim == 3 and len(x) == rows else width
        if used > width or rows * used != math.prod(x.shape[:-1]):
            raise ValueError(
                f"every layer must see the call's {rows} x {width} tokens, got "
                f"{list(x.shape[:-1])} in {name!r}; pass a submodule whose MoE layers all see the "
                "same tokens"
            )
        key = name if call.runs[name] == 1 else f"{name}#{call.runs[name]}"
        return BatchSlice(key, self._batch, slice(call.columns.start, call.columns.start + used))

    @eager_hook
    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        # PyTorch skips `_leave` after a Ctrl-C, so a model that enters again starts a new call.
        is_inner = self._call is not None and self._call.model not in (None, model)
        if not is_inner and not recomputing():
            arguments = named_arguments(model.forward, args, kwargs)
            cache = first_present(arguments, _CACHES)
            cached = int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else None
            self._call = _Call(
                model, arguments, cache is not None and cache is self._last_cache, cached
            )
            self._last_cache = None
        elif self._call is not None and self._call.runs and "decoder_input_ids" in kwargs:
            raise ValueError(
                "every layer must see the same tokens, got an encoder's and then a decoder's; "
                "pass the encoder or the decoder instead of the whole model"
            )

    @eager_hook
    def _leave(self, model: nn.Module, args: Any, output: Any) -> None:
        if self._call is not None and self._call.model is model and not recomputing():
            # A model may make the cache during its first call, and return it.
            returned = dict(output.items()) if isinstance(output, Mapping) else {}
            self._last_cache = first_present(self._call.arguments | returned, _CACHES)
            self._call = None

    def _add_tokens(self, call: _Call, given: LayerInput) -> tuple[Batch, slice]:
        shape, tokens = _shape_and_tokens(call.arguments, given)
        batch, start = self._batch_of(call, rows=shape[0])
        real = self._real_tokens(call, shape) if given.token_mask is None else given.token_mask
        batch.write(start, tokens.reshape(shape), real.reshape(shape), _restarts(call, shape))
        if self.generation is not None:
            self.generation.batch = batch
            self.generation.mask_padding(batch)
        return batch, slice(start, start + shape[1])

    def _batch_of(self, call: _Call, rows: int) -> tuple[Batch, int]:
        """The batch that the call continues, or a new one, and the column where the call starts."""
        if self.generation is not None:
            batch = self.generation.batch
        else:
            batch = self._batch if call.has_last_cache and call.cached != 0 else None
        if batch is not None and len(batch.real) == rows:
            width = batch.real.shape[1]
            if call.cached is None:
                return batch, width if call.has_last_cache else 0
            if 0 <= call.cached - batch.cached <= width:
                return batch, call.cached - batch.cached
        return Batch(rows, call.cached or 0, generated=self.generation is not None), 0

    def _real_tokens(self, call: _Call, shape: tuple[int, int]) -> Tensor:
        mask, (rows, width) = call.arguments.get("attention_mask"), shape
        is_2d = isinstance(mask, Tensor) and mask.ndim == 2
        if mask is not None and is_2d and len(mask) == rows and mask.shape[1] >= width:
            return mask[:, mask.shape[1] - width :] != 0
        means_padding = is_transformers_model(call.model)
        if mask is not None and means_padding and self.generation is None:
            got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise ValueError(
                f"attention_mask must have shape [{rows}, {width} or more] so that padding "
                f"can be found, got {got}"
            )
        return ~_padding_of_packed_rows(call, shape)

    def _follow_generate(self, model: Any) -> Callable[..., Any]:
        generate = model.generate

        @functools.wraps(generate)
        def followed(*args: Any, **kwargs: Any) -> Any:
            if self.generation is not None:
                return generate(*args, **kwargs)
            generation = Generation.of_call(model, named_arguments(generate, args, kwargs))
            self.generation = generation
            try:
                output = generate(*args, **kwargs)
            finally:
                self.generation = self._last_cache = None
            generation.mask_rejected(getattr(output, "sequences", output))
            return output

        return followed


def _restarts(call: _Call, shape: tuple[int, int]) -> Tensor:
    positions = call.arguments.get("position_ids")
    if isinstance(positions, Tensor) and positions.shape in (shape, (1, shape[1])):
        return (positions == 0).expand(shape)
    return torch.zeros(shape, dtype=torch.bool)


def _padding_of_packed_rows(call: _Call, shape: tuple[int, int]) -> Tensor:
    """Packed rows come with no attention mask, so TRL pads a row with one more document.

    That document is the row's last, repeats a single token, and has no labels.
    """
    ids, labels = call.arguments.get("input_ids"), call.arguments.get("labels")
    documents = _restarts(call, shape).cpu().cumsum(dim=1)
    if not all(isinstance(each, Tensor) and each.shape == shape for each in (ids, labels)):
        return torch.zeros(shape, dtype=torch.bool)
    is_last = (documents == documents[:, -1:]) & (documents > 1)
    is_filler = ((ids == ids[:, -1:]) & (labels == -100)).cpu()  # type: ignore[index]
    return is_last & (is_filler | ~is_last).all(dim=1, keepdim=True)


def _shape_and_tokens(
    arguments: dict[str, Any], given: LayerInput
) -> tuple[tuple[int, int], Tensor]:
    """The call's numbers of rows and columns, and its token ids, even if ``given`` is flat."""
    shape, tokens = given.x.shape[:-1], given.token_ids
    inputs = first_present(arguments, ("input_ids", "inputs_embeds", *arguments))
    if isinstance(inputs, Tensor):
        are_ids = not inputs.is_floating_point()
        outer = inputs.shape if are_ids else inputs.shape[:-1]
        if outer == shape or (math.prod(outer),) == shape:
            shape, tokens = outer or shape, inputs if are_ids and tokens is None else tokens
    tokens = torch.full(shape, UNKNOWN_TOKEN) if tokens is None else tokens
    return (math.prod(shape[:-1]), shape[-1]), tokens
