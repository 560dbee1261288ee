"""`load_model`, against stock transformers on the weights that the files stand for."""

import copy
import io
import json
import shutil
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_ref import hf, record_routing
from moe_ref.weights import quantize
from moe_ref.weights.formats import E4M3, FORMATS
from moe_ref.weights.parameter import PackedWeight, frozen
from tests.hf.checkpoint.test_reader import LAYOUTS
from tests.test_stored import OUTPUTS, RELEASE, logits_of
from tests.tiny_models import (
    CHECKPOINTING_RENAMED,
    COMMON,
    assert_all_near,
    assert_near,
    gradients,
    has_experts_interface,
    lora,
    randomise,
    tiny,
    tiny_of_any_family,
    tokens,
    transformers,
)

IDS = tokens(2, 6)
SIZES = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}


def stock(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def quantized_in(model):
    return {name: p for name, p in model.named_parameters() if isinstance(p, PackedWeight)}


def rounded(model, format):
    """The model, with float experts that have the values of quantised ones."""
    for name, weight in model.named_parameters():
        if name.endswith((".experts.gate_up_proj", ".experts.up_proj", ".experts.down_proj")):
            transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
            view = weight.data.mT if transposed else weight.data
            view.copy_(quantize(view, format).dequantize())
    return model


def both(folder, family, format, **options):
    """Ours, quantised as it is read, and the stock model that it stands for."""
    (model := tiny(family, **SIZES)).save_pretrained(folder)
    return hf.load_model(folder, format, **options), rounded(model, format)


def edit(folder, change=dict, **config):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({k: v.clone().contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def publish(folder, layout, family="deepseek_v3"):
    """Quantise every projection, attention's too. Return the model that those files stand for."""
    tiny(family, **SIZES, q_lora_rank=16, num_hidden_layers=2).save_pretrained(folder)
    (format, spell), stored, meant = LAYOUTS[layout], {}, {}
    for key, weight in load_file(folder / "model.safetensors").items():
        stored[key] = meant[key] = weight.clone()
        if any(word in key for word in ("_proj", "experts", ".wq_")) and weight.ndim == 2:
            packed, module = quantize(stored.pop(key)[None], format), key.removesuffix("weight")
            second = None if packed.row_scales is None else packed.row_scales[0, 0]
            parts = spell(packed.codes[0], packed.scales[0], second)
            stored |= {module + name: part for name, part in parts.items()}
            meant[key] = packed.dequantize()[0]
    edit(folder, lambda _: meant)
    expected = copy.deepcopy(stock(folder))
    edit(folder, lambda _: stored)
    return expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout_stays_quantised_and_its_other_linears_are_dequantised(layout, tmp_path):
    family = "deepseek_v4" if layout == "DeepSeek-V4" else "deepseek_v3"
    expected, model = publish(tmp_path, layout, family), hf.load_model(tmp_path)
    assert {p.format for p in quantized_in(model).values()} == {LAYOUTS[layout][0]}
    assert quantized_in(model).keys() == {n for n, p in expected.named_parameters() if p.ndim == 3}
    assert_all_near(model.state_dict(), expected.state_dict(), 3e-7 if layout == "NVFP4" else 0)
    assert_near(model(IDS).logits, expected(IDS).logits)

    block, layer = model.model.layers[1].mlp, "ffn" if family == "deepseek_v4" else "mlp"
    keys = load_file(tmp_path / "model.safetensors")
    prefix = next(key for key in keys if f"1.{layer}.experts" in key).split(".experts")[0]
    layer, x = hf.load_layer(tmp_path, prefix), torch.randn(1, 5, 64)
    assert quantized_in(layer).keys() == {"experts.gate_up_proj", "experts.down_proj"}
    assert not any(weight.requires_grad for weight in quantized_in(layer).values())
    assert_near(layer(x)[0], block(x))


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("mixtral", "fp8_row"),
        ("qwen3_moe", "int4"),
        ("granitemoe", "nvfp4"),
        ("gpt_oss", "mxfp4"),
        ("deepseek_v4", "mxfp4"),
        ("nemotron_h", "mxfp4"),
        ("gemma4_text", "fp8_block"),
    ],
)
def test_it_quantises_as_it_reads_generates_and_reads_back_what_it_saves(family, format, tmp_path):
    model, expected = both(tmp_path, family, format)
    assert len(quantized_in(model)) == 4 and model.name_or_path == str(tmp_path)
    assert_all_near(model.state_dict(), expected.state_dict(), 0)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert model.generate(IDS, **options).equal(expected.generate(IDS, **options))

    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size="60kB")  # over the file that it was read from
    again = hf.load_model(tmp_path, format)
    assert again.generation_config.max_new_tokens == 7
    assert_all_near(again.state_dict(), expected.state_dict(), 0)
    for name, weight in quantized_in(again).items():
        assert weight.scales.dtype == quantized_in(model)[name].scales.dtype


