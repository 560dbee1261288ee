"""Other libraries' forward on packed weights.

Each takes the two `Quantized` projections, lays them out as it likes, which is not timed, and
returns a block of `(x, expert_ids, weights)`.
"""

import functools
import math

import torch
import torch.nn.functional as F

from benchmarks.baseline import compiled, sort_by_expert, weighted_sum
from benchmarks.peers import open_package
from moe_ref.weights.formats import to_e4m3


def scaled_grouped_mm(gate_up_proj, down_proj):
    """The compiled baseline in FP8, with a scale for each row of weights and of activations."""
    both = [(each.codes, each.scales.squeeze(-1)) for each in (gate_up_proj, down_proj)]
    block = compiled(_block_in_fp8)
    return lambda x, expert_ids, weights: block(x, expert_ids, weights, *both)


def _block_in_fp8(x, expert_ids, weights, first, second):
    order, ends = sort_by_expert(expert_ids, len(first[0]))

    def project(rows, row_scales, codes, scales):
        return torch._scaled_grouped_mm(
            rows, codes.mT, row_scales, scales, ends, out_dtype=x.dtype, use_fast_accum=True
        )

    tokens = order // expert_ids.shape[1]
    gate, up = project(*(each[tokens] for each in _in_fp8(x)), *first).chunk(2, dim=-1)
    return weighted_sum(project(*_in_fp8(F.silu(gate) * up), *second), order, weights)


def _in_fp8(rows):
    scales = rows.abs().amax(dim=-1).float().clamp(min=1e-12) / 448
    return to_e4m3(rows / scales[:, None]), scales


def triton_kernels(gate_up_proj, down_proj):
    """OpenAI's MXFP4 kernels, from vLLM's wheel and with vLLM's settings for an H100."""
    open_package("triton_kernels", "vllm", "vllm/third_party/triton_kernels")
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
    from triton_kernels.routing import routing_from_bitmatrix
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.topk import topk

    update_opt_flags_constraints({"split_k": 1})
    (num_experts, out_size, _), device = gate_up_proj.shape, gate_up_proj.device
    interleaved = torch.arange(out_size, device=device).view(2, -1).T.flatten()
    (first, first_scales), (second, second_scales) = (
        _swizzled(gate_up_proj, interleaved),
        _swizzled(down_proj, slice(None)),
    )
    # Its fused activation is gpt-oss's. With no limit, and a bias to cancel the 1 that it adds to
    # `up`, that is plain SwiGLU.
    swiglu = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.0, math.inf), 2)
    bias = torch.tensor([0.0, -1.0], device=device).repeat(num_experts, out_size // 2)

    @functools.cache  # its top-k makes these on the way, and no contestant is charged for a top-k
    def as_routed(expert_ids):
        logits = torch.zeros(len(expert_ids), num_experts, device=device)
        # Not its usual int16: given ids are shifted into 32-bit masks in their own dtype.
        return topk(logits, expert_ids.shape[1], y_indx=expert_ids.int())[1:]

    def run(x, expert_ids, weights):
        ids, bits = as_routed(expert_ids)
        plan, gather, scatter = routing_from_bitmatrix(
            bits, weights, ids, num_experts, ids.shape[1]
        )
        h = matmul_ogs(x, first, bias, plan, gather, None, first_scales, fused_activation=swiglu)
        return matmul_ogs(
            h, second, None, plan, None, scatter, second_scales, gammas=plan.gate_scal
        )

    return run


def _swizzled(packed, rows):
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    codes = wrap_torch_tensor(packed.codes[:, rows].mT, FP4)
    kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    codes = convert_layout(codes, kind, **options)
    scales = wrap_torch_tensor(packed.scales.view(torch.uint8)[:, rows].mT)
    kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1)
    return codes, PrecisionConfig(weight_scale=convert_layout(scales, kind, **options))
