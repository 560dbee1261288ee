"""Check an expert kernel, your own or the package's, against a per-token loop in fp64.

:func:`oracle_experts` is that loop. It shares no arithmetic with the rest of the package, so that
a mistake cannot cancel out. :func:`check_backend` compares a kernel with it on inputs of the kinds
that break kernels.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_ref._checks import check_choice
from moe_ref._tensors import check_tensor
from moe_ref.config import Activation
from moe_ref.testing.cases import CASES

__all__ = ["BackendMismatch", "Comparison", "check_backend", "oracle_experts", "relative_error"]


# Each tolerance allows for a few roundings in its dtype. A real fault gives a far larger error.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
_POSITIONAL = ("x", "expert_ids", "weights", "gate_up_proj", "down_proj")


@dataclass(frozen=True)
class Comparison:
    """The comparison of one tensor, in one case, with the oracle's value.

    Attributes:
        case: The name of the input.
        tensor: ``"output"``, a gradient such as ``"grad down_proj"``, an input that was
            overwritten, or ``"call"`` if the function raised.
        error: The relative error; infinite if there was nothing to compare.
        problem: What is wrong, or ``None``.
    """

    case: str
    tensor: str
    error: float
    problem: str | None = None


class BackendMismatch(AssertionError):
    """Raised by :func:`check_backend`. ``failures`` lists the comparisons that failed."""

    def __init__(self, failures: list[Comparison]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        lines = [f"  {item.case}: {item.tensor}: {item.problem}" for item in self.failures]
        return "\n".join(["the backend differs from the fp64 oracle:", *lines])


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ``|actual - expected| / |expected|`` in the Frobenius norm. NaN gives infinity."""
    check_tensor("expected", expected, None)
    check_tensor("actual", actual, expected.shape)  # broadcasting would hide a wrong shape
    expected = expected.detach().double()
    difference = float((actual.detach().to(expected) - expected).norm())
    if difference == 0:
        return 0.0
    size = float(expected.norm())
    return difference / size if size > 0 and math.isfinite(difference) else math.inf


