"""The record of anything stored, and every change that can happen to one. Times are Unix seconds."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, Literal, Self
from urllib.parse import quote, unquote

from msgspec import Struct
from msgspec.structs import replace

JobStatus = Literal["IN_QUEUE", "IN_PROGRESS", "COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT"]
Kind = Literal["job", "response", "batch", "file"]
"""Each kind has its own tables or keys and its own bounds, so none crowds out another."""

UNFINISHED = ("IN_QUEUE", "IN_PROGRESS")
MAX_CRASHES = 5
"""Work is given up when this many gateways in a row have died while they ran it."""

_RECORD_BYTES = 1024


class Job(Struct, frozen=True, kw_only=True):
    """The stored record, less the input and the events. Its fields are part of the stored format."""

    id: str
    key_name: str
    deployment: str = ""  # none in format 1: every deployment on the store sees such an item
    kind: Kind = "job"
    endpoint: str = ""
    model: str = ""  # with none, any gateway may run it
    generations: int = 1  # the places that it takes in the gateway's queue
    input_bytes: int
    ttl_s: float
    execution_timeout_s: float | None = None
    queued_at: float
    expires_at: float
    status: JobStatus = "IN_QUEUE"
    runner: str | None = None
    delay_s: float | None = None
    execution_s: float = 0.0  # over all attempts; time with no runner does not count
    steps: int = 0  # stored events, which are numbered from 0
    step_bytes: int = 0
    streamed: int = 0  # steps that /stream has handed out
    retries: int = 0
    crashes: int = 0
    charged: tuple[Any, ...] = ()  # the `Counts` that the ledger has been given for it
    error: str | None = None
    details: dict[str, Any] = {}  # whatever else its kind needs to know without reading events
    version: int = 0  # rises with every change, so that of two writers only one wins

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def winding_up(self) -> bool:
        """A batch that will run no more requests. It still has its files to write."""
        return "ending" in self.details or "cancelling_at" in self.details

    @property
    def owner(self) -> str:
        """The name under which the store counts its size."""
        return f"{self.deployment}/{self.key_name}" if self.deployment else self.key_name

    @property
    def size_bytes(self) -> int:
        # Only jobs are bounded in number. For the other kinds, the record's own size bounds how many fit.
        return self.input_bytes + self.step_bytes + (0 if self.kind == "job" else _RECORD_BYTES)

    @property
    def labels(self) -> list[str]:
        """The indexes that list this job."""
        labels: list[tuple[str, ...]]
        if self.kind == "job":
            labels = [("status", self.key_name, self.endpoint, self.status)]
        else:
            labels = [("finished" if self.finished else "unfinished", self.key_name)]
        if self.kind in ("file", "batch"):
            labels.append(("owned", self.key_name))
        if self.retries:
            labels.append(("retried", self.key_name, self.endpoint))
        if self.runner is not None:
            labels.append(("held", self.runner))
        elif not self.finished and self.kind != "file":
            # A batch that is winding up is listed under no key, so that it ends even if its key is revoked.
            labels.append(("waiting", self.model, "" if self.winding_up else self.key_name))
        return [label_in(self.deployment, *parts) for parts in labels]

    def held_by(self, runner: str | None) -> Self:
        return replace(self, runner=runner)

    def started(self, now: float) -> Self:
        if self.status != "IN_QUEUE":
            return self
        return replace(self, status="IN_PROGRESS", delay_s=max(0.0, now - self.queued_at))

    def advanced(self, events: Sequence[bytes]) -> Self:
        size_bytes = sum(map(len, events))
        return replace(self, steps=self.steps + len(events), step_bytes=self.step_bytes + size_bytes)

    def detailed(self, **details: Any) -> Self:
        return replace(self, details=self.details | details) if details else self

    def ended(self, status: JobStatus, now: float, keep_s: float, error: str | None = None) -> Self:
        if self.finished:
            return self
        if self.kind == "batch" and status == "COMPLETED":  # its events are in its files by now
            self = replace(self, steps=0, step_bytes=0)
        return replace(self.started(now), status=status, error=error, runner=None, expires_at=now + keep_s)

    def cancelled(self, now: float, keep_s: float, error: str | None = None) -> Self:
        if self.kind != "batch":
            return self.ended("CANCELLED", now, keep_s, error)
        return self if self.finished or self.winding_up else self.detailed(cancelling_at=int(now))

    def crashed(self, now: float, keep_s: float) -> Self:
        """Its gateway died. A batch gets one run past the limit, to hand out the results that it has."""
        job = replace(self, runner=None, crashes=self.crashes + 1)
        if job.crashes < MAX_CRASHES + (self.kind == "batch"):
            return job
        return job.ended("FAILED", now, keep_s, job.crash_message)

    @property
    def crash_message(self) -> str:
        return f"{self.crashes} gateways in a row died while they ran this {self.kind}, so it was given up."

    def retried(self, now: float) -> Self:
        return replace(
            self,
            status="IN_QUEUE",
            queued_at=now,
            expires_at=now + self.ttl_s,
            delay_s=None,
            execution_s=0.0,
            steps=0,
            step_bytes=0,
            streamed=0,
            charged=(),
            retries=self.retries + 1,
            crashes=0,
            error=None,
        )


def new_id(prefix: str) -> str:
    """Ids sort by the time that they were made."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(8)}"


def label(*parts: str) -> str:
    """An ASCII name for an index. Quoting keeps a slash in a name from posing as a separator."""
    return "/".join(quote(part, safe="") for part in parts)


def label_in(deployment: str, *parts: str) -> str:
    return f"@{label(deployment, *parts)}" if deployment else label(*parts)


def parts_of(name: str) -> list[str]:
    """A label's parts, without its deployment."""
    return [unquote(part) for part in name.split("/") if not part.startswith("@")]
