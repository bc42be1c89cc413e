"""Routing on a real trace's prefixes: the server's schedulers and workers, on a virtual clock."""

import asyncio
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Annotated

from typer import Argument, Option

from load.bench.child import progress
from load.bench.mooncake import Turn, read_turns
from load.bench.result import Count, Figure, Result
from load.bench.trace_engine import BlockCache, Gpu, whole_blocks
from load.bench.virtual_cluster import VirtualCluster, now_s
from load.bench.virtual_time import VirtualLoop
from load.client import LoadError
from serve_app.config.live import LiveSettings
from serve_app.core.engine import Capacity
from serve_app.core.errors import TryLater
from serve_app.core.request import Request

Trace = Annotated[Path, Argument(help="A Mooncake trace, such as conversation_trace.jsonl.")]
Moment = Annotated[float, Option(min=0, help="In the trace's own time.")]
_WARM_UP_S = 600  # replayed before the start, so that the caches are full


@dataclass(frozen=True)
class Outcome:
    hit_percent: float
    first_token_p50_s: float
    first_token_p95_s: float
    first_token_mean_s: float


async def prefix_trace(
    trace: Trace,
    start_s: Moment = 1800,
    end_s: Moment = 3600,
    replicas: Count = 8,
    gateways: Count = 2,
    kv_tokens: Annotated[int, Option(min=1024, help="Of each replica.")] = 442_000,
    prefill_tokens_per_s: Count = 20_000,
) -> Result:
    """Cache hits against one shared cache, and first tokens against least-loaded routing, on a trace."""
    turns = [turn for turn in read_turns(trace) if start_s - _WARM_UP_S <= turn.timestamp / 1000 < end_s]
    warm_up = sum(turn.timestamp / 1000 < start_s for turn in turns)
    if len(turns) - warm_up < 2:
        raise LoadError(f"{trace} has fewer than two requests from {start_s:g} s to {end_s:g} s.")
    gpu = Gpu(Capacity(256, kv_tokens, 8192, prefix_cache=True), prefill_tokens_per_s)
    sides: dict[str, Outcome] = {}
    for rule in ("warmest", "least_loaded"):
        sides[rule] = await asyncio.to_thread(replay, turns, warm_up, rule, gpu, replicas, gateways)
        progress(rule)
    ours, theirs = sides.values()
    shared = shared_hit_percent(turns, warm_up, replicas * kv_tokens)
    figures = [Figure("requests", len(turns) - warm_up), Figure("one shared cache, % cached", shared)]
    for rule, outcome in sides.items():
        figures.append(Figure(f"{rule}, % cached", outcome.hit_percent))
        figures.append(Figure(f"{rule}, median first token, s", outcome.first_token_p50_s))
        figures.append(Figure(f"{rule}, p95 first token, s", outcome.first_token_p95_s))
    figures += [
        Figure("hits, of the shared cache's", ours.hit_percent / shared if shared else 1.0, at_least=0.95),
        Figure("p95, of least_loaded's", ours.first_token_p95_s / theirs.first_token_p95_s, at_most=1),
    ]
    return Result(figures, {rule: asdict(outcome) for rule, outcome in sides.items()})


def shared_hit_percent(turns: list[Turn], warm_up: int, kv_tokens: int) -> float:
    """It gives up no space to replies or to blocks that are not whole, as a replica must."""
    cache = BlockCache(kv_tokens)
    hits = []
    for turn in turns:
        hits.append(cache.hold(blocks := whole_blocks(turn.token_ids())))
        cache.release(blocks)
    return 100 * sum(hits[warm_up:]) / sum(turn.input_length for turn in turns[warm_up:])


def replay(turns: list[Turn], warm_up: int, rule: str, gpu: Gpu, replicas: int, gateways: int) -> Outcome:
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        try:
            replies = runner.run(_serve(turns, rule, gpu, replicas, gateways))[warm_up:]
        except TryLater as error:
            raise LoadError(f"This fleet is too small for the trace. {error}") from None
    waits_s = [wait_s for wait_s, _ in replies]
    hit_percent = 100 * sum(hit for _, hit in replies) / sum(turn.input_length for turn in turns[warm_up:])
    return Outcome(hit_percent, median(waits_s), quantiles(waits_s, n=20)[-1], mean(waits_s))


async def _serve(
    turns: list[Turn], rule: str, gpu: Gpu, replicas: int, gateways: int
) -> list[tuple[float, int]]:
    cluster = VirtualCluster(LiveSettings.model_validate({"routing": rule}), gpu, replicas, gateways)
    tasks = []
    for turn in turns:
        await asyncio.sleep(1 + (turn.timestamp - turns[0].timestamp) / 1000 - now_s())
        request = Request(model="sim", prompt_ids=turn.token_ids(), max_tokens=max(turn.output_length, 1))
        tasks.append(asyncio.create_task(cluster.ask(request)))
    return await asyncio.gather(*tasks)
