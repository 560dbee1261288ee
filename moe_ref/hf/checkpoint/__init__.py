"""Reading and writing transformers checkpoints, quantised or not.

``source`` opens the files, and ``reader`` turns their tensors into the experts' projections.
``one_layer`` and ``whole_model`` load through those two. ``whole_model`` gets its empty model from
``model_config``, and a PEFT adapter from ``adapter``.

``saving`` is a loaded model's ``save_pretrained``. It gets the tensors from ``writer``, which is
the inverse of ``reader``, and ``folder`` puts the files in their place.
"""
