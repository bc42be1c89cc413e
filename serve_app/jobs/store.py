"""What a job store does. It keeps records and indexes; the rules of a job's life are in `job.py`."""

from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from serve_app.core.errors import StartFailed, Unavailable
from serve_app.jobs.job import Job

FORMAT_VERSION = 1
_MAX_CONFLICTS = 100


class StoreUnavailable(Unavailable):
    """The store did not answer. A write may or may not have happened."""


class Store(Protocol):
    """Every method is atomic, leaves the event loop free, and may raise `StoreUnavailable`."""

    async def add(self, job: Job, job_input: bytes, *, max_jobs: int, max_bytes: int) -> bool:
        """False if the job would take the store past either bound."""

    async def swap(self, old: Job, new: Job | None, step: bytes | None = None) -> bool:
        """Replace or delete a job, unless its stored version is no longer `old`'s.

        `step` is appended in the same write. A `new` with no steps drops the stored ones.
        """

    async def get(self, job_id: str) -> Job | None: ...

    async def input(self, job_id: str) -> bytes | None: ...

    async def steps(self, job_id: str, start: int, stop: int) -> list[bytes]: ...

    async def labels(self, kind: str) -> list[str]:
        """The labels in use whose first part is `kind`."""

    async def ids(self, label: str, limit: int | None = None) -> list[str]:
        """The jobs with this label, longest queued first."""

    async def count(self, label: str) -> int: ...

    async def expired(self, now: float, limit: int) -> list[str]: ...

    async def renew(self, runner: str, lease_s: float) -> None:
        """Leases run on the store's clock, so gateways' clocks need not agree. 0 ends the lease."""

    async def leased(self, runner: str) -> bool: ...

    async def close(self) -> None: ...


async def change(
    store: Store, job_id: str, rule: Callable[[Job], Job | None], step: bytes | None = None
) -> tuple[Job, Job | None] | None:
    """Apply `rule` to the stored job, again if another writer came between. None deletes it.

    Returns the job before and after, or None if there is no such job.
    """
    for _ in range(_MAX_CONFLICTS):
        if (old := await store.get(job_id)) is None:
            return None
        if (new := rule(old)) == old:
            return old, old
        if new is not None:
            new = replace(new, version=old.version + 1)
        if await store.swap(old, new, step):
            return old, new
    raise StoreUnavailable("Too many requests are changing this job at once. Try again.")


def check_format(version: int, where: str) -> None:
    if version > FORMAT_VERSION:
        raise StartFailed(
            f"{where} holds jobs in format {version}, and this Forebay reads up to format "
            f"{FORMAT_VERSION}. Upgrade Forebay, or give it a store of its own."
        )
