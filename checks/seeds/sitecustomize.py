"""Adds SEED_SHIFT to every seed that is given to PyTorch, NumPy or JAX.

So a chapter says `torch.manual_seed(0)`, as a reader would, and still runs under other seeds.
Python imports a module of this name at start-up, so with this folder on ``PYTHONPATH`` it reaches
notebook kernels, subprocesses and ranks. Each library is patched when it is first imported.
"""

import functools
import importlib.util
import numbers
import os
import sys
from importlib.machinery import PathFinder


def shifted(seed):
    if isinstance(seed, list | tuple):
        return [shifted(seed[0]), *seed[1:]]
    shift = int(os.environ.get("SEED_SHIFT", 0))
    return (int(seed) + shift) % 2**64 if isinstance(seed, numbers.Integral) else seed


def shift_seed(module, name):
    original = getattr(module, name)

    @functools.wraps(original)
    def function(seed=None, *args, **kwargs):
        return original(shifted(seed), *args, **kwargs)

    setattr(module, name, function)


def patch_torch(torch):
    shift_seed(torch, "manual_seed")
    torch.random.manual_seed = torch.manual_seed
    original = torch.Generator  # a C type, whose methods cannot be replaced

    class AnyGenerator(type(original)):
        def __instancecheck__(cls, value):
            return isinstance(value, original)

    class Generator(original, metaclass=AnyGenerator):
        def manual_seed(self, seed):
            return super().manual_seed(shifted(seed))

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"
    torch.Generator = Generator


PATCHES = {
    "torch": patch_torch,
    "numpy.random": lambda module: shift_seed(module, "default_rng"),
    "jax.random": lambda module: (shift_seed(module, "key"), shift_seed(module, "PRNGKey")),
}


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in PATCHES else None
        if spec and spec.loader:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), PATCHES[name](module))
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Finder)
    # This module hides any other of its name, such as one that the system's Python ships.
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if hidden := PathFinder.find_spec(__name__, others):
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
