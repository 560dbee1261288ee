"""Loading one MoE layer from a checkpoint, without building the model."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from moe_ref._checks import check_choice, check_type
from moe_ref._tensors import FLOATS
from moe_ref.config import MoEConfig
from moe_ref.hf.checkpoint.block_state import (
    EXPERT_KEYS,
    ROUTER_KEYS,
    SCHEMES,
    fill,
    read_block,
    read_experts,
)
from moe_ref.hf.checkpoint.source import CheckpointFiles, Source
from moe_ref.hf.merging import guard_peft_merges
from moe_ref.layer import MoELayer
from moe_ref.presets.families import FAMILIES, family_config, text_model_keys
from moe_ref.weights.parameter import PackedWeight

# Each of these keys occurs in one scheme only.
_SCHEME_OF_KEY = {
    "experts.0.down_proj.weight": "gate_up_down",
    "experts.0.down_proj.weight_packed": "gate_up_down",
    "experts.0.w2.weight": "w1_w3_w2",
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

    Only that layer's tensors are read. A key that is missing, unknown or of the wrong shape
    raises an error, so no weight is left at its random initial value.

    Args:
        checkpoint: A ``.safetensors`` file, or a model's folder, sharded or not.
        prefix: The block's name in the file, such as ``"model.layers.3.mlp"``.
        config: What the layer computes. By default it is read from the model's ``config.json``.
        scheme: How the experts are stored: ``"gate_up_down"`` or ``"w1_w3_w2"`` (a module for
            each), ``"fused"``, ``"fused_transposed"``, ``"gpt_oss"``, ``"granite"`` or
            ``"dbrx"``. By default it is inferred from the keys, or else from ``config.json``.
        backend: As for :class:`~moe_ref.MoELayer`.
        device: Where to put the layer.
        dtype: The layer's dtype. By default the weights keep the dtype that they are stored in.
    """
    source, config, scheme = _open_block(checkpoint, prefix, config, scheme)
    state = read_block(source, config, scheme, dtype or _router_dtype(source))
    layer = MoELayer(config, backend, device="meta", dtype=dtype)
    if any(isinstance(weight, PackedWeight) for weight in state.values()):
        guard_peft_merges()
    fill(layer, state)
    return layer.to(device=device, dtype=dtype)


def load_experts(
    checkpoint: str | os.PathLike[str],
    prefix: str,
    config: MoEConfig | None = None,
    *,
    scheme: str | None = None,
) -> dict[str, Any]:
    """Return the routed experts alone, in our layout, for ``layer.experts.load_state_dict``.

    Use it for a model whose router :class:`~moe_ref.RouterConfig` cannot describe. The arguments
    are those of :func:`load_layer`.

    A quantised projection is returned as a :class:`~moe_ref.weights.Quantized`, which you can pass
    to :func:`~moe_ref.apply_experts`.
    """
    source, config, scheme = _open_block(checkpoint, prefix, config, scheme)
    state = read_experts(source, config, scheme)
    source.check_all_taken(under=EXPERT_KEYS)
    return {
        key: weight.contiguous() if isinstance(weight, torch.Tensor) else weight
        for key, weight in state.items()
    }


def _open_block(
    checkpoint: str | os.PathLike[str], prefix: str, config: MoEConfig | None, scheme: str | None
) -> tuple[Source, MoEConfig, str]:
    """Open the block's tensors, and infer the config and the scheme if they were not given."""
    check_type("prefix", prefix, str)
    files = CheckpointFiles(Path(checkpoint), prefix.rstrip(".") + "." if prefix else "")
    source = files.open(copy=True)  # the caller may go on to overwrite the files
    if not any(key.startswith(EXPERT_KEYS) for key in source.unread):
        matches = (re.match(r"(.*)\.(experts|input_linear)", key) for key in files.open_shards())
        blocks = sorted({match[1] for match in matches if match})
        raise ValueError(f"prefix must name an MoE block, such as {blocks[:3]}, got {prefix!r}")
    if config is None:
        if not files.config:
            raise ValueError(
                "config must be an MoEConfig, got None; it can be left out only if "
                f"{files.folder / 'config.json'} exists"
            )
        hashed = "gate.tid2eid" in source.unread
        config = family_config(text_model_keys(files.config), hashed)
    check_type("config", config, MoEConfig)
    scheme = _infer_scheme(source, files) if scheme is None else scheme
    check_choice("scheme, which these keys do not reveal,", scheme, SCHEMES)
    return source, config, str(scheme)


def _infer_scheme(source: Source, files: CheckpointFiles) -> str | None:
    for key, scheme in _SCHEME_OF_KEY.items():
        if key in source.unread:
            return scheme
    # Three schemes share the remaining keys, and a square tensor fits them all.
    family = str(text_model_keys(files.config).get("model_type"))
    if family not in FAMILIES:
        return None
    return "gpt_oss" if family == "gpt_oss" else "fused"


def _router_dtype(source: Source) -> torch.dtype:
    """Routers are seldom quantised, so the router shows which dtype the model runs in."""
    dtypes = [source.peek(key).dtype for key in ROUTER_KEYS if key in source.unread]
    return dtypes[0] if dtypes and dtypes[0] in FLOATS else torch.float32
