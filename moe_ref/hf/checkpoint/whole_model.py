"""A whole transformers model with no pickle, no remote code, and no weight random or unused.

transformers loads all but the packed experts. In their place it gets zeros that take no memory,
and then they are read, one projection at a time.
"""

import copy
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_ref import weights
from moe_ref._checks import check_choice
from moe_ref._compat import convert_tensors, key_renamer
from moe_ref._io import import_extra, open_model, read_json
from moe_ref._tensors import FLOATS
from moe_ref.backends.choice import BACKENDS
from moe_ref.hf.backend import use_backend
from moe_ref.hf.checkpoint.block_state import PER_EXPERT, Source, matrices_of
from moe_ref.hf.checkpoint.reader import (
    ACTIVATION_SCALES,
    read_blocks,
    read_matrices,
    read_weight,
    weight_keys,
)
from moe_ref.hf.checkpoint.shards import find_shards, open_shards
from moe_ref.hf.interface import is_interface_experts
from moe_ref.presets.keys import text_model_keys
from moe_ref.presets.outline import check_limits
from moe_ref.presets.quantization import read_settings, stated_format
from moe_ref.weights import Quantized
from moe_ref.weights.formats import FORMATS
from moe_ref.weights.parameter import frozen

# Keys through which a config can name code, kernels or a weights file.
_NOT_TAKEN = re.compile(
    r"_*(auto_map|transformers_weights|quantization_config|(attn|experts)_impl)"
)
# Weights that a text does not pass on its way through the model: heads, and other senses.
_NOT_REACHED = re.compile(
    r"(^|[._])(lm_head.*\.(weight|bias)$|mtp|visual|vision|audio|multi_?modal|talker|code2wav)"
)
_ONE_MATRIX = re.compile(r"(.*experts)\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")


def load_model(
    path: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    backend: str = "auto",
) -> Any:
    """Load a transformers model onto our experts.

    Quantised experts stay packed, and ``quantize`` packs others as they are read.
    Each packed projection is a frozen parameter with its usual name, shape and dtype. So the model
    generates, moves with ``.to`` and takes PEFT's adapters, and ``save_pretrained`` writes the
    experts packed. Other quantised weights, such as attention's, are expanded. No kernel is
    downloaded, no pickle is read, and no code that the config names is run.

    Args:
        path: A folder with a ``config.json`` and safetensors weights, or a name on the hub.
        quantize: A format of :func:`~moe_ref.weights.quantize`, for the routed experts. A
            quantised checkpoint needs none, and takes only its own.
        dtype: Of all that is not packed, and of the experts' arithmetic. By default the config's.
        device: Where the model goes, and where the experts are quantised.
        backend: As for :func:`use_backend`.
    """
    check_choice("backend", backend, BACKENDS)
    if quantize is not None:
        check_choice("quantize", quantize, FORMATS)
    if dtype not in (None, *FLOATS):
        raise TypeError(f"dtype must be one of {FLOATS}, got {dtype!r}")
    return use_backend(Loader(path).model(quantize, dtype, device), backend)