@pytest.mark.parametrize(
    ("family", "format", "sizes"),
    [
        ("qwen3_moe", "fp8_block", {"hidden_size": 160, "moe_intermediate_size": 192}),  # partial
        ("mixtral", "fp8_block", SIZES),
        ("deepseek_v4", "fp8_block", SIZES | {"expert_dtype": "fp4"}),
        ("gpt_oss", "mxfp4", SIZES | {"intermediate_size": 64}),  # square
        ("deepseek_v4", "mxfp4", SIZES | {"expert_dtype": "fp4"}),
        ("qwen3_moe", "int4", SIZES),
        ("qwen3_moe", "fp8_row", SIZES),
        ("qwen3_moe", "mxfp4", SIZES),
    ],
)
def test_stock_transformers_loads_what_it_saves(family, format, sizes, tmp_path):
    (expected := tiny(family, **sizes)).save_pretrained(tmp_path / "wide")
    hf.load_model(tmp_path / "wide", format).save_pretrained(tmp_path / "packed")
    settings = json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]
    if (method := settings["quant_method"]) == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    kind = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}.get(method)
    options = {"quantization_config": kind(dequantize=True)} if kind else {}  # or it needs kernels
    found = stock(tmp_path / "packed", **options).state_dict()
    expected = rounded(expected, format).state_dict()
    assert_all_near({k: v.to(expected[k].dtype) for k, v in found.items()}, expected, 2**-8)


