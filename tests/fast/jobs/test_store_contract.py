"""What both stores promise."""

import asyncio

from msgspec.structs import replace

from serve_app.gateway.jobs.job import Job, label, parts_of
from serve_app.gateway.jobs.redis_store import RedisStore
from serve_app.gateway.jobs.store import change

WAITING = label("waiting", "org/model", "alice")


async def add(store, job_id, *, max_jobs=100, max_bytes=1000, **fields):
    defaults = {"key_name": "alice", "queued_at": 1.0, "expires_at": 100.0, "input_bytes": 10}
    job = Job(
        id=job_id, endpoint="e", model="org/model", ttl_s=99, execution_timeout_s=9, **defaults | fields
    )
    return job if await store.add(job, '"鱻"'.encode(), max_jobs=max_jobs, max_bytes=max_bytes) else None


async def append(store, job_id, step):
    await change(store, job_id, lambda job: job.advanced([step]), [step])


async def test_another_connection_reads_what_was_added(store, connect):
    job = await add(store, "a")
    other = await connect()

    assert await other.get("a") == job
    assert await other.input("a") == '"鱻"'.encode()
    assert (await other.get("b"), await other.input("b"), await other.steps("b", 0, 5)) == (None, None, [])


async def test_a_stale_writer_changes_nothing(store):
    job = await add(store, "a")
    _, held = await change(store, "a", lambda job: job.held_by("first"))

    assert not await store.swap(job, replace(job.advanced([b"1"]), version=1), [b"1"])
    assert not await store.swap(job, None)
    assert await store.get("a") == held
    assert await store.steps("a", 0, 5) == []


async def test_concurrent_writers_lose_no_step(store, connect):
    await add(store, "a")
    stores = [store, await connect()]

    await asyncio.gather(*(append(stores[n % 2], "a", b"%d" % n) for n in range(12)))

    assert (await store.get("a")).steps == 12
    assert sorted(map(int, await store.steps("a", 0, 99))) == list(range(12))


async def test_steps_come_by_range_and_go_with_a_retry(store):
    await add(store, "a")
    for step in (b"0", b"1", b"2"):
        await append(store, "a", step)

    assert await store.steps("a", 1, 3) == [b"1", b"2"]
    assert await store.steps("a", 0, 0) == []

    await change(store, "a", lambda job: job.ended("FAILED", 2, 9))
    await change(store, "a", lambda job: job.retried(3))
    await append(store, "a", b"9")

    assert await store.steps("a", 0, 9) == [b"9"]


async def test_labels_follow_the_job_and_list_the_oldest_first(store):
    for job_id, queued_at in (("a", 3.0), ("b", 1.0), ("c", 2.0)):
        await add(store, job_id, queued_at=queued_at)

    assert await store.ids(WAITING) == ["b", "c", "a"]
    assert await store.ids(WAITING, 2) == ["b", "c"]

    await change(store, "b", lambda job: job.held_by("runner"))

    assert await store.count(WAITING) == 2
    assert await store.labels("held") == ["held/runner"]

    await change(store, "b", lambda job: job.ended("COMPLETED", 5, 9))

    assert await store.labels("held") == []
    assert await store.labels("waiting") == [WAITING]


async def test_any_name_fits_in_a_label(store):
    await add(store, "a", key_name="a b/鱻%2F\0")

    assert [parts_of(name) for name in await store.labels("waiting")] == [
        ["waiting", "org/model", "a b/鱻%2F\0"]
    ]


async def test_the_count_and_the_size_are_bounded(store):
    assert await add(store, "a", max_jobs=1)
    assert not await add(store, "b", max_jobs=1)

    await append(store, "a", b"12345")

    assert not await add(store, "b", max_bytes=24)
    assert await add(store, "b", max_bytes=25)


async def test_a_deleted_job_leaves_nothing_and_frees_its_room(store):
    await add(store, "a")
    await append(store, "a", b"12345")

    await change(store, "a", lambda job: None)

    assert (await store.get("a"), await store.input("a"), await store.steps("a", 0, 5)) == (None, None, [])
    assert await store.labels("waiting") == await store.labels("status") == await store.expired(1e9, 9) == []
    assert await add(store, "b", max_jobs=1, max_bytes=10)


async def test_expiry_follows_the_record(store):
    await add(store, "a")
    await add(store, "b")
    await change(store, "b", lambda job: job.ended("COMPLETED", 5, 10))

    assert await store.expired(14, 9) == []
    assert await store.expired(15, 9) == ["b"]
    assert len(await store.expired(100, 1)) == 1


async def test_a_lease_lasts_until_it_runs_out_or_is_ended(store):
    await store.renew("steady", 60)
    await store.renew("gone", 60)
    await store.renew("gone", 0)
    await store.renew("dead", 0.001)
    await asyncio.sleep(0.005)

    leased = [runner for runner in ("steady", "gone", "dead", "unknown") if await store.leased(runner)]
    assert leased == ["steady"]


async def test_a_redis_that_forbids_subscriptions_takes_no_cluster_for_stopped(redis_server):
    redis_server.client.execute_command(
        "ACL", "SETUSER", "mute", "on", ">secret", "~*", "+@all", "resetchannels"
    )
    store = await RedisStore.open(redis_server.url.replace("//", "//mute:secret@"), may_forget=False)
    leave = await store.attend("own")

    assert await store.attended("another")
    leave()
    await store.close()
