"""from_block and convert, against transformers' own eager blocks."""

import copy
import inspect
import pickle
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from moe_ref import BalanceConfig, MoEConfig, MoELayer, RouterConfig, hf
from tests.tiny_models import FAMILIES, assert_near, blocks, footprint, tiny, tokens, transformers

every_family = pytest.mark.parametrize("family", FAMILIES)


def gradients_as_state(model):
    """Gradients under the keys of the state dict, whatever the parameters are called."""
    holder = copy.deepcopy(model)
    for target, source in zip(holder.parameters(), model.parameters(), strict=True):
        target.data = torch.zeros_like(source) if source.grad is None else source.grad
    return holder.state_dict()


@every_family
def test_a_block_and_its_layer_agree_in_outputs_and_gradients(family):
    model, ids = tiny(family), tokens(2, 9)
    for block in blocks(model).values():
        layer = hf.from_block(block, model.config)
        x, upstream = torch.randn(2, 9, 32, requires_grad=True), torch.randn(2, 9, 32)
        theirs = block(x, ids) if family == "deepseek_v4" else block(x)
        theirs = theirs[0] if family == "gpt_oss" else theirs
        (expected,) = torch.autograd.grad(theirs, x, upstream)
        ours = layer(x, token_ids=ids).output
        ours.backward(upstream)
        assert_near(ours, theirs)
        assert_near(x.grad, expected)
        assert all(p.grad is None for p in block.parameters())  # the layer has its own copy


@every_family
@pytest.mark.finding
def test_a_converted_model_trains_and_generates_like_the_original(family):
    stock, ids = tiny(family).train(), tokens(2, 9)
    ours = hf.convert(copy.deepcopy(stock))
    assert all(isinstance(block.moe, MoELayer) for block in blocks(ours).values())
    theirs, mine = (m(ids, labels=ids) for m in (stock, ours))
    assert_near(mine.logits, theirs.logits)
    (theirs.loss + mine.loss).backward()
    expected, actual = gradients_as_state(stock), gradients_as_state(ours)
    assert actual.keys() == expected.keys()
    for key in expected:
        if key.split(".")[3:4] in (["mlp"], ["block_sparse_moe"]) or "embed" in key:
            assert_near(actual[key].float(), expected[key].float())
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(ours.eval().generate(ids, **options), stock.eval().generate(ids, **options))


@every_family
@pytest.mark.parametrize("captured_before", [False, True])
def test_router_logits_are_captured_as_before(family, captured_before):
    stock, ours, ids = tiny(family), tiny(family), tokens(2, 5)
    if "router_logits" not in stock._can_record_outputs:
        pytest.skip("this release of transformers captures none for the family")
    if captured_before:  # transformers installs its hooks once, on first use
        ours(ids, output_router_logits=True)
    theirs, mine = (m(ids, output_router_logits=True) for m in (stock, hf.convert(ours)))
    assert len(mine.router_logits) == len(theirs.router_logits) > 0
    assert_near(torch.stack(mine.router_logits), torch.stack(theirs.router_logits))
    assert mine.router_logits[0].requires_grad
    if theirs.get("aux_loss") is not None:
        assert_near(mine.aux_loss, theirs.aux_loss)


