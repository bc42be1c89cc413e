"""How the gateway's cost grows with its streams, its queue and a prompt's length."""

import asyncio
from itertools import count, pairwise
from statistics import median
from time import perf_counter
from typing import Annotated, NamedTuple

from typer import Option

from load import prompts
from load.arrivals import closed_loop, in_background
from load.bench.child import progress
from load.bench.forebay import Config, Forebay, forebay_up
from load.bench.result import Count, Figure, Result, Rounds, Seconds, paired_ratio
from load.bench.streams import all_at_once, chance, finished, fresh_request, simulated_tokens
from load.client import Client
from load.reply import Reply

_GROWTH = 10


class _Case(NamedTuple):
    name: str
    model: str
    running: int
    queued: int


async def gateway(
    rounds: Rounds = 2, streams: Count = 256, queued: Count = 400, window_s: Seconds = 15
) -> Result:
    """The gateway's CPU a token and memory, at ten times the streams and ten times the queue."""
    # The window is one keep-alive period, so it holds a comment for each waiting stream.
    many, deep = streams * _GROWTH, queued * _GROWTH
    # Small cases go first, so that their memory is read before the allocator has grown.
    cases = [
        _Case(f"{streams} streams", "few", streams, 0),
        _Case(f"{queued} queued", "few", streams, queued),
        _Case(f"{many} streams", "many", many, 0),
        _Case(f"{deep} queued", "few", streams, deep),
    ]
    config = Config("sim-fixed.yaml")
    # Ten times the streams get a step ten times as long. All cases then carry the same tokens a second,
    # so none saturates the gateway and its idle work weighs the same in each.
    config.models[:] = [
        {**config.model, "name": name, "slots": slots, "simulated": {"step_ms": step_ms, "kv_tokens": 10**8}}
        for name, slots, step_ms in (("few", streams, 50), ("many", many, 50 * _GROWTH))
    ]
    config.scale(1)
    config.live["limits"] = {"queue_requests": deep + many}
    cpu_us: dict[str, list[float]] = {case.name: [] for case in cases}
    memory_kib: dict[str, list[float]] = {case.name: [] for case in cases}
    async with forebay_up(config) as server:
        with Client(server.url) as client:
            finished(await all_at_once(client, [fresh_request(4, "few") for _ in range(16)]))
        rest_mib = (await server.gateway()).memory_info().rss / 2**20
        for case in cases * rounds:
            cpu, memory = await _hold(server, case, window_s)
            cpu_us[case.name].append(cpu)
            memory_kib[case.name].append(memory)
            progress(f"{case.name}: {cpu:.1f} µs a token, {memory / 1024:.0f} MiB")
    figures = [Figure(f"CPU a token, {name}, µs", median(values)) for name, values in cpu_us.items()]
    for small, large, added, each in (
        (cases[0].name, cases[2].name, many - streams, "stream"),
        (cases[1].name, cases[3].name, deep - queued, "queued request"),
    ):
        # Freed memory stays with the process, so only the first round shows growth.
        growth_kib = (memory_kib[large][0] - memory_kib[small][0]) / added
        figures += [
            Figure(
                f"CPU a token, {large} / {small}", paired_ratio(cpu_us[large], cpu_us[small]), at_most=1.3
            ),
            Figure(f"memory for each added {each}, KiB", growth_kib, at_most=100),
        ]
    figures.append(Figure("memory at rest, MiB", rest_mib, at_most=400))
    return Result(figures, {"cpu_us_per_token": cpu_us, "memory_kib": memory_kib})


async def _hold(server: Forebay, case: _Case, window_s: float) -> tuple[float, float]:
    """Keep the case's requests open. Return the gateway's CPU µs a token, and its KiB."""
    process, clients = await server.gateway(), case.running + case.queued
    with Client(server.url, patience_s=600) as client:

        async def send(_: int) -> None:
            # With a queue, requests end and others are dispatched, so that the queue's own work is counted.
            await client.stream(fresh_request(chance.randint(10, 190) if case.queued else 4000, case.model))

        async with in_background(closed_loop(send, count(), clients)):
            least = clients - case.running // 10 if case.queued else clients
            await server.until(
                f"hold {case.name}",
                lambda status: status["running"] + (status["queued"] if case.queued else 0) >= least,
                case.model,
            )
            await asyncio.sleep(1)
            start, cpu_before = perf_counter(), sum(process.cpu_times()[:2])
            await asyncio.sleep(window_s)
            end, cpu_s = perf_counter(), sum(process.cpu_times()[:2]) - cpu_before
            memory_kib = process.memory_info().rss / 1024
    await server.until_at_rest(1, case.model)
    tokens = simulated_tokens(finished(client.replies, "left"), start, end)
    return cpu_s * 1e6 / max(tokens, 1), memory_kib


async def long_prompt(
    rounds: Rounds = 5,
    prompt_tokens: Annotated[int, Option(min=1, max=130_000)] = 100_000,
    streams: Count = 16,
) -> Result:
    """How long other streams stall while a very long prompt arrives."""
    config = Config("sim-fixed.yaml")
    step_ms = config.model["simulated"]["step_ms"]
    stalls_ms: dict[str, list[float]] = {"with no long prompt": [], "while a long prompt arrives": []}
    async with forebay_up(config) as server:
        with Client(server.url) as client, Client(server.url) as intruder:
            bodies = [prompts.completion("sim", prompts.characters(chance, prompt_tokens), 1)]
            bodies += [
                {**bodies[0], "prompt": prompts.characters(chance, prompt_tokens)} for _ in range(rounds)
            ]
            async with in_background(all_at_once(client, [fresh_request(100_000) for _ in range(streams)])):
                await intruder.stream(bodies.pop())
                windows = []
                for body in bodies:
                    await asyncio.sleep(0.6)
                    reply = await intruder.stream(body)
                    quiet = (
                        reply.sent_at - 0.1 - min(reply.ended_at - reply.sent_at, 0.4),
                        reply.sent_at - 0.1,
                    )
                    windows.append((quiet, (reply.sent_at, reply.ended_at)))
                await asyncio.sleep(0.6)
    finished(client.replies + intruder.replies, "left")
    for pair in windows:
        for stalls, (start, end) in zip(stalls_ms.values(), pair, strict=True):
            stalls.append(1000 * longest_gap_s(client.replies, start, end) - step_ms)
    quiet_ms, loaded_ms = stalls_ms.values()
    return Result(
        [
            Figure("stall with no long prompt, ms", median(quiet_ms)),
            Figure("stall while a long prompt arrives, ms", median(loaded_ms), at_most=50),
            Figure("the worst of them, ms", max(loaded_ms)),
        ],
        {"stall_ms": stalls_ms},
    )


def longest_gap_s(replies: list[Reply], start: float, end: float) -> float:
    """The longest silence in any stream that overlaps the window."""
    return max(
        (
            later - earlier
            for reply in replies
            for earlier, later in pairwise([*reply.frame_times, reply.ended_at])
            if later > start and earlier < end
        ),
        default=0.0,
    )
