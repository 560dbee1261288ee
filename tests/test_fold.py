"""The folds against golden vectors, and against the same tree in exact rational arithmetic."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moe_ref.fold
from moe_ref.backends.exact_stages import fold_leaves
from moe_ref.fold import canonical_moe_fold_fp64_v3, canonical_moe_fold_v1

BF16 = torch.bfloat16
FOLDS = {"v1": canonical_moe_fold_v1, "v3": canonical_moe_fold_fp64_v3}
GOLDEN = [  # leaves, v1, v3
    ([256, 1, 1, 1], 258, 260),
    ([256, 1, -256, 1], 1, 2),
    ([2**24, 1, -(2**24), 1], 0, 2),
    ([2**54, 1, -(2**54), 1], 0, 0),
    ([1, 2**-8, 2**-30, 0], 1, 1.0078125),  # rounding v3 through fp32 gives 1
    ([-1, -3 * 2**-8, 2**-30, 0], -1.015625, -1.0078125),  # and here -1.015625
    ([2**-133, 2**-133, 2**-132, 0], 2**-131, 2**-131),  # subnormals
    ([-0.0, -0.0, -0.0, -0.0], -0.0, -0.0),
    ([2**127, 2**127, -(2**127), 0], math.inf, 2**127),
    ([2**127, 2**127, 2**127, 0], math.inf, math.inf),
    ([256, 1, 1, 1, 1, 1, 1, 1], 262, 264),
    ([1, 1, 256], 258, 258),  # the unpaired leaf is the last
    ([256, 0, 1], 256, 256),
    ([256, 0, 0, 0, 1, 1], 258, 258),  # an unpaired node moves up, too
    ([-0.0], -0.0, -0.0),
]


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8).tolist()


def nearest(value, dtype):
    """Round a fraction to the dtype's digits, ties to even."""
    info = torch.finfo(dtype)
    binade = max(Fraction(2) ** (math.frexp(value)[1] - 1), Fraction(info.smallest_normal))
    step = binade * Fraction(info.eps)
    return round(value / step) * step


def rational_tree(values, node_dtype):
    if len(values) == 1:
        return values[0]
    half = 2 ** math.ceil(math.log2(len(values)) - 1)
    total = rational_tree(values[:half], node_dtype) + rational_tree(values[half:], node_dtype)
    return nearest(total, node_dtype)


@pytest.mark.parametrize("version", FOLDS)
@pytest.mark.parametrize("path", ["eager", "compiled", "triton"])
def test_golden_vectors(version, path, device):
    fold = FOLDS[version]
    if path == "compiled":
        # The cast invites the compiler to skip the last rounding as well.
        widened = torch.compile(lambda leaves: FOLDS[version](leaves).float(), fullgraph=True)
        fold = lambda leaves: widened(leaves)  # noqa: E731
    elif path == "triton":
        fold = lambda leaves: fold_leaves(leaves, version, "triton")  # noqa: E731
    for count in sorted({len(leaves) for leaves, _, _ in GOLDEN}):
        cases = [case for case in GOLDEN if len(case[0]) == count]
        leaves = torch.tensor([case[0] for case in cases], dtype=torch.float64).to(device, BF16)
        expected = torch.tensor([float(case[1 if version == "v1" else 2]) for case in cases])
        result = fold(leaves.T[:, None].expand(-1, 2, -1).contiguous())
        assert bits(result[1].float()) == bits(expected), (cases, result)


@given(st.integers(1, 19), st.integers(0, 2**16), st.sampled_from([BF16, torch.half, torch.float]))
def test_equals_the_tree_in_rational_arithmetic(count, seed, dtype):
    torch.manual_seed(seed)
    spread = 8 if dtype == torch.half else 40
    leaves = (torch.randn(count, 12) * 2.0 ** torch.randint(-spread, spread, (count, 12))).to(dtype)
    columns = [list(map(Fraction, column)) for column in leaves.T.tolist()]
    wide = [nearest(rational_tree(column, torch.float64), dtype) for column in columns]
    assert canonical_moe_fold_fp64_v3(leaves).tolist() == wide
    if dtype == BF16:
        assert canonical_moe_fold_v1(leaves).tolist() == [rational_tree(c, BF16) for c in columns]


@pytest.mark.parametrize(
    ("version", "dtype"), [("v1", BF16), ("v3", BF16), ("v3", torch.half), ("v3", torch.float)]
)
def test_kernel_has_the_same_bits_and_gradient(version, dtype, device):
    scales = 2.0 ** torch.randint(-9, 9, (3, 11, 1100))
    leaves = (torch.randn(3, 11, 1100) * scales).to(device, dtype).transpose(0, 1).requires_grad_()
    result = fold_leaves(leaves, version, "triton")
    assert bits(result.detach()) == bits(FOLDS[version](leaves.detach().cpu()))
    grad = torch.randn_like(result)
    assert torch.equal(torch.autograd.grad(result, leaves, grad)[0], grad.expand_as(leaves))
    assert fold_leaves(leaves[:, :0], version, "triton").shape == (0, 1100)


@pytest.mark.parametrize("version", FOLDS)
@pytest.mark.parametrize("compiled", [False, True])
def test_each_contributor_gets_the_incoming_gradient(version, compiled):
    fold = FOLDS[version]
    fold = torch.compile(fold, backend="aot_eager", fullgraph=True) if compiled else fold
    leaves, grad = torch.randn(5, 3, 2, dtype=BF16, requires_grad=True), torch.randn(3, 2).to(BF16)
    fold(leaves).backward(grad)
    assert torch.equal(leaves.grad, grad.expand(5, 3, 2))


def test_chunks_do_not_change_bits(monkeypatch):
    leaves = torch.randn(8, 7, 5).permute(0, 2, 1)
    whole = canonical_moe_fold_fp64_v3(leaves)
    monkeypatch.setattr(moe_ref.fold, "CHUNK_ELEMENTS", 24)
    assert torch.equal(canonical_moe_fold_fp64_v3(leaves), whole)


@pytest.mark.parametrize("fold", FOLDS.values())
def test_edge_shapes_and_values(fold):
    assert fold(torch.zeros(4, 0, 3, dtype=BF16)).shape == (0, 3)
    assert fold(torch.tensor([math.inf, -math.inf], dtype=BF16)).isnan()
    one = torch.ones(1, 3, dtype=BF16)
    fold(one).zero_()
    assert one.all(), "the result must not alias its only leaf"
    for shape in [(), (0, 3)]:
        with pytest.raises(ValueError, match=r"partials must have shape \[C, ...\]"):
            fold(torch.zeros(shape, dtype=BF16))


def test_dtypes_are_refused():
    with pytest.raises(TypeError, match=r"must have dtype torch\.bfloat16, got torch\.float32"):
        canonical_moe_fold_v1(torch.zeros(2))
    with pytest.raises(TypeError, match=r"got torch\.float64"):
        canonical_moe_fold_fp64_v3(torch.zeros(2, dtype=torch.float64))