@every_family
def test_stock_transformers_loads_what_a_converted_model_saves(family, tmp_path):
    model, ids = hf.convert(tiny(family)), tokens(2, 9)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "ours")
    tiny(family).save_pretrained(tmp_path / "stock")
    ours, stock = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock"))
    assert ours.keys() == stock.keys()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_near(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v4", "gpt_oss"])
def test_a_converted_model_loads_stock_keys_whole_or_in_shards(family):
    state = tiny(family, seed=1).state_dict()
    whole, sharded = hf.convert(tiny(family)), hf.convert(tiny(family))
    whole.load_state_dict(state)
    for part in (0, 1):
        shard = dict(list(state.items())[part::2])
        result = sharded.load_state_dict(shard, strict=False)
        assert set(result.missing_keys) == state.keys() - shard.keys()
    for model in (whole, sharded):
        torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"Unexpected.*mlp\.extra"):
        whole.load_state_dict(state | {"model.layers.0.mlp.extra": torch.zeros(1)})


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_convert_keeps_dtype_mode_and_frozen_weights(family):
    model = tiny(family).bfloat16()
    block = next(iter(blocks(model).values()))
    block.experts.gate_up_proj.requires_grad_(False)
    with torch.no_grad():
        layer = next(iter(blocks(hf.convert(model)).values())).moe
    frozen = [name for name, p in layer.named_parameters() if not p.requires_grad]
    assert frozen == ["experts.gate_up_proj"]
    assert {p.dtype for p in layer.parameters()} == {torch.bfloat16} and not layer.training
    assert model(tokens(1, 4)).logits.dtype == torch.bfloat16
    if family == "deepseek_v3":
        assert layer.experts.down_proj is block.experts.down_proj  # no second copy
        assert layer.router.selection_bias.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_convert_under_another_default_dtype(dtype):
    model, ids = tiny("glm4_moe"), tokens(1, 5)
    expected = model(ids).logits
    torch.set_default_dtype(dtype)
    try:
        hf.convert(model)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_near(model(ids).logits, expected)


@pytest.mark.parametrize("family", ["qwen2_moe", "glm4_moe", "gpt_oss"])
def test_init_weights_fills_a_model_converted_on_meta_and_leaves_a_loaded_one(family):
    loaded = hf.convert(tiny(family))
    loaded.init_weights()
    torch.testing.assert_close(dict(loaded.state_dict()), dict(tiny(family).state_dict()))
    with torch.device("meta"):
        model = hf.convert(type(loaded)(loaded.config))
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.data.fill_(torch.nan)
    model.init_weights()
    for name, tensor in next(iter(blocks(model).values())).moe.state_dict().items():
        spread = 0 if name.endswith("bias") else model.config.initializer_range
        assert tensor.square().mean().sqrt() == pytest.approx(spread, rel=0.5), name


def test_a_converted_model_can_be_copied():
    model, ids = hf.convert(tiny("qwen2_moe")), tokens(1, 5)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(ids).logits, model(ids).logits)
        assert twin.state_dict().keys() == model.state_dict().keys()


@pytest.mark.finding
def test_mixtrals_jitter_is_kept():
    stock, ids = tiny("mixtral", router_jitter_noise=0.3).train(), tokens(2, 6)
    outputs = []
    for model in (stock, hf.convert(copy.deepcopy(stock))):
        torch.manual_seed(1)
        outputs.append(model(ids).logits)
    assert_near(*outputs)
    assert (stock.eval()(ids).logits - outputs[0]).abs().max() > 1e-2


def test_another_family_with_the_same_keys_takes_our_config():
    block = tiny("olmoe").model.layers[0].mlp
    config = MoEConfig(32, 24, 8, 3, router=RouterConfig(normalize=False))
    x = torch.randn(1, 6, 32)
    assert_near(hf.from_block(block, config)(x).output, block(x))


def test_a_failed_conversion_changes_nothing():
    model = tiny("deepseek_v4", mlp_layer_types=["moe", "hash_moe"])
    model.model.layers[1].mlp.gate.tid2eid.zero_()  # as a model built from a config has it
    with pytest.raises(ValueError, match="distinct experts"):
        hf.convert(model)
    assert not any(isinstance(module, MoELayer) for module in model.modules())


