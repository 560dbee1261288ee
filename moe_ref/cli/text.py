"""A text file as a stream of tokens, each with the characters that it stands for."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from moe_ref._io import import_extra

_SEGMENT = 2**14  # characters given to the tokenizer at a time


def load_tokenizer(model: str, config: Any) -> Any:
    auto = import_extra("transformers").AutoTokenizer
    try:
        tokenizer = auto.from_pretrained(model, config=config, trust_remote_code=False)
    except Exception as error:
        _blame_a_file(Path(model), error)
        raise ValueError(f"the tokenizer of {model} cannot be read: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # made up from the config
        raise ValueError(f"{model} must hold a tokenizer, got one with no vocabulary")
    return tokenizer


def _blame_a_file(folder: Path, cause: Exception) -> None:
    """transformers reads the tokenizer's files itself, and does not say which it could not."""
    for pattern in ("tokenizer*.json", "*tokens*.json", "vocab.json"):
        for path in folder.glob(pattern):
            try:
                json.loads(path.read_text(encoding="utf-8"))
            except ValueError as error:
                raise ValueError(
                    f"{path} must be JSON, saved as UTF-8 with no byte-order mark: {error}"
                ) from cause


def stream_tokens(pieces: Iterable[str], tokenizer: Any) -> Iterator[tuple[int, str]]:
    for segment in _segments(pieces):
        text = unicodedata.normalize("NFC", segment)  # an accent may be saved apart from its letter
        encoded = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast
        )
        if not tokenizer.is_fast:
            yield from ((token, tokenizer.decode([token])) for token in encoded["input_ids"])
            continue
        shown = 0  # tokens that split a character overlap, and the first one gets it
        for token, (_, stop) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            yield token, text[shown:stop]
            shown = max(shown, stop)


def start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text, such as a beginning-of-sequence token."""
    marked, bare = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False))
    return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []


def _segments(pieces: Iterable[str]) -> Iterator[str]:
    """Cut before a space, at places that depend on the text and not on how it was read."""
    buffer = ""
    for piece in pieces:
        buffer += piece
        while len(buffer) > _SEGMENT:
            gaps = [gap.start() for gap in re.finditer(r"(?<=\S)\s", buffer[:_SEGMENT])]
            cut = gaps[-1] if gaps else _SEGMENT
            yield buffer[:cut]
            buffer = buffer[cut:]
    if buffer:
        yield buffer
