"""Keep the experts evenly used with a selection bias, under gradient accumulation."""

# docs: start
import torch

from moe_ref import BalanceConfig, MoEConfig, MoELayer, RouterConfig
from moe_ref.routing import load_stats

torch.manual_seed(0)
router = RouterConfig(score="sigmoid", selection_bias=True)
balance = BalanceConfig(bias_rate=1e-2)  # a fast rate, for a short run
config = MoEConfig(32, 16, num_experts=8, top_k=2, router=router, balance=balance)
layer = MoELayer(config)
optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-3)
common = 2 * torch.randn(32)  # tokens that share a direction all like the same experts

for step in range(61):
    microbatches = (torch.randn(4, 32, 32) + common).split(2)
    load = 0
    for x in microbatches:
        out = layer(x)
        loss = (out.output - x).square().mean() + out.aux_loss
        (loss / len(microbatches)).backward()  # an aux loss, if there is one, is divided too
        load = load + out.load
    optimizer.step()
    optimizer.zero_grad()
    layer.update_bias(load)  # once a step; on several GPUs, sum their loads first

    if step % 20 == 0:
        stats = load_stats(load)
        print(f"step {step}: max/mean {stats.max_over_mean:.2f}, {stats.dead_experts} dead")
# docs: end
