"""Tiny transformers MoE models whose weights are large enough for a mistake to show."""

import copy
import functools
import re
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

# The old name is the only one that every supported release has.
CHECKPOINTING_RENAMED = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")

VOCAB, EXPERTS, TOP_K = 48, 8, 3
# Every size differs, so that a transpose cannot pass.
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 12}
SIGMOID = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 12, "n_group": 4, "topk_group": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 20},
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "olmoe": {"num_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS},
    "deepseek_v3": SIGMOID
    | LATENT
    | {"v_head_dim": 8, "first_k_dense_replace": 1, "num_hidden_layers": 3, "n_shared_experts": 2},
    "deepseek_v4": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 24,
        "mlp_layer_types": ["hash_moe", "moe"],
        "swiglu_limit": 1.5,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "q_lora_rank": 8,
        "o_groups": 2,
        "o_lora_rank": 8,
    },
    "glm4_moe": SIGMOID | {"first_k_dense_replace": 0, "routed_scaling_factor": 1.7},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 8},
}
# Families that `convert` does not know.
LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
HYBRID = QWEN | LINEAR | {"linear_num_value_heads": 2, "shared_expert_intermediate_size": 8}
HYBRID |= {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
MORE_FAMILIES = {
    "qwen3_5_moe_text": HYBRID,
    "qwen3_next": HYBRID,
    "gemma4_text": QWEN
    | {"enable_moe_block": True, "top_k_experts": TOP_K, "head_dim": 8, "global_head_dim": 8}
    | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4},
    "deepseek_v2": FAMILIES["deepseek_v3"] | {"topk_method": "group_limited_greedy"},
    "deepseek_v32": FAMILIES["deepseek_v3"] | {"index_head_dim": 8, "index_n_heads": 2},
    "minimax_m2": {"num_local_experts": EXPERTS, "head_dim": 8},
    "nemotron_h": SIGMOID
    | {"layers_block_type": ["attention", "moe", "moe"], "num_hidden_layers": 3, "head_dim": 8}
    | {"moe_latent_size": 16, "moe_shared_expert_intermediate_size": 8},
}


def tiny(family, seed=0, **changes):
    options = COMMON | (FAMILIES | MORE_FAMILIES).get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return randomise(model, seed).eval()


