"""Sort tokens into one padded group of rows per expert, and bring them back."""

# docs: start
import torch

from moe_ref.permutation import permute, plan, unpermute
from moe_ref.routing import route

torch.manual_seed(0)
x = torch.randn(6, 16)  # [T, D]
routing = route(torch.randn(6, 4), top_k=2)

layout = plan(routing.expert_ids, num_experts=4, alignment=4)
rows = permute(x, layout)  # [R, D]; the experts would run on these
y = unpermute(rows, layout, routing.weights)  # [T, D]

print("slots", layout.counts.tolist(), "in groups of", layout.group_sizes.tolist())
torch.testing.assert_close(y, x)  # each token's weights add up to 1
# docs: end
