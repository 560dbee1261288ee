from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from moe_ref.grouped import grouped_linear, grouped_mlp, why_not_grouped_mm
from moe_ref.testing import oracle_experts

both_backends = pytest.mark.parametrize("backend", ["reference", "grouped_mm"])
LAYOUTS = ["contiguous", "transposed", "strided", "offset"]


def lay_out(tensor, layout):
    """The same values with other strides."""
    if layout == "transposed":
        return tensor.new_empty(tensor.mT.shape).mT.copy_(tensor)
    if layout == "strided":
        return tensor.new_full((*tensor.shape, 2), torch.nan)[..., 1].copy_(tensor)
    if layout == "offset":  # contiguous, but off any 16-byte boundary
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    return tensor


def row_by_row(rows, weight, bias, sizes, grad):
    """The output and the three gradients, from their formulas."""
    out, d_rows, d_weight, d_bias = map(torch.zeros_like, (grad, rows, weight, bias))
    for r, e in enumerate(e for e, size in enumerate(sizes) for _ in range(size)):
        out[r] = weight[e] @ rows[r] + bias[e]
        d_rows[r] = grad[r] @ weight[e]
        d_weight[e] += grad[r].outer(rows[r])
        d_bias[e] += grad[r]
    return out, d_rows, d_weight, d_bias


def check_linear(fn, sizes, spare, in_size, out_size, dtype, layouts, device):
    torch.manual_seed(0)
    used, num_experts = sum(sizes), len(sizes)
    shapes = [(used + spare, in_size), (num_experts, out_size, in_size), (num_experts, out_size)]
    # Small integers make every sum exact in every dtype, so the comparison is bit for bit.
    rows, weight, bias, grad = (
        torch.randint(-1, 2, shape).float() for shape in [*shapes, (used + spare, out_size)]
    )
    rows[used:] = grad[used:] = torch.nan
    weight[torch.tensor(sizes) == 0] = bias[torch.tensor(sizes) == 0] = torch.nan
    expected = [tensor.to(device, dtype) for tensor in row_by_row(rows, weight, bias, sizes, grad)]

    *inputs, grad = (
        lay_out(tensor.to(device, dtype), layout).requires_grad_()
        for tensor, layout in zip((rows, weight, bias, grad), layouts, strict=True)
    )
    out = fn(*inputs[:2], torch.tensor(sizes, device=device), inputs[2])
    assert_close([out, *torch.autograd.grad(out, inputs, grad)], expected, rtol=0, atol=0)


@both_backends
@settings(max_examples=80)
@given(
    sizes=st.lists(st.integers(0, 5), min_size=1, max_size=4),
    spare=st.integers(0, 3),
    in_size=st.sampled_from([1, 6, 8, 12, 16]),
    out_size=st.sampled_from([1, 8, 10, 16]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 4),
)
@example([2, 3], 3, 16, 16, torch.bfloat16, ["contiguous"] * 4)
@example([4, 0, 4, 0], 0, 8, 8, torch.bfloat16, ["contiguous"] * 4)
@example([0, 0, 8, 0], 0, 8, 8, torch.bfloat16, ["offset"] * 4)
@example([1, 0, 17, 129], 0, 6, 10, torch.bfloat16, ["contiguous"] * 4)
@example([0, 0], 2, 8, 8, torch.bfloat16, ["contiguous"] * 4)
@example([1, 0], 0, 8, 8, torch.float32, ["transposed"] * 4)
@example([1], 0, 8, 8, torch.bfloat16, ["transposed"] * 4)
def test_matches_a_loop(backend, device, sizes, spare, in_size, out_size, dtype, layouts):
    fn = partial(grouped_linear, backend=backend)
    check_linear(fn, sizes, spare, in_size, out_size, dtype, layouts, device)


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_graph_serves_every_routing(backend, dtype, device):
    torch.compiler.reset()
    fn = torch.compile(
        partial(grouped_linear, backend=backend), fullgraph=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(recompile_limit=1):
        for sizes in ([2, 2, 2], [0, 5, 0], [0, 0, 0]):
            check_linear(fn, sizes, 6 - sum(sizes), 6, 10, dtype, ["contiguous"] * 4, device)


@both_backends
@pytest.mark.parametrize("num_rows", [1, 5])
def test_backward_of_a_plain_sum(backend, num_rows, device):
    rows = torch.ones(num_rows, 8, device=device, requires_grad=True)
    weight, sizes = torch.randn(2, 8, 8, device=device), torch.tensor([0, num_rows], device=device)
    grouped_linear(rows, weight, sizes, backend=backend).sum().backward()  # a zero-stride gradient
    assert_close(rows.grad, weight[1].sum(0).expand_as(rows))


@both_backends
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
def test_autocast_acts_as_on_a_linear(backend, weight_dtype, device):
    rows = torch.randn(5, 8, device=device)
    weight = torch.randn(2, 6, 8, device=device).to(weight_dtype).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        actual = grouped_linear(rows, weight, torch.tensor([0, 5], device=device), backend=backend)
        expected = F.linear(rows, weight[1])
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(out.sum(), weight) for out in (actual, expected)))


