"""The table that tells each program of a grouped matmul which rows to compute."""

import torch


def cut_into_tiles(counts, height=128):
    """Return one line for each range of rows: its expert, its first row and its length."""
    tiles, first = [], 0
    for expert, count in enumerate(counts.tolist()):
        for done in range(0, count, height):
            tiles.append((expert, first + done, min(height, count - done)))
        first += count
    return torch.tensor(tiles, device=counts.device)
