"""What files and batches share: OpenAI's pages of a list, and its `expires_after`."""

import asyncio
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

from msgspec import Struct
from pydantic import Field

from serve_app.core.errors import InvalidRequest, QueueFull
from serve_app.gateway.api.http.fields import Body, Integer
from serve_app.gateway.jobs.job import Job
from serve_app.gateway.jobs.runner import Jobs

T = TypeVar("T")

_READ_AT_ONCE = 128


class ExpiresAfter(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: Integer = Field(gt=0)
    """At most `jobs.file_ttl_s`."""


class Page(Struct, Generic[T]):
    object: Literal["list"]
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool


def keep_s(expiry: ExpiresAfter | None, jobs: Jobs, param: str) -> float:
    longest_s = jobs.retention.keep_s
    if expiry and expiry.seconds > longest_s:
        raise InvalidRequest(
            f"'{param}' asks for {expiry.seconds} s, and files are kept for {longest_s:.0f} s at most. "
            "Ask for less, or raise jobs.file_ttl_s.",
            param,
        )
    return expiry.seconds if expiry else longest_s


async def check_count(jobs: Jobs, index: str, key_name: str, limit: int, what: str, setting: str) -> None:
    if (count := await jobs.index.count(index, key_name)) >= limit:
        refusal = QueueFull(
            f"This key has {count} {what}, and the limit is {limit}. Try again when it has fewer, or raise "
            f"jobs.{setting}.",
            retry_after_s=60,
        )
        refusal.should_retry = index == "unfinished"  # what is stored stays for days, unless it is deleted
        raise refusal


async def page_of(
    jobs: Jobs,
    key_name: str,
    shown: Callable[[Job], T | None],
    *,
    after: str | None,
    limit: int,
    newest_first: bool = True,
) -> Page[T]:
    """Ids rise with time, so a page can follow one that has since been deleted."""
    ids = sorted(await jobs.index.listed(key_name), reverse=newest_first)
    if after:
        ids = [one for one in ids if (one < after if newest_first else one > after)]
    found: list[tuple[str, T]] = []
    for start in range(0, len(ids), _READ_AT_ONCE):
        for job in await asyncio.gather(*map(jobs.store.get, ids[start : start + _READ_AT_ONCE])):
            if job and job.expires_at > jobs.now() and (item := shown(job)) is not None:
                found.append((job.id, item))
        if len(found) > limit:
            break
    has_more, found = len(found) > limit, found[:limit]
    first_id, last_id = (found[0][0], found[-1][0]) if found else (None, None)
    return Page("list", [item for _, item in found], first_id, last_id, has_more)
