"""`router_weight_multiply` has the bits of the eager fp32 formula."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from moe_ref import router_weight_multiply
from moe_ref.backends import multiply
from moe_ref.testing import relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(params=["reference", "triton"])
def backend(request, monkeypatch):
    monkeypatch.setattr(multiply, "CHUNK_ELEMENTS", 64)
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


def check(x, weights, out_dtype, function):
    leaves = (x.requires_grad_(), weights.requires_grad_())
    expected = (x.float() * weights.float().reshape(-1, 1)).to(out_dtype)
    found, grad = function(x, weights, out_dtype), torch.randn_like(expected)
    assert found.dtype == out_dtype and torch.equal(found, expected)
    ours, theirs = (torch.autograd.grad(y, leaves, grad) for y in (found, expected))
    assert torch.equal(ours[0], theirs[0])
    assert relative_error(ours[1], theirs[1]) < (1e-5 if weights.dtype == FP32 else 8e-3)


@pytest.mark.parametrize(
    ("x_dtype", "weights_dtype", "out_dtype"),
    [(BF16, FP32, BF16), (BF16, BF16, FP32), (FP16, FP32, FP16), (FP32, FP32, BF16)],
)
@pytest.mark.parametrize("shape", [(7, 33), (2, 8200), (0, 33), (3, 0)])
def test_same_bits_as_eager(shape, x_dtype, weights_dtype, out_dtype, backend, device):
    x = torch.randn(shape, device=device).to(x_dtype)
    weights = torch.rand(len(x), device=device).to(weights_dtype)
    check(x, weights, out_dtype, lambda *a: router_weight_multiply(*a, backend=backend))


@settings(max_examples=10)
@given(rows=st.integers(1, 6), width=st.integers(1, 70), transposed=st.booleans())
def test_any_shape_and_stride(rows, width, transposed, backend, device):
    x = torch.randn(2 * rows, 2 * width, device=device, dtype=BF16)
    x = (x.T.contiguous().T if transposed else x)[::2, 1::2]
    weights = torch.rand(rows, 3, device=device)[:, 1:2]
    check(x, weights, BF16, lambda *a: router_weight_multiply(*a, backend=backend))


def test_compiles_whole(backend, device):
    compiled = torch.compile(router_weight_multiply, fullgraph=True, backend="aot_eager")
    x, weights = torch.randn(7, 33, device=device, dtype=BF16), torch.rand(7, device=device)
    check(x, weights, BF16, lambda *a: compiled(*a, backend=backend))


@pytest.mark.parametrize("trained", [0, 1])
def test_x_is_kept_only_for_the_gradient_of_the_weights(trained, backend, device):
    inputs = [torch.randn(7, 33, device=device), torch.rand(7, device=device)]
    inputs[trained].requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        y = router_weight_multiply(*inputs, backend=backend)
    assert ((7, 33) in kept) == (trained == 1)
    y.sum().backward()
    expected = inputs[0].sum(dim=1) if trained else inputs[1][:, None].expand(7, 33)
    torch.testing.assert_close(inputs[trained].grad, expected)


def test_the_fallback_never_holds_more_than_a_chunk_in_fp32(monkeypatch):
    monkeypatch.setattr(multiply, "CHUNK_ELEMENTS", 256)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.dtype == FP32:
                sizes.append(out.numel())
            return out

    x, weights = torch.randn(100, 64, dtype=BF16), torch.rand(100)
    with Watch():
        router_weight_multiply(x.requires_grad_(), weights.requires_grad_()).backward(x.detach())
    assert max(sizes) == 256


def test_fp64_passes_gradcheck():
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), 3)]
    assert torch.autograd.gradcheck(router_weight_multiply, inputs)


def test_bad_input_names_the_argument():
    x = torch.ones(3, 3)
    with pytest.raises(ValueError, match=r"weights must have shape \[3, 1\], got \[1, 3\]"):
        router_weight_multiply(x, x[:1])
    with pytest.raises(TypeError, match=r"out_dtype must be one of .* got torch.int32"):
        router_weight_multiply(x, x[0], torch.int32)
    with pytest.raises(ValueError, match="'triton' cannot run: it takes bf16, fp16 or fp32"):
        router_weight_multiply(x.double(), x[0], backend="triton")
