"""Sort tokens into one padded group of rows per expert, and bring them back."""

# docs: start
import jax
import numpy as np

import moe_ref.jax as mj


@jax.jit  # no shape depends on the routing, so this compiles once
def there_and_back(x, logits):
    routing = mj.route(logits, top_k=2)
    layout = mj.plan(routing.expert_ids, num_experts=4, alignment=4)
    rows = mj.permute(x, layout)  # [R, D]; the experts would run on these
    return mj.unpermute(rows, layout, routing.weights), layout  # [T, D]


rng = np.random.default_rng(0)
x = rng.normal(size=(6, 16))  # [T, D]
y, layout = there_and_back(x, rng.normal(size=(6, 4)))

print("slots", layout.counts.tolist(), "in groups of", layout.group_sizes.tolist())
np.testing.assert_allclose(y, x, atol=1e-6)  # each token's weights add up to 1
# docs: end
