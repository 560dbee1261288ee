import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from moe_ref.backends.exact_stages import exact_linear
from moe_ref.invariant import in_tiles, invariant_linear, order_free_matmul
from moe_ref.testing import relative_error


@given(st.integers(1, 3000), st.integers(0, 2**16))
def test_matmul_does_not_depend_on_the_order_of_its_sum(width, seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(2, 9, width) * 2.0 ** torch.randint(-8, 8, (2, 9, width))
    # Large terms that cancel leave any rounding in the sum exposed.
    x, weight = torch.cat([x, x, x * 1e-9], 1), torch.cat([weight, -weight, weight], 1)
    order = torch.randperm(3 * width)
    result = order_free_matmul(x, weight)
    assert torch.equal(order_free_matmul(x[:, order], weight[:, order]), result)
    assert torch.equal(order_free_matmul(x[3:4], weight), result[3:4])


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_matmul_is_as_good_as_fp32_beside_an_outlier(scale):
    x, weight = torch.randn(16, 4096) * scale, torch.randn(8, 4096)
    x[:, 0], weight[:, 0], x[5] = 1e4 * scale, 0, 0
    result = order_free_matmul(x, weight)
    assert relative_error(result, x.double() @ weight.double().T) < 1e-7
    assert not result[5].view(torch.int32).any()


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_linear_and_its_gradients(backend, dtype, device):
    x = torch.randn(70, 131, device=device, dtype=dtype).T.requires_grad_()
    weight = torch.randn(133, 70, device=device, dtype=dtype, requires_grad=True)
    y = exact_linear(x, weight, backend)
    grad = torch.randn_like(y)
    wide = [each.detach().double().requires_grad_() for each in (x, weight)]
    expected = F.linear(*wide)
    actual = [y, *torch.autograd.grad(y, (x, weight), grad)]
    for ours, theirs in zip(
        actual, [expected, *torch.autograd.grad(expected, wide, grad.double())], strict=True
    ):
        assert relative_error(ours, theirs) < (4e-3 if dtype == torch.bfloat16 else 1e-6)
    assert torch.equal(exact_linear(x[129:130], weight, backend), y[129:130])
    assert exact_linear(x[:0], weight, backend).shape == (0, 133)


@pytest.mark.parametrize("fn", [torch.sigmoid, F.silu, F.softplus, F.gelu, F.logsigmoid])
@pytest.mark.parametrize("width", [1, 13, 511, 1001])
def test_tiles_hide_the_batch_and_the_threads(fn, width):
    x, threads = 3 * torch.randn(77, width), torch.get_num_threads()
    alone = torch.cat([in_tiles(fn, row[None]) for row in x])
    try:
        torch.set_num_threads(3)
        assert torch.equal(in_tiles(fn, x), alone)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(alone, fn(x))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"x must have dtype .* got torch\.float64"):
        invariant_linear(torch.ones(2, 3).double(), torch.ones(4, 3).double())
    with pytest.raises(ValueError, match=r"weight must have shape \[N, 3\], got \[3, 4\]"):
        invariant_linear(torch.ones(2, 3), torch.ones(3, 4))
    with pytest.raises(ValueError, match=r"`others` must have 2 rows, .* got 3"):
        in_tiles(torch.add, torch.ones(2), torch.ones(3))
