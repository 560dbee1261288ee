"""A model's selection biases: updating them, and saving them where only an adapter is saved."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from moe_ref._io import write_atomically
from moe_ref.control.layers import RoutedLayer
from moe_ref.control.patching import by_name
from moe_ref.hf.interface import is_sharded
from moe_ref.hf.routed import BIAS_NAMES
from moe_ref.routing.load import update_selection_bias

_PEFTS_OWN = re.compile(r"\.(modules_to_save|original_module)\.")  # a router that it saves whole


class SelectionBiases:
    def __init__(self, model: nn.Module, layers: list[RoutedLayer]) -> None:
        self.model, self.layers = model, layers

    def prepare(self) -> None:
        biases = [bias for layer in self.layers for bias in layer.selection_biases()]
        for bias in biases:
            if bias.element_size() < 4 and not is_sharded(bias):
                bias.data = bias.data.float()  # in bf16 a step of 0.001 is lost beyond 0.5
        if biases and hasattr(type(self.model), "active_peft_config"):
            vars(self.model)["save_pretrained"] = functools.partial(_save_adapter, self.model)

    @torch.no_grad()
    def update(self, loads: dict[str, Tensor], rate: float) -> None:
        for layer in self.layers:
            for bias in layer.selection_biases():
                value = whole(bias).clone()
                update_selection_bias(value, loads[layer.name], rate)
                assign(bias, value)

    def values(self) -> dict[str, list[Any]]:
        """As JSON can hold them. Every rank must ask."""
        return {e.name: [whole(b).tolist() for b in e.selection_biases()] for e in self.layers}

    @torch.no_grad()
    def restore(self, values: dict[str, list[Any]]) -> None:
        for layer in self.layers:
            for bias, value in zip(
                layer.selection_biases(), values.get(layer.name, []), strict=False
            ):
                assign(bias, torch.tensor(value, dtype=bias.dtype, device=bias.device))


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def assign(bias: Any, value: Tensor) -> None:
    if is_sharded(bias):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, bias.device_mesh, bias.placements, src_data_rank=None)
    bias.copy_(value)


def _save_adapter(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> None:
    """PEFT writes only its own keys, but loads any key in the file. So the biases are added."""
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    given = by_name(type(model).save_pretrained, (model, save_directory, *args), kwargs)
    state = given.get("state_dict") or model.state_dict()
    biases = {
        key: whole(value).detach().cpu().clone()
        for key, value in state.items()
        if key.rpartition(".")[2] in (*BIAS_NAMES, "selection_bias") and not _PEFTS_OWN.search(key)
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
