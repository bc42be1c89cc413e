"""What every kind of stored work shares: numbered events, batched writes, bounds and handing back."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from serve_app.config.jobs import JobSettings
from serve_app.core.errors import GenerationFailed, NotFound, QueueFull, Unavailable
from serve_app.gateway.jobs.sqlite_store import SqliteStore
from serve_app.gateway.jobs.stored import Stored, open_store
from tests.support.jobs import QUICK, eventually
from tests.support.local import simulated_service

BATCHING = replace(QUICK, write_events=1024)
KIB = 1024


@asynccontextmanager
async def running(store, work=None, timing=BATCHING, **jobs):
    stored = Stored()
    async with (
        simulated_service(jobs=jobs) as service,
        stored.running(store, service, {"response": work}, timing),
    ):
        yield stored


def counting(stop, then=None):
    async def work(run):
        for number in range(len([event async for event in run.stored()]), stop):
            await run.append(b"%d" % number)
            await asyncio.sleep(0)
        if then:
            await then()

    return work


async def follow(stored, job, start, into):
    async for _, events in stored.responses.follow(job.id, "alice", start):
        into += map(int, events)
    return into


async def test_a_follower_gets_each_event_once_across_gateways(connect):
    heard = []
    async with running(await connect(), counting(5, asyncio.Event().wait)) as one:
        job = await one.responses.submit(b"", key_name="alice")
        following = asyncio.create_task(follow(one, job, 0, heard))
        await eventually(lambda: asyncio.sleep(0, len(heard) == 5))
        await one.hand_back()

        with pytest.raises(Unavailable, match="closing"):
            await following
        assert (await one.responses.get(job.id, "alice")).runner is None
    async with running(await connect()) as reader, running(await connect(), counting(1100)):
        assert await follow(reader, job, len(heard), heard) == list(range(1100))


async def test_no_follower_hears_an_event_that_the_store_has_not_taken(sqlite, monkeypatch):
    heard, asked, swap = [], asyncio.Event(), SqliteStore.swap

    async def stalling(store, old, new, steps=()):
        if steps:
            asked.set()
            await asyncio.Event().wait()
        return await swap(store, old, new, steps)

    monkeypatch.setattr(SqliteStore, "swap", stalling)
    async with running(sqlite, counting(3)) as stored:
        job = await stored.responses.submit(b"", [b"0"], key_name="alice")
        await asked.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(follow(stored, job, 0, heard), 0.05)

    assert set(heard) <= {0}


async def test_the_events_of_many_runs_share_transactions(sqlite, monkeypatch):
    commits, commit = [], SqliteStore._commit
    go = asyncio.Event()

    async def work(run):
        await go.wait()
        await counting(50)(run)

    async with running(sqlite, work, replace(BATCHING, write_s=3600)) as stored:
        jobs = [await stored.responses.submit(b"", key_name="alice") for _ in range(10)]
        await eventually(lambda: asyncio.sleep(0, len(stored.responses.claims.runs) == 10))
        monkeypatch.setattr(SqliteStore, "_commit", lambda s, calls: commits.append(1) or commit(s, calls))
        go.set()

        assert [await follow(stored, job, 0, []) for job in jobs] == [list(range(50))] * 10
        assert len(commits) < 10


async def test_a_run_that_fails_keeps_what_it_had_appended(sqlite):
    async def fail():
        raise GenerationFailed("No more.")

    async with running(sqlite, counting(3, fail), replace(BATCHING, write_s=3600)) as stored:
        job = await stored.responses.submit(b"", key_name="alice")

        assert await follow(stored, job, 0, []) == [0, 1, 2]
        assert (await stored.responses.get(job.id, "alice")).error == "No more."


async def test_responses_push_out_the_oldest_of_their_own_key_and_never_a_job(store):
    async with running(store, responses_bytes=10 * KIB, max_jobs=1, max_bytes=10) as stored:
        responses = stored.responses
        job = await stored.jobs.submit(b"{}", key_name="alice")
        lasting = [await responses.keep(b"", key_name="bob"), await responses.submit(b"", key_name="alice")]
        flood = [await responses.keep(bytes(KIB), key_name="alice") for _ in range(12)]

        for kept in (*lasting, *flood[-4:]):
            assert await responses.get(kept.id, kept.key_name) == kept
        with pytest.raises(NotFound):
            await responses.get(flood[-5].id, "alice")
        assert await stored.jobs.get(job.id, "alice") == job
        assert await responses.store.usage() == {"sim-1/alice": (5, 9 * KIB), "sim-1/bob": (1, KIB)}


@pytest.mark.parametrize("background", [False, True])
async def test_results_that_outgrow_one_keys_room_take_nothing_from_a_third(sqlite, monkeypatch, background):
    async def work(run):
        await run.append(bytes(int(run.input) * KIB))

    async def respond(key_name, result_kib):
        job = await responses.submit(b"%d" % result_kib, key_name=key_name)
        await responses.wait(job.id, key_name, 60)

    monkeypatch.setenv("FOREBAY_API_KEYS", "alice:a-secret,bob:b-secret,carol:c-secret")
    async with running(sqlite, work, responses_bytes=42 * KIB) as stored:
        responses = stored.responses
        for _ in range(10):
            await responses.keep(bytes(KIB), key_name="alice")
        await respond("bob", 30)
        for _ in range(4):
            await (respond("alice", 1) if background else responses.keep(bytes(KIB), key_name="alice"))

        # Her new ones take the places of her oldest, since there is no room to grow.
        assert await responses.index.count("finished", "alice") == 10


async def test_background_results_do_not_take_a_key_ever_further_past_its_room(sqlite):
    async with running(sqlite, lambda run: run.append(bytes(3 * KIB)), responses_bytes=10 * KIB) as stored:
        for _ in range(6):
            await stored.responses.keep(b"", key_name="alice")
        for _ in range(8):
            job = await stored.responses.submit(b"", key_name="alice")
            await stored.responses.wait(job.id, "alice", 60)
            assert (await sqlite.of("response").usage())["sim-1/alice"].size_bytes <= 13 * KIB


async def test_unfinished_responses_are_never_pushed_out(sqlite):
    async with running(sqlite, responses_bytes=KIB) as stored:
        await stored.responses.submit(b"", key_name="alice")

        with pytest.raises(QueueFull, match=r"jobs\.responses_bytes"):
            await stored.responses.keep(b"", key_name="alice")


async def test_responses_leave_most_of_a_small_redis_to_jobs(redis_server):
    redis_server.client.config_set("maxmemory", "8mb")
    try:
        async with running(store := await open_store(JobSettings(store="redis"))) as stored:
            for _ in range(8):
                await stored.responses.keep(bytes(250 * KIB), key_name="alice")

            assert await stored.responses.index.count("finished", "alice") == 4
            assert await stored.jobs.submit(bytes(1024 * KIB), key_name="alice")
        await store.close()
    finally:
        redis_server.client.config_set("maxmemory", "0")
