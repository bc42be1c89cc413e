"""Whose stored work it is: a key's room, a revoked key's work, and each deployment's own part."""

import asyncio
from dataclasses import replace

import pytest

from serve_app.gateway.frontend import keys
from serve_app.gateway.jobs.deployment import Listing, Site, is_same_deployment
from serve_app.gateway.jobs.job import MAX_CRASHES, Job
from serve_app.gateway.jobs.room import room_for
from serve_app.gateway.jobs.store import change
from tests.support.jobs import batch_line, eventually, job_input, stored_api
from tests.support.local import until
from tests.support.stored_work import INSTANT, STEADY, Valve, endings, one_of_each

TWO_KEYS = "alice:a-secret,bob:b-secret"


async def accepted(send):
    """How many calls pass before the first 429."""
    for count in range(100):
        if (reply := await send()).status_code == 429:
            return count
        reply.raise_for_status()
    raise AssertionError("Nothing was refused.")


@pytest.mark.parametrize(
    ("held", "listed", "room"),
    [({}, "", 1200), ({}, "a", 1200), ({}, "ab", 600), ({}, "abcd", 600), ({"b": 500}, "abcd", 300),
     ({"b": 1200}, "ab", 600), ({"gone": 100}, "a", 1100)],
)  # fmt: skip
def test_a_key_has_all_the_room_that_others_neither_hold_nor_have_reserved(held, listed, room):
    assert room_for("a", 1200, held, listed) == room


@pytest.mark.parametrize("bound", [{"max_jobs": 4}, {"max_bytes": 450}, {"files_bytes": 14_000}], ids=str)
async def test_a_key_that_fills_the_store_leaves_another_its_room(store, monkeypatch, bound):
    def send():
        return api.upload(bytes(2000)) if "files_bytes" in bound else api.jobs.post("run", input=job_input())

    monkeypatch.setenv("FOREBAY_API_KEYS", TWO_KEYS)
    async with stored_api(store, STEADY, key="a-secret", jobs=bound) as api:
        Valve(api)
        assert await accepted(send) == 2
        api.use("b-secret")
        assert await accepted(send) == 2


async def test_racing_calls_do_not_pass_a_lone_keys_room(store):
    async with stored_api(store, STEADY, jobs={"max_jobs": 4}) as api:
        replies = await asyncio.gather(*(api.jobs.post("run", input=job_input(1)) for _ in range(9)))

    assert sorted(reply.status_code for reply in replies) == [200] * 4 + [429] * 5


