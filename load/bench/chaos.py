"""Streams under random kills, freezes, rescaling and disconnects."""

import asyncio
import random
import signal
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count, takewhile
from statistics import median
from time import perf_counter
from typing import Annotated

import psutil
from typer import Option

from load.arrivals import closed_loop, in_background
from load.bench.child import progress
from load.bench.forebay import Config, Forebay, forebay_up
from load.bench.result import Count, Figure, Result, Seconds
from load.bench.streams import all_at_once, finished, fresh_request
from load.client import Client, LoadError
from load.reply import Reply

_LONGEST_TOKENS = 200
_SLOTS = 48
_LEAVING_SHARE = 0.1
_FAULTS = ("kill", "freeze", "rescale")


async def chaos(
    duration_s: Seconds = 300,
    least_streams: Annotated[int, Option(min=1, help="Go on until this many were sent.")] = 5000,
    clients: Count = 96,
    seed: int = 0,
) -> Result:
    """Five minutes of kills, freezes, rescaling and disconnects, with every stream's text checked."""
    config = Config("sim-fixed.yaml")
    config.model["slots"] = _SLOTS
    chance = random.Random(seed)
    bodies = [fresh_request(_LONGEST_TOKENS) for _ in range(_SLOTS)]
    verdicts: Counter[str] = Counter()
    faults: Counter[str] = Counter()
    memory_mib: list[float] = []
    async with forebay_up(config) as server:
        gateway = await server.gateway()
        with Client(server.url, patience_s=90) as client, ExitStack() as thaw:
            references = [reply.text for reply in finished(await all_at_once(client, bodies))]
            client.replies.clear()
            end = perf_counter() + duration_s

            async def send(_: int) -> None:
                which, tokens = chance.randrange(len(bodies)), chance.randint(20, _LONGEST_TOKENS)
                leave_after_s = chance.uniform(0, 1.5) if chance.random() < _LEAVING_SHARE else None
                body = {**bodies[which], "max_tokens": tokens}
                reply = await client.stream(body, leave_after_s=leave_after_s)
                verdicts[judge(reply, references[which], tokens)] += 1
                reply.frame_texts.clear()
                if reply.outcome not in ("ok", "left"):
                    await asyncio.sleep(1)

            async with (
                in_background(_disturb(server, random.Random(seed), faults, thaw)),
                in_background(_watch(gateway, memory_mib, verdicts, faults)),
            ):
                work = takewhile(lambda sent: perf_counter() < end or sent < least_streams, count())
                await closed_loop(send, work, clients)
            rested = await _comes_to_rest(server)
        same_gateway = gateway.is_running() and (await server.gateway()).pid == gateway.pid
    # The first fifth is warm-up: caches and the allocator's pools fill.
    fifth = max(len(memory_mib) // 5, 1)
    early_mib, late_mib = median(memory_mib[fifth : 2 * fifth] or memory_mib), median(memory_mib[-fifth:])
    pause_s = max((gap for reply in client.replies for gap in reply.gaps_s), default=0.0)
    errors = Counter(f"{reply.status} {reply.error}" for reply in client.replies if reply.error)
    return Result(
        [
            Figure("streams", verdicts.total(), at_least=least_streams),
            *(Figure(f"{fault}s", faults[fault]) for fault in _FAULTS),
            Figure("disconnects", verdicts["left"]),
            *(Figure(name, verdicts[name], 0, 0, promise=True) for name in ("lost", "wrong text", "hung")),
            Figure("longest pause, s", pause_s),
            Figure("back at rest (1 is yes)", int(rested), 1, 1, promise=True),
            Figure("gateway restarts", int(not same_gateway), 0, 0, promise=True),
            Figure("gateway memory at the end, MiB", late_mib),
            Figure("growth after warm-up, MiB", late_mib - early_mib, at_most=10),
        ],
        {"verdicts": verdicts, "errors": dict(errors.most_common(10)), "gateway_mib_each_second": memory_mib},
    )


def judge(reply: Reply, reference: str, tokens: int) -> str:
    """Compare with an undisturbed reply to the same prompt, which is at least `tokens` words long."""
    expected = " ".join(reference.split(" ")[: tokens + 1])
    if reply.outcome == "ok":
        return "ok" if (reply.text, reply.usage_tokens) == (expected, tokens) else "wrong text"
    if not expected.startswith(reply.text):
        return "wrong text"
    return reply.outcome if reply.outcome in ("left", "hung") else "lost"


async def _disturb(server: Forebay, chance: random.Random, faults: Counter[str], thaw: ExitStack) -> None:
    """Each fault waits for the fleet to recover from the last, or it would soon have no replica."""
    replicas = 2
    while True:
        for fault in chance.sample(_FAULTS, len(_FAULTS)):
            await _until_ready(server, replicas)
            await asyncio.sleep(chance.uniform(1, 6))
            ready = [r for r in (await server.status())["replicas"] if r["state"] == "running"]
            if fault == "rescale":
                replicas = chance.choice([size for size in (1, 2, 3) if size != replicas])
                server.config.scale(replicas)
                server.apply_config()
                faults[fault] += 1
            elif ready:
                victim = chance.choice(ready)
                with suppress(psutil.NoSuchProcess):
                    process = psutil.Process(victim["pid"])
                    process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
                    thaw.callback(_thaw, process)
                    faults[fault] += 1
                await server.until_dropped(victim["id"])


async def _until_ready(server: Forebay, replicas: int) -> None:
    await server.until("recover", lambda s: sum(r["state"] == "running" for r in s["replicas"]) == replicas)


def _thaw(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.resume()


async def _watch(
    gateway: psutil.Process, memory_mib: list[float], verdicts: Counter[str], faults: Counter[str]
) -> None:
    with suppress(psutil.NoSuchProcess):
        for second in count(1):
            memory_mib.append(round(gateway.memory_info().rss / 2**20, 1))
            await asyncio.sleep(1)
            if second % 15 == 0:
                progress(f"{second} s: streams {dict(verdicts)}, faults {dict(faults)}, {memory_mib[-1]} MiB")


async def _comes_to_rest(server: Forebay) -> bool:
    server.config.scale(2)
    server.apply_config()
    try:
        await server.until_at_rest(2, timeout_s=90)
    except LoadError:
        progress(f"not at rest: {await server.status()}")
        return False
    return True