# Small values for the config keys of any family. The first pattern that matches a whole key wins.
# Widths are multiples of 32, so that every format can quantise the experts.
SMALL = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCAB + 16,  # special tokens take the last 16
    r"(num_(local_)?|n_routed_|moe_num_)experts": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_groups?|num_expert_group|topk_group|first_k_dense_replace|num_dense_(layers|blocks)": 1,
    r"zero_expert_num|o_groups|heads_per_ngram|split_ngram_parts|hc_sinkhorn_iters": 2,
    r"num_hidden_layers|n_layers": 2,
    r"depth|num_layers|(en|de)coder_layers|num_decoder_layers": 1,
    r".*_heads": 2,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 16,
    r"qk_head_dim|.*head_dim|kv_channels|d_kv": 32,
    r".*(intermediate|ffn_hidden)_size.*|.*(ffn|mlp|expert)_dim|d_ff": 32,
    r".*hidden_size|d_model|.*(out|output|input|in|embed|proj)_dims?": 64,
    r".*rank|.*state_size|mamba_d_state|.*chunk_size|hidden_size_per_layer_input": 8,
    r"ngram_vocab_size_base|position_embedding_size|num_position_embeddings|index_pool_size": 64,
    r"max_position_embeddings|model_max_length": 256,
}
# What a config needs beyond that, by its model_type.
_SECOND_IS_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_GEMMA = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32, "global_head_dim": 32}
_INDEXER = {"indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2}
_INDEXER |= {"indexer_head_dim": 32}
_MROPE = {"rope_type": "default", "rope_theta": 1e4}
_SAM = {"output_channels": 8, "downsample_channels": [8, 64], "global_attn_indexes": [1]}
_BOTH_ATTENTIONS = {"layer_types": ["linear_attention", "full_attention"]}
SPECIAL = {
    "beam": _SECOND_IS_SPARSE,
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "deepseek_ocr2_sam_vision_model": _SAM,
    "deepseek_ocr2_text": _SECOND_IS_SPARSE,
    "diffusion_gemma_text": _GEMMA,
    "doge": {"is_moe": True},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "conv_output_size": 64 * 16},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [0, 4]},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 32],
        "rope_parameters": _MROPE | {"mrope_section": [6, 6, 4]},
    },
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": _GEMMA | {"enable_moe_block": True},
    "glm4v_moe_text": {"rope_parameters": _MROPE | {"mrope_section": [2, 3, 3]}},
    "glm5_next_text": {"qk_rope_head_dim": 0, "qk_nope_head_dim": 32} | _SECOND_IS_SPARSE,
    "granitemoehybrid": {
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "layer_types": ["mamba", "attention"],
    },
    "hy_v4_vl_text": {"rope_parameters": _MROPE | {"mrope_section": [2, 3, 3]}},
    "inkling2_vision": {"projection_hidden_dim": 64},
    "inkling_vision": {"patch_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [8] * 4, "depths": [1] * 4},
    "nllb-moe": {"encoder_sparse_step": 1, "decoder_sparse_step": 1},
    "qwen3_5_moe_text": _BOTH_ATTENTIONS,
    "qwen3_next": _BOTH_ATTENTIONS,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": _INDEXER,
    "qwen4_moe_text": _INDEXER,
    "step3p5": _SECOND_IS_SPARSE | {"sliding_window": 8},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "unlimited_ocr_sam_vision_model": _SAM,
    "zaya": {"num_experts_per_tok": 1},
}
# The class of a checkpoint is the first of these that its config has.
_HEADS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")


@functools.cache
def _class_names():
    """The class of each model type that has experts and a head, found in transformers' source."""
    from transformers.models.auto import configuration_auto, modeling_auto

    models, folder_of = Path(transformers.__file__).parent / "models", {}
    for model_type in configuration_auto.CONFIG_MAPPING_NAMES:
        folder_of[model_type] = configuration_auto.model_type_to_module_name(model_type)
    has_experts = re.compile(r"\n@use_experts_impl|\nclass \w+(Experts|SparseMLP|MoE|Moe)\(")
    folders = {
        path.parent.name
        for path in models.glob("*/modeling_*.py")
        if has_experts.search(path.read_text("utf-8"))
    }
    # Some vision-language models, such as Kimi-K2.5, borrow another family's text model.
    borrowed = re.compile(r'(?:CONFIG_MAPPING\[|"model_type", |\["model_type"\] = )"([\w-]+)"')
    folders |= {
        path.parent.name
        for path in models.glob("*/configuration_*.py")
        if folders & {folder_of.get(name) for name in borrowed.findall(path.read_text("utf-8"))}
    }
    names = {}
    for head in reversed(_HEADS):
        names |= getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    return {name: names[name] for name in sorted(names) if folder_of.get(name) in folders}


def every_family():
    """The model types of the installed transformers that have experts and a head."""
    return list(_class_names())


def tiny_of_any_family(family, seed=0):
    """A new tiny model of the class that the family's checkpoints name, with any vision tower.

    It has 4 experts of width 32 and a hidden size of 64, and it takes the ids from `tokens`.
    A few families, such as Llama 4 and DBRX, are outside transformers' experts interface:
    `has_experts_interface` tells. Qwen3-Omni has no ``forward``: call its ``thinker``.

    If the family cannot be built, the test is skipped with the reason. A test in
    ``hf/test_every_family.py`` fails if that happens to more than a few.
    """
    try:
        return copy.deepcopy(_build(family, seed))
    except Exception as error:  # a new family's config may need an entry in SPECIAL
        pytest.skip(f"no tiny config builds {family}: {error!r}")


