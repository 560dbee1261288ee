"""Updating a model's selection biases, and saving them with a PEFT adapter."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from moe_ref._io import write_atomically
from moe_ref._models.hooks import named_arguments
from moe_ref._models.layers import RoutedLayer
from moe_ref._models.transformers_block import BIAS_NAMES, is_sharded
from moe_ref.routing.load import update_selection_bias

# PEFT itself saves a router that is in `modules_to_save`, with its bias.
_SAVED_BY_PEFT = re.compile(r"\.(modules_to_save|original_module)\.")


class SelectionBiases:
    """The selection biases of ``layers``. If they are sharded, every rank must make each call."""

    def __init__(self, model: nn.Module, layers: list[RoutedLayer]) -> None:
        self.model, self.layers = model, layers

    def prepare(self) -> None:
        """Make the biases fp32, and make a PEFT model's ``save_pretrained`` include them."""
        biases = [bias for layer in self.layers for bias in layer.selection_biases()]
        for bias in biases:
            if bias.element_size() < 4 and not is_sharded(bias):
                bias.data = bias.data.float()  # bf16 loses a step of 0.001 once a bias passes 0.5
        if biases and hasattr(type(self.model), "active_peft_config"):
            vars(self.model)["save_pretrained"] = functools.partial(_save_adapter, self.model)

    @torch.no_grad()
    def update(self, loads: dict[str, Tensor], rate: float) -> None:
        for layer in self.layers:
            for bias in layer.selection_biases():
                value = _gathered(bias).clone()
                update_selection_bias(value, loads[layer.name], rate)
                _assign(bias, value)

    def values(self) -> dict[str, list[Any]]:
        """Each layer's biases as lists, which JSON can store."""
        return {
            layer.name: [_gathered(bias).tolist() for bias in layer.selection_biases()]
            for layer in self.layers
        }

    @torch.no_grad()
    def restore(self, values: dict[str, list[Any]]) -> None:
        for layer in self.layers:
            stored = values.get(layer.name, [])
            for bias, value in zip(layer.selection_biases(), stored, strict=False):
                _assign(bias, torch.tensor(value, dtype=bias.dtype, device=bias.device))


def _gathered(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def _assign(bias: Any, value: Tensor) -> None:
    if is_sharded(bias):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, bias.device_mesh, bias.placements, src_data_rank=None)
    bias.copy_(value)


def _save_adapter(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> None:
    """Save as PEFT does, then add the biases to the file. PEFT loads every key that it finds."""
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    given = named_arguments(type(model).save_pretrained, (model, save_directory, *args), kwargs)
    state = given.get("state_dict") or model.state_dict()
    biases = {
        key: _gathered(value).detach().cpu().clone()
        for key, value in state.items()
        if key.rpartition(".")[2] in (*BIAS_NAMES, "selection_bias")
        and not _SAVED_BY_PEFT.search(key)
    }
    if not given.get("is_main_process", True):
        return
    for name in given.get("selected_adapters") or model.peft_config:
        folder = Path(save_directory, "" if name == "default" else name)
        if given.get("safe_serialization", True):
            path = folder / "adapter_model.safetensors"
            write_atomically(path, save(load(path.read_bytes()) | biases, {"format": "pt"}))
        else:
            path = folder / "adapter_model.bin"
            torch.save(torch.load(path, weights_only=True) | biases, path)
