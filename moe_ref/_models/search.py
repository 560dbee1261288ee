"""Finding the MoE layers of a model, and naming them."""

from collections import Counter
from dataclasses import replace

from torch import nn

from moe_ref._compat import WRAPPED, is_parallelised
from moe_ref._models.layers import RoutedLayer
from moe_ref._models.transformers_block import TransformersLayer, is_interface_experts
from moe_ref.layer import MoELayer

PREPARED = "_moe_ref_prepared"  # the attribute that `hf/preparation.py` sets on each MoE module


def find_layers(model: nn.Module) -> list[RoutedLayer]:
    """Every MoE layer of ``model``. Converting, compiling or wrapping keeps a layer's name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modules, layers = dict(model.named_modules(remove_duplicate=False)), {}
    for path, module in model.named_modules():
        parts = path.split(".") if path else []
        ancestors = tuple(modules[".".join(parts[:n])] for n in range(len(parts)))
        if (layer := _view_of(module, ancestors)) is not None:
            depth = (*ancestors, module).index(layer.block)
            steps = zip(ancestors[:depth], parts, strict=False)
            layer.name = ".".join(part for parent, part in steps if not _wraps(parent, part))
            layers[path] = layer
    if not layers:
        raise ValueError(
            f"model must hold an MoELayer, or experts that use transformers' experts interface; "
            f"found neither in {type(model).__name__}"
        )
    # Layers that would share a name go by their full paths.
    uses = Counter(layer.name for layer in layers.values())
    return [
        layer if uses[layer.name] == 1 else replace(layer, name=path)
        for path, layer in layers.items()
    ]


def is_transformers_model(module: object) -> bool:
    """True for a ``PreTrainedModel``, and for a wrapper that forwards attributes to one."""
    return hasattr(module, "base_model_prefix")


def is_moe_module(module: nn.Module) -> bool:
    return isinstance(module, MoELayer) or is_interface_experts(module)


def is_prepared(model: nn.Module) -> bool:
    """Whether ``use_backend``, ``convert`` or balancing has set the model up."""
    return any(PREPARED in vars(module) for module in model.modules())


def entry_points(model: nn.Module, layers: list[RoutedLayer]) -> list[nn.Module]:
    """The modules whose arguments describe a batch: transformers' models, or else ``model``."""
    ancestors = dict.fromkeys(each for layer in layers for each in layer.ancestors)
    return list(filter(is_transformers_model, ancestors)) or [model]


def _view_of(module: nn.Module, ancestors: tuple[nn.Module, ...]) -> RoutedLayer | None:
    if isinstance(module, MoELayer):
        return RoutedLayer("", module, ancestors)
    if not is_interface_experts(module):
        return None
    layer = TransformersLayer("", module, ancestors)
    if is_parallelised(layer.router):
        raise ValueError(
            "the model must not be expert-parallel in this release of transformers, because its "
            "routers then return ids that are local to a rank"
        )
    return layer


def _wraps(parent: nn.Module, child: str) -> bool:
    """Whether ``parent`` is only a wrapper, so that this step is left out of a layer's name."""
    is_peft = any(kind.__module__.startswith("peft.") for kind in type(parent).__mro__)
    return is_peft or child in WRAPPED or isinstance(parent, nn.parallel.DistributedDataParallel)
