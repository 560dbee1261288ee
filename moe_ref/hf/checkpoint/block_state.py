"""A block's tensors under other people's names and layouts, turned into our state dict."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from moe_ref._tensors import FLOATS, INTEGERS, check_tensor
from moe_ref.config import Activation, MoEConfig

State = dict[str, Tensor]


class Source:
    """Named tensors, of which each must be taken: one left over would be a weight ignored."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Tensor], prefix: str) -> None:
        self.left, self._read, self.prefix = set(names), read, prefix
        self._made: State = {}  # tensors that were put in place of the stored ones

    def take(
        self,
        shape: tuple[int, ...] | None,
        *spellings: str,
        dtypes: Sequence[torch.dtype] | None = FLOATS,
    ) -> Tensor:
        tensor = self.peek(name := self._find(*spellings))
        self.left.remove(name)
        check_tensor(self.prefix + name, tensor, shape, dtypes)
        return tensor

    def put(self, name: str, tensor: Tensor) -> None:
        self._made[name] = tensor
        self.left.add(name)

    def peek(self, name: str) -> Tensor:
        name = self._find(name)
        return self._made[name] if name in self._made else self._read(name)

    def _find(self, *spellings: str) -> str:
        if (name := next((name for name in spellings if name in self.left), None)) is None:
            wanted = " or ".join(repr(self.prefix + name) for name in spellings)
            raise ValueError(f"the key {wanted} is missing")
        return name

    def check_all_taken(self, under: tuple[str, ...] = ("",)) -> None:
        if left := sorted(self.prefix + name for name in self.left if name.startswith(under)):
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise ValueError(f"the config has no place for the keys {left[:3]}{more}")


def first_projection(config: MoEConfig) -> tuple[str, int]:
    """The first projection's name, and how many halves it has."""
    return ("gate_up", 2) if Activation.of(config.activation).gated else ("up", 1)


def _one_mlp(source: Source, config: MoEConfig, size: int, *names: list[str]) -> State:
    """Three ``nn.Linear`` weights, each under one of its ``names``: gate, up and down."""
    (first, halves), hidden = first_projection(config), config.hidden_size
    parts = [source.take((size, hidden), *spellings) for spellings in names[2 - halves : 2]]
    return {f"{first}_proj": torch.cat(parts), "down_proj": source.take((hidden, size), *names[2])}


def _per_expert(*names: str) -> Callable[[Source, MoEConfig], State]:
    def read(source: Source, config: MoEConfig) -> State:
        state: State = {}
        for expert in range(config.num_experts):
            stems = [f"experts.{expert}.{name}" for name in names]
            one = _one_mlp(source, config, config.expert_size, *([f"{s}.weight"] for s in stems))
            if config.linear_bias:
                first, halves = first_projection(config)
                size = (config.expert_size,)
                parts = [source.take(size, f"{stem}.bias") for stem in stems[2 - halves : 2]]
                one[f"{first}_bias"] = torch.cat(parts)
                one["down_bias"] = source.take((config.hidden_size,), f"{stems[2]}.bias")
            for key, tensor in one.items():
                if key not in state:
                    state[key] = tensor.new_empty(config.num_experts, *tensor.shape)
                state[key][expert] = tensor
        return state

    return read


def _stacked(
    transposed: bool = False, interleaved: bool = False, names: tuple[str, str] | None = None
) -> Callable[[Source, MoEConfig], State]:
    def read(source: Source, config: MoEConfig) -> State:
        (first, halves), size, hidden = (
            first_projection(config),
            config.expert_size,
            config.hidden_size,
        )
        keys = names or (f"experts.{first}_proj", "experts.down_proj")
        shapes = ((halves * size, hidden), (hidden, size))
        state = {}
        for ours, key, shape in zip((first, "down"), keys, shapes, strict=True):
            weight = source.take((config.num_experts, *(shape[::-1] if transposed else shape)), key)
            state[f"{ours}_proj"] = weight.mT if transposed else weight
            if config.linear_bias:
                state[f"{ours}_bias"] = source.take((config.num_experts, shape[0]), f"{key}_bias")
        for key in state:
            if interleaved and key.startswith("gate_up"):
                state[key] = torch.cat([state[key][:, 0::2], state[key][:, 1::2]], dim=1)
        return state

    return read


