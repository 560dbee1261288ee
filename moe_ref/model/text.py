"""Text to train on, as UTF-8 bytes: a vocabulary of 256 that needs no tokenizer."""

import os
import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moe_ref._checks import check_int
from moe_ref._io import stream_text
from moe_ref._tensors import INTEGERS, check_tensor

_MAX_BYTES = 2**31  # the text is held in memory, twice over while it is read
_MIN_BYTES, _HELD_OUT_EVERY, _MAX_HELD_OUT_PIECES, _PIECE_BYTES = 1000, 20, 50, 4096
# Left out of the standard library: tests, generated tables, and what is not part of it.
_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "encodings", "pydoc_data"}


def load_text(
    path: str | os.PathLike[str] | None = None, encoding: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return a text's UTF-8 bytes as two uint8 tensors: 95% to train on and 5% to validate.

    The text is cut into equal pieces, 20 for a short text and 1,000 from 4 MB on, and every
    twentieth is held out. Every kind of line end becomes a line feed; nothing else is changed.

    Args:
        path: A text file of 1,000 bytes to 2 GiB. By default, the documentation and the
            standard library of the running Python, about 10 MB.
        encoding: The file's. By default UTF-8, UTF-16 or UTF-32, as its first bytes show.
    """
    if path is None and encoding is not None:
        raise ValueError(f"encoding={encoding!r} needs a path, got None")
    data = bytearray(_python_text().encode()) if path is None else _read(Path(path), encoding)
    if len(data) < _MIN_BYTES:
        raise ValueError(f"{path} must hold at least {_MIN_BYTES} bytes of text, got {len(data)}")
    # Many pieces cover all of the text, but short ones would join up into gibberish.
    rounds = min(max(1, len(data) // (_HELD_OUT_EVERY * _PIECE_BYTES)), _MAX_HELD_OUT_PIECES)
    pieces = torch.frombuffer(data, dtype=torch.uint8).tensor_split(rounds * _HELD_OUT_EVERY)
    training = [piece for index, piece in enumerate(pieces, 1) if index % _HELD_OUT_EVERY]
    return torch.cat(training), torch.cat(pieces[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY])


def sample_batch(text: Tensor, batch_size: int, length: int, *, seed: int, step: int = 0) -> Tensor:
    """Return ``[batch_size, length + 1]`` int64: random windows of ``text``, with their targets.

    The batch depends on ``seed`` and ``step`` alone, so a resumed run has no sampler state to
    restore, and every rank can draw the same batch and take its own rows.
    """
    check_tensor("text", text, ("N",), INTEGERS)
    check_int("batch_size", batch_size, minimum=1)
    check_int("length", length, minimum=1)
    check_int("seed", seed, minimum=0)
    check_int("step", step, minimum=0)
    if length >= len(text):
        raise ValueError(f"length must be below the text's {len(text)} tokens, got {length}")
    starts = np.random.default_rng([seed, step]).integers(len(text) - length, size=batch_size)
    return text.unfold(0, length + 1, 1)[torch.from_numpy(starts)].long()


def _read(path: Path, encoding: str | None) -> bytearray:
    data, size = bytearray(), path.stat().st_size
    for piece in stream_text(path, encoding, "name its encoding (--encoding in train.py)"):
        data += piece.encode()
        if (size := max(size, len(data))) > _MAX_BYTES:  # a pipe shows its size only as it is read
            raise ValueError(f"{path} must hold at most {_MAX_BYTES} bytes (2 GiB), got {size}")
    return data


def _python_text() -> str:
    from pydoc_data.topics import topics  # what help() prints

    sources = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _SKIPPED)
        sources += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    documents = [*topics.values(), *(path.read_text("utf-8", "replace") for path in sources)]
    return "\n".join(dict.fromkeys(documents))  # a repeat would leak into the validation text
