"""Forebay on real models, beside the same engines without it."""

import asyncio
import sys
from contextlib import AsyncExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from load import prompts
from load.bench.baselines.static_batch import StaticBatch
from load.bench.child import progress
from load.bench.forebay import forebay_up
from load.bench.result import Count, Figure, Result, Rounds, in_turn, medians, paired_ratio
from load.bench.streams import batch_speed, chance
from load.bench.vllm_sides import OURS, SERVE_LLM, VLLM_SERVE, Device, Sides, one_replica
from load.client import LoadError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STATIC = "static batch"
_PROMPT_TOKENS = 16


async def transformers(
    rounds: Rounds = 3, streams: Count = 16, tokens: Count = 32, threads: Count = 1, model: str = MODEL
) -> Result:
    """Tokens/s of the Transformers engine, against the same model's static batch."""
    if not find_spec("transformers"):
        raise LoadError("This benchmark needs the 'transformers' extra. Run `make setup`.")
    config = one_replica(
        model=model,
        engine="transformers",
        gpus_per_replica=0,
        slots=streams,
        transformers={"threads": threads},
    )
    async with forebay_up(config) as server:
        progress(f"loading the {STATIC}")
        batch = StaticBatch(model, threads)

        async def static(length: int) -> float:
            return await asyncio.to_thread(batch.tokens_per_second, _prompts(streams), length)

        served = partial(_speed, server.url, model, streams)
        await served(2)
        await static(2)
        runs = await in_turn({OURS: partial(served, tokens), STATIC: partial(static, tokens)}, rounds)
    ratio = Figure(f"{OURS} / {STATIC}", paired_ratio(runs[OURS], runs[STATIC]), at_least=0.9)
    return Result([*medians(runs, "tokens/s"), ratio], runs)


async def vllm(
    python: Annotated[Path, Option(help="An interpreter with vLLM and Forebay's dependencies.")] = Path(
        sys.executable
    ),
    serve_llm_python: Annotated[Path | None, Option(help="One with Ray Serve LLM, to add that side.")] = None,
    device: Device = Device.CPU,
    rounds: Rounds = 3,
    streams: Count = 16,
    tokens: Count = 64,
    model: str = MODEL,
) -> Result:
    """Tokens/s of real vLLM behind Forebay, against `vllm serve` and Ray Serve LLM."""
    servers = Sides(model, device, slots=streams)
    starts = {OURS: servers.forebay(python), VLLM_SERVE: servers.vllm_serve(python)}
    if serve_llm_python:
        starts[SERVE_LLM] = servers.serve_llm(serve_llm_python)
    async with AsyncExitStack() as stack:
        urls = {name: (await stack.enter_async_context(start)).url for name, start in starts.items()}
        for url in urls.values():
            await _speed(url, model, streams, min(tokens, 8))
        sides = {name: partial(_speed, url, model, streams, tokens) for name, url in urls.items()}
        runs = await in_turn(sides, rounds)
    ratios = [
        Figure(f"{OURS} / {name}", paired_ratio(runs[OURS], runs[name]), at_least=target)
        for name, target in ((VLLM_SERVE, 0.97), (SERVE_LLM, 1))
        if name in runs
    ]
    return Result([*medians(runs, "tokens/s"), *ratios], runs)


def _prompts(count: int) -> list[list[int]]:
    return [prompts.token_ids(chance, _PROMPT_TOKENS) for _ in range(count)]


async def _speed(url: str, model: str, streams: int, tokens: int) -> float:
    return await batch_speed(url, [prompts.completion(model, ids, tokens) for ids in _prompts(streams)])
