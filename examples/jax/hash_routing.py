"""Route by token id: a table picks the experts, and the router only weighs them."""

# docs: start
import jax
import numpy as np

import moe_ref.jax as mj
from moe_ref import MoEConfig, RouterConfig

config = MoEConfig(
    hidden_size=16, expert_size=8, num_experts=4, top_k=2, router=RouterConfig(hash_vocab_size=100)
)
# The table is round robin until you replace it. It holds integers, so jax.grad must skip it.
trainable, buffers = mj.split_buffers(mj.init(jax.random.key(0), config))


def objective(trainable, x, token_ids):
    out = mj.moe(trainable | buffers, x, config, token_ids=token_ids)
    return (out.output**2).mean(), out.routing.expert_ids


token_ids = np.array([7, 42, 7, 99])
x = np.random.default_rng(0).normal(size=(4, 16))
grads, expert_ids = jax.jit(jax.grad(objective, has_aux=True))(trainable, x, token_ids)

print("experts", expert_ids.tolist())  # Token id 7 always gets the same experts.
assert (expert_ids == buffers["router.hash_table"][token_ids]).all()
assert grads["router.weight"].any()  # The router still learns the weights.
# docs: end
