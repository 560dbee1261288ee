import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from moe_ref.permutation import permute, plan, sort_chunks, unpermute

IDS = torch.tensor([[2, 0], [3, 2], [2, 2], [3, 3]])  # with E = 3: a repeat, and empty slots


@st.composite
def routings(draw):
    """Ids with repeats and empty slots, in several dtypes and layouts; E; an alignment."""
    num_experts, top_k = draw(st.integers(1, 6)), draw(st.integers(1, 4))
    row = st.lists(st.integers(0, num_experts), min_size=top_k, max_size=top_k)
    dtype = draw(st.sampled_from([torch.int64, torch.int32, torch.int16, torch.uint8]))
    ids = torch.tensor(draw(st.lists(row, max_size=10)), dtype=dtype).view(-1, top_k)
    ids = ids.T.contiguous().T if draw(st.booleans()) else ids
    return ids, num_experts, draw(st.sampled_from([1, 2, 3, 8, 128]))


def slots_by_row(ids, num_experts, alignment):
    """The layout as a list: a (token, slot) pair for each row, or None for padding."""
    rows = []
    for e in range(num_experts):
        rows += [tuple(slot) for slot in (ids == e).nonzero().tolist()]
        rows += [None] * (-len(rows) % alignment)
    return rows


@settings(max_examples=60)
@given(routings())
def test_plan_matches_a_loop(device, routing):
    ids, num_experts, alignment = routing
    layout = plan(ids.to(device), num_experts, alignment)
    expected = slots_by_row(*routing)
    (num_tokens, top_k), num_rows = ids.shape, len(layout.slot_of_row)
    expected += [None] * (num_rows - len(expected))
    counts = [int((ids == e).sum()) for e in range(num_experts)]

    assert num_rows % alignment == 0
    assert layout.counts.tolist() == counts
    assert layout.group_sizes.tolist() == [math.ceil(n / alignment) * alignment for n in counts]
    assert layout.slot_of_row.tolist() == [
        ids.numel() if slot is None else slot[0] * top_k + slot[1] for slot in expected
    ]
    assert layout.row_of_slot.tolist() == [
        [expected.index((t, k)) if (t, k) in expected else num_rows for k in range(top_k)]
        for t in range(num_tokens)
    ]
    replace(layout)  # a copy by hand is checked, and passes


@settings(max_examples=50)
@given(routings(), st.integers(1, 5), st.booleans())
def test_permute_and_unpermute_match_a_matrix(device, routing, hidden, strided):
    ids, num_experts, alignment = routing
    layout = plan(ids.to(device), num_experts, alignment)
    # Both stages are linear: place[r, t, k] is 1 where row r holds slot k of token t.
    place = torch.zeros(len(layout.slot_of_row), *ids.shape, dtype=torch.float64)
    for row, slot in enumerate(slots_by_row(*routing)):
        if slot is not None:
            place[row][slot] = 1
    place = place.to(device)
    padding, empty = place.sum((1, 2)) == 0, place.sum(0) == 0

    def draw(rows, columns):
        values = torch.randn(rows, 2 * columns, dtype=torch.float64, device=device)
        return (values[:, ::2] if strided else values[:, :columns].contiguous()).requires_grad_()

    def poisoned(tensor, where):  # NaN that passes no gradient of its own, and hides none
        return tensor + torch.where(where, torch.nan, 0)

    inputs = x, weights, rows = draw(len(ids), hidden), draw(*ids.shape), draw(len(place), hidden)
    expected = (
        torch.einsum("rtk,td->rd", place, x),
        torch.einsum("rtk,tk->r", place, weights),
        torch.einsum("rtk,tk,rd->td", place, weights, rows),
        torch.einsum("rtk,rd->td", place, rows),
    )
    bad_weights, bad_rows = poisoned(weights, empty), poisoned(rows, padding[:, None])
    actual = (
        *permute(x, layout, bad_weights),
        unpermute(bad_rows, layout, bad_weights),
        unpermute(rows, layout),
    )
    assert_close(actual, expected)
    grads = [torch.randn_like(tensor) for tensor in expected]
    bad_grads = [poisoned(grads[0], padding[:, None]), poisoned(grads[1], padding), *grads[2:]]
    assert_close(
        torch.autograd.grad(actual, inputs, bad_grads), torch.autograd.grad(expected, inputs, grads)
    )


def test_first_and_second_derivatives():
    layout = plan(IDS, 3, alignment=2)

    def there_and_back(x, weights):
        rows, row_weights = permute(x, layout, weights)
        return unpermute(rows.sin() * row_weights[:, None], layout, weights)

    inputs = [torch.randn(4, n, dtype=torch.float64, requires_grad=True) for n in (3, 2)]
    assert torch.autograd.gradcheck(there_and_back, inputs)
    assert torch.autograd.gradgradcheck(there_and_back, inputs)
    functional = torch.func.grad(lambda *args: there_and_back(*args).sum(), (0, 1))(*inputs)
    assert_close(functional, torch.autograd.grad(there_and_back(*inputs).sum(), inputs))


@pytest.mark.parametrize(
    ("terms", "total"),
    [
        ([256, 1, 1, 1, 1, 1, 1, 1], 264),  # bf16 additions would give 256, or 262 as a tree
        ([2**30, 1, -(2**30), 1, 0, 0, 0, 0], 1),  # by expert, or as a tree, this gives 0
    ],
)
def test_slots_add_in_slot_order_in_fp32_in_both_directions(terms, total, device):
    layout = plan(torch.arange(8, device=device).flip(0)[None], 8)
    rows = torch.tensor(terms[::-1], dtype=torch.bfloat16, device=device)[:, None]
    assert unpermute(rows, layout).item() == total
    x = rows.new_ones(1, 1, requires_grad=True)
    permute(x, layout).backward(rows)
    assert x.grad.item() == total


