import copy
import math
from dataclasses import fields, replace

import pytest
import torch
import torch.nn.functional as F

from moe_ref import BalanceConfig, MoEConfig, RouterConfig
from moe_ref.model import KVCache, ModelConfig, Transformer
from moe_ref.routing.hashing import random_table

V, D, E, K = 37, 32, 8, 2
MOE = MoEConfig(
    D,
    16,
    E,
    K,
    shared_expert_size=8,
    router=RouterConfig(score="sigmoid", selection_bias=True, num_groups=2),
    balance=BalanceConfig(aux_loss=0.1, seq_aux_loss=0.2, z_loss=0.01),
)
# One layer of each kind: dense, hash, learned and multi-token prediction.
CONFIG = ModelConfig(
    V, 3, 2, MOE, 1, num_hash_layers=1, hash_vocab_size=40, multi_token_prediction=True
)
TABLE = random_table(40, E, K)
STAGED = replace(CONFIG, multi_token_prediction=False, pipeline_split=(2, 1))


def build(config=CONFIG, dtype=torch.float64, device=None, **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        model = Transformer(config, dtype=dtype, **options)
    model.layers["1"].mlp.router.hash_table = TABLE.clone()
    return model.to(device)


def loss_of(out):
    return out.logits.sin().mean() + out.mtp_logits.cos().mean() + out.aux_loss


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters() if p.requires_grad}


def fields_of(routing):
    return {field.name: getattr(routing, field.name) for field in fields(routing)}


def assert_runs_like(model, plain, batches):
    """All the forwards come before any backward, so ids kept on a module would be stale."""
    results = []
    for run in (model, plain):
        outs = [run(*batch) for batch in batches]
        sum(map(loss_of, outs)).backward()
        results.append(
            [vars(out) | {"routings": list(map(fields_of, out.routings))} for out in outs]
        )
    torch.testing.assert_close(*results)
    torch.testing.assert_close(list(gradients(model).values()), list(gradients(plain).values()))


def test_dense_model_equals_llama():
    transformers = pytest.importorskip("transformers")
    model = Transformer(ModelConfig(V, 2, 2, MOE, num_dense_layers=2))
    weights = {"model.embed_tokens": model.embedding.weight, "lm_head": model.head.weight}
    weights["model.norm"] = model.norm.weight.data.normal_()
    for index, layer in model.layers.items():
        q, k, v = layer.attention.qkv_proj.weight.chunk(3)
        gate, up = layer.mlp.in_proj.weight.chunk(2)
        for name, weight in {
            "input_layernorm": layer.attention_norm.weight.data.normal_(),
            "post_attention_layernorm": layer.mlp_norm.weight.data.normal_(),
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": layer.attention.out_proj.weight,
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": layer.mlp.out_proj.weight,
        }.items():
            weights[f"model.layers.{index}.{name}"] = weight
    sizes = {"vocab_size": V, "hidden_size": D, "intermediate_size": K * 16 + 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    llama = transformers.LlamaForCausalLM(config)
    llama.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    ids = torch.randint(V, (2, 9))
    out = model(ids)
    torch.testing.assert_close(out.logits, llama(ids).logits)
    assert out.loads.shape == (0, E) and out.aux_loss == 0
    model.update_bias(out.loads)


def test_each_layer_is_of_its_kind_and_reports_its_own_result():
    model, ids, seen = build(), torch.randint(V, (2, 6)), []
    for layer in model.moe_layers():
        layer.register_forward_hook(lambda _, args, out: seen.append(out))
    out = model(ids)
    assert [key for key in model.state_dict() if "hash" in key or "selection" in key] == [
        "layers.1.mlp.router.hash_table",
        "layers.2.mlp.router.selection_bias",
        "mtp_layer.mlp.router.selection_bias",
    ]
    assert torch.equal(out.routings[0].expert_ids, TABLE[ids.flatten()])
    assert out.loads.tolist() == [moe.load.tolist() for moe in seen]
    assert out.loads.sum(dim=1).tolist() == [12 * K, 12 * K, 10 * K]
    assert out.aux_loss == sum(moe.aux_loss for moe in seen)
    z_only = 0.01 * out.routings[0].logits.logsumexp(-1).square().mean()
    torch.testing.assert_close(seen[0].aux_loss, z_only)


def test_multi_token_prediction_does_not_hash_when_every_other_layer_does():
    model = Transformer(replace(CONFIG, num_dense_layers=0, num_hash_layers=3))
    hashed = [layer.router.hash_table is not None for layer in model.moe_layers()]
    assert hashed == [True, True, True, False]


def test_no_prediction_sees_its_target():
    model, ids = build(), torch.randint(V - 1, (1, 8))
    changed = ids.clone()
    changed[0, 5] += 1
    a, b = model(ids), model(changed)
    moved = ((a.logits - b.logits).abs().amax(-1) > 1e-9)[0].tolist()
    mtp_moved = ((a.mtp_logits - b.mtp_logits).abs().amax(-1) > 1e-9)[0].tolist()
    assert moved == [False] * 5 + [True] * 3
    assert mtp_moved == [False] * 4 + [True] * 3  # position 4 is told token 5, and predicts 6


def test_update_bias_over_a_mixed_model():
    model = build()
    loads = model(torch.randint(V, (2, 9))).loads
    model.update_bias(loads)
    for layer, load in zip(model.moe_layers()[1:], loads[1:].float(), strict=True):
        torch.testing.assert_close(layer.router.selection_bias, 1e-3 * (load.mean() - load).sign())
    assert torch.equal(model.moe_layers()[0].router.hash_table, TABLE)


@pytest.mark.parametrize("padding", [(3, 0), (0, 3)])
def test_padding_changes_nothing(padding):
    padded_model, model, ids = build(), build(), torch.randint(V, (2, 5))
    padded_ids = F.pad(ids, padding, value=-100)
    padded, alone = padded_model(padded_ids, padded_ids >= 0), model(ids)
    logits, mtp_logits = padded.logits[:, padding[0] :], padded.mtp_logits[:, padding[0] :]
    padded = replace(padded, logits=logits[:, :5], mtp_logits=mtp_logits[:, :4])
    for name in ("logits", "mtp_logits", "aux_loss", "loads"):
        torch.testing.assert_close(getattr(padded, name), getattr(alone, name))
    (loss_of(padded) + loss_of(alone)).backward()
    torch.testing.assert_close(gradients(padded_model), gradients(model))


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (2, 1)])
def test_empty_and_single_token_batches(shape):
    out = build()(torch.zeros(shape, dtype=torch.uint8))
    assert out.logits.shape == (*shape, V) and out.loads[0].sum() == K * math.prod(shape)


@pytest.mark.parametrize("frozen_embedding", [False, True])
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("recompute", ["moe", "full"])
def test_recompute_equals_the_plain_run(recompute, use_reentrant, frozen_embedding):
    model, plain = build(recompute=recompute, use_reentrant=use_reentrant), build()
    for each in (model, plain):
        each.embedding.requires_grad_(not frozen_embedding)
    calls = {"attention": 0, "experts": 0}
    for name, module in zip(
        calls, (model.layers["1"].attention, model.layers["1"].mlp.experts), strict=True
    ):
        module.register_forward_pre_hook(lambda *_, n=name: calls.update({n: calls[n] + 1}))
    first, second = torch.randint(V, (2, 2, 6))
    assert_runs_like(model, plain, [(first,), (second, second % 4 > 0)])
    assert calls == {"attention": 4 if recompute == "full" else 2, "experts": 4}


@pytest.mark.parametrize("recompute", ["none", "moe", "full"])
def test_one_compiled_graph_serves_new_token_ids(recompute, device):
    torch.compiler.reset()
    model = build(dtype=torch.float32, device=device, recompute=recompute)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    first, second = torch.randint(V, (2, 2, 6), device=device)
    compiled(first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_runs_like(compiled, build(dtype=torch.float32, device=device), [(first,), (second,)])


@pytest.mark.gpu
def test_inductor_equals_the_plain_run(device):
    torch.compiler.reset()
    config = replace(CONFIG, num_layers=2)
    model, plain = (build(config, torch.float32, device) for _ in range(2))
    batches = [(ids,) for ids in torch.randint(V, (2, 2, 6), device=device)]
    assert_runs_like(torch.compile(model, fullgraph=True), plain, batches)


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["whole layer", "moe alone"])
def test_cuda_graph_replays_with_new_token_ids(part, device):
    plain = build(dtype=torch.float32, device=device).layers["1"]
    plain = plain if part == "whole layer" else plain.mlp

    def new_inputs(ids):
        return torch.randn(2, 6, D, device=device, requires_grad=True), ids.to(device)

    graphed = torch.cuda.make_graphed_callables(
        copy.deepcopy(plain), new_inputs(torch.arange(12).view(2, 6))
    )
    for ids in (torch.randint(V, (2, 6)), torch.full((2, 6), 5)):  # the second is collapsed
        x, ids = new_inputs(ids)
        results = []
        for module in (graphed, plain):
            y, moe = (out := module(x, ids))[0], out[1] if part == "whole layer" else out
            assert torch.equal(moe.routing.expert_ids.cpu(), TABLE[ids.flatten().cpu()])
            grads = torch.autograd.grad(y.sin().sum() + moe.aux_loss, (x, *module.parameters()))
            results.append((y, moe.aux_loss, moe.load, grads))
        torch.testing.assert_close(*results)