@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_that_is_stored_as_a_stack(transposed, tmp_path):
    family = "gpt_oss" if transposed else "gemma4_text"
    (expected := tiny(family, **SIZES)).save_pretrained(tmp_path)

    def pack(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            scales = torch.rand(
                8,
                *(-(-size // n) for size, n in zip(tensors[key].shape[1:], (24, 16), strict=True)),
            )
            tensors |= {key: tensors[key].to(E4M3), f"{key}_scale_inv": scales}
            spread = scales.repeat_interleave(24, 1).repeat_interleave(16, 2)
            wide = tensors[key].float()
            expected.get_parameter(key).data = wide * spread[:, : wide.shape[1], : wide.shape[2]]
        return tensors

    edit(tmp_path, pack, quantization_config={"quant_method": "fp8", "weight_block_size": [24, 16]})
    model = hf.load_model(tmp_path)
    assert len(quantized_in(model)) == 4
    assert_near(model(IDS).logits, expected(IDS).logits)
    if transposed:  # load_layer knows gpt-oss, whose gate and up rows alternate within a block
        layer, x = hf.load_layer(tmp_path, "model.layers.1.mlp"), torch.randn(1, 5, 64)
        assert len(quantized_in(layer)) == 2
        assert_near(layer(x).output, expected.model.layers[1].mlp(x)[0])


def test_stacks_that_transformers_transposes_as_it_loads(tmp_path, monkeypatch):
    text = COMMON | {"num_experts": 8, "moe_intermediate_size": 12, "head_dim": 16}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": 32, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    expected = randomise(transformers.Qwen3VLMoeForConditionalGeneration(config))
    expected.save_pretrained(tmp_path, save_original_format=False)
    expected, name = rounded(expected, "fp8_block"), "model.language_model.layers.1.mlp.experts"

    def turn(tensors):
        return {k: v.mT if k.endswith("_proj") else v for k, v in tensors.items()}

    def pack(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            packed = quantize(tensors[key], "fp8_block")
            tensors |= {key: packed.codes, f"{key}_scale_inv": packed.scales}
        return tensors

    for change, format in ((turn, "fp8_block"), (pack, None)):
        edit(tmp_path, change)
        found = hf.load_model(tmp_path, format).get_submodule(name)
        assert len(quantized_in(found)) == 2
        assert_all_near(found.state_dict(), expected.get_submodule(name).state_dict(), 0)
    monkeypatch.setattr(
        hf.checkpoint.projections, "convert_tensors", lambda *_: torch.zeros(1).to(E4M3)
    )
    with pytest.raises(ValueError, match="transformers rearranges it"):
        hf.load_model(tmp_path)


@CHECKPOINTING_RENAMED
@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("mixtral", "auto"),
        ("gpt_oss", "auto"),
        pytest.param("gpt_oss", "triton", marks=pytest.mark.gpu),
    ],
)
def test_adapters_train_without_dequantising_a_weight_and_load_in_stock(
    family, backend, tmp_path, monkeypatch
):
    device = "cuda" if backend == "triton" else "cpu"
    model, expected = both(tmp_path, family, "nvfp4", backend=backend, device=device)
    monkeypatch.setattr(PackedWeight, "dequantize", None)
    model = lora(model.train()).to(device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.save_pretrained(tmp_path / "adapter")
    peft = pytest.importorskip("peft")
    expected = peft.PeftModel.from_pretrained(expected, tmp_path / "adapter", is_trainable=True)
    for each in (model, expected.to(device)):
        each(IDS.to(device), labels=IDS.to(device)).loss.backward()
    assert_all_near(gradients(model), gradients(expected), 1e-4)
    with pytest.raises(RuntimeError, match="cannot merge an adapter into the quantised"):
        model.merge_and_unload()


@pytest.mark.parametrize("format", FORMATS)
def test_a_cast_or_a_copy_leaves_every_scale_as_it_is(format):
    packed, module = quantize(torch.randn(2, 6, 32), format), torch.nn.Module()
    module.weight = frozen(packed, torch.float32, transposed=True)
    with torch.inference_mode():
        assert module.state_dict()["weight"].to(torch.half).format == format
    torch.save(copy.deepcopy(module).bfloat16().half().double(), file := io.BytesIO())
    other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert other.weight.dtype == torch.float64 and other.weight.scales.dtype == packed.scales.dtype
    assert other.weight.equal(packed.dequantize().mT.double()) and format in repr(other.weight)

    other.weight = frozen(quantize(torch.ones(2, 6, 32), format), torch.float32, transposed=True)
    other.load_state_dict(module.state_dict())
    other.weight.copy_(packed.dequantize().mT)  # as DDP does, with the values that it has
    with pytest.raises(RuntimeError, match="quantised experts are frozen"):
        other.weight.copy_(torch.ones(2, 32, 6))
    with pytest.raises(RuntimeError, match="quantised experts are frozen"):
        other.weight.data = torch.ones(2, 32, 6)
    other.weight.data = other.weight.data.double()  # as PEFT prepares a quantised model
    assert other.weight.equal(packed.dequantize().mT.double())
    assert other.to("meta").weight.codes.is_meta and not module.weight.codes.is_meta


def test_a_cast_model_runs_and_so_does_stock_code_on_it(tmp_path):
    model, expected = both(tmp_path, "qwen3_moe", "nvfp4")
    with record_routing(model.double()) as trace:
        assert_near(model(IDS).logits, expected.double()(IDS).logits)
    assert len(trace) == 2 and len(quantized_in(model)) == 4
    model.set_experts_implementation("eager")
    assert_near(model(IDS).logits, expected(IDS).logits)
    assert hf.load_model(tmp_path, "int4", dtype=torch.bfloat16)(IDS).logits.dtype == torch.bfloat16


UP, QUERY = "model.layers.1.mlp.experts.3.up_proj", "model.layers.0.self_attn.q_b_proj"
CT = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
INT8 = {"a": {"weights": {"type": "int", "num_bits": 8}}}


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({f"{UP}.weight_zero_point": torch.ones(1)}, None, "unused, such as .*zero_point"),
        ({f"{QUERY}.pre_quant_scale": torch.ones(1)}, None, "unused, such as .*pre_quant_scale"),
        ({"lm_head.weight_zero_point": torch.ones(1)}, None, "unused, such as lm_head"),
        ({f"{QUERY}.weight_scale": None}, None, "q_b_proj.weight_scale'.* is missing"),
        ({f"{QUERY}.weight_scale_2": None}, None, "q_b_proj.weight_scale_2'.* is missing"),
        ({f"{UP}.weight_scale": None}, None, "3.up_proj.weight_scale'.* is missing"),
        ({f"{UP}.weight": None}, None, "up_proj.weight.* is missing|unused"),
        ({f"{UP.replace('3', '8')}.weight": torch.ones(1)}, None, "unused, such as .*experts.8"),
        ({}, {"quant_method": "bitsandbytes"}, "got 'bitsandbytes'"),
        ({}, {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "got W4A8_AWQ"),
        ({}, CT | {"config_groups": INT8}, "pack-quantized with type='int' and num_bits=8"),
        ({}, CT | {"transform_config": {"a": "hadamard"}}, "no transform_config"),
        (
            {},
            CT | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "store its weights densely",
        ),
        ({f"{UP}.weight_scale_2": torch.tensor(0.0)}, None, "3.up_proj.weight_scale_2 must be pos"),
    ],
)
def test_nothing_is_dropped_or_guessed(changes, settings, message, tmp_path):
    publish(tmp_path, "ModelOpt")
    edit(
        tmp_path,
        lambda tensors: {k: v for k, v in (tensors | changes).items() if v is not None},
        quantization_config=settings,
    )
    with pytest.raises((TypeError, ValueError), match=message):
        hf.load_model(tmp_path)


def test_what_cannot_be_done_is_refused(tmp_path):
    model, _ = both(tmp_path / "wide", "gpt_oss", "mxfp4")
    model.save_pretrained(tmp_path / "packed")
    with pytest.raises(ValueError, match="quantize must be 'mxfp4' or None"):
        hf.load_model(tmp_path / "packed", "int4")
    with pytest.raises(ValueError, match="quantize must be one of"):
        hf.load_model(tmp_path / "wide", "nf4")
    with pytest.raises(TypeError, match="dtype must be one of"):
        hf.load_model(tmp_path / "wide", dtype="auto")
    with pytest.raises(ValueError, match="prune first"):
        hf.prune(model, [IDS])
    other = hf.load_model(tmp_path / "wide", "int4")
    with pytest.raises(ValueError, match="gpt_oss's experts cannot be saved in int4"):
        other.save_pretrained(tmp_path / "other")
    model.model.layers[0] = other.model.layers[0]
    with pytest.raises(ValueError, match="must share one format"):
        model.save_pretrained(tmp_path / "other")


def image_inputs(model):
    """Six tokens, of which one stands for an image of 2 by 2 patches."""
    vision, ids = model.config.vision_config, tokens(1, 6)
    ids[0, 2] = model.config.image_token_id
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == model.config.image_token_id).int(),
        "pixel_values": torch.randn(4, 3 * vision.temporal_patch_size * vision.patch_size**2),
        "image_grid_thw": torch.tensor([[1, 2, 2]]),
    }


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_images_work_after_quantising_and_saving(family, tmp_path):
    (expected := tiny_of_any_family(family)).save_pretrained(tmp_path)
    edit(tmp_path, architectures=["ItsNameInRemoteCode"])
    hf.load_model(tmp_path, "nvfp4").save_pretrained(tmp_path)
    model, inputs = hf.load_model(tmp_path), image_inputs(expected)
    logits = model(**inputs).logits
    assert_near(logits, rounded(expected, "nvfp4")(**inputs).logits)
    assert not logits.allclose(model(**image_inputs(expected)).logits, atol=1e-3)
    assert model.generate(**inputs, max_new_tokens=2, min_new_tokens=2).shape == (1, 8)