def check_backend(
    fn: Callable[..., Tensor],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    cases: Iterable[str] | None = None,
    gradients: bool = True,
) -> list[Comparison]:
    """Check a function shaped like :func:`~moe_ref.apply_experts` against the fp64 oracle.

    ``fn`` gets the five tensors by position, and a keyword only in the cases that need it. Its
    output and every gradient must match, with and without autograd. The gradient of an idle expert
    or an empty slot must be exactly 0, as must the output of a token with only empty slots. The
    inputs must stay as they were, and a second run must give the same bits.

    The relative tolerance is 1e-12 in fp64, 1e-5 in fp32, 2e-3 in fp16 and 1.2e-2 in bf16. No
    single element may be off by more than twice that share of the tensor's largest value.

    Args:
        fn: The function to check.
        device: Where to put its inputs.
        dtype: The dtype of the tokens and of the experts' parameters.
        cases: The names of the cases to run; by default all. An unknown name lists them.
        gradients: False for a kernel that has no backward.

    Returns:
        Every comparison made, if all passed.

    Raises:
        BackendMismatch: Names each case and tensor that differs.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}")
    if dtype not in TOLERANCE:
        raise TypeError(f"dtype must be one of {list(TOLERANCE)}, got {dtype!r}")
    names = [cases] if isinstance(cases, str) else list(CASES if cases is None else cases)
    if not names:
        raise ValueError("cases must name at least one case, got none")
    for name in names:
        check_choice("cases", name, CASES)
    report = [
        item
        for name in names
        for item in compare(fn, CASES[name].build(dtype, device), name, gradients)
    ]
    if failures := [item for item in report if item.problem]:
        raise BackendMismatch(failures)
    return report


def compare(
    fn: Callable[..., Tensor], arguments: dict[str, Any], case: str, gradients: bool = True
) -> Iterator[Comparison]:
    """Compare ``fn`` with the oracle on one set of arguments."""
    x = arguments["x"]
    grad = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype)
    in_fp64 = {name: _cpu_fp64_copy(value) for name, value in arguments.items()}
    expected = _outputs_and_gradients(oracle_experts, in_fp64, grad.double() if gradients else None)
    unused = _unused(in_fp64["expert_ids"], num_experts=len(in_fp64["down_proj"]))
    try:
        first, second = (
            _outputs_and_gradients(fn, arguments, grad.to(x) if gradients else None)
            for _ in range(2)
        )
    except Exception as error:
        yield Comparison(case, "call", math.inf, f"raised {type(error).__name__}: {error}")
        return
    if changed := [
        name for name in arguments if _differs(_cpu_fp64_copy(arguments[name]), in_fp64[name])
    ]:
        yield from (Comparison(case, name, math.inf, "was overwritten") for name in changed)
        return
    for name, actual in first.items():
        source = name.removeprefix("grad ") if name.startswith("grad ") else "x"
        like = arguments[source]
        if not isinstance(actual, Tensor):
            yield Comparison(case, name, math.inf, f"is {actual!r}, not a tensor")
        elif (actual.shape, actual.dtype) != (like.shape, like.dtype):
            found = f"is {actual.dtype} {list(actual.shape)}, not {like.dtype} {list(like.shape)}"
            yield Comparison(case, name, math.inf, found)
        else:
            wanted = torch.zeros(like.shape) if expected[name] is None else expected[name]
            problem = _find_problem(
                _cpu_fp64_copy(actual), _cpu_fp64_copy(wanted), unused[source], TOLERANCE[x.dtype]
            )
            if not problem and not torch.equal(actual, second[name]):
                problem = "a second run gave other bits"
            yield Comparison(case, name, relative_error(actual, wanted), problem)


def _find_problem(actual: Tensor, expected: Tensor, unused: Tensor, tolerance: float) -> str | None:
    if not actual.isfinite().all():
        return "holds NaN or infinity"
    if (error := relative_error(actual, expected)) > tolerance:
        return f"relative error {error:.2g} is above {tolerance:.2g}"
    if actual[unused].any():
        return "is not exactly 0 for an empty slot or an idle expert"
    # A norm over a large tensor hides a few wrong elements, such as the corner of a tile.
    difference = (actual - expected).abs()
    if error and difference.max() > 2 * tolerance * expected.abs().max():
        worst = tuple(int(i) for i in torch.unravel_index(difference.argmax(), actual.shape))
        return f"element {list(worst)} is {actual[worst]:.6g}, not {expected[worst]:.6g}"
    return None


def _unused(expert_ids: Tensor, num_experts: int) -> dict[str, Tensor]:
    """For each input, a mask over its leading dimensions that marks the entries no slot reads."""
    empty = (expert_ids < 0) | (expert_ids >= num_experts)
    idle = ~torch.isin(torch.arange(num_experts), expert_ids.long())
    parameters = ("gate_up_proj", "down_proj", "gate_up_bias", "down_bias")
    return {"x": empty.all(dim=1), "weights": empty, **dict.fromkeys(parameters, idle)}


def _differs(now: Any, before: Any) -> bool:
    return isinstance(now, Tensor) and not now.allclose(before, rtol=0, atol=0, equal_nan=True)


def _cpu_fp64_copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else None, copy=True)


def _outputs_and_gradients(
    fn: Callable[..., Tensor], arguments: dict[str, Any], grad: Tensor | None
) -> dict[str, Any]:
    leaves = {
        name: value.detach().requires_grad_(grad is not None)
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    options = arguments | leaves
    tensors = [options.pop(name) for name in _POSITIONAL]
    with torch.no_grad():
        results: dict[str, Any] = {"output without autograd": fn(*tensors, **options)}
    if grad is not None:
        with torch.enable_grad():
            results["output"] = output = fn(*tensors, **options)
        if isinstance(output, Tensor) and output.requires_grad and output.shape == grad.shape:
            output.backward(grad)
        results |= {f"grad {name}": leaf.grad for name, leaf in leaves.items()}
    return results


def oracle_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    *,
    activation: str | Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Compute :func:`~moe_ref.apply_experts` slot by slot, in fp64. Slow, but differentiable."""
    first, second = gate_up_proj.double().unbind(), down_proj.double().unbind()
    outputs = []
    for token, ids, token_weights in zip(
        x.double(), expert_ids.tolist(), weights.double(), strict=True
    ):
        y = torch.zeros_like(token)
        for e, weight in zip(ids, token_weights, strict=True):
            if not 0 <= e < len(first):
                continue
            h = first[e] @ token
            if gate_up_bias is not None:
                h = h + gate_up_bias[e].double()
            out = second[e] @ _activate(h, Activation.of(activation), interleaved)
            if down_bias is not None:
                out = out + down_bias[e].double()
            y = y + weight * out
        outputs.append(y)
    return torch.stack(outputs) if outputs else x.double()


def _activate(h: Tensor, activation: Activation, interleaved: bool) -> Tensor:
    def gelu(z: Tensor) -> Tensor:
        return z * (1 + torch.erf(z / math.sqrt(2))) / 2

    if activation.name == "gelu":
        return gelu(h)
    if activation.name in ("relu", "relu2"):
        return torch.where(h > 0, h, 0) ** (2 if activation.name == "relu2" else 1)
    gate, up = (h[0::2], h[1::2]) if interleaved else (h[: len(h) // 2], h[len(h) // 2 :])
    if activation.name == "geglu":
        return gelu(gate) * up
    limit = math.inf if activation.limit is None else activation.limit
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)
