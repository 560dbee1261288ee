"""Presets and config reading, against transformers' config classes and the models they build."""

import subprocess
import sys

import pytest

from moe_ref import presets
from moe_ref.presets.outline import outline
from tests.tiny_models import transformers

# transformers' defaults are these models', apart from the keys given.
PUBLISHED = {
    "mixtral-8x7b": ("mixtral", {}),
    "qwen1.5-moe-a2.7b": ("qwen2_moe", {}),
    "qwen3-30b-a3b": ("qwen3_moe", {"norm_topk_prob": True}),
    "olmoe-1b-7b": ("olmoe", {"intermediate_size": 1024}),
    "granite-1b-a400m": (
        "granitemoe",
        {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32}
        | {"num_experts_per_tok": 8},
    ),
    "deepseek-v3": ("deepseek_v3", {}),
    "deepseek-v4-flash": ("deepseek_v4", {}),
    "deepseek-v4-flash-hash": ("deepseek_v4", {}),
    "glm-4.5-air": ("glm4_moe", {}),
    "gpt-oss-20b": ("gpt_oss", {"num_local_experts": 32}),
    "gpt-oss-120b": ("gpt_oss", {}),
}
SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 4}


@pytest.mark.parametrize("name", presets.BY_NAME)
def test_a_preset_is_what_its_config_reads_as(name):
    family, keys = PUBLISHED[name]
    values = transformers.AutoConfig.for_model(family, **keys).to_dict()
    assert presets.from_transformers(values, 2 if "hash" in name else 3) == presets.BY_NAME[name]


@pytest.mark.parametrize("family", sorted({family for family, _ in PUBLISHED.values()}))
def test_an_absent_key_has_transformers_default(family):
    values = transformers.AutoConfig.for_model(family).to_dict()
    sized = ("hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers")
    counted = ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok")
    bare = {key: values[key] for key in ("model_type", *sized, *counted) if key in values}
    assert outline(bare) == outline(values)
    assert presets.from_transformers(bare, layer=0) == presets.from_transformers(values, layer=0)


FEW = {"num_hidden_layers": 6}


@pytest.mark.parametrize("listed", ["1, 4,5", [1, 4, 5, 99]])
def test_moe_layers_listed_by_index(listed):
    assert outline(SIZES | FEW | {"moe_layers_enum": listed}).moe_layers == 3
    with pytest.raises(TypeError, match="moe_layers_enum must be an int, got '1-3'"):
        outline(SIZES | FEW | {"moe_layers_enum": "1-3"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "llama"}, "model_type must be one of"),
        ({"hidden_act": "gelu_new"}, "hidden_act must be one of"),
        ({"num_experts": None}, "none of the keys num_local_experts"),
        ({"num_experts": "8"}, "num_experts must be an int, got '8'"),
        ({"num_experts_per_tok": [2, 4]}, "must be an int"),
        ({"model_type": "deepseek_v4", "mlp_bias": True}, "mlp_bias must be false"),
        ({"model_type": "deepseek_v4", "scoring_func": "tanh"}, "scoring_func"),
    ],
)
def test_a_config_that_cannot_be_honoured_raises(keys, message):
    with pytest.raises((ValueError, TypeError), match=message):
        presets.from_transformers({"model_type": "mixtral"} | SIZES | keys)


def test_a_null_turns_off_what_an_absent_key_turns_on():
    bare = SIZES | {"model_type": "deepseek_v3", "num_experts": 64}
    nulls = dict.fromkeys(["n_shared_experts", "norm_topk_prob", "n_group", "topk_group"])
    for keys, expected in [(bare, (32, True, 8)), (bare | nulls, (0, False, 1))]:
        config = presets.from_transformers(keys)
        router = config.router
        assert (config.shared_expert_size, router.normalize, router.num_groups) == expected


def test_presets_and_plan_load_no_framework():
    code = "import sys, moe_ref.cli.planning; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "deepseek_v4"])
def test_a_family_that_always_normalises_does_so_at_top_1(family):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 1}
    assert presets.from_transformers({"model_type": family, **sizes}).router.normalize is True
