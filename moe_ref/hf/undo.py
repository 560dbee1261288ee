"""Changing a model in place, so that an error or a Ctrl-C leaves it as it was."""

import copy
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[ExitStack]:
    """If the block raises, give every module its attributes, parameters and submodules back.

    The values inside a tensor are not restored. Before changing those, the block adds a callback
    that restores them to the stack that it is given.
    """
    undo = ExitStack()
    for module in model.modules():
        attributes = vars(module)
        for container in (attributes, *attributes.values()):
            if isinstance(container, dict | list):
                undo.callback(_refill, container, container.copy())
    try:
        yield undo
    except BaseException:
        with ctrl_c_deferred():
            undo.close()
        raise


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Hold back a Ctrl-C until the block ends. Only the main thread ever receives one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    handler = signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def copy_configs(model: nn.Module) -> None:
    """Give the model copies of its transformers configs, because another model may share them."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if hasattr(type(value), "sub_configs"):
                vars(module)[name] = copy.deepcopy(value, copies)
