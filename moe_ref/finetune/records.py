"""Reading a file of training data, one record at a time, so that memory does not grow with it.

The JSON loader of ``datasets`` reads a JSON array whole, and its errors do not give a line of the
file. So JSON is read here, and ``datasets`` takes over once the records are tokenised.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from moe_ref._io import stream_text

MAX_RECORD_CHARACTERS = 2**24  # this is about four million tokens
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_STARTS_WITH_A_RECORD = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')


class Record(NamedTuple):
    place: str  # such as "chats.jsonl, line 7"
    values: Any


def is_plain_text(path: Path, encoding: str) -> bool:
    """Whether the file is one long text, and not a list of records."""
    if path.exists() and not path.is_file():
        raise ValueError(f"the data must be one regular file, got the folder or pipe {path}")
    if (suffix := path.suffix.lower()) in (".csv", ".tsv", ".xlsx", ".arrow", ".gz", ".zip"):
        raise ValueError(
            f"the data must be JSONL, JSON, Parquet or plain text, got the {suffix} file {path}; "
            "unpack it, or convert it to JSONL"
        )
    if suffix in (".json", ".jsonl", ".ndjson", ".parquet"):
        return False
    return not _STARTS_WITH_A_RECORD.match(next(stream_text(path, encoding), ""))


def read_records(path: Path, encoding: str) -> Iterator[Record]:
    if path.suffix.lower() == ".parquet":
        return _parquet_records(path)
    return _json_records(path, encoding)


def _parquet_records(path: Path) -> Iterator[Record]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", row)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is damaged or is not a Parquet file: {error}") from None


def _json_records(path: Path, encoding: str) -> Iterator[Record]:
    """Read JSON values that follow each other, either one on each line or inside one array."""
    text, is_in_array = _Text(stream_text(path, encoding)), False
    while character := text.next_character():
        place = f"{path}, line {text.line}"
        if character == ("]" if is_in_array else "["):
            is_in_array = not is_in_array
            text.advance(1)
        else:
            yield Record(place, _next_value(text, place))
    if is_in_array:
        raise ValueError(f"{path} ends before its closing ']'; was the file cut off?")


def _next_value(text: "_Text", place: str) -> Any:
    while True:
        try:
            value, end = json.JSONDecoder().raw_decode(text.unread)
        except RecursionError:
            raise ValueError(f"{place}: the record is nested too deeply") from None
        except json.JSONDecodeError as error:
            # The rest of the record may simply not have been read yet.
            if len(text.unread) <= MAX_RECORD_CHARACTERS and text.read_more():
                continue
            if error.pos > MAX_RECORD_CHARACTERS // 2 or "\n" not in text.unread[error.pos :]:
                _check_size(text.unread, place)
            found = text.unread[error.pos : error.pos + 20]
            raise ValueError(
                f"{place}: the record is not valid JSON ({error.msg.removesuffix(' at')}, in line "
                f"{text.line + error.lineno - 1} at {repr(found) if found else 'the end'})"
            ) from None
        _check_size(text.unread[:end], place)
        text.advance(end)
        return value


def _check_size(record: str, place: str) -> None:
    if len(record) > MAX_RECORD_CHARACTERS:
        raise ValueError(
            f"{place}: a record must have at most {MAX_RECORD_CHARACTERS:,} characters; write "
            "each chat or document as a record of its own"
        )


class _Text:
    """The part of a file that has been read but not yet parsed, and the line where it starts."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.pieces, self.unread, self.line = pieces, "", 1

    def read_more(self) -> bool:
        """Double the unread text, so that a long record is parsed only a few times."""
        before = len(self.unread)
        for piece in self.pieces:
            self.unread += piece
            if len(self.unread) > 2 * before:
                break
        return len(self.unread) > before

    def advance(self, count: int) -> None:
        self.line += self.unread.count("\n", 0, count)
        self.unread = self.unread[count:]

    def next_character(self) -> str:
        """Skip spaces and commas. The result is empty at the end of the file."""
        while True:
            self.advance(_BETWEEN_RECORDS.match(self.unread).end())  # type: ignore[union-attr]
            if self.unread or not self.read_more():
                return self.unread[:1]
