"""Route by token id: a table picks the experts, and the router only weighs them."""

# docs: start
import torch

from moe_ref import MoEConfig, MoELayer, RouterConfig

router = RouterConfig(hash_vocab_size=100)
config = MoEConfig(hidden_size=16, expert_size=8, num_experts=4, top_k=2, router=router)
layer = MoELayer(config)  # The table is round robin until you replace it.

token_ids = torch.tensor([7, 42, 7, 99])
out = layer(torch.randn(4, 16), token_ids=token_ids)
out.output.square().mean().backward()

print("experts", out.routing.expert_ids.tolist())  # Token id 7 always gets the same experts.
assert torch.equal(out.routing.expert_ids, layer.router.hash_table[token_ids])
assert layer.router.weight.grad.any()  # The router still learns the weights.
# docs: end
