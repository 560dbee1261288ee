"""Loading one layer from the files that transformers writes."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_ref import MoEConfig, MoELayer, apply_experts, hf
from moe_ref.hf.checkpoint.source import Source
from tests.tiny_models import FAMILIES, assert_near, blocks, randomise, tiny, tokens, transformers

PREFIXES = {"mixtral": "block_sparse_moe", "granitemoe": "block_sparse_moe", "deepseek_v4": "ffn"}
SQUARE = MoEConfig(hidden_size=8, expert_size=4, num_experts=3, top_k=2)  # 2F == D


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_own_sharded_files(family, tmp_path):
    model, x, ids = tiny(family), torch.randn(1, 9, 32), tokens(1, 9)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    keys = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    for name, block in blocks(model).items():
        prefix = f"layers.{name.split('.')[2]}.{PREFIXES.get(family, 'mlp')}"
        prefix = prefix if any(key.startswith(prefix) for key in keys) else f"model.{prefix}"
        theirs = block(x, ids) if family == "deepseek_v4" else block(x)
        layer = hf.load_layer(tmp_path, prefix)
        assert_near(layer(x, token_ids=ids).output, theirs[0] if family == "gpt_oss" else theirs)
        assert all(p.requires_grad and p.is_contiguous() for p in layer.parameters())


def test_fused_keys_as_in_memory(tmp_path):
    model, x = tiny("qwen3_moe", moe_intermediate_size=16), torch.randn(1, 5, 32)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    layer = hf.load_layer(tmp_path, "model.layers.1.mlp", dtype=torch.float64)
    assert_near(layer(x.double()).output, model.model.layers[1].mlp(x))


def test_dbrx(tmp_path):
    from transformers.models.dbrx.modeling_dbrx import DbrxExpertGLU

    sizes = {"hidden_size": 8, "ffn_hidden_size": 4, "moe_num_experts": 3}
    glu = randomise(DbrxExpertGLU(transformers.PreTrainedConfig(**sizes, ffn_act_fn={})))
    path, x = tmp_path / "dbrx.safetensors", torch.randn(5, 8)
    state = {f"ffn.experts.mlp.{key}": value for key, value in glu.state_dict().items()}
    save_file(state | {"ffn.router.layer.weight": torch.randn(3, 8)}, path)
    layer = hf.load_layer(path, "ffn", SQUARE)
    theirs = glu(x, *(weight.view(3, 4, 8)[2] for weight in (glu.w1, glu.v1, glu.w2)))
    assert_near(layer.experts(x, torch.full((5, 1), 2), torch.ones(5, 1)), theirs)
    with pytest.raises(ValueError, match="without biases"):
        hf.load_layer(path, "ffn", replace(SQUARE, linear_bias=True))


def test_fused_keys_need_their_layout_declared(tmp_path):
    first, down, path = torch.randn(3, 8, 8), torch.randn(3, 4, 8), tmp_path / "w.safetensors"
    save_file({"m.experts.gate_up_proj": first, "m.experts.down_proj": down}, path)
    with pytest.raises(ValueError, match="which these keys do not reveal"):
        hf.load_experts(path, "m", SQUARE)
    state, x = hf.load_experts(path, "m", SQUARE, scheme="fused_transposed"), torch.randn(2, 8)
    gate, up = (x @ first[1]).chunk(2, dim=-1)
    ours = apply_experts(x, torch.ones(2, 1).long(), torch.ones(2, 1), **state)
    assert_near(ours, (torch.nn.functional.silu(gate) * up) @ down[1])


def test_ungated_biased_experts_of_another_dtype_leave_nothing_random(tmp_path):
    config, state = replace(SQUARE, activation="relu2", linear_bias=True), {}
    for expert in range(3):  # expert e is filled with e
        for name, shape in (("up_proj", (4, 8)), ("down_proj", (8, 4))):
            state[f"m.experts.{expert}.{name}.weight"] = torch.full(shape, expert).bfloat16()
            state[f"m.experts.{expert}.{name}.bias"] = torch.full(shape[:1], expert).bfloat16()
    save_file(state | {"m.router.anything": torch.zeros(1)}, tmp_path / "w.safetensors")
    experts = MoELayer(config).experts
    experts.load_state_dict(hf.load_experts(tmp_path, "m", config))
    assert all((p[e] == e).all() for p in experts.parameters() for e in range(3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"experts.5.up_proj.weight": None}, r"experts\.5\.up_proj\.weight' is missing"),
        ({"gate.weight": None}, r"gate\.weight' or .* is missing"),
        ({"experts.8.up_proj.weight": torch.zeros(24, 32)}, r"no place for .*experts\.8"),
        ({"experts.0.up_proj.weight_scale": torch.ones(1)}, "no place for .*weight_scale"),
        ({"experts.2.down_proj.weight": torch.zeros(24, 32)}, r"must have shape \[32, 24\]"),
        (
            {"experts.0.up_proj.weight": torch.zeros(24, 32).to(torch.int8)},
            "weight_scale_inv.* is missing",
        ),
    ],
)
def test_a_missing_unknown_or_misshapen_key_raises(change, message, tmp_path):
    tiny("olmoe", num_hidden_layers=1).save_pretrained(tmp_path)
    state = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    state |= {f"model.layers.0.mlp.{key}": value for key, value in change.items()}
    save_file({k: v for k, v in state.items() if v is not None}, tmp_path / "model.safetensors")
    for load in (hf.load_layer,) if "gate.weight" in change else (hf.load_layer, hf.load_experts):
        with pytest.raises((ValueError, TypeError), match=message):
            load(tmp_path, "model.layers.0.mlp")


def test_other_refusals(tmp_path):
    with pytest.raises(ValueError, match="pickled weights are not read"):
        hf.load_layer(tmp_path, "m")
    path = tmp_path / "model.safetensors"
    save_file({"a.mlp.experts.0.w2.weight": torch.zeros(1)}, path)
    with pytest.raises(ValueError, match=r"such as \['a.mlp'\], got 'b'"):
        hf.load_layer(tmp_path, "b")
    with pytest.raises(ValueError, match="config must be an MoEConfig, got None"):
        hf.load_layer(tmp_path, "a.mlp")
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        hf.load_layer(tmp_path, "a.mlp")


@pytest.mark.parametrize("case", ["old shards", "old index", "named in the config"])
def test_the_file_that_transformers_would_load(case, tmp_path):
    old, new = (tiny("olmoe", seed, num_hidden_layers=1) for seed in (0, 1))
    old.save_pretrained(tmp_path, max_shard_size="40KB")
    new.save_pretrained(tmp_path / "new")
    name = "mine.safetensors" if case == "named in the config" else "model.safetensors"
    (tmp_path / "new/model.safetensors").rename(tmp_path / name)
    if case == "old index":
        for shard in tmp_path.glob("model-*"):
            shard.unlink()
    if case == "named in the config":
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].mlp
    ours = hf.load_experts(tmp_path, "model.layers.0.mlp")["down_proj"]
    assert torch.equal(ours, theirs.experts.down_proj)
    assert torch.equal(ours, new.model.layers[0].mlp.experts.down_proj)


def test_files_that_disagree_or_are_missing_are_named(tmp_path):
    key = "m.experts.0.w2.weight"
    for name, value in [("a", 0.0), ("b", 1.0)]:
        save_file({key: torch.tensor(value)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match=r"one value in .*a.safetensors and another in .*b.safe"):
        hf.load_layer(tmp_path, "m", SQUARE)
    index = {"weight_map": {key: "c.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(FileNotFoundError, match=r"c\.safetensors, which is missing"):
        hf.load_layer(tmp_path, "m", SQUARE)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "a.bin"])
def test_an_index_may_name_only_safetensors_files_in_its_folder(name, tmp_path):
    tiny("olmoe", num_hidden_layers=1).save_pretrained(folder := tmp_path / "model")
    keys = load_file((folder / "model.safetensors").rename(tmp_path / "outside.safetensors"))
    index = {"weight_map": dict.fromkeys(keys, name.format(tmp_path))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for load in (hf.load_model, lambda path: hf.load_layer(path, "model.layers.0.mlp")):
        with pytest.raises(ValueError, match="must be safetensors files in the model's folder"):
            load(folder)


def test_a_layer_does_not_change_when_its_file_is_overwritten(tmp_path):
    (model := tiny("granitemoe", num_hidden_layers=1)).save_pretrained(tmp_path)
    layer, x = hf.load_layer(tmp_path, "model.layers.0.block_sparse_moe"), torch.randn(1, 5, 32)
    with (path := tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_near(layer(x).output, model.model.layers[0].block_sparse_moe(x))


def test_a_tensor_that_was_taken_is_gone():
    source = Source(["stored"], lambda _: torch.ones(2), "m.")
    assert torch.equal(source.peek("stored"), source.take((2,), "stored"))
    with pytest.raises(ValueError, match=r"the key 'm\.stored' is missing"):
        source.peek("stored")
