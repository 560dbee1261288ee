"""From a record to a sample: its tokens, and which of those the loss covers."""

import contextlib
import datetime
import functools
import json
import reprlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_ref._io import stream_text
from moe_ref.finetune.chat_template import ChatTemplate, Message
from moe_ref.finetune.records import is_plain_text, read_records

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names
_SEGMENT = 2**16  # how many characters of a long text the tokenizer gets at a time


class Sample(NamedTuple):
    ids: list[int]
    trained: list[bool]


class SampleReader:
    """Tokenises a file. A text is split into samples of ``length`` tokens, but a chat is not.

    ``stop_ids`` and ``now`` are those of :class:`ChatTemplate`.
    """

    def __init__(
        self, tokenizer: Any, length: int, stop_ids: Collection[int], now: datetime.datetime
    ) -> None:
        self.tokenizer, self.length = tokenizer, length
        # The template is made at the first chat, because a file of texts does not need one.
        self._template = functools.cache(lambda: ChatTemplate(tokenizer, stop_ids, now))
        starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._bos = [tokenizer.bos_token_id] if starts_with_bos else []
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def read(self, path: Path, encoding: str) -> Iterator[Sample]:
        if is_plain_text(path, encoding):
            yield from self._split_text(stream_text(path, encoding), end=[])
            return
        for place, values in read_records(path, encoding):
            try:
                yield from self._samples_of(values)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None

    def _samples_of(self, record: Any) -> Iterable[Sample]:
        match _without_nulls(record):
            case ({"messages": turns} | {"conversations": turns}) as values:
                return [self._chat(_messages(turns), values)]
            case {"prompt": str(prompt), "completion": str(completion)}:
                return [self._completion(prompt, completion)]
            case {"prompt": list(prompt), "completion": list(completion)} as values:
                context = [message | {"weight": 0} for message in _messages(prompt)]
                return [self._chat(context + _messages(completion), values)]
            case {"prompt": prompt, "completion": completion}:
                raise ValueError(
                    "prompt and completion must be two strings or two lists of messages, got "
                    f"{_describe(prompt)} and {_describe(completion)}"
                )
            case {"text": str(text)}:
                pieces = (text[at : at + _SEGMENT] for at in range(0, len(text), _SEGMENT))
                return self._split_text(pieces, end=self._eos) if text else []
        raise ValueError(
            'a record must be an object with "messages", with "conversations", with "prompt" and '
            f'"completion", or with a string "text", got {_describe(record)}'
        )

    def _chat(self, messages: list[Message], record: dict[str, Any]) -> Sample:
        if (system := record.get("system")) and [m["role"] for m in messages[:1]] != ["system"]:
            messages = _messages([{"role": "system", "content": system}]) + messages  # ShareGPT's
        options = _parsed(record.get("chat_template_kwargs", {}), "chat_template_kwargs", dict)
        if tools := _parsed(record.get("tools") or [], "tools", list):
            options = options | {"tools": tools}
        json.dumps(messages, ensure_ascii=False, default=str).encode()  # refuses half an emoji
        sample = Sample(*self._template().tokenize(messages, **options))
        if not any(sample.trained):
            roles = [message["role"] for message in messages][:6]
            raise ValueError(
                f"the chat must have a reply of the assistant to train on, got the roles {roles}"
            )
        return sample

    def _completion(self, prompt: str, completion: str) -> Sample:
        """The prompt keeps the tokens that it has alone, because that is how the model gets it."""
        given, whole = self._encode(prompt), self._encode(prompt + completion)
        # Given the completion alone, a SentencePiece tokenizer would put a space before it.
        reply = whole[len(given) :] if whole[: len(given)] == given else self._encode(completion)
        given = given if given[:1] == self._bos else self._bos + given
        reply += self._eos if reply[-1:] != self._eos else []
        return Sample(given + reply, [False] * len(given) + [True] * len(reply))

    def _split_text(self, pieces: Iterable[str], end: list[int]) -> Iterator[Sample]:
        """Every sample of a text starts with the BOS token, if the tokenizer uses one."""
        ids: list[int] = []
        room = self.length - len(self._bos)
        for number, segment in enumerate(_whole_lines(pieces)):
            ids += self._encode(segment)
            if number == 0 and ids[:1] == self._bos:
                del ids[: len(self._bos)]
            whole = max(len(ids) - 1, 0) // room * room
            for start in range(0, whole, room):
                yield _all_trained(self._bos + ids[start : start + room])
            del ids[:whole]
        ids += end if ids[-1:] != end else []
        for start in range(0, len(ids), room):
            yield _all_trained(self._bos + ids[start : start + room])

    def _encode(self, text: str) -> list[int]:
        text.encode()  # The tokenizer's own error for half an emoji does not name the cause.
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _all_trained(ids: list[int]) -> Sample:
    return Sample(ids, [True] * len(ids))


def _whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Join the pieces into segments that end with a line, so that no word is cut in two."""
    text = ""
    for piece in pieces:
        if len(text := text + piece) > _SEGMENT:
            end = text.rfind("\n") + 1 or max(text.rfind(" "), 0) or len(text)
            yield text[:end]
            text = text[end:]
    yield text


def _messages(turns: Any) -> list[Message]:
    return [_message(turn, n) for n, turn in enumerate(_parsed(turns, "a chat", list), 1)]


def _message(turn: Any, number: int) -> Message:
    """One message in the form that chat templates take, from OpenAI's form or ShareGPT's."""
    message = _without_nulls(_parsed(turn, f"message {number}", dict))
    role = message.pop("role", None) or message.pop("from", None)
    if str(role).lower() not in _ROLES:
        raise ValueError(f"message {number}'s role must be one of {list(_ROLES)}, got {role!r}")
    message["role"] = _ROLES[str(role).lower()]
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise ValueError(f"message {number}'s weight must be 0 or 1, got {_describe(weight)}")
    if calls := _parsed(message.pop("tool_calls", []), "tool_calls", list):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    match message.pop("content", message.pop("value", "" if calls else None)):
        case str(content):
            return message | {"content": content}
        case list(parts) if all(map(_is_text, parts)):
            return message | {"content": "".join(part["text"] for part in parts)}
        case other:
            raise ValueError(f"message {number}'s content must be text, got {_describe(other)}")


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI stores a call's arguments as a string of JSON, but templates expect an object."""
    match call:
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            arguments = _parsed(function.get("arguments") or {}, "a call's arguments", dict)
            named = {"name": function["name"], "arguments": arguments}
            return {"type": "function", "function": named} | _without_nulls({"id": call.get("id")})
    raise ValueError(f"a tool call must name its function, got {_describe(call)}")


def _parsed(value: Any, name: str, kind: type) -> Any:
    """A list or an object. Parquet files often store one as a string of JSON."""
    with contextlib.suppress(ValueError, TypeError):
        value = json.loads(value)
    if not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise ValueError(f"{name} must be {wanted}, got {_describe(value)}")
    return value


def _without_nulls(value: Any) -> Any:
    """Parquet gives every row every column, and fills those that the row lacks with null."""
    if not isinstance(value, dict):
        return value
    return {key: each for key, each in value.items() if each is not None}


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"an object with the keys {list(_without_nulls(value))[:8]}"
    return "nothing" if value is None else reprlib.repr(value)
