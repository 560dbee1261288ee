"""What a checkpoint says about its own quantisation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_ref._checks import check_type
from moe_ref._io import read_json
from moe_ref.presets.families import read_count, text_model_keys

QuantizationConfig = Mapping[str, Any]
# A code plus its share of a block's scale. Scales of a whole row or matrix are too few to count.
BYTES_PER_WEIGHT = {
    "fp8_block": 1 + 4 / 128**2,
    "fp8_row": 1.0,
    "mxfp4": 1 / 2 + 1 / 32,
    "nvfp4": 1 / 2 + 1 / 16,
    "int4": 1 / 2 + 2 / 32,
}
# Settings under this key describe a file that only we can read; see hf/checkpoint/writer.py.
OURS_ONLY = "load_with_moe_ref"
_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt")
_FORMAT_OF_SCHEME = {
    # compressed-tensors' names
    "float-quantized": "fp8_row",
    "naive-quantized": "fp8_row",
    "pack-quantized": "int4",
    "mxfp4-pack-quantized": "mxfp4",
    "nvfp4-pack-quantized": "nvfp4",
    # ModelOpt's names
    "FP8": "fp8_row",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_row",
    "FP8_PB_WO": "fp8_block",
    "fp8_pb_wo": "fp8_block",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}


def read_quantization(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The ``quantization_config``, or ``{}`` if the model has none.

    It may be at the top of ``config``, in its text config, or in ModelOpt's file in ``folder``.
    """
    key, keys = "quantization_config", text_model_keys(config)
    settings = config.get(key) or keys.get(key) or {}
    check_type(key, settings, dict)
    settings = settings.get(OURS_ONLY, settings)
    check_type(OURS_ONLY, settings, dict)
    if (path := folder / "hf_quant_config.json").exists():
        stated = (stated := read_json(path)).get("quantization", stated)
        check_type(f"quantization in {path}", stated, dict)
        settings = settings | stated | {"quant_method": "modelopt"}
    if settings and "expert_dtype" in keys:  # DeepSeek-V4 keeps this outside the settings
        settings = settings | {"expert_dtype": keys["expert_dtype"]}
    return settings


def stated_format(settings: QuantizationConfig) -> str | None:
    """Our name for the experts' format, if the settings state one. An unknown scheme raises."""
    method = settings.get("quant_method")
    if method is None:
        return None
    if method not in _METHODS:
        raise ValueError(f"quant_method must be one of {_METHODS}, got {method!r}")
    if method == "mxfp4" or (method == "fp8" and settings.get("expert_dtype") == "fp4"):
        return "mxfp4"
    if method == "fp8":
        return "fp8_block"
    # A rotation changes what the weights mean, and no key or shape would reveal it.
    if transform := settings.get("transform_config"):
        raise ValueError(f"{method} must have no transform_config, got {transform}")
    sparsity = settings.get("sparsity_config") or {"format": "dense"}
    if not isinstance(sparsity, dict) or sparsity.get("format") != "dense":
        raise ValueError(f"{method} must store its weights densely, got sparsity_config {sparsity}")
    scheme = str(settings.get("quant_algo" if method == "modelopt" else "format"))
    if scheme in ("None", "mixed-precision", "MIXED_PRECISION"):
        return None  # the reader infers each weight's format from its keys
    format = _FORMAT_OF_SCHEME.get(scheme)
    if format is not None and method == "compressed-tensors":
        stated = [_weights_setting(settings, key, None) for key in ("type", "num_bits")]
        if stated != ["int" if format == "int4" else "float", 8 if "fp8" in format else 4]:
            scheme, format = "{} with type={!r} and num_bits={!r}".format(scheme, *stated), None
    if format is None:
        raise ValueError(f"{method} must hold FP8, MXFP4, NVFP4 or int4, got {scheme}")
    in_blocks = format == "fp8_row" and _weights_setting(settings, "block_structure", None)
    return "fp8_block" if in_blocks else format


def stated_block(settings: QuantizationConfig, format: str, columns: int) -> tuple[int, int]:
    """The rows and columns that share a scale, in FP8 or int4.

    The tensors' shapes do not determine them, because the last block may be partial.
    """
    if format == "int4":
        block = [1, _weights_setting(settings, "group_size", default=32) or columns]
    else:
        block = settings.get("weight_block_size") or _weights_setting(
            settings, "block_structure", None
        )
    if not isinstance(block := block or [128, 128], list) or len(block) != 2:
        raise TypeError(f"the quantisation's block must be a list of two sizes, got {block!r}")
    height, width = (read_count({"the block": size}, "the block", minimum=1) for size in block)
    return height, width


def _weights_setting(settings: QuantizationConfig, key: str, default: Any) -> Any:
    """One setting of the weights in compressed-tensors' ``config_groups``, which must agree."""
    groups = (settings.get("config_groups") or {}).values()
    values = [group["weights"].get(key) for group in groups if group.get("weights")] or [default]
    values = [value for value in values if value not in (None, -1)] or [None]
    if any(value != values[0] for value in values):
        raise ValueError(f"config_groups must agree on {key}, got {values}")
    return values[0]
