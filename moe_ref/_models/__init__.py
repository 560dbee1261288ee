"""What ``control`` and ``hf`` share: working on the MoE layers inside somebody else's model.

``find_layers`` returns a ``RoutedLayer`` for each MoE layer, be it an ``MoELayer`` or a block of
transformers. Callers attach hooks through that view, and a ``Tracker`` tells them which sample and
position each of the layer's rows is.

transformers and PEFT are recognised by their modules' attributes, and are never imported here.
"""
