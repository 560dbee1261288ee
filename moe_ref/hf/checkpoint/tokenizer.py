"""Loading a model's tokenizer, with no remote code and with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from moe_ref._io import import_extra, read_json
from moe_ref.hf.checkpoint.source import CheckpointFiles
from moe_ref.hf.checkpoint.whole_model import ModelLoader


def load_tokenizer(loader: ModelLoader) -> Any:
    """The adapter's tokenizer if it comes with one, and otherwise the base model's."""
    files = loader.files
    if loader.adapter and loader.adapter.files.fetch(["tokenizer_config.json"])[0].exists():
        files = loader.adapter.files
    model, options = files.name, {"config": loader.config, "revision": files.commit}
    auto = import_extra("transformers").AutoTokenizer
    try:
        tokenizer = auto.from_pretrained(model, trust_remote_code=False, **options)
    except Exception as error:
        _check_tokenizer_files(Path(model), error)
        raise ValueError(f"the tokenizer of {model} cannot be read: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers invented it
        raise ValueError(f"{model} must hold a tokenizer, got one with no vocabulary")
    return tokenizer


def stop_ids(files: CheckpointFiles) -> list[int]:
    """The tokens at which the model's ``generate`` stops. Its weights need not be loaded."""
    path = files.folder / "generation_config.json"
    ids = (read_json(path) if path.exists() else files.config).get("eos_token_id")
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _check_tokenizer_files(folder: Path, cause: Exception) -> None:
    """Name the file that is not valid JSON, which transformers' own error does not do."""
    for pattern in ("tokenizer*.json", "*tokens*.json", "vocab.json"):
        for path in folder.glob(pattern):
            try:
                json.loads(path.read_text(encoding="utf-8"))
            except ValueError as error:
                raise ValueError(
                    f"{path} must be JSON, saved as UTF-8 with no byte-order mark: {error}"
                ) from cause
