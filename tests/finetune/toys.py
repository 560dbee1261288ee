"""A tokenizer of single bytes with a chat template, and tiny models that can use it."""

import datetime
import json
from pathlib import Path

import pytest
from packaging.version import Version

from tests.tiny_models import tiny, transformers

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("trl")

NOW = datetime.datetime(2001, 2, 3)
SPECIAL = ["<|end|>", "<|role|>", "<|text|>", "<|pad|>"]
VOCAB = 256 + len(SPECIAL)
# Like Granite's template, this one has no generation markers, and prints today's date.
TEMPLATE = (
    "{{ strftime_now('%d') }}"
    "{% for m in messages %}<|role|>{{ m.role[0] }}<|text|>{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|role|>a<|text|>{% endif %}"
)
MUST_PACK = ["qwen3_moe", "granitemoe", "mixtral", "deepseek_v3", "glm4_moe", "olmoe"]
if Version(transformers.__version__) >= Version("5.27"):  # In 5.17, its mask ignores packing.
    MUST_PACK.append("gpt_oss")


def byte_tokenizer(template=TEMPLATE, special=SPECIAL, **named):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({b: n for n, b in enumerate(alphabet)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.add_special_tokens(list(special))
    named = named or {"eos_token": "<|end|>", "pad_token": "<|pad|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, chat_template=template, **named
    )


def toy(family="glm4_moe", seed=0, **changes):
    return tiny(family, seed, vocab_size=VOCAB, **changes)


def save_model(folder, family="glm4_moe", seed=0, **changes):
    byte_tokenizer().save_pretrained(folder)
    toy(family, seed, **changes).save_pretrained(folder)


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(contents)]


def write_jsonl(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return Path(path)


def marked(tokenizer, ids, trained):
    """The text of a sample, with each stretch of trained tokens in brackets."""
    pieces, inside = [], False
    for token, is_trained in zip([*ids, None], [*trained, False], strict=True):
        if is_trained != inside:
            pieces.append(tokenizer.encode("[" if is_trained else "]", add_special_tokens=False)[0])
        pieces.append(token)
        inside = is_trained
    return tokenizer.decode(pieces[:-1])
