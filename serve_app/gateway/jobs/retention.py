"""How long each kind is kept and how much of it, and how often gateways look and write."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from serve_app.config.jobs import JobSettings
from serve_app.gateway.jobs.job import Kind


@dataclass(frozen=True)
class Timing:
    poll_s: float = 0.5  # how soon a gateway sees what another did
    follow_s: float = 0.1  # the same, for the events of a run that a client is following
    write_s: float = 0.05  # the longest that an event waits to be written
    write_events: int = 1024  # a run with this many unwritten events waits for the store
    lease_s: float = 10.0
    proven_s: float = 60.0  # work that still makes progress after this long did not cause earlier crashes
    clock: Callable[[], float] = time.time


@dataclass(frozen=True, kw_only=True)
class Retention:
    kind: Kind
    keep_s: float  # after it has finished
    max_bytes: int
    memory_share: float  # of a Redis's maxmemory, which no kind may use up
    max_jobs: int = sys.maxsize
    evicts: bool = False  # whether a key with no room loses its oldest finished ones, or is refused
    # How much of the gateway's queue the backlog may fill. A batch paces its own requests.
    queue_share: float | None = None
    limits: str  # these three are for messages
    remedy: str
    lifetime: str


def retention_of(kind: Kind, settings: JobSettings) -> Retention:
    if kind == "job":
        return Retention(
            kind=kind,
            keep_s=settings.result_ttl_s,
            max_bytes=settings.max_bytes,
            memory_share=1 / 4,
            max_jobs=settings.max_jobs,
            queue_share=1 / 2,
            limits=f"{settings.max_jobs} jobs (jobs.max_jobs) and "
            f"{settings.max_bytes} bytes (jobs.max_bytes)",
            remedy="Wait for results to expire, purge the queue",
            lifetime=f"A job goes {settings.result_ttl_s:g} s after it finishes, when its policy.ttl "
            "runs out, or when its queue is purged.",
        )
    if kind == "response":
        return Retention(
            kind=kind,
            keep_s=settings.response_ttl_s,
            max_bytes=settings.responses_bytes,
            memory_share=1 / 8,
            evicts=True,
            queue_share=1 / 4,
            limits=f"{settings.responses_bytes} bytes of responses (jobs.responses_bytes)",
            remedy="Wait for background responses to finish",
            lifetime=f"A stored response goes after {settings.response_ttl_s:.0f} s, when it is deleted, or "
            "when the key's newer ones need its space.",
        )
    return Retention(
        kind=kind,
        keep_s=settings.file_ttl_s,
        max_bytes=settings.files_bytes,
        memory_share=1 / 4,
        limits=f"{settings.files_bytes} bytes (jobs.files_bytes)",
        remedy="Delete files, let batches finish",
        lifetime=f"A {kind} is kept for {settings.file_ttl_s:.0f} s at most.",
    )
