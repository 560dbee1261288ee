"""What a run prints: the data as the model will see it, and then the progress of training."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import transformers
from tqdm import tqdm

from moe_ref.finetune.rows import IGNORED, Row, StoredSamples
from moe_ref.finetune.samples import Sample

_SHOWN_CHARACTERS = 400  # of each trained or untrained stretch of the sample
_SHOWN_STRETCHES = 8
_SECONDS_BETWEEN_COUNTS = 10


def reporting(samples: Iterable[Sample], say: Callable[[str], None]) -> Iterator[Sample]:
    """Pass the samples on, and print a count at intervals, because a large file takes minutes."""
    last = time.monotonic()
    for count, sample in enumerate(samples, 1):
        if time.monotonic() - last >= _SECONDS_BETWEEN_COUNTS:
            say(f"{count:,} samples so far")
            last = time.monotonic()
        yield sample


def describe_data(samples: StoredSamples, tokenizer: Any) -> str:
    held_out = f"{len(samples.held_out):,} more samples are held out."
    cut = f"Nothing was cut off: no sample is longer than --length {samples.length}."
    if samples.cut:
        cut = (
            f"{samples.cut:,} samples are longer than --length {samples.length}, so "
            f"{samples.cut_tokens:,} tokens were cut off. {samples.dropped:,} of those samples "
            "had no trained token left, and were left out."
        )
    return (
        f"The first sample, with the trained tokens between [[ and ]]:\n\n"
        f"{_marked(samples.first[0], tokenizer)}\n\n"
        f"Training on {samples.count:,} samples with {samples.tokens:,} tokens, of which "
        f"{samples.trained_tokens:,} are trained.\n"
        f"{held_out if samples.held_out else 'There are too few samples to hold any out.'}\n{cut}"
    )


def _marked(sample: Row, tokenizer: Any) -> str:
    pairs, parts = zip(sample["input_ids"], sample["labels"], strict=True), []
    for is_trained, stretch in itertools.groupby(pairs, lambda pair: pair[1] != IGNORED):
        text = tokenizer.decode([token for token, _ in stretch])
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"[[{text}]]" if is_trained else text)
    return "".join(parts[:_SHOWN_STRETCHES]).rstrip() + " ..." * (len(parts) > _SHOWN_STRETCHES)


class Progress(transformers.TrainerCallback):
    """Print a line for each log entry. A terminal also gets a bar with the time that is left."""

    def __init__(self, say: Callable[[str], None], tokens_per_step: float) -> None:
        self.say, self.tokens_per_step = say, tokens_per_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self.last_step, self.last_time = state.global_step, time.perf_counter()
        self.bar = tqdm(
            desc="Training",
            initial=state.global_step,
            total=state.max_steps,
            unit="step",
            leave=False,
            disable=None if state.is_world_process_zero else True,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if "loss" not in (logs := given["logs"]):
            return
        step, now = state.global_step, time.perf_counter()
        speed = (step - self.last_step) * self.tokens_per_step / (now - self.last_time)
        self.last_step, self.last_time = step, now
        self.say(
            f"step {step}/{state.max_steps}  loss {logs['loss']:.4f}  "
            f"busiest / mean load {logs['moe/max_over_mean']:.2f}  {speed:,.0f} tokens/s"
        )

    def on_train_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self.bar.close()
