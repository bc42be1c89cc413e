"""Routing on a real trace's prefixes: the server's schedulers and workers, on a virtual clock."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from random import Random
from statistics import mean, median, quantiles
from typing import Annotated, Any

from typer import Argument, Option

from load.bench.child import progress
from load.bench.mooncake import Turn, read_turns
from load.bench.result import Count, Figure, Result
from load.bench.trace_engine import BlockCache, Gpu, TraceEngine, whole_blocks
from load.bench.virtual_time import VirtualLoop
from load.client import LoadError
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.backend import Ticket
from serve_app.core.engine import Capacity
from serve_app.core.errors import TryLater
from serve_app.core.request import ANONYMOUS, Request
from serve_app.gateway.scheduler.scheduler import Scheduler
from serve_app.protocol.heartbeats import Contact, ModelSummary, Summary
from serve_app.protocol.messages import HEARTBEAT_S, Assignment, Cancellation
from serve_app.worker.engine_runner import EngineRunner

Trace = Annotated[Path, Argument(help="A Mooncake trace, such as conversation_trace.jsonl.")]
Moment = Annotated[float, Option(min=0, help="In the trace's own time.")]
_HOP_S = 0.001  # between a gateway and a replica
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
            replies = runner.run(_Cluster(rule, gateways).serve(turns, gpu, replicas))[warm_up:]
        except TryLater as error:
            raise LoadError(f"This fleet is too small for the trace. {error}") from None
    waits_s = [wait_s for wait_s, _ in replies]
    hit_percent = 100 * sum(hit for _, hit in replies) / sum(turn.input_length for turn in turns[warm_up:])
    return Outcome(hit_percent, median(waits_s), quantiles(waits_s, n=20)[-1], mean(waits_s))


class _Cluster:
    def __init__(self, rule: str, gateways: int) -> None:
        self._settings = Settings.model_validate({"models": [{"model": "sim", "engine": "simulated"}]})
        self._runners: dict[str, EngineRunner] = {}
        self._in_flight: deque[Callable[[], None]] = deque()
        live = LiveSettings.model_validate({"routing": rule})
        self._gateways = [
            Scheduler(self._settings, live, Contact(str(number)), partial(self._send, str(number)), _now_s)
            for number in range(gateways)
        ]

    async def serve(self, turns: list[Turn], gpu: Gpu, replicas: int) -> list[tuple[float, int]]:
        """Each request's time to its first token, and its cached tokens."""
        loop, random = asyncio.get_running_loop(), Random(0)
        tasks: list[asyncio.Task[tuple[float, int]]] = []
        (model,) = self._settings.models
        for name in map(str, range(replicas)):
            engine: Any = TraceEngine(gpu)
            runner = self._runners[name] = EngineRunner(name, model, engine, gpu.capacity, _now_s)
            for number, gateway in enumerate(self._gateways):
                runner.connect(str(number), partial(self._later, gateway.hear))
        for gateway in self._gateways:
            gateway.take_summary(Summary({"sim": ModelSummary(running_elsewhere=len(self._gateways) - 1)}))
        self._beat()
        for turn in turns:
            await asyncio.sleep(1 + (turn.timestamp - turns[0].timestamp) / 1000 - loop.time())
            # The load balancer knows nothing of conversations.
            tasks.append(loop.create_task(_ask(random.choice(self._gateways), turn)))
        return await asyncio.gather(*tasks)

    def _beat(self) -> None:
        for runner in self._runners.values():
            runner.beat(_now_s())
        for gateway in self._gateways:
            gateway.tick()
        asyncio.get_running_loop().call_later(HEARTBEAT_S, self._beat)

    def _send(self, gateway_id: str, replica_id: str, message: Assignment | Cancellation) -> None:
        self._later(partial(self._runners[replica_id].receive, gateway_id), message)

    def _later(self, deliver: Callable[[Any], None], message: object) -> None:
        # Timers of one moment fire in any order, and a link keeps its messages in theirs.
        self._in_flight.append(partial(deliver, message))
        asyncio.get_running_loop().call_later(_HOP_S, lambda: self._in_flight.popleft()())


async def _ask(gateway: Scheduler, turn: Turn) -> tuple[float, int]:
    request = Request(model="sim", prompt_ids=turn.token_ids(), max_tokens=max(turn.output_length, 1))
    sent_s, events = _now_s(), list[tuple[float, int]]()
    ticket = Ticket(ANONYMOUS, len(request.prompt_ids))
    await gateway.run(request, ticket, lambda event: events.append((_now_s() - sent_s, event.cached_tokens)))
    return events[0]


def _now_s() -> float:
    return asyncio.get_running_loop().time()
