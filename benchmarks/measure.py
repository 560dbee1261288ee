"""Timing, memory and the record of where a figure came from."""

import datetime
import importlib.metadata
import json
import platform
import statistics
import sys
import time
from functools import partial

import torch

ROUNDS = 3


def forward(function, inputs):
    with torch.no_grad():
        return function(*inputs)


def forward_backward(function, inputs, grad, own_thread=False):
    """Return the output, then the gradient of every input that needs one.

    PyTorch wakes another thread to run backward. A model pays for that once a step and not once
    a layer, so it is left out unless `own_thread` is set.
    """
    output, leaves = function(*inputs), [t for t in inputs if t.requires_grad]
    with torch.autograd.set_multithreading_enabled(own_thread):
        return output, *torch.autograd.grad(output, leaves, grad)


def race(calls, sample_ms=100):
    """Milliseconds per call: the median over rounds of `do_bench`'s median."""
    from triton.testing import do_bench

    return _take_turns(calls, lambda c: do_bench(c, sample_ms / 4, sample_ms, return_mode="median"))


def race_by_the_clock(calls, steps=3, rounds=ROUNDS):
    """Likewise by the host's clock over `steps` calls, so that launching counts too."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None

    def clock(call):
        call()
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            call()
        wait()
        return 1e3 * (time.perf_counter() - start) / steps

    return _take_turns(calls, clock, rounds)


def _take_turns(calls, timer, rounds=ROUNDS):
    """A card slows down as it heats up, so the contestants take turns and the order rotates."""
    names, times = list(calls), {name: [] for name in calls}
    for round_ in range(rounds):
        first = round_ * len(names) // ROUNDS % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(timer(calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def capture(call):
    """Capture `call`, which has run before, in a CUDA graph. Return what replays it."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def race_both_ways(contestants):
    """Time `{name: (function, inputs, grad)}` forward without autograd, and forward + backward."""
    alone = race({name: partial(forward, *entry[:2]) for name, entry in contestants.items()})
    both = race({name: partial(forward_backward, *entry) for name, entry in contestants.items()})
    return {name: {"forward_ms": alone[name], "both_ms": both[name]} for name in contestants}


def peak_mib(call):
    """The most that `call` allocates, above what was there before; None without a GPU."""
    if not torch.cuda.is_available():
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def memory(function, inputs, grad):
    """MiB kept for backward, and the peak with the gradients. Inputs count in neither."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = function(*inputs)
    kept = torch.cuda.memory_allocated() - before - output.nbytes
    torch.autograd.grad(output, [t for t in inputs if t.requires_grad], grad)
    peak = torch.cuda.max_memory_allocated() - before
    return {"kept_mib": kept / 2**20, "peak_mib": peak / 2**20}


def save(path, command, hardware, results):
    versions = {"python": platform.python_version()}
    for package in ("torch", "triton", "jax", "transformers"):
        if package in sys.modules or (package == "triton" and torch.cuda.is_available()):
            versions[package] = importlib.metadata.version(package)
    record = {
        "command": command,
        "hardware": hardware,
        "date": datetime.date.today().isoformat(),
        **results,
        "versions": versions | results.get("versions", {}),
    }
    short = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.5g}"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(short, indent=1) + "\n")
