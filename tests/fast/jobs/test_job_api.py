"""The routes under /v2/{endpoint}."""

import asyncio
from dataclasses import replace

import httpx
import pytest

from serve_app.gateway.api.app import create_app
from serve_app.gateway.api.stored import open_stored
from serve_app.gateway.jobs.stored import Stored
from tests.support.jobs import QUICK, eventually, job_api, job_input, text_of
from tests.support.local import serve_http, simulated_service, until

ONE_SLOT = {"slots": 1, "context_tokens": 100_000}
ENDLESS = job_input(90_000)


async def test_a_job_runs_and_reports_its_times_and_output(api):
    receipt = (await api.post("run", input=job_input())).json()
    report = await api.until(receipt["id"], "COMPLETED")

    assert receipt == {"id": report["id"], "status": "IN_QUEUE"}
    assert set(report) == {"id", "status", "delayTime", "executionTime", "output"}
    assert report["output"] == (await api.runsync(job_input()))["output"]
    assert (await api.post(f"status/{receipt['id']}")).json() == report


async def test_stream_hands_out_each_yield_once_and_leaves_the_output(api):
    job_id = await api.run(job_input(batch_size=3))
    report = await api.until(job_id, "COMPLETED")

    takes = await asyncio.gather(*(api.take(job_id) for _ in range(4)))

    assert sorted(takes, key=len) == [[], [], [], report["output"]]
    assert (await api.post(f"stream/{job_id}")).json() == {"status": "COMPLETED", "stream": []}
    assert await api.until(job_id, "COMPLETED") == report


async def test_an_empty_input_fails_once_and_the_next_job_runs(api):
    failed = await api.runsync({})

    assert (failed["status"], failed["error"]) == ("FAILED", "Must specify prompt or messages")
    assert (await api.runsync(job_input()))["status"] == "COMPLETED"
    assert (await api.post(f"retry/{failed['id']}")).json() == {"id": failed["id"], "status": "IN_QUEUE"}
    await api.until(failed["id"], "FAILED")
    assert (await api.get("health")).json()["jobs"] == {
        "completed": 1,
        "failed": 1,
        "inProgress": 0,
        "inQueue": 0,
        "retried": 1,
    }


async def test_a_bad_submission_is_refused_by_name(api):
    for extra, name in [
        ({"input": None}, "'input'"),
        ({"webhook": "http://127.0.0.1:9/"}, "'webhook'"),
        ({"s3Config": {"bucketName": "b"}}, "'s3Config'"),
        ({"policy": {"ttl": -1}}, "'policy.ttl'"),
        ({"policy": {"executionTimeout": 1e300}}, "'policy.executionTimeout'"),
        ({"policy": {"lowPriority": True}}, "'policy.lowPriority'"),
    ]:
        reply = await api.post("run", **{"input": job_input(), **extra})

        assert (reply.status_code, name in reply.json()["error"]) == (400, True), reply.text

    harmless = {"webhook": None, "policy": {"ttl": "60000", "lowPriority": False}}
    assert (await api.runsync(job_input(), **harmless))["status"] == "COMPLETED"


async def test_a_finished_job_is_neither_cancelled_nor_retried(api):
    job_id = (await api.runsync(job_input()))["id"]

    assert (await api.post(f"cancel/{job_id}")).json()["status"] == "COMPLETED"
    assert (await api.post(f"retry/{job_id}")).status_code == 400


async def test_purge_removes_waiting_jobs_and_cancel_frees_the_slot(sqlite):
    async with job_api(sqlite, model=ONE_SLOT) as api:
        running = await api.run(ENDLESS)
        await api.until(running, "IN_PROGRESS")
        waiting = (await api.post("runsync?wait=1", input=ENDLESS)).json()
        elsewhere = await api.at("other").run(job_input())
        health = (await api.get("health")).json()

        assert waiting["status"] == "IN_QUEUE"
        assert (health["jobs"]["inProgress"], health["jobs"]["inQueue"]) == (1, 1)
        assert health["workers"] == {"idle": 0, "running": 1}
        assert (await api.post("purge-queue")).json() == {"removed": 1, "status": "completed"}
        assert (await api.get(f"status/{waiting['id']}")).status_code == 404
        assert (await api.post(f"cancel/{running}")).json() == {"id": running, "status": "CANCELLED"}
        await api.until(elsewhere, "COMPLETED")
        await until(lambda: api.load() == (0, 0))


async def test_a_job_times_out_by_its_running_time_and_retries_from_the_start(sqlite):
    async with job_api(sqlite, model=ONE_SLOT) as api:
        slow = await api.run(job_input(90_000, batch_size=1), policy={"executionTimeout": 40})
        report = await api.until(slow, "TIMED_OUT")
        first = await api.take(slow)
        await api.post(f"retry/{slow}")
        await api.until(slow, "TIMED_OUT")

        assert "executionTimeout" in report["error"]
        assert "output" not in report
        shorter, longer = sorted([text_of(first), text_of(await api.take(slow))], key=len)
        assert longer.startswith(shorter)


