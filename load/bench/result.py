"""A benchmark's figures, and how sides are compared."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Annotated, Any

from typer import Option

from load.bench.child import progress

Rounds = Annotated[int, Option(min=1, help="How many times to measure each side.")]
Count = Annotated[int, Option(min=1)]
Seconds = Annotated[float, Option(min=0.1)]


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    promise: bool = False  # a miss is a fault in the server, on any machine, and fails the command

    @property
    def met(self) -> bool | None:
        if self.at_least is None and self.at_most is None:
            return None
        high_enough = self.at_least is None or self.value >= self.at_least
        return high_enough and (self.at_most is None or self.value <= self.at_most)

    @property
    def target(self) -> str:
        if self.at_least is not None and self.at_least == self.at_most:
            return f"{self.at_least:g}"
        bounds = (("at least", self.at_least), ("at most", self.at_most))
        return ", ".join(f"{words} {bound:g}" for words, bound in bounds if bound is not None)


@dataclass(frozen=True)
class Result:
    figures: list[Figure]
    runs: Mapping[str, Any] = field(default_factory=dict)  # what the figures were made from

    def table(self) -> str:
        width = max(len(figure.name) for figure in self.figures)
        lines = []
        for figure in self.figures:
            places = 0 if abs(figure.value) >= 100 or isinstance(figure.value, int) else 2
            verdict = {None: "", True: "met", False: "MISSED"}[figure.met]
            lines.append(f"{figure.name:<{width}} {figure.value:>9,.{places}f}  {verdict:<7}{figure.target}")
        return "\n".join(line.rstrip() for line in lines)


async def in_turn(sides: Mapping[str, Callable[[], Awaitable[float]]], rounds: int) -> dict[str, list[float]]:
    """Measure each side once a round. The order reverses every round, so that drift favours none."""
    runs: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(list(sides)) if number % 2 else sides:
            runs[name].append(await sides[name]())
        values = ", ".join(f"{name} {values[-1]:,.1f}" for name, values in runs.items())
        progress(f"round {number + 1} of {rounds}: {values}")
    return runs


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return median(one / other for one, other in zip(ours, theirs, strict=True))


def medians(runs: Mapping[str, Sequence[float]], unit: str) -> list[Figure]:
    return [Figure(f"{name}, {unit}", median(values)) for name, values in runs.items()]
