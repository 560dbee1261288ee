"""Reading a transformers ``config.json``: its many key names, and each family's MoE block."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from moe_ref._checks import check_choice, check_int, check_type
from moe_ref.config import Activation, MoEConfig, RouterConfig

Keys = Mapping[str, Any]

# The names under which families store each size. The first that is present wins, so the expert's
# own width is listed before the dense MLP's.
SPELLINGS = {
    "hidden_size": ("hidden_size", "d_model"),
    "expert_size": (
        "moe_intermediate_size",
        "expert_ffn_hidden_size",
        "ffn_hidden_size",
        "intermediate_size",
        "d_ff",
    ),
    "num_experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "moe_k",
        "moe_topk",
        "moe_top_k",
        "top_k_experts",
    ),
    "num_layers": ("num_hidden_layers", "num_layers", "n_layers"),
}
# An absent key takes its family's default, but a null turns the feature off, as these values do.
_NULL_MEANS = {
    "n_shared_experts": 0,
    "shared_expert_intermediate_size": 0,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "swiglu_limit": None,
}
TEXT_CONFIG_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}
_SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}


def from_transformers(values: Mapping[str, Any], layer: int | None = None) -> MoEConfig:
    """Return the config of a transformers model's MoE layers. It does not import transformers.

    Args:
        values: A parsed ``config.json``, or ``model.config.to_dict()``. Its ``model_type`` is
            ``mixtral``, ``qwen2_moe``, ``qwen3_moe``, ``olmoe``, ``granitemoe``,
            ``deepseek_v3``, ``deepseek_v4``, ``glm4_moe`` or ``gpt_oss``.
        layer: The decoder layer's index. It matters only to DeepSeek-V4, whose first layers
            route by hash; ``None`` gives the config of its other layers.
    """
    keys = text_model_keys(values)
    if layer is not None:
        check_int("layer", layer, minimum=0)
    return family_config(keys, hashed=layer is not None and is_hash_layer(keys, layer))


def family_config(keys: Keys, hashed: bool) -> MoEConfig:
    """The config of a known family's layer. ``hashed`` says whether it routes by token id."""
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


def text_model_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the language model, which a multimodal config nests. Nulls are resolved."""
    check_type("config", values, Mapping)
    for key in TEXT_CONFIG_KEYS:
        if isinstance(values.get(key), Mapping):
            values = values[key]
    if isinstance(values.get("ffn_config"), Mapping):  # DBRX
        values = {**values["ffn_config"], **values}
    nulls = {key: off for key, off in _NULL_MEANS.items() if key in values}
    return nulls | {key: value for key, value in values.items() if value is not None}


def read_size(keys: Mapping[str, Any], size: str) -> int:
    """Read one of the sizes in ``SPELLINGS``, under whichever name the config uses."""
    for key in SPELLINGS[size]:
        if key in keys:
            return read_count(keys, key, minimum=1)
    hint = "; is this the config of an MoE model?" if size == "num_experts" else ""
    raise ValueError(f"the config has none of the keys {', '.join(SPELLINGS[size])}{hint}")


def read_count(keys: Mapping[str, Any], key: str, default: int = 0, minimum: int = 0) -> int:
    """Read a whole number. A config may also write it as ``8.0``, or once for each layer."""
    if key not in keys and default < minimum:
        raise ValueError(f"the config must have a value for {key}")
    value = keys.get(key, default)
    if isinstance(value, list) and value:
        if any(item != value[0] for item in value):
            raise TypeError(f"{key} must be an int, as all layers must be alike, got {value}")
        value = value[0]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    check_int(key, value, minimum)
    return value


# Where a key is absent, the default is that of the family's config class in transformers.


def _activation(keys: Keys) -> str:
    name = keys.get("hidden_act", "silu")
    check_choice("hidden_act", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


def _mixtral(keys: Keys, hashed: bool) -> dict[str, Any]:
    # Granite takes the softmax after top-k, which is the same as normalising.
    return {"activation": _activation(keys), "router": RouterConfig(normalize=True)}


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
        normalize=True,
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
        "router": RouterConfig(normalize=True, logit_bias=True),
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