async def test_background_responses_push_out_nothing_of_another_keys(store, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", TWO_KEYS)
    async with stored_api(
        store, STEADY, key="b-secret", model=INSTANT, jobs={"responses_bytes": 20_000}
    ) as api:
        kept = (await api.respond()).json()["id"]
        valve = Valve(api)
        api.use("a-secret")
        assert await accepted(lambda: api.respond(background=True))
        api.use("b-secret")
        valve.open.set()

        assert (await api.respond()).json()["store"]
        assert (await api.http.get(f"/v1/responses/{kept}")).is_success


async def test_one_keys_results_do_not_stop_another_keys_batch(store, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", TWO_KEYS)
    bounds = {"files_bytes": 20_000, "batch_output_bytes": 5000}
    async with stored_api(store, STEADY, key="a-secret", model=INSTANT, jobs=bounds) as api:
        await api.finish(await api.start([batch_line("wide", 1, n=100, logprobs=5)]))
        assert (await api.stored.files.room.of("alice"))[0].size_bytes > 25_000
        assert (await api.upload(b"more")).status_code == 429
        api.use("b-secret")

        _, output, errors = await api.finish(await api.start([batch_line("a", 1)]))
        assert (len(output), errors) == (1, [])


async def test_with_three_keys_one_keys_results_do_not_stop_an_accepted_batch(sqlite, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", f"{TWO_KEYS},carol:c-secret")
    bounds = {"files_bytes": 40_000, "batch_output_bytes": 5000}
    async with stored_api(sqlite, STEADY, key="a-secret", model=INSTANT, jobs=bounds) as api:
        (await api.upload(bytes(14_000))).raise_for_status()
        valve = Valve(api)
        batch = await api.start([batch_line("a", 1)])
        await until(lambda: valve.waiting)
        await api.stored.files.store.add(
            Job(id="big", key_name="bob", input_bytes=30_000, ttl_s=1, queued_at=0, expires_at=2**40),
            b"",
            max_jobs=1,
            max_bytes=30_000,
        )
        await asyncio.sleep(5 * STEADY.poll_s)
        valve.open.set()

        _, output, errors = await api.finish(batch)
        assert (len(output), errors) == (1, [])


async def test_jobs_whose_results_have_outgrown_the_room_wait_for_them_to_expire(sqlite):
    now, live = 1000.0, {"limits": {"queue_requests": 2}}
    timing = replace(STEADY, clock=lambda: now)
    async with stored_api(sqlite, timing, model=INSTANT, live=live, jobs={"max_bytes": 300}) as api:
        valve = Valve(api)
        first, second = [await api.jobs.run(job_input(80, ignore_eos=True)) for _ in range(2)]
        valve.open.set()
        await api.jobs.until(first, "COMPLETED")
        await asyncio.sleep(5 * timing.poll_s)

        assert (await sqlite.get(second)).version == 0
        now += 1800
        await api.jobs.until(second, "COMPLETED")


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "REREAD_S", 0)
    monkeypatch.setattr(keys, "REVOKED_AFTER_S", 0)
    monkeypatch.setenv("FOREBAY_API_KEYS_FILE", str(path := tmp_path / "keys"))
    path.write_text("operator:o-secret\nalice:a-secret\n")
    return path


async def test_work_stops_with_its_key_whether_it_runs_or_waits(store, keys_file):
    listed = keys_file.read_text()
    async with stored_api(store, STEADY, key="a-secret", live={"limits": {"queue_requests": 4}}) as api:
        valve = Valve(api)
        rounds = [await one_of_each(api) for _ in range(3)]
        keys_file.write_text("operator:o-secret\n")
        api.use("o-secret")

        async def all_stopped():
            return not (await api.http.get("/work")).json()["data"]

        await eventually(all_stopped)
        await until(lambda: not valve.waiting)
        keys_file.write_text(listed)
        api.use("a-secret")
        assert [await endings(api, *ids) for ids in rounds] == [["cancelled"] * 3] * 3


@pytest.mark.parametrize("slip", ["gone", "empty"])
async def test_a_keys_file_that_cannot_be_read_for_a_while_loses_no_work(sqlite, keys_file, slip):
    listed = keys_file.read_text()
    async with stored_api(sqlite, replace(STEADY, lease_s=0.05), key="a-secret", model=INSTANT) as api:
        valve = Valve(api)
        ids = await one_of_each(api)
        await until(lambda: valve.waiting == 3)
        keys_file.unlink() if slip == "gone" else keys_file.write_text("")
        await until(lambda: not valve.waiting)
        keys_file.write_text(listed)
        valve.open.set()

        assert await endings(api, *ids) == ["completed", "incomplete", "completed"]


async def test_only_an_operator_sees_and_cancels_other_keys_work(store, keys_file):
    async with stored_api(store, STEADY, key="a-secret") as api:
        Valve(api)
        ids = await one_of_each(api)
        refusals = [await api.http.get("/work"), await api.http.post(f"/work/{ids[0]}/cancel")]
        api.use("o-secret")
        listed = (await api.http.get("/work")).json()["data"]

        assert [reply.status_code for reply in refusals] == [403, 403]
        assert {item["id"]: item["key_name"] for item in listed} == dict.fromkeys(ids, "alice")
        assert (await api.http.get("/work?key_name=operator")).json()["data"] == []
        assert (await api.http.get("/work?limit=2")).json()["has_more"]
        assert (await api.http.post("/work/unknown/cancel")).status_code == 404
        for one in ids:
            await api.http.post(f"/work/{one}/cancel")
        api.use("a-secret")
        assert await endings(api, *ids) == ["cancelled"] * 3


async def test_another_server_leaves_a_deployments_work_to_its_next_start(connect):
    async with stored_api(await connect(), STEADY, Site("app", "first", ":8000")) as api:
        Valve(api)
        job, response, batch = ids = await one_of_each(api)
    # It has the same port, and even answers to the same name.
    other = {"model": "other", "aliases": ["sim"], **INSTANT}
    async with stored_api(await connect(), STEADY, Site("app", "second", ":8000"), model=other) as api:
        await endings(api, *await one_of_each(api))
        paths = f"/v2/e/status/{job}", f"/v1/responses/{response}", f"/v1/batches/{batch}"

        assert [(await api.http.get(path)).status_code for path in paths] == [404] * 3
        assert len((await api.http.get("/v1/batches")).json()["data"]) == 1
        assert (await api.jobs.post("purge-queue")).json()["removed"] == 0
        assert (await api.http.get("/work")).json()["data"] == []
        # It comes back on another port, with a new default model.
        grown = {"model": {"model": "added"}, "more_models": [{"model": "sim", **INSTANT}]}
        async with stored_api(await connect(), STEADY, Site("app", "third", ":8001"), **grown) as api:
            assert await endings(api, *ids) == ["completed", "incomplete", "completed"]
            assert (await api.finish(batch))[0]["model"] == "sim"


async def test_two_servers_of_one_model_on_a_file_are_two_deployments_unless_named_as_one(sqlite):
    def server(cluster, port, **jobs):
        return stored_api(sqlite, STEADY, Site("app", cluster, port), jobs=jobs)

    async def files(api):
        return [file["id"] for file in (await api.http.get("/v1/files")).json()["data"]]

    async with server("a", ":1") as one:
        first = (await one.upload(b"1")).json()["id"]
        async with server("b", ":2") as two, server("a", ":1") as sibling:
            second = (await two.upload(b"2")).json()["id"]
            assert await files(sibling) == [first]
    async with (
        server("c", ":1") as one,
        server("d", ":2") as two,
        server("e", ":3", deployment="sim-2") as heir,
    ):
        assert [await files(api) for api in (one, two, heir)] == [[first], [second], [second]]


def listing(cluster="old", address=":1", models="a", key_names="k", application="app"):
    return Listing(
        application=application,
        cluster=cluster,
        address=address,
        models=frozenset((name.lower(), name) for name in models),
        key_names=frozenset(key_names),
    )


@pytest.mark.parametrize(
    ("now", "running", "same"),
    [
        pytest.param(listing(models="b"), True, True, id="a rollout of another model"),
        pytest.param(listing("new", models="ab"), None, True, id="an upgrade to a new cluster"),
        pytest.param(listing("new", models="A"), False, True, id="a restart with other weights"),
        pytest.param(listing("new", "::1", key_names="x"), False, True, id="a restart on another host"),
        pytest.param(listing("new", models="b"), False, False, id="a restart with another model"),
        pytest.param(listing("new", ":2", key_names=""), False, True, id="keys that cannot be read"),
        pytest.param(listing("new", ":2", key_names="kx"), False, True, id="another port and one more key"),
        pytest.param(listing("new", ":2", key_names="kx"), None, False, id="the same, if the first may run"),
        pytest.param(listing("new", models="A"), None, False, id="another machine's weights"),
        pytest.param(listing("new", key_names="x"), None, False, id="another machine's keys"),
        pytest.param(listing("new"), True, False, id="a second container"),
        pytest.param(listing("new", ":2", key_names="x"), False, False, id="another port and keys"),
        pytest.param(listing("new", application="other"), None, False, id="another application"),
    ],
)
def test_what_makes_a_deployment_the_same(now, running, same):
    assert is_same_deployment(listing(), now, running=running) == same


async def test_a_batchs_lines_wait_for_a_model_that_a_rollout_has_taken_away(sqlite):
    site, both = Site("app", "one"), {"model": INSTANT, "more_models": [{"model": "second"}]}
    async with stored_api(sqlite, STEADY, site, **both) as api:
        Valve(api)
        batch = await api.start([batch_line(name, 1, model=name) for name in ("second", "sim", "typo")])
    async with stored_api(sqlite, STEADY, site, model=INSTANT) as api:
        counts = {"total": 3, "completed": 1, "failed": 1}
        await api.until(batch, lambda batch: batch["request_counts"] == counts)
    async with stored_api(sqlite, STEADY, site, **both) as api:
        _, output, errors = await api.finish(batch)

    assert [line["custom_id"] for line in output + errors] == ["sim", "second", "typo"]


async def kill_gateway_of(jobs, job_id):
    """What a dead gateway leaves: work that is held under no lease."""

    async def running():
        return (run := jobs.claims.runs.get(job_id)) and (await jobs.store.get(job_id)).runner and run

    run = await eventually(running)
    await change(jobs.store, job_id, lambda job: job.held_by("dead"))
    jobs.claims.drop(job_id)
    await until(lambda: jobs.claims.runs.get(job_id) is not run)


async def test_work_that_keeps_killing_its_gateway_is_given_up(store):
    async with stored_api(store, STEADY) as api:
        Valve(api)
        stored = api.stored
        for jobs, job_id in zip(
            (stored.jobs, stored.responses, stored.batches), ids := await one_of_each(api), strict=True
        ):
            for _ in range(MAX_CRASHES):
                await kill_gateway_of(jobs, job_id)

        assert await endings(api, *ids) == ["failed"] * 3
        assert "gateways in a row died" in (await api.jobs.until(ids[0], "FAILED"))["error"]
        assert (await api.finish(ids[2]))[2][0]["error"]["code"] == "batch_failed"


async def test_last_tries_run_one_at_a_time_and_hand_backs_do_not_count(sqlite):
    async with stored_api(sqlite, STEADY) as api:
        Valve(api)
        ids = await one_of_each(api)
    for kind, one in zip(("job", "response", "batch"), ids, strict=True):
        for _ in range(MAX_CRASHES - 1):
            await change(sqlite.of(kind), one, lambda job: job.crashed(0, 0))
    for last in (False, False, True):
        async with stored_api(sqlite, STEADY, model=INSTANT) as api:
            valve = Valve(api)
            await until(lambda valve=valve: valve.waiting)
            await asyncio.sleep(3 * STEADY.poll_s)
            assert valve.waiting == 1
            if last:
                valve.open.set()
                assert await endings(api, *ids) == ["completed", "incomplete", "completed"]
