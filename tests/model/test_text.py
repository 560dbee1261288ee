import gzip

import pytest
import torch

from moe_ref.model import load_text, sample_batch

TEXT = "".join(f"Zeile {number}: naïve café €\n" for number in range(100))


def load(tmp_path, data, encoding=None):
    (tmp_path / "text").write_bytes(data)
    return [bytes(part.tolist()) for part in load_text(tmp_path / "text", encoding)]


@pytest.mark.parametrize(("piece", "rounds"), [(50, 1), (8000, 1), (4096, 3), (5000, 50)])
def test_every_twentieth_piece_is_held_out_and_short_texts_are_not_shredded(
    tmp_path, piece, rounds
):
    training, held_out = load(tmp_path, (b"a" * 19 * piece + b"X" * piece) * rounds)
    assert (training, held_out) == (b"a" * 19 * piece * rounds, b"X" * piece * rounds)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (TEXT.replace("\n", "\r\n").encode(), None),
        (TEXT.replace("\n", "\r").encode(), None),
        (TEXT.encode("utf-8-sig"), None),
        *((("\ufeff" + TEXT).encode(name), name) for name in ("utf-16-le", "utf-16-be")),
        (TEXT.encode("utf-32"), "utf-32"),
        (TEXT.encode("cp1252"), "cp1252"),
    ],
    ids=["crlf", "cr", "utf-8 mark", "utf-16-le", "utf-16-be", "utf-32", "cp1252"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data, encoding):
    assert load(tmp_path, data, encoding) == load(tmp_path, TEXT.encode())


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"", None, "at least 1000 bytes of text, got 0"),
        (TEXT.encode("cp1252"), None, "is not UTF-8 text"),
        (gzip.compress(TEXT.encode()), None, "is not UTF-8 text"),
        (TEXT.encode("utf-16"), None, "--encoding"),
        (TEXT.encode("utf-16-be"), "utf-16", "is not UTF-16 text"),
        (bytes(2000), None, "holds NUL bytes"),
        (b"text", "klingon", "encoding must name a text encoding, got 'klingon'"),
    ],
    ids=["empty", "cp1252", "gzip", "utf-16", "no byte order", "binary", "unknown codec"],
)
def test_an_unreadable_file_names_the_cause(tmp_path, data, encoding, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, data, encoding)


def test_a_huge_file_is_refused_at_once(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.write(b"text" * 2**14)
        file.truncate(2**31 + 1)  # sparse
    with pytest.raises(ValueError, match=r"at most 2147483648 bytes \(2 GiB\), got 2147483649"):
        load_text(tmp_path / "huge")


def test_the_default_text_has_documentation_and_source():
    text = load_text()[0].numpy().tobytes()
    assert b'The "while" statement' in text and b"def __init__(self" in text
    with pytest.raises(ValueError, match="encoding='ascii' needs a path"):
        load_text(encoding="ascii")


def test_batches_reach_every_window_and_depend_on_seed_and_step_alone():
    def batch(seed, step):
        return sample_batch(torch.arange(6, dtype=torch.uint8), 50, 3, seed=seed, step=step)

    assert batch(0, 0).unique(dim=0).tolist() == [[0, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5]]
    assert torch.equal(batch(1, 2), batch(1, 2))
    assert not any(torch.equal(batch(1, 2), batch(*other)) for other in [(2, 1), (1, 3), (0, 2)])
    with pytest.raises(ValueError, match="length must be below the text's 6 tokens, got 6"):
        sample_batch(torch.arange(6), 1, 6, seed=0)
