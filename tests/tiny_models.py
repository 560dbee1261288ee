"""Tiny transformers MoE models whose weights are large enough for a mistake to show."""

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


@torch.no_grad()
def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCAB, EXPERTS, generator=generator).argsort()[:, :TOP_K])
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
