"""Turn logits into experts and weights, as Mixtral does and as DeepSeek-V3 does."""

# docs: start
import numpy as np

import moe_ref.jax as mj
from moe_ref import RouterConfig

rng = np.random.default_rng(0)
x, router_weight = rng.normal(size=(3, 16)), rng.normal(size=(8, 16)) / 4  # [T, D] and [E, D]
logits = mj.router_logits(x, router_weight)  # [T, E], always fp32


def show(name, routing):  # ids and weights are both [T, K]
    for ids, (first, second) in zip(routing.expert_ids, routing.weights, strict=True):
        print(f"{name:12} experts {ids.tolist()}  weights {first:.3f} {second:.3f}")


# Mixtral: softmax over the two best.
routing = mj.route(logits, top_k=2)
show("Mixtral", routing)

# DeepSeek-V3: sigmoid scores, a selection bias, and only the best two of four expert groups.
config = RouterConfig(score="sigmoid", scale=2.5, selection_bias=True, num_groups=4, top_groups=2)
routing = mj.route(logits, top_k=2, config=config, selection_bias=np.zeros(8, np.float32))
show("DeepSeek-V3", routing)
# docs: end
