"""Loading a whole transformers model, with no pickle, no remote code and no weight left random.

transformers loads everything except the quantised experts. In their place it gets zeros that take
no memory. We then read those experts one projection at a time, so that a model which is quantised
while it loads is never in memory unquantised.
"""

import copy
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moe_ref import weights
from moe_ref._checks import check_choice
from moe_ref._compat import convert_tensors, key_renamer
from moe_ref._io import find_model, import_extra, is_hub_name, read_json
from moe_ref._models.transformers_block import is_interface_experts
from moe_ref._tensors import FLOATS
from moe_ref.backends.table import BACKENDS
from moe_ref.hf.checkpoint.reader import (
    expert_modules,
    list_weights,
    read_dequantized,
    read_per_expert,
    read_stack,
)
from moe_ref.hf.checkpoint.source import CheckpointFiles, Source
from moe_ref.hf.experts_backend import use_backend
from moe_ref.presets.families import text_model_keys
from moe_ref.presets.outline import check_limits
from moe_ref.weights import Quantized
from moe_ref.weights.formats import FORMATS
from moe_ref.weights.parameter import frozen

# Config keys that could make transformers run remote code, fetch kernels or open other files.
_UNSAFE_CONFIG_KEY = re.compile(
    r"_*(auto_map|transformers_weights|quantization_config|(attn|experts)_impl)"
)
# Weights that may go unused, because the text layers do not depend on them: output heads,
# multi-token prediction, and vision or audio towers.
_MAY_GO_UNUSED = re.compile(
    r"(^|[._])(lm_head.*\.(weight|bias)$|mtp|visual|vision|audio|multi_?modal|talker|code2wav)"
)
_PER_EXPERT_KEY = re.compile(
    r"(?P<experts>.*experts)\.\d+\.(?P<matrix>gate_proj|up_proj|down_proj|w1|w2|w3)\.weight"
)


def load_model(
    path: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    backend: str = "auto",
) -> Any:
    """Load a transformers model, and run its experts on our backend.

    Experts that are stored quantised stay quantised, and ``quantize`` quantises the others as they
    are read. Each quantised projection is a frozen parameter with its usual name, shape and dtype.
    So the model generates, moves with ``.to`` and takes PEFT's adapters, and ``save_pretrained``
    writes the experts quantised. Other quantised weights, such as attention's, are dequantised.
    No kernel is downloaded, no pickle is read, and no code that the config names is run.

    Args:
        path: A folder with a ``config.json`` and safetensors weights, or a name on the hub.
        quantize: A format of :func:`~moe_ref.weights.quantize`, for the routed experts. For a
            quantised checkpoint, leave it out or name the checkpoint's own format.
        dtype: The dtype of the unquantised weights and of the experts' arithmetic. By default it
            is the one in the config.
        device: Where the model goes, and where the experts are quantised.
        backend: As for :func:`use_backend`.
    """
    check_choice("backend", backend, BACKENDS)
    if quantize is not None:
        check_choice("quantize", quantize, FORMATS)
    if dtype not in (None, *FLOATS):
        raise TypeError(f"dtype must be one of {FLOATS}, got {dtype!r}")
    return use_backend(ModelLoader(path).load(quantize, dtype, device), backend)


