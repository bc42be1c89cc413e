"""Jobs outlive gateways, refusals and failures of the store."""

import asyncio
import time
from collections import Counter
from dataclasses import replace

import pytest

from serve_app.config.jobs import JobSettings
from serve_app.core.events import one_by_one
from serve_app.gateway.api.openai import completions
from serve_app.gateway.api.openai.files import routes as files
from serve_app.gateway.api.runpod import routes as runpod
from serve_app.gateway.jobs.store import StoreUnavailable
from serve_app.gateway.jobs.stored import open_store
from tests.support.jobs import QUICK, JobClient, eventually, gateway, job_api, job_input, outcome
from tests.support.local import until
from tests.support.metrics import own_sample
from tests.support.redis_server import RedisServer

STREAM = job_input(60, batch_size=2)
HURRIED = replace(QUICK, clock=lambda: time.monotonic() * 25)  # shortens the pause after a refusal
ONE_SLOT = {"slots": 1, "context_tokens": 100_000}


class Wire:
    """The way to a real store. It counts calls, and can hold them up or lose a reply."""

    def __init__(self, store):
        self._store = store
        self.memory_bytes, self.tables = store.memory_bytes, store.tables
        self.calls = Counter()
        self.open = asyncio.Event()
        self.open.set()
        self.freeze_at_step = self.lose_reply_at_step = self.refuse_step = None

    def of(self, kind):
        return self if kind == "job" else self._store.of(kind)

    def __getattr__(self, name):
        async def call(*args, **options):
            self.calls[name] += 1
            # One write can carry several steps.
            steps = range(args[0].steps + 1, args[1].steps + 1) if name == "swap" and args[2] else ()
            if self.refuse_step in steps:
                self.calls["refused"] += 1
                raise StoreUnavailable("The store is away.", retry_after_s=0)
            if self.freeze_at_step in steps:
                self.freeze_at_step = None
                self.open.clear()
            await self.open.wait()
            result = await getattr(self._store, name)(*args, **options)
            if self.lose_reply_at_step in steps:
                self.calls["lost"] += 1
                raise StoreUnavailable("The reply was lost.", retry_after_s=0)
            return result

        return call


def token_by_token(api):
    """Tokens that come in one turn of the loop merge into one step, so the store would see few steps."""
    run = api.service.backend.run

    def split(request, ticket, take):
        return run(request, ticket, lambda event: any(map(take, one_by_one(event))))

    api.service.backend.run = split


async def undisturbed(api):
    return outcome((await api.runsync(job_input(60)))["output"])


async def test_a_restart_finishes_a_stream_with_no_yield_repeated(connect):
    wire = Wire(await connect())
    wire.freeze_at_step = 4
    async with job_api(wire) as api:
        token_by_token(api)
        job_id = await api.run(STREAM)
        await until(lambda: not wire.open.is_set())
        wire.open.set()
        taken = await api.take(job_id)

    async with job_api(await connect()) as api:
        report = await api.until(job_id, "COMPLETED")
        generated = own_sample(api.service.recorder, "forebay_generated_tokens_total", {"model": "sim"})

        assert taken + await api.take(job_id) == report["output"]
        assert outcome(report["output"]) == await undisturbed(api)
        assert (generated or 0) <= 60 - 2 * len(taken)


async def test_another_gateway_takes_over_from_a_frozen_one_which_then_writes_nothing(connect):
    wire = Wire(await connect())
    wire.freeze_at_step = 4
    async with job_api(wire, replace(QUICK, lease_s=0.05)) as frozen:
        token_by_token(frozen)
        job_id = await frozen.run(STREAM)
        await until(lambda: not wire.open.is_set())
        async with job_api(await connect()) as api:
            taken = await api.take(job_id)
            taken += await eventually(lambda: api.take(job_id))
            wire.open.set()
            report = await api.until(job_id, "COMPLETED")

            assert taken + await api.take(job_id) == report["output"]
            assert outcome(report["output"]) == await undisturbed(api)
            await until(lambda: frozen.load() == (0, 0))


