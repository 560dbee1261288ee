"""Triton's interpreter spends half its time on work that has no effect. The tests skip that work.

Nothing here changes what a kernel computes. With another Triton, whatever is not found is left be.
"""

import dataclasses
import functools
import sys


def skip_wasted_work():
    from triton.runtime import interpreter

    # Every int32 sum is repeated in int64, for an assertion that only `debug` would make.
    builder = getattr(interpreter, "interpreter_builder", None)
    if builder and not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    if hasattr(interpreter, "_patch_lang"):
        _patch_once_a_launch(interpreter)
    _hide_from_coverage(interpreter.GridExecutor)


def _hide_from_coverage(executor):
    """A kernel has no ``raise``, and tracing the interpreter's many small calls is slow."""
    launch = executor.__call__

    @functools.wraps(launch)
    def launch_untraced(*args, **kwargs):
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return launch(*args, **kwargs)
        finally:
            sys.settrace(tracer)

    executor.__call__ = launch_untraced


def _patch_once_a_launch(interpreter):
    """Each call of a ``@triton.jit`` helper swaps all of ``triton.language`` for NumPy again."""
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(fn):
        if fn.__module__ not in modules:
            modules.add(fn.__module__)
            return patch(fn)

    @functools.wraps(launch)
    def launch_afresh(*args, **kwargs):
        modules.clear()  # a launch undoes its patches when it ends
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