def mlp_tensors(width, **factory):
    shapes = {
        "rows": (6, 3),
        "gate_up_proj": (3, width, 3),
        "down_proj": (3, 3, 2),
        "gate_up_bias": (3, width),
        "down_bias": (3, 3),
    }
    return {name: torch.randn(s, requires_grad=True, **factory) for name, s in shapes.items()}


@both_backends
@pytest.mark.parametrize(
    ("options", "width"), [({}, 4), ({"interleaved": True}, 4), ({"activation": "gelu"}, 2)]
)
def test_mlp_matches_the_oracle(backend, options, width, device):
    tensors = mlp_tensors(width, device=device)
    sizes = torch.tensor([2, 0, 3], device=device)
    actual = grouped_mlp(**tensors, group_sizes=sizes, backend=backend, **options)
    rows, *parameters = tensors.items()
    ids, ones = torch.tensor([[0], [0], [2], [2], [2], [3]]), torch.ones(6, 1, device=device)
    expected = oracle_experts(rows[1], ids, ones, **dict(parameters), **options).float()
    assert_close(actual, expected)
    grad, inputs = torch.randn_like(actual), list(tensors.values())
    assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (actual, expected)))


@pytest.mark.parametrize("activation", ["swiglu", lambda h: h[:, :2].cos() * h[:, 2:]])
def test_gradcheck(activation):
    tensors = mlp_tensors(4, dtype=torch.float64)

    def mlp(*values):
        named = dict(zip(tensors, values, strict=True))
        return grouped_mlp(**named, group_sizes=torch.tensor([2, 0, 3]), activation=activation)

    assert torch.autograd.gradcheck(mlp, list(tensors.values()))
    assert torch.autograd.gradgradcheck(mlp, list(tensors.values()), fast_mode=True)


@both_backends
def test_runs_on_meta(backend):
    tensors, sizes = mlp_tensors(4, device="meta"), torch.tensor([2, 0, 3], device="meta")
    grouped_mlp(**tensors, group_sizes=sizes, backend=backend).sum().backward()
    assert all(tensor.grad.shape == tensor.shape for tensor in tensors.values())


@both_backends
@pytest.mark.parametrize("sizes", [[4, 4, 4], [4, -2, 4]])
def test_sizes_that_do_not_fit_raise(backend, sizes, device):
    with pytest.raises(ValueError, match=r"group_sizes must .* at most the 6 rows, got \[4, "):
        grouped_mlp(
            **mlp_tensors(4, device=device),
            group_sizes=torch.tensor(sizes, device=device),
            backend=backend,
        )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"backend": "triton"}, ValueError, "backend must be one of 'reference', 'grouped_mm'"),
        ({"rows": torch.ones(6)}, ValueError, r"rows must have shape \[R, D\], got \[6\]"),
        ({"group_sizes": [2, 0, 3]}, TypeError, "group_sizes must be a torch.Tensor, got list"),
        ({"group_sizes": torch.tensor([6])}, ValueError, r"group_sizes must have shape \[3\]"),
        ({"gate_up_proj": torch.ones(3, 3, 4)}, ValueError, r"gate_up_proj .*\[3, 4, 3\], got"),
        ({"gate_up_bias": torch.ones(4)}, ValueError, r"gate_up_bias must have shape \[3, 4\]"),
        ({"down_proj": torch.ones(3, 3, 2).half()}, TypeError, "down_proj must have dtype"),
        (
            {"down_proj": torch.ones(0, 3, 2)},
            ValueError,
            "down_proj must have no dimension of size 0",
        ),
        ({"down_bias": torch.ones(3, 2)}, ValueError, r"down_bias must have shape \[3, 3\]"),
        ({"activation": "relu"}, ValueError, r"gate_up_proj must have shape \[3, 2, 3\]"),
        ({"activation": torch.tanh}, ValueError, r"activation's result .*\[6, 2\], got \[6, 4\]"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        grouped_mlp(**mlp_tensors(4) | {"group_sizes": torch.tensor([2, 0, 3])} | arguments)


def test_grouped_mm_says_why_it_cannot_run():
    rows, weight = torch.ones(1, 4).double(), torch.ones(1, 4, 4).double()
    with pytest.raises(ValueError, match=r"backend='grouped_mm' cannot run: .*got torch\.float64"):
        grouped_linear(rows, weight, torch.tensor([1]), backend="grouped_mm")
    assert "got mps" in why_not_grouped_mm(torch.device("mps"), torch.float32, 8)
    assert "at most 1023 experts" in why_not_grouped_mm(torch.device("cuda"), torch.bfloat16, 1024)