def test_a_vision_tower_is_left_out_only_if_the_model_has_none(tmp_path):
    (expected := tiny_of_any_family("qwen3_5_moe")).save_pretrained(tmp_path)
    stray = "model.visual.blocks.0.attn.proj.weight_zero_point"
    edit(tmp_path, lambda tensors: tensors | {stray: torch.ones(1)})
    with pytest.raises(ValueError, match=r"unused, such as .*zero_point"):
        hf.load_model(tmp_path)
    edit(tmp_path, architectures=["Qwen3_5MoeForCausalLM"])
    with pytest.warns(UserWarning, match=r"the vision tower \(.*patch_embed"):
        assert_near(hf.load_model(tmp_path)(IDS).logits, expected(IDS).logits)

    def text_only(tensors):
        return {key: tensor for key, tensor in tensors.items() if "visual" not in key}

    edit(tmp_path, text_only, architectures=[type(expected).__name__])
    model = hf.load_model(tmp_path)
    assert type(model) is transformers.Qwen3_5MoeForCausalLM
    assert_near(model(IDS).logits, expected(IDS).logits)


def test_a_checkpoint_with_another_head_keeps_it(tmp_path):
    expected = transformers.MixtralForSequenceClassification(tiny("mixtral").config).eval()
    expected.save_pretrained(tmp_path)
    assert_near(hf.load_model(tmp_path)(IDS).logits, expected(IDS).logits)


