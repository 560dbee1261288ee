"""One layer out of a safetensors checkpoint, without building the model."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moe_ref._checks import check_choice, check_type
from moe_ref._io import in_folder, read_json
from moe_ref.config import MoEConfig
from moe_ref.hf.checkpoint.block_state import (
    EXPERT_KEYS,
    PER_EXPERT,
    ROUTER_KEYS,
    SCHEMES,
    Source,
    fill,
    first_projection,
    matrices_of,
    read_block,
)
from moe_ref.hf.checkpoint.reader import (
    ACTIVATION_SCALES,
    read_blocks,
    read_matrices,
    read_weight,
    weight_keys,
)
from moe_ref.hf.checkpoint.shards import find_shards, open_shards
from moe_ref.layer import MoELayer
from moe_ref.presets.families import FAMILIES, family_config
from moe_ref.presets.keys import text_model_keys
from moe_ref.presets.quantization import Settings, read_settings, stated_format
from moe_ref.weights import Quantized
from moe_ref.weights.parameter import PackedWeight

_TELLTALES = {
    "experts.0.down_proj.weight": "gate_up_down",
    "experts.0.w2.weight": "w1_w3_w2",
    "experts.0.down_proj.weight_packed": "gate_up_down",
    "experts.0.w2.weight_packed": "w1_w3_w2",
    "experts.down_proj_blocks": "gpt_oss",
    "input_linear.weight": "granite",
    "experts.mlp.w1": "dbrx",
}


def load_layer(
    checkpoint: str | os.PathLike[str],
    prefix: str,
    config: MoEConfig | None = None,
    *,
    scheme: str | None = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> MoELayer:
    """Return the layer whose keys start with ``prefix``: router, experts and shared expert.

    Only that layer's tensors are read. A key that is missing, unknown or of another shape
    raises, so no weight is left random.

    Args:
        checkpoint: A ``.safetensors`` file, or a model's folder, sharded or not.
        prefix: The block's name in the file, such as ``"model.layers.3.mlp"``.
        config: What the layer computes. By default it is read from the ``config.json`` beside it.
        scheme: How the experts are stored: ``"gate_up_down"`` or ``"w1_w3_w2"`` (a module for
            each), ``"fused"``, ``"fused_transposed"``, ``"gpt_oss"``, ``"granite"`` or
            ``"dbrx"``. By default the keys say; where they cannot, ``config.json`` has to.
        backend: As for :class:`~moe_ref.MoELayer`.
        device: Where to put the layer.
        dtype: Its dtype; by default the file's.
    """
    source = _open(Path(checkpoint), prefix)
    config, scheme, settings = _describe(Path(checkpoint), source, config, scheme)
    experts = _read_experts(source, config, scheme, settings)
    wide = next(
        (source.peek(key).dtype for key in ROUTER_KEYS if key in source.left), torch.float32
    )
    for key, packed in weight_keys(source).items():
        if packed:  # the shared expert's
            weight: Any = read_weight(source, key, settings)
            source.put(key, weight.dequantize(dtype or wide)[0])
    frozen = [name for name, weight in experts.items() if isinstance(weight, Quantized)]
    experts |= {name: PackedWeight(experts[name], wide) for name in frozen}
    layer = MoELayer(config, backend, device="meta", dtype=dtype)
    for name in frozen:
        layer.experts.get_parameter(name).requires_grad_(False)
    fill(layer, read_block(source, config, scheme, experts))
    return layer.to(device=device, dtype=dtype)


def load_experts(
    checkpoint: str | os.PathLike[str],
    prefix: str,
    config: MoEConfig | None = None,
    *,
    scheme: str | None = None,
) -> dict[str, Any]:
    """Return the routed experts alone, in our layout, for ``layer.experts.load_state_dict``.

    The arguments are those of :func:`load_layer`. It suits a router that ours cannot stand for.

    A quantised projection stays packed, as a :class:`~moe_ref.weights.Quantized`. Pass it to
    :func:`~moe_ref.apply_experts`.
    """
    source = _open(Path(checkpoint), prefix)
    state = _read_experts(source, *_describe(Path(checkpoint), source, config, scheme))
    source.check_all_taken(under=EXPERT_KEYS)
    return state


def _read_experts(
    source: Source, config: MoEConfig, scheme: str, settings: Settings
) -> dict[str, Any]:
    """The experts' state, with a ``Quantized`` for each projection that has scales."""
    if not any("scale" in key for key in source.left if key.startswith(EXPERT_KEYS)):
        return {key: value.contiguous() for key, value in SCHEMES[scheme](source, config).items()}
    if scheme not in ("gpt_oss", *PER_EXPERT):
        raise ValueError(
            f"packed experts must have scheme 'gpt_oss' or {[*PER_EXPERT]}, got {scheme!r}"
        )
    (first, halves), size, hidden = first_projection(config), config.expert_size, config.hidden_size
    state: dict[str, Any] = {}
    for name, rows, columns in ((first, halves * size, hidden), ("down", hidden, size)):
        key, shape = f"{name}_proj", (config.num_experts, rows, columns)
        if scheme == "gpt_oss":  # whose gate and up rows alternate
            order = torch.arange(rows, device="cpu")
            order = torch.cat([order[0::2], order[1::2]]) if name == "gate_up" else order
            stored = read_blocks(source, f"experts.{key}", shape)
            state[key] = replace(
                stored, codes=stored.codes[:, order], scales=stored.scales[:, order]
            )
            if config.linear_bias:
                state[f"{name}_bias"] = source.take(shape[:2], f"experts.{key}_bias")[:, order]
            continue
        names = matrices_of(key, PER_EXPERT[scheme])
        state[key] = read_matrices(source, "experts", names, shape, settings)
        if config.linear_bias:
            keys = [f"experts.{e}.{each}.bias" for e in range(shape[0]) for each in names]
            biases = [source.take((rows // len(names),), key) for key in keys]
            state[f"{name}_bias"] = torch.cat(biases).view(shape[:2])
    return state


def _open(checkpoint: Path, prefix: str) -> Source:
    check_type("prefix", prefix, str)
    prefix = prefix.rstrip(".") + "." if prefix else ""
    files = open_shards(_shards(checkpoint, prefix) if checkpoint.is_dir() else [checkpoint])
    names = [key.removeprefix(prefix) for key in files if key.startswith(prefix)]
    names = [name for name in names if not ACTIVATION_SCALES.search(name)]
    if not any(name.startswith(EXPERT_KEYS) for name in names):
        blocks = {m[1] for key in files if (m := re.match(r"(.*)\.(experts|input_l)", key))}
        raise ValueError(
            f"prefix must name an MoE block, such as {sorted(blocks)[:3]}, got {prefix[:-1]!r}"
        )
    # A copy, as a tensor may be a view of a file that the caller goes on to overwrite.
    return Source(
        names, lambda name: files[prefix + name].get_tensor(prefix + name).clone(), prefix
    )


def _shards(folder: Path, prefix: str) -> list[Path]:
    locate = in_folder(folder)
    config = read_json(path) if (path := locate("config.json")) else {}
    if not (paths := find_shards(locate, config, prefix) or sorted(folder.glob("*.safetensors"))):
        raise ValueError(f"{folder} must hold .safetensors files; pickled weights are not read")
    return paths


def _describe(
    checkpoint: Path, source: Source, config: MoEConfig | None, scheme: str | None
) -> tuple[MoEConfig, str, Settings]:
    path = (checkpoint if checkpoint.is_dir() else checkpoint.parent) / "config.json"
    settings = {}
    if any("scale" in key or "qweight" in key for key in source.left):
        settings = read_settings(read_json(path) if path.exists() else {}, in_folder(path.parent))
        stated_format(settings)  # to refuse what is unknown
    if scheme is None:
        scheme = next((name for key, name in _TELLTALES.items() if key in source.left), None)
    keys = {}
    if (config is None or scheme is None) and path.exists():
        keys = text_model_keys(read_json(path))
    if config is None:
        if not path.exists():
            raise ValueError(f"config must be an MoEConfig where there is no {path}, got None")
        config = family_config(keys, hashed="gate.tid2eid" in source.left)
    check_type("config", config, MoEConfig)
    # Three layouts share the fused keys, and a square tensor fits them all.
    if scheme is None and str(keys.get("model_type")) in FAMILIES:
        scheme = "gpt_oss" if keys["model_type"] == "gpt_oss" else "fused"
    check_choice("scheme, which these keys do not reveal,", scheme, SCHEMES)
    return config, str(scheme), settings
