"""Routing every token to more experts, or to fewer."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from moe_ref._checks import check_choice, check_int
from moe_ref._models.layers import RoutedLayer
from moe_ref._models.search import find_layers
from moe_ref.control.recomputation import Control


@contextmanager
def override_routing(model: nn.Module, top_k: int | str) -> Iterator[None]:
    """Send each token to ``top_k`` experts inside the block. ``"all"`` means every expert.

    Group limits are lifted. Hash layers are left alone, as their tables have K columns. The
    output changes, and with it the input of every later layer. To observe more experts without
    that change, use :func:`bypass_routing`. A router of your own must read its K from an int
    attribute ``top_k``.
    """
    if isinstance(top_k, str):
        check_choice("top_k, if not a number,", top_k, ("all",))
    else:
        check_int("top_k", top_k, minimum=1)
    choosing = [layer for layer in find_layers(model) if layer.hash_table is None]
    if not choosing:
        raise ValueError(
            "override_routing needs a layer that routes by score, got only hash layers"
        )

    def slots(layer: RoutedLayer) -> int:
        return layer.num_experts if isinstance(top_k, str) else top_k

    for layer in choosing:
        layer.check_top_k(slots(layer))
    control = Control("override_routing", lambda layer, choose: layer.with_top_k(choose), slots)
    with control.applied(model, choosing):
        yield