class Loader:
    """Reads the config at once, and the weights on request."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if (folder := Path(path).expanduser()).is_file():
            raise ValueError(f"the model must be a folder or a hub name, got the file {path}")
        self.name = str(folder if folder.exists() else path)
        self._values, self._locate = open_model(path)
        values = _decoded(self._values)
        check_limits(text_model_keys(values))
        self._library = library = import_extra("transformers")
        if str(values.get("model_type")) not in library.CONFIG_MAPPING:
            raise ValueError(
                f"model_type must be one that transformers {library.__version__} has built in, "
                f"as remote code is never run, got {values.get('model_type')!r}"
            )
        if self._locate("adapter_config.json"):
            raise ValueError(f"{path} holds an adapter; merge it, and save that model on its own")
        self._settings = read_settings(self._values, self._locate)
        stated_format(self._settings)  # to refuse what is unknown before any weight is fetched
        self.config = library.CONFIG_MAPPING[values["model_type"]].from_dict(values)

    def skeleton(self) -> Any:
        """The model without weights; of one with several senses, maybe the text part."""
        causal = type(self.config) in self._library.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = self._library.AutoModelForCausalLM if causal else self._library.AutoModel
        with torch.device("meta"):
            return kind.from_config(copy.deepcopy(self.config), trust_remote_code=False)

    def model(self, quantize: str | None, dtype: Any, device: torch.device | str) -> Any:
        dtype = dtype or self.config.dtype or self.config.get_text_config().dtype or torch.bfloat16
        if not (shards := find_shards(self._locate, self._values)):
            raise ValueError(f"{self.name} must hold safetensors weights; pickles are not read")
        skeleton = use_backend(self.skeleton())  # which refuses a model without experts
        source = _open(shards)
        is_packed = weight_keys(source)
        to_pack = _experts_to_pack(skeleton, is_packed, everything=quantize is not None)

        packed = {key for keys in to_pack.values() for key in keys}
        wide = is_packed.keys() - packed
        state = {key: self._read_wide(source, key, is_packed[key], dtype) for key in sorted(wide)}
        for name in to_pack:
            state[name] = torch.zeros((), dtype=dtype).expand(skeleton.get_parameter(name).shape)
        model = self._from_state(skeleton, state, dtype)
        del state
        for name, keys in to_pack.items():
            source = _open(shards, source.left)  # afresh, to let go of the pages that were read
            path, _, attribute = name.rpartition(".")
            experts = model.get_submodule(path)
            weight = _packed(self._read(source, model, name, keys).to(device), name, quantize)
            setattr(experts, attribute, frozen(weight, dtype, experts.is_transposed))
        self._refuse("unused", (key for key in source.left if not _NOT_REACHED.search(key)))
        if to_pack:
            from moe_ref.hf.checkpoint.writer import PackedSaver  # its base class is transformers'

            model.hf_quantizer = PackedSaver(_scheme(packed))
        return model.to(device)

    def _read_wide(self, source: Source, key: str, packed: bool, dtype: torch.dtype) -> Tensor:
        if not packed:
            return source.take(None, key, dtypes=None)
        weight: Any = read_weight(source, key, self._settings)
        return weight.dequantize(dtype)[0 if key.endswith(".weight") else ...]

    def _read(self, source: Source, model: Any, name: str, keys: list[str]) -> Tensor | Quantized:
        """One projection, as ``[E, out, in]``."""
        path, _, projection = name.rpartition(".")
        wanted, transposed = model.get_parameter(name), model.get_submodule(path).is_transposed
        shape = wanted.mT.shape if transposed else wanted.shape
        if match := _ONE_MATRIX.fullmatch(keys[0]):
            names = matrices_of(projection, PER_EXPERT[_scheme(keys)])
            return read_matrices(source, match[1], names, shape, self._settings)
        if f"{keys[0]}_blocks" in source.left:
            return read_blocks(source, keys[0], shape)
        stacks: dict[str, Any] = {key: read_weight(source, key, self._settings) for key in keys}
        weight = stacks[keys[0]]
        if isinstance(weight, Quantized):  # what the family does to the weights, tried on the codes
            weight = _turned_as(weight, convert_tensors(model, name, {keys[0]: weight.codes}), name)
            weight = _turned_as(weight, weight.codes.mT, name) if transposed else weight
        else:
            weight = convert_tensors(model, name, stacks)
            weight = weight.mT if transposed else weight
        self._refuse("of another shape", [] if weight.shape == shape else keys)
        return weight

    def _from_state(self, skeleton: Any, state: dict[str, Tensor], dtype: torch.dtype) -> Any:
        generation = None
        if path := self._locate("generation_config.json"):
            generation = self._library.GenerationConfig.from_dict(read_json(path))
        model, loading = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=state,
            dtype=dtype,
            generation_config=generation,
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to name them below
        )
        self._refuse("missing", loading["missing_keys"])
        self._refuse("of another shape", (key for key, *_ in loading["mismatched_keys"]))
        unused = (key for key in loading["unexpected_keys"] if not _NOT_REACHED.search(key))
        self._refuse("unused", unused)
        model.name_or_path = model.config.name_or_path = self.name  # for an adapter's config
        return model

    def _refuse(self, fault: str, keys: Iterable[str]) -> None:
        if found := sorted(keys):
            raise ValueError(
                f"the weights of {self.name} must fit its config, but {len(found)} are "
                f"{fault}, such as {found[0]}"
            )


def _experts_to_pack(
    skeleton: Any, is_packed: dict[str, bool], everything: bool
) -> dict[str, list[str]]:
    """For each projection that will be packed, the keys of its weights in the files."""
    projections = {
        f"{path}.{name}"
        for path, module in skeleton.named_modules()
        if is_interface_experts(module)
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    }
    rename, found = functools.cache(key_renamer(skeleton)), defaultdict(list)
    for key in is_packed if everything or any(is_packed.values()) else ():
        names = [key]
        if match := _ONE_MATRIX.fullmatch(key):  # in any family, whatever its own files hold
            ours = ["down_proj"] if match[2] in ("down_proj", "w2") else ["gate_up_proj", "up_proj"]
            names = [f"{match[1]}.{name}" for name in ours]
        if name := next((name for name in map(rename, names) if name in projections), None):
            found[name].append(key)
    return {
        name: keys for name, keys in found.items() if everything or any(map(is_packed.get, keys))
    }


def _scheme(keys: Iterable[str]) -> str:
    return "w1_w3_w2" if any(re.search(r"\.w\d\.", key) for key in keys) else "gate_up_down"


def _packed(weight: Tensor | Quantized, name: str, format: str | None) -> Quantized:
    if isinstance(weight, Tensor):
        return weights.quantize(weight, str(format))
    if format not in (None, weight.format):
        raise ValueError(
            f"quantize must be {weight.format!r} or None, as {name} is stored so and would be "
            f"rounded twice, got {format!r}"
        )
    return weight


def _turned_as(weight: Quantized, codes: Tensor, name: str) -> Quantized:
    """``weight`` or its transpose, whichever has these FP8 ``codes``."""
    if codes.view(torch.uint8).equal(weight.codes.view(torch.uint8)):
        return weight
    if codes.view(torch.uint8).equal(weight.codes.mT.view(torch.uint8)):
        scales, block = weight.scales.mT.contiguous(), (weight.block[1], weight.block[0])
        return Quantized("fp8_block", codes.contiguous(), scales, block)
    raise ValueError(f"{name} must be stored whole to stay packed, but transformers rearranges it")


def _open(shards: list[Path], keys: Iterable[str] | None = None) -> Source:
    files = open_shards(shards)
    if keys is None:
        # Multi-token prediction is stored as further layers, which transformers does not build.
        extra_heads = tuple(key.partition("eh_proj")[0] for key in files if ".eh_proj." in key)
        keys = (
            k for k in files if not k.startswith(extra_heads) and not ACTIVATION_SCALES.search(k)
        )
    return Source(keys, lambda key: files[key].get_tensor(key), "")


def _decoded(value: Any) -> Any:
    """A config without the keys that name code, and with the floats that JSON cannot spell."""
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {k: _decoded(v) for k, v in value.items() if not _NOT_TAKEN.match(k)}
