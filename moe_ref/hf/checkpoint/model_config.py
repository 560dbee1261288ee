"""From a ``config.json`` to a transformers model without weights. No remote code is run."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from moe_ref._io import import_extra
from moe_ref.presets.families import SPELLINGS, text_model_keys
from moe_ref.presets.outline import check_limits

# Config keys that could make transformers run remote code, fetch kernels or open other files.
_UNSAFE_KEY = re.compile(
    r"_*(auto_map|transformers_weights|quantization_config|(attn|experts)_impl)"
)
# For a checkpoint that names no class of transformers, the first of these that exists is used.
_AUTO_CLASSES = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)


def build_config(values: Mapping[str, Any]) -> Any:
    """Check a parsed ``config.json``, and return transformers' config object for it."""
    values = _without_unsafe_keys(values)
    _check_sizes(values)
    _check_experts(text_model_keys(values))
    transformers = import_extra("transformers")
    if (model_type := str(values.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"model_type must be one that transformers {transformers.__version__} has built "
            f"in, as remote code is never run, got {values.get('model_type')!r}"
        )
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(values)
    except Exception as error:  # the validators of configs raise errors with no common base class
        raise ValueError(f"transformers refuses this {model_type} config: {error}") from error


def empty_models(config: Any) -> Iterator[Any]:
    """Each model that the config can describe, on the meta device.

    The class that the checkpoint names comes first. The others include a vision-language model's
    text part, and the model without a head.
    """
    transformers = import_extra("transformers")
    kinds = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    kinds += [getattr(transformers, name).get(type(config), None) for name in _AUTO_CLASSES]
    for kind in dict.fromkeys(kinds):
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            continue
        for own in (config, config.get_text_config()):
            if getattr(kind, "config_class", None) is type(own):
                yield _build_empty(kind, own)
                break


def _build_empty(kind: type, config: Any) -> Any:
    try:
        with torch.device("meta"):
            return kind(copy.deepcopy(config))
    except (ArithmeticError, LookupError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"transformers cannot build a {kind.__name__} from this config: {error!r}"
        ) from error


def _check_sizes(values: Mapping[str, Any]) -> None:
    """Building even an empty model takes time for each layer, in a vision tower too."""
    check_limits(values)
    check_limits({"num_layers": values.get("depth")})
    for nested in values.values():
        if isinstance(nested, Mapping):
            _check_sizes(nested)


def _check_experts(keys: Mapping[str, Any]) -> None:
    counts, picks = (
        {key: keys[key] for key in SPELLINGS[size] if isinstance(keys.get(key), int)}
        for size in ("num_experts", "top_k")
    )
    for key, value in (picks | counts).items():
        if value < 1:
            raise ValueError(f"{key} must be at least 1, got {value}")
    for key, top_k in picks.items():
        if counts and top_k > (most := max(counts.values()) + keys.get("zero_expert_num", 0)):
            raise ValueError(f"{key} must be at most the number of experts, {most}, got {top_k}")


def _without_unsafe_keys(value: Any) -> Any:
    """Drop a config's unsafe keys, and decode transformers' spelling of infinity and NaN."""
    if isinstance(value, list):
        return [_without_unsafe_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {k: _without_unsafe_keys(v) for k, v in value.items() if not _UNSAFE_KEY.match(k)}
