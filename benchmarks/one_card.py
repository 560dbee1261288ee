"""`moe-ref finetune` on two whole models with 4-bit experts, with the GPU capped at 24 GiB.

Each case runs the real command in a process of its own, from a checkpoint on disk, on chats of
varying length. Release 5dc4e63's `finetune.py` runs beside it with its documented options. That
script cannot read chats, so it gets the same words as plain text, and it gets the whole GPU.
Padding does not count as tokens. The weights are random, so nothing is downloaded.

The release comes from git. In a copy without the history, set RELEASE to a checkout of it.
"""

import contextlib
import copy
import gc
import io
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
import trl

from moe_ref import cli
from moe_ref.hf.checkpoint.saving import save_safely
from moe_ref.presets import MODEL_CONFIGS
from moe_ref.weights import quantize
from moe_ref.weights.parameter import frozen

ROOT = Path(__file__).resolve().parents[1]
CARD_GIB, STEPS, TOKENS = 24, 10, 600_000
CONTEXT_GIB = 0.6  # On a real GPU, CUDA's context takes about this much of the memory.
# For each model: its format, the length of a row, and the further options of each case.
MODELS = {
    "qwen3-30b-a3b": ("nvfp4", 2048, {"": "", ", one row": "--batch 1"}),
    "gpt-oss-20b": ("mxfp4", 8192, {"": "--batch 1"}),
}
TOY = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "head_dim": 2}
TOY |= {"intermediate_size": 32, "moe_intermediate_size": 32, "num_experts": 8}
SPECIAL = ["<pad>", "<end>", "<user>", "<assistant>"]
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant> {% endif %}"


def write_model(config, format, folder):
    """Write a checkpoint whose experts are random and already quantised."""
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    stacks = [layer.mlp.experts for layer in model.model.layers]
    shapes = {name: getattr(stacks[0], name).shape for name in ("gate_up_proj", "down_proj")}
    for experts in stacks:
        for name in shapes:
            setattr(experts, name, torch.nn.Parameter(torch.empty(0, dtype=dtype, device="meta")))
    model.to_empty(device=device).init_weights()
    # With a small embedding, attention would make all tokens alike, and leave most experts idle.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=4)
    for name, shape in shapes.items():
        wide, transposed = torch.randn(shape, dtype=dtype, device=device), stacks[0].is_transposed
        packed = quantize((wide.mT if transposed else wide).mul_(0.02), format)
        for experts in stacks:
            setattr(experts, name, frozen(copy.deepcopy(packed), dtype, transposed))
    save_safely(model, folder, [])
    model.save_pretrained(folder)


def write_tokenizer_and_data(vocab_size, length, tokens, folder):
    """The chats' lengths are log-normal, with a median of a fifth of a row. A word is a token."""
    words, draw = [f"w{n}" for n in range(vocab_size - len(SPECIAL))], random.Random(0)
    ids = {word: n for n, word in enumerate(SPECIAL + words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    named = {"pad_token": "<pad>", "eos_token": "<end>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(
        folder
    )
    with open(folder / "chats.jsonl", "w") as chats, open(folder / "text.txt", "w") as text:
        while tokens > 0:
            count = min(3 + int(draw.lognormvariate(0, 0.8) * length / 5), length - 4)
            turns = {"user": count // 3, "assistant": count - count // 3}
            turns = {role: " ".join(draw.choices(words, k=n)) for role, n in turns.items()}
            messages = [{"role": role, "content": each} for role, each in turns.items()]
            print(json.dumps({"messages": messages}), file=chats)
            print(*turns.values(), file=text)
            tokens -= count


def check_out_release(folder):
    if "RELEASE" in os.environ:
        return Path(os.environ["RELEASE"]).resolve()
    archive = subprocess.check_output(
        ["git", "archive", "5dc4e63", "moe_ref", "examples"], cwd=ROOT
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def measure(package, cap_gib, steps, program, folder):
    with tempfile.TemporaryDirectory() as out:
        runner = [sys.executable, ROOT / "benchmarks/timed_run.py", f"{out}/figures.json"]
        command = [*runner, str(cap_gib), str(steps), *program, "--out", f"{out}/adapter"]
        path = os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")]))
        subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, check=True)
        return json.loads(Path(out, "figures.json").read_text())


def predict(folder, case):
    rows, length = case["batch"]
    options = f"--card {CARD_GIB} --lora {case['rank']} --tokens {rows * length} --length {length}"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(["plan", str(folder), "--json", "--traceback", *options.split()])
    lora = json.loads(printed.getvalue())["lora"]
    return {"fits": lora["fits"], "gib": {part: n / 2**30 for part, n in lora["bytes"].items()}}


def cases_of(name, release, small):
    format, length, variants = MODELS[name]
    length, steps, tokens = (32, 1, 1000) if small else (length, STEPS, TOKENS)
    config = transformers.AutoConfig.for_model(**MODEL_CONFIGS[name] | (TOY if small else {}))
    with tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(0)
        write_model(config, format, folder := Path(scratch))
        write_tokenizer_and_data(config.vocab_size, length, tokens, folder)
        gc.collect()
        torch.cuda.empty_cache()
        script = [release / "examples/pytorch/finetune.py", folder, "text.txt"]
        options = f"--quantize {format} --batch 1 --length {length}"
        before = measure(release, "inf", steps, script + options.split(), folder)
        for suffix, options in variants.items():
            command = [ROOT / "moe_ref/cli/__main__.py", "finetune", folder, "chats.jsonl"]
            command += f"--length {length} {options}".split()
            case = measure(ROOT, CARD_GIB - CONTEXT_GIB, steps, command, folder)
            case |= {"format": format, "plan": predict(folder, case), "release": before}
            print(name + suffix, case, flush=True)
            yield name + suffix, case


def run(names=tuple(MODELS), small=False):
    """`small` takes toy sizes, to try the script on a CPU."""
    with tempfile.TemporaryDirectory() as folder:
        release = check_out_release(Path(folder))
        cases = dict(case for name in names for case in cases_of(name, release, small))
    return {"cap_gib": CARD_GIB, "steps": STEPS, "trl": trl.__version__, "cases": cases}
