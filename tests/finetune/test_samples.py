"""Which tokens a record gives, and which of them are trained."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.finetune.toys import NOW, TEMPLATE, byte_tokenizer, chat, marked, tokenizers, write_jsonl

# isort: split
import pyarrow.parquet
import trl

from moe_ref.finetune.chat_template import ChatTemplate
from moe_ref.finetune.samples import SampleReader

TOKENIZER = byte_tokenizer()
TWO_TURNS = "03<|role|>u<|text|>Q<|end|>\n<|role|>a<|text|>[R<|end|>]\n"
LAST_TURN = "<|role|>u<|text|>P<|end|>\n<|role|>a<|text|>[S<|end|>]\n"
CALL = {"type": "function", "function": {"name": "find", "arguments": {"city": "Oslo"}}}


def texts_of(path, tokenizer=TOKENIZER, length=1000):
    samples = SampleReader(tokenizer, length, [], NOW).read(Path(path), "utf-8")
    return [marked(tokenizer, *sample) for sample in samples]


SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "R"}]
PARTS = [{"type": "text", "text": "Q"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": chat("Q", "R"), "prompt": "Q", "id": 7}, TWO_TURNS),
        ({"messages": json.dumps(chat("Q", "R"))}, TWO_TURNS),
        ({"messages": chat(PARTS, "R"), "text": None}, TWO_TURNS),
        ({"messages": chat("Q", "R", "P", "S")}, TWO_TURNS + LAST_TURN),
        ({"messages": chat("Q", "R", "P")}, TWO_TURNS + "<|role|>u<|text|>P<|end|>\n"),
        ({"conversations": SHAREGPT}, TWO_TURNS),
        (
            {"conversations": SHAREGPT, "system": "Y"},
            TWO_TURNS.replace("03", "03<|role|>s<|text|>Y<|end|>\n"),
        ),
        (
            {"prompt": chat("Q", "R", "P"), "completion": chat("Q", "S")[1:]},
            re.sub(r"[][]", "", TWO_TURNS) + LAST_TURN,
        ),
        ({"prompt": "1+1=", "completion": "2"}, "1+1=[2<|end|>]"),
        ({"prompt": "1+1=", "completion": "2<|end|>"}, "1+1=[2<|end|>]"),
        ({"text": "Où?"}, "[Où?<|end|>]"),
    ],
)
def test_each_kind_of_record(tmp_path, record, expected):
    assert texts_of(write_jsonl(tmp_path / "a.jsonl", [record])) == [expected]


def test_the_nulls_that_parquet_adds_are_ignored(tmp_path):
    weighted = [*chat("Q", "R")[:1], chat("Q", "R")[1] | {"weight": 0}, *chat("P", "S")]
    rows = [{"messages": chat("Q", "R"), "text": None}, {"messages": weighted}, {"text": "T"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert texts_of(path) == [TWO_TURNS, re.sub(r"[][]", "", TWO_TURNS) + LAST_TURN, "[T<|end|>]"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"instruction": "Q", "output": "R"}, r"keys \['instruction', 'output'\]"),
        ({"prompt": "Q", "chosen": "R", "rejected": "S"}, "a record must be an object with"),
        ({"prompt": "2+2=", "completion": 4}, "two strings .* got '2.2=' and 4"),
        ({"messages": [{"role": "assistant", "weight": 0.5}]}, "weight must be 0 or 1, got 0.5"),
        ({"text": 5}, 'a string "text"'),
        ("words", "got 'words'"),
        ({"messages": "Q"}, "a chat must be a list, got 'Q'"),
        ({"messages": []}, "refuses this chat"),
        ({"messages": ["Q"]}, "message 1 must be an object"),
        ({"messages": chat("Q")}, r"reply of the assistant .* \['user'\]"),
        ({"messages": [{"role": "robot", "content": "Q"}]}, "message 1's role .* got 'robot'"),
        ({"messages": chat("Q", None)}, "message 2's content must be text, got nothing"),
        ({"messages": chat([{"type": "image"}], "R")}, "message 1's content must be text"),
        ({"messages": chat("Q", "\ud83d")}, "surrogates not allowed"),
        ({"text": "\ud83d"}, "surrogates not allowed"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "must name its function"),
        (
            {"messages": [*chat("Q"), {"role": "assistant", "tool_calls": [CALL]}]},
            "leaves out tool_calls",
        ),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, record, message):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "fine"}, record])
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: .*{message}"):
        texts_of(path)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        (TEMPLATE.replace("m.content", "m.content | upper"), "leaves out or rewrites a message"),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
            "cannot learn to stop",
        ),
    ],
)
def test_a_template_in_which_the_replies_cannot_be_found(tmp_path, template, message):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("Q", "R", "P", "S")}])
    with pytest.raises(ValueError, match=message):
        texts_of(path, byte_tokenizer(template))


@pytest.mark.parametrize("with_bos", [False, True])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_long_text_is_split_and_nothing_is_lost(tmp_path, line_end, with_bos):
    text = "Où est le café?\n" * 5000 + "word " * 30_000 + "x" * 70_000
    (path := tmp_path / "notes.txt").write_bytes(text.replace("\n", line_end).encode())
    tokenizer = byte_tokenizer(bos_token="<|role|>")
    if with_bos:
        start = [("<|role|>", tokenizer.bos_token_id)]
        processor = tokenizers.processors.TemplateProcessing("<|role|> $A", special_tokens=start)
        tokenizer.backend_tokenizer.post_processor = processor
    samples = [each.ids for each in SampleReader(tokenizer, 999, [], NOW).read(path, "utf-8")]
    assert {len(ids) for ids in samples[:-1]} == {999}
    assert all((ids[0] == tokenizer.bos_token_id) == with_bos for ids in samples)
    assert tokenizer.decode([n for ids in samples for n in ids[with_bos:]]) == text


# TRL ships the templates of published models, and copies of them with generation markers.
def published(name):
    source = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    special = re.findall(r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>|<\w+_of_turn>", source)
    return byte_tokenizer(
        source, sorted({*special, "<s>", "</s>"}), bos_token="<s>", eos_token="</s>"
    )


WORDS = st.text("ab é<\n", min_size=1).map(str.strip).filter(bool)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "llama3", "gemma3", "deepseekv3", "qwen3_instruct_2507"]
)
def test_the_trained_tokens_are_those_that_trl_marks_by_hand(name):
    template, by_hand = ChatTemplate(published(name), [], NOW), published(f"{name}_training")

    @given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3))
    def check(turns):
        messages = chat(*(text for turn in turns for text in turn))
        expected = by_hand.apply_chat_template(messages, return_assistant_tokens_mask=True)
        theirs = marked(by_hand, expected["input_ids"], map(bool, expected["assistant_masks"]))
        # TRL also trains the line end after the end token, which the model never generates.
        theirs = re.sub(r"(\n+)\]", r"]\1", theirs)
        assert marked(template.tokenizer, *template.tokenize(messages)) == theirs

    check()


def replies(name, messages, tmp_path, stops=()):
    tokenizer = published(name)
    reader = SampleReader(tokenizer, 10_000, tokenizer.convert_tokens_to_ids(list(stops)), NOW)
    ((ids, trained),) = reader.read(write_jsonl(tmp_path / "a.jsonl", [messages]), "utf-8")
    return re.findall(r"\[([^][]*\|>)\]", marked(tokenizer, ids, trained))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # These write the last reply differently from the earlier ones.
        ("qwen3", ["R<|im_end|>", "<think>\n\n</think>\n\nS<|im_end|>"]),
        ("qwen3_thinking_2507", ["R<|im_end|>", "\n</think>\n\nS<|im_end|>"]),
        ("gptoss", [f"<|channel|>final<|message|>{end}" for end in ("R<|end|>", "S<|return|>")]),
        # GLM writes no end token. It stops at the token that opens the next turn.
        ("glm4moe", [f"\n<think></think>\n{text}<|user|>" for text in "RS"]),
    ],
)
def test_templates_that_cannot_be_rendered_a_turn_at_a_time(tmp_path, name, expected):
    assert replies(name, {"messages": chat("Q", "R", "P", "S")}, tmp_path) == expected


def test_a_tool_call_and_its_reasoning_are_trained_but_the_tools_result_is_not(tmp_path):
    call = CALL | {"function": {"name": "find", "arguments": '{"city": "Oslo"}'}}  # as at OpenAI
    asks = {"role": "assistant", "content": None, "thinking": "Hm.", "tool_calls": [call]}
    tools = [{"type": "function", "function": {"name": "find", "description": "Finds."}}]
    record = {"messages": [*chat("Q"), asks], "tools": json.dumps(tools)}
    (reply,) = replies("gptoss", record, tmp_path, ["<|call|>"])
    assert reply.startswith("<|channel|>analysis<|message|>Hm.<|end|>")
    assert reply.endswith('<|message|>{"city": "Oslo"}<|call|>')
    record["messages"] += [{"role": "tool", "content": "cold"}, chat("Q", "S")[1]]
    first, second = replies("qwen2_5", record, tmp_path)
    assert '"arguments": {"city": "Oslo"}' in first and "cold" not in first
    assert second == "S<|im_end|>"
