"""A trainer on four ranks reproduces a one-process sampler's log-probabilities bit for bit.

The model is a gated-delta mixer (GDN, a linear attention) and an MoE, twice over. The sampler
draws each document a token at a time. The trainer packs the documents into one sequence, cuts it
over the ranks, and spreads the experts over the same ranks. All but the MoE is batch-invariant on
both sides, so turning exact mode off shows what the MoE alone does to the result.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from moe_ref import Exact, MoEConfig, MoELayer, parallel
from moe_ref.invariant import in_tiles, invariant_linear

VOCAB, HIDDEN, HEADS, HEAD_SIZE, CONV_WIDTH = 50, 44, 2, 10, 4
QKV = 3 * HEADS * HEAD_SIZE
# What a token hands to the next: the convolution's tail, and the recurrent state.
CARRY = ((CONV_WIDTH - 1) * QKV, HEADS * HEAD_SIZE**2)
MOE = MoEConfig(HIDDEN, expert_size=19, num_experts=24, top_k=4, shared_expert_size=19)
# Ranks get 12 tokens each. One document ends on a rank's edge, one crosses an edge midway, and
# one starts within the convolution's reach of an edge. The last rank has padding.
LENGTHS, RANKS = [12, 22, 13], 4


def rms_norm(x):
    return in_tiles(lambda rows: F.rms_norm(rows.float(), (HIDDEN,), eps=1e-6), x).to(x.dtype)


class GatedDelta(nn.Module):
    """A short causal convolution, then a memory that decays and is corrected by each token."""

    def __init__(self):
        super().__init__()
        self.project = nn.Parameter(torch.randn(QKV + 2 * HEADS, HIDDEN) / HIDDEN**0.5)
        self.conv = nn.Parameter(torch.randn(CONV_WIDTH, QKV) / CONV_WIDTH**0.5)
        self.out = nn.Parameter(torch.randn(HIDDEN, HEADS * HEAD_SIZE) / HEAD_SIZE**0.5)

    def step(self, projected, carry):
        """One token. Trainer and sampler both run this, on tensors of the same shapes."""
        tail, state = carry.split(CARRY)
        qkv, decay, beta = projected.split([QKV, HEADS, HEADS])
        window = torch.cat([tail, qkv]).view(CONV_WIDTH, QKV)
        q, k, v = F.silu((window * self.conv).sum(0)).view(3, HEADS, HEAD_SIZE)
        q, k = F.normalize(q, dim=1)[..., None], F.normalize(k, dim=1)[..., None]
        state = state.view(HEADS, HEAD_SIZE, HEAD_SIZE) * (decay + 3).sigmoid()[:, None, None]
        surprise = beta.sigmoid()[:, None] * (v - (k * state).sum(1))
        state = state + k * surprise[:, None]
        return (q * state).sum(1).flatten(), torch.cat([window[1:].flatten(), state.flatten()])

    def forward(self, x, starts, prefix):
        projected, outputs = invariant_linear(x, self.project).float(), []
        carry = prefix.receive(self)
        for token, starts_document in zip(projected, starts, strict=True):
            # Nothing crosses into a new document. `where` keeps the graph in one piece, so
            # backward still answers the rank before, with zeros.
            output, carry = self.step(token, torch.where(starts_document, 0, carry))
            outputs.append(output)
        mixed = prefix.send(self, torch.stack(outputs), carry)
        return invariant_linear(mixed.to(x.dtype), self.out)


class PrefixCache(dict):
    """One process: each mixer's carry waits here for the next call."""

    def receive(self, mixer):
        return self.get(mixer, torch.zeros(sum(CARRY)))

    def send(self, mixer, outputs, carry):
        self[mixer] = carry
        return outputs


class PrefixExchange:
    """Several ranks: the carry goes on to the next rank, and its gradient comes back."""

    def receive(self, mixer):
        carry, rank = torch.zeros(sum(CARRY)), dist.get_rank()
        if rank > 0:
            dist.recv(carry, rank - 1)
            carry.requires_grad_().register_hook(lambda grad: dist.send(grad.clone(), rank - 1))
        return carry

    def send(self, mixer, outputs, carry):
        last = dist.get_rank() == dist.get_world_size() - 1
        return outputs if last else SendCarry.apply(outputs, carry)


