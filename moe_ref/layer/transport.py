"""How tokens reach the experts and come back. ``moe_ref.parallel`` has the other transport."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from moe_ref.routing import Routing


class Sent(Protocol):
    def wait(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows for this rank's experts, with their ids and weights."""


class Transport(Protocol):
    """What a layer asks of whoever knows where its experts are."""

    def admit(self, routing: Routing) -> Routing:
        """Drop the slots for which there is no room."""

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Sent:
        """Start the tokens on their way."""

    def combine(self, results: Tensor, sent: Any) -> Tensor:
        """Bring the experts' results back to their tokens, ``[T, D]``."""

    def pool(self, load: Tensor) -> Tensor:
        """``load`` summed over the ranks."""


class _Here(NamedTuple):
    x: Tensor
    expert_ids: Tensor
    weights: Tensor

    def wait(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.x, self.expert_ids, self.weights


class Local:
    """Every expert is on this rank, so nothing moves."""

    def admit(self, routing: Routing) -> Routing:
        return routing

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Sent:
        return _Here(x, expert_ids, weights)

    def combine(self, results: Tensor, sent: Sent) -> Tensor:
        return results

    def pool(self, load: Tensor) -> Tensor:
        return load
