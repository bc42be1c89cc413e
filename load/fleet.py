"""Follows a Forebay server's replicas and queue through `/status`."""

import asyncio
from contextlib import suppress
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

from load.client import Client, LoadError


class Sample(NamedTuple):
    at: float  # time.perf_counter()
    replicas: int  # all that are paid for: starting and draining ones too
    ready: int
    queued: int
    running: int


async def model_status(client: Client, model: str) -> dict[str, Any]:
    status = await client.get("/status")
    try:
        return {entry["name"]: dict(entry) for entry in status["models"]}[model]
    except (KeyError, TypeError):
        raise LoadError(f"{client.url}/status does not describe the model '{model}'.") from None


async def sample(client: Client, model: str) -> Sample:
    status = await model_status(client, model)
    replicas = status["replicas"]
    return Sample(
        at=perf_counter(),
        replicas=len(replicas),
        ready=sum(replica["state"] == "running" for replica in replicas),
        queued=status["queued"],
        running=sum(replica["running"] for replica in replicas),
    )


async def watch(client: Client, model: str, samples: list[Sample], every_s: float = 1) -> None:
    """Add to `samples` until cancelled. A server that is too busy to answer leaves a gap."""
    while True:
        with suppress(LoadError):
            samples.append(await sample(client, model))
        await asyncio.sleep(every_s)


def replica_seconds(samples: list[Sample], start: float, end: float) -> float:
    """Each sample holds until the next; the first holds from `start`, and the last until `end`."""
    edges = [start, *(min(max(later.at, start), end) for later in samples[1:]), end]
    spans = [until - since for since, until in pairwise(edges)]
    return sum(held.replicas * span for held, span in zip(samples, spans, strict=True))
