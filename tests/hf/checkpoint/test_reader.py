"""`load_experts` on files in each published layout."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_ref import Activation, MoEConfig, apply_experts, hf
from moe_ref.testing import relative_error
from moe_ref.weights import Quantized, quantize
from moe_ref.weights.formats import E4M3, E8M0

E, D, F = 2, 160, 192  # the gate ends in half a block
CONFIG = MoEConfig(hidden_size=D, expert_size=F, num_experts=E, top_k=1)
USUAL, SHORT = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
ONE = torch.ones(1)
# For each layout: the format, and from a matrix's codes, scales and second scale to its keys.
LAYOUTS = {
    "DeepSeek-V3": ("fp8_block", lambda c, s, _: {"weight": c, "weight_scale_inv": s}),
    "FP8 blocks": ("fp8_block", lambda c, s, _: {"weight": c, "weight_scale": s}),
    "FP8 rows": ("fp8_row", lambda c, s, _: {"weight": c, "weight_scale": s, "input_scale": ONE}),
    "DeepSeek-V4": ("mxfp4", lambda c, s, _: {"weight": c.view(torch.int8), "scale": s}),
    "MXFP4": ("mxfp4", lambda c, s, _: {"weight_packed": c, "weight_scale": s.view(torch.uint8)}),
    "ModelOpt": ("nvfp4", lambda c, s, g: {"weight": c, "weight_scale": s, "weight_scale_2": g}),
    "NVFP4": (
        "nvfp4",
        lambda c, s, g: {"weight_packed": c, "weight_scale": s, "weight_global_scale": ONE / g},
    ),
    "int4": (
        "int4",
        lambda c, s, _: {
            "weight_packed": c.view(torch.int32),
            "weight_scale": s,
            "weight_shape": torch.tensor([len(c), 2 * c.shape[1]]),
        },
    ),
}


def write(folder, layout, change=None, settings=None):
    """Write a checkpoint, and return the two projections that it stands for."""
    (format, spell), tensors, wide = LAYOUTS[layout], {}, []
    names = SHORT if layout == "DeepSeek-V4" else USUAL
    for size, name, shape in zip((1, 30, 1), names, [(F, D), (F, D), (D, F)], strict=True):
        packed = quantize(size * torch.randn(E, *shape) * torch.rand(E, shape[0], 1), format)
        wide.append(packed.dequantize())
        for e in range(E):
            second = None if packed.row_scales is None else packed.row_scales[e, 0]
            keys = spell(packed.codes[e], packed.scales[e], second)
            tensors |= {f"experts.{e}.{name}.{key}": value for key, value in keys.items()}
    save(folder, change(tensors) if change else tensors, settings)
    return {"gate_up_proj": torch.cat(wide[:2], dim=1), "down_proj": wide[2]}


def save(folder, tensors, settings=None):
    save_file({f"mlp.{k}": v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    if settings:
        config = {"text_config": {"quantization_config": settings}}
        (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_stays_quantised_and_has_the_values(layout, tmp_path):
    expected = write(tmp_path, layout)
    found = hf.load_experts(tmp_path, "mlp", CONFIG)
    assert found.keys() == expected.keys()
    for name, weight in found.items():
        assert weight.format == LAYOUTS[layout][0] and weight.nbytes < 0.3 * expected[name].nbytes
        limit = 3e-7 if layout == "NVFP4" else 0  # for the reciprocal
        torch.testing.assert_close(weight.dequantize(), expected[name], rtol=limit, atol=0)


def ones(suffixes, names=USUAL):
    """Experts whose every matrix has `suffixes(rows, columns)`."""
    shapes = dict(zip(names, [(F, D), (F, D), (D, F)], strict=True))
    each = {f"{n}.{k}": v for n, shape in shapes.items() for k, v in suffixes(*shape).items()}
    return {f"experts.{e}.{key}": value for e in range(E) for key, value in each.items()}


def test_the_block_is_the_configs_and_not_what_the_shapes_suggest(tmp_path):
    scales = torch.tensor([[1.0, 2.0], [4.0, 8.0]]).to(E8M0)
    tensors = ones(lambda *shape: {"weight": torch.ones(shape).to(E4M3), "scale": scales})
    save(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [100, 112]})
    up = hf.load_experts(tmp_path, "mlp", CONFIG)["gate_up_proj"].dequantize()[1, F:]
    assert up[99:101, 111:113].tolist() == [[1, 2], [4, 8]]


@pytest.mark.parametrize(("group", "last_of_first"), [(128, 127), (None, F - 1)])
def test_int4_groups_are_the_configs(group, last_of_first, tmp_path):
    def matrix(rows, columns):
        words = torch.full((rows, columns // 8), 0x77777777, dtype=torch.int32)  # all -1
        scales = torch.tensor([1.0, 2.0][: 2 if group else 1]).expand(rows, -1).contiguous()
        shape = torch.tensor([rows, columns])
        return {"weight_packed": words, "weight_scale": scales, "weight_shape": shape}

    save(tmp_path, ones(matrix), {"config_groups": {"a": {"weights": {"group_size": group}}}})
    row = hf.load_experts(tmp_path, "mlp", CONFIG)["down_proj"].dequantize()[0, 0]
    assert (row == -1).nonzero().max() == last_of_first and (row[last_of_first + 1 :] == -2).all()


def test_one_scale_a_matrix_biases_and_a_projection_that_is_not_quantised(tmp_path):
    def matrix(rows, columns):
        weight, bias = torch.ones(rows, columns), {"bias": torch.arange(rows).float()}
        packed = {"weight": weight.to(E4M3), "weight_scale": torch.tensor(3.0)}
        return bias | ({"weight": weight} if rows == D else packed)

    save(tmp_path, ones(matrix))
    found = hf.load_experts(tmp_path, "mlp", MoEConfig(D, F, E, 1, linear_bias=True))
    assert (found["gate_up_proj"].dequantize() == 3).all()
    assert found["down_proj"].equal(torch.ones(E, D, F))
    assert found["gate_up_bias"].equal(torch.arange(F).float().repeat(E, 2))


def test_gpt_oss_computes_what_transformers_does_with_the_same_files(tmp_path):
    from tests.tiny_models import tiny, transformers

    tiny("gpt_oss", intermediate_size=32, num_hidden_layers=1).save_pretrained(tmp_path)  # square
    tensors, prefix = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp"
    for key in (f"{prefix}.experts.gate_up_proj", f"{prefix}.experts.down_proj"):
        packed = quantize(tensors.pop(key).mT, "mxfp4")
        tensors[f"{key}_blocks"] = packed.codes.unflatten(-1, (-1, 16)).contiguous()
        tensors[f"{key}_scales"] = packed.scales.view(torch.uint8)
    save_file({k: v.clone() for k, v in tensors.items()}, tmp_path / "model.safetensors")
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=torch.float32
    )
    inputs = (torch.randn(5, 32), torch.rand(5, 8).argsort()[:, :3], torch.rand(5, 3))
    experts = hf.load_experts(tmp_path, prefix)
    activation = Activation("swiglu", limit=7.0, alpha=1.702, up_offset=1.0)
    found = apply_experts(*inputs, **experts, activation=activation)
    assert isinstance(experts["down_proj"], Quantized)
    block = model.float().get_submodule(prefix)
    assert relative_error(found, block.experts(*inputs)) < 1e-5
    for ours in (hf.load_layer(tmp_path, prefix), hf.load_model(tmp_path).get_submodule(prefix)):
        assert relative_error(ours(inputs[0][None])[0], block(inputs[0][None])[0]) < 1e-5


def without(*ends):
    return lambda tensors: {key: value for key, value in tensors.items() if not key.endswith(ends)}


def with_key(key, value=ONE):
    return lambda tensors: tensors | {f"experts.1.up_proj.{key}": value}


GROUPS = {name: {"weights": {"group_size": size}} for name, size in (("a", 32), ("b", 64))}


@pytest.mark.parametrize(
    ("layout", "change", "settings", "error", "message"),
    [
        ("DeepSeek-V3", without("1.up_proj.weight_scale_inv"), None, ValueError, "1.up.*missing"),
        ("DeepSeek-V3", without("weight_scale_inv"), None, ValueError, "scale_inv.* missing"),
        ("DeepSeek-V3", None, {"weight_block_size": [64, 64]}, ValueError, r"shape \[3, 3\]"),
        ("ModelOpt", without("weight_scale_2"), None, ValueError, "weight_scale_2.* missing"),
        ("ModelOpt", with_key("pre_quant_scale"), None, ValueError, "no place .*pre_quant_scale"),
        ("int4", with_key("weight_zero_point"), None, ValueError, "no place .*weight_zero_point"),
        ("int4", with_key("weight_scale", torch.ones(F, 5)), None, ValueError, "be stored as"),
        ("int4", None, {"config_groups": GROUPS}, ValueError, "must agree on group_size"),
        ("DeepSeek-V3", None, {"weight_block_size": 128}, TypeError, "a list of two sizes"),
        ("int4", None, {"quant_method": "awq"}, ValueError, "quant_method must be .* got 'awq'"),
    ],
)
def test_no_scale_is_dropped_or_guessed(layout, change, settings, error, message, tmp_path):
    write(tmp_path, layout, change, settings)
    with pytest.raises(error, match=message):
        hf.load_experts(tmp_path, "mlp", CONFIG)


@pytest.mark.parametrize("layout", ["DeepSeek-V3", "FP8 rows", "ModelOpt"])
def test_quantised_stacks(layout, tmp_path):
    (format, spell), tensors, expected = LAYOUTS[layout], {}, {}
    for name, shape in (("gate_up_proj", (E, 2 * F, D)), ("down_proj", (E, D, F))):
        weight = quantize(torch.randn(shape) * torch.rand(E, 1, 1), format)
        second = None if weight.row_scales is None else weight.row_scales[:, 0]
        parts = spell(weight.codes, weight.scales, second)
        parts.pop("input_scale", None)
        tensors |= {f"experts.{name}{key.removeprefix('weight')}": v for key, v in parts.items()}
        expected[name] = weight.dequantize()
    save(tmp_path, tensors)
    found = hf.load_experts(tmp_path, "mlp", CONFIG, scheme="fused")
    assert all(found[name].dequantize().equal(expected[name]) for name in expected)


def spoil(key, value):
    """Overwrite one element, by its bytes if it is an 8-bit float."""

    def change(tensors):
        tensor = tensors[key].clone()
        (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).view(-1)[-1] = value
        return tensors | {key: tensor}

    return change


@pytest.mark.parametrize(
    ("layout", "key", "value"),
    [
        *[("ModelOpt", "weight_scale_2", value) for value in (0, -1, torch.nan, torch.inf)],
        *[("NVFP4", "weight_global_scale", value) for value in (0, torch.nan, torch.inf)],
        ("ModelOpt", "weight_scale", 0x7F),
        ("DeepSeek-V3", "weight", 0x7F),
        ("FP8 rows", "weight", 0xFF),
        ("DeepSeek-V3", "weight_scale_inv", torch.nan),
        ("FP8 rows", "weight_scale", torch.inf),
        ("MXFP4", "weight_scale", 0xFF),
        ("DeepSeek-V4", "scale", 0xFF),
        ("int4", "weight_scale", torch.nan),
    ],
)
def test_a_scale_or_code_that_is_no_number_is_refused_by_name(layout, key, value, tmp_path):
    matrix = "w3" if layout == "DeepSeek-V4" else "up_proj"
    write(tmp_path, layout, spoil(f"experts.1.{matrix}.{key}", value))
    with pytest.raises(ValueError, match=rf"mlp\.experts\.1\.{matrix}\.{key} must be .*finite"):
        hf.load_experts(tmp_path, "mlp", CONFIG)


@pytest.mark.parametrize(("layout", "key"), [("ModelOpt", "scale_2"), ("NVFP4", "global_scale")])
def test_one_missing_global_scale_is_named(layout, key, tmp_path):
    write(tmp_path, layout, without(f"1.up_proj.weight_{key}"))
    with pytest.raises(ValueError, match=rf"experts\.1\.up_proj\.weight_{key}'.* is missing"):
        hf.load_experts(tmp_path, "mlp", CONFIG)


@pytest.mark.parametrize(
    ("layout", "algorithm", "reshape"),
    [
        ("FP8 rows", "FP8_PER_CHANNEL_PER_TOKEN", lambda scales: scales[:, 0]),
        ("FP8 blocks", "FP8_PB_WO", lambda scales: scales[:, None, :, None]),
    ],
)
def test_the_shapes_of_modelopts_fp8_scales(layout, algorithm, reshape, tmp_path):
    def change(tensors):
        return {k: reshape(v) if k.endswith("weight_scale") else v for k, v in tensors.items()}

    expected = write(
        tmp_path, layout, change, {"quant_method": "modelopt", "quant_algo": algorithm}
    )
    found = hf.load_experts(tmp_path, "mlp", CONFIG)
    assert all(found[name].dequantize().equal(expected[name]) for name in expected)


def test_a_quantised_weight_must_be_a_matrix(tmp_path):
    write(tmp_path, "FP8 rows", with_key("weight", ONE.to(E4M3)))
    with pytest.raises(ValueError, match=r"up_proj\.weight must be a matrix"):
        hf.load_experts(tmp_path, "mlp", CONFIG)


def test_four_bit_codes_cannot_be_transposed(tmp_path):
    weight = quantize(torch.randn(E, D, 2 * F), "mxfp4")
    save(
        tmp_path,
        {"experts.gate_up_proj": weight.codes, "experts.gate_up_proj_scale": weight.scales},
    )
    with pytest.raises(ValueError, match=r"must be stored as \[E, out, in\] in mxfp4"):
        hf.load_experts(tmp_path, "mlp", CONFIG, scheme="fused_transposed")
