"""`Quantized` projections on every backend, against the oracle on their wide values."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from moe_ref import apply_experts
from moe_ref.testing import oracle_experts, relative_error
from moe_ref.testing.cases import CASES, Case
from moe_ref.weights import LowRank, Quantized, quantize
from moe_ref.weights.formats import E4M3, E8M0, FORMATS

BOTH = ("gate_up_proj", "down_proj")
# Partial blocks and partial tiles on both axes, an idle expert and empty slots.
RAGGED = Case(hidden_size=136, expert_size=40, num_experts=3, ids=((0, 2), (2, 3), (3, 3), (2, 0)))


def pack(case, format, dtype, device, names=BOTH, rank=0):
    """The arguments packed, the same with wide weights, and what has gradients."""
    packed = case.build(dtype, device)
    wide, leaves = dict(packed), [packed[name].requires_grad_() for name in ("x", "weights")]
    for name in names:
        experts, height, width = packed[name].shape
        sizes = 2 ** torch.randn(experts, height, 1).div(2) * torch.rand(width)  # unlike scales
        packed[name] = quantize(packed[name] * sizes.to(device), format)
        wide[name] = packed[name].dequantize(torch.float64)
        if rank:
            a, b = torch.randn(experts, rank, width) / width, torch.randn(experts, height, rank)
            leaves += (factors := [each.to(device, dtype).requires_grad_() for each in (a, b)])
            packed[name] = LowRank(packed[name], *factors, scale=0.5)
            wide[name] = wide[name] + 0.5 * factors[1].double() @ factors[0].double()
    return packed, wide, leaves


def worst_error(packed, wide, leaves, backend):
    found, expected = apply_experts(**packed, backend=backend), oracle_experts(**wide)
    grad = torch.randn_like(found)
    gradients = partial(torch.autograd.grad, inputs=leaves, materialize_grads=True)
    ours, theirs = (gradients(y, grad_outputs=grad.to(y)) for y in (found, expected))
    with torch.no_grad():  # the decoding kernel, or the cpu backend
        inferred = apply_experts(**packed, backend="auto" if backend == "reference" else backend)
    return max(map(relative_error, (found, inferred, *ours), (expected, expected, *theirs)))


@pytest.mark.parametrize("format", FORMATS)
def test_outputs_and_gradients(format, backend, device):
    assert worst_error(*pack(RAGGED, format, torch.float32, device), backend) < 1e-5


@pytest.mark.parametrize(
    ("case", "format", "dtype", "names", "rank"),
    [
        (CASES["plain"], "nvfp4", torch.float32, BOTH, 4),
        (CASES["gpt-oss"], "mxfp4", torch.float32, BOTH, 0),
        (CASES["relu2"], "fp8_row", torch.float32, BOTH[:1], 0),
        (CASES["one token"], "int4", torch.bfloat16, BOTH[1:], 0),
        (CASES["one token"], "nvfp4", torch.float16, BOTH, 0),
        (CASES["no tokens"], "fp8_block", torch.float32, BOTH, 0),
    ],
)
def test_with_adapters_biases_and_other_dtypes(case, format, dtype, names, rank, backend, device):
    limit = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}[dtype]
    assert worst_error(*pack(case, format, dtype, device, names, rank), backend) < limit


@pytest.mark.parametrize("backend", ["auto", "reference", "grouped_mm"])
def test_sizes_that_the_kernels_cannot_read_run_on_another_backend(backend, device):
    odd = pack(Case(hidden_size=6, expert_size=10), "int4", torch.float32, device, rank=3)
    assert worst_error(*odd, backend) < 1e-5
    with pytest.raises(ValueError, match=r"multiples of 8, got D=6 and F=10 in blocks of 32"):
        apply_experts(**odd[0], backend="triton")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("format", "block", "scale_dtype"),
    [
        ("fp8_block", (8, 128), E8M0),
        ("fp8_block", (3, 24), torch.float32),
        ("mxfp4", (1, 32), E8M0),
        ("nvfp4", (1, 16), E4M3),
        ("int4", (1, 32), torch.bfloat16),
        ("int4", (1, 128), torch.float16),
    ],
)
def test_the_kernels_read_every_code(format, block, scale_dtype, dtype, device):
    pytest.importorskip("triton")
    from moe_ref.kernels import decode, dequantize, layout, tiling

    codes = torch.randint(256, (2, 16, 288), dtype=torch.uint8)
    codes = codes.where(codes & 127 != 127, 0).view(E4M3) if "fp8" in format else codes
    depth = 288 * 8 // FORMATS[format].bits
    scales = (2 ** torch.randn(2, -(-16 // block[0]), -(-depth // block[1])).mul(3)).clamp(max=448)
    rows = torch.rand(2, 16) if format == "nvfp4" else None
    weight = Quantized(format, codes, scales.to(scale_dtype), block, rows).to(device)
    x, ids = torch.randn(2, depth).to(device, dtype), torch.tensor([[1], [0]], device=device)
    target = tiling.Target.of(x, ids.dtype)
    found = dequantize.dequantized(weight, layout.sort_slots(ids, 2, target), target)
    assert found.equal(weight.dequantize(dtype))

    found = decode.decode_projection(x, ids, weight, None, target)
    expected = (weight.dequantize(torch.float64).flip(0) @ x.double()[..., None])[..., 0]
    assert relative_error(found, expected) < (1e-5 if dtype == torch.float32 else 6e-3)


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
@pytest.mark.parametrize("tokens", [9, 17])
def test_decoding_reads_a_crowded_expert_more_than_once(tokens, format, device):
    pytest.importorskip("triton")
    case = Case(hidden_size=32, expert_size=16, num_experts=3, ids=((1,),) * tokens)
    packed, wide, _ = pack(case, format, torch.bfloat16, device)
    with torch.no_grad():
        found = apply_experts(**packed, backend="triton")
    assert relative_error(found, oracle_experts(**wide)) < 1.2e-2


def test_views_and_tensors_that_want_gradients_are_read_as_frozen_copies(backend, device):
    packed, wide, leaves = pack(CASES["one token"], "fp8_row", torch.float32, device)
    codes, scales = packed["down_proj"].codes, packed["down_proj"].scales.requires_grad_()
    packed["down_proj"] = replace(packed["down_proj"], codes=codes.mT.contiguous().mT)
    for _ in range(2):  # On a GPU, the second call skips Triton's own launcher.
        assert worst_error(packed, wide, leaves, backend) < 1e-5
    apply_experts(**packed, backend=backend).sum().backward()
    assert scales.grad is None


@pytest.mark.parametrize("compiled", [False, True])
def test_no_wide_weight_is_kept_for_backward(compiled, backend, device):
    case = Case(tokens=2, hidden_size=64, expert_size=40)
    packed, wide, leaves = pack(case, "nvfp4", torch.float32, device, rank=2)
    kept = []

    def run():
        return apply_experts(**packed, backend=backend)

    torch.compiler.reset()
    if compiled:  # with dynamic sizes, even the block is symbolic
        dynamic = backend == "reference"
        run = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        found = run()
    matrices = {tuple(sorted(t.shape[-2:])) for t in kept if t.dtype == torch.float32}
    assert matrices and not matrices & {(64, 80), (40, 64)}
    ours, theirs = (torch.autograd.grad(y.sum(), leaves) for y in (found, oracle_experts(**wide)))
    assert max(map(relative_error, ours, theirs)) < 1e-5


def test_under_autocast(backend, device):
    packed, wide, _ = pack(CASES["one token"], "mxfp4", torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        found = apply_experts(**packed, backend=backend)
    assert (
        found.dtype == torch.float32
        and 1e-5 < relative_error(found, oracle_experts(**wide)) < 1.2e-2
    )


def test_a_weight_that_does_not_fit_is_named():
    packed, _, _ = pack(Case(), "int4", torch.float32, "cpu")
    with pytest.raises(ValueError, match="down_proj must be on cpu"):
        apply_experts(**packed | {"down_proj": packed["down_proj"].to("meta")})
    with pytest.raises(ValueError, match=r"gate_up_proj must have shape \[4, 48, 32\]"):
        apply_experts(**packed | {"gate_up_proj": packed["down_proj"]})


def test_jax_refuses_it():
    ours = pytest.importorskip("moe_ref.jax", exc_type=ImportError)
    arguments = {name: t.numpy() for name, t in Case().build(torch.float32, "cpu").items()}
    with pytest.raises(TypeError, match="down_proj must be a JAX or NumPy array, got Quantized"):
        ours.apply_experts(**arguments | {"down_proj": quantize(torch.ones(4, 32, 24), "int4")})
