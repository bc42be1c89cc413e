"""Running a stored batch: count its requests, answer those that have no result yet, write the files."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import closing, suppress

from msgspec import to_builtins

from serve_app.core.errors import ForebayError, InvalidRequest, Unavailable
from serve_app.gateway.api.openai.batches.feed import Answer, Feed
from serve_app.gateway.api.openai.batches.lines import LineReader, numbered_lines
from serve_app.gateway.api.openai.batches.results import Results
from serve_app.gateway.api.openai.batches.shapes import Ending
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.attempt import Run
from serve_app.gateway.jobs.files import hold_file
from serve_app.gateway.jobs.job import MAX_CRASHES
from serve_app.gateway.jobs.store import StoreUnavailable, read_events
from serve_app.gateway.jobs.stored import Stored

logger = logging.getLogger("forebay")

_INLINE_CHARS = 64 * 2**10
_MODEL_WAIT_S = 10
_WATCH_SHARE = 1 / 12  # the pace is judged only after this part of the time that was left
_MARGIN = 0.8  # new replicas take time to start


def would_miss_window(remaining: int, done: int, *, watched_s: float, left_s: float) -> bool:
    """Whether the pace so far, `done` requests in `watched_s`, is too slow for those that remain."""
    if watched_s < (watched_s + left_s) * _WATCH_SHARE:
        return False
    return remaining * watched_s > done * left_s * _MARGIN


class _Expired(ForebayError):
    code = "batch_expired"


class _Cancelled(ForebayError):
    code = "batch_cancelled"


class _OutOfSpace(ForebayError):
    code = "batch_output_too_large"


class _GivenUp(ForebayError):
    code = "batch_failed"


class BatchHandler:
    """It notes each phase in the batch's details, so that a later run skips what is done."""

    def __init__(self, service: Service, stored: Stored, answers: Mapping[str, Answer]) -> None:
        self._service = service
        self._stored = stored
        self._answers = answers
        self._sharing: Counter[str] = Counter()

    async def __call__(self, run: Run) -> None:
        files, results = self._stored.files, Results(run)
        if "ending" not in run.job.details:
            try:
                if not results.counts.total:
                    results.counts.total = await self._count(run)
                    await run.append(in_progress_at=self._now(), request_counts=to_builtins(results.counts))
                ending = await self._answer_all(run, results)
            except InvalidRequest as refusal:
                ending = "failed"
                await run.append(errors={"data": [{"code": "invalid_file", "message": str(refusal)}]})
            else:
                await run.append(finalizing_at=self._now())
            await run.append(ending=ending)
            await run.flush()
        if results.counts.total and not results.remaining:
            await results.write_files(files, run.job.details["results_keep_s"])
        await hold_file(files, run.job.details["input_file_id"], run.job.id, 0)
        await run.append(ended_at=self._now())

    async def _lines(self, run: Run) -> AsyncIterator[tuple[int, str]]:
        files = self._stored.files
        # Whose file it is was checked when the batch was made, and it may be another deployment's.
        if (file := await files.store.get(run.job.details["input_file_id"])) is None:
            raise files.not_found()
        return numbered_lines(read_events(files.store, file), self._service.live().limits.body_bytes)

    async def _count(self, run: Run) -> int:
        count, limit = 0, self._service.settings.jobs.batch_requests
        async for _, text in await self._lines(run):
            if not count and (text.startswith("[") or text == "{"):
                raise InvalidRequest(
                    "The file is one JSON document. Write JSON Lines: each request on one line."
                )
            if (count := count + 1) > limit:
                raise InvalidRequest(
                    f"The file has more than {limit} requests. Split it, or raise jobs.batch_requests."
                )
        if not count:
            raise InvalidRequest("The file has no requests.")
        return count

    async def _answer_all(self, run: Run, results: Results) -> Ending:
        job, answered = run.job, await results.answered()
        reader = LineReader(job.endpoint, self._service.live().limits)
        feed = Feed(self._service, self._answers[job.endpoint], job, results, self._sharing)
        began = self._stored.batches.now()
        await self._steer(run, feed, results, began)
        if not (job.deployment or feed.stopped or await self._has_its_model(run)):
            raise Unavailable("The batch may be another deployment's.", _MODEL_WAIT_S)
        watching = asyncio.create_task(self._watch(run, feed, results, began))
        try:
            with closing(feed):
                async with asyncio.TaskGroup() as tasks:
                    index = 0
                    async for number, text in await self._lines(run):
                        if len(text) > _INLINE_CHARS:
                            line = await asyncio.to_thread(reader.read, number, text)
                        else:
                            line = reader.read(number, text)
                        if not answered[index]:
                            await feed.take(tasks, index, line)
                        index += 1
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            watching.cancel()
        if results.remaining:
            raise Unavailable("Some of the batch's requests wait for their model.", _MODEL_WAIT_S)
        if isinstance(feed.stopped, _GivenUp):
            await run.append(errors={"data": [{"code": _GivenUp.code, "message": str(feed.stopped)}]})
        endings: dict[type, Ending] = {_Expired: "expired", _Cancelled: "cancelled", _GivenUp: "failed"}
        return endings.get(type(feed.stopped), "completed")

    async def _has_its_model(self, run: Run) -> bool:
        """Nothing else shows whose batch it is, if it was stored with no deployment."""
        find = self._service.names.find
        if answered_by := run.job.details.get("model"):
            return find(answered_by) is not None
        reader, has_requests = LineReader(run.job.endpoint, self._service.live().limits), False
        async for number, text in await self._lines(run):
            if (body := reader.read(number, text).body) is not None:
                if not isinstance(name := body.get("model"), str) or find(name):
                    return True
                has_requests = True
        return not has_requests

    async def _watch(self, run: Run, feed: Feed, results: Results, began: float) -> None:
        while not feed.stopped:
            await asyncio.sleep(self._stored.batches.timing.poll_s)
            with suppress(StoreUnavailable):
                await self._steer(run, feed, results, began)

    async def _steer(self, run: Run, feed: Feed, results: Results, began: float) -> None:
        """Stop the batch if it must end, hurry it if it is late, and fit it to the replicas."""
        batches, files, key_name = self._stored.batches, self._stored.files, run.job.key_name
        job, (in_batches, _), (in_files, _) = await asyncio.gather(
            batches.store.get(run.job.id), batches.room.of(key_name), files.room.of(key_name)
        )
        if not results.remaining:
            return
        job, now = job or run.job, batches.now()
        left_s = job.details["expires_at"] - now
        # Results are stored twice while their files are written.
        output_bytes = min(self._service.settings.jobs.batch_output_bytes, batches.store.memory_bytes() / 8)
        # A key that may hold half of the files gets half of that on top, whatever other keys hold.
        most_bytes = files.room.ceiling_bytes(key_name) * (1 + output_bytes / files.room.max_bytes)
        if "cancelling_at" in job.details:
            feed.stop(_Cancelled("The batch was cancelled before this request had finished."))
        elif left_s <= 0:
            feed.stop(_Expired("The batch's completion window ended before this request had finished."))
        elif job.crashes >= MAX_CRASHES:
            feed.stop(_GivenUp(job.crash_message))
        elif job.step_bytes > output_bytes or in_batches.size_bytes + in_files.size_bytes > most_bytes:
            feed.stop(
                _OutOfSpace(
                    "There was no space for this request's result. Delete files and send it in a new batch, "
                    "or raise jobs.batch_output_bytes and, on Redis, its maxmemory."
                )
            )
        elif not feed.due and (
            job.details.get("due")
            or would_miss_window(results.remaining, feed.ran, watched_s=now - began, left_s=left_s)
        ):
            logger.info("Batch %s would miss its window on idle capacity, so it counts as demand.", job.id)
            feed.hurry()
            await run.append(due=True)
        feed.resize()

    def _now(self) -> int:
        return int(self._stored.batches.now())
