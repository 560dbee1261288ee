"""What each way of merging costs an adapter that was trained on experts in 4 bits."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from benchmarks.granite.common import LENGTH, MODEL, sequences, texts, write
from benchmarks.granite.tuning import EXPERTS, RANK, RATE, SEEDS, STEPS, train
from moe_ref import hf

FORMAT, HELD_OUT = "nvfp4", 8


def load(path, quantize=None):
    """In fp32. Dequantising once gives the same values as dequantising in every call, sooner."""
    model = hf.load_model(path, quantize, dtype=torch.float32)
    return model.dequantize() if hasattr(model, "hf_quantizer") else model


def predict(model, held_out):
    """The log-probabilities of each next token."""
    return model(held_out, use_cache=False).logits[:, :-1].log_softmax(-1)


def score(predictions, held_out, trained=None):
    """The loss, and how far the predictions are from those of the trained model."""
    scores = {"loss": -predictions.gather(-1, held_out[:, 1:, None]).mean()}
    if trained is not None:
        kl = (trained.exp() * (trained - predictions)).sum(-1)
        same = trained.argmax(-1) == predictions.argmax(-1)
        scores |= {"mean_kl": kl.mean(), "median_kl": kl.median(), "top_1": same.float().mean()}
    return {name: round(value.item(), 5) for name, value in scores.items()}


def train_adapters(folder):
    base, pool = load(MODEL, FORMAT), sequences(texts()[0], 128)
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        batches = pool[torch.randperm(len(pool))[:STEPS]]
        lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=[], target_parameters=EXPERTS)
        model = get_peft_model(base, lora)
        train(model, batches)
        model.save_pretrained(folder / str(seed))
        base = model.unload()


def merged(adapter, *options):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "moe_ref.cli", "merge", adapter, "--out", out, *options]
        subprocess.run(command, check=True)
        return load(out)


def measure(folder):
    held_out = sequences(texts()[1], HELD_OUT)[:, 0]
    results = {"format": FORMAT, "steps": STEPS, "tokens_a_step": LENGTH, "rank": RANK}
    results |= {"learning_rate": RATE, "held_out_tokens": held_out.numel()}
    results["no_adapter"] = {"bf16": score(predict(load(MODEL), held_out), held_out)}
    base = load(MODEL, FORMAT)
    results["no_adapter"][FORMAT] = score(predict(base, held_out), held_out)
    ways = {"merged into bf16": (), f"merged into {FORMAT}": ("--quantize", FORMAT)}
    runs = results["runs"] = {name: [] for name in ("not merged", *ways)}
    for seed in range(SEEDS):
        adapter = folder / str(seed)
        model = PeftModel.from_pretrained(base, adapter)
        trained = predict(model, held_out)
        base = model.unload()
        runs["not merged"].append(score(trained, held_out))
        for name, options in ways.items():
            predictions = predict(merged(adapter, *options), held_out)
            runs[name].append(score(predictions, held_out, trained))
        write("merging", results)
        print(seed, {name: scores[-1] for name, scores in runs.items()}, flush=True)


def merging():
    with tempfile.TemporaryDirectory() as folder:
        train_adapters(Path(folder))
        measure(Path(folder))
