"""Reading and writing transformers checkpoints, quantised or not.

``source`` opens the files, and ``reader`` turns their tensors into the experts' projections.
``one_layer`` and ``whole_model`` load through those two. ``writer`` is the inverse of ``reader``.
"""
