"""Run stacked experts on routed tokens: stage by stage, and then in one call."""

# docs: start
import jax
import numpy as np

import moe_ref.jax as mj

T, D, F, E = 6, 16, 8, 4
normal = np.random.default_rng(0).standard_normal
x, logits = normal((T, D)), normal((T, E))
gate_up_proj, down_proj = normal((E, 2 * F, D)) / D**0.5, normal((E, D, F)) / F**0.5
routing = jax.jit(mj.route, static_argnames="top_k")(logits, top_k=2)

layout = mj.plan(routing.kept_ids, E, alignment=4)  # this matmul takes 4 rows at a time
rows = mj.grouped_mlp(mj.permute(x, layout), gate_up_proj, down_proj, layout)
y = mj.unpermute(rows, layout, routing.weights)

# The same in one call, which picks the alignment, and a fast kernel where there is one.
y_whole = mj.apply_experts(x, routing.kept_ids, routing.weights, gate_up_proj, down_proj)
np.testing.assert_allclose(y_whole, y, atol=1e-5)
print("rows per expert", layout.group_sizes.tolist(), "output", list(y.shape))
# docs: end
