"""Refusing an adapter that was made before conversion, before it has wrapped anything.

PEFT and transformers first wrap the model, then read the adapter's file, and drop the weights
whose path is gone. So for a converted model the file is looked into first.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from moe_ref._io import import_extra
from moe_ref.control.patching import by_name, first_given
from moe_ref.hf.adapter import BlockAdapter, refuse_foreign_keys

_WHERE = ("subfolder", "revision", "cache_dir", "token", "local_files_only")


def guard_peft(module: ModuleType) -> None:
    model = module.PeftModel
    model.from_pretrained = classmethod(_guarded(model.from_pretrained.__func__))
    model.load_adapter = _guarded(model.load_adapter)


def guard_transformers(module: ModuleType) -> None:
    module.PeftAdapterMixin.load_adapter = _guarded(module.PeftAdapterMixin.load_adapter)


def _guarded(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        given = by_name(load, args, kwargs)
        model = first_given(given, ("model", "self"))
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        if blocks := {name: each for name, each in modules if isinstance(each, BlockAdapter)}:
            # Families have renamed this block, and PEFT translates the keys of older adapters.
            keys = [key.replace(".block_sparse_moe.", ".mlp.") for key in _keys(given)]
            for name, block in blocks.items():
                path = name.replace(".block_sparse_moe", ".mlp").rpartition("layers.")[2]
                refuse_foreign_keys(block, keys, f"layers.{path}.")
        return load(*args, **kwargs)

    return guarded


def _keys(given: dict[str, Any]) -> list[str]:
    if (path := first_given(given, ("model_id", "peft_model_id"))) is None:
        return list(given.get("adapter_state_dict") or ())
    options = given | (given.get("adapter_kwargs") or {})
    where = {name: options[name] for name in _WHERE if name in options}
    return list(import_extra("peft").load_peft_weights(str(path), device="cpu", **where))
