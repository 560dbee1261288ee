"""What to adapt, and what fine-tuning does to the routes and the load."""

import torch
from peft import LoraConfig, get_peft_model

from benchmarks.granite.common import LENGTH, load, sequences, texts, write
from moe_ref import hf, record_routing
from moe_ref.routing import load_stats

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
WAYS = {
    "attention": (ATTENTION, []),
    "experts": ([], EXPERTS),
    "both": (ATTENTION, EXPERTS),
    "both + router": (ATTENTION, [*EXPERTS, "router.weight"]),
}
SEEDS, STEPS, RANK, RATE, HELD_OUT = 3, 16, 8, 1e-3, 4


@torch.enable_grad()
def train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for ids in batches:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def score(model, ids):
    """The loss, the busiest expert's load over the mean, and the routes of all layers."""
    with record_routing(model) as trace:
        loss = model(ids, labels=ids, use_cache=False).loss.item()
    busiest = [load_stats(load).max_over_mean for load in trace.count_load().values()]
    routes = torch.cat(list(trace.expert_ids.values()))
    return {"loss": round(loss, 5), "busiest": round(sum(busiest) / len(busiest), 4)}, routes


def tuning():
    base, (first, second, _) = hf.use_backend(load()), texts()
    pool, held_out = sequences(first, 128), sequences(second, HELD_OUT)[:, 0]
    before, old_routes = score(base, held_out)
    results = {"steps": STEPS, "tokens_a_step": LENGTH, "rank": RANK, "learning_rate": RATE}
    results |= {"held_out_tokens": held_out.numel(), "before": before}
    runs = results["runs"] = {name: [] for name in WAYS}
    for seed in range(SEEDS):
        for name, (modules, parameters) in WAYS.items():
            torch.manual_seed(seed)
            batches = pool[torch.randperm(len(pool))[:STEPS]]  # the same for every way
            lora = LoraConfig(
                r=RANK, lora_alpha=2 * RANK, target_modules=modules, target_parameters=parameters
            )
            model = get_peft_model(base, lora)
            train(model, batches)
            after, routes = score(model, held_out)
            stayed = (routes[:, :, None] == old_routes[:, None]).any(dim=-1).float().mean().item()
            after["slots_moved"] = round(1 - stayed, 4)
            after["trained"] = model.get_nb_trainable_parameters()[0]
            runs[name].append(after)
            base = model.unload()
            write("tuning", results)
            print(seed, name, before, after, flush=True)