def test_what_cannot_be_converted_says_why():
    with pytest.raises(ValueError, match="found none in Linear"):
        hf.convert(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="unconverted"):
        hf.convert(hf.convert(tiny("mixtral")))
    with pytest.raises(ValueError, match="block must hold"):
        hf.from_block(torch.nn.Linear(1, 1), {})
    with pytest.raises(ValueError, match=r"model_type must be one of.*'phimoe'"):
        hf.convert(tiny("phimoe", num_local_experts=4, num_experts_per_tok=2))
    model = tiny("mixtral")
    model.model.layers[0].mlp.experts.act_fn = torch.nn.Tanh()
    with pytest.raises(ValueError, match="use_backend runs any activation"):
        hf.convert(model)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model, gate: setattr(gate, "top_k", 1),
        lambda model, gate: setattr(model.config, "num_experts_per_tok", 2),
        lambda model, gate: setattr(gate, "routed_scaling_factor", 1.0),
        lambda model, gate: setattr(gate, "topk_group", 4),
        lambda model, gate: setattr(model.config, "norm_topk_prob", False),
    ],
)
def test_a_router_that_disagrees_with_its_config_is_refused(edit):
    model = tiny("glm4_moe")
    edit(model, model.model.layers[1].mlp.gate)
    with pytest.raises(ValueError, match="changed after loading"):
        hf.convert(model)
    assert not any(isinstance(module, MoELayer) for module in model.modules())
    with pytest.raises(ValueError, match="changed after loading"):
        hf.from_block(model.model.layers[1].mlp, model.config)


def test_a_converted_layers_own_losses_are_not_lost_in_silence():
    model, losses = hf.convert(tiny("mixtral")).train(), []
    layer = model.model.layers[0].mlp.moe
    layer.config = replace(layer.config, balance=BalanceConfig(aux_loss=0.1))
    with pytest.raises(ValueError, match="nothing would add"):
        model(tokens(1, 3))
    with pytest.raises(ValueError, match="no losses in its own config"):
        hf.Balancer(model, BalanceConfig())
    layer.register_forward_hook(lambda _, args, out: losses.append(out.aux_loss))
    model(tokens(1, 3))
    assert losses[0] > 0


@every_family
def test_an_error_at_any_point_of_convert_leaves_the_model_as_it_was(family):
    model, ids = tiny(family), tokens(1, 5)
    next(iter(blocks(model).values())).experts.down_proj.requires_grad_(False)

    def state():
        parameters = [(name, id(p), p.requires_grad) for name, p in model.named_parameters()]
        return footprint(model), list(model.modules()), parameters

    def convert_until(model, last_call):
        """Raise at the start of one of the package's calls, counted from the first change."""
        calls = []

        def on_call(frame, event, _):
            code = frame.f_code
            if "moe_ref" in code.co_filename and not code.co_flags & inspect.CO_GENERATOR:
                if calls or code.co_name == "_replace_block":
                    calls.append(code.co_name)
                if len(calls) == last_call:
                    raise (KeyboardInterrupt, torch.OutOfMemoryError)[last_call % 2]("injected")

        tracer = sys.gettrace()
        sys.settrace(on_call)
        try:
            hf.convert(model)
        finally:
            sys.settrace(tracer)
        return len(calls)

    logits, before, count = model(ids).logits, state(), convert_until(tiny(family), -1)
    for last_call in (*range(1, count, count // 10), count - 1, count):
        with pytest.raises((KeyboardInterrupt, RuntimeError), match="injected"):
            convert_until(model, last_call)
        assert state() == before and torch.equal(model(ids).logits, logits)
    assert_near(hf.convert(model)(ids).logits, logits)


@every_family
def test_experts_of_another_dtype_are_refused_by_convert_and_run_on_the_backend(family):
    model = tiny(family).bfloat16()
    list(blocks(model).values())[-1].experts.float()
    with pytest.raises(ValueError, match=r"model's dtype, torch\.bfloat16, got torch\.float32"):
        hf.convert(model)
    assert not any(isinstance(module, MoELayer) for module in model.modules())
    assert hf.use_backend(model)(tokens(1, 4)).logits.dtype == torch.bfloat16
