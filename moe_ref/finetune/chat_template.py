"""Finding the assistant's turns in the text that a chat template writes.

The loss should cover what the model has to generate: each reply, and the token that ends it. Few
templates mark those parts. Rendering a chat one turn at a time does not find them either, because
templates such as Qwen3's and gpt-oss's write a turn differently once another turn follows it.

So we render the whole chat a second time, with a mark around every message that is not the
assistant's. A reply lies between two marked messages. It starts after the generation prompt, and
it ends with the last end token before the next message.
"""

import bisect
import datetime
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

Message = dict[str, Any]

_REPLY = "moeref0reply"
# The marks hold only letters and digits, so they pass through `tojson` and `trim` unchanged.
_MARK = re.compile(r"moeref(\d+)(start|end)")
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class ChatTemplate:
    """A tokenizer's chat template.

    Args:
        tokenizer: The tokenizer.
        stop_ids: The tokens at which the model's ``generate`` stops.
        now: The time for templates that print the date. A resumed run must see the same text.
    """

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], now: datetime.datetime) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                f"{tokenizer.name_or_path} has no chat template, which chats need; use the "
                "model's instruct version, or put a chat_template.jinja into its folder"
            )
        self.tokenizer, self.now = tokenizer, now
        question = {"role": "user", "content": "Hi"}
        chat = [question, {"role": "assistant", "content": _REPLY}]
        prompt, whole = self.render(chat[:1], add_generation_prompt=True), self.render(chat)
        before, _, after_last = whole.partition(_REPLY)
        after_earlier = self.render([*chat, question]).partition(_REPLY)[2]
        # What the model writes before the reply itself, such as gpt-oss's name for a channel.
        self.lead = before[_common_length(prompt, before) :]
        # GLM writes nothing after a reply. There, the token that opens the next turn ends it.
        found = [*self._first_special(after_last), *self._first_special(after_earlier)]
        ends = [*found, tokenizer.eos_token_id, *stop_ids]
        self.end_ids = [each for each in dict.fromkeys(ends) if each is not None]

    def _first_special(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text.lstrip(), add_special_tokens=False)[:1]
        return [each for each in ids if each in self.tokenizer.added_tokens_decoder]

    def render(self, messages: list[Message], **options: Any) -> str:
        try:
            source = self.tokenizer.get_chat_template(tools=options.get("tools"))
            source = _TODAY.sub(lambda call: repr(self.now.strftime(call[2])), source)
            options = options | {"chat_template": source, "tokenize": False}
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # a template can raise an error of any type
            raise ValueError(f"the model's chat template refuses this chat: {error}") from error

    def tokenize(self, messages: list[Message], **options: Any) -> tuple[list[int], list[bool]]:
        """The chat's tokens, and which of them to train on. A ``weight`` of 0 excludes a reply."""
        text = self.render(messages, **options)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, trained = encoded["input_ids"], [False] * len(encoded["input_ids"])
        token_ends = [end for _, end in encoded["offset_mapping"]]
        for start, stop in self._replies(messages, text, options):
            first, last = bisect.bisect(token_ends, start), bisect.bisect(token_ends, stop)
            length = self._up_to_end_token(ids[first:last])
            if length is None and stop == len(text) and self.end_ids:
                ids, trained = [*ids, self.end_ids[0]], [*trained, True]
                length = last - first
            elif length is None:
                raise ValueError(
                    "the model's chat template must end each reply with a special token, or the "
                    f"model cannot learn to stop, got {text[start:stop][-60:]!r}; if that ends "
                    "with such a token, add its id to eos_token_id in generation_config.json"
                )
            trained[first : first + length] = [True] * length
        return ids, trained

    def _replies(
        self, messages: list[Message], text: str, options: dict[str, Any]
    ) -> Iterator[tuple[int, int]]:
        """For each reply, the part of ``text`` from its start to the next message's content."""
        marked = [_with_marks(message, index) for index, message in enumerate(messages)]
        marked_text, places, removed = self.render(marked, **options), {}, 0
        for mark in _MARK.finditer(marked_text):
            places[mark[0]] = mark.start() - removed
            removed += len(mark[0])
        others = [index for index, each in enumerate(messages) if each["role"] != "assistant"]
        for before, after in zip(others, [*others[1:], len(messages)], strict=True):
            replies = messages[before + 1 : after]
            if not replies or any(reply.get("weight") == 0 for reply in replies):
                continue
            start = places.get(mark_before := f"moeref{before}end")
            stop = len(text) if after == len(messages) else places.get(f"moeref{after}start")
            if start is None or stop is None or _MARK.sub("", marked_text) != text:
                raise ValueError(
                    "the model's chat template leaves out or rewrites a message next to message "
                    f"{before + 2}, so the assistant's turn cannot be found"
                )
            prompt = self.render(marked[: before + 1], add_generation_prompt=True, **options)
            start += _common_length(prompt.rpartition(mark_before)[2], text[start:stop])
            for call in (call for reply in replies for call in reply.get("tool_calls", ())):
                if call["function"]["name"] not in text[start:stop]:
                    raise ValueError(
                        "the model's chat template leaves out tool_calls, so the model would "
                        "learn an empty reply; write each call into the message's content"
                    )
            yield start, stop

    def _up_to_end_token(self, ids: list[int]) -> int | None:
        """The length of the reply in ``ids``. Of several end tokens in a row, the first ends it."""
        length = None
        for index in reversed(range(len(ids))):
            if ids[index] in self.end_ids:
                length = index + 1
            elif length and self.tokenizer.decode(ids[index]).strip():
                break
        return length


def _with_marks(message: Message, index: int) -> Message:
    """Put the marks inside the content's outer whitespace, which many templates remove."""
    if message["role"] == "assistant":
        return message
    core = message["content"].strip()
    marked = f"moeref{index}start{core}moeref{index}end"
    return message | {"content": message["content"].replace(core, marked, 1)}


def _common_length(prompt: str, text: str) -> int:
    """How much of the generation prompt the text starts with. Half of a ``<tag>`` is nothing."""
    common = os.path.commonprefix([prompt, text])  # noqa: RUF071 (these are not paths)
    return len(common if common == prompt else re.sub(r"<[^<>]*$", "", common))
