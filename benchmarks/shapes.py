"""The shapes that are timed, and seeded inputs for them."""

from typing import NamedTuple

import torch


class Shape(NamedTuple):
    name: str
    tokens: int
    hidden_size: int
    expert_size: int
    num_experts: int
    top_k: int

    @property
    def flops(self) -> int:
        """Of the forward pass. Backward takes twice as many."""
        return 6 * self.tokens * self.top_k * self.hidden_size * self.expert_size


QWEN3 = Shape("Qwen3-30B-A3B", 16384, 2048, 768, 128, 8)
DEEPSEEK = Shape("DeepSeek-V3, 32 experts", 4096, 7168, 2048, 32, 8)
MAIN = [
    Shape("fine-grained 7B", 24576, 1536, 256, 128, 8),
    QWEN3,
    DEEPSEEK,
    Shape("Mixtral", 8192, 4096, 14336, 8, 2),
    Shape("Qwen3-Next", 16384, 2048, 512, 512, 10),  # hundreds of experts, 320 rows each
]
GRANITE, OLMOE = Shape("Granite", 4096, 1024, 512, 32, 8), Shape("OLMoE", 4096, 2048, 1024, 64, 8)
GPT_OSS = Shape("gpt-oss-20b", 4096, 2880, 2880, 32, 4)
# No tile was chosen on these.
OTHERS = [
    shape._replace(tokens=tokens)
    for shape in (OLMOE, GPT_OSS, GRANITE)
    for tokens in (512, 4096, 65536)
]
EVERYDAY = [
    shape._replace(tokens=tokens)
    for shape in (GRANITE, OLMOE, QWEN3)
    for tokens in (128, 512, 2048, 8192)
]
# Every step has a new length, and these are the means.
VARYING = [shape._replace(tokens=512) for shape in (GRANITE, OLMOE, QWEN3)]


def make_inputs(shape, device="cuda", dtype=torch.bfloat16):
    """Return the five arguments of `apply_experts`, and a gradient for its output.

    Routing is the top-k of random logits. Values are random, because zeros draw less power and
    so run faster.
    """
    _, tokens, hidden, size, experts, top_k = shape
    generator = torch.Generator(device).manual_seed(0)

    def normal(*sizes, dtype=dtype):
        return torch.randn(*sizes, generator=generator, device=device, dtype=dtype)

    logits, expert_ids = normal(tokens, experts, dtype=torch.float32).topk(top_k)
    inputs = (
        normal(tokens, hidden).requires_grad_(),
        expert_ids,
        logits.softmax(dim=-1).requires_grad_(),
        normal(experts, 2 * size, hidden).mul_(hidden**-0.5).requires_grad_(),
        normal(experts, hidden, size).mul_(size**-0.5).requires_grad_(),
    )
    return inputs, normal(tokens, hidden)
