"""Batches: how a model is run on one, and the record of its tokens and padding."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_ref._models.hooks import first_present
from moe_ref._models.search import is_transformers_model

UNKNOWN_TOKEN = -1


def check_batches(batches: object) -> None:
    if isinstance(batches, Tensor) or hasattr(batches, "keys"):
        raise TypeError(f"batches must be a list of batches, got one {type(batches).__name__}")


def run_batch(model: nn.Module, batch: Any) -> None:
    """Call ``model`` on a tensor, a tuple of arguments or a dict of keywords, with no KV cache."""
    options = {"use_cache": False} if is_transformers_model(model) else {}
    if isinstance(batch, Mapping):
        model(**{**options, **batch})
    else:
        model(*(batch if isinstance(batch, tuple | list) else (batch,)), **options)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards, each submodule gets its own mode back."""
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield


class Batch:
    """A grid of tokens with a row for each sequence. A call that continues it adds columns."""

    def __init__(self, rows: int, cached: int, generated: bool) -> None:
        self.tokens = torch.zeros(rows, 0, dtype=torch.int64, device="cpu")
        self.real = self.tokens.bool()  # false for padding
        self.restarts = self.tokens.bool()  # true where position_ids is 0
        self.cached = cached  # how many tokens the KV cache held before column 0
        self.generated = generated

    def write(self, start: int, tokens: Tensor, real: Tensor, restarts: Tensor) -> None:
        """Write the columns from ``start`` on, dropping any that a cropped KV cache has lost."""
        self.tokens = torch.cat([self.tokens[:, :start], tokens.long().cpu()], dim=1)
        self.real = torch.cat([self.real[:, :start], real.cpu()], dim=1)
        self.restarts = torch.cat([self.restarts[:, :start], restarts.cpu()], dim=1)

    def document_starts(self) -> Tensor:
        """True at the first real token of a row, and of each further document packed into it."""
        return self.real & (self.restarts | (self.real.cumsum(dim=1) == 1))


class BatchSlice(NamedTuple):
    """The columns of a batch that one run of a layer covers."""

    key: str  # the layer's name; "name#2" for its second run in one call
    batch: Batch
    columns: slice

    @property
    def real(self) -> Tensor:
        return self.batch.real[:, self.columns]


@dataclass
class Generation:
    """One call of ``generate``. Its arguments reveal padding that the model's calls do not."""

    prompt_length: int
    prompt_mask: Tensor | None
    end_tokens: list[int]
    batch: Batch | None = None

    @classmethod
    def of_call(cls, model: nn.Module, arguments: dict[str, Any]) -> "Generation":
        configs = (arguments.get("generation_config"), getattr(model, "generation_config", None))

        def setting(name: str) -> Any:
            values = (getattr(config, name, None) for config in configs)
            return arguments.get(name, next((value for value in values if value is not None), None))

        if (setting("num_beams") or 1) > 1:
            raise ValueError(
                "num_beams must be 1, because beam search reorders the sequences between steps, "
                f"got {setting('num_beams')}; generate first, then run the finished text through "
                "the model"
            )
        ends = [setting("eos_token_id")]
        if setting("stop_strings") or arguments.get("stopping_criteria"):
            ends.append(setting("pad_token_id"))
        tokens = [int(n) for end in ends if end is not None for n in torch.as_tensor(end).flatten()]
        prompt = first_present(arguments, ("inputs_embeds", "inputs", "input_ids"))
        length = prompt.shape[1] if isinstance(prompt, Tensor) else 1
        return cls(length, arguments.get("attention_mask"), tokens)

    def mask_padding(self, batch: Batch) -> None:
        if self.prompt_mask is not None:  # with a static cache, the model gets a 4-D mask
            copies = len(batch.real) // len(self.prompt_mask)
            prompt = self.prompt_mask.repeat_interleave(copies, dim=0).cpu() != 0
            prompt = prompt[:, batch.cached : batch.cached + batch.real.shape[1]]
            batch.real[:, : prompt.shape[1]] &= prompt
        # A finished sample is fed padding, which generate does not mask.
        ends = torch.isin(batch.tokens, batch.tokens.new_tensor(self.end_tokens))
        ends[:, : max(0, self.prompt_length - batch.cached)] = False
        ended_before = ends.cumsum(dim=1) > ends
        batch.real &= ~ended_before

    def mask_rejected(self, sequences: object) -> None:
        """Mask the draft tokens that assisted decoding ran through the model and then rejected."""
        batch = self.batch
        if batch is None or not isinstance(sequences, Tensor) or len(sequences) != len(batch.real):
            return
        # If the prompt was given as embeddings, `sequences` lacks it and its length says nothing.
        if (batch.tokens != UNKNOWN_TOKEN).all():
            batch.real[:, max(0, sequences.shape[1] - 1 - batch.cached) :] = False
