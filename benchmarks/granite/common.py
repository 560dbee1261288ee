"""The model, the texts and the scores that the experiments share."""

import argparse
import inspect
import json
import platform
import pydoc_data.topics
import subprocess
import sys
import threading
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROOT = Path(__file__).parents[2]
LENGTH = 256


def load(**changes):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **changes)


def sequences(text, count):
    """`count` sequences, spread evenly over the text, as [count, 1, LENGTH]."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    every = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, 1, LENGTH)
    return every[:: len(every) // count][:count]


def texts():
    """Python's manual, in two halves that share no paragraph, and some of its source code."""
    topics = pydoc_data.topics.topics.values()
    paragraphs = list(dict.fromkeys(p for topic in topics for p in topic.split("\n\n")))
    half = len(paragraphs) // 2
    code = "".join(inspect.getsource(module) for module in (argparse, subprocess, threading))
    return "\n\n".join(paragraphs[:half]), "\n\n".join(paragraphs[half:]), code


def write(name, results):
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    cpu = next((s.split(": ")[1] for s in lines if "model name" in s), platform.processor())
    about = {
        "command": f"python -m benchmarks.granite {name}",
        "model": f"{MODEL}@{Path(snapshot_download(MODEL)).name[:8]}",
        "hardware": f"{cpu} CPU, {torch.get_num_threads()} thread",
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        },
    }
    body = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in (about | results).items())
    (ROOT / f"docs/data/granite_{name}.json").write_text("{\n" + ",\n".join(body) + "\n}\n")


def evaluate(model, held_out, reference):
    """Per sequence: the loss, and how far the predictions are from the unchanged model's."""
    scores = {"nll": [], "kl": [], "hidden_error": []}
    states = model.model(held_out[:, 0], use_cache=False).last_hidden_state[:, :-1]
    for number, (tokens, hidden) in enumerate(zip(held_out, states, strict=True)):
        exact = reference.setdefault(number, hidden)
        p, q = (
            (model.lm_head(h) / model.config.logits_scaling).log_softmax(-1)
            for h in (exact, hidden)
        )
        scores["nll"].append(-q.gather(-1, tokens[0, 1:, None]).mean().item())
        scores["kl"].append((p.exp() * (p - q)).sum(-1).mean().item())
        scores["hidden_error"].append(((hidden - exact).norm() / exact.norm()).item())
    return {key: [round(value, 6) for value in values] for key, values in scores.items()}
