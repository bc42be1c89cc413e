"""Agents' sessions on simulated replicas with prefix caches, with and without session scheduling."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from itertools import accumulate, cycle
from pathlib import Path
from statistics import mean, median
from typing import Annotated, NamedTuple
from unittest.mock import patch

from typer import Argument, Option

from load.bench.child import progress
from load.bench.mooncake import BLOCK_TOKENS as CACHE_BLOCK_TOKENS
from load.bench.result import Count, Figure, Result, Seconds
from load.bench.trace_engine import BlockCache, Gpu, whole_blocks
from load.bench.virtual_cluster import VirtualCluster, now_s
from load.bench.virtual_time import VirtualLoop
from load.client import LoadError
from load.sessions import BLOCK_TOKENS, Session, Turn, read_sessions
from serve_app.config.live import LiveSettings
from serve_app.core.engine import Capacity
from serve_app.core.errors import TryLater
from serve_app.core.request import ANONYMOUS, Request
from serve_app.policy import session_traffic as policy

_WARM_UP_S = 300


class Served(NamedTuple):
    key_name: str
    tokens: int
    cached_tokens: int
    shared_tokens: int  # that one cache of the whole fleet's size had
    first_token_s: float
    repeated_tokens: int  # that an endless cache would have had
    reply_tokens: int
    pause_s: float  # before it


@dataclass(frozen=True)
class Outcome:
    turns_per_s: float
    hit_percent: float
    shared_hit_percent: float
    first_token_p50_s: float
    first_turn_p50_s: float  # the same, of the turns that open a session
    longest_wait_s: float  # of those that were still waiting at the end too
    refused: int


async def session_trace(
    sessions: Annotated[Path, Argument(help="JSON lines of agents' sessions.")],
    skip: Annotated[int, Option(min=0, help="Leave out so many sessions at the file's start.")] = 0,
    clients: Annotated[int, Option(min=1, help="The sessions that are live at once.")] = 64,
    held: Annotated[float, Option(min=0.01, help="The share of them that the caches hold together.")] = 0.5,
    longest_pause_s: Annotated[float, Option(min=0, help="Longer pauses are cut to this.")] = 60,
    duration_s: Seconds = 1200,
    replicas: Count = 4,
    gateways: Count = 2,
    prefill_tokens_per_s: Count = 20_000,
) -> Result:
    """Turns a second against routing each request by itself, and cache hits against one shared cache."""
    if not (recorded := [each for each in read_sessions(sessions)[skip:] if each.turns]):
        raise LoadError(f"{sessions} has no session after the first {skip}.")
    usual_tokens = mean(turn.input_tokens for each in recorded for turn in each.turns)
    capacity = Capacity(256, round(held * clients * usual_tokens / replicas), 8192, prefix_cache=True)
    gpu, sides = Gpu(capacity, prefill_tokens_per_s), dict[str, Outcome]()

    async def run() -> Agents:
        agents = Agents(
            VirtualCluster(LiveSettings(), gpu, replicas, gateways), replicas * capacity.kv_tokens
        )
        await agents.play(recorded, [ANONYMOUS] * clients, longest_pause_s, _WARM_UP_S, duration_s)
        return agents

    def simulate(side: str) -> Agents:
        off = patch.object(policy, "FOLLOW_UP_SHARE", math.inf) if side == "requests" else nullcontext()
        with off, asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(run())

    figures = [Figure("KV cache of a replica, tokens", capacity.kv_tokens)]
    for side in ("sessions", "requests"):
        agents = await asyncio.to_thread(simulate, side)
        sides[side] = outcome = agents.outcome(duration_s)
        if side == "sessions":
            ceiling = most_turns_per_s(agents.served, gpu, replicas, clients)
        progress(side)
        figures += [
            Figure(f"{side}, turns/s", outcome.turns_per_s),
            Figure(f"{side}, % cached", outcome.hit_percent),
            Figure(f"{side}, median first token, s", outcome.first_token_p50_s),
            Figure(f"{side}, the same of first turns, s", outcome.first_turn_p50_s),
            Figure(f"{side}, longest wait, s", outcome.longest_wait_s),
            Figure(f"{side}, refused or timed out", outcome.refused),
        ]
    ours, theirs = sides.values()
    gain, hits = (
        ours.turns_per_s / theirs.turns_per_s,
        ours.hit_percent / (ours.shared_hit_percent or math.inf),
    )
    figures += [
        Figure("ceiling, turns/s", ceiling),
        Figure("turns/s, ceiling / requests", ceiling / theirs.turns_per_s),
        Figure("turns/s, sessions / requests", gain, at_least=3 if held <= 0.5 else None),
        Figure("hits, of one shared cache's", hits, at_least=0.98 if held >= 1 else None),
    ]
    return Result(figures, {side: asdict(outcome) for side, outcome in sides.items()})


def most_turns_per_s(turns: Sequence[Served], gpu: Gpu, replicas: int, clients: int) -> float:
    """No scheduler serves this mix of turns faster, even if it knows every pause and chooses what to evict.

    A replica's time goes to prefill and to steps, and a step serves at most a cache full of prompts.
    What a turn repeats either took room throughout its pause, or is computed again.
    """
    cache_tokens, token_s = gpu.capacity.kv_tokens, 1 / gpu.prefill_tokens_per_s
    new_s = sum(each.tokens - each.repeated_tokens for each in turns) * token_s
    steps_s = sum(min(each.tokens / cache_tokens, 1) * each.reply_tokens for each in turns) * gpu.step_s
    # Both are in seconds of a whole replica. To keep the shortest pauses saves the most time for its room.
    time_s, room_s = steps_s + new_s + sum(each.repeated_tokens for each in turns) * token_s, steps_s
    for each in sorted(turns, key=lambda each: each.pause_s):
        if room_s >= time_s:
            break
        time_s -= each.repeated_tokens * token_s
        room_s += each.repeated_tokens / cache_tokens * each.pause_s
    clients_s = new_s + sum(each.pause_s + each.reply_tokens * gpu.step_s for each in turns)
    return len(turns) / max(time_s / replicas, clients_s / clients)


class Agents:
    """Each client plays one session after another. A refused turn is sent again."""

    def __init__(self, cluster: VirtualCluster, shared_tokens: int) -> None:
        self._cluster, self._shared = cluster, BlockCache(shared_tokens)
        self._seen_blocks = set[int]()
        self.served: list[Served] = []
        self.refused, self.longest_wait_s = 0, 0.0

    async def play(
        self,
        sessions: Sequence[Session],
        keys: Sequence[str],
        longest_pause_s: float,
        warm_up_s: float,
        duration_s: float,
    ) -> None:
        """There is a client for each of `keys`. Turns that are open at the end count only for their wait."""
        upcoming, start_s = enumerate(cycle(sessions)), now_s() + warm_up_s
        end_s = start_s + duration_s

        async def client(key_name: str) -> None:
            for turn, request in _requests(upcoming):
                pause_s = min(turn.think_s, longest_pause_s)
                await asyncio.sleep(min(pause_s, max(end_s - now_s(), 0)))
                if now_s() >= end_s:
                    return
                served = await self._ask(request, key_name, pause_s)
                if now_s() >= start_s:
                    self.longest_wait_s = max(self.longest_wait_s, served.first_token_s)
                    self.served += [served] if now_s() < end_s else []

        await asyncio.gather(*map(client, keys))

    def outcome(self, duration_s: float) -> Outcome:
        if not (served := self.served):
            raise LoadError("No turn ended in that time. Raise --duration-s.")
        tokens = sum(each.tokens for each in served)
        return Outcome(
            len(served) / duration_s,
            100 * sum(each.cached_tokens for each in served) / tokens,
            100 * sum(each.shared_tokens for each in served) / tokens,
            median(each.first_token_s for each in served),
            median([each.first_token_s for each in served if not each.repeated_tokens] or [0]),
            self.longest_wait_s,
            self.refused,
        )

    async def _ask(self, request: Request, key_name: str, pause_s: float) -> Served:
        shared_tokens, sent_s = self._shared.hold(blocks := whole_blocks(request.prompt_ids)), now_s()
        self._shared.release(blocks)
        repeated_tokens = CACHE_BLOCK_TOKENS * len(self._seen_blocks.intersection(blocks))
        self._seen_blocks.update(blocks)
        while True:
            lost_s = now_s() - sent_s
            try:
                wait_s, cached_tokens = await self._cluster.ask(request, key_name)
            except TryLater:
                self.refused += 1
                await asyncio.sleep(5)
            else:
                return Served(
                    key_name,
                    len(request.prompt_ids),
                    cached_tokens,
                    shared_tokens,
                    lost_s + wait_s,
                    repeated_tokens,
                    request.max_tokens,
                    pause_s,
                )


def _requests(sessions: Iterator[tuple[int, Session]]) -> Iterator[tuple[Turn, Request]]:
    """A token stands for its block and all before it. Sessions share nothing."""
    for number, session in sessions:
        for turn in session.turns:
            ids: list[int] = []
            for prefix in list(accumulate(turn.block_ids, lambda *pair: hash(pair), initial=number))[1:]:
                ids += [prefix] * BLOCK_TOKENS
            ids += [-2] * max(turn.input_tokens - len(ids), 1)
            yield turn, Request(model="sim", prompt_ids=ids, max_tokens=max(turn.output_tokens, 1))
