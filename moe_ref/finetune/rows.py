"""Keeping the samples on disk, and packing them into the rows of a batch.

The samples are tokenised and stored before the model loads, so that a bad record is reported at
once. They are packed afterwards, because only the loaded model can tell whether packing is safe.
Both passes hold about a million tokens in memory, however long the file is.
"""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import datasets
import pyarrow
import trl

from moe_ref.finetune.samples import Sample

IGNORED = -100  # the label of a token that the loss leaves out
HOLD_OUT_EVERY, MOST_HELD_OUT = 20, 64
_CHUNK_TOKENS = 2**20
_IDS = pyarrow.list_(pyarrow.int32())
_SCHEMA = pyarrow.schema({"input_ids": _IDS, "labels": _IDS})

Row = dict[str, list[int]]


class StoredSamples:
    """Writes the samples into ``folder``, cut to ``length`` tokens, and counts what it sees.

    Every 20th sample is held out of training, until there are 64 of those.
    """

    def __init__(self, samples: Iterable[Sample], length: int, folder: Path) -> None:
        self.folder, self.length = folder, length
        self.count = self.tokens = self.trained_tokens = self.longest = 0  # for training
        self.cut = self.cut_tokens = self.dropped = 0
        self.first: list[Row] = []
        self.held_out: list[Row] = []
        digest = hashlib.sha256()
        with pyarrow.ipc.new_stream(str(folder / "samples.arrow"), _SCHEMA) as file:
            for chunk in _chunks(self._for_training(samples)):
                file.write(pyarrow.RecordBatch.from_pylist(chunk, _SCHEMA))
                digest.update(str(chunk).encode())
        self.fingerprint = digest.hexdigest()

    def _for_training(self, samples: Iterable[Sample]) -> Iterator[Row]:
        for number, row in enumerate(filter(None, map(self._cut, samples)), 1):
            if number % HOLD_OUT_EVERY == 0 and len(self.held_out) < MOST_HELD_OUT:
                self.held_out.append(row)
                continue
            if len(self.first) < HOLD_OUT_EVERY:
                self.first.append(row)
            self.count += 1
            self.tokens += len(row["labels"])
            self.trained_tokens += len(row["labels"]) - row["labels"].count(IGNORED)
            self.longest = max(self.longest, len(row["labels"]))
            yield row

    def _cut(self, sample: Sample) -> Row | None:
        ids = sample.ids[: self.length]
        labels = [n if keep else IGNORED for n, keep in zip(ids, sample.trained, strict=False)]
        labels[:1] = [IGNORED]  # No token comes before the first, so nothing predicts it.
        is_useful = labels.count(IGNORED) < len(labels)
        if len(sample.ids) > self.length:
            self.cut += 1
            self.dropped += not is_useful
            self.cut_tokens += len(sample.ids) - len(ids) * is_useful
        return {"input_ids": ids, "labels": labels} if is_useful else None

    def unpacked(self) -> datasets.Dataset:
        return datasets.Dataset.from_file(str(self.folder / "samples.arrow"))

    def packed(self, row_length: int) -> datasets.Dataset:
        """Rows of whole samples. The column ``seq_lengths`` says where each sample ends."""
        path, schema = (
            str(self.folder / "rows.arrow"),
            _SCHEMA.append(pyarrow.field("seq_lengths", _IDS)),
        )
        # TRL could pack the whole file, but it would map all of it into memory to do so.
        with (
            pyarrow.OSFile(str(self.folder / "samples.arrow")) as source,
            pyarrow.ipc.new_stream(path, schema) as file,
        ):
            for chunk in pyarrow.ipc.open_stream(source):
                samples = datasets.Dataset(pyarrow.table(chunk), fingerprint="samples")
                options = {"batch_size": None, "new_fingerprint": "rows"}
                rows = trl.pack_dataset(samples, row_length, "bfd", options)
                file.write(rows.data.table.cast(schema))
        return datasets.Dataset.from_file(path)


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    tokens = 0
    for row in rows:
        chunk.append(row)
        if (tokens := tokens + len(row["labels"])) >= _CHUNK_TOKENS:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk
