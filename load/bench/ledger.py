"""The usage ledger: whether it equals what clients were told, and what it costs to write and to query."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import takewhile
from operator import sub
from statistics import median
from time import perf_counter, process_time
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

from load.arrivals import closed_loop, in_background
from load.bench.records import SETTINGS, cpu_us_each
from load.bench.result import Count, Figure, Result, Rounds, in_turn, medians
from load.bench.stores import StoreKind, new_store
from load.bench.streams import fresh_request
from load.client import Client, LoadError
from load.reply import Reply
from serve_app.config.jobs import JobSettings
from serve_app.config.live import LiveSettings
from serve_app.engines import create_engine
from serve_app.gateway.accounts.archive import BLOCKS
from serve_app.gateway.accounts.block import Block
from serve_app.gateway.accounts.counts import FIGURES
from serve_app.gateway.accounts.periods import DAY_S, KEPT_DAYS, Period
from serve_app.gateway.accounts.tables import Guard
from serve_app.gateway.api.app import create_app
from serve_app.gateway.api.http import gate
from serve_app.gateway.api.stored import open_stored
from serve_app.local import local_service

_STATED_LOSS_S = 2
_COUNTS = ("num_model_requests", "input_tokens", "output_tokens")
_QUERIES = {
    "by day": "usage/completions?limit=31",
    "by day and model": "usage/completions?limit=31&group_by=model",
    "by day and key": "usage/completions?limit=31&group_by=api_key_id",
    "one key, by day and model": "usage/completions?limit=31&group_by=model&api_key_ids=key-7",
    "costs by day and key": "costs?limit=31&group_by=api_key_id",
    "the month by key and model, as CSV": "usage.csv?bucket_width=1mo",
}


class Receipts:
    """The usage that clients received, by the `user` of their requests. Give each part of a run its own."""

    def __init__(self) -> None:
        self._began = int(time.time())
        self._told: defaultdict[str, list[tuple[float, int, int]]] = defaultdict(list)
        self._untold: defaultdict[str, list[int]] = defaultdict(list)  # the max_tokens of each

    def note(self, user: str, reply: Reply, max_tokens: int) -> None:
        if reply.usage_tokens is None:
            self._untold[user].append(max_tokens)
        else:
            self._told[user].append((reply.ended_at, reply.prompt_tokens or 0, reply.usage_tokens))

    async def figures(self, client: Client, user: str, killed_at: float | None = None) -> list[Figure]:
        """A reply that ended with no usage may count in part. One that ended just before a kill may not."""
        await asyncio.sleep(_STATED_LOSS_S)
        page = await client.get(
            f"/v1/organization/usage/completions?start_time={self._began}&user_ids={user}"
        )
        results = [result for bucket in page["data"] for result in bucket["results"]]
        told, untold = np.array(self._told[user]).reshape(-1, 3), self._untold[user]
        at_risk = abs(told[:, 0] - (killed_at or -np.inf) + _STATED_LOSS_S / 2) <= _STATED_LOSS_S / 2 + 0.2
        told[:, 0] = 1
        longest_prompt = max((tokens for each in self._told.values() for _, tokens, _ in each), default=0)
        most = len(untold), len(untold) * longest_prompt, sum(untold)
        return [
            Figure(
                f"{user}: {name} in the ledger, less the {told[:, at].sum():.0f} received",
                sum(result[name] for result in results) - int(told[:, at].sum()),
                at_least=-int(told[at_risk, at].sum()),
                at_most=int(most[at]),
                promise=True,
            )
            for at, name in enumerate(_COUNTS)
        ]


async def after_a_gateway_is_killed(client: Client, clients: int) -> list[Figure]:
    receipts, user, end = Receipts(), "gateway-killed", perf_counter() + 8

    async def send(_: int) -> None:
        receipts.note(user, reply := await client.stream({**fresh_request(20), "user": user}), 20)
        client.replies.clear()
        if reply.outcome != "ok":
            await asyncio.sleep(1)

    gateway = psutil.Process((await client.get("/status"))["gateway_pids"][0])
    work = takewhile(lambda _: perf_counter() < end, range(10**6))
    sending = asyncio.create_task(closed_loop(send, work, clients))
    await asyncio.sleep(6)
    gateway.kill()
    killed_at = perf_counter()
    await sending
    return await receipts.figures(client, user, killed_at)


async def ledger(keys: Count = 1000, models: Count = 20, rounds: Rounds = 3) -> Result:
    """A month's queries of a full ledger, in which every key has used every model in every hour."""
    figures = []
    for kind in StoreKind:
        async with new_store(kind) as env, _serving(kind, env) as (app, stored):
            size_bytes = await _fill(stored.jobs.store.tables(), keys, models)
            month = Period.at("1mo", time.time() - 62 * DAY_S)
            figures.append(Figure(f"{kind}: size with all that is kept, MiB", size_bytes / 2**20))
            stalls_s: list[float] = []
            for name, query in _QUERIES.items():
                url = f"/v1/organization/{query}&start_time={month.start}&end_time={month.end}"
                async with in_background(_watch_loop(stalls_s)):
                    times = [await _timed_get(app, url) for _ in range(rounds)]
                wall_s, cpu_s = map(median, zip(*times, strict=True))
                figures += [
                    Figure(f"{kind}: {name}, s", wall_s, at_most=1),
                    Figure(f"{kind}: {name}, CPU s", cpu_s),
                ]
            figures.append(Figure(f"{kind}: longest stall of the event loop, ms", 1000 * max(stalls_s)))
    return Result(figures)