class SendCarry(torch.autograd.Function):
    """``outputs`` only passes through, so that backward is sure to come this way."""

    @staticmethod
    def forward(ctx, outputs, carry):
        dist.send(carry.detach(), dist.get_rank() + 1)
        return outputs.clone()

    @staticmethod
    def backward(ctx, grad_outputs):
        grad_carry = torch.empty(sum(CARRY))
        dist.recv(grad_carry, dist.get_rank() + 1)
        return grad_outputs, grad_carry


class Model(nn.Module):
    def __init__(self, exact, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCAB, HIDDEN)
        self.mixers = nn.ModuleList(GatedDelta() for _ in range(2))
        self.moes = nn.ModuleList(MoELayer(MOE, exact=exact) for _ in range(2))
        self.head = nn.Parameter(2 * torch.randn(VOCAB, HIDDEN) / HIDDEN**0.5)
        self.to(dtype)

    def forward(self, tokens, starts, prefix, real=None):
        """The log-probabilities of the next token, ``[T, V]``."""
        x = self.embedding(tokens)
        for mixer, moe in zip(self.mixers, self.moes, strict=True):
            x = x + mixer(rms_norm(x), starts, prefix)
            x = x + moe(rms_norm(x), token_mask=real).output
        logits = invariant_linear(rms_norm(x), self.head).float()
        return in_tiles(lambda rows: rows.log_softmax(dim=1), logits)


@torch.no_grad()
def sample(model):
    """Draw the documents. Returns packed inputs, starts, sampled tokens and log-probabilities."""
    steps = []
    for length in LENGTHS:
        token, cache = torch.tensor([0]), PrefixCache()
        for position in range(length):
            starts = torch.tensor([position == 0])
            logprobs = model(token, starts, cache)[0]
            drawn = logprobs.exp().multinomial(1)
            steps.append((token, starts, drawn, logprobs[drawn]))
            token = drawn
    return [torch.cat(column) for column in zip(*steps, strict=True)]


def score(model, tokens, starts, drawn, prefix, real=None):
    return model(tokens, starts, prefix, real).gather(1, drawn[:, None])[:, 0]


def train(model, rollout, mesh):
    """Score this rank's part of the sequence. Returns all log-probabilities and gradients."""
    parallel.shard_experts(model, mesh)
    places = parallel.shard_positions(LENGTHS, mesh.size())[mesh.get_local_rank()]
    real = places >= 0
    logprobs = score(model, *(each[places] for each in rollout), PrefixExchange(), real)
    # reduce_gradients averages over ranks, so each rank divides by the mean number of tokens.
    (-logprobs[real].sum() / (sum(LENGTHS) / mesh.size())).backward()
    parallel.reduce_gradients(model, mesh)
    grads = [weight.grad for weight in model.parameters()]
    grads = [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]
    return parallel.gather_sequence(logprobs, LENGTHS, mesh), grads


def main():
    modes = [(None, torch.bfloat16), (Exact(8, "v1"), torch.bfloat16)]
    modes += [(None, torch.float32), (Exact(8, "v3"), torch.float32)]
    rollouts = [sample(Model(*mode)) for mode in modes]

    def on_each_rank(rank, world_size):
        mesh = init_device_mesh("cpu", (world_size,))
        return [train(Model(*m), each[:3], mesh) for m, each in zip(modes, rollouts, strict=True)]

    results = parallel.run_ranks(on_each_rank, RANKS)[0]
    print(f"{'dtype':15} exact  tokens that differ  K3 of each document")
    for (exact, dtype), (*rollout, sampled), (trained, grads) in zip(
        modes, rollouts, results, strict=True
    ):
        differ = int((trained.view(torch.int32) != sampled.view(torch.int32)).sum())
        k3 = "  ".join(f"{k:7.1e}" for k in parallel.per_sample_k3(trained, sampled, LENGTHS))
        print(f"{dtype!s:15} {'on' if exact else 'off':6} {differ:2} of {sum(LENGTHS):<13} {k3}")
        assert (differ == 0) == (exact is not None)

        if dtype == torch.float32:
            alone = Model(exact, dtype)
            (-score(alone, *rollout, PrefixCache()).mean()).backward()
            expected = [weight.grad for weight in alone.parameters()]
            torch.testing.assert_close(grads, expected, rtol=1e-4, atol=1e-6)
    print("Every fp32 gradient equals that of one process.")


if __name__ == "__main__":
    main()
