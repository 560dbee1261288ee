"""Fine-tune a transformers MoE for a fixed number of small steps, and write a LoRA adapter.

    python finetune.py ibm-granite/granite-3.1-1b-a400m-instruct notes.txt --out adapter

This script runs `moe-ref finetune` with the defaults below in place of the command's own. The
command's `--help` explains the options. If you give no model and no file, the script trains a tiny
random model on Python's manual, which needs no download. To use several GPUs, start the script
with torchrun.
"""

# Quick check: --steps 4 --length 32

import argparse
import pydoc_data.topics
import sys
import tempfile
from pathlib import Path

import tokenizers
import transformers

from moe_ref import cli

DEFAULTS = "--adapt attention experts --steps 200 --batch 4 --length 512"
DEFAULTS += " --aux-loss 1e-3 --bias-rate 1e-3"
OPTIONS = "out encoding rank quantize steps batch accumulate length lr aux-loss bias-rate"
OPTIONS += " save-every seed"


def write_toy_model_and_text(folder):
    """Write a random Mixtral whose tokens are single bytes, and Python's manual."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.ByteLevelBPETokenizer({byte: n for n, byte in enumerate(alphabet)}, [])
    bytewise.save(path := f"{folder}/tokenizer.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file=path).save_pretrained(folder)
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    text = Path(folder, "manual.txt")
    text.write_text("\n".join(pydoc_data.topics.topics.values()), encoding="utf-8")
    return [folder, str(text)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", nargs="?", help="the file to train on")
    for name in OPTIONS.split():
        parser.add_argument(f"--{name}")
    parser.add_argument("--adapt", nargs="+")
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()

    # A resumed run takes its settings from its checkpoint. Otherwise, the later option wins.
    defaults = [] if args.resume else DEFAULTS.split()
    with tempfile.TemporaryDirectory() as folder:
        toy = [] if args.model else write_toy_model_and_text(folder)
        sys.exit(cli.main(["finetune", *toy, *defaults, *sys.argv[1:]]))


if __name__ == "__main__":
    main()