def has_experts_interface(model):
    return any(hasattr(module, "has_gate") for module in model.modules())


@functools.cache
def _build(family, seed):
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**_small_values(kind()))
    model_class = getattr(transformers, _class_names()[family])
    with torch.device("meta"):
        if (size := model_class(copy.deepcopy(config)).num_parameters()) > 3e6:
            raise ValueError(f"it still has {size} parameters")
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = model_class(config)
    if has_experts_interface(model):
        model.set_experts_implementation("eager")
    return randomise(model, seed).eval()


def _small_values(default):
    """The arguments that shrink a default config, and each config that is nested in it."""
    values = {}
    for key in default.__dataclass_fields__:
        value = vars(default).get(default.attribute_map.get(key, key))
        small = next((n for pattern, n in SMALL.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            values[key] = _small_values(value)
            if default.sub_configs.get(key) is transformers.AutoConfig:
                values[key]["model_type"] = value.model_type
        elif re.fullmatch(r"(pad|bos|eos)_token_id", key):
            values[key] = 0 if key == "pad_token_id" else VOCAB
        elif re.search(r"_token_(id|index)$", key) and value is not None:
            values[key] = VOCAB + 1 + ("image_token" not in key) + ("video_token" in key)
        elif small and (
            type(value) is int or re.search("experts|heads$|^head_dim|^moe_inter", key)
        ):
            values[key] = small
    return values | copy.deepcopy(SPECIAL.get(default.model_type, {}))


@torch.no_grad()
def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            experts = model.config.get_text_config().n_routed_experts
            order = torch.rand(len(tensor), experts, generator=generator).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
        elif name.endswith("balancing_biases"):  # transformers resets ZAYA's last one on loading
            tensor[:-1] = 0.2 * torch.randn(len(tensor) - 1, generator=generator)
        elif tensor.is_floating_point() and "norm" not in name:
            # The first projection passes gpt-oss's clamp at 7 now and then.
            spread = 0.6 if "gate_up" in name else 0.2
            tensor.copy_(spread * torch.randn(tensor.shape, generator=generator))
    return model


def tokens(*shape, seed=0):
    return torch.randint(1, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def lora(model, seed=0, **options):
    """PEFT's adapters on the experts, with a B that is not 0."""
    peft = pytest.importorskip("peft")
    names = {name.rpartition(".")[2] for name, _ in model.named_parameters() if "experts." in name}
    targets = [f"experts.{n}" for n in ("gate_up_proj", "up_proj", "down_proj") if n in names]
    options = {
        "r": 2,
        "lora_alpha": 3,
        "target_modules": [],
        "target_parameters": targets,
    } | options
    model, generator = peft.get_peft_model(model, peft.LoraConfig(**options)), torch.Generator()
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            drawn = torch.empty_like(parameter, device="cpu")
            drawn.normal_(std=0.2, generator=generator.manual_seed(seed := seed + 1))
            parameter.data.copy_(drawn)
    return model


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def assert_all_near(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys() and expected
    for name in expected:
        assert_near(actual[name], expected[name], tolerance)


def blocks(model):
    """The MoE blocks by name, converted or not."""
    return {n: m for n, m in model.named_modules() if hasattr(m, "moe") or _has_experts(m)}


def _has_experts(module):
    experts = getattr(module, "_modules", {}).get("experts")
    return hasattr(experts, "has_gate") or hasattr(experts, "base_layer")


def assert_near(actual, expected, tolerance=1e-5):
    """The largest error, relative to the largest value."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def footprint(model):
    """All that a context manager could leave behind on a model."""
    hooks = ("_forward_hooks", "_forward_pre_hooks")
    return [
        (sorted(vars(m)), [len(getattr(m, h)) for h in hooks], vars(m).get("config"), m.training)
        for m in model.modules()
    ]
