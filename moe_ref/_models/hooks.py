"""Temporary changes to a module, which cope with wrappers, compilation and recomputation."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from moe_ref._compat import (
    WRAPPED,
    after_backward,
    before_recomputation,
    enclosing_checkpoints,
    offload_hook,
    running_backward,
    store_offloaded_weight,
    tensors_in,
)
from moe_ref._tensors import keep_eager


def unwrapped(module: nn.Module) -> Any:
    """The module inside any wrappers of PEFT, activation checkpointing, FSDP or the compiler."""
    inner = first_present(dict(module.named_children()), WRAPPED)
    return module if inner is None else unwrapped(inner)


def named_arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by name, whether they were passed by position or by keyword."""
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


def first_present(values: dict[str, Any], names: Iterable[str]) -> Any:
    """The value of the first of ``names`` that is in ``values`` and is not ``None``."""
    return next((values[name] for name in names if values.get(name) is not None), None)


@contextmanager
def patched(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """Set an attribute, or shadow a method, on this one instance until the block ends."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def around_forward(
    module: nn.Module, context: Callable[[], AbstractContextManager[Any]]
) -> AbstractContextManager[None]:
    """Run each ``module.forward`` inside a new ``context()``, until the block ends."""
    forward = module.forward

    @functools.wraps(forward)
    @eager_hook
    def run(*args: Any, **kwargs: Any) -> Any:
        with context():
            return forward(*args, **kwargs)

    return patched(module, "forward", run)


@contextmanager
def weights_loaded(module: nn.Module, keep_changes: bool = False) -> Iterator[None]:
    """Load the weights that accelerate has offloaded from ``module`` and its submodules."""
    hooks = {each: hook for each in module.modules() if (hook := offload_hook(each)) is not None}
    with ExitStack() as stack:
        for each, hook in hooks.items():
            stack.callback(hook.post_forward, each, None)
            hook.pre_forward(each)
        yield
        if keep_changes:
            for each, hook in hooks.items():
                for name, weight in each.named_parameters(recurse=hook.place_submodules):
                    store_offloaded_weight(hook, name, weight.detach().cpu())


@contextmanager
def compilation_suspended() -> Iterator[None]:
    """Run compiled code eagerly, because a graph that is already compiled skips new hooks."""
    may_be_compiled = "torch._dynamo" in sys.modules  # importing it only to ask takes seconds
    with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext():
        yield


def recomputing() -> bool:
    """Whether activation checkpointing is repeating a forward pass, as it does during backward."""
    return running_backward() is not None


def eager_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``hook`` run eagerly even if the model around it is compiled."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return keep_eager(hook)(*args, **kwargs)

    return run


def observing_hook(hook: Callable[..., object]) -> Callable[..., None]:
    """Make ``hook`` a pure observer: it has no result or gradient, and ignores recomputation."""

    def once(*args: Any) -> None:
        if not recomputing():
            with torch.no_grad():
                hook(*args)

    return eager_hook(once)


class _UntilBackwardEnds(ExitStack):
    def __del__(self) -> None:
        self.close()  # a backward pass that fails drops its callbacks without running them


# Each running backward pass has one stack, so that its patches come off in reverse order.
_RUNNING: weakref.WeakValueDictionary[object, _UntilBackwardEnds] = weakref.WeakValueDictionary()


@contextmanager
def reinstalled_in_backward(
    modules: Iterable[nn.Module], install: Callable[[ExitStack], None]
) -> Iterator[None]:
    """Call ``install`` when a backward pass reaches a call of ``modules`` made inside this block.

    Activation checkpointing repeats a forward pass during ``backward()``, which may come after the
    ``with`` block. Without the block's hooks, the repeat would route differently, and silently give
    the gradient of another function.
    """
    served: set[int] = set()  # the backward passes in which `install` has been called

    def install_once(*_: object) -> None:
        if (task := running_backward()) is None or task in served:
            return
        served.add(task)
        if (stack := _RUNNING.get(task)) is None:
            stack = _RUNNING[task] = _UntilBackwardEnds()
            after_backward(stack.close)
        install(stack)

    @eager_hook
    def on_output(module: nn.Module, args: Any, output: Any) -> None:
        if recomputing():
            return
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(install_once)
        # A checkpoint around the whole call is repeated before a gradient reaches these outputs.
        for checkpoint in enclosing_checkpoints().recording:
            before_recomputation(checkpoint, install_once)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(on_output))
        yield