async def ledger_writes(rounds: Rounds = 21, requests: Count = 640, tokens: Count = 8) -> Result:
    """CPU time for a request that is not counted, for one that is, and with a budget too, in one process."""
    budget = {"shares": {"default": {"tokens_per_day": 10**12}}}

    async def uncounted(app: Any) -> float:
        with patch.object(gate, "Tab", _NoTab):
            return await cpu_us_each(app, requests, tokens)

    async with (
        new_store(StoreKind.SQLITE) as env,
        _serving(StoreKind.SQLITE, env) as (plain, _),
        _serving(StoreKind.SQLITE, env, budget) as (budgeted, _),
    ):
        sides = {
            "not counted": partial(uncounted, plain),
            "ledger": partial(cpu_us_each, plain, requests, tokens),
            "ledger and budget": partial(cpu_us_each, budgeted, requests, tokens),
        }
        await in_turn(sides, 1)
        runs = await in_turn(sides, rounds)
    added = [
        Figure(f"{name} adds, µs", median(map(sub, runs[name], runs["not counted"])))
        for name in ("ledger", "ledger and budget")
    ]
    return Result([*medians(runs, "µs a request"), *added], runs)


class _NoTab(list[None]):
    """It is empty, and so false: to the frontend, the request has no tab."""

    def __init__(self, *_: object) -> None: ...

    def close(self, **_: object) -> None: ...


@asynccontextmanager
async def _serving(
    kind: StoreKind, env: dict[str, str], live: dict[str, Any] | None = None
) -> AsyncIterator[tuple[Any, Any]]:
    os.environ.update(env)
    settings = SETTINGS.model_copy(update={"jobs": JobSettings(store=kind, deployment="bench")})
    async with (
        local_service(settings, LiveSettings.model_validate(live or {}), create_engine) as service,
        open_stored(service) as stored,
    ):
        yield create_app(service, stored), stored


async def _fill(tables: Any, keys: int, models: int) -> int:
    """Store a year of days and months. Returns the size with the hours and older periods too."""
    names = [
        [f"key-{n}" for n in range(keys)],
        [f"model-{n}" for n in range(models)],
        ["generate"],
        [""],
        [""],
    ]
    codes, chance = (
        np.indices([len(values) for values in names]).reshape(len(names), -1),
        np.random.default_rng(0),
    )
    size_bytes, now = 0, time.time()
    for width, hours in zip(KEPT_DAYS, (1, 24, 24 * 30.5), strict=True):
        most = {"errors": 2, "gpu_seconds": 600, "cost": 1, "requests": 200}
        figures = np.array(
            [chance.uniform(0, most.get(name, 4e5) * hours, keys * models) for name in FIGURES]
        )
        whole = [name not in ("gpu_seconds", "cost") for name in FIGURES]
        figures[whole] = figures[whole].round()
        raw = Block(names, codes, figures).encode()
        size_bytes += round(len(raw) * KEPT_DAYS[width] * 24 / hours)
        for period in {Period.at(width, now - day * DAY_S) for day in range(365 * (width != "1h"))}:
            await tables.write(
                Guard("bench/versions", "none", b"", b""), {(f"bench/{BLOCKS}", period.name): raw}
            )
    return size_bytes


async def _timed_get(app: Any, url: str) -> tuple[float, float]:
    async def send(message: dict[str, Any]) -> None:
        if message.get("status", 200) != 200 or b'"has_more":true' in message.get("body", b"")[-100:]:
            raise LoadError(f"{url} was refused, or answered only in part.")

    path, _, query = url.partition("?")
    scope = {"type": "http", "method": "GET", "path": path, "headers": [], "query_string": query.encode()}
    began_s, began_cpu_s = perf_counter(), process_time()
    await app(scope, asyncio.Event().wait, send)
    return perf_counter() - began_s, process_time() - began_cpu_s


async def _watch_loop(stalls_s: list[float]) -> None:
    while True:
        began_s = perf_counter()
        await asyncio.sleep(0.002)
        stalls_s.append(perf_counter() - began_s - 0.002)