async def test_a_write_whose_reply_was_lost_is_not_repeated(sqlite):
    wire = Wire(sqlite)
    wire.lose_reply_at_step = 3
    async with job_api(wire) as api:
        token_by_token(api)
        disturbed = await api.runsync(STREAM)
        wire.lose_reply_at_step = None

        assert wire.calls["lost"] == 1
        assert outcome(disturbed["output"]) == await undisturbed(api)


async def test_two_gateways_run_each_job_once(connect):
    async with job_api(await connect()) as one, job_api(await connect()) as two:
        reports = await asyncio.gather(*(api.runsync(job_input()) for api in (one, two) for _ in range(6)))
        recorders = [api.service.recorder for api in (one, two)]

    assert [len(report["output"]) for report in reports] == [1] * 12
    name, labels = "forebay_generated_tokens_total", {"model": "sim"}
    assert sum(own_sample(each, name, labels) or 0 for each in recorders) == 12 * 8


async def test_a_cancel_at_one_gateway_frees_the_slot_at_another(connect):
    async with job_api(await connect(), model=ONE_SLOT) as one:
        job_id = await one.run(job_input(90_000))
        await one.until(job_id, "IN_PROGRESS")
        async with job_api(await connect()) as two:
            await two.post(f"cancel/{job_id}")

        assert await until(lambda: one.load() == (0, 0))


async def test_a_job_waits_for_a_server_that_has_its_model(sqlite):
    one = {"deployment": "one"}
    async with job_api(sqlite, model={**ONE_SLOT, "name": "a"}, jobs=one) as api:
        await api.until(await api.run(job_input(90_000)), "IN_PROGRESS")
        job_id = await api.run(job_input())
    async with job_api(sqlite, model={"name": "b"}, jobs=one) as other:
        await other.runsync(job_input())

        assert (await other.get(f"status/{job_id}")).json()["status"] == "IN_QUEUE"


async def test_the_backlog_fills_half_the_queue_and_holds_up_no_other_key(sqlite, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "alice:a-secret,bob:b-secret")
    async with job_api(sqlite, model=ONE_SLOT, live={"limits": {"queue_requests": 16}}) as api:
        for _ in range(12):
            await api.at(key="a-secret").run(job_input(90_000))
        await until(lambda: api.load() == (7, 1))

        await api.at(key="b-secret").run(job_input())

        assert await until(lambda: api.load() == (8, 1))


async def test_a_job_that_the_queue_turns_away_waits(sqlite):
    async with job_api(sqlite, HURRIED, model=ONE_SLOT, live={"limits": {"queue_wait_s": 0.01}}) as api:
        blocker = await api.run(job_input(90_000))
        await api.until(blocker, "IN_PROGRESS")
        job_id = await api.run(job_input())

        async def handed_back():
            job = await sqlite.get(job_id)
            return job.version > 0 and job.runner is None

        await eventually(handed_back)
        await api.post(f"cancel/{blocker}")

        assert await api.until(job_id, "COMPLETED")


async def test_a_key_with_a_limit_has_its_jobs_run_in_turn(sqlite):
    async with job_api(sqlite, live={"shares": {"anonymous": {"max_concurrent_requests": 1}}}) as api:
        reports = await asyncio.gather(*(api.runsync(job_input()) for _ in range(4)))

    assert [report["status"] for report in reports] == ["COMPLETED"] * 4


async def test_an_idle_gateway_only_reads(sqlite):
    wire = Wire(sqlite)
    async with job_api(wire):
        await until(lambda: wire.calls["expired"] >= 2)
        wire.calls.clear()
        await until(lambda: wire.calls["expired"] >= 3)

        assert set(wire.calls) == {"labels", "expired"}


