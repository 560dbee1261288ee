"""What ``control`` and ``hf`` share: working on the MoE layers inside somebody else's model.

``find_layers`` returns a ``RoutedLayer`` for each MoE layer, be it an ``MoELayer`` or a block of
transformers. Callers attach hooks through that view, and a ``Tracker`` tells them which sample and
position each of the layer's rows is.

transformers and PEFT are recognised by their modules' attributes, and are never imported here.
"""

from moe_ref._models.layers import LayerInput, LayerRun, RoutedLayer
from moe_ref._models.search import find_layers
from moe_ref._models.tracking import Tracker

__all__ = ["LayerInput", "LayerRun", "RoutedLayer", "Tracker", "find_layers"]
