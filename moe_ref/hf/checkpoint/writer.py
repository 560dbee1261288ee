"""What ``save_pretrained`` writes for quantised experts.

Each format is written in a *layout* that a publisher already uses: its key names, its dtypes and
its ``quantization_config``. A layout has the name of its format, except that gpt-oss and
DeepSeek-V4 each have a layout of their own for MXFP4.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_ref.hf.checkpoint.reader import expert_modules, scales_for
from moe_ref.weights import Quantized
from moe_ref.weights.parameter import PackedWeight, unwrap


def tensors_to_save(model: Any, scheme: str) -> dict[str, Tensor]:
    """The tensors of the file. This also describes them in the model's config."""
    state = model.state_dict()
    quantized = {key: unwrap(t) for key, t in state.items() if isinstance(t, PackedWeight)}
    if len(formats := sorted({weight.format for weight in quantized.values()})) != 1:
        raise ValueError(f"to be saved, the experts must share one format, got {formats}")
    layout, block = _layout(formats[0], model.config), _common_block(quantized)
    for key, weight in quantized.items():
        if state.pop(key).transposed and layout != "gpt-oss":
            raise ValueError(
                f"no published layout holds {model.config.model_type}'s experts in {layout}; "
                "gpt-oss can be saved in 'mxfp4', and an adapter can be saved for any model"
            )
        if weight.format in ("fp8_block", "int4"):
            weight = replace(weight, scales=scales_for(weight, block), block=block)
        state.update(_stored_tensors(key, weight, layout, scheme))
    if getattr(model.config, "expert_dtype", None) == "fp4" and layout != "DeepSeek-V4":
        model.config.expert_dtype = None
    unquantized = [name for name, module in model.named_modules() if _has_matrix(module)]
    model.config.quantization_config = _quantization_config(layout, block, unquantized)
    return state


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
    """The keys and tensors that hold one projection in the file."""
    if layout == "gpt-oss":
        yield f"{key}_blocks", weight.codes.unflatten(2, (-1, 16))
        yield f"{key}_scales", weight.scales.view(torch.uint8)
        return
    experts, _, projection = key.rpartition(".")
    modules = expert_modules(experts, projection, scheme, weight.shape[0])
    codes, scales = (t.reshape(len(modules), -1, t.shape[2]) for t in (weight.codes, weight.scales))
    row_scales = None if weight.row_scales is None else weight.row_scales.reshape(len(modules), -1)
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


def _has_matrix(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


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
