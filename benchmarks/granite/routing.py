"""A trace, the load of each layer, and what replay does for bf16."""

import torch
from transformers import AutoTokenizer

from benchmarks.granite.common import MODEL, ROOT, load, sequences, texts, write
from moe_ref import hf
from moe_ref.control import record_routing, replay_routing

SAMPLE = """The river rose in the night, and by morning the lower field had become a lake. \
Nobody in the village was surprised: it had done the same in 1953, 1978 and 2007.

def mean(values):
    total = 0.0
    for value in values:
        total += value
    return total / len(values)

La rivière est montée pendant la nuit, et le matin le champ était devenu un lac.

12 + 30 = 42, and 6 * 7 = 42. The capital of France is Paris."""


def log_probs(model, tokens):
    logits = model(tokens, use_cache=False).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(-1, tokens[0, 1:, None])[:, 0]


def routing():
    model, tokenizer = hf.convert(load()), AutoTokenizer.from_pretrained(MODEL)
    encoded = tokenizer(SAMPLE, return_offsets_mapping=True)
    with record_routing(model) as sample:
        model(torch.tensor([encoded.input_ids]))
    sample.save(ROOT / "docs/data/granite_trace.safetensors")

    batches = sequences(texts()[0], 8)
    with record_routing(model) as exact:
        reference = torch.stack([log_probs(model, batch) for batch in batches])
    model.to(torch.bfloat16)
    with record_routing(model) as rounded:
        free = torch.stack([log_probs(model, batch) for batch in batches])
    with replay_routing(model, exact):
        replayed = torch.stack([log_probs(model, batch) for batch in batches])
    pairs = zip(exact.expert_ids.values(), rounded.expert_ids.values(), strict=True)
    flips = torch.stack([(a.sort().values != b.sort().values).any(-1) for a, b in pairs])
    gaps = {"free": (free - reference).abs(), "replayed": (replayed - reference).abs()}
    results = {
        "sample_tokens": [SAMPLE[start:stop] for start, stop in encoded.offset_mapping],
        "tokens": batches.numel(),
        "load": [load.tolist() for load in exact.count_load().values()],
        "flipped_share_by_layer": flips.float().mean(1).tolist(),
        "tokens_with_a_flip": flips.any(0).float().mean().item(),
        "mean_log_prob_gap_by_sequence": {key: gap.mean(1).tolist() for key, gap in gaps.items()},
        "max_log_prob_gap": {key: gap.max().item() for key, gap in gaps.items()},
    }
    write("routing", results)