def _dbrx(source: Source, config: MoEConfig) -> State:
    """Each is ``[E * F, D]``, so the second projection is stored transposed."""
    if config.linear_bias or not Activation.of(config.activation).gated:
        raise ValueError(f"scheme='dbrx' needs gated experts without biases, got {config}")
    experts, size, hidden = config.num_experts, config.expert_size, config.hidden_size
    gate, up, down = (
        source.take((experts * size, hidden), f"experts.mlp.{name}").view(experts, size, hidden)
        for name in ("w1", "v1", "w2")
    )
    return {"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down.mT}


PER_EXPERT = {"gate_up_down": ("gate_proj", "up_proj", "down_proj"), "w1_w3_w2": ("w1", "w3", "w2")}
SCHEMES = {
    **{scheme: _per_expert(*names) for scheme, names in PER_EXPERT.items()},
    "fused": _stacked(),
    "fused_transposed": _stacked(transposed=True),
    "gpt_oss": _stacked(transposed=True, interleaved=True),
    "granite": _stacked(names=("input_linear.weight", "output_linear.weight")),
    "dbrx": _dbrx,
}
ROUTER_KEYS = ("gate.weight", "router.weight", "router.layer.weight")
EXPERT_KEYS = ("experts.", "input_linear.", "output_linear.")


def matrices_of(projection: str, names: Sequence[str]) -> Sequence[str]:
    """Which of gate, up and down, under these ``names``, make up one of our projections."""
    return {"gate_up_proj": names[:2], "up_proj": names[1:2], "down_proj": names[2:]}[projection]


def read_block(
    source: Source, config: MoEConfig, scheme: str, experts: State | None = None
) -> State:
    """The state dict of an ``MoELayer``. A tensor that needs no change is passed on as it is."""
    state = _router(source, config)
    experts = experts or SCHEMES[scheme](source, config)
    state |= {f"experts.{key}": value for key, value in experts.items()}
    if config.shared_expert_size:
        names = (
            [f"{shared}.{name}.weight" for shared in _SHARED for name in pair]
            for pair in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))
        )
        shared = _one_mlp(source, config, config.shared_expert_size, *names)
        state |= {f"shared_expert.{key}": value for key, value in shared.items()}
    if config.shared_expert_gate:
        gate = source.take((1, config.hidden_size), "shared_expert_gate.weight")
        state["shared_expert.gate.weight"] = gate
    source.check_all_taken()
    return state


_SHARED = ("shared_expert", "shared_experts")


def _router(source: Source, config: MoEConfig) -> State:
    router, experts = config.router, config.num_experts
    state = {"router.weight": source.take((experts, config.hidden_size), *ROUTER_KEYS)}
    if router.logit_bias:
        state["router.bias"] = source.take((experts,), "router.bias")
    if router.selection_bias:
        name = "e_score_correction_bias"
        bias = source.take((experts,), f"gate.{name}", name, "gate.bias")
        state["router.selection_bias"] = bias.float()
    if router.hash_vocab_size is not None:
        shape = (router.hash_vocab_size, config.top_k)
        state["router.hash_table"] = source.take(shape, "gate.tid2eid", dtypes=INTEGERS).long()
    return state


def write_block(state: State, router: str, shared: str, scheme: str) -> State:
    """Undo :func:`read_block`, for the layouts that transformers keeps in memory."""
    names = {
        "router.weight": f"{router}.weight",
        "router.bias": f"{router}.bias",
        "router.selection_bias": f"{router}.e_score_correction_bias",
        "router.hash_table": f"{router}.tid2eid",
        "experts.gate_up_bias": "experts.gate_up_proj_bias",
        "experts.down_bias": "experts.down_proj_bias",
        "shared_expert.down_proj": f"{shared}.down_proj.weight",
        "shared_expert.gate.weight": "shared_expert_gate.weight",
    }
    theirs = {}
    for key, tensor in state.items():
        if key == "shared_expert.gate_up_proj":
            for name, half in zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True):
                theirs[f"{shared}.{name}.weight"] = half.clone()  # safetensors refuses views
            continue
        if scheme == "gpt_oss" and key.startswith("experts."):
            if "gate_up" in key:
                tensor = torch.stack(tensor.chunk(2, dim=1), dim=2).flatten(1, 2)
            tensor = tensor.mT.contiguous() if key.endswith("_proj") else tensor
        theirs[names.get(key, key)] = tensor
    return theirs


def fill(layer: torch.nn.Module, state: State) -> None:
    """Give a layer that was built on the meta device these tensors, without copying them."""
    layer.load_state_dict({key: value.contiguous() for key, value in state.items()}, assign=True)
