"""Prints Markdown tables."""

from collections.abc import Iterable, Sequence
from itertools import chain


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print each row as soon as it is measured."""
    for cells in chain([headings, ["---", *["--:"] * (len(headings) - 1)]], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
