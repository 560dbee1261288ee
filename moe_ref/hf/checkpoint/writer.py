"""What ``save_pretrained`` writes for quantised experts.

Each format is written in a *layout* that a publisher already uses: its key names, its dtypes and
its ``quantization_config``. A layout has the name of its format, except that gpt-oss and
DeepSeek-V4 each have a layout of their own for MXFP4.

transformers cannot read every family in every layout, and where it cannot, it may leave the experts
random without raising. For such a file we nest the settings under ``OURS_ONLY``. transformers
raises when a ``quantization_config`` has no ``quant_method``, and our reader looks inside.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_ref._compat import as_stored, key_renamer, stored_keys
from moe_ref.hf.checkpoint.reader import PER_EXPERT, expert_modules, scales_for
from moe_ref.presets.quantization import OURS_ONLY
from moe_ref.weights import Quantized
from moe_ref.weights.parameter import PackedWeight, unwrap

_PROJECTION = re.compile(r"(^|\.)experts\.(gate_up|up|down)_proj$")


def tensors_to_save(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """The file's tensors, or ``None`` if ``state`` has no quantised weight and needs no help.

    This also describes the file in the model's config.
    """
    packed = {key: tensor for key, tensor in state.items() if isinstance(tensor, PackedWeight)}
    tensors = {key: tensor for key, tensor in state.items() if key not in packed}
    quantized = {key: unwrap(weight) for key, weight in packed.items()}
    for key, original in model.all_tied_weights_keys.items():  # loading ties these again
        both = key in quantized and original in quantized
        if both and quantized[key].codes.data_ptr() == quantized[original].codes.data_ptr():
            del quantized[key]
    config, text_config = model.config, model.config.get_text_config()
    transposed = any(weight.transposed for weight in packed.values())
    layout = Layout(model, quantized, tensors, transposed) if quantized else None
    if getattr(text_config, "expert_dtype", None) == "fp4" and not (layout and layout.is_fp4):
        text_config.expert_dtype = None
    vars(config).pop("quantization_config", None)
    if layout is None:
        return None
    config.quantization_config = layout.quantization_config

    # In a file for us alone, the experts keep their names, because transformers cannot always
    # convert some of a layer's projections without the others.
    ours = [] if layout.is_read else [key for key in tensors if _PROJECTION.search(key)]
    kept = {key: tensors.pop(key) for key in ours}
    tensors = as_stored(model, tensors) | kept
    for key, weight in quantized.items():
        tensors.update(layout.tensors(key, weight))
    return tensors


class Layout:
    """How a model's quantised experts are stored. Choosing it needs no values, only shapes.

    Args:
        model: The model.
        quantized: Its quantised projections, by name.
        floats: Its other tensors, by name.
        transposed: Whether the model keeps any of those projections as ``[E, in, out]``.
        more_floats: Modules that the file holds as floats, although the model lacks them.
    """

    def __init__(
        self,
        model: Any,
        quantized: dict[str, Quantized],
        floats: dict[str, Tensor],
        transposed: bool,
        more_floats: Collection[str] = (),
    ) -> None:
        formats = sorted({weight.format for weight in quantized.values()})
        if len(formats) > 1:
            raise ValueError(f"the experts must share one format to be saved, got {formats}")
        self._layout = layout = _layout(formats[0], model.config.get_text_config())
        if layout != "gpt-oss" and transposed:
            raise ValueError(
                f"{model.config.model_type}'s experts cannot be saved in {layout}, because no "
                "published layout for checkpoints supports that; gpt-oss can be saved in 'mxfp4', "
                "and an adapter can be saved for any model"
            )
        self.is_fp4 = layout == "DeepSeek-V4"  # whether the config's expert_dtype is "fp4"
        self._block = _common_block(quantized)
        self._names = _names_that_transformers_reads(model, quantized)

        float_experts = {key.rpartition(".")[0] for key in floats if _PROJECTION.search(key)}
        self.is_read = layout == "gpt-oss" or self._names is not None  # by transformers
        # A reader decides for a whole experts module whether it is quantised.
        self.is_read &= float_experts.isdisjoint(key.rpartition(".")[0] for key in quantized)
        # Beside compressed-tensors' 4-bit experts, transformers 5.17 leaves float experts random.
        self.is_read &= not (float_experts and layout in ("int4", "mxfp4"))
        exempt = _float_modules(model, floats, float_experts if self.is_read else set())
        settings = _quantization_config(layout, self._block, sorted({*exempt, *more_floats}))
        self.quantization_config = settings if self.is_read else {OURS_ONLY: settings}

    def tensors(self, name: str, weight: Quantized) -> Iterator[tuple[str, Tensor]]:
        """The keys and tensors that hold the projection ``name`` in the file."""
        if weight.format in ("fp8_block", "int4"):
            weight = replace(weight, scales=scales_for(weight, self._block), block=self._block)
        key, scheme = self._names[name] if self._names else (name, "gate_up_down")
        return _stored_tensors(key, weight, self._layout, scheme)


def _names_that_transformers_reads(
    model: Any, keys: Collection[str]
) -> dict[str, tuple[str, str]] | None:
    """For each projection, the key and the scheme under which transformers finds its matrices.

    The result is ``None`` if transformers cannot assemble some projection from matrices.
    """
    rename = key_renamer(model)
    names: dict[str, tuple[str, str]] = {}
    for key in keys:
        experts, _, projection = key.rpartition(".")
        # A family may call the experts' module by another name in its files.
        (probe,) = stored_keys(model, {f"{experts}.probe": torch.empty(0)})
        for path, scheme in itertools.product((probe.removesuffix(".probe"), experts), PER_EXPERT):
            modules = expert_modules(path, projection, scheme, num_experts=1)
            if all(rename(f"{module}.weight") == key for module in modules):
                names.setdefault(key, (f"{path}.{projection}", scheme))
    return names if len(names) == len(keys) else None


def _float_modules(model: Any, tensors: dict[str, Tensor], float_experts: set[str]) -> list[str]:
    """The modules that are stored as floats, by their names in memory and in the file.

    transformers matches the first kind of name, and inference servers match the second.
    """
    matrices = {
        key: tensor
        for key, tensor in (model.state_dict() | tensors).items()
        if key.rpartition(".")[0] in float_experts or (key.endswith(".weight") and tensor.ndim == 2)
    }
    return sorted({key.rpartition(".")[0] for key in (*matrices, *stored_keys(model, matrices))})


def _layout(format: str, config: Any) -> str:
    if format == "mxfp4" and config.model_type == "gpt_oss":
        return "gpt-oss"
    if format == "mxfp4" and getattr(config, "expert_dtype", None) == "fp4":
        return "DeepSeek-V4"
    return format


def _common_block(projections: dict[str, Quantized]) -> tuple[int, int]:
    """The largest block that tiles every matrix exactly. transformers misreads partial blocks."""
    height = width = 0
    for key, weight in projections.items():
        rows = weight.shape[1] // 2 if "gate_up" in key else weight.shape[1]
        height = math.gcd(height, weight.block[0], rows)
        width = math.gcd(width, weight.block[1], weight.shape[2])
    return height, width


def _stored_tensors(
    key: str, weight: Quantized, layout: str, scheme: str
) -> Iterator[tuple[str, Tensor]]:
    if layout == "gpt-oss":
        yield f"{key}_blocks", weight.codes.unflatten(2, (-1, 16))
        yield f"{key}_scales", weight.scales.view(torch.uint8)
        return
    experts, _, projection = key.rpartition(".")
    modules = expert_modules(experts, projection, scheme, weight.shape[0])
    codes, scales = (t.reshape(len(modules), -1, t.shape[2]) for t in (weight.codes, weight.scales))
    row_scales = None if weight.row_scales is None else weight.row_scales.reshape(len(modules), -1)
    if row_scales is not None and (layout != "nvfp4" or (row_scales != row_scales[:, :1]).any()):
        raise ValueError(
            f"{key} cannot be saved in {layout}, because no published layout for checkpoints can "
            "store its row_scales"
        )
    for index, module in enumerate(modules):
        matrix_scale = None if row_scales is None else row_scales[index, 0]
        for name, part in _matrix_parts(layout, codes[index], scales[index], matrix_scale).items():
            # safetensors refuses tensors that share memory, so it gets copies.
            yield f"{module}.{name}", part.to("cpu", copy=True)


def _matrix_parts(
    layout: str, codes: Tensor, scales: Tensor, matrix_scale: Any
) -> dict[str, Tensor]:
    if layout == "fp8_block":
        return {"weight": codes, "weight_scale_inv": scales}
    if layout == "fp8_row":
        return {"weight": codes, "weight_scale": scales}
    if layout == "DeepSeek-V4":
        return {"weight": codes.view(torch.int8), "scale": scales}
    if layout == "mxfp4":
        return {"weight_packed": codes, "weight_scale": scales.view(torch.uint8)}
    if layout == "nvfp4":
        # This is ModelOpt's layout. compressed-tensors stores 1 / matrix_scale, which would round.
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": matrix_scale}
    words = nn.functional.pad(codes, (0, -codes.shape[1] % 4)).view(torch.int32)
    shape = torch.tensor([len(codes), 2 * codes.shape[1]])
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": shape}


def _quantization_config(
    layout: str, block: tuple[int, int], unquantized: list[str]
) -> dict[str, Any]:
    """Describe the file to other libraries. ``unquantized`` names the modules stored as floats."""
    if layout == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": unquantized}
    if layout in ("fp8_block", "DeepSeek-V4"):
        blocks: dict[str, Any] = {"weight_block_size": list(block)}
        if layout == "DeepSeek-V4":
            blocks = {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
        fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        return fp8 | blocks | {"modules_to_not_convert": unquantized}
    if layout == "nvfp4":
        return {
            "quant_method": "modelopt",
            "quant_algo": "W4A16_NVFP4",
            "group_size": 16,
            "ignore": unquantized,
        }
    by_group = {"num_bits": 4, "strategy": "group"}
    format, weights = {
        "fp8_row": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
        "mxfp4": (
            "mxfp4-pack-quantized",
            by_group | {"type": "float", "group_size": 32, "scale_dtype": "torch.uint8"},
        ),
        "int4": ("pack-quantized", by_group | {"type": "int", "group_size": block[1]}),
    }[layout]
    targets = ["Linear", r"re:.*experts\.\d+\..*"]
    group = {"targets": targets, "format": format, "weights": weights | {"symmetric": True}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": unquantized,
    }
