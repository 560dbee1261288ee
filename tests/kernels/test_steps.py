"""The kernels of examples/triton, called as their benchmark calls them."""

import pytest
import torch
import torch.nn.functional as F

from moe_ref.testing import relative_error

pytest.importorskip("triton")


def test_every_step_equals_a_loop_over_the_slots(device):
    """No size is a multiple of its block. One expert is idle, and one has two tiles."""
    from benchmarks.steps import contestants

    x = torch.randn(140, 72, device=device).half()
    weight = (torch.randn(4, 2 * 136, 72, device=device) / 72**0.5).half()
    ids = torch.tensor([[3, 2 * (token % 3 == 0)] for token in range(len(x))], device=device)
    slots = sorted((expert, token) for token, row in enumerate(ids.tolist()) for expert in row)
    gate, up = torch.stack([weight[e].double() @ x[t].double() for e, t in slots]).chunk(2, dim=1)
    for name, call in contestants(x, ids, weight).items():
        assert relative_error(call(), F.silu(gate) * up) < 2e-3, name
