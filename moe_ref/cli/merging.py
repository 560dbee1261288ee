"""``moe-ref merge``: write an adapter and its base model as one ordinary checkpoint."""

import argparse
import sys
from pathlib import Path

from moe_ref.cli.common import printable
from moe_ref.cli.loading import quieten_transformers
from moe_ref.hf.checkpoint.folder import check_empty
from moe_ref.hf.checkpoint.merge import Merge


def run(args: argparse.Namespace) -> None:
    out = Path(args.out).expanduser()
    check_empty(out)  # before anything is downloaded
    quieten_transformers()
    merge = Merge(args.adapter, args.quantize)
    for note in _notes(merge):
        print(printable(note), file=sys.stderr)
    try:
        merge.write(out)
    except OSError as error:
        if error.errno is None:  # one of our own, which already names its cure
            raise
        raise OSError(
            f"writing the model to {out} failed, and nothing was kept: {error}; make room on that "
            "disk, or give --out another folder"
        ) from error
    size = sum(path.stat().st_size for path in out.glob("*.safetensors")) / 2**30
    experts = f", with its experts in {args.quantize}" if args.quantize else ""
    print(printable(f"Wrote the merged model to {out} ({size:.2f} GiB){experts}"))


def _notes(merge: Merge) -> list[str]:
    notes = [f"Merging {merge.adapter.name} into {merge.base.name}"]
    if (format := merge.adapter.base_format()) and not merge.base.quantized:
        notes.append(
            f"The adapter was trained on experts that were rounded to {format}. It is added to the "
            "original weights, so the merged model's logits will differ from those in training."
        )
    if not any("token" in name or "vocab" in name for name in merge.side_files):
        notes.append("Neither the adapter nor its base model has a tokenizer, so none is written.")
    if merge.layout and (merge.format == "nvfp4" or not merge.layout.is_read):
        notes.append(
            f"transformers cannot read this family's experts in {merge.format}, so load the "
            "result with moe_ref. For a checkpoint that any library reads, leave out --quantize."
        )
    return notes