def test_cached_pieces_equal_one_pass():
    model, ids, cache = build(), torch.randint(V, (2, 9)), KVCache()
    pieces = [model(piece, cache=cache) for piece in ids.split([4, 1, 3, 1], dim=1)]
    torch.testing.assert_close(torch.cat([out.logits for out in pieces], 1), model(ids).logits)
    assert pieces[0].mtp_logits is None
    with pytest.raises(TypeError, match="cache must be of type KVCache, got True"):
        model(ids, cache=True)


@pytest.mark.finding
def test_greedy_generation_equals_rerunning_each_unpadded_text(device):
    model = build(device=device, recompute="full")
    prompts = torch.tensor([[-1, -1, 3, 4], [5, 6, 7, 8]], device=device)
    generated = model.generate(prompts, 5, temperature=0, token_mask=prompts >= 0)
    for prompt, found in zip(prompts, generated, strict=True):
        text = prompt[prompt >= 0][None]
        for _ in range(5):
            text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], dim=1)
        assert found[found >= 0].tolist() == text[0].tolist()


@pytest.mark.finding
def test_sampling_follows_the_temperature_and_the_generator():
    model, prompts = build(), torch.full((4000, 1), 3)
    first, second = (
        model.generate(prompts, 1, temperature=0.3, generator=torch.Generator().manual_seed(1))
        for _ in range(2)
    )
    assert torch.equal(first, second)
    expected = (model(prompts[:1]).logits[0, 0] / 0.3).softmax(-1)
    found = first[:, 1].bincount(minlength=V).double() / 4000
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)  # 4 standard errors or more


def test_stages_share_out_the_whole_model():
    whole, ids = build(STAGED), torch.randint(V, (2, 6))
    weights, stages = whole.state_dict(), [Transformer(STAGED, stage=i).double() for i in (0, 1)]
    for stage in stages:
        stage.load_state_dict({name: weights.pop(name) for name in stage.state_dict()})
    first = stages[0](ids)
    last, expected = stages[1](first.hidden), whole(ids)
    assert not weights and first.logits is None
    assert torch.equal(last.logits, expected.logits)
    assert torch.equal(first.aux_loss + last.aux_loss, expected.aux_loss)


def reuse_cache_for_another_batch():
    model, cache = build(), KVCache()
    model(IDS, cache=cache)
    model(IDS[:1], cache=cache)


IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Transformer(MOE), TypeError, "config must be of type ModelConfig"),
        (lambda: build(recompute="all"), ValueError, "recompute must be one of"),
        (lambda: build(use_reentrant=True), ValueError, "use_reentrant=True needs recompute="),
        (lambda: build(STAGED, stage=2), ValueError, r"below 2 with pipeline_split=\(2, 1\)"),
        (lambda: build()(IDS.float()), TypeError, "inputs must have dtype"),
        (lambda: build()(IDS[0]), ValueError, r"inputs must have shape \[B, S\], got \[3\]"),
        (lambda: build()(IDS + 32), ValueError, r"token_ids must lie in 0\.\.36 .* got 38"),
        (lambda: build()(IDS, IDS.T > 0), ValueError, r"token_mask must have shape \[2, 3\]"),
        (lambda: Transformer(STAGED, stage=1)(IDS), TypeError, "inputs must have dtype"),
        (lambda: build(recompute="full")(IDS, cache=KVCache()), ValueError, "cache twice"),
        (reuse_cache_for_another_batch, ValueError, "holds a batch of 2, got a batch of 1"),
        (lambda: build().update_bias(IDS), ValueError, r"loads must have shape \[3, 8\]"),
        (lambda: build().generate(IDS[:, :0], 1), ValueError, "at least 1 token"),
        (lambda: build().generate(IDS, 1, temperature=-1), ValueError, "temperature must be"),
        (lambda: build().generate(IDS, 1, token_mask=IDS < 6), ValueError, "on the left"),
        (lambda: build(STAGED, stage=0).generate(IDS, 1), ValueError, "needs the whole model"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
