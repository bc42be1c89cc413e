"""Routing that prefers a replica with the adapter loaded, beside routing that ignores adapters."""

import asyncio
import tempfile
from pathlib import Path
from random import Random
from statistics import median, quantiles
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from load.bench.adapter_files import write_adapter
from load.bench.child import progress
from load.bench.result import Count, Figure, Result, Rounds, paired_ratio
from serve_app.config.file import parse_live
from serve_app.config.settings import Settings
from serve_app.engines import create_engine
from serve_app.gateway.frontend.task import Task
from serve_app.local import local_service

_SIDES = {"adapter routing": "warmest", "least loaded": "least_loaded"}


async def adapters(
    rounds: Rounds = 3,
    adapters: Count = 100,
    replicas: Count = 4,
    requests: Count = 2000,
    clients: Count = 24,
    skew: Annotated[float, Option(min=0, help="Zipf's exponent. 0 makes all equally popular.")] = 1.0,
    max_loras: Count = 8,
    max_cpu_loras: Count = 32,
) -> Result:
    """Adapter loads on simulated replicas, with routing that prefers loaded ones and without. No Ray."""
    model = {"model": "sim", "engine": "simulated", "simulated": {"step_ms": 5, "adapter_load_ms": 20}}
    settings = Settings(
        models=[{**model, "lora": True, "max_loras": max_loras, "max_cpu_loras": max_cpu_loras}]
    )
    loads: dict[str, list[float]] = {side: [] for side in _SIDES}
    waits_ms: dict[str, list[float]] = {side: [] for side in _SIDES}
    with tempfile.TemporaryDirectory() as folder:
        paths = {f"adapter-{n}": write_adapter(Path(folder, str(n)), n) for n in range(adapters)}
        live: dict[str, Any] = {
            "adapters": {name: {"model": "sim", "path": str(path)} for name, path in paths.items()},
            "scaling": {"sim": {"min_replicas": replicas}},
        }
        for number in range(rounds):
            names = Random(number).choices(
                list(paths), [(n + 1) ** -skew for n in range(adapters)], k=requests
            )
            for side, rule in _SIDES.items():
                count, waits = await _serve(settings, live | {"routing": rule}, names, clients)
                loads[side].append(count)
                waits_ms[side].append(1000 * (quantiles(waits, n=100)[-1] if waits[1:] else waits[0]))
                progress(f"round {number + 1} of {rounds}: {side}, {count} loads")
    figures = [Figure(f"{side}, loads", round(median(values))) for side, values in loads.items()]
    figures.append(Figure("loads, ratio", paired_ratio(*loads.values()), at_most=0.5))
    figures += [Figure(f"{side}, p99 first token, ms", median(values)) for side, values in waits_ms.items()]
    return Result(figures, {"loads": loads, "p99_first_token_ms": waits_ms})


async def _serve(
    settings: Settings, live: dict[str, Any], names: list[str], clients: int
) -> tuple[int, list[float]]:
    """From a cold start. No two prompts share a prefix, so that only the adapter can guide routing."""
    left, waits_s = enumerate(names), []
    async with local_service(settings, parse_live(live, settings), create_engine) as service:

        async def client() -> None:
            for number, name in left:
                task = Task(
                    prompts=[f"Request {number}"], model=name, max_tokens=Random(number).randint(4, 28)
                )
                start_s = perf_counter()
                times_s = [perf_counter() async for _ in (await service.prepare(task)).stream()]
                waits_s.append(times_s[0] - start_s)

        await asyncio.gather(*(client() for _ in range(clients)))
        return sum(each.adapter_loads for each in service.backend.status().models[0].replicas), waits_s
