"""What a streamed token costs the gateway, from a replica's report to the client's socket."""

import json
import os
import sys
from asyncio import create_subprocess_exec
from asyncio.subprocess import PIPE
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from load.bench.child import ROOT
from load.bench.result import Figure, Result, Rounds, paired_ratio
from load.client import LoadError

_SCRIPT = Path(__file__).with_name("token_path_main.py")
_Against = Annotated[Path | None, Option(help="A checkout of another release, to measure in turn.")]
_PLAIN = "plain"
_REQUESTS = (_PLAIN, "a stop string", "a schema", "a completion", "Responses", "Messages")
_PARSED = (
    "text beside tools",
    "reasoning",
    "a JSON call",
    "an XML call",
    "a Pythonic call",
    "a Harmony answer",
)
_OTHER = "the other release, "


async def token_path(rounds: Rounds = 15, against: _Against = None) -> Result:
    """The gateway's CPU a streamed token: plain, with a stop string, with a schema, and in each API."""
    least, figures, runs = await _measure(_REQUESTS, rounds, against)
    for case in _REQUESTS[1:3]:
        figures.append(Figure(f"{case} / {_PLAIN}", least[case] / least[_PLAIN], at_most=1.15))
    return Result(figures, runs)


async def parsing(rounds: Rounds = 15, against: _Against = None) -> Result:
    """The same for chat replies whose reasoning and tool calls are parsed."""
    least, figures, runs = await _measure((_PLAIN, *_PARSED), rounds, against)
    added = max(least[case] for case in _PARSED) - least[_PLAIN]
    return Result([*figures, Figure("the most that parsing adds, µs", added, at_most=15)], runs)


async def _measure(
    cases: tuple[str, ...], rounds: int, against: Path | None
) -> tuple[dict[str, float], list[Figure], dict[str, Any]]:
    sides = {"": ROOT} | ({_OTHER: against} if against else {})
    runs: dict[str, list[float]] = {}
    async with AsyncExitStack() as stack:
        children = {}
        for side, tree in sides.items():
            environment = {**os.environ, "PYTHONPATH": str(tree)}
            children[side] = child = await create_subprocess_exec(
                sys.executable, "-P", _SCRIPT, stdin=PIPE, stdout=PIPE, env=environment
            )
            stack.push_async_callback(child.communicate, b"\n")  # an empty line ends it
        for _ in range(rounds):
            for case in cases:
                for side, child in children.items():
                    assert child.stdin and child.stdout
                    child.stdin.write(f"{case}\n".encode())
                    if not (line := await child.stdout.readline()):
                        raise LoadError(f"Measuring {side}{case} failed.")
                    runs.setdefault(side + case, []).append(json.loads(line))
    # Other work on the machine only ever adds to a round, so the least is the truest.
    least = {name: min(values) for name, values in runs.items()}
    figures = [Figure(f"{name}, µs", value) for name, value in least.items()]
    for case in cases if against else ():
        ratio = paired_ratio(runs[case], runs[_OTHER + case])
        figures.append(Figure(f"{case}, this release / the other", ratio, at_most=1))
    return least, figures, {"cpu_us_per_token": runs}
