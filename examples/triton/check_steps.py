"""Run the four kernels in this folder, and compare each with PyTorch. No GPU is needed."""

import os
import warnings

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, when it is first imported.
    warnings.filterwarnings("ignore", module="triton")  # NumPy warns about values we never use.


def main():
    from gather import gather_matmul
    from grouped import grouped_matmul
    from swiglu import swiglu_matmul
    from tiled import tiled_matmul
    from tiles import cut_into_tiles

    torch.manual_seed(0)
    T, D, F, E, K = 100, 80, 136, 4, 2
    x = torch.randn(T, D, device=device).half()
    w = (torch.randn(E, 2 * F, D, device=device) / D**0.5).half()
    ids = torch.rand(T, E, device=device).topk(K).indices.flatten()
    tokens, counts = ids.argsort(stable=True) // K, ids.bincount(minlength=E)
    groups, tiles = x[tokens].split(counts.tolist()), cut_into_tiles(counts)

    h = torch.cat([rows.float() @ w[e].float().T for e, rows in enumerate(groups)])
    a = torch.nn.functional.silu(h[:, :F]) * h[:, F:]

    one_by_one = x.new_empty(T * K, 2 * F)
    for rows, weight, out in zip(groups, w, one_by_one.split(counts.tolist()), strict=True):
        tiled_matmul(rows, weight, out)
    steps = {
        "tiled": (one_by_one, h),
        "grouped": (grouped_matmul(x[tokens], w, tiles), h),
        "gather": (gather_matmul(x, tokens, w, tiles), h),
        "swiglu": (swiglu_matmul(x, tokens, w, tiles), a),
    }
    for name, (result, expected) in steps.items():
        error = (result - expected).norm() / expected.norm()
        print(f"{name}: relative error {error:.1e}")
        assert error < 2e-3


if __name__ == "__main__":
    main()
