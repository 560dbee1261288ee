"""What a LoRA adapter changes in a model that is not in memory.

PEFT loads the adapter onto a stand-in, whose weights are zeros that take no memory. To merge a
tensor, we lend the stand-in that one tensor in fp32, and PEFT merges the layer around it. So PEFT
does all the arithmetic that depends on the adapter's settings.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from moe_ref._io import import_extra, open_safetensors
from moe_ref.hf.checkpoint.adapter import Adapter
from moe_ref.hf.preparation import prepare
from moe_ref.hf.selection_biases import ALL_BIAS_NAMES, recorded_biases

# The initialisations that leave the base model's weights as they are.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")
# With any of these settings, the adapter is more than a term that is added to each weight.
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication")


def check_mergeable(adapter: Adapter) -> None:
    """Refuse what the adapter's own files show, before the base model's weights are fetched."""
    settings = adapter.settings
    if (kind := settings.get("peft_type")) != "LORA":
        raise ValueError(
            f"the adapter {adapter.name} must have the peft_type LORA, got {kind}. Prompt tuning "
            "changes no weights, so it cannot be merged; for another method, use PEFT's "
            "merge_and_unload()"
        )
    if (init := settings.get("init_lora_weights")) not in _PLAIN_INITS:
        raise ValueError(
            f"the adapter {adapter.name} has init_lora_weights={init!r}, which changed the base "
            "model's weights before training, so it does not fit the stored ones; save it as "
            "plain LoRA with save_pretrained's path_initial_model_for_weight_conversion, or use "
            "PEFT's merge_and_unload()"
        )
    if setting := next(filter(settings.get, _UNMERGEABLE), None):
        raise ValueError(
            f"the adapter {adapter.name} sets {setting}, so it cannot be added to the base model's "
            "weights; load it with hf.load_model instead"
        )
    with open_safetensors(adapter.weights_file()) as file:
        for key in file.keys():  # noqa: SIM118 (the file is not iterable)
            if re.search(r"\.(mlp|block_sparse_moe)\.moe\.", key):
                raise ValueError(
                    f"the adapter {adapter.name} was made on a converted model, as its key {key} "
                    "shows; merge it in Python, with PeftModel.from_pretrained(hf.convert(model), "
                    "adapter).merge_and_unload()"
                )
            if not file.get_tensor(key).isfinite().all():
                raise ValueError(
                    f"{key} of the adapter {adapter.name} holds NaN or infinity, so its training "
                    "diverged; merge an earlier checkpoint of that run"
                )


class Changes:
    """The adapter, loaded onto a stand-in for ``empty``, which is a model on the meta device.

    Attributes:
        names: The tensors of the model that the adapter changes.
        replacements: Those that it stores whole, such as selection biases and ``modules_to_save``.
    """

    def __init__(self, adapter: Adapter, empty: Any) -> None:
        self._adapter, model = adapter, _stand_in(empty)
        # PEFT wraps and moves the modules, so we note their names first.
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._tied: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in model.state_dict(keep_vars=True).items():
            self._tied[tensor].append(name)
        loaded = _load(adapter, model)

        self._layers: dict[str, list[Any]] = defaultdict(list)
        self._find_layers(model)
        self.replacements = {
            name: self._tensor(name).detach()
            for name in empty.state_dict()
            if self._tensor(name) in loaded
        }
        self.names = {*self._layers, *self.replacements}

    def _find_layers(self, model: nn.Module) -> None:
        """Note the PEFT layers that change each tensor."""
        path_of = {module: path for path, module in self._modules.items()}
        for wrapper in model.modules():
            if isinstance(wrapper, import_extra("peft.utils").ModulesToSaveWrapper):
                root = path_of[_unwrapped(wrapper.original_module)]
                copied = wrapper.modules_to_save["default"]
                for path in self._modules:
                    if f"{path}.".startswith(f"{root}."):
                        self._modules[path] = _unwrapped(
                            copied.get_submodule(path[len(root) + 1 :])
                        )

        layers_of = defaultdict(list)
        for layer in model.modules():
            if isinstance(layer, import_extra("peft.tuners.tuners_utils").BaseTunerLayer):
                layers_of[layer.get_base_layer()].append(layer)
        for path, module in self._modules.items():
            for layer in layers_of[module]:
                changed = [vars(layer).get("parameter_name", "weight")]
                if vars(layer).get("lora_bias", {}).get("default"):
                    changed.append("bias")
                for attribute in changed:
                    if getattr(module, attribute, None) is None:
                        raise ValueError(
                            f"the adapter {self._adapter.name} changes {path}.{attribute}, which "
                            "the base model does not have; load it with hf.load_model instead"
                        )
                    self._layers[f"{path}.{attribute}"].append(layer)

    def check_fits(self, stored: Collection[str], read: Callable[[str], Tensor]) -> None:
        """Raise unless every change has its place among the ``stored`` names."""
        stored_as = {
            name: next((each for each in (name, *tied) if each in stored), None)
            for tied in self._tied.values()
            for name in tied
        }
        if missing := sorted(name for name in self.names if not stored_as[name]):
            raise ValueError(
                f"the adapter {self._adapter.name} changes {missing[0]}, which is not in its base "
                "model's files; check base_model_name_or_path in adapter_config.json"
            )

        def merged(name: str) -> Tensor:
            return self.merged(name, lambda each: read(str(stored_as[each]))).float()

        for first, *others in self._tied.values():
            for other in others:
                is_changed = {first, other} & self.names
                if is_changed and not merged(first).allclose(merged(other), atol=1e-6):
                    raise ValueError(
                        f"the adapter {self._adapter.name} gives different values to {first} and "
                        f"{other}, but the base model ties them, so its checkpoint can hold only "
                        "one; load the adapter with hf.load_model, or train it with "
                        "ensure_weight_tying=True"
                    )

    def merged(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """The tensor with the adapter's change. ``read`` returns the base model's tensors."""

        def start(name: str) -> Tensor:
            return self.replacements[name] if name in self.replacements else read(name)

        if not (layers := self._layers.get(name)):
            return start(name)
        # A layer may change both a weight and its bias.
        lent = [each for each, own in self._layers.items() if own == layers]
        before = {each: self._tensor(each).data for each in lent}
        for each in lent:
            self._tensor(each).data = start(each).to(torch.float32, copy=True)
        for layer in layers:
            layer.merge()
            layer.merged_adapters.clear()
        result = self._tensor(name).data
        for each, data in before.items():
            self._tensor(each).data = data
        return result

    def factors(self, name: str) -> tuple[Tensor, Tensor, float] | None:
        """For a stack of experts, ``(left, right, scale)`` if it gains ``scale * left @ right``.

        With these, the stack can be merged one expert at a time, and is never whole in fp32.
        """
        layers = self._layers.get(name, [])
        if name in self.replacements or len(layers) != 1:
            return None
        get_factors = getattr(layers[0], "get_delta_factors", None)  # older releases lack it
        return get_factors("default") if get_factors else None

    def _tensor(self, name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        return getattr(self._modules[path], attribute)


def _stand_in(empty: Any) -> Any:
    """A copy of the model on the CPU, in fp32, in which each tensor is one repeated zero."""
    zeros = {}
    for name, tensor in (*empty.named_parameters(), *empty.named_buffers()):
        zero = torch.zeros((), dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype)
        zero = zero.expand(tensor.shape)
        zero = zero.clone() if name.endswith(ALL_BIAS_NAMES) else zero  # these are set in place
        zeros[id(tensor)] = nn.Parameter(zero, False) if isinstance(tensor, nn.Parameter) else zero
    return copy.deepcopy(empty, zeros)  # which takes `zeros` for copies that it has already made


def _load(adapter: Adapter, model: Any) -> set[Tensor]:
    """Load the adapter, and return the tensors that got their values from its file."""
    loaded: set[Tensor] = set()

    def make_room(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
            if prefix + name in state:
                tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype)
                loaded.add(tensor)

    for module in model.modules():
        module.register_load_state_dict_pre_hook(make_room)
    prepare(model)
    try:
        adapter.load_onto(model)
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            f"the adapter {adapter.name} does not match its base model; check "
            "base_model_name_or_path in adapter_config.json. If the vocabulary was resized for "
            f"training, save the resized model and name that one. {error!r}"
        ) from error
    return loaded | {bias.tensor for bias in recorded_biases(model) if bias.belongs_to("default")}


def _unwrapped(module: Any) -> nn.Module:
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module
