"""Fine-tune a transformers MoE on a text file, and write a LoRA adapter.

    python finetune.py ibm-granite/granite-3.1-1b-a400m-instruct notes.txt --out adapter

Stock PEFT loads the result: `PeftModel.from_pretrained(base_model, "adapter")`. With no model and
no text, a tiny random model learns Python's manual, so that the script runs anywhere. For several
GPUs, start it with torchrun.

`--quantize nvfp4` fits a large model on one GPU. The experts are frozen in 4 bits, the LoRA rank
is 4, and the loss is computed a few tokens at a time. For a quantised checkpoint, name its format.
"""

# Quick check: --steps 4 --length 32

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
import transformers
from accelerate import PartialState
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint
from transformers.trainer_utils import get_last_checkpoint

from moe_ref import BalanceConfig, hf

PARTS = ("attention", "experts", "router")
FORMATS = ("nvfp4", "mxfp4", "int4", "fp8_block", "fp8_row")


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="a hub name or a folder")
    parser.add_argument("text", nargs="?", type=Path, help="the text file to train on")
    parser.add_argument("--encoding", default="utf-8", help="the text's encoding (default: utf-8)")
    parser.add_argument("--out", type=Path, default=Path("adapter"))
    parser.add_argument("--adapt", nargs="+", choices=PARTS, default=PARTS[:2])
    parser.add_argument(
        "--rank", type=positive, help="LoRA's rank (default: 16, or 4 with --quantize)"
    )
    parser.add_argument("--quantize", choices=FORMATS, help="the format of the frozen experts")
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--batch", type=positive, default=4, help="sequences on a device at once")
    parser.add_argument("--accumulate", type=positive, default=1, help="batches in a step")
    parser.add_argument("--length", type=positive, default=512, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--aux-loss", type=float, default=1e-3, help="the balance loss's weight")
    parser.add_argument(
        "--bias-rate",
        type=float,
        default=1e-3,
        help="the update rate of the selection biases, if the model has them",
    )
    parser.add_argument("--save-every", type=positive, default=100)
    parser.add_argument(
        "--resume", action="store_true", help="continue from the last checkpoint in --out"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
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
        text = path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} is not {encoding.upper()} text ({error}); {advice}") from None
    if "\0" in text:  # UTF-16 can be valid UTF-8, but its spaces then come with a NUL
        raise ValueError(f"{path} is not {encoding.upper()} text (it holds NUL bytes); {advice}")
    return text.removeprefix("\ufeff")  # a byte-order mark


def load_sequences(args):
    """The text in pieces of equal length. The last twentieth is held out."""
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
    if args.quantize:
        return hf.load_model(args.model, args.quantize, dtype=dtype, device=PartialState().device)
    if args.model:
        return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def lora_config(model, parts, rank):
    """PEFT targets attention as modules, but the experts and the router as parameters."""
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
    """Never hold all the logits: for 2,048 tokens of Qwen3 each fp32 copy is 1.2 GiB.

    The model's own head then sees only the last token, and `logits` holds only that one.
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


def checkpoint_to_resume(args):
    args.out.mkdir(parents=True, exist_ok=True)
    last = get_last_checkpoint(args.out)
    if args.resume and last is None:
        raise ValueError(f"--resume needs a checkpoint in {args.out}, found none")
    if not args.resume and (last or (args.out / "adapter_config.json").exists()):
        raise ValueError(f"{args.out} holds an earlier run; pass --resume, or another --out")
    return last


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


def main():
    args = parse_arguments()
    transformers.set_seed(args.seed)
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    try:  # the quick checks come first, because loading the weights may take minutes
        balance = BalanceConfig(aux_loss=args.aux_loss, bias_rate=args.bias_rate)
        train, held_out = load_sequences(args)
        last = checkpoint_to_resume(args)
        model = hf.use_backend(load_model(args, torch.bfloat16 if bf16 else torch.float32))
    except (OSError, ValueError) as error:
        raise SystemExit(f"finetune.py: {error}") from None
    trainer = make_trainer(model, args, balance, train, held_out)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=last)
    trainer.save_model()
    after = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"held-out loss {before:.4f} -> {after:.4f}; the adapter is in {args.out}")


if __name__ == "__main__":
    main()
