"""What both commands need."""


def choose_ranks(ep: int | None, expert_counts: set[int]) -> int:
    fitting = [
        n for n in range(1, min(expert_counts) + 1) if all(e % n == 0 for e in expert_counts)
    ]
    if ep is None:
        return max(n for n in fitting if n <= 8)
    if ep not in fitting:
        raise ValueError(f"--ep must divide the number of experts, as {fitting} do, got {ep}")
    return ep


def printable(text: str) -> str:
    """A name from a user's file, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else "?" for c in text)
