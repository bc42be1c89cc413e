"""What clients see when a replica is killed or freezes."""

import asyncio
import signal
from contextlib import suppress
from statistics import median

import psutil

from load.bench.child import progress
from load.bench.forebay import Config, forebay_up
from load.bench.result import Count, Figure, Result, Rounds
from load.bench.streams import all_at_once, finished, fresh_request
from load.client import Client

_TOKENS = 150
_PAUSE_LIMITS_S = {signal.SIGKILL: 1, signal.SIGSTOP: 10}


async def failover(rounds: Rounds = 2, streams: Count = 24) -> Result:
    """The pause, and the text, when a busy replica of sim-fixed.yaml gets SIGKILL or SIGSTOP."""
    bodies = [fresh_request(_TOKENS) for _ in range(streams)]
    pauses_s: dict[str, list[float]] = {fault.name: [] for fault in _PAUSE_LIMITS_S}
    identical: dict[str, list[int]] = {fault.name: [] for fault in _PAUSE_LIMITS_S}
    async with forebay_up(Config("sim-fixed.yaml")) as server:
        with Client(server.url, patience_s=60) as client:
            expected = [reply.text for reply in finished(await all_at_once(client, bodies))]
            for fault in [*_PAUSE_LIMITS_S] * rounds:
                await server.until_at_rest(2)
                sending = asyncio.create_task(all_at_once(client, bodies))
                await server.until("run the streams", lambda s: any(r["running"] for r in s["replicas"]))
                await asyncio.sleep(0.3)
                busiest = max((await server.status())["replicas"], key=lambda replica: replica["running"])
                victim = psutil.Process(busiest["pid"])
                victim.send_signal(fault)
                try:
                    replies = await sending
                    await server.until_dropped(busiest["id"])
                finally:
                    with suppress(psutil.NoSuchProcess):
                        victim.resume()
                same = sum(
                    (reply.outcome, reply.text, reply.tokens) == ("ok", text, _TOKENS)
                    for reply, text in zip(replies, expected, strict=True)
                )
                pause_s = max((gap for reply in replies for gap in reply.gaps_s), default=0.0)
                identical[fault.name].append(same)
                pauses_s[fault.name].append(pause_s)
                progress(f"{fault.name} of a replica with {busiest['running']} streams: {pause_s:.2f} s")
    figures = []
    for fault, limit_s in _PAUSE_LIMITS_S.items():
        name = fault.name
        figures += [
            Figure(f"{name}, longest pause, s", median(pauses_s[name]), at_most=limit_s),
            Figure(f"{name}, fewest identical streams", min(identical[name]), streams, streams, promise=True),
        ]
    return Result(figures, {"pauses_s": pauses_s, "identical": identical})
