"""One run of the load generator against a server."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from math import inf
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from load import fleet, prompts
from load.arrivals import closed_loop, for_seconds, in_background, open_loop, poisson
from load.bench.cpu_time import cpu_seconds
from load.client import Client, LoadError
from load.replay import Replay, words_per_token
from load.report import Slo, summarize
from load.sessions import read_sessions
from load.trace import Arrival, read_trace


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Arrivals follow `trace` or `rate_per_s` if one is set, and are otherwise a closed loop.

    With `sessions`, each client replays one session after another.
    """

    model: str | None = None
    clients: int = 16
    rate_per_s: float | None = None
    trace: Path | None = None
    sessions: Path | None = None
    scale: float = 1
    speed: float = 1
    duration_s: float | None = None
    requests: int | None = None
    prompt_tokens: int = 128
    max_tokens: int = 128
    context_tokens: int | None = None
    form: prompts.Form = prompts.Form.IDS
    ignore_eos: bool = True
    seed: int | None = None


async def generate(
    client: Client, workload: Workload, slo: Slo, server_pid: int | None = None
) -> dict[str, Any]:
    """Send the workload and return its report. If cancelled, report what was done so far."""
    trace = read_trace(workload.trace, workload.model) if workload.trace else None
    sessions = read_sessions(workload.sessions) if workload.sessions else None
    model = await _choose_model(client, workload.model)
    replay = await _replay(client, model, workload) if sessions else None
    samples: list[fleet.Sample] = []
    with suppress(LoadError):  # Only Forebay has /status.
        samples.append(await fleet.sample(client, model))
    late_s, cpu_before_s = None, _cpu_s(server_pid)
    if server_pid and cpu_before_s is None:
        raise LoadError(f"This machine has no process {server_pid} whose CPU time can be read.")
    with suppress(asyncio.CancelledError):
        async with (
            in_background(fleet.watch(client, model, samples) if samples else asyncio.sleep(0)),
            in_background(_show_progress(client, samples)),
        ):
            if replay and sessions:
                await replay.run(
                    client,
                    sessions,
                    random.Random(workload.seed),
                    clients=workload.clients,
                    duration_s=workload.duration_s or inf,
                    turns=workload.requests or inf,
                )
            else:
                late_s = await _send_all(client, model, workload, trace)
    if not client.replies:
        remedy = (
            "Raise --duration or --context-tokens, or lower --scale."
            if sessions
            else "Raise --duration or --rate."
        )
        raise LoadError(f"No request was due in that time. {remedy}")
    report = summarize(client.replies, samples, slo)
    cpu_ms = None
    if (cpu_s := _cpu_s(server_pid)) and cpu_before_s is not None and "ok" in report["outcomes"]:
        cpu_ms = 1000 * (cpu_s - cpu_before_s) / report["outcomes"]["ok"]
    return {"model": model, "most_late_s": late_s, "server_cpu_ms_per_request": cpu_ms, **report}


def _cpu_s(pid: int | None) -> float | None:
    with suppress(psutil.Error):
        return sum(cpu_seconds(pid).values()) if pid else None
    return None


async def _replay(client: Client, model: str, load: Workload) -> Replay:
    return Replay(
        model=model,
        scale=load.scale,
        words_per_token=await words_per_token(client, model),
        speed=load.speed,
        context_tokens=load.context_tokens,
        ignore_eos=load.ignore_eos,
    )


def fit(arrival: Arrival, context_tokens: int | None) -> Arrival:
    """Cut a request to the context, the prompt first."""
    if context_tokens is None:
        return arrival
    output_tokens = min(arrival.output_tokens, context_tokens - 1)
    return Arrival(arrival.at_s, min(arrival.prompt_tokens, context_tokens - output_tokens), output_tokens)


async def _choose_model(client: Client, wanted: str | None) -> str:
    listing = await client.get("/v1/models")
    try:
        served = [str(entry["id"]) for entry in listing["data"]]
    except (KeyError, TypeError):
        served = []
    if not served:
        raise LoadError(f"{client.url}/v1/models lists no model.")
    if wanted is not None and wanted not in served:
        raise LoadError(f"The server has no model '{wanted}'. It has: {', '.join(served)}.")
    return wanted or served[0]


async def _send_all(client: Client, model: str, load: Workload, trace: list[Arrival] | None) -> float | None:
    chance = random.Random(load.seed)
    duration_s = load.duration_s or inf

    async def send(arrival: Arrival) -> None:
        _, prompt_tokens, max_tokens = fit(arrival, load.context_tokens)
        body = prompts.request(model, load.form, chance, prompt_tokens, max_tokens)
        if not load.ignore_eos:
            del body["ignore_eos"]
        await client.stream(body)

    if trace:
        plan = iter([arrival._replace(at_s=arrival.at_s / load.speed) for arrival in trace])
    elif load.rate_per_s:
        plan = poisson(load.rate_per_s, load.prompt_tokens, load.max_tokens, chance.getrandbits(32))
    else:
        same = (Arrival(0, load.prompt_tokens, load.max_tokens) for _ in for_seconds(duration_s))
        await closed_loop(send, islice(same, load.requests), load.clients)
        return None
    return await open_loop(send, islice(takewhile(lambda due: due.at_s < duration_s, plan), load.requests))


async def _show_progress(client: Client, samples: list[fleet.Sample]) -> None:
    console = Console(stderr=True)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    terminal = console.is_terminal
    with Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not terminal) as bar:
        line = bar.add_task("")
        while True:
            await asyncio.sleep(1 if terminal else 10)
            outcomes = Counter(reply.outcome for reply in client.replies)
            text = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
            if samples:
                text += f"; {samples[-1].queued} queued, {samples[-1].ready} replicas ready"
            bar.update(line, description=text, refresh=True)
            if not terminal:
                console.print(text, highlight=False)
