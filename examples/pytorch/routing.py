"""Turn logits into experts and weights, as Mixtral does and as DeepSeek-V3 does."""

# docs: start
import torch

from moe_ref import RouterConfig
from moe_ref.routing import route, router_logits

torch.manual_seed(0)
x, router_weight = torch.randn(3, 16), torch.randn(8, 16) / 4  # [T, D] and [E, D]
logits = router_logits(x, router_weight)  # [T, E], always fp32


def show(name, routing):  # ids and weights are both [T, K]
    for ids, (first, second) in zip(routing.expert_ids, routing.weights, strict=True):
        print(f"{name:12} experts {ids.tolist()}  weights {first:.3f} {second:.3f}")


# Mixtral: softmax over the two best.
routing = route(logits, top_k=2)
show("Mixtral", routing)

# DeepSeek-V3: sigmoid scores, a selection bias, and only the best two of four expert groups.
config = RouterConfig("sigmoid", scale=2.5, selection_bias=True, num_groups=4, top_groups=2)
routing = route(logits, top_k=2, config=config, selection_bias=torch.zeros(8))
show("DeepSeek-V3", routing)
# docs: end
