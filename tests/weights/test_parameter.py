"""A quantised weight as a tensor: each operation gives what its values would give, or raises."""

import copy
import io
import operator
from dataclasses import replace

import pytest
import torch

from moe_ref import apply_experts
from moe_ref.testing.cases import CASES
from moe_ref.weights import LowRank, quantize
from moe_ref.weights.formats import E4M3, E8M0, FORMATS
from moe_ref.weights.parameter import PackedWeight, frozen


def weight(format="nvfp4", transposed=False):
    return frozen(quantize(torch.randn(4, 6, 32), format), torch.float32, transposed)


VIEWS = {
    "one expert": lambda w: w[2],
    "of data": lambda w: w.data[1],
    "experts": lambda w: w[1:3],
    "every other": lambda w: w[::2, 1::2],
    "transposed": lambda w: w.mT[3],
    "flat": lambda w: w.view(-1)[100:500],
    "chunk": lambda w: w.chunk(2, dim=2)[1],
    "unbound": lambda w: w.unbind()[3].diagonal(),
    "one weight": lambda w: w[3, 2, 1],
}
IN_PLACE = [name for name in dir(torch.Tensor) if name.endswith("_") and not name.startswith("_")]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_dequantises_nothing_until_it_is_read_and_cannot_be_written(
    name, transposed, monkeypatch
):
    w = weight(transposed=transposed)
    with monkeypatch.context() as patch:
        patch.setattr(PackedWeight, "dequantize", None)
        view = VIEWS[name](w)
    expected = VIEWS[name](w.dequantize())
    assert view.equal(expected) and view.tolist() == expected.tolist()
    assert copy.deepcopy(view).equal(expected)
    for write in (
        torch.Tensor.zero_,
        lambda v: operator.setitem(v, ..., 9),
        lambda v: operator.iadd(v, 1),
        lambda v: v.copy_(expected + 1),
        lambda v: torch.neg(expected, out=v),
        lambda v: setattr(v, "data", expected),
        lambda v: setattr(v, "requires_grad", True),
    ):
        with pytest.raises(RuntimeError, match="quantised experts are frozen"):
            write(view)


@pytest.mark.filterwarnings("ignore:This overload of")
@pytest.mark.parametrize("take", [lambda w: w, lambda w: w[1]])
def test_no_in_place_method_is_lost(take):
    refused = set()
    for name in sorted(set(IN_PLACE) - {"detach_", "share_memory_", "rename_"}):
        for arguments in ((), (2,), (0, 1), (torch.full((32,), 2.0),), (lambda x: 0,)):
            w = take(weight())
            plain, before = w.dequantize(), w.dequantize()
            try:
                getattr(w, name)(*arguments)
            except Exception as error:
                refused |= {name} if "frozen" in str(error) else set()
            else:  # Then it must be an operation that changes nothing.
                getattr(plain, name)(*arguments)
                assert plain.equal(before) and not plain.requires_grad, name
    assert len(refused) > 80 and {"requires_grad_", "apply_", "resize_", "normal_"} <= refused


def test_a_copy_through_a_view_of_whole_experts_reaches_the_weight():
    w, other = weight(), weight()
    expected = torch.cat([other.dequantize()[2:], w.dequantize()[2:]])
    w.data[:2] = other[2:]
    assert w.equal(expected) and w[:0, 1].clone().shape == (0, 32)


def test_it_has_no_array_to_share():
    w = weight()
    for call in (w.numpy, w[0].data_ptr, lambda: w.view(torch.int32), w.__dlpack__):
        with pytest.raises(RuntimeError, match="no array of floats"):
            call()
    assert not w[0].numpy().flags.writeable and f"{w[0, 0, 0]:.2f}" == f"{w.tolist()[0][0][0]:.2f}"
    with pytest.raises(ValueError, match="only along the experts' axis"):
        w.new_zeros(4, 3, 32)
    with pytest.raises(TypeError, match="only a quantised weight can replace"):
        PackedWeight(torch.ones(4, 6, 32), requires_grad=False)


@pytest.mark.parametrize("format", FORMATS)
def test_torch_load_reads_it_by_default_and_checks_it(format):
    def reloaded(w):
        torch.save(w, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    w = weight(format, transposed=True)
    assert reloaded(w).format == format and reloaded(w).equal(w) and reloaded(w[1]).equal(w[1])
    w.transposed = False
    with pytest.raises(ValueError, match="has the codes of"):
        reloaded(w)


def test_apply_experts_takes_a_models_weights(backend, device):
    plain = CASES["one token"].build(torch.float32, device)
    gate_up = frozen(quantize(plain["gate_up_proj"], "int4"), torch.float32)
    down = frozen(quantize(plain["down_proj"], "int4"), torch.float32, transposed=True).mT
    a, b = (torch.zeros_like(t.dequantize()) for t in (gate_up[:, :2], gate_up[..., :2]))
    ours = plain | {"gate_up_proj": LowRank(gate_up, a, b), "down_proj": down}
    plain |= {"gate_up_proj": gate_up.dequantize(), "down_proj": down.dequantize()}
    torch.testing.assert_close(apply_experts(**ours, backend=backend), apply_experts(**plain))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_finite_weight_stays_finite_in_its_dtype(format, dtype):
    sizes = torch.linspace(0.85, 1, 100).double()[:, None] * torch.finfo(dtype).max
    values = (sizes * torch.linspace(-1, 1, 32))[None].to(dtype)
    found = quantize(values, format).dequantize(dtype).double()
    assert ((found - values.double()).abs() <= 0.26 * sizes).all()


@pytest.mark.parametrize(
    ("format", "part", "dtype", "byte"),
    [
        ("fp8_row", "codes", E4M3, 0x7F),
        ("fp8_block", "codes", E4M3, 0xFF),
        ("nvfp4", "scales", E4M3, 0x7F),
        ("mxfp4", "scales", E8M0, 0xFF),
        ("nvfp4", "row_scales", torch.float32, 0xFF),
    ],
)
def test_a_nan_that_the_kernels_would_misread_is_refused(format, part, dtype, byte):
    good = quantize(torch.randn(2, 4, 32), format)
    bad = getattr(good, part).clone()
    bad.view(-1).view(torch.uint8)[-bad.element_size() :] = byte
    assert bad.dtype == dtype and bad.float().isnan().sum() == 1
    with pytest.raises(ValueError, match=f"{part} must be finite"):
        replace(good, **{part: bad})
