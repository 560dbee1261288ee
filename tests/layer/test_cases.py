"""Inputs of the kinds that have broken other MoE libraries, through the whole layer."""

import copy
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from moe_ref import BalanceConfig, MoELayer, RouterConfig, checkpoint
from moe_ref.routing import balance_loss
from tests.layer.harness import (
    D,
    E,
    K,
    check_against_oracle,
    make_layer,
    step,
    tokens_for,
    tokens_with_logits,
)

LOSSES = BalanceConfig(aux_loss=0.3, seq_aux_loss=0.5, z_loss=0.07)
BIASED = RouterConfig("sigmoid", selection_bias=True)
FULL = {"shared_expert_size": 12, "capacity_factor": 1.0, "router": BIASED, "balance": LOSSES}


# The forward pass is right, but a gradient or its scale is wrong.


@pytest.mark.parametrize("sizes", [[8, 8, 8, 8], [6, 2]])
def test_accumulated_microbatches_give_the_gradients_of_one_batch(sizes, backend, device):
    layer = make_layer(backend, device, balance=BalanceConfig(aux_loss=1.0))
    x, parameters = tokens_for(layer, sum(sizes)), list(layer.parameters())
    whole = layer(x)
    expected = torch.autograd.grad(whole.output.square().mean() + whole.aux_loss, parameters)

    parts = [layer(part) for part in x.split(sizes)]
    load = sum(part.load for part in parts)
    for part, size in zip(parts, sizes, strict=True):
        loss = part.output.square().mean() + balance_loss(part.routing.logits, load)
        (loss * size / len(x)).backward()
    assert load.sum() == len(x) * K
    assert_close([p.grad for p in parameters], expected)


def test_top_1_learns_by_default_and_warns_if_it_is_told_to_normalise(backend, device):
    with pytest.warns(UserWarning, match="router cannot learn"):
        stuck = make_layer(backend, device, top_k=1, router=RouterConfig(normalize=True))
    with warnings.catch_warnings(action="error"):
        learning = make_layer(backend, device, top_k=1)
    x = tokens_for(stuck, 8)
    assert not step(stuck, x)[1]["router.weight"].any()
    assert step(learning, x)[1]["router.weight"].norm() > 0.1


# Rows that nobody owns.


