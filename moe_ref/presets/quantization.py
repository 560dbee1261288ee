"""What a checkpoint says about its own quantisation."""

from collections.abc import Mapping
from typing import Any

from moe_ref._checks import check_type
from moe_ref._io import Locate, read_json
from moe_ref.presets.keys import read_count, text_model_keys

Settings = Mapping[str, Any]
# With the scales, as `quantize` makes them. Those of a whole row or matrix are too few to count.
BYTES_PER_WEIGHT = {
    "fp8_block": 1 + 4 / 128**2,
    "fp8_row": 1.0,
    "mxfp4": 1 / 2 + 1 / 32,
    "nvfp4": 1 / 2 + 1 / 16,
    "int4": 1 / 2 + 2 / 32,
}
_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt")
_SCHEMES = {
    "float-quantized": "fp8_row",
    "naive-quantized": "fp8_row",
    "pack-quantized": "int4",
    "mxfp4-pack-quantized": "mxfp4",
    "nvfp4-pack-quantized": "nvfp4",
    "FP8": "fp8_row",  # ModelOpt's, from here on
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_row",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}


def read_settings(config: Mapping[str, Any], locate: Locate) -> dict[str, Any]:
    """The ``quantization_config``, from any of the three places that may hold it; or nothing."""
    key, keys = "quantization_config", text_model_keys(config)
    settings = config.get(key) or keys.get(key) or {}
    check_type(key, settings, dict)
    if path := locate("hf_quant_config.json"):
        stated = (stated := read_json(path)).get("quantization", stated)
        check_type(f"quantization in {path}", stated, dict)
        settings = settings | stated | {"quant_method": "modelopt"}
    if settings and "expert_dtype" in keys:  # DeepSeek-V4's
        settings = settings | {"expert_dtype": keys["expert_dtype"]}
    return settings


def stated_format(settings: Settings) -> str | None:
    """Our name for the format of the experts, if the settings say. An unknown one raises."""
    method = settings.get("quant_method")
    if method is None:
        return None
    if method not in _METHODS:
        raise ValueError(f"quant_method must be one of {_METHODS}, got {method!r}")
    if method == "mxfp4" or (method == "fp8" and settings.get("expert_dtype") == "fp4"):
        return "mxfp4"
    if method == "fp8":
        return "fp8_block"
    # A rotation leaves keys and shapes as they were, and changes what the weights mean.
    for key in ("transform_config", "sparsity_config"):
        if settings.get(key):
            raise ValueError(f"{method} must have no {key}, got {settings[key]}")
    scheme = str(settings.get("quant_algo" if method == "modelopt" else "format"))
    if scheme in ("None", "mixed-precision", "MIXED_PRECISION"):
        return None  # each weight's keys have to say
    format = _SCHEMES.get(scheme)
    if format is not None and method == "compressed-tensors":
        stated = [of_weights(settings, key, None) for key in ("type", "num_bits")]
        if stated != ["int" if format == "int4" else "float", 8 if "fp8" in format else 4]:
            scheme, format = "{} with type={!r} and num_bits={!r}".format(scheme, *stated), None
    if format is None:
        raise ValueError(f"{method} must hold FP8, MXFP4, NVFP4 or int4, got {scheme}")
    in_blocks = format == "fp8_row" and of_weights(settings, "block_structure", None)
    return "fp8_block" if in_blocks else format


def stated_block(settings: Settings, format: str, columns: int) -> tuple[int, int]:
    """The shapes cannot tell the block of FP8 or int4, since the last one may be partial."""
    if format == "int4":
        block = [1, of_weights(settings, "group_size", default=32) or columns]
    else:
        block = settings.get("weight_block_size") or of_weights(settings, "block_structure", None)
    if not isinstance(block := block or [128, 128], list) or len(block) != 2:
        raise TypeError(f"the quantisation's block must be a list of two sizes, got {block!r}")
    height, width = (read_count({"the block": size}, "the block", minimum=1) for size in block)
    return height, width


def of_weights(settings: Settings, key: str, default: Any) -> Any:
    """What compressed-tensors' groups of layers say about their weights, if they agree."""
    groups = (settings.get("config_groups") or {}).values()
    values = [group["weights"].get(key) for group in groups if group.get("weights")] or [default]
    values = [value for value in values if value not in (None, -1)] or [None]
    if any(value != values[0] for value in values):
        raise ValueError(f"config_groups must agree on {key}, got {values}")
    return values[0]
