"""The small files of a merged model: the tokenizer, the chat template, the processor's files."""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from moe_ref._io import check_absent_from_hub, import_extra
from moe_ref.hf.checkpoint.source import CheckpointFiles
from moe_ref.hf.checkpoint.tokenizer import load_tokenizer
from moe_ref.hf.checkpoint.whole_model import ModelLoader

_TEMPLATES = "additional_chat_templates"
_VOCABULARY = ("*.model", "*.model.v*", "*.tiktoken", "*.spm", "vocab.*", "merges.txt", "tekken.*")
_TOKENIZER_SETTINGS = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    f"{_TEMPLATES}/*.jinja",
)
_TOKENIZER = (*_VOCABULARY, *_TOKENIZER_SETTINGS)
_CODE = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*process*.py")
# Only these are copied. Other files could be weights with the old values, or a user's private data.
_WANTED = (*_TOKENIZER, *_CODE, "*_config.json", "LICEN[CS]E*", "NOTICE*", "USE_POL*")
# These describe the old weights or their training.
_STALE = ("adapter_config.json", "hf_quant_config.json", "quantize_config.json", ".*")


def side_files(loader: ModelLoader, adapter: CheckpointFiles) -> dict[str, Path]:
    """The files to copy, by their names in the merged model's folder.

    Converters read a tokenizer's files directly, and transformers does not save them as it found
    them. So the base model's files are kept as far as the adapter's tokenizer agrees with them.
    """
    base, own = _fetch(loader.files), _fetch(adapter)
    if "tokenizer_config.json" not in own or adapter.folder == loader.files.folder:
        return base
    own = {name: path for name, path in own.items() if _matches(name, _TOKENIZER)}
    try:
        original = load_tokenizer(ModelLoader(loader.files.folder))
    except ValueError:  # there is none, or it needs remote code, so there is nothing to compare
        return _without(base, _TOKENIZER_SETTINGS) | own
    trained = load_tokenizer(loader)
    if _vocabulary(trained) != _vocabulary(original):
        return _without(base, _TOKENIZER) | own
    if _behaviour(trained) != _behaviour(original):
        return _without(base, _TOKENIZER_SETTINGS) | own
    return base


def _fetch(files: CheckpointFiles) -> dict[str, Path]:
    folder = files.folder
    if files.hub_name:
        try:
            import_extra("huggingface_hub").snapshot_download(
                files.hub_name,
                revision=folder.name,
                allow_patterns=list(_WANTED),
                ignore_patterns=[*_STALE, "*/*.json", "*/*.model", "*/*.txt", "*/*.py"],
            )
        except Exception as error:  # the hub's HTTP client raises errors with no common base class
            raise ValueError(
                f"downloading the tokenizer and the other small files of {files.name} failed: "
                f"{error}"
            ) from error
        if not (folder / "tokenizer_config.json").exists():
            check_absent_from_hub(files.hub_name, "tokenizer_config.json", folder.name)
    paths = (*folder.glob("*"), *folder.glob(f"{_TEMPLATES}/*"))
    found = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return {name: path for name, path in _without(found, _STALE).items() if _matches(name, _WANTED)}


def _vocabulary(tokenizer: Any) -> dict[str, int]:
    """Without the added tokens, which have files of their own."""
    return {token: id for token, id in tokenizer.get_vocab().items() if id < tokenizer.vocab_size}


def _behaviour(tokenizer: Any) -> list[Any]:
    """All that decides which ids a text or a conversation becomes."""
    rules = {}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Padding and truncation here are only the settings of the tokenizer's last call.
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    special = tokenizer.special_tokens_map, sorted(tokenizer.all_special_tokens)
    return [rules, special, tokenizer.get_added_vocab(), tokenizer.chat_template]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _without(files: dict[str, Path], patterns: tuple[str, ...]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if not _matches(name, patterns)}
