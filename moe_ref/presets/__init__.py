"""The MoE layers of published models, as configs.

A preset describes the function that one layer computes. Loss coefficients belong to a training
recipe, so they are 0. To get a smaller layer of the same design, use ``dataclasses.replace``.
"""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from moe_ref.config import Activation, MoEConfig, RouterConfig
from moe_ref.presets.families import from_transformers

__all__ = [
    "BY_NAME",
    "DEEPSEEK_V3",
    "DEEPSEEK_V4_FLASH",
    "DEEPSEEK_V4_FLASH_HASH",
    "GLM_4_5_AIR",
    "GPT_OSS_20B",
    "GPT_OSS_120B",
    "GRANITE_1B_A400M",
    "MIXTRAL_8X7B",
    "OLMOE_1B_7B",
    "QWEN1_5_MOE_A2_7B",
    "QWEN3_30B_A3B",
    "from_transformers",
]

MIXTRAL_8X7B = MoEConfig(hidden_size=4096, expert_size=14336, num_experts=8, top_k=2)
QWEN1_5_MOE_A2_7B = MoEConfig(
    hidden_size=2048,
    expert_size=1408,
    num_experts=60,
    top_k=4,
    shared_expert_size=5632,
    shared_expert_gate=True,
    router=RouterConfig(normalize=False),
)
QWEN3_30B_A3B = MoEConfig(hidden_size=2048, expert_size=768, num_experts=128, top_k=8)
OLMOE_1B_7B = MoEConfig(
    hidden_size=2048,
    expert_size=1024,
    num_experts=64,
    top_k=8,
    router=RouterConfig(normalize=False),
)
GRANITE_1B_A400M = MoEConfig(hidden_size=1024, expert_size=512, num_experts=32, top_k=8)
DEEPSEEK_V3 = MoEConfig(
    hidden_size=7168,
    expert_size=2048,
    num_experts=256,
    top_k=8,
    shared_expert_size=2048,
    router=RouterConfig("sigmoid", scale=2.5, selection_bias=True, num_groups=8, top_groups=4),
)
DEEPSEEK_V4_FLASH = MoEConfig(
    hidden_size=4096,
    expert_size=2048,
    num_experts=256,
    top_k=6,
    activation=Activation("swiglu", limit=10.0),
    shared_expert_size=2048,
    router=RouterConfig("sqrt_softplus", scale=1.5, selection_bias=True),
)
DEEPSEEK_V4_FLASH_HASH = replace(  # its first three layers
    DEEPSEEK_V4_FLASH, router=RouterConfig("sqrt_softplus", scale=1.5, hash_vocab_size=129280)
)
GLM_4_5_AIR = MoEConfig(
    hidden_size=4096,
    expert_size=1408,
    num_experts=128,
    top_k=8,
    shared_expert_size=1408,
    router=RouterConfig("sigmoid", selection_bias=True),
)
GPT_OSS_20B = MoEConfig(
    hidden_size=2880,
    expert_size=2880,
    num_experts=32,
    top_k=4,
    activation=Activation("swiglu", limit=7.0, alpha=1.702, up_offset=1.0),
    linear_bias=True,
    router=RouterConfig(logit_bias=True),
)
GPT_OSS_120B = replace(GPT_OSS_20B, num_experts=128)

BY_NAME: Mapping[str, MoEConfig] = MappingProxyType(
    {
        "mixtral-8x7b": MIXTRAL_8X7B,
        "qwen1.5-moe-a2.7b": QWEN1_5_MOE_A2_7B,
        "qwen3-30b-a3b": QWEN3_30B_A3B,
        "olmoe-1b-7b": OLMOE_1B_7B,
        "granite-1b-a400m": GRANITE_1B_A400M,
        "deepseek-v3": DEEPSEEK_V3,
        "deepseek-v4-flash": DEEPSEEK_V4_FLASH,
        "deepseek-v4-flash-hash": DEEPSEEK_V4_FLASH_HASH,
        "glm-4.5-air": GLM_4_5_AIR,
        "gpt-oss-20b": GPT_OSS_20B,
        "gpt-oss-120b": GPT_OSS_120B,
    }
)


# The whole models that `moe-ref plan` knows by name, unquantised, in the keys of a config.json.
_GPT_OSS = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "intermediate_size": 2880,
    "num_experts_per_tok": 4,
}
MODEL_CONFIGS: dict[str, dict[str, Any]] = {
    "mixtral-8x7b": {
        "model_type": "mixtral",
        "vocab_size": 32000,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": _GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": _GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128},
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "vocab_size": 129280,
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
    },
}
