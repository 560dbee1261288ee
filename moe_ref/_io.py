"""Reading text and JSON as people save them, and writing files safely."""

import codecs
import hashlib
import importlib
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

MAX_CONFIG_BYTES = 16 * 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def stream_text(
    path: str | os.PathLike[str], encoding: str | None = None, advice: str = "save it as UTF-8"
) -> Iterator[str]:
    """Yield a file's text in pieces, with any line ending as ``\\n`` and no byte-order mark."""
    with open(path, "rb") as file:
        encoding = encoding or _detect(file.peek(4096)[:4096])
        try:
            text = io.TextIOWrapper(file, encoding=encoding)
        except LookupError:
            raise ValueError(f"encoding must name a text encoding, got {encoding!r}") from None
        try:
            while piece := text.read(2**14):
                if "\0" in piece:
                    raise UnicodeError("it holds NUL bytes")
                yield piece.replace("\ufeff", "")
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise ValueError(
                f"{path} is not {encoding.upper()} text ({reason}); {advice}"
            ) from None


def _detect(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: every space, digit and line end has a zero byte on the same side.
    # A stray zero byte in UTF-8 must not pass for that, or the text would be read as gibberish.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(2, len(head) // 40, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def read_json(path: str | os.PathLike[str], max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """Read a JSON object. A file above ``max_bytes`` is refused before it is parsed."""
    too_large = f"{path} must be at most {max_bytes // 2**20} MiB; is it the right file?"
    if Path(path).stat().st_size > max_bytes:
        raise ValueError(too_large)
    pieces, size = [], 0
    for piece in stream_text(path):  # a pipe has no size to check
        pieces.append(piece)
        if (size := size + len(piece)) > max_bytes:
            raise ValueError(too_large)
    try:
        values = json.loads("".join(pieces))
    except (ValueError, RecursionError) as error:
        at = ""
        if isinstance(error, json.JSONDecodeError):
            rest = error.doc[error.pos : error.pos + 20]
            at = f", at {rest!r}" if rest else ", where the file ends"
        raise ValueError(f"{path} is not JSON: {error}{at}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(values).__name__}")
    return values


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Write all of ``data`` or none: a write that fails leaves an older file as it was."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        target.write_bytes(data)
        return
    for other in target.parent.glob("*.partial"):  # what a killed save left behind
        if re.fullmatch(re.escape(target.name) + r"\.[0-9a-f]+\.partial", other.name):
            with suppress(OSError):
                other.unlink()
    while not _write_and_rename(target, data):
        pass  # a save of the same file in another process took ours for abandoned


def _write_and_rename(target: Path, data: bytes) -> bool:
    """Write beside the target and rename, as a rename is all or nothing."""
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "xb") as file:
            with suppress(OSError):  # there is no older file, or the file system has no modes
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the bytes
        with suppress(FileNotFoundError):
            partial.replace(target)
            return True
        return False
    finally:
        partial.unlink(missing_ok=True)


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f'this needs transformers 5.17 or newer: pip install "moe_ref[hf]" ({error})'
        ) from error


Locate = Callable[[str], Path | None]  # from a file's name to its path, if the model has it


def in_folder(folder: Path) -> Locate:
    return lambda name: folder / name if (folder / name).exists() else None


def open_model(model: str | os.PathLike[str]) -> tuple[dict[str, Any], Locate]:
    """The config that ``model`` names, as a file, a folder or on the hub; and its other files."""
    path, name = Path(model).expanduser(), os.fspath(model)
    if path.is_dir():
        return read_json(path / "config.json"), in_folder(path)
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and path.suffix != ".json"
    if path.exists() or not is_hub_name:
        return read_json(path), in_folder(path.parent)
    hub = import_extra("huggingface_hub")

    def download(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(name, file))
        except hub.errors.EntryNotFoundError:
            return None

    try:
        config = hub.hf_hub_download(name, "config.json")
    except Exception as error:
        raise ValueError(
            f"{name} is no file or folder here, and the hub gave no config.json for it: {error}"
        ) from error
    return read_json(config), download


CHECKSUM = "sha256"  # a key of the metadata


def save_tensors(
    path: str | os.PathLike[str], tensors: Mapping[str, "Tensor"], metadata: Mapping[str, str]
) -> None:
    import safetensors.torch
    import torch

    # Copies, as safetensors refuses views and tensors that share memory.
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    sealed = {**metadata, CHECKSUM: _checksum(copies, metadata)}
    write_whole(path, safetensors.torch.save(copies, sealed))


def load_tensors(path: str | os.PathLike[str]) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """The tensors and the metadata, checked against the checksum if the file has one."""
    with open_safetensors(path) as file:
        metadata = file.metadata() or {}
        # Copies, to let go of the file.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if CHECKSUM in metadata and metadata[CHECKSUM] != _checksum(tensors, metadata):
        raise ValueError(f"{path} is damaged: what it holds does not match its checksum")
    return tensors, metadata


def open_safetensors(path: str | os.PathLike[str]) -> Any:
    """``safe_open``, with errors that name the file and the cause."""
    import safetensors

    open(path, "rb").close()  # safetensors says "os error 19" of a folder
    try:
        return safetensors.safe_open(path, framework="pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or not a whole safetensors file: {error}") from error


def _checksum(tensors: Mapping[str, "Tensor"], metadata: Mapping[str, str]) -> str:
    """Of the contents and not the file's bytes, whose layout is up to safetensors."""
    import torch

    notes = {key: value for key, value in metadata.items() if key != CHECKSUM}
    layout = {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([notes, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
