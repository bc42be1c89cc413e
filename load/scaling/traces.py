"""Made-up hours of traffic, each a shape that a different kind of policy gets wrong."""

import math
import random
from collections.abc import Callable, Sequence

from load.trace import Arrival

DURATION_S = 3600
PEAK_PER_SECOND = 20

Rate = Callable[[float], float]


def wave(_: random.Random) -> Rate:
    """From 0.5 to 10.5 requests a second and back, every 30 minutes."""
    return lambda at_s: 5.5 - 5 * math.cos(2 * math.pi * at_s / 1800)


def bursts(_: random.Random) -> Rate:
    """9 requests a second for the middle 400 s of every 1,200, and 1.5 for the rest."""
    return lambda at_s: 9 if 400 <= at_s % 1200 < 800 else 1.5


def spikes(rng: random.Random) -> Rate:
    """20 requests a second for 10 to 30 s, after silences of one to four minutes."""
    busy: list[bool] = []
    while len(busy) < DURATION_S:
        busy += [False] * rng.randint(60, 240) + [True] * rng.randint(10, 30)
    return lambda at_s: 20 if busy[int(at_s)] else 0


def step(_: random.Random) -> Rate:
    """0.8 requests a second for half an hour, and ten times that from then on."""
    return lambda at_s: 0.8 if at_s < 1800 else 8


SHAPES: dict[str, Callable[[random.Random], Rate]] = {
    "wave": wave,
    "bursts": bursts,
    "spikes": spikes,
    "step": step,
}
DEFAULT_SHAPES = ("wave", "bursts", "spikes")


def make_trace(shape: str, seed: int, sizes: Sequence[Arrival] | None) -> list[Arrival]:
    """Draw Poisson arrivals. Request sizes come from `sizes`, or else are like those of a chat service."""
    rng = random.Random(f"{shape} {seed}")
    rate = SHAPES[shape](rng)
    trace = []
    at_s = 0.0
    while (at_s := at_s + rng.expovariate(PEAK_PER_SECOND)) < DURATION_S:
        if rng.random() * PEAK_PER_SECOND < rate(at_s):
            trace.append(rng.choice(sizes)._replace(at_s=at_s) if sizes else chat_request(rng, at_s))
    return trace


def make_day(trace: Sequence[Arrival], hours: float, seed: int) -> list[Arrival]:
    """Repeat the trace from midnight to midnight. All its requests come at noon, and a fifth at night."""
    rng, day_s = random.Random(f"day {seed}"), hours * 3600
    period_s = max(trace[-1].at_s * (1 + 1 / len(trace)), 1)
    day, began_s = [], -rng.uniform(0, period_s)
    while began_s < day_s:
        for arrival in trace:
            at_s = began_s + arrival.at_s
            if 0 <= at_s < day_s and rng.random() < 0.6 - 0.4 * math.cos(2 * math.pi * at_s / day_s):
                day.append(arrival._replace(at_s=at_s))
        began_s += period_s
    return day


def chat_request(rng: random.Random, at_s: float) -> Arrival:
    return Arrival(at_s, math.ceil(rng.gammavariate(1.5, 750)), math.ceil(rng.gammavariate(1.7, 124)))
