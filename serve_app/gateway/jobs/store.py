"""What a job store does. It keeps records and indexes; the rules of a job's life are in `job.py`."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from msgspec.structs import replace

from serve_app.core.errors import NotFound, StartFailed, Unavailable
from serve_app.gateway.accounts.tables import Tables
from serve_app.gateway.jobs.job import Job, Kind

Command = TypeVar("Command")

FORMAT_VERSION = 2
_COMMANDS_AT_ONCE = 256
_MAX_CONFLICTS = 100
_PAGE_BYTES = 2**19


class StoreUnavailable(Unavailable):
    """The store did not answer. A write may or may not have happened."""


class Holding(NamedTuple):
    """An amount of the store: what a key holds, or the most that it may."""

    jobs: int = 0
    size_bytes: int = 0


class Store(Protocol):
    """Every method is atomic, leaves the event loop free, and may raise `StoreUnavailable`."""

    spans_machines: bool

    def of(self, kind: Kind) -> Self:
        """The part of the store that holds this kind, over the same connection."""

    def tables(self) -> Tables:
        """Where usage, budgets and keys are kept, over the same connection."""

    def memory_bytes(self) -> float:
        """The most that the store itself can hold, as far as is known. It may be infinite."""

    async def add(
        self, job: Job, job_input: bytes, steps: Sequence[bytes] = (), *, max_jobs: int, max_bytes: int
    ) -> bool:
        """False if the job would take its owner past either bound."""

    async def swap(self, old: Job, new: Job | None, steps: Sequence[bytes] = ()) -> bool:
        """Replace or delete a job, unless its stored version is no longer `old`'s.

        `steps` are appended in the same write. A `new` with no steps drops the stored ones.
        """

    async def get(self, job_id: str) -> Job | None: ...

    async def input(self, job_id: str) -> bytes | None: ...

    async def steps(self, job_id: str, start: int, stop: int) -> list[bytes]: ...

    async def labels(self, start: str) -> list[str]:
        """The labels in use that begin with the parts of the label `start`."""

    async def ids(self, label: str, limit: int | None = None) -> list[str]:
        """The jobs with this label, longest queued first."""

    async def count(self, label: str) -> int: ...

    async def usage(self) -> dict[str, Holding]:
        """By `Job.owner`."""

    async def expired(self, now: float, limit: int) -> list[str]: ...

    async def renew(self, runner: str, lease_s: float) -> None:
        """Leases run on the store's clock, so gateways' clocks need not agree. 0 ends the lease."""

    async def leased(self, runner: str) -> bool: ...

    async def deployments(self) -> bytes:
        """The list of deployments, which is empty at first."""

    async def swap_deployments(self, old: bytes, new: bytes) -> bool: ...

    async def attend(self, cluster: str) -> Callable[[], None]:
        """Show that this cluster runs, until the result is called or the process dies."""

    async def attended(self, cluster: str) -> bool:
        """True too if the store cannot tell."""

    async def close(self) -> None: ...


class Batcher(Generic[Command]):
    """Calls that arrive together go to the store together: one transaction, or one round trip.

    `send` returns one result for each call. An exception among them fails that call alone.
    """

    def __init__(self, send: Callable[[list[Command]], Awaitable[Sequence[Any]]]) -> None:
        self._send = send
        self._waiting: deque[tuple[Command, asyncio.Future[Any]]] = deque()
        self._sending: asyncio.Task[None] | None = None

    def __call__(self, call: Command) -> asyncio.Future[Any]:
        """Cancelling does not stop a call that is on its way."""
        self._waiting.append((call, result := asyncio.get_running_loop().create_future()))
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_all())
        return result

    async def idle(self) -> None:
        if self._sending is not None:
            await asyncio.wait([self._sending])

    async def _send_all(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _COMMANDS_AT_ONCE))]
            try:
                outcomes = await self._send([call for call, _ in batch])
            except Exception as error:
                # Fail the waiting calls too, or each batch of them would wait out the same time-out.
                batch += self._waiting
                self._waiting.clear()
                outcomes = [error] * len(batch)
            for (_, result), outcome in zip(batch, outcomes, strict=True):
                if result.done():
                    continue
                if isinstance(outcome, Exception):
                    result.set_exception(outcome)
                else:
                    result.set_result(outcome)


async def change(
    store: Store,
    job_id: str,
    rule: Callable[[Job], Job | None],
    steps: Sequence[bytes] = (),
    known: Job | None = None,
) -> tuple[Job, Job | None] | None:
    """Apply `rule` to the stored job, again if another writer came between. None deletes it.

    Returns the job before and after, or None if there is no such job. `known` spares the first read.
    """
    for _ in range(_MAX_CONFLICTS):
        if (old := known or await store.get(job_id)) is None:
            return None
        known = None
        if (new := rule(old)) == old:
            return old, old
        if new is not None:
            new = replace(new, version=old.version + 1)
        if await store.swap(old, new, steps):
            return old, new
    raise StoreUnavailable("Too many requests are changing this job at once. Try again.")


async def change_all(store: Store, job_ids: Iterable[str], rule: Callable[[Job], Job | None]) -> None:
    await asyncio.gather(*(change(store, job_id, rule) for job_id in job_ids))


async def read_events(store: Store, job: Job, start: int = 0) -> AsyncIterator[bytes]:
    """The job's events from number `start`, with only a page of them in memory at a time."""
    count = max(1, min(1024, _PAGE_BYTES * job.steps // max(1, job.step_bytes)))
    for first in range(start, job.steps, count):
        stop = min(first + count, job.steps)
        if len(page := await store.steps(job.id, first, stop)) != stop - first:
            raise NotFound(f"The {job.kind} was deleted while it was being read.")
        for event in page:
            yield event


def check_format(version: int, where: str) -> None:
    if version > FORMAT_VERSION:
        raise StartFailed(
            f"{where} holds jobs in format {version}, and this Forebay reads up to format "
            f"{FORMAT_VERSION}. Upgrade Forebay, or give it a store of its own."
        )
