"""Test the path of GPUs without TMA: `pytest -p tests.kernels.by_pointers`."""

import pytest


@pytest.fixture(autouse=True)
def _no_tma(monkeypatch):
    from moe_ref.kernels import tiling

    gpu_of = tiling.gpu_of
    monkeypatch.setattr(tiling, "gpu_of", lambda device: gpu_of(device)._replace(has_tma=False))
