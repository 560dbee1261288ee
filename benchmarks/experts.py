"""The expert block with routing given: ours, the baseline, the ceiling and the peers."""

from functools import partial

import torch

import moe_ref
from benchmarks import peers
from benchmarks.accuracy import errors, exact_results
from benchmarks.baseline import baseline, compiled
from benchmarks.measure import forward, forward_backward, memory, race_both_ways
from benchmarks.shapes import MAIN, OTHERS, make_inputs
from benchmarks.turns import in_turns
from moe_ref.routing.forced import forced_routing

ours = partial(moe_ref.apply_experts, backend="triton", validate=False)
OUR_ERROR_LIMIT, PEER_ERROR_LIMIT = 6e-3, 2e-2
WITH_PEERS = MAIN + [shape for shape in OTHERS if shape.tokens == 4096]


def ceiling(inputs):
    """The matmuls alone, as cuBLAS runs them on equal groups: no routing and no activation."""
    _, expert_ids, _, gate_up_proj, down_proj = inputs
    (experts, hidden, size), rows = down_proj.shape, expert_ids.numel() // len(down_proj)
    x, a, dh, dy = (
        torch.randn(experts, rows, width, device="cuda", dtype=down_proj.dtype)
        for width in (hidden, size, 2 * size, hidden)
    )
    leaves = (x.requires_grad_(), a.requires_grad_(), gate_up_proj, down_proj)
    return (lambda x, a, first, second: (x @ first.mT, a @ second.mT)), leaves, (dh, dy)


def skewed(shape):
    """Zipf routing in which the busiest expert has 4 times the mean load, or all that K allows."""
    wanted = min(4.0, 0.999 * shape.num_experts / shape.top_k)
    for skew in (0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 8.0):
        ids = forced_routing(shape.tokens, shape.num_experts, shape.top_k, skew=skew)
        load = ids.flatten().bincount(minlength=shape.num_experts).double()
        if load.max() / load.mean() >= wanted:
            break
    return ids.cuda(), float(load.max() / load.mean())


def _compile(shape):
    contestants, missing = {"moe_ref": ours, "baseline": compiled(baseline)}, {}
    if shape in WITH_PEERS:
        found, missing = peers.load_peers(turn=WITH_PEERS.index(shape))
        contestants |= found
    inputs, grad = make_inputs(shape)
    for name, function in list(contestants.items()):
        try:
            forward(function, inputs)
            forward_backward(function, inputs, grad)
        except Exception as error:
            if name in ("moe_ref", "baseline"):
                raise
            missing[name] = f"failed: {type(error).__name__}: {error}"[:300]
            del contestants[name]
        torch.cuda.empty_cache()
    return contestants, missing


def _check(contestants, inputs, grad):
    exact, rows = exact_results(inputs, grad), {}
    for name, function in contestants.items():
        found = errors(forward_backward(function, inputs, grad), exact)
        found |= {"inference": moe_ref.testing.relative_error(forward(function, inputs), exact[0])}
        if max(found.values()) > (OUR_ERROR_LIMIT if name == "moe_ref" else PEER_ERROR_LIMIT):
            raise RuntimeError(f"{name} is wrong, so it was not timed: relative errors {found}")
        rows[name] = {"worst_error": max(found.values()), **memory(function, inputs, grad)}
    return rows


def _time(shape, prepared):
    contestants, missing = prepared
    for name, reason in missing.items():
        print(f"{shape.name}: {name} is left out: {reason}", flush=True)
    peers.forget_tunings()
    inputs, grad = make_inputs(shape)
    rows, result = _check(contestants, inputs, grad), shape._asdict()
    entries = {name: (function, inputs, grad) for name, function in contestants.items()}
    if shape in MAIN:
        ids, result["skewed_max_over_mean"] = skewed(shape)
        entries["moe_ref, skewed"] = (ours, (inputs[0], ids, *inputs[2:]), grad)
        entries["ceiling"] = ceiling(inputs)
    times = race_both_ways(entries)
    for name, row in times.items():
        speedups = [times["baseline"][key] / row[key] for key in ("forward_ms", "both_ms")]
        print(
            f"{shape.name:24} T={shape.tokens:<6} {name:16}"
            f"{row['forward_ms']:7.3f} /{row['both_ms']:7.3f} ms"
            f"{speedups[0]:6.2f}x /{speedups[1]:5.2f}x",
            flush=True,
        )
    found = {name: times[name] | rows.get(name, {}) for name in times}
    return result | {"contestants": found, "left_out": missing}


def run():
    versions = peers.versions("transformers", "liger_kernel", "sonic-moe", "quack-kernels")
    about_peers = {"full_peer_tuning": peers.FULL_TUNING, "versions": versions}
    found = {}
    for shapes in (WITH_PEERS, [each for each in OTHERS if each not in WITH_PEERS]):  # for memory
        found |= zip(shapes, in_turns(shapes, _compile, _time), strict=True)
    main, others = ([found[shape] for shape in shapes] for shapes in (MAIN, OTHERS))
    return {"shapes": main, "other_shapes": others} | about_peers
