"""Keep the experts evenly used with a selection bias, under gradient accumulation."""

# docs: start
import torch

from moe_ref import BalanceConfig, MoEConfig, MoELayer, RouterConfig
from moe_ref.routing import load_stats

torch.manual_seed(0)
router = RouterConfig(score="sigmoid", selection_bias=True)  # 1. give the router a bias
balance = BalanceConfig(bias_rate=1e-2)  # 2. set the update rate (high, as this run is short)
config = MoEConfig(32, 16, num_experts=8, top_k=2, router=router, balance=balance)
layer = MoELayer(config)
optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-3)
# Adding one vector to every token makes the tokens prefer the same experts.
common = 2 * torch.randn(32)

for step in range(61):
    microbatches = (torch.randn(4, 32, 32) + common).split(2)
    load = 0
    for x in microbatches:
        out = layer(x)
        loss = (out.output - x).square().mean() + out.aux_loss
        (loss / len(microbatches)).backward()  # this also divides the aux loss, if there is one
        load = load + out.load
    optimizer.step()
    optimizer.zero_grad()
    # 3. Update the bias once in each step. With several GPUs, add up their loads first.
    layer.update_bias(load)

    if step % 20 == 0:
        stats = load_stats(load)
        print(f"step {step}: max/mean {stats.max_over_mean:.2f}, {stats.dead_experts} dead")
# docs: end
