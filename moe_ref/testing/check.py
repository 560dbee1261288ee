"""Run a backend on the awkward cases and say where it differs from the oracle."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_ref._checks import check_choice
from moe_ref.testing.cases import CASES
from moe_ref.testing.oracle import oracle_experts

# A few roundings of each format. A real fault is far above these.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
_POSITIONAL = ("x", "expert_ids", "weights", "gate_up_proj", "down_proj")


@dataclass(frozen=True)
class Comparison:
    """One tensor of one case, held against the oracle.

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
    output and every gradient must match, with and without autograd. What no slot uses must be
    exactly 0, the inputs must stay as they were, and a second run must give the same bits.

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
    """Hold ``fn`` against the oracle on one set of arguments."""
    x = arguments["x"]
    grad = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype)
    wide = {name: _widen(value) for name, value in arguments.items()}
    expected = _run(oracle_experts, wide, grad.double() if gradients else None)
    unused = _unused(wide["expert_ids"], num_experts=len(wide["down_proj"]))
    try:
        first, second = (_run(fn, arguments, grad.to(x) if gradients else None) for _ in range(2))
    except Exception as error:
        yield Comparison(case, "call", math.inf, f"raised {type(error).__name__}: {error}")
        return
    if changed := [name for name in arguments if _differs(_widen(arguments[name]), wide[name])]:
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
            problem = _judge(_widen(actual), _widen(wanted), unused[source], TOLERANCE[x.dtype])
            if not problem and not torch.equal(actual, second[name]):
                problem = "a second run gave other bits"
            yield Comparison(case, name, relative_error(actual, wanted), problem)


def _judge(actual: Tensor, expected: Tensor, unused: Tensor, tolerance: float) -> str | None:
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
    """For each input, a mask over its leading dimensions of what no slot reads."""
    empty = (expert_ids < 0) | (expert_ids >= num_experts)
    idle = ~torch.isin(torch.arange(num_experts), expert_ids.long())
    parameters = ("gate_up_proj", "down_proj", "gate_up_bias", "down_bias")
    return {"x": empty.all(dim=1), "weights": empty, **dict.fromkeys(parameters, idle)}


def _differs(now: Any, before: Any) -> bool:
    return isinstance(now, Tensor) and not now.allclose(before, rtol=0, atol=0, equal_nan=True)


def _widen(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else None, copy=True)


def _run(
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