async def test_the_endpoint_or_the_input_selects_a_model(sqlite):
    short = {"model": "org/short", "simulated": {"reply_tokens": 2}}
    async with job_api(sqlite, more_models=[short]) as api:
        default = text_of((await api.runsync(job_input()))["output"])
        by_endpoint = text_of((await api.at("org/short").runsync(job_input()))["output"])
        by_input = text_of((await api.runsync({**job_input(), "model": "org/short"}))["output"])

    assert by_endpoint == by_input != default


async def test_a_job_is_visible_only_to_its_key(store, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "alice:a-secret,bob:b-secret")
    async with job_api(store, model=ONE_SLOT) as api:
        alice, bob = api.at(key="Bearer a-secret"), api.at(key="b-secret")
        running = await alice.run(ENDLESS)
        await alice.until(running, "IN_PROGRESS")
        waiting = await alice.run(ENDLESS)

        for action in ("status", "stream", "cancel", "retry"):
            theirs, unknown = await bob.post(f"{action}/{running}"), await bob.post(f"{action}/unknown")
            assert (theirs.status_code, theirs.json()) == (404, unknown.json())
        assert (await bob.post("purge-queue")).json()["removed"] == 0
        assert not any((await bob.get("health")).json()["jobs"].values())
        assert (await api.get(f"status/{running}")).status_code == 401
        await alice.until(running, "IN_PROGRESS")
        await alice.until(waiting, "IN_QUEUE")


async def test_a_full_store_refuses_until_jobs_expire(store):
    now = 1000.0
    timing = replace(QUICK, clock=lambda: now)
    async with job_api(store, timing, model=ONE_SLOT, jobs={"max_jobs": 2, "max_bytes": 2000}) as api:
        done = (await api.runsync(job_input()))["id"]
        endless = await api.run(ENDLESS, policy={"ttl": 3_600_000})
        refusal = await api.post("run", input=job_input())

        assert (refusal.status_code, "retry-after" in refusal.headers) == (429, True)
        assert "jobs.max_jobs" in refusal.json()["error"]
        assert (await api.post("run", input=job_input(prompt="a" * 2000))).status_code == 400

        now += 1799
        assert (await api.get(f"status/{done}")).status_code == 200
        now += 1
        assert (await api.get(f"status/{done}")).status_code == 404
        await api.until(endless, "IN_PROGRESS")
        now += 1800
        assert (await api.get(f"status/{endless}")).status_code == 404
        await until(lambda: api.load() == (0, 0))
        assert await store.usage() == {}


async def test_a_runsync_client_that_leaves_cancels_its_job(tmp_path):
    async with (
        simulated_service(ONE_SLOT, jobs={"path": str(tmp_path / "jobs.db")}) as service,
        open_stored(service) as stored,
        serve_http(create_app(service, stored)) as url,
        httpx.AsyncClient(base_url=url, verify=False) as http,
    ):
        waiting = asyncio.create_task(http.post("/v2/e/runsync", json={"input": ENDLESS}))
        await eventually(lambda: stored.jobs.index.count("status", "anonymous", "e", "IN_PROGRESS"))
        waiting.cancel()

        await until(lambda: service.backend.status().models[0].running == 0)
        assert await stored.jobs.index.count("status", "anonymous", "e", "CANCELLED") == 1
        assert (await http.post("/v2/e/runsync?wait=soon", json={"input": {}})).status_code == 400


@pytest.mark.filterwarnings("error::UserWarning")
async def test_without_a_store_every_route_says_why():
    async with simulated_service() as service:
        app = create_app(service, Stored("The gateways share no store."))
        routes = {path: item for path, item in app.openapi()["paths"].items() if path.startswith("/v2/{")}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as http:
            replies = [
                await http.request(method, path.format(endpoint="e", job_id="1"))
                for path, methods in routes.items()
                for method in methods
            ]

    assert len(replies) == 10
    assert {(reply.status_code, reply.json()["error"]) for reply in replies} == {
        (503, "The job API is off. The gateways share no store.")
    }


async def test_health_does_not_tell_a_hidden_model_from_an_unknown_endpoint(sqlite, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "alice:a-secret")
    live, hidden = {"shares": {"alice": {"models": ["sim"]}}}, [{"model": "hidden"}]
    async with job_api(sqlite, live=live, more_models=hidden) as api:
        replies = [await api.at(name, "a-secret").get("health") for name in ("hidden", "unknown")]

    assert [reply.json()["workers"] for reply in replies] == [{"idle": 1, "running": 0}] * 2
