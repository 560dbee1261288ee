"""The memory of a LoRA run on one card, as ``finetune.py --quantize`` does it.

Adapters are on the experts and on attention, in fp32 with AdamW. Each layer is checkpointed, and
the loss is chunked. Every layer is taken to have attention, so a hybrid model's figure is rougher.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moe_ref import cost
from moe_ref.config import Activation
from moe_ref.presets.keys import read_count, text_model_keys
from moe_ref.presets.outline import Outline

_ADAPTER_BYTES = 16  # the value, its gradient and Adam's two moments
_LOSS_TOKENS = 256
_RESERVE = 2**30  # for CUDA's context and the allocator's gaps


def lora_run(
    values: Mapping[str, Any],
    model: Outline,
    expert_bytes: float,
    wide_bytes: int,
    rank: int,
    card_gib: float | None,
    tokens: int,
    length: int,
) -> dict[str, Any]:
    keys, config, hidden = text_model_keys(values), model.config, model.hidden_size
    vocabulary = read_count(keys, "vocab_size", minimum=1)
    heads = read_count(keys, "num_attention_heads", minimum=1)
    attention = _attention_matrices(keys, hidden, heads)
    first = config.expert_size * (2 if Activation.of(config.activation).gated else 1)
    matrices = [(first, config.hidden_size), (config.hidden_size, config.expert_size)]
    stacks = model.moe_layers * config.num_experts

    routed = stacks * sum(rows * columns for rows, columns in matrices)
    moe = cost.count_parameters(replace(config, hidden_size=hidden), model.moe_layers)
    others = (
        moe.router
        + moe.shared
        + vocabulary * hidden * (1 if keys.get("tie_word_embeddings") else 2)
    )
    others += model.all_layers * sum(rows * columns for rows, columns in attention)
    if dense := model.all_layers - model.moe_layers:
        others += dense * 3 * hidden * read_count(keys, "intermediate_size")
    adapted = stacks * sum(map(sum, matrices)) + model.all_layers * sum(map(sum, attention))

    # Backward has one layer open at a time, or else one chunk of the loss.
    kept = tokens * (16 * hidden + 8 * sum(rows for rows, _ in attention))
    if model.model_type == "gpt_oss":  # its attention is eager, and holds every score
        kept += 2 * wide_bytes * heads * tokens * length
    experts = wide_bytes * tokens * config.top_k * (2 * first + 2 * config.hidden_size)
    if expert_bytes != wide_bytes:  # one projection is widened for its product
        experts += wide_bytes * config.num_experts * first * config.hidden_size
    parts = {
        "experts": round(routed * expert_bytes),
        "other_weights": others * wide_bytes,
        "adapters": rank * adapted * _ADAPTER_BYTES,
        "checkpoints": model.all_layers * tokens * hidden * wide_bytes,
        "working": max(kept + experts, 12 * min(tokens, _LOSS_TOKENS) * vocabulary),
        "reserve": _RESERVE,
    }
    total = sum(parts.values())
    return {
        "rank": rank,
        "length": length,
        "adapter_parameters": rank * adapted,
        "bytes": parts | {"total": total},
        "card_gib": card_gib,
        "fits": None if card_gib is None else total <= card_gib * 2**30,
    }


def _attention_matrices(keys: Mapping[str, Any], hidden: int, heads: int) -> list[tuple[int, int]]:
    """The ``[out, in]`` of one layer's projections."""
    if latent := read_count(keys, "kv_lora_rank"):  # DeepSeek's latent attention
        rope, plain, value = (
            read_count(keys, f"{n}_head_dim") for n in ("qk_rope", "qk_nope", "v")
        )
        queries, narrow = heads * (rope + plain), read_count(keys, "q_lora_rank")
        query = [(narrow, hidden), (queries, narrow)] if narrow else [(queries, hidden)]
        key_value = [(latent + rope, hidden), (heads * (plain + value), latent)]
        return [*query, *key_value, (hidden, heads * value)]
    size = read_count(keys, "head_dim") or hidden // heads
    shared = size * read_count(keys, "num_key_value_heads", default=heads)
    return [(heads * size, hidden), (shared, hidden), (shared, hidden), (hidden, heads * size)]
