"""The parts of a chat reply."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Call:
    index: int
    name: str | None  # None continues the arguments of the call with this index
    arguments: str


Part = Content | Reasoning | Call


def joined(parts: Iterable[Part]) -> list[Part]:
    """The same reply, with one part for each call and each run of content or reasoning."""
    result: list[Part] = []
    for _, run in groupby(parts, lambda part: part.index if isinstance(part, Call) else type(part)):
        pieces = list(run)
        text = "".join(part.arguments if isinstance(part, Call) else part.text for part in pieces)
        first = pieces[0]
        result.append(Call(first.index, first.name, text) if isinstance(first, Call) else type(first)(text))
    return result
