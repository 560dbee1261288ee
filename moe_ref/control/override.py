"""Routing every token to more experts, or to fewer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from moe_ref._checks import check_choice, check_int
from moe_ref._models.hooks import reinstalled_in_backward
from moe_ref._models.search import entry_points, find_layers


@contextmanager
def override_routing(model: nn.Module, top_k: int | str) -> Iterator[None]:
    """Route with another K: a number, or ``"all"`` for every expert of each layer.

    Group limits are lifted. Hash layers are left alone, as their tables have K columns. The
    output changes, and with it the input of every later layer. To observe more experts without
    that change, use :func:`bypass_routing`. A router of your own must read its K from an int
    attribute ``top_k``.
    """
    if isinstance(top_k, str):
        check_choice("top_k, if not a number,", top_k, ("all",))
    else:
        check_int("top_k", top_k, minimum=1)
    layers = find_layers(model)
    choosing = [layer for layer in layers if layer.hash_table is None]
    if not choosing:
        raise ValueError(
            "override_routing needs a layer that routes by score, got only hash layers"
        )

    def install(stack: ExitStack) -> None:
        for layer in choosing:
            slots = layer.num_experts if isinstance(top_k, str) else top_k
            stack.enter_context(layer.with_top_k(slots))

    with ExitStack() as stack:
        stack.enter_context(reinstalled_in_backward(entry_points(model, layers), install))
        install(stack)
        yield