def test_what_is_left_out_is_named_and_the_saved_config_does_not_promise_it(tmp_path):
    expected = publish(tmp_path, "FP8 rows")
    extra = ["model.layers.2.eh_proj.weight", "model.layers.2.enorm.weight", "mtp.fc.weight"]
    extra += [f"model.layers.0.self_attn.{name}_scale" for name in ("q", "kv")]
    extra += ["model.layers.0.self_attn.rotary_emb.inv_freq"]
    settings = CT | {"format": "float-quantized", "sparsity_config": {"format": "dense"}}
    settings["config_groups"] = {"a": {"weights": {"type": "float", "num_bits": 8}}}
    edit(
        tmp_path,
        lambda tensors: tensors | dict.fromkeys(extra, torch.ones(1)),
        model_type="kimi_k2",
        num_nextn_predict_layers=1,
        quantization_config=settings,
    )
    with pytest.warns(UserWarning, match="will not write them") as warned:
        model = hf.load_model(tmp_path)
    message = str(warned.pop(UserWarning).message)
    assert all(key in message for key in extra)
    assert "8 of model.layers.*.mlp.experts.*.up_proj.input_scale" in message
    assert_near(model(IDS).logits, expected(IDS).logits)
    assert len(quantized_in(hf.load_layer(tmp_path, "model.layers.1.mlp"))) == 2

    with pytest.raises(ValueError, match=r"would delete .* not loaded .*multi-token"):
        copy.deepcopy(model).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved/config.json").read_text())
    counts = [saved[key] for key in ("num_nextn_predict_layers", "num_mtp_layers") if key in saved]
    assert counts and not any(counts) and model.config.num_nextn_predict_layers == 1


def test_separate_fp8_stacks_for_gate_and_up(tmp_path):
    if not has_experts_interface(original := tiny_of_any_family("step3p7")):
        pytest.skip("in this release of transformers, Step-3.7 is outside the experts interface")
    original.save_pretrained(tmp_path)
    stored, meant = {}, {}
    for key, weight in load_file(tmp_path / "model.safetensors").items():
        if ".moe." in key and weight.ndim == 3:
            packed = quantize(weight * (30 if "up_proj" in key else 1), "fp8_block")
            stored |= {key: packed.codes, f"{key}_scale_inv": packed.scales}
            meant[key] = packed.dequantize()
    edit(tmp_path, lambda tensors: tensors | meant)
    expected = copy.deepcopy(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path))
    edit(tmp_path, lambda tensors: tensors | stored, quantization_config={"quant_method": "fp8"})
    model = hf.load_model(tmp_path)
    assert len(meant) == 3 and len(quantized_in(model)) == 2
    assert_all_near(model.state_dict(), expected.state_dict(), 0)


