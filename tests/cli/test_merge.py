"""``moe-ref merge``. The oracle is PEFT's own ``merge_and_unload`` on a model that is in memory."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from moe_ref import hf
from moe_ref.weights.formats import FORMATS
from tests.cli.merging import (
    ADAPTER,
    AUTO,
    BASE,
    BIAS,
    OUT,
    RELEASE,
    WEIGHTS,
    as_bytes,
    edit,
    edit_tensors,
    merge,
    outline,
    peft,
    prepared,
    refusal,
    save_adapter,
    stored,
)
from tests.cli.merging import in_a_new_folder as in_a_new_folder
from tests.hf.checkpoint.test_whole_model import quantized_in, rounded
from tests.tiny_models import (
    assert_all_near,
    assert_near,
    every_family,
    has_experts_interface,
    tiny,
    tiny_of_any_family,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("family", every_family())
def test_every_family_keeps_its_files_and_equals_pefts_merge(family):
    (model := tiny_of_any_family(family)).save_pretrained(BASE, max_shard_size=200_000)
    original, tied = stored(BASE), model.all_tied_weights_keys
    free = [n for n, _ in model.named_parameters() if n not in {*tied, *tied.values()}]
    linear = {n for n, m in model.named_modules() if type(m) is torch.nn.Linear}
    stacks = [n for n in free if ".experts." in n and model.get_parameter(n).ndim == 3]
    # PEFT would take the name of a dense MLP's matrix for that of the experts' matrices.
    linear = {name for name in linear if not name.endswith(("gate_proj", "up_proj", "down_proj"))}
    modules = [n.removesuffix(".weight") for n in free if n.removesuffix(".weight") in linear]
    if not stacks + modules:
        pytest.skip("every weight is tied")
    adapted = save_adapter(
        hf.use_backend(model) if has_experts_interface(model) else model,
        target_modules=modules[::3],
        target_parameters=stacks,
    )
    merged = merge()
    assert outline(OUT) == outline(BASE)
    adapted.merge_and_unload().save_pretrained("expected")
    expected = stored(Path("expected"))
    assert_all_near(merged, expected, 1e-6)
    same = {key for key in original if expected[key].equal(original[key])}
    assert same < original.keys() and all(merged[key].equal(original[key]) for key in same)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"use_rslora": True, "rank_pattern": {"experts.down_proj": 5}}),
        ("gpt_oss", {"target_modules": ["q_proj"], "bias": "all"}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": [], "lora_bias": True}),
        ("qwen3_moe", {"target_modules": ["v_proj"], "target_parameters": [], "use_dora": True}),
        ("qwen3_moe", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3_moe", {"trainable_token_indices": [3, 5]}),
        ("mixtral", {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 9}}),
        ("glm4_moe", {"modules_to_save": ["gate", "lm_head", "shared_experts"]}),
        ("glm4_moe", {"modules_to_save": ["mlp.experts"], "target_parameters": ["gate.weight"]}),
    ],
)
def test_pefts_options(family, options):
    prepared(family, **options)
    merge()
    expected = peft.PeftModel.from_pretrained(AUTO.from_pretrained(BASE), ADAPTER)
    logits = expected(tokens(2, 9)).logits
    found = AUTO.from_pretrained(OUT)
    assert_all_near(found.state_dict(), expected.merge_and_unload().state_dict(), 1e-6)
    assert_near(found(tokens(2, 9)).logits, logits, 1e-4)


@pytest.mark.parametrize("has_factors", [True, False], ids=["by expert", "older PEFT"])
def test_bf16_is_rounded_once_and_a_selection_bias_is_not_rounded(has_factors, monkeypatch):
    (model := tiny("glm4_moe").bfloat16()).save_pretrained(BASE)
    model = save_adapter(model.float(), target_modules=["q_proj"])
    exact, bias = BIAS.replace(".1.", ".0."), torch.linspace(1, 1.001, 8)
    biases = {BIAS: bias, exact: torch.arange(8.0)}
    edit_tensors(WEIGHTS, {f"base_model.model.{key}": value for key, value in biases.items()})
    model.merge_and_unload().bfloat16().save_pretrained("expected")
    if not has_factors:
        monkeypatch.delattr(peft.tuners.lora.layer.ParamWrapper, "get_delta_factors", False)
    merged, expected = merge(), stored(Path("expected"))
    assert merged.pop(BIAS).equal(bias) and merged[exact].equal(biases[exact])
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    # The order of an fp32 sum may decide a rare tie. Rounding twice would change one in ten.
    differ = torch.cat([(merged[k] != expected[k]).flatten() for k in merged if k != exact])
    assert differ.float().mean() < 1e-3
    assert AUTO.from_pretrained(OUT).state_dict()[BIAS].equal(bias)


def test_the_last_releases_adapters():
    shutil.copytree(RELEASE / "base", BASE)
    outputs = load_file(RELEASE / "outputs.safetensors")

    def check(folder, name):
        assert_near(AUTO.from_pretrained(folder)(outputs["input_ids"]).logits, outputs[name])

    for name in ("adapter_for_converted", "adapter_for_converted_with_biases"):
        assert "hf.convert(model)" in refusal(adapter=RELEASE / name)
        model = hf.convert(AUTO.from_pretrained(BASE))
        peft.PeftModel.from_pretrained(model, RELEASE / name).merge_and_unload().save_pretrained(
            name
        )
        check(name, name)
    merge(adapter=RELEASE / "adapter_with_biases")
    check(OUT, "adapter_with_biases")


def test_an_adapter_of_the_text_model_keeps_the_vision_tower():
    tiny_of_any_family("qwen3_5_moe").save_pretrained(BASE)
    model = save_adapter(AUTO.from_pretrained(BASE))
    merged = merge()
    assert outline(OUT) == outline(BASE) and any("visual" in key for key in merged)
    assert_all_near(AUTO.from_pretrained(OUT).state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    "name", [*FORMATS, "gpt_oss", "deepseek_v4", "w1_w3_w2", "granite"], ids=str
)
def test_a_quantised_base_gives_a_checkpoint_that_stock_transformers_loads(name):
    model = save_adapter(hf.load_model(RELEASE / name).dequantize(), RELEASE / name)
    merged = merge()
    config = json.loads((OUT / "config.json").read_text())
    assert "quantization_config" not in config and config.get("expert_dtype") is None
    found, report = AUTO.from_pretrained(OUT, output_loading_info=True)
    assert not any(report.values())
    assert_all_near(found.state_dict(), model.merge_and_unload().state_dict(), 1e-6)
    AUTO.from_config(found.config).save_pretrained("usual")
    assert merged.keys() == stored(Path("usual")).keys()


def test_a_quantised_base_whose_experts_transformers_converts_only_in_pairs():
    (original := tiny_of_any_family("ernie4_5_vl_moe")).save_pretrained("source")
    hf.load_model("source", "int4").save_pretrained(BASE)
    expected = save_adapter(hf.load_model(BASE).dequantize()).merge_and_unload()
    merge()
    assert_all_near(type(original).from_pretrained(OUT).state_dict(), expected.state_dict(), 1e-6)


def test_a_published_fp8_base_with_multi_token_prediction():
    tiny_of_any_family("qwen3_moe").bfloat16().save_pretrained("source")
    hf.load_model("source", "fp8_block").save_pretrained(BASE)
    codes, scale = torch.ones(64, 64).to(torch.float8_e4m3fn), torch.full((2, 2), 0.5)
    attention, extra = "model.layers.0.self_attn.q_proj", "mtp.layers.0.mlp.experts.0.up_proj"
    edit(
        BASE / "config.json",
        quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]},
    )
    for module in (attention, extra, attention.replace("q_", "k_")):
        parts = {"weight": codes, "weight_scale_inv": scale, "input_scale": torch.ones(1)}
        edit_tensors(BASE / "model.safetensors", {f"{module}.{k}": v for k, v in parts.items()})
    with pytest.warns(UserWarning, match="no place"):
        model = hf.load_model(BASE, dtype=torch.float32).dequantize()
    expected = save_adapter(model, target_modules=["q_proj"]).merge_and_unload()
    merged = merge()
    assert merged.keys() == stored(Path("source")).keys() | {f"{extra}.weight"}
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    assert (merged[f"{extra}.weight"] == 0.5).all()
    assert_all_near(AUTO.from_pretrained(OUT).state_dict(), expected.state_dict(), 2**-8)

    merge("--quantize", "nvfp4", out=Path("nvfp4"))
    assert (
        extra in json.loads(Path("nvfp4/config.json").read_text())["quantization_config"]["ignore"]
    )
    shutil.rmtree(OUT)
    edit_tensors(BASE / "model.safetensors", {"model.norm.weight": None})
    assert "model.norm.weight is missing" in refusal()
    edit_tensors(BASE / "model.safetensors", {f"{attention}.weight_zero_point": torch.ones(1)})
    assert "weight_zero_point belongs to a kind of quantisation" in refusal()


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *[("mixtral", format) for format in FORMATS],
        *[(family, "mxfp4") for family in ("gpt_oss", "granitemoe", "ernie4_5_vl_moe")],
        ("qwen3_vl_moe", "fp8_block"),
    ],
)
def test_quantize_writes_what_save_pretrained_writes(family, format):
    (model := tiny_of_any_family(family)).save_pretrained(BASE, max_shard_size=50_000)
    save_adapter(hf.use_backend(model), target_modules=["q_proj"])
    merge(out=Path("floats"))
    hf.load_model("floats", format).save_pretrained(expected := Path("expected"))
    merged = merge("--quantize", format)
    assert as_bytes(merged) == as_bytes(stored(expected))
    settings = [json.loads((each / "config.json").read_text()) for each in (OUT, expected)]
    assert settings[0]["quantization_config"] == settings[1]["quantization_config"]
    found, floats = hf.load_model(OUT), type(model).from_pretrained("floats")
    assert quantized_in(found)
    assert_all_near(found.state_dict(), rounded(floats, format).state_dict(), 0)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("nvfp4", "nvfp4"),
        ("fp8_block", "fp8_block"),
        ("gpt_oss", "mxfp4"),
        ("deepseek_v4", "mxfp4"),
    ],
)
def test_quantised_experts_that_the_adapter_leaves_alone_keep_their_codes(name, format):
    model = hf.load_model(RELEASE / name).dequantize()
    model = save_adapter(model, RELEASE / name, target_parameters=["experts.down_proj"])
    merged, original = merge("--quantize", format), stored(RELEASE / name)
    assert merged.keys() == original.keys()
    changed = {k for k in merged if not merged[k].float().equal(original[k].float())}
    assert changed and all("down_proj" in key or ".w2." in key for key in changed)
    expected = rounded(model.merge_and_unload(), format).state_dict()
    found = hf.load_model(OUT).state_dict()
    assert all(found[key].equal(expected[key]) for key in found if "experts.down_proj" in key)


def test_what_cannot_be_quantised():
    prepared("gpt_oss")
    assert "no published layout" in refusal("--quantize", "int4")
    (model := tiny("llama")).save_pretrained(BASE)
    save_adapter(model, target_modules=["q_proj"])
    assert "experts interface" in refusal("--quantize", "int4")


def test_the_notes_and_the_last_line(capsys):
    tiny_of_any_family("granitemoe").save_pretrained(BASE)
    save_adapter(hf.load_model(BASE, "int4"))
    capsys.readouterr()
    merge("--quantize", "int4")
    out, err = capsys.readouterr()
    assert out == "Wrote the merged model to out (0.00 GiB), with its experts in int4\n"
    assert all(note in err for note in ("rounded to int4", "has a tokenizer", "with moe_ref"))


@pytest.mark.parametrize("format", [None, "int4"])
def test_loading_shows_a_progress_bar_only_if_it_quantises(format, capsys):
    tiny_of_any_family("mixtral").save_pretrained(BASE)
    hf.load_model(BASE, format)
    assert ("the experts" in capsys.readouterr().err) == bool(format)
