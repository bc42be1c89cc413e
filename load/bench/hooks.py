"""What each hook for speed into Ray, uvicorn and FastAPI is worth."""

from statistics import median
from time import perf_counter
from typing import Annotated

from typer import Option

from load.arrivals import closed_loop
from load.bench.child import progress
from load.bench.cpu_time import cpu_seconds
from load.bench.forebay import Config, Forebay, forebay_up
from load.bench.result import Count, Figure, Result, Rounds, paired_ratio
from load.bench.streams import batch_speed, finished, fresh_request
from load.client import Client, LoadError
from serve_app.core.hooks import SWITCH

_HOOKS = "direct_ingress,chunk_writer,plain_routes,gateway_sockets,lean_ray,all"
_STREAMS, _CLIENTS = 128, 32


async def hooks(
    rounds: Rounds = 3,
    tokens: Count = 150,
    requests: Count = 1000,
    names: Annotated[str, Option(help="The hooks to turn off, one at a time.")] = _HOOKS,
) -> Result:
    """The whole server's CPU a token and a request with each hook off, against the same with all on."""
    config = Config("sim-fixed.yaml")
    config.model["simulated"]["step_ms"] = 10
    config.scale(1)
    figures: list[Figure] = []
    runs: dict[str, dict[str, list[tuple[float, float]]]] = {}
    began_s = perf_counter()
    async with forebay_up(config, env={SWITCH: ""}) as hooked:
        figures.append(Figure("all on: start, s", perf_counter() - began_s))
        await _costs_us(hooked, 10, 200)
        for name in names.split(","):
            began_s = perf_counter()
            async with forebay_up(config, env={SWITCH: name}) as unhooked:
                start_s = perf_counter() - began_s
                if not (await Client(unhooked.url).get("/status"))["lost_hooks"]:
                    raise LoadError(f"The gateway has no hook named {name}.")
                await _costs_us(unhooked, 10, 200)
                costs = runs[name] = {"on": [], "off": []}
                for number in range(rounds):
                    for side, server in [("on", hooked), ("off", unhooked)][:: -1 if number % 2 else 1]:
                        costs[side].append(await _costs_us(server, tokens, requests))
                    progress(
                        f"{name}, µs a token and a request: on {costs['on'][-1]}, off {costs['off'][-1]}"
                    )
            for at, unit in enumerate(("token", "request")):
                off, on = ([each[at] for each in costs[side]] for side in ("off", "on"))
                figures.append(Figure(f"{name} off: more CPU a {unit}, %", 100 * (paired_ratio(off, on) - 1)))
            figures.append(Figure(f"{name} off: start, s", start_s))
    for at, unit in enumerate(("token", "request")):
        cost_us = median(each[at] for costs in runs.values() for each in costs["on"])
        figures.insert(at, Figure(f"all on: CPU a {unit}, µs", cost_us))
    return Result(figures, runs)


async def _costs_us(server: Forebay, tokens: int, requests: int) -> tuple[float, float]:
    """For a token of many long streams, and for a request of one token."""
    pid = server.child.process.pid
    before = cpu_seconds(pid)
    await batch_speed(server.url, [fresh_request(tokens) for _ in range(_STREAMS)])
    between = cpu_seconds(pid)
    with Client(server.url, keep_text=False) as client:

        async def send(_: int) -> None:
            await client.stream(fresh_request(1))

        await closed_loop(send, range(requests), _CLIENTS)
    finished(client.replies)
    token_s, request_s = (between - before).total(), (cpu_seconds(pid) - between).total()
    return round(1e6 * token_s / (_STREAMS * tokens), 2), round(1e6 * request_s / requests, 1)
