"""Agents' sessions on real vLLM, behind Forebay and behind `vllm serve`."""

import asyncio
import random
import sys
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial
from math import inf
from pathlib import Path
from statistics import mean, median
from time import process_time
from typing import Annotated

from typer import Argument, Option

from load.bench.cpu_time import ENGINE_CORE, cpu_seconds
from load.bench.real_engines import MODEL
from load.bench.result import Count, Figure, Result, Rounds, in_turn, medians, paired_ratio
from load.bench.streams import finished
from load.bench.vllm_sides import OURS, VLLM_SERVE, Device, Sides
from load.client import Client, LoadError
from load.replay import Replay
from load.report import computed_share, span
from load.sessions import read_sessions

_TEMPLATE_TOKENS = 4096  # room for what the template adds


async def agents(
    sessions: Annotated[Path, Argument(help="JSON lines of agents' sessions.")],
    python: Annotated[Path, Option(help="An interpreter with vLLM and Forebay's dependencies.")] = Path(
        sys.executable
    ),
    scale: Annotated[float, Option(min=0.001, help="Multiply the sessions' sizes by this.")] = 0.1,
    clients: Count = 64,
    held: Annotated[
        float | None, Option(min=0.01, help="Cut the KV cache to this share of the live sessions.")
    ] = None,
    turns: Count = 1280,
    rounds: Rounds = 3,
    tokenizer: str = MODEL,
    device: Device = Device.CPU,
    against: Annotated[Path | None, Option(help="A checkout of another release, to add that side.")] = None,
) -> Result:
    """Turns a second with no pauses, on a one-layer model with a real tokenizer, against `vllm serve`."""
    try:
        from load.bench.one_layer import write_chat_model
    except ImportError:
        raise LoadError("This benchmark needs the 'transformers' extra. Run `make setup`.") from None
    recorded = read_sessions(sessions)
    longest = max(turn.input_tokens + turn.output_tokens for each in recorded for turn in each.turns)
    context_tokens = round(longest * scale) + _TEMPLATE_TOKENS
    details: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    async with AsyncExitStack() as stack:
        model = stack.enter_context(tempfile.TemporaryDirectory(prefix="one-layer-"))
        # Under a sliding window a session keeps only its end in the cache, and never outgrows it.
        write_chat_model(Path(model), tokenizer, context_tokens, window=held is None)
        sides, replay = (
            Sides(model, device, clients, context_tokens),
            Replay(model=model, scale=scale, speed=inf),
        )
        if held:
            usual_tokens = scale * mean(turn.input_tokens for each in recorded for turn in each.turns)
            sides.limit_cache(max(round(held * clients * usual_tokens), context_tokens))
        if device is Device.CPU:
            # As on one GPU. Otherwise the engine is two processes that spin while they wait for each other.
            sides.env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        starts = {OURS: sides.forebay(python), VLLM_SERVE: sides.vllm_serve(python)}
        if against:
            starts["the other release"] = sides.forebay(python, against.absolute())
        async with asyncio.TaskGroup() as group:
            servers = {
                name: group.create_task(stack.enter_async_context(each)) for name, each in starts.items()
            }
        # Both sides get the same text, and no round gets that of another.
        chances = {name: random.Random(0) for name in servers}

        async def measure(name: str, turns: int) -> float:
            server = servers[name].result()
            before, chance = cpu_seconds(server.child.process.pid), random.Random(chances[name].random())
            own_before_s = process_time()
            with Client(server.url, keep_text=False) as client:
                await replay.run(client, recorded, chance, clients=clients, turns=turns)
            spent, replies = cpu_seconds(server.child.process.pid) - before, finished(client.replies)
            engine_s, (start, end) = spent.pop(ENGINE_CORE, 0), span(replies)
            for label, value in {
                "first token, ms": 1000 * median(reply.first_token_s for reply in replies),
                "slowest first token, s": max(reply.first_token_s for reply in replies),
                "input computed, %": 100 * (computed_share(replies) or 1),
                "CPU ms a turn in the engine core": 1000 * engine_s / len(replies),
                "CPU ms a turn outside the engine core": 1000 * spent.total() / len(replies),
                **{
                    f"CPU ms a turn in {kind}": 1000 * each / len(replies)
                    for kind, each in spent.most_common(3)
                },
                "CPU ms a turn in the load generator": 1000 * (process_time() - own_before_s) / len(replies),
                "cores that the server used": (engine_s + spent.total()) / (end - start),
            }.items():
                details[label][name].append(value)
            return len(replies) / (end - start)

        for name in servers:
            await measure(name, clients)
        details.clear()
        runs = await in_turn({name: partial(measure, name, turns) for name in servers}, rounds)
    figures = [
        figure for label, each in {"turns/s": runs, **details}.items() for figure in medians(each, label)
    ]
    ratio = Figure(f"turns/s, {OURS} / {VLLM_SERVE}", paired_ratio(runs[OURS], runs[VLLM_SERVE]), at_least=2)
    return Result([*figures, ratio], {"turns/s": runs, **details})