def test_weights_are_not_rounded_to_the_rows_dtype():
    layout, rows = plan(torch.tensor([[0, 1]]), 2), torch.tensor([[1.0], [-1.0]]).bfloat16()
    assert unpermute(rows, layout, torch.tensor([[1 + 2**-12, 1.0]])).item() == 2**-12


def test_permute_moves_integers():
    assert permute(torch.arange(1, 5)[:, None], plan(IDS, 3))[:5, 0].tolist() == [1, 1, 2, 3, 3]


def test_no_host_sync():
    x, weights = (torch.empty(4, n, device="meta", requires_grad=True) for n in (5, 2))
    layout = plan(IDS.to("meta"), 3, alignment=16)
    rows, _ = permute(x, layout, weights)
    rows = sort_chunks(rows, layout.group_sizes, torch.arange(3, device="meta"))
    unpermute(rows, layout, weights).sum().backward()
    assert (x.grad.shape, weights.grad.shape) == ((4, 5), (4, 2))


@pytest.mark.gpu
def test_on_a_gpu_an_id_out_of_range_is_empty(device):
    layout = plan(torch.tensor([[-1, 1], [9, 0]], device=device), 2)
    assert layout.row_of_slot.tolist() == [[4, 1], [4, 0]]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.data())
def test_sort_chunks_matches_split_and_cat(device, sizes, data):
    order = data.draw(st.permutations(range(len(sizes))))
    rows = torch.randn(sum(sizes), 2, 3, device=device, requires_grad=True)
    expected = torch.cat([rows.split(sizes)[i] for i in order])
    sizes, order = torch.tensor(sizes, device=device).int(), torch.tensor(order, device=device)
    actual = sort_chunks(rows, sizes, order)
    assert torch.equal(actual, expected)
    assert torch.equal(sort_chunks(actual, sizes[order], order.argsort()), rows)
    grad = torch.randn_like(rows)
    assert_close(*(torch.autograd.grad(out, rows, grad) for out in (actual, expected)))


@pytest.mark.parametrize(
    ("sizes", "order", "message"),
    [
        ([2, 2], [1, 0], r"chunk_sizes must .* add up to the 5 rows, got \[2, 2\]"),
        ([4, 4], [1, 0], r"chunk_sizes must .*got \[4, 4\]"),
        ([7, -2], [1, 0], "chunk_sizes must be 0 or more"),
        ([2, 3], [1, 1], r"order must hold 0..1 once each, got \[1, 1\]"),
        ([2, 3], [0, -1], "order must hold 0..1 once each"),
        ([2, 3], [0], r"order must have shape \[2\], got \[1\]"),
    ],
)
def test_bad_chunks(sizes, order, message):
    with pytest.raises(ValueError, match=message):
        sort_chunks(torch.zeros(5), torch.tensor(sizes), torch.tensor(order))


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("row_of_slot", [[0], [2]], "must be inverses .* slot 0 with row 0"),
        ("row_of_slot", [[2], [-1]], "must be inverses"),
        ("slot_of_row", [1, 2, 0, 9], "must be inverses .* slot 9"),
        ("group_sizes", [4, 4], r"group_sizes must .* at most the 4 rows, got \[4, 4\]"),
        ("group_sizes", [1, 2], r"got \[1, 1\] for group_sizes=\[1, 2\]"),
        ("counts", [2, 1], "counts must give .* filled rows"),
        ("counts", [1], r"group_sizes must have shape \[1\], got \[2\]"),
    ],
)
def test_a_plan_edited_by_hand_is_checked(field, values, message):
    with pytest.raises(ValueError, match=message):
        replace(plan(torch.tensor([[1], [0]]), 2, alignment=2), **{field: torch.tensor(values)})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: plan(IDS, 2), ValueError, "expert_ids must lie in 0..1, or be 2 .*got 3"),
        (lambda p: plan(IDS - 1, 3), ValueError, "expert_ids must lie in .*got -1"),
        (lambda p: plan(IDS[0], 3), ValueError, r"expert_ids must have shape \[T, K\]"),
        (lambda p: plan(IDS.float(), 3), TypeError, "expert_ids must have dtype"),
        (lambda p: plan(IDS, 3, 0), ValueError, "alignment must be at least 1, got 0"),
        (lambda p: permute(torch.ones(4, 1), IDS), TypeError, "plan must be of type Plan"),
        (lambda p: permute(torch.ones(3, 1), p), ValueError, r"x must have shape \[4, D\]"),
        (lambda p: permute(torch.ones(4, 1).cfloat(), p), TypeError, "x must have dtype"),
        (lambda p: permute(torch.ones(4, 1).to("meta"), p), ValueError, "x must be on cpu"),
        (lambda p: unpermute(torch.ones(5, 1), p), ValueError, r"rows must have shape \[8, D\]"),
        (lambda p: unpermute(torch.ones(8, 1), p, torch.ones(8)), ValueError, r"weights .*\[4, 2"),
        (lambda p: sort_chunks(IDS[0, 0], IDS[0], IDS[0]), ValueError, "rows must have shape"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(plan(IDS, 3))
