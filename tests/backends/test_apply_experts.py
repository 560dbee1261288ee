"""`apply_experts` on every backend, against the per-token fp64 oracle."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_ref import Activation, apply_experts
from moe_ref.backends import choose_backend
from moe_ref.testing import check_backend, compare, oracle_experts, relative_error
from moe_ref.testing.cases import CASES, Case

PARAMETERS = ("x", "weights", "gate_up_proj", "down_proj", "gate_up_bias", "down_bias")


@pytest.fixture(autouse=True)
def _fresh_memory_holds_nan(monkeypatch):
    """Whatever reads memory that nothing wrote now gets NaN, or a wild index."""
    new_empty = torch.Tensor.new_empty

    def poisoned(tensor, *args, **kwargs):
        fresh = new_empty(tensor, *args, **kwargs)
        if fresh.is_floating_point():
            return fresh.fill_(torch.nan)
        return fresh.fill_(min(2**30, torch.iinfo(fresh.dtype).max))

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.mark.parametrize("case", CASES)
def test_awkward_cases_in_bf16(case, backend, device):
    function = partial(apply_experts, backend=backend)
    report = check_backend(function, device=device, dtype=torch.bfloat16, cases=[case])
    assert max(item.error for item in report) <= (6e-3 if backend == "triton" else 1.2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("case", ["no tokens", "biases", "several tiles", "gpt-oss", "gelu"])
def test_other_dtypes(case, dtype, backend, device):
    function = partial(apply_experts, backend=backend)
    assert check_backend(function, device=device, dtype=dtype, cases=[case])


def test_reference_in_fp64(device):
    assert check_backend(apply_experts, device=device, dtype=torch.float64)
    arguments = Case(3, 4, 3, 3, 2, bias=True).build(torch.float64, device)
    ids = arguments.pop("expert_ids")

    def function(*tensors):
        return apply_experts(expert_ids=ids, **dict(zip(arguments, tensors, strict=True)))

    assert torch.autograd.gradcheck(function, [t.requires_grad_() for t in arguments.values()])


@st.composite
def cases(draw):
    num_experts, top_k = draw(st.integers(1, 6)), draw(st.integers(1, 3))
    row = st.tuples(*[st.integers(0, num_experts)] * top_k)  # repeats and empty slots too
    activation = draw(st.sampled_from(["swiglu", "geglu", "relu2", "gelu", "relu"]))
    return Case(
        hidden_size=draw(st.integers(2, 40)),
        expert_size=draw(st.integers(2, 40)),
        num_experts=num_experts,
        ids=tuple(draw(st.lists(row, min_size=1, max_size=8))),
        activation=activation,
        bias=draw(st.booleans()),
        interleaved=Activation(activation).gated and draw(st.booleans()),
        layout=draw(st.sampled_from(["contiguous", "transposed", "strided"])),
        poison=True,
    )


@settings(max_examples=8)
@given(case=cases())
def test_any_shape_stride_and_routing(case, backend, device):
    function = partial(apply_experts, backend=backend)
    report = compare(function, case.build(torch.float32, device), str(case))
    assert not [item for item in report if item.problem]


@pytest.mark.parametrize("trained", PARAMETERS)
def test_each_gradient_alone(trained, backend, device):
    arguments = CASES["biases"].build(torch.float32, device)
    leaf = arguments[trained].requires_grad_()
    (expected,) = torch.autograd.grad(oracle_experts(**arguments).sum(), leaf)
    # sum() sends back a gradient whose strides are all 0.
    (found,) = torch.autograd.grad(apply_experts(**arguments, backend=backend).sum(), leaf)
    assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("bad", [-1, 5, 9, 2**32 + 1])
@pytest.mark.parametrize("train", [False, True])
def test_an_id_out_of_range_raises_or_counts_as_empty(bad, train, backend, device):
    arguments = Case(ids=((0, 1), (2, 4), (1, 3))).build(torch.float32, device)
    arguments["x"].requires_grad_(train)
    expected = apply_experts(**arguments, backend=backend)
    arguments["expert_ids"][1, 1] = bad
    with pytest.raises(ValueError, match=f"expert_ids must lie in 0..3.*got {bad}"):
        apply_experts(**arguments, backend=backend)
    assert torch.equal(apply_experts(**arguments, backend=backend, validate=False), expected)


@pytest.mark.parametrize("ids", [torch.uint8, torch.int16, torch.int32])
def test_narrow_ids_and_bf16_weights(ids, backend, device):
    arguments = Case().build(torch.bfloat16, device)
    arguments |= {"expert_ids": arguments["expert_ids"].to(ids)}
    arguments |= {"weights": arguments["weights"].bfloat16()}
    report = compare(partial(apply_experts, backend=backend), arguments, "narrow")
    assert not [item for item in report if item.problem]


@pytest.mark.parametrize("train", [False, True])
def test_slots_add_in_fp32_and_round_once(train, backend, device):
    like = {"device": device, "dtype": torch.bfloat16}
    x, eye = torch.ones(1, 8, **like).requires_grad_(train), torch.eye(8, **like).expand(8, 8, 8)
    ids, weights = torch.arange(8, device=device)[None], torch.tensor([[256.0] + [1] * 7], **like)
    y = apply_experts(x, ids, weights, eye, eye, activation="relu", backend=backend)
    assert y.unique().tolist() == [264]  # bf16 additions would give 256 or 262
    if train:
        assert torch.autograd.grad(y.sum(), x)[0].unique().tolist() == [264]


@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16])
def test_autocast_computes_in_bf16_and_returns_the_dtype_of_x(parameters, backend, device):
    arguments = Case(bias=True).build(parameters, device)
    arguments["x"] = arguments["x"].float()
    leaf = arguments["down_proj"].requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        y = apply_experts(**arguments, backend=backend)
    y.sum().backward()
    assert (y.dtype, leaf.grad.dtype) == (torch.float32, parameters)
    assert 1e-4 < relative_error(y, oracle_experts(**arguments)) < 1e-2


def test_a_callable_activation_runs_unfused(device):
    arguments = Case().build(torch.float32, device)

    def geglu(h):
        gate, up = h.chunk(2, dim=-1)
        return torch.nn.functional.gelu(gate) * up

    expected = oracle_experts(**arguments, activation="geglu")
    assert relative_error(apply_experts(**arguments, activation=geglu), expected) < 1e-5
    with pytest.raises(ValueError, match="fuses only the named activations"):
        apply_experts(**arguments, activation=geglu, backend="triton")


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda t: t[None], ValueError, r"x must have shape \[T, D\], got \[1, 12, 32\]"),
        ("x", lambda t: t.long(), TypeError, "x must have dtype"),
        ("x", lambda t: t.tolist(), TypeError, "x must be a torch.Tensor, got list"),
        ("expert_ids", lambda t: t.float(), TypeError, "expert_ids must have dtype"),
        ("expert_ids", lambda t: t[1:], ValueError, r"expert_ids must have shape \[12, K\]"),
        ("weights", lambda t: t.T, ValueError, r"weights must have shape \[12, 2\], got \[2, 12"),
        ("weights", lambda t: t.to("meta"), ValueError, "weights must be on .*, got meta"),
        ("gate_up_proj", lambda t: t.mT, ValueError, r"gate_up_proj must have shape \[4, 48, 32"),
        ("down_proj", lambda t: t.half(), TypeError, "down_proj must have dtype torch.float32"),
        ("down_proj", lambda t: t[:0], ValueError, "down_proj must have no dimension of size 0"),
        ("down_proj", lambda t: t[:, 1:], ValueError, r"down_proj must have shape \[E, 32, F\]"),
        ("gate_up_bias", lambda t: t[:, 1:], ValueError, r"gate_up_bias must have shape \[4, 48"),
        ("down_bias", lambda t: t[0], ValueError, r"down_bias must have shape \[4, 32\]"),
        ("activation", lambda _: "silu", ValueError, "activation must be one of 'swiglu'"),
        ("backend", lambda _: "cuda", ValueError, "backend must be one of 'auto'"),
    ],
)
def test_bad_input_names_the_argument(name, change, error, message, backend, device):
    arguments = Case(bias=True).build(torch.float32, device) | {"backend": backend}
    with pytest.raises(error, match=message):
        apply_experts(**arguments | {name: change(arguments.get(name))})


@pytest.mark.parametrize("name", ["triton", "grouped_mm"])
def test_a_backend_says_why_it_cannot_run(name, device):
    with pytest.raises(ValueError, match=f"'{name}' cannot run: it takes bf16, fp16 or fp32"):
        choose_backend(name, device, torch.float64)


def test_auto_takes_triton_on_a_gpu_and_never_the_interpreter(device):
    expected = "triton" if device.type == "cuda" else "reference"
    assert choose_backend("auto", device, torch.bfloat16) == expected
    assert choose_backend("auto", "cpu", torch.bfloat16) == "reference"


@pytest.mark.parametrize(
    ("capability", "hip", "expected"),
    [((7, 5), None, "reference"), ((9, 4), "7.0", "reference"), ((8, 0), None, "grouped_mm")],
)
def test_auto_takes_grouped_mm_only_where_pytorch_documents_it(
    capability, hip, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr("moe_ref.backends.table._capability", lambda device: capability)
    assert choose_backend("auto", "cuda", torch.float16, activation=torch.tanh) == expected


def test_no_value_is_read_on_the_host(backend):
    arguments = Case(bias=True).build(torch.bfloat16, "meta")
    leaves = [arguments[name].requires_grad_() for name in PARAMETERS]
    grads = torch.autograd.grad(apply_experts(**arguments, backend=backend).sum(), leaves)
    assert [grad.shape for grad in grads] == [leaf.shape for leaf in leaves]


@pytest.mark.parametrize("ids", [(2, 0, 3), (1, 4, 1), (4, 4, 4)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_shortcut_for_one_token_on_a_cpu(ids, dtype):
    case = Case(ids=(ids,), bias=True, interleaved=True, poison=True)
    report = list(compare(apply_experts, case.build(dtype, "cpu"), "one token", gradients=False))
    assert report and not [item for item in report if item.problem]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("case", CASES)
def test_inference_on_a_cpu(case, dtype):
    report = list(compare(apply_experts, CASES[case].build(dtype, "cpu"), case, gradients=False))
    assert report and not [item for item in report if item.problem]


@pytest.mark.parametrize("tokens", [1, 50])
@pytest.mark.parametrize("autocast", [False, True])
def test_inference_on_a_cpu_has_the_bits_of_training(tokens, autocast):
    # Whole vectors wide: on a ragged end, PyTorch's silu can differ in the last bit.
    arguments = Case(tokens, 64, 64, top_k=3, bias=True).build(torch.float32, "cpu")
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        training = apply_experts(**arguments)
        with torch.inference_mode():
            assert torch.equal(apply_experts(**arguments), training)


def test_a_token_needs_a_slot():
    arguments = Case().build(torch.float32, "cpu")
    arguments |= {name: arguments[name][:, :0] for name in ("expert_ids", "weights")}
    with pytest.raises(ValueError, match=r"expert_ids must have at least 1 slot, got \[12, 0\]"):
        apply_experts(**arguments)


def test_the_cpu_backend_is_for_inference_on_a_cpu():
    assert choose_backend("auto", "cpu", torch.float32, gradients=False) == "cpu"
    with pytest.raises(ValueError, match=r"'cpu' cannot run: it is for eager calls under torch"):
        apply_experts(**Case().build(torch.float32, "cpu"), backend="cpu")
    with pytest.raises(ValueError, match="'cpu' cannot run: it needs a CPU, got device meta"):
        choose_backend("cpu", "meta", torch.float32, gradients=False)