@pytest.fixture
def fresh_memory_holds_nan():
    """In deterministic mode, PyTorch fills what ``torch.empty`` returns with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("fresh_memory_holds_nan")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_empty_and_repeated_slots_read_no_unwritten_memory(dtype, backend, device):
    layer = make_layer(backend, device, dtype, balance=LOSSES)
    # Only [0, 1] has two weights to trade. From one such token, the router's gradient may cancel.
    ids = torch.tensor([[[0, 1], [2, E], [E, E], [1, 1], [E, 3]] * 12], device=device)
    out, grads = check_against_oracle(layer, tokens_for(layer, 1, 60), expert_ids=ids)
    assert not out.output[0, 2].any() and not grads["experts.down_proj"][4:].any()


@pytest.mark.parametrize("bad", [-1, E + 1, 2**32])
def test_an_id_out_of_range_raises(bad, backend, device):
    layer, ids = make_layer(backend, device), torch.tensor([[0, 1], [2, bad]], device=device)
    with pytest.raises(ValueError, match=f"expert_ids must lie in 0..7, or be 8 .*got {bad}"):
        layer(tokens_for(layer, 2), expert_ids=ids)


def test_unmasked_nan_and_infinity_harm_no_other_token(backend, device):
    layer = make_layer(backend, device)
    x = tokens_for(layer, 4)
    clean = layer(x)
    x[0], x[1], x[2, 0] = torch.nan, -torch.inf, torch.inf
    out = layer(x)
    assert all(len(set(ids) & set(range(E))) == K for ids in out.routing.expert_ids.tolist())
    assert_close(out.output[3], clean.output[3])


def test_nan_gradient_on_padding_reaches_nothing(backend, device):
    layer = make_layer(backend, device, shared_expert_gate=True, **FULL)
    x, mask = tokens_for(layer, 4).requires_grad_(), torch.arange(4, device=device) < 3
    out = layer(x, token_mask=mask).output
    (out / out.norm(dim=1, keepdim=True)).sum().backward()  # 0 / 0 on the padded row
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))


# Empty work.


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (1, 3)], ids=["no batch", "no length", "masked"])
def test_no_real_token_gives_zeros_everywhere(shape, backend, device):
    layer = make_layer(backend, device, **FULL)
    x = tokens_for(layer, *shape) * torch.nan
    mask = torch.zeros(shape, dtype=torch.bool, device=device) if x.numel() else None
    out, grads = step(layer, x, token_mask=mask)
    assert out.output.shape == x.shape
    assert not any(t.any() for t in (out.output, out.aux_loss, out.load, *grads.values()))


def test_idle_experts_are_never_read_and_get_zero_gradients(backend, device):
    layer = make_layer(backend, device, router=BIASED)
    layer.router.selection_bias[2:] = -1000
    layer.experts.gate_up_proj.data[2:], layer.experts.down_proj.data[2:] = torch.nan, torch.inf
    out, grads = check_against_oracle(layer, tokens_for(layer, 1, 8))
    assert out.load.tolist() == [8, 8, 0, 0, 0, 0, 0, 0]
    assert not grads["experts.gate_up_proj"][2:].any() and not grads["experts.down_proj"][2:].any()


# Precision on the routing path.


def loaded_from_bf16(layer):
    twin = MoELayer(layer.config, device="meta")
    twin.load_state_dict({k: v.bfloat16() for k, v in layer.state_dict().items()}, assign=True)
    twin.router.selection_bias.copy_(layer.router.selection_bias)
    return twin


@pytest.mark.parametrize(
    "cast",
    [
        lambda layer: layer.to(torch.bfloat16),
        lambda layer: layer.half().double().float(),
        lambda layer: torch.nn.Sequential(layer).bfloat16()[0],
        loaded_from_bf16,
    ],
)
def test_the_selection_bias_survives_a_cast(cast, device):
    layer = make_layer(num_experts=256, router=BIASED)
    bias = torch.linspace(6.80, 7.05, 256)
    layer.router.selection_bias.copy_(bias)
    assert_close(cast(layer).to(device).router.selection_bias.cpu(), bias, rtol=0, atol=0)


def test_a_thousand_small_updates_add_up_in_a_bf16_layer():
    layer = make_layer(dtype=torch.bfloat16, router=BIASED)
    layer.router.selection_bias.zero_()
    for _ in range(1000):
        layer.update_bias(torch.arange(E))
    assert layer.router.selection_bias.tolist() == pytest.approx([1] * 4 + [-1] * 4, abs=1e-4)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("normalize", [True, False])
def test_extreme_and_tied_logits(score, normalize, backend, device):
    layer = make_layer(backend, device, router=RouterConfig(score, normalize=normalize))
    rows = [[-50.0] * E, [-110.0] * E, [0.0] * E, [-0.0, 0.0] * 4, [1, 1] + [-110] * 6]
    x = tokens_with_logits(layer, torch.tensor([*rows, list(range(18, 26))]))
    out, grads = step(layer, x)
    assert out.routing.expert_ids.tolist() == [[0, 1]] * 5 + [[7, 6]]
    assert not normalize or out.routing.weights[:5].tolist() == [[0.5, 0.5]] * 5
    assert all(grad.isfinite().all() for grad in grads.values())


def test_a_bf16_layer_tells_apart_logits_that_bf16_would_merge(backend, device):
    layer = make_layer(backend, device, torch.bfloat16)
    x = tokens_with_logits(layer, torch.arange(E)[None] / 1024)
    layer.router.weight.data[:, -1], x[:, -1] = 1, 8  # the logits are 8 + e / 1024
    assert layer(x).routing.expert_ids.tolist() == [[7, 6]]


def test_negative_biased_scores_stay_inside_their_group(backend, device):
    router = RouterConfig("sigmoid", normalize=False, selection_bias=True, num_groups=2)
    layer = make_layer(backend, device, router=router)
    layer.router.selection_bias.copy_(torch.tensor([-2.0] * 4 + [-3.0] * 4))
    routing = layer(tokens_with_logits(layer, torch.zeros(1, E))).routing
    assert (routing.expert_ids.tolist(), routing.weights.tolist()) == ([[0, 1]], [[0.5, 0.5]])


# The order of summation.


def test_slots_are_summed_in_fp32_and_rounded_once(backend, device):
    layer = make_layer(backend, device, torch.bfloat16, top_k=E)
    for tensor in layer.state_dict().values():
        tensor.zero_()
    # Every weight is 1/8 and every activation is silu(32) / 4 = 8, so expert e adds down_proj[e].
    layer.experts.gate_up_proj.data[:, :, 0] = torch.tensor([32, 0.25]).repeat_interleave(20)
    layer.experts.down_proj.data[:, 0, 0] = torch.tensor([256, 1, 1, 1, 1, 1, 1, 1])
    x = torch.eye(1, D, device=device).bfloat16()
    assert layer(x).output[0, 0].item() == 264  # adding in bf16 gives 256, or 262 as a tree


def test_the_same_input_gives_the_same_bits(backend, device):
    layer = make_layer(backend, device, torch.bfloat16, **FULL)
    x = tokens_for(layer, 4096 if device.type == "cuda" else 16)
    (first, first_grads), (second, second_grads) = step(layer, x), step(layer, x)
    assert_close((first[:2], first_grads), (second[:2], second_grads), rtol=0, atol=0)


# Statistics that count the wrong tokens.


def test_padding_changes_no_loss_count_drop_or_gradient(backend, device):
    layer = make_layer(backend, device, **FULL | {"capacity_factor": 1.3})  # room for 1 slot, not 3
    x = tokens_for(layer, 3)
    padded = torch.cat([x * torch.nan, x, x * 1e30])
    mask = torch.arange(9, device=device) // 3 == 1
    results = []
    for out in (layer(x), layer(padded, token_mask=mask)):
        grads = torch.autograd.grad(out.output.square().sum() + out.aux_loss, layer.parameters())
        results.append((out.aux_loss, out.load, out.routing.kept.sum(), grads))
    assert_close(*results, rtol=1e-5, atol=1e-4)


def test_forward_mutates_nothing(backend, device):
    layer = make_layer(backend, device, **FULL)
    x = tokens_for(layer, 8)
    before = copy.deepcopy((x, layer.state_dict()))
    trained, _ = step(layer, x, lambda x: checkpoint(layer, x))
    evaluated = layer.eval()(x)
    assert trained.load.sum() == evaluated.load.sum() == 16
    assert_close((x, layer.state_dict()), before, rtol=0, atol=0)


def test_the_balance_loss_is_per_layer_and_counts_the_ids_chosen(backend, device):
    layer = make_layer(backend, device, balance=BalanceConfig(aux_loss=1.0))
    for favourites in torch.eye(E // K).repeat_interleave(K, dim=1):
        x = tokens_with_logits(layer, 50 * favourites.expand(3, E))
        assert layer(x).aux_loss.item() == pytest.approx(E / K)
    forced = torch.tensor([[0, 1]] * 3, device=device)
    assert layer(x, expert_ids=forced).aux_loss.item() == pytest.approx(0)


# Index width.


def test_rows_and_experts_past_two_to_the_31(backend, device, tmp_path):
    size = 2**31 + 4096
    if device.type == "cuda":
        memory = torch.empty(size, dtype=torch.bfloat16, device=device)
    else:  # a sparse file: only the pages that are touched exist
        memory = torch.from_file(str(tmp_path / "memory"), True, size, dtype=torch.bfloat16)
    layer = make_layer(backend, device, torch.bfloat16)
    down = layer.experts.down_proj
    far_apart = memory.as_strided(down.shape, (2**31 // (E - 1) + 1, down.shape[2], 1), 1024)
    down.data = far_apart.copy_(down.detach())
    x = memory.as_strided((1, 3, D), (0, 2**30, 1)).copy_(tokens_for(layer, 1, 3))
    ids = torch.tensor([[[0, E - 1]] * 3], device=device)
    check_against_oracle(layer, x, expert_ids=ids)


# Loading.


def test_loading_another_dtype_overwrites_everything():
    saved, layer = make_layer(**FULL).state_dict(), make_layer(dtype=torch.bfloat16, **FULL)
    for tensor in layer.state_dict().values():
        tensor.fill_(torch.nan)
    layer.load_state_dict(saved)
    for name, tensor in layer.state_dict().items():
        assert torch.equal(tensor, saved[name].to(tensor.dtype))
    with pytest.raises(RuntimeError, match=r"size mismatch for experts\.down_proj"):
        layer.load_state_dict(saved | {"experts.down_proj": saved["experts.down_proj"][1:]})


# The toolchain.


def test_token_counts_and_routings_share_a_few_graphs(backend, device):
    torch.compiler.reset()
    layer, counter = make_layer(backend, device, **FULL), CompileCounterWithBackend("eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for length in (5, 7, 9, 33, 1):
        x, mask = tokens_for(layer, 1, length), torch.arange(length, device=device)[None] != 3
        check_against_oracle(layer, x, compiled, token_mask=mask)
    assert counter.frame_count <= 3  # the first length, any length, and PyTorch's special case 1


def test_compiled_backward_matches_and_a_bad_id_is_empty(backend, device):
    torch.compiler.reset()
    layer = make_layer(backend, device, **FULL)
    # Inductor needs half a minute of C++ compilation on a CPU.
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    ids = torch.tensor([[[0, 1], [2, E], [E, 1]]], device=device)
    bad = torch.tensor([[[0, 1], [2, -1], [99, 1]]], device=device)
    check_against_oracle(
        layer,
        tokens_for(layer, 1, 3),
        lambda x, expert_ids: compiled(x, expert_ids=bad),
        expert_ids=ids,
    )


def test_no_host_sync(backend):
    layer = make_layer(backend, "meta", drop_policy="weight", **FULL)
    mask = torch.empty(2, 5, dtype=torch.bool, device="meta")
    out, grads = step(layer, tokens_for(layer, 2, 5), token_mask=mask)
    assert out.output.shape == grads["x"].shape == (2, 5, D)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["grouped_mm", "triton"])
def test_a_graph_captured_on_even_routing_replays_on_collapsed(backend, device):
    if backend == "grouped_mm" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("grouped_mm reads the group sizes on the host on this GPU")
    layer = make_layer(backend, device, torch.bfloat16, shared_expert_size=12, balance=LOSSES)
    x = tokens_with_logits(layer, torch.randn(32, E)).requires_grad_()

    def run():
        out = layer(x)
        grads = torch.autograd.grad(out.output.sum() + out.aux_loss, (x, *layer.parameters()))
        return out.output.detach(), out.load, grads

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        replayed = run()
    x.data[:, :K] = 9
    graph.replay()
    assert replayed[1].tolist() == [32, 32, 0, 0, 0, 0, 0, 0]
    assert_close(replayed, run())