async def test_jobs_outlast_a_restart_of_redis(tmp_path, monkeypatch):
    with RedisServer(tmp_path) as server:
        monkeypatch.setenv("FOREBAY_REDIS_URL", server.url)
        store = await open_store(JobSettings(store="redis"))
        async with job_api(store, HURRIED) as api:
            job_id = await api.run(STREAM)
            taken = await eventually(lambda: api.take(job_id))
            server.kill()
            refusal = await api.post("run", input=STREAM)
            server.start()
            await api.until(job_id, "COMPLETED")

            assert (refusal.status_code, "retry-after" in refusal.headers) == (503, True)
            assert outcome(taken + await api.take(job_id)) == await undisturbed(api)
        await store.close()


async def test_yields_that_the_store_failed_to_read_are_handed_out_later(sqlite, monkeypatch):
    async def fail(*_):
        raise StoreUnavailable("Down.")

    async with job_api(sqlite) as api:
        job_id = await api.run(STREAM)
        report = await api.until(job_id, "COMPLETED")
        with monkeypatch.context() as outage:
            outage.setattr(type(sqlite), "steps", fail)
            assert (await api.get(f"stream/{job_id}")).status_code == 503
        assert await api.take(job_id) == report["output"]


async def test_a_gateway_starts_while_redis_is_down_and_uses_it_once_it_is_back(tmp_path, monkeypatch):
    server = RedisServer(tmp_path)
    monkeypatch.setenv("FOREBAY_REDIS_URL", server.url)
    store = await open_store(JobSettings(store="redis"))
    async with gateway([completions, runpod, files], store) as (service, _, http):
        api = JobClient(service, http)
        refusals = [await api.post("run", input=job_input()), await http.get("/v1/files")]

        assert [(reply.status_code, "retry-after" in reply.headers) for reply in refusals] == [
            (503, True)
        ] * 2
        assert (await http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})).status_code == 200
        with server:
            assert (await api.runsync(job_input()))["status"] == "COMPLETED"
    await store.close()


@pytest.mark.parametrize("change", [{"chat_template": "{{ messages[0].content }}?"}, {"context_tokens": 50}])
async def test_a_resumed_job_continues_its_own_prompt_whatever_the_settings_now_make_of_it(sqlite, change):
    chat, wire = {**STREAM, "apply_chat_template": True}, Wire(sqlite)
    async with job_api(wire, model={"simulated": {"step_ms": 0}}) as api:
        [(text, usage)] = outcome((await api.runsync({**chat, "stream": False}))["output"]).values()
        token_by_token(api)
        wire.refuse_step = 3
        job_id = await api.run(chat)
        await until(lambda: wire.calls["refused"])

    async with job_api(sqlite, model=change) as api:
        [(resumed, counts)] = outcome((await api.until(job_id, "COMPLETED"))["output"]).values()

    assert text.startswith(resumed)
    assert counts == {**usage, "output": min(60, change.get("context_tokens", 999) - usage["input"])}


async def test_a_closing_gateway_hands_its_jobs_back_and_answers_runsync_at_once(sqlite):
    async with gateway([runpod], sqlite, model=ONE_SLOT) as (service, stored, http):
        api = JobClient(service, http)
        waiting = asyncio.create_task(api.runsync(job_input(90_000, batch_size=1)))
        await eventually(lambda: stored.jobs.index.count("status", "anonymous", "any", "IN_PROGRESS"))

        await stored.hand_back()

        assert (await waiting)["status"] == "IN_PROGRESS"
        assert await until(lambda: api.load() == (0, 0))
        assert await stored.jobs.index.count("waiting", "sim", "anonymous") == 1


async def test_a_key_cannot_store_a_job_for_a_model_that_it_may_not_use(sqlite):
    options = {"more_models": [{"model": "other"}], "live": {"shares": {"anonymous": {"models": ["other"]}}}}
    async with job_api(sqlite, **options) as api:
        assert (await api.at("sim").post("run", input=job_input())).status_code == 404
        assert (await api.at("other").runsync(job_input()))["status"] == "COMPLETED"
