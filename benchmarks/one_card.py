"""LoRA on two whole models with 4-bit experts, with the card's memory capped at 24 GiB.

The step is that of `examples/pytorch/finetune.py --quantize`: Trainer, adapters of rank 4 on the
experts and on attention, fused AdamW in fp32, checkpointing, a chunked loss and the balance loss.
The weights are random and are made on the GPU, so nothing is downloaded.
"""

import contextlib
import copy
import gc
import io
import json
import statistics
import tempfile
import time

import peft
import torch
import transformers

from examples.pytorch import finetune
from moe_ref import BalanceConfig, cli, hf
from moe_ref.presets import MODEL_CONFIGS
from moe_ref.weights import quantize
from moe_ref.weights.parameter import frozen

CARD_GIB, STEPS, WARM_UP = 24, 10, 3
FORMATS = {"qwen3-30b-a3b": "nvfp4", "gpt-oss-20b": "mxfp4"}
TOY = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "head_dim": 2}
TOY |= {"intermediate_size": 32, "moe_intermediate_size": 32, "num_experts": 8}


def build(config, format, device, dtype):
    """What `hf.load_model` would return for such a checkpoint."""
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
    return hf.use_backend(model)


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, args, state, control, **given):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        control.should_save = False


def predict(config, folder, options):
    config.to_json_file(path := f"{folder}/config.json", use_diff=False)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(["plan", path, "--json", "--traceback", "--card", str(CARD_GIB), *options.split()])
    lora = json.loads(printed.getvalue())["lora"]
    return {"fits": lora["fits"], "gib": {part: n / 2**30 for part, n in lora["bytes"].items()}}


def measure(config, format, length, steps, folder):
    on_gpu = torch.cuda.is_available()
    model = build(config, format, *(("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)))
    options = f"model text --quantize {format} --batch 1 --length {length} --steps {steps}"
    args = finetune.parse_arguments([*options.split(), "--out", folder])
    rows = [
        {"input_ids": row, "labels": row}
        for row in torch.randint(config.vocab_size, (steps, length))
    ]
    trainer = finetune.make_trainer(model, args, BalanceConfig(aux_loss=args.aux_loss), rows, None)
    trainer.add_callback(clock := Clock())
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    trainer.train()
    log, seconds = (
        trainer.state.log_history[0],
        torch.tensor(clock.times, dtype=torch.float64).diff(),
    )
    return {
        "format": format,
        "attention": model.config._attn_implementation,
        "rank": args.rank,
        "parameters": model.num_parameters() - model.num_parameters(only_trainable=True),
        "trained_parameters": model.num_parameters(only_trainable=True),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
        "peak_reserved_gib": torch.cuda.max_memory_reserved() / 2**30 if on_gpu else None,
        "tokens_per_second": length / statistics.median(seconds[WARM_UP - 1 :].tolist()),
        "log": {
            key: log[key] for key in ("loss", "grad_norm", "moe/max_over_mean", "moe/dead_experts")
        },
        "plan": predict(
            config, folder, f"--quantize {format} --lora {args.rank} --tokens {length}"
        ),
    }


def run(small=False):
    """`small` takes toy sizes, to try the script on a CPU."""
    length, steps, cases = *((16, WARM_UP + 1) if small else (2048, STEPS)), {}
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_available():
            whole = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, CARD_GIB * 2**30 / whole))
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for name, format in FORMATS.items():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(
                **MODEL_CONFIGS[name] | (TOY if small else {})
            )
            cases[name] = measure(config, format, length, steps, folder)
            print(name, cases[name], flush=True)
            gc.collect()
    about = {
        "cap_gib": CARD_GIB,
        "tokens": length,
        "steps": steps,
        "optimizer": "fused AdamW, fp32",
    }
    return about | {"peft": peft.__version__, "cases": cases}
