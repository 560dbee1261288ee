"""The path of GPUs without TMA, forced on this one, against the path that it has.

It is a stand-in: the loads and stores are those of an A100 or a consumer GPU, while the tensor
cores and the tiles are this GPU's own.
"""

from functools import partial
from unittest import mock

from benchmarks.accuracy import errors, exact_results
from benchmarks.experts import OUR_ERROR_LIMIT, ours
from benchmarks.measure import forward, forward_backward, race
from benchmarks.shapes import MAIN, make_inputs
from benchmarks.turns import in_turns
from moe_ref.kernels import tiling


def _by_pointers(call):
    gpu_of = tiling.gpu_of
    with mock.patch.object(tiling, "gpu_of", lambda d: gpu_of(d)._replace(has_tma=False)):
        return call()


def _both_paths(call):
    return {"descriptors": call, "pointers": partial(_by_pointers, call)}


def _compile(shape):
    inputs, grad = make_inputs(shape)
    for call in (partial(forward, ours, inputs), partial(forward_backward, ours, inputs, grad)):
        for run in _both_paths(call).values():
            run()


def _time(shape, _):
    inputs, grad = make_inputs(shape)
    train = _both_paths(partial(forward_backward, ours, inputs, grad))
    error = max(errors(train["pointers"](), exact_results(inputs, grad)).values())
    if not error <= OUR_ERROR_LIMIT:
        raise RuntimeError(f"the pointer path has a relative error of {error}")
    times = {
        "forward_ms": race(_both_paths(partial(forward, ours, inputs))),
        "both_ms": race(train),
    }
    return shape._asdict() | times | {"worst_error": error}


def run():
    return {"shapes": in_turns(MAIN, _compile, _time)}
