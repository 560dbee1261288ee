"""Reading and writing transformers checkpoints, quantised or not.

``source`` opens the files, and ``reader`` turns their tensors into the experts' projections.
``one_layer`` and ``whole_model`` load through those two. ``whole_model`` gets its empty model from
``model_config``, its experts' keys from ``projections``, and a PEFT adapter from ``adapter``.

``saving`` is a loaded model's ``save_pretrained``. It gets the tensors from ``writer``, which is
the inverse of ``reader``, and ``folder`` puts the files in their place.

``merge`` writes an adapter and its base model as one checkpoint, without loading the model. It
reads the base through ``stored_model`` and the adapter through ``changes``. ``shards`` writes the
tensors as they come, and ``side_files`` copies the tokenizer and the other small files.
"""
