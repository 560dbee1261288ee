"""Helpers that the commands share."""

import re


def choose_ranks(ep: int | None, expert_counts: set[int]) -> int:
    """Check ``--ep``. By default, take the most ranks, up to 8, that divide the experts evenly."""
    fitting = [
        n for n in range(1, min(expert_counts) + 1) if all(e % n == 0 for e in expert_counts)
    ]
    if ep is None:
        return max(n for n in fitting if n <= 8)
    if ep not in fitting:
        raise ValueError(
            f"--ep must divide the number of experts, so it must be one of {fitting}, got {ep}"
        )
    return ep


def printable(text: str) -> str:
    """Replace control characters, so that a name from a file cannot send terminal commands."""
    return "".join(c if c.isprintable() else "?" for c in text)


def printable_lines(text: str) -> str:
    """The same for a model's or a user's text, whose line ends, tabs and emoji must stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text.replace("\r\n", "\n"))
