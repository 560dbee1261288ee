"""Fine-tune a transformers MoE on a text file, and write a LoRA adapter.

    python finetune.py ibm-granite/granite-3.1-1b-a400m-instruct notes.txt --out adapter

PEFT loads the result without moe_ref: `PeftModel.from_pretrained(base_model, "adapter")`. If you
give no model and no text, the script trains a tiny random model on Python's manual, which needs no
download. To use several GPUs, start the script with torchrun.

`--quantize nvfp4` turns on QLoRA, which fits a large model on one GPU. The frozen experts are then
stored in 4 bits, the default LoRA rank is 4, and the loss is computed for 256 tokens at a time. If
the model's experts are already quantised, they stay in their format.

The file must be plain text of at most 33,554,432 characters. The script refuses JSON and JSONL
records, such as chat data. `--resume` continues from the last complete checkpoint, and uses the
settings that are stored in that checkpoint.
"""

# Quick check: --steps 4 --length 32

import argparse
import filecmp
import hashlib
import json
import math
import os
import pydoc_data.topics
import re
import shutil
import zipfile
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers
from accelerate import PartialState
from filelock import FileLock, Timeout
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint

from moe_ref import BalanceConfig, hf

PARTS = ("attention", "experts", "router")
FORMATS = ("nvfp4", "mxfp4", "int4", "fp8_block", "fp8_row")
MAX_CHARACTERS = 32 * 2**20  # tokenising takes about 140 bytes of memory for each
# The options that define a run. Every checkpoint stores them, and --resume cannot change them.
SETTINGS = (
    "quantize",
    "adapt",
    "rank",
    "batch",
    "accumulate",
    "length",
    "lr",
    "aux_loss",
    "bias_rate",
    "seed",
)
RUN = "finetune.py"  # the key under which trainer_state.json holds them


def parse_arguments(argv=None, defaults=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", nargs="?", help="a name on the Hugging Face Hub, or a folder")
    add("text", nargs="?", type=Path, help="the plain text file to train on")
    add("--encoding", default="utf-8", help="the text's encoding (default: %(default)s)")
    add(
        "--out",
        type=Path,
        default=Path("adapter"),
        help="the folder for the adapter and the checkpoints (default: %(default)s)",
    )
    add(
        "--adapt",
        nargs="+",
        choices=PARTS,
        default=PARTS[:2],
        help="the parts that get adapters (default: attention experts)",
    )
    add("--rank", type=positive, help="the adapters' rank (default: 16, or 4 with --quantize)")
    add(
        "--quantize",
        choices=FORMATS,
        help="QLoRA: quantise the frozen experts to this format (default: off)",
    )
    add("--steps", type=positive, default=200, help="optimiser steps (default: %(default)s)")
    add(
        "--batch",
        type=positive,
        default=4,
        help="sequences in a batch, on each GPU (default: %(default)s)",
    )
    add(
        "--accumulate",
        type=positive,
        default=1,
        help="batches in one optimiser step (default: %(default)s)",
    )
    add("--length", type=positive, default=512, help="tokens in a sequence (default: %(default)s)")
    add("--lr", type=float, default=2e-4, help="the initial learning rate (default: %(default)s)")
    add(
        "--aux-loss",
        type=float,
        default=1e-3,
        help="the coefficient of the balance loss (default: %(default)s)",
    )
    add(
        "--bias-rate",
        type=float,
        default=1e-3,
        help="the update rate of the selection biases; leave it out if the model has none "
        "(default: %(default)s)",
    )
    add(
        "--save-every",
        type=positive,
        default=100,
        help="steps between checkpoints (default: %(default)s)",
    )
    add("--resume", action="store_true", help="continue the run in --out, with that run's settings")
    add(
        "--seed",
        type=int,
        default=0,
        help="the seed for the adapters and the order of the data (default: %(default)s)",
    )
    parser.set_defaults(**defaults or {})
    args = parser.parse_args(argv)
    args.adapt = sorted(set(args.adapt))
    args.rank = args.rank or (4 if args.quantize else 16)
    if args.model and not args.text:
        parser.error("give a text file after the model")
    if args.quantize and not args.model:
        parser.error("--quantize needs a model")
    return args


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def read_text(path, encoding):
    advice = "name its encoding with --encoding, such as cp1252, utf-16 or utf-16-le"
    try:
        with open(path, encoding=encoding) as file:  # this turns CR and CRLF into line feeds
            text = file.read(MAX_CHARACTERS + 1)
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} is not {encoding.upper()} text ({error}); {advice}") from None
    if "\0" in text:  # UTF-16 can be valid UTF-8, but its spaces then come with a NUL
        raise ValueError(f"{path} is not {encoding.upper()} text (it holds NUL bytes); {advice}")
    too_long, text = len(text) > MAX_CHARACTERS, text.removeprefix("\ufeff")  # a byte-order mark
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or starts_with_a_record(text):
        raise ValueError(
            f"{path} holds JSON records, and the model would learn their raw syntax; "
            "write the text to train on into a plain text file"
        )
    if too_long:
        raise ValueError(f"{path} must have at most {MAX_CHARACTERS:,} characters; use a part")
    return text


