"""Streams under random faults: first one at a time, then together and with rollouts among them."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack, suppress
from copy import deepcopy
from itertools import count, pairwise, takewhile
from statistics import median
from time import perf_counter
from typing import Annotated

import psutil
from typer import Option

from load.arrivals import closed_loop, in_background
from load.bench.child import progress
from load.bench.faults import TOGETHER, Faults, longest_with_capacity
from load.bench.forebay import Config, Forebay, forebay_up
from load.bench.ledger import Receipts, after_a_gateway_is_killed
from load.bench.result import Count, Figure, Result, Seconds
from load.bench.stores import StoreKind, new_store
from load.bench.streams import all_at_once, finished, fresh_request
from load.client import Client, LoadError
from load.reply import Reply

_SLOTS = 48
_GPUS = 5  # one more than the main model ever has replicas
_GUESTS = [f"guest-{number}" for number in range(4)]  # models that take turns on the GPUs that it leaves
_LEAVING_SHARE = 0.1
_SHORTEST_PAUSE_S = 0.2
_HUNG_S = 90  # while a healthy replica has capacity
_PATIENCE_S = 300  # in any case; a storm can leave no replica, and requests then wait for a cold start


async def chaos(
    duration_s: Seconds = 300,
    least_streams: Annotated[int, Option(min=1, help="Go on until this many were sent.")] = 5000,
    clients: Count = 96,
    seed: int = 0,
    calm_share: Annotated[float, Option(min=0, max=1, help="The time with one fault at a time.")] = 0.5,
    longest_tokens: Annotated[int, Option(min=10, help="Replies are a tenth of this, and up to this.")] = 200,
    gateways: Annotated[int, Option(min=1, help="With more than one, the run ends by killing one.")] = 1,
    store: StoreKind = StoreKind.SQLITE,
) -> Result:
    """Five minutes of kills, freezes, swaps, rescaling and rollouts. Text and usage are checked."""
    config = Config("sim-fixed.yaml")
    config.model["slots"] = _SLOTS
    config.model["simulated"] |= {"sleep_s": 0.5, "wake_s": 0.5}
    config.models += [deepcopy(config.model) | {"model": name} for name in _GUESTS]
    config.at_zero = _GUESTS
    config.scale(2)
    config.document["applications"][0]["args"]["jobs"] = {"store": store.value}
    config.document["applications"][0]["deployments"][0]["num_replicas"] = gateways
    chance, receipts = random.Random(seed), Receipts()
    bodies = [fresh_request(longest_tokens, name) for name in ["sim"] * _SLOTS + _GUESTS]
    verdicts: Counter[str] = Counter()
    errors: Counter[str] = Counter()
    pauses: list[tuple[float, float]] = []
    memory_mib: list[float] = []
    longest_gap_s, same_gateway = 0.0, True
    async with new_store(store) as env, forebay_up(config, env=env, gpus=_GPUS) as server:
        faults = Faults(server, random.Random(seed), replicas=2)

        async def disturb() -> None:
            nonlocal same_gateway
            gateway = await server.gateway()
            async with in_background(faults.one_at_a_time()), in_background(_watch(gateway, memory_mib)):
                await asyncio.sleep(duration_s * calm_share if calm_share < 1 else float("inf"))
            pids = (await Client(server.url).get("/status"))["gateway_pids"]
            same_gateway = gateway.is_running() and gateway.pid in pids
            await faults.cause("rescale", sizes=(3, 4))
            await faults.in_storms()

        with Client(server.url, patience_s=_PATIENCE_S) as client, ExitStack() as thaw:
            thaw.callback(faults.thaw)
            references = [reply.text for reply in finished(await all_at_once(client, bodies))]
            end, first_gateway = perf_counter() + duration_s, await server.gateway()

            async def send(_: int) -> None:
                nonlocal longest_gap_s
                which, tokens = (
                    chance.randrange(len(bodies)),
                    chance.randint(longest_tokens // 10, longest_tokens),
                )
                leaves = chance.random() < _LEAVING_SHARE
                leave_after_s = chance.uniform(0, 0.0075 * longest_tokens) if leaves else None
                user = "leaving" if leaves else "staying"
                body = {**bodies[which], "max_tokens": tokens, "user": user}
                receipts.note(user, reply := await client.stream(body, leave_after_s=leave_after_s), tokens)
                client.replies.clear()
                verdicts[judge(reply, references[which], tokens)] += 1
                waits = pairwise((reply.sent_at, *reply.frame_times, reply.ended_at))
                if body["model"] not in _GUESTS:
                    pauses.extend(wait for wait in waits if wait[1] - wait[0] > _SHORTEST_PAUSE_S)
                longest_gap_s = max([longest_gap_s, *reply.gaps_s])
                if reply.outcome not in ("ok", "left"):
                    errors[f"{reply.status} {reply.error or reply.outcome}"] += 1
                    await asyncio.sleep(1)

            async with (
                in_background(disturb()),
                in_background(faults.watch_capacity()),
                in_background(_tell(verdicts, faults.counts)),
            ):
                work = takewhile(lambda sent: perf_counter() < end or sent < least_streams, count())
                await closed_loop(send, work, clients)
            rested = await _comes_to_rest(server)
            same_gateway &= first_gateway.is_running()
            events = (await client.get("/status"))["events"]
            overfills = server.child.output.count("Out of memory on GPU")
            sleeps = server.child.output.count("Replica slept")
            ledger = [*await receipts.figures(client, "staying"), *await receipts.figures(client, "leaving")]
            ledger += await after_a_gateway_is_killed(client, clients) if gateways > 1 else []
    # The first fifth is warm-up: caches and the allocator's pools fill.
    fifth, memory_mib = max(len(memory_mib) // 5, 1), memory_mib or [0.0]
    early_mib, late_mib = median(memory_mib[fifth : 2 * fifth] or memory_mib), median(memory_mib[-fifth:])
    return Result(
        [
            Figure("streams", verdicts.total(), at_least=least_streams),
            *(Figure(f"{fault}s", faults.counts[fault]) for fault in dict.fromkeys(TOGETHER)),
            Figure("sleeps", sleeps),
            Figure("overfilled GPUs", overfills, 0, 0, promise=True),
            Figure("disconnects", verdicts["left"]),
            *(Figure(name, verdicts[name], 0, 0, promise=True) for name in ("lost", "wrong text", "hung")),
            Figure("longest pause, s", longest_gap_s),
            Figure(
                "longest pause while a healthy replica had capacity, s",
                longest_with_capacity(pauses, faults.capacity),
                at_most=_HUNG_S,
                promise=True,
            ),
            Figure("back at rest (1 is yes)", int(rested), 1, 1, promise=True),
            Figure("gateway restarts", int(not same_gateway), 0, 0, promise=True),
            Figure("gateway memory at the end, MiB", late_mib),
            Figure("growth after warm-up, MiB", late_mib - early_mib, at_most=10),
            *ledger,
        ],
        {
            "verdicts": verdicts,
            "errors": dict(errors.most_common(10)),
            "gateway_mib_each_second": memory_mib,
            "last_events": events,
        },
    )


def judge(reply: Reply, reference: str, tokens: int) -> str:
    """Compare with an undisturbed reply to the same prompt, which is at least `tokens` words long."""
    expected = " ".join(reference.split(" ")[: tokens + 1])
    if reply.outcome == "ok":
        return "ok" if (reply.text, reply.usage_tokens) == (expected, tokens) else "wrong text"
    if not expected.startswith(reply.text):
        return "wrong text"
    return reply.outcome if reply.outcome in ("left", "hung") else "lost"


async def _watch(gateway: psutil.Process, memory_mib: list[float]) -> None:
    with suppress(psutil.NoSuchProcess):
        while True:
            memory_mib.append(round(gateway.memory_info().rss / 2**20, 1))
            await asyncio.sleep(1)


async def _tell(verdicts: Counter[str], faults: Counter[str]) -> None:
    for second in count(15, 15):
        await asyncio.sleep(15)
        progress(f"{second} s: streams {dict(verdicts)}, faults {dict(faults)}")


async def _comes_to_rest(server: Forebay) -> bool:
    server.config.scale(2)
    server.apply_config()
    try:
        await server.until_at_rest(2, timeout_s=90)
    except LoadError:
        progress(f"not at rest: {await server.status()}")
        return False
    return True
