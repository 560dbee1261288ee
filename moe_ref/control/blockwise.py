"""Running a model one block at a time over many batches, without knowing its architecture.

To run block ``i``, we call the whole model. The earlier blocks return their stored outputs without
computing, and an exception ends the call after block ``i``. So the model's own code still prepares
the masks, positions and residuals.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from moe_ref._compat import clone_tensors, tensors_in
from moe_ref._models.batches import run_batch
from moe_ref._models.hooks import patched
from moe_ref._models.layers import RoutedLayer

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class _BlockDone(Exception):
    pass


class BlockRunner:
    """Holds each batch's activations between one block and the next."""

    def __init__(self, model: nn.Module, layers: list[RoutedLayer], batches: Sequence[Any]) -> None:
        self._model, self._batches = model, batches
        self._outputs: list[list[Any]] = [[] for _ in batches]
        self.blocks, self._is_chain = self._find_blocks(layers)

    def run(self, index: int) -> None:
        """Run block ``index`` on every batch. Until :meth:`advance`, it may be run again."""
        self._latest = [self._run_one(index, *pair) for pair in enumerate(self._batches)]

    def advance(self) -> None:
        """Make the last run's outputs the next block's inputs."""
        for outputs, latest in zip(self._outputs, self._latest, strict=True):
            # If each block feeds the next, only the last output is read, so the others are freed.
            outputs[:] = [latest] * (len(outputs) + 1) if self._is_chain else [*outputs, latest]

    def _run_one(self, index: int, number: int, batch: Any) -> Any:
        result = []

        def finish(module: nn.Module, args: Any, output: Any) -> None:
            result.append(output)
            raise _BlockDone

        with ExitStack() as stack, suppress(_BlockDone):
            for n, output in enumerate(self._outputs[number]):
                is_read = not self._is_chain or n == index - 1
                stack.enter_context(patched(self.blocks[n], "forward", _returning(output, is_read)))
            stack.enter_context(self.blocks[index].register_forward_hook(finish))
            run_batch(self._model, batch)
        return result[0]

    def _find_blocks(self, layers: list[RoutedLayer]) -> tuple[list[nn.Module], bool]:
        """Run one batch, to learn the blocks' order and whether each feeds the next directly."""
        order: list[nn.Module] = []
        links: list[bool] = []
        last: list[Tensor] = []

        def before(block: nn.Module, args: Any, kwargs: Any) -> None:
            if block in order:
                raise ValueError(
                    f"each block must run once in a forward pass, but a {type(block).__name__} "
                    "ran twice"
                )
            now = tensors_in((args, kwargs))
            if order:
                links.append(bool(last and now) and torch.equal(last[0], now[0]))
            order.append(block)

        def after(block: nn.Module, args: Any, output: Any) -> None:
            last[:] = [tensor.clone() for tensor in tensors_in(output)[:1]]

        with ExitStack() as stack:
            for block in dict.fromkeys(
                block for layer in layers for block in _blocks_around(layer)
            ):
                stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(after))
            run_batch(self._model, self._batches[0])
        return order, all(links) and len({type(block) for block in order}) == 1


def _blocks_around(layer: RoutedLayer) -> list[nn.Module]:
    """The modules in the outermost list around the layer. With no such list, the layer's block."""
    for container in layer.ancestors:
        if isinstance(container, _LISTS):
            return _members(container)
    return [layer.block]


def _members(container: nn.Module) -> list[nn.Module]:
    children = container.children()
    return [m for child in children for m in (_members(child) if _is_list(child) else [child])]


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)  # these cannot be called


def _returning(output: Any, is_read: bool) -> Callable[..., Any]:
    # Return a copy, because the model may change a block's output in place.
    return lambda *args, **kwargs: clone_tensors(output) if is_read else output
