"""Writing an adapter and its base model as one checkpoint, a few tensors at a time.

We walk through the base model's files. A tensor that the adapter does not change is copied. Any
other is converted to the model's layout, merged in fp32, rounded once, and converted back.
"""

import functools
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_ref import weights
from moe_ref._compat import in_stored_layout
from moe_ref._io import import_extra, read_json
from moe_ref.hf.checkpoint.changes import Changes, check_mergeable
from moe_ref.hf.checkpoint.folder import staged_into_empty
from moe_ref.hf.checkpoint.projections import is_transposed
from moe_ref.hf.checkpoint.reader import join_rows
from moe_ref.hf.checkpoint.shards import Stream, write_in_shards, write_planned
from moe_ref.hf.checkpoint.side_files import side_files
from moe_ref.hf.checkpoint.stored_model import Group, StoredModel
from moe_ref.hf.checkpoint.whole_model import ModelLoader
from moe_ref.hf.checkpoint.writer import Layout
from moe_ref.hf.experts_backend import use_backend
from moe_ref.hf.selection_biases import ALL_BIAS_NAMES
from moe_ref.weights import Quantized

_MAX_SHARD_BYTES = 2 * 10**9


class Merge:
    """Checks that the adapter at ``path`` can be merged. Nothing is written until :meth:`write`.

    ``quantize`` is a format for the merged experts. Without it, nothing is written quantised.
    """

    def __init__(self, path: str | os.PathLike[str], quantize: str | None = None) -> None:
        loader = ModelLoader(path)
        if loader.adapter is None:
            raise ValueError(
                f"{loader.name} is a model and not an adapter, as it has no adapter_config.json; "
                "name the folder that the training run saved its adapter to"
            )
        self.adapter, self.format = loader.adapter, quantize
        self._files, self._dtype = loader.files, loader.dtype
        check_mergeable(self.adapter)
        self.side_files = side_files(loader, self.adapter.files)
        self.adapter.check_base(loader.files)
        self.base = StoredModel(loader)
        self._changes = Changes(self.adapter, self.base.model)
        self._changes.check_fits(self.base.group_of, self.base.read)
        self.layout = self._choose_layout(quantize) if quantize else None
        for group in self.base.groups:
            if self._is_changed(group) and self.base.quantized.isdisjoint(group.keys):
                self._check_converts_back(group)

    @torch.no_grad()
    def write(self, folder: Path) -> None:
        """Write the merged model to a new or empty folder."""
        shard_of = self._files.shard_of_each_key()
        with staged_into_empty(folder) as staging:
            if self.layout or self.base.quantized:
                largest = max(path.stat().st_size for path in set(shard_of.values()))
                write_in_shards(staging, min(largest, _MAX_SHARD_BYTES), self._tensors())
            else:
                plan: dict[str, dict[str, Tensor]] = defaultdict(dict)
                for group in self.base.groups:
                    for key in group.keys:
                        header = self.base.headers[key].to(self._dtype_of(key, group))
                        plan[shard_of[key].name][key] = header
                write_planned(staging, plan, self._tensors())
            for name, path in self.side_files.items():
                (staging / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, staging / name)
            self._write_config(staging / "config.json")

    def _tensors(self) -> Stream:
        progress = import_extra("transformers").logging.tqdm
        for group in progress(self.base.groups, desc="Merging"):
            is_quantized = not self.base.quantized.isdisjoint(group.keys)
            has_experts = not self.base.projections.isdisjoint(group.names)
            if self.layout and has_experts:
                for name in group.names:
                    yield from self.layout.tensors(name, self._quantized(name))
            elif self._is_changed(group) or (is_quantized and has_experts):
                yield from self._merged_group(group)
            else:
                for key in group.keys:
                    yield key, self.base.read_key(key, self._dtype)

    def _merged_group(self, group: Group) -> Stream:
        dtypes = {key: self._dtype_of(key, group) for key in group.keys}
        widest = functools.reduce(torch.promote_types, dtypes.values())
        if keys := self.base.matrix_keys(group):
            (name,) = group.names
            per_expert = len(keys) // len(self.base.state[name])
            parts = (part for matrix in self._matrices(name) for part in matrix.chunk(per_expert))
            for key, part in zip(keys, parts, strict=True):
                yield key, self._rounded(name, part, dtypes[key])
            return
        tensors = {name: self._merged(name, widest) for name in group.names}
        for key, tensor in self._as_stored(group, tensors).items():
            yield key, tensor.to(dtypes.get(key, widest))

    def _merged(self, name: str, dtype: torch.dtype) -> Tensor:
        if name not in self.base.projections:
            return self._rounded(name, self._changes.merged(name, self.base.read), dtype)
        stack = torch.empty(self.base.state[name].shape, dtype=dtype)
        experts = stack.mT if is_transposed(self.base.model, name) else stack
        for expert, matrix in zip(experts, self._matrices(name), strict=True):
            expert.copy_(self._rounded(name, matrix, dtype))
        return stack

    def _matrices(self, name: str) -> Iterator[Tensor]:
        """Each expert's merged ``[out, in]`` matrix, not yet rounded."""
        factors, transposed = self._changes.factors(name), is_transposed(self.base.model, name)
        if name in self._changes.names and factors is None:
            stack = self._changes.merged(name, self.base.read)
            yield from stack.mT if transposed else stack
            return
        for expert, stored in enumerate(self.base.experts(name)):
            matrix = (stored if isinstance(stored, Tensor) else stored.dequantize())[0]
            if factors:
                left, right, scale = factors
                delta = (left[expert] @ right[expert]).mul_(scale)
                matrix = matrix + (delta.mT if transposed else delta)
            yield matrix

    def _rounded(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not (rounded := tensor.to(dtype)).isfinite().all():
            raise ValueError(
                f"{name} holds NaN or infinity after the merge, in {dtype}; check the base "
                "model's weights, and that the adapter was trained on them"
            )
        return rounded

    def _quantized(self, name: str) -> Quantized:
        if self._keeps_its_codes(name):
            parts = list(self.base.experts(name))
        else:
            matrices = (self._rounded(name, each, torch.float32) for each in self._matrices(name))
            parts = [weights.quantize(matrix[None], str(self.format)) for matrix in matrices]
        return join_rows(parts, len(parts))

    def _keeps_its_codes(self, name: str) -> bool:
        """Quantising a weight again in its own format could still change it."""
        if name in self._changes.names or self.base.quantized.isdisjoint(
            self.base.group_of[name].keys
        ):
            return False
        return getattr(next(self.base.experts(name)), "format", None) == self.format

    def _choose_layout(self, format: str) -> Layout:
        base = self.base
        if not base.projections:
            use_backend(base.model)  # which raises, and says why

        @functools.cache
        def outline(shape: torch.Size) -> Quantized:
            return weights.quantize(torch.empty(1, *shape, device="meta"), format)

        outlines = {}
        transposed = {name for name in base.projections if is_transposed(base.model, name)}
        for name in base.projections & base.group_of.keys():
            if self._keeps_its_codes(name):
                first: Any = next(base.experts(name))
                outlines[name] = first.to("meta")
            else:
                stack = base.state[name]
                outlines[name] = outline((stack.mT if name in transposed else stack).shape[1:])
        floats = {name: each for name, each in base.state.items() if name not in base.projections}
        copied = [group.keys[0] for group in base.groups if not group.names]
        matrices = [key for key in copied if key in base.quantized or base.headers[key].ndim > 1]
        modules = {key.rpartition(".")[0] for key in matrices}
        return Layout(base.model, outlines, floats, bool(transposed), modules)

    def _is_changed(self, group: Group) -> bool:
        return not self._changes.names.isdisjoint(group.names)

    def _dtype_of(self, key: str, group: Group) -> torch.dtype:
        """The dtype to write. It is the stored one, unless that could change a token's experts."""
        dtype = self._dtype if key in self.base.quantized else self.base.headers[key].dtype
        for name in group.names:
            bias = self._changes.replacements.get(name) if name.endswith(ALL_BIAS_NAMES) else None
            if bias is not None and not bias.to(dtype).to(bias.dtype).equal(bias):
                return torch.float32
        return dtype

    def _as_stored(self, group: Group, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            stored = in_stored_layout(self.base.model, tensors)
        except ValueError:
            # ERNIE-VL's text and vision experts convert only together, but a quantised save
            # stores them apart. transformers also loads a tensor under the model's own name.
            return tensors
        if len(stored) == len(group.keys) == 1:  # transformers does not restore every old name
            return dict(zip(group.keys, stored.values(), strict=True))
        return stored

    def _check_converts_back(self, group: Group) -> None:
        if self.base.matrix_keys(group):
            return
        stored = self._as_stored(group, {name: self.base.state[name] for name in group.names})
        shapes = {key: tensor.shape for key, tensor in stored.items()}
        if shapes != {key: self.base.headers[key].shape for key in group.keys}:
            raise ValueError(
                f"transformers cannot convert {group.names[0]} back to the layout of "
                f"{group.keys[0]}; load the adapter with hf.load_model, and call "
                "merge_and_unload() and save_pretrained()"
            )

    def _write_config(self, path: Path) -> None:
        """Edit the JSON, because transformers would rewrite it in its own release's spelling."""
        original = self._files.folder / "config.json"
        config = read_json(original)
        config.pop("transformers_weights", None)
        for values in (config, config.get("text_config") or {}):
            values.pop("quantization_config", None)
            if values.get("expert_dtype") == "fp4" and not (self.layout and self.layout.is_fp4):
                values["expert_dtype"] = None
        if self.layout:
            config["quantization_config"] = self.layout.quantization_config
        if config == read_json(original):
            shutil.copyfile(original, path)
        else:
            path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