class ModelLoader:
    """Checks a model's config at once, so that a bad one fails before any weight is fetched."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        hub_name, folder = os.fspath(path) if is_hub_name(path) else None, find_model(path)
        if folder.is_file():
            raise ValueError(f"the model must be a folder or a hub name, got the file {path}")
        self.name = hub_name or str(folder)
        values = _safe_config(read_json(folder / "config.json"))
        check_limits(text_model_keys(values))
        transformers = import_extra("transformers")
        if str(values.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"model_type must be one that transformers {transformers.__version__} has built "
                f"in, as remote code is never run, got {values.get('model_type')!r}"
            )
        if (folder / "adapter_config.json").exists():
            raise ValueError(f"{path} holds an adapter; merge it, and save that model on its own")
        self._files = CheckpointFiles(folder, hub_name=hub_name)
        self._files.quantization()  # refuses an unknown scheme
        self.config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)

    def empty_model(self) -> Any:
        """The model on the meta device. For a multimodal model, this may be its text part only."""
        transformers = import_extra("transformers")
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto_class = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        with torch.device("meta"):
            return auto_class.from_config(copy.deepcopy(self.config), trust_remote_code=False)

    def load(self, quantize: str | None, dtype: Any, device: torch.device | str) -> Any:
        """The model with its weights. The arguments are those of :func:`load_model`."""
        dtype = dtype or self.config.dtype or self.config.get_text_config().dtype or torch.bfloat16
        empty = use_backend(self.empty_model())  # refuses a model without experts
        source = self._files.open()
        source.unread -= _multi_token_prediction_keys(source.unread)
        unquantized, quantized = list_weights(source)
        projections = _projections_to_quantize(empty, unquantized, quantized, bool(quantize))
        expert_keys = {key for keys in projections.values() for key in keys}

        state = {}
        for key in sorted((unquantized | quantized) - expert_keys):
            if key in quantized:
                state[key] = read_dequantized(source, key, dtype)
            else:
                state[key] = source.take(None, key, dtypes=None)
        for name in projections:
            state[name] = torch.zeros((), dtype=dtype).expand(empty.get_parameter(name).shape)
        model = self._from_state(empty, state, dtype)
        del state

        for name, keys in projections.items():
            # Opening the files again unmaps the pages that the last projection was read from.
            unread, source = source.unread, self._files.open()
            source.unread = unread
            weight = _quantized(_read(source, model, name, keys).to(device), name, quantize)
            path, _, attribute = name.rpartition(".")
            experts = model.get_submodule(path)
            setattr(experts, attribute, frozen(weight, dtype, experts.is_transposed))
        self._refuse_unused(source.unread)
        if projections:
            from moe_ref.hf.checkpoint.quantizer import ExpertsQuantizer  # imports transformers

            model.hf_quantizer = ExpertsQuantizer(_per_expert_scheme(expert_keys))
        return model.to(device)

    def _from_state(self, empty: Any, state: dict[str, Tensor], dtype: torch.dtype) -> Any:
        generation = None
        if (path := self._files.folder / "generation_config.json").exists():
            generation = import_extra("transformers").GenerationConfig.from_dict(read_json(path))
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=state,
            dtype=dtype,
            generation_config=generation,
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that we can name them below
        )
        self._refuse("missing", report["missing_keys"])
        self._refuse("of another shape", (key for key, *_ in report["mismatched_keys"]))
        self._refuse_unused(report["unexpected_keys"])
        # PEFT copies this name into an adapter's config.
        model.name_or_path = model.config.name_or_path = self.name
        return model

    def _refuse_unused(self, keys: Iterable[str]) -> None:
        self._refuse("unused", (key for key in keys if not _MAY_GO_UNUSED.search(key)))

    def _refuse(self, fault: str, keys: Iterable[str]) -> None:
        if found := sorted(keys):
            raise ValueError(
                f"the weights of {self.name} must fit its config, but {len(found)} are "
                f"{fault}, such as {found[0]}"
            )


def _projections_to_quantize(
    model: Any, unquantized: set[str], quantized: set[str], quantize_all: bool
) -> dict[str, list[str]]:
    """For each projection that will be quantised in memory, the keys of its stored weights."""
    if not quantized and not quantize_all:
        return {}
    projections = {
        f"{path}.{name}"
        for path, module in model.named_modules()
        if is_interface_experts(module)
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    }
    rename, keys_of = functools.cache(key_renamer(model)), defaultdict(list)
    for key in sorted(unquantized | quantized):
        candidates = [key]
        # We save per-expert matrices even for families in which transformers expects stacks.
        if match := _PER_EXPERT_KEY.fullmatch(key):
            is_down = match["matrix"] in ("down_proj", "w2")
            names = ["down_proj"] if is_down else ["gate_up_proj", "up_proj"]
            candidates = [f"{match['experts']}.{name}" for name in names]
        if name := next((name for name in map(rename, candidates) if name in projections), None):
            keys_of[name].append(key)
    return {name: keys for name, keys in keys_of.items() if quantize_all or quantized & set(keys)}


def _read(source: Source, model: Any, name: str, keys: list[str]) -> Tensor | Quantized:
    """Read the model's projection ``name`` from the stored ``keys``, as ``[E, out, in]``."""
    path, _, projection = name.rpartition(".")
    parameter, transposed = model.get_parameter(name), model.get_submodule(path).is_transposed
    shape = parameter.mT.shape if transposed else parameter.shape
    if match := _PER_EXPERT_KEY.fullmatch(keys[0]):
        modules = expert_modules(match["experts"], projection, _per_expert_scheme(keys), shape[0])
        return read_per_expert(source, modules, shape)
    convert = functools.partial(convert_tensors, model, name)
    return read_stack(source, keys, shape, transposed, convert)


def _per_expert_scheme(keys: Iterable[str]) -> str:
    return "w1_w3_w2" if any(re.search(r"\.w\d\.", key) for key in keys) else "gate_up_down"


def _quantized(weight: Tensor | Quantized, name: str, format: str | None) -> Quantized:
    if isinstance(weight, Tensor):
        return weights.quantize(weight, str(format))
    if format not in (None, weight.format):
        raise ValueError(
            f"quantize must be {weight.format!r} or None, because {name} is stored in that format "
            f"and would be rounded twice, got {format!r}"
        )
    return weight


def _multi_token_prediction_keys(keys: set[str]) -> set[str]:
    """DeepSeek and GLM store these modules as extra layers, which transformers does not build."""
    layers = tuple(key.partition("eh_proj")[0] for key in keys if ".eh_proj." in key)
    return {key for key in keys if key.startswith(layers)}


def _safe_config(value: Any) -> Any:
    """Drop a config's unsafe keys, and decode transformers' spelling of infinity and NaN."""
    if isinstance(value, list):
        return [_safe_config(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {k: _safe_config(v) for k, v in value.items() if not _UNSAFE_CONFIG_KEY.match(k)}
