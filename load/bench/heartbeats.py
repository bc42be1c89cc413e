"""For how long recurring work blocks a gateway and the controller, and what a model adds to a gateway."""

import json
import os
import sys
from asyncio import create_subprocess_exec
from asyncio.subprocess import PIPE
from pathlib import Path
from typing import Annotated

from typer import Option

from load.bench.child import ROOT, progress
from load.bench.result import Count, Figure, Result
from load.client import LoadError

_SCRIPT = Path(__file__).with_name("heartbeats_main.py")
_Against = Annotated[Path | None, Option(help="A checkout of another release, to measure too.")]
_Tokenizer = Annotated[str, Option(help="A hub id or a folder, for the memory that a real tokenizer takes.")]
_LONGEST_MS = 10


async def heartbeats(
    models: Count = 200,
    keys: Count = 1000,
    beats: Count = 12,
    tokenizer: _Tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct",
    against: _Against = None,
) -> Result:
    """The longest block of CPU in heartbeats, ticks and scrapes, and a model's memory in a gateway."""
    few, some = max(models // 10, 1), max(models // 5, 1)
    cases: dict[str, list[object]] = {
        f"{models} idle models": ["blocks", models, 0, 1, beats],
        f"{models} models, {some} busy": ["blocks", models, some, 1, beats],
        f"{few} busy models, {keys} keys": ["blocks", few, few, keys, beats],
        "a simulated model": ["memory", models, None],
        "a model with a tokenizer": ["memory", 10, tokenizer],
    }
    figures: list[Figure] = []
    runs = {}
    for side, tree in {"": ROOT, **({"the other release, ": against} if against else {})}.items():
        for case, arguments in cases.items():
            environment = {**os.environ, "PYTHONPATH": str(tree)}
            child = await create_subprocess_exec(
                sys.executable, "-P", _SCRIPT, json.dumps(arguments), stdout=PIPE, env=environment
            )
            output, _ = await child.communicate()
            if child.returncode:
                raise LoadError(f"Measuring {side}{case} failed.")
            runs[side + case] = measured = json.loads(output)
            limit = _LONGEST_MS if arguments[0] == "blocks" and not side else None
            figures += (Figure(f"{side}{case}: {name}", it, at_most=limit) for name, it in measured.items())
            progress(side + case)
    return Result(figures, runs)
