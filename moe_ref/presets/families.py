"""What each transformers family's MoE block computes, read from its config."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from moe_ref._checks import check_choice, check_int, check_type
from moe_ref.config import Activation, MoEConfig, RouterConfig
from moe_ref.presets.keys import read_count, read_size, text_model_keys

Keys = Mapping[str, Any]

_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}
_SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}


def from_transformers(values: Mapping[str, Any], layer: int | None = None) -> MoEConfig:
    """Return the config of a transformers model's MoE layers. It needs no transformers.

    Args:
        values: A parsed ``config.json``, or ``model.config.to_dict()``. Its ``model_type`` is
            ``mixtral``, ``qwen2_moe``, ``qwen3_moe``, ``olmoe``, ``granitemoe``,
            ``deepseek_v3``, ``deepseek_v4``, ``glm4_moe`` or ``gpt_oss``.
        layer: The decoder layer's index. It matters only to DeepSeek-V4, whose first layers
            route by hash; ``None`` gives the others.
    """
    keys = text_model_keys(values)
    if layer is not None:
        check_int("layer", layer, minimum=0)
    return family_config(keys, hashed=layer is not None and is_hash_layer(keys, layer))


def family_config(keys: Keys, hashed: bool) -> MoEConfig:
    check_choice("model_type", keys.get("model_type"), FAMILIES)
    names = ("hidden_size", "expert_size", "num_experts", "top_k")
    sizes: dict[str, Any] = {name: read_size(keys, name) for name in names}
    return MoEConfig(**sizes, **FAMILIES[keys["model_type"]](keys, hashed))


def is_hash_layer(keys: Keys, layer: int) -> bool:
    if keys.get("model_type") != "deepseek_v4":
        return False
    if "mlp_layer_types" not in keys:
        return layer < read_count(keys, "num_hash_layers", default=3)
    check_type("mlp_layer_types", keys["mlp_layer_types"], list)
    return keys["mlp_layer_types"][layer : layer + 1] == ["hash_moe"]


# Where a key is absent, the default is that of the family's config class in transformers.


def _activation(keys: Keys) -> str:
    name = keys.get("hidden_act", "silu")
    check_choice("hidden_act", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


def _mixtral(keys: Keys, hashed: bool) -> dict[str, Any]:
    # Granite takes the softmax after top-k, which is the same as normalising.
    return {"activation": _activation(keys)}


def _qwen3(keys: Keys, hashed: bool) -> dict[str, Any]:
    router = RouterConfig(normalize=keys.get("norm_topk_prob", False))
    return {"activation": _activation(keys), "router": router}


def _qwen2(keys: Keys, hashed: bool) -> dict[str, Any]:
    size = read_count(keys, "shared_expert_intermediate_size", default=5632)
    return _qwen3(keys, hashed) | {"shared_expert_size": size, "shared_expert_gate": size > 0}


def _deepseek_v3(keys: Keys, hashed: bool) -> dict[str, Any]:
    router = RouterConfig(
        score="sigmoid",
        normalize=keys.get("norm_topk_prob", True),
        scale=keys.get("routed_scaling_factor", 2.5),
        selection_bias=True,
        num_groups=read_count(keys, "n_group", default=8, minimum=1),
        top_groups=read_count(keys, "topk_group", default=4, minimum=1),
    )
    shared = read_count(keys, "n_shared_experts", default=1) * read_size(keys, "expert_size")
    return {"activation": _activation(keys), "router": router, "shared_expert_size": shared}


def _glm4(keys: Keys, hashed: bool) -> dict[str, Any]:
    defaults = {"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}
    return _deepseek_v3(ChainMap[str, Any](keys, defaults), hashed)  # type: ignore[arg-type]


def _deepseek_v4(keys: Keys, hashed: bool) -> dict[str, Any]:
    score = keys.get("scoring_func", "sqrtsoftplus")
    check_choice("scoring_func", score, _SCORES)
    if keys.get("mlp_bias"):
        raise ValueError("mlp_bias must be false, as a shared expert has no biases, got true")
    router = RouterConfig(
        score=_SCORES[score],
        scale=keys.get("routed_scaling_factor", 1.5),
        selection_bias=not hashed,
        hash_vocab_size=read_count(keys, "vocab_size", 129280, minimum=1) if hashed else None,
    )
    return {
        "activation": Activation(_activation(keys), limit=keys.get("swiglu_limit", 10.0)),
        "router": router,
        "shared_expert_size": read_size(keys, "expert_size"),
    }


def _gpt_oss(keys: Keys, hashed: bool) -> dict[str, Any]:
    limit, alpha = keys.get("swiglu_limit", 7.0), keys.get("swiglu_alpha", 1.702)
    return {
        "activation": Activation("swiglu", limit, alpha, up_offset=1.0),
        "linear_bias": True,
        "router": RouterConfig(logit_bias=True),
    }


FAMILIES: dict[str, Callable[[Keys, bool], dict[str, Any]]] = {
    "mixtral": _mixtral,
    "qwen2_moe": _qwen2,
    "qwen3_moe": _qwen3,
    "olmoe": _qwen3,
    "granitemoe": _mixtral,
    "deepseek_v3": _deepseek_v3,
    "deepseek_v4": _deepseek_v4,
    "glm4_moe": _glm4,
    "gpt_oss": _gpt_oss,
}
