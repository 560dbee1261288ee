"""What ``save_pretrained`` writes for packed experts: each format in a published layout."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from moe_ref._io import import_extra
from moe_ref.hf.checkpoint.block_state import PER_EXPERT, matrices_of
from moe_ref.hf.checkpoint.reader import scales_for
from moe_ref.weights import Quantized
from moe_ref.weights.parameter import PackedWeight, unwrap

if TYPE_CHECKING:
    from transformers.quantizers.base import HfQuantizer
else:
    HfQuantizer = import_extra("transformers.quantizers").HfQuantizer


class PackedSaver(HfQuantizer):
    """``save_pretrained`` asks a model's ``hf_quantizer`` for the tensors. It has no other job."""

    is_trainable = True

    def __init__(self, scheme: str) -> None:
        self.quantization_config, self.pre_quantized = None, True  # type: ignore[assignment]
        self._names = PER_EXPERT[scheme]

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state = model.state_dict()
        packed = {key: unwrap(t) for key, t in state.items() if isinstance(t, PackedWeight)}
        if len(formats := sorted({weight.format for weight in packed.values()})) != 1:
            raise ValueError(f"to be saved, the experts must share one format, got {formats}")
        layout, block = _layout(formats[0], model.config), _common_block(packed)
        for key, weight in packed.items():
            if state[key].transposed and layout != "gpt-oss":
                raise ValueError(
                    f"no published layout holds {model.config.model_type}'s experts in {layout}; "
                    "gpt-oss can be saved in 'mxfp4', and an adapter in any case"
                )
            del state[key]
            if layout == "gpt-oss":
                state[f"{key}_blocks"] = weight.codes.unflatten(2, (-1, 16))
                state[f"{key}_scales"] = weight.scales.view(torch.uint8)
                continue
            if weight.format in ("fp8_block", "int4"):
                weight = replace(weight, scales=scales_for(weight, block), block=block)
            experts, _, projection = key.rpartition(".")
            names = matrices_of(projection, self._names)
            for number, parts in enumerate(_split(weight, len(names))):
                module = f"{experts}.{number // len(names)}.{names[number % len(names)]}"
                # Copies, as safetensors refuses tensors that share memory.
                for name, tensor in _spell(layout, *parts).items():
                    state[f"{module}.{name}"] = tensor.to("cpu", copy=True)
        if getattr(model.config, "expert_dtype", None) == "fp4" and layout != "DeepSeek-V4":
            model.config.expert_dtype = None
        wide = [name for name, module in model.named_modules() if _has_matrix(module)]
        model.config.quantization_config = _settings(layout, block, wide)
        return state, {}


def _layout(format: str, config: Any) -> str:
    if format == "mxfp4" and config.model_type == "gpt_oss":
        return "gpt-oss"
    if format == "mxfp4" and getattr(config, "expert_dtype", None) == "fp4":
        return "DeepSeek-V4"
    return format


def _common_block(packed: dict[str, Quantized]) -> tuple[int, int]:
    """One block that tiles every matrix, since transformers misreads a partial one."""
    weights = [(weight, 2 if "gate_up" in key else 1) for key, weight in packed.items()]
    heights = (math.gcd(w.block[0], w.shape[1] // halves) for w, halves in weights)
    return math.gcd(*heights), math.gcd(*(math.gcd(w.block[1], w.shape[2]) for w, _ in weights))


def _split(weight: Quantized, halves: int) -> Any:
    """The codes, the scales and the matrix's scale of each expert's gate, up or down."""
    count = weight.shape[0] * halves
    codes, scales = (t.reshape(count, -1, t.shape[2]) for t in (weight.codes, weight.scales))
    second = (
        [None] * count if weight.row_scales is None else weight.row_scales.reshape(count, -1)[:, 0]
    )
    return zip(codes, scales, second, strict=True)


def _spell(layout: str, codes: Tensor, scales: Tensor, of_matrix: Any) -> dict[str, Tensor]:
    if layout == "fp8_block":
        return {"weight": codes, "weight_scale_inv": scales}
    if layout == "fp8_row":
        return {"weight": codes, "weight_scale": scales}
    if layout == "DeepSeek-V4":
        return {"weight": codes.view(torch.int8), "scale": scales}
    if layout == "mxfp4":
        return {"weight_packed": codes, "weight_scale": scales.view(torch.uint8)}
    if layout == "nvfp4":  # ModelOpt's spelling, as the other would round the matrix's scale
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": of_matrix}
    words = nn.functional.pad(codes, (0, -codes.shape[1] % 4)).view(torch.int32)
    shape = torch.tensor([len(codes), 2 * codes.shape[1]])
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": shape}


def _has_matrix(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _settings(layout: str, block: tuple[int, int], wide: list[str]) -> dict[str, Any]:
    """The ``quantization_config`` for a model in which the modules ``wide`` are not quantised."""
    if layout == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": wide}
    if layout in ("fp8_block", "DeepSeek-V4"):
        own: dict[str, Any] = {"weight_block_size": list(block)}
        if layout == "DeepSeek-V4":
            own = {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
        usual = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        return usual | own | {"modules_to_not_convert": wide}
    if layout == "nvfp4":
        return {
            "quant_method": "modelopt",
            "quant_algo": "W4A16_NVFP4",
            "group_size": 16,
            "ignore": wide,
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
        "ignore": wide,
    }