def starts_with_a_record(text):
    """Whether the text opens as a JSON object does, alone or in a list."""
    return re.match(r'[\s\[]*\{\s*"[^"\n]*"\s*:', text) is not None


def load_sequences(args):
    """Cut the text into sequences of equal length, and hold out the last 5% (at most 64)."""
    if args.model:
        text = read_text(args.text, args.encoding)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        tokens = tokenizer(text, verbose=False)["input_ids"]
    else:
        tokens = list("\n".join(pydoc_data.topics.topics.values()).encode())
    if (count := len(tokens) // args.length) < 2 or args.length < 2:
        raise ValueError(
            f"the text must fill two sequences of 2 or more tokens, got {len(tokens)} tokens "
            f"and --length {args.length}"
        )
    rows = torch.tensor(tokens[: count * args.length]).view(count, args.length)
    samples = [{"input_ids": row, "labels": row} for row in rows]
    held_out = min(count // 20 + 1, 64)
    return samples[:-held_out], samples[-held_out:]


def load_model(args, dtype):
    if args.model:
        config = transformers.AutoConfig.from_pretrained(args.model)
        if args.quantize or getattr(config, "quantization_config", None):
            device = PartialState().device
            return hf.load_model(args.model, args.quantize, dtype=dtype, device=device)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
        # transformers leaves such weights random or unscaled, and only logs it.
        if scales := sorted(key for key in report["unexpected_keys"] if "_scale" in key):
            raise ValueError(f"{args.model} is quantised ({scales[0]}); name its --quantize format")
        if bad := sorted(
            {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        ):
            raise ValueError(
                f"{len(bad)} weights of {args.model} are missing or of another shape, "
                f"such as {bad[0]}"
            )
        return model
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def lora_config(model, parts, rank):
    """Put attention in `target_modules`, and the experts and routers in `target_parameters`."""
    modules, parameters = [], []
    for name, module in model.named_modules():
        if "attention" in parts and type(module).__name__.endswith("Attention"):
            linears = (
                key for key, each in module.named_children() if type(each) is torch.nn.Linear
            )
            modules += [f"{name}.{key}" for key in linears]
        part = {"experts": "experts", "gate": "router", "router": "router"}.get(name.split(".")[-1])
        for key, weight in module.named_parameters() if part in parts else ():
            if weight.ndim > 1 and key.endswith("_proj" if part == "experts" else "weight"):
                parameters.append(f"{name}.{key}")
    targets = {"target_modules": modules, "target_parameters": sorted(set(parameters))}
    return LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, **targets)


def chunk_the_loss(model, tokens=256):
    """Make the model compute its loss for a few tokens at a time, to save memory.

    For 2,048 tokens of Qwen3, each fp32 copy of the logits would take 1.2 GiB. After this call, the
    model's output holds the `logits` of only the last token in each sequence.
    """
    head, config, held = model.get_output_embeddings(), model.config.get_text_config(), []

    def hold(module, args):
        held[:] = args
        return args[0][:, -1:]

    def logits_of(hidden):
        logits = head.forward(hidden) / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits

    def summed(hidden, labels):
        return torch.nn.functional.cross_entropy(logits_of(hidden).float(), labels, reduction="sum")

    def loss(logits, labels, vocab_size, num_items_in_batch=None, **unused):
        hidden = held.pop()
        if not torch.allclose(logits_of(hidden[:, -1:]), logits, 1e-2, 1e-2, equal_nan=True):
            raise ValueError(f"{config.model_type} transforms its logits; add that to logits_of")
        hidden, labels = hidden[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        chunks = zip(hidden.split(tokens), labels.split(tokens), strict=True)
        total = sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks)
        return total / (
            (labels != -100).sum() if num_items_in_batch is None else num_items_in_batch
        )

    head.register_forward_pre_hook(hold)
    model.loss_function = loss


def claim(folder):
    """Lock `folder` against other runs. If this run is killed, the lock is freed automatically."""
    folder.mkdir(parents=True, exist_ok=True)
    if int(os.environ.get("RANK", 0)):  # the first rank holds the lock for all
        return nullcontext()
    try:
        return FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another run is using {folder}; give another --out") from None


def last_whole_checkpoint(out):
    """Return the newest complete checkpoint and its Trainer state, or (None, None)."""
    folders = [each for each in out.iterdir() if re.fullmatch(r"checkpoint-\d+", each.name)]
    for folder in sorted(folders, key=lambda each: int(each.name.split("-")[1]), reverse=True):
        # The first rank writes the state last. The others each write their random state.
        try:
            state = json.loads((folder / "trainer_state.json").read_bytes())
        except (FileNotFoundError, ValueError):
            continue
        if all(map(zipfile.is_zipfile, folder.glob("rng_state*.pth"))):
            return folder, state
    return None, None


def checkpoint_to_resume(args):
    if not args.resume:
        if any(args.out.glob("checkpoint-*")) or (args.out / "adapter_config.json").exists():
            raise ValueError(f"{args.out} holds an earlier run; pass --resume, or another --out")
        return None, {"global_step": 0, "max_steps": args.steps, "stateful_callbacks": {}}
    last, state = last_whole_checkpoint(args.out)
    if last is None:
        raise ValueError(f"--resume needs a whole checkpoint in {args.out}, found none")
    return last, state


def check_same_run(saved, run):
    for name, value in run.items():
        if saved.get(name, value) == value:
            continue
        if name in SETTINGS:
            raise ValueError(
                f"--resume needs --{name.replace('_', '-')} {saved[name]}, got {value}"
            )
        raise ValueError(f"--resume needs the {name} that the run started with, got another")


def fingerprint(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


def weight_samples(model):
    """Yield a few values of each weight. They identify a model even after its folder has moved."""
    for _, weight in sorted(model.named_parameters()):
        if hasattr(weight, "codes"):  # it is quantised
            yield weight.codes.flatten()[-256:]
        else:
            yield weight.detach().flatten()[-256:].bfloat16()  # as on a GPU


class SoundCheckpoints(transformers.TrainerCallback):
    """Store the run's settings in each checkpoint, and never save a run that has diverged."""

    def __init__(self, run):
        self.run = run

    def on_train_begin(self, args, state, control, **unused):
        state.save_steps = args.save_steps  # or a resumed run would ignore a new --save-every

    def on_step_end(self, args, state, control, **unused):
        state.stateful_callbacks[RUN] = self.run
        control.should_evaluate |= control.should_save  # Trainer evaluates before it saves

    def on_log(self, args, state, control, logs, **unused):
        if not all(math.isfinite(logs.get(name, 0)) for name in ("loss", "eval_loss")):
            raise FloatingPointError(
                f"the loss is not finite at step {state.global_step}, so that step was not saved; "
                "start again with a lower --lr"
            )


def publish(last, out):
    """Copy the adapter from the last checkpoint to `out`, replacing each file atomically."""
    training_state = r"(optimizer|scheduler|scaler|rng_state|trainer_state).*"
    # The config comes last, because PEFT takes any folder that has one for an adapter.
    for source in sorted(last.iterdir(), key=lambda each: each.name == "adapter_config.json"):
        target = out / source.name
        if not source.is_file() or re.fullmatch(training_state, source.name):
            continue
        if not target.exists() or not filecmp.cmp(source, target, shallow=False):
            shutil.copyfile(source, out / ".partial")
            (out / ".partial").replace(target)


def make_trainer(model, args, balance, train, held_out):
    bf16 = model.dtype == torch.bfloat16
    if args.quantize:
        chunk_the_loss(model)
    model = get_peft_model(model, lora_config(model, args.adapt, args.rank))
    model.print_trainable_parameters()
    settings = transformers.TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        learning_rate=args.lr,
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        gradient_accumulation_steps=args.accumulate,
        gradient_checkpointing=True,
        optim="adamw_torch_fused",  # it makes no temporary copies
        bf16=bf16,
        logging_steps=min(10, args.steps),
        logging_nan_inf_filter=False,  # or a NaN would be logged as the last finite loss
        save_steps=args.save_every,
        save_total_limit=2,
        prediction_loss_only=True,
        dataloader_pin_memory=torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        seed=args.seed,
    )
    return transformers.Trainer(
        model,
        settings,
        train_dataset=train,
        eval_dataset=held_out,
        callbacks=[hf.BalanceCallback(balance)],
    )


def fine_tune(args):
    last, state = checkpoint_to_resume(args)
    saved = state["stateful_callbacks"].get(RUN, {})
    defaults = {name: saved[name] for name in SETTINGS if name in saved}
    defaults |= {
        "steps": state["max_steps"],
        "save_every": state.get("save_steps", args.save_every),
    }
    args = parse_arguments(defaults=defaults)
    if args.steps < (taken := state["global_step"]):
        raise ValueError(f"--steps must be at least the {taken} already taken, got {args.steps}")

    # The quick checks come first, because loading the weights may take minutes.
    check_same_run(saved, run := {name: getattr(args, name) for name in SETTINGS})
    balance = BalanceConfig(aux_loss=args.aux_loss, bias_rate=args.bias_rate)
    train, held_out = load_sequences(args)
    run["text"] = fingerprint(sample["input_ids"] for sample in train + held_out)
    check_same_run(saved, run)
    transformers.set_seed(args.seed)
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    model = hf.use_backend(load_model(args, torch.bfloat16 if bf16 else torch.float32))
    run["model"] = fingerprint(weight_samples(model))
    check_same_run(saved, run)

    result = f"the run has already taken its {taken} steps"
    if taken < args.steps:
        trainer = make_trainer(model, args, balance, train, held_out)
        before = trainer.evaluate()["eval_loss"]
        trainer.add_callback(SoundCheckpoints(run))
        trainer.train(resume_from_checkpoint=last and str(last))  # its last step saves a checkpoint
        result = f"held-out loss {before:.4f} -> {trainer.evaluate()['eval_loss']:.4f}"
    if not int(os.environ.get("RANK", 0)):
        publish(args.out / f"checkpoint-{args.steps}", args.out)
        print(f"{result}; the adapter is in {args.out}")


def main():
    args = parse_arguments()
    try:
        with claim(args.out):
            fine_tune(args)
    except (OSError, ValueError, FloatingPointError) as error:
        raise SystemExit(f"finetune.py: {error}") from None


if __name__ == "__main__":
    main()
