"""The runs of `{load-recovery}`: the balancing chapter's model, smaller, collapsed and then cured.

The runs share their first steps, which are trained once. In fp64, rounding changes no load.
"""

import copy
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_ref import BalanceConfig, MoEConfig, MoELayer, RouterConfig

EXPERTS, TOKENS, CURE_FROM, STEPS = 8, 256, 30, 70
CURES = {"aux loss": "aux_loss", "selection bias": "bias_rate"}
RATES = ["0.001", "0.01", "0.1", "1"]


class Learner(nn.Module):
    """Predicts a byte from the four before it."""

    def __init__(self, aux_loss: float = 0.0, bias_rate: float = 0.0) -> None:
        super().__init__()
        router = RouterConfig(selection_bias=True)
        balance = BalanceConfig(aux_loss=aux_loss, bias_rate=bias_rate)
        self.embed = nn.Sequential(nn.Embedding(128, 4), nn.Flatten(), nn.Linear(16, 16))
        self.moe = MoELayer(MoEConfig(16, 16, EXPERTS, top_k=2, router=router, balance=balance))
        self.head = nn.Linear(16, 128)
        self.optimizer = torch.optim.Adam(self.double().parameters(), lr=0.04, fused=True)

    def step(self, windows: Tensor) -> Tensor:
        """Train on one batch, and return its load."""
        x = self.embed(windows[:, :4])
        out = self.moe(F.rms_norm(x, (16,)))
        (F.cross_entropy(self.head(x + out.output), windows[:, 4]) + out.aux_loss).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.moe.update_bias(out.load)
        return out.load


def train_all() -> dict[str, Tensor]:
    """The ``[STEPS, EXPERTS]`` loads with no cure, and with each cure at each rate."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, 5, 1)
    torch.manual_seed(0)
    collapsed, batches = Learner(), windows[torch.randint(len(windows), (STEPS, TOKENS))]
    early = [collapsed.step(batch) for batch in batches[:CURE_FROM]]

    def carry_on(**balance: float) -> Tensor:
        learner = Learner(**balance)
        learner.load_state_dict(collapsed.state_dict())
        learner.optimizer.load_state_dict(copy.deepcopy(collapsed.optimizer.state_dict()))
        return torch.stack(early + [learner.step(batch) for batch in batches[CURE_FROM:]])

    return {"none": carry_on()} | {
        f"{cure}/{rate}": carry_on(**{setting: float(rate)})
        for cure, setting in CURES.items()
        for rate in RATES
    }