@pytest.mark.parametrize(
    ("key", "scale", "message"),
    [
        ("experts.down_proj", "_weight_scale", "ModelOpt's scheme for stacked experts"),
        ("experts.down_proj_bias", None, "in FP8 under names whose scales we do not know"),
    ],
)
def test_fp8_in_an_unknown_scheme_is_named(key, scale, message, tmp_path):
    tiny("gpt_oss").save_pretrained(tmp_path)
    key = f"model.layers.0.mlp.{key}"
    scales = {key + scale: torch.tensor(1.0)} if scale else {}
    edit(tmp_path, lambda tensors: tensors | {key: tensors[key].to(E4M3)} | scales)
    with pytest.raises(ValueError, match=message):
        hf.load_model(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_local_experts": 0}, "num_local_experts must be at least 1, got 0"),
        ({"num_experts_per_tok": 0}, "num_experts_per_tok must be at least 1, got 0"),
        ({"num_experts_per_tok": 9}, "at most the number of experts, 8, got 9"),
        (
            {"intermediate_size": 2**20},
            "describes 1,610,6.* parameters, and the files hold at most",
        ),
        ({"vocab_size": 10**9}, "the config describes"),
        ({"vision_config": {"depth": 10**9}}, "must be at most 4096"),
        ({"hidden_size": "wide"}, "transformers refuses this mixtral config"),
        ({"num_attention_heads": 0}, "transformers cannot build"),
        ({"model_type": "qwen3_omni_moe_vision_encoder"}, "has no model class"),
    ],
)
def test_an_impossible_config_is_refused_before_any_weight_is_made(
    config, message, tmp_path, monkeypatch
):
    tiny("mixtral").save_pretrained(tmp_path)
    edit(tmp_path, **config)
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    with pytest.raises(ValueError, match=message):
        hf.load_model(tmp_path)


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_adapters_folder_gives_its_model_with_the_adapter(tmp_path):
    model, _ = both(tmp_path / "base", "mixtral", "nvfp4")
    (expected := lora(model, target_modules=["q_proj"]).eval()).save_pretrained(tmp_path / "a")
    found = hf.load_model(tmp_path / "a")  # The adapter knows the format of its base.
    assert found(IDS).logits.equal(expected(IDS).logits) and not found.training
    found.dequantize()
    found.save_pretrained(tmp_path / "again")
    assert hf.load_model(tmp_path / "again")(IDS).logits.equal(expected(IDS).logits)
    assert not hf.load_model(tmp_path / "a", "int4")(IDS).logits.equal(expected(IDS).logits)
    (plain := lora(hf.load_model(tmp_path / "base")).eval()).save_pretrained(tmp_path / "again")
    assert hf.load_model(tmp_path / "again")(IDS).logits.equal(plain(IDS).logits)
    with pytest.raises(ValueError, match="device must name one device"):
        hf.load_model(tmp_path / "a", device="auto")

    edit_adapter(tmp_path / "a", target_modules=["q_proj", "k_proj"])
    with pytest.raises(ValueError, match=r"4 tensors are missing, such as .*k_proj"):
        hf.load_model(tmp_path / "a")
    edit_adapter(tmp_path / "a", target_modules=[])
    with pytest.raises(ValueError, match=r"4 tensors are unused, such as .*q_proj"):
        hf.load_model(tmp_path / "a")
    edit_adapter(tmp_path / "a", base_model_name_or_path=str(tmp_path / "moved"))
    with pytest.raises(FileNotFoundError, match="if the model has moved, correct base_model"):
        hf.load_model(tmp_path / "a")
    edit_adapter(tmp_path / "a", base_model_name_or_path="relative")
    offline = mock.patch("huggingface_hub.snapshot_download", side_effect=OSError("offline"))
    with offline, pytest.raises(ValueError, match=r"base model of the adapter .* cannot be found"):
        hf.load_model(tmp_path / "a")
    edit_adapter(tmp_path / "a", base_model_name_or_path=None)
    with pytest.raises(ValueError, match="must name its model"):
        hf.load_model(tmp_path / "a")


def test_a_released_adapter_with_selection_biases_in_its_models_folder(tmp_path):
    for name in ("base", "adapter_with_biases"):
        shutil.copytree(RELEASE / name, tmp_path, dirs_exist_ok=True)
    assert_near(logits_of(hf.load_model(tmp_path)), OUTPUTS["adapter_with_biases"])


def test_an_adapter_of_a_vision_language_models_text_part(tmp_path):
    """The release 5dc4e63 loaded only that part, so its adapters have that part's names."""
    tiny_of_any_family("qwen3_5_moe").save_pretrained(tmp_path / "base")
    expected = lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")).eval()
    expected.save_pretrained(tmp_path / "a")
    with pytest.warns(UserWarning, match="the vision tower"):
        assert_near(hf.load_model(tmp_path / "a")(IDS).logits, expected(IDS).logits)


@pytest.mark.parametrize("status", [404, 503, None])
def test_a_file_that_is_not_in_the_cache_is_absent_only_after_a_404(status, tmp_path, monkeypatch):
    """With the hub out of reach, ``snapshot_download`` returns whatever is in the cache."""
    tiny("mixtral").save_pretrained(tmp_path / "0123abcd")
    (tmp_path / "0123abcd/generation_config.json").unlink()

    def fail(*args, **kwargs):
        error = OSError("no file came")
        error.response = status and SimpleNamespace(status_code=status)
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: tmp_path / "0123abcd")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    if status == 404:
        assert hf.load_model("some/model").name_or_path == "some/model"
        return
    with pytest.raises(ValueError, match=r"generation_config\.json of some/model is not in the"):
        hf.load_model("some/model")
