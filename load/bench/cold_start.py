"""How long a replica of real vLLM takes to start, beside `vllm serve`."""

import sys
from pathlib import Path
from time import perf_counter
from typing import Annotated

import psutil
from typer import Option

from load import prompts
from load.bench.real_engines import MODEL
from load.bench.result import Figure, Result, Rounds, in_turn, medians, paired_ratio
from load.bench.streams import batch_speed
from load.bench.vllm_sides import OURS, VLLM_SERVE, Device, Sides
from load.client import Client
from load.fleet import model_status


async def cold_start(
    python: Annotated[Path, Option(help="An interpreter with vLLM and Forebay's dependencies.")] = Path(
        sys.executable
    ),
    device: Device = Device.CPU,
    rounds: Rounds = 2,
    model: str = MODEL,
) -> Result:
    """Seconds to a first token: of a worker that replaces a killed one on its host, and of `vllm serve`."""
    servers = Sides(model, device, slots=16)

    async def first_token(url: str) -> None:
        await batch_speed(url, [prompts.completion(model, [10, 11, 12], 1)])

    async def vllm_serve() -> float:
        began_s = perf_counter()
        async with servers.vllm_serve(python) as theirs:
            await first_token(theirs.url)
            return perf_counter() - began_s

    async with servers.forebay(python) as ours:

        async def running() -> set[int]:
            replicas = (await model_status(Client(ours.url), model))["replicas"]
            return {replica["pid"] for replica in replicas if replica["state"] == "running"}

        async def replace_worker() -> float:
            await ours.child.until("run a replica", running)
            (pid,), began_s = await running(), perf_counter()
            psutil.Process(pid).kill()
            await first_token(ours.url)
            took_s = perf_counter() - began_s

            async def replaced() -> bool:
                return pid not in await running()

            await ours.child.until("show the new replica", replaced)
            return took_s

        runs = await in_turn({OURS: replace_worker, VLLM_SERVE: vllm_serve}, rounds)
    ratio = Figure(f"{OURS} / {VLLM_SERVE}", paired_ratio(runs[OURS], runs[VLLM_SERVE]), at_most=0.6)
    return Result([*medians(runs, "s"), ratio], runs)
