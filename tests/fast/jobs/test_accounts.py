"""The ledger and budgets, through the HTTP API of gateways that share a store."""

import asyncio
import csv
import io
import time

import pytest

from serve_app.config.file import parse_live
from serve_app.config.settings import Settings
from serve_app.core.engine import Engine
from serve_app.core.errors import ConfigError
from serve_app.core.gpus import Footprint, Grant
from serve_app.gateway.accounts import block, ledger
from serve_app.gateway.accounts.periods import DAY_S, Period
from serve_app.gateway.jobs.store import StoreUnavailable
from tests.support.accounts import ENDLESS, NOON, Clock, Flaky, server
from tests.support.api import ROUTES, open_api
from tests.support.jobs import JobClient, batch_line, eventually, job_input
from tests.support.local import until

pytestmark = pytest.mark.usefixtures("operator")


def told(usages):
    return [
        len(usages),
        *(sum(one[name] for one in usages) for name in ("prompt_tokens", "completion_tokens")),
    ]


async def test_the_ledger_equals_what_clients_were_told_across_gateways_and_lost_answers(connect):
    flaky, more = Flaky(await connect()), [{"model": "e", "task": "embed"}, {"model": "r", "task": "rerank"}]
    model = {"gpus_per_replica": 2}
    async with server(flaky, model=model, more_models=more) as one:
        async with server(await connect(), model=model, more_models=more) as two:
            began = time.monotonic()
            replies = await asyncio.gather(*(one.complete(tokens=9, n=2) for _ in range(8)))
            busy_s = time.monotonic() - began
            flaky.lost_answers = 1
            with pytest.raises(StoreUnavailable):
                await one.service.ledger.sync()
            assert 0 < (await one.usage())[0]["gpu_seconds"] <= 2 * busy_s
            flaky.down = True
            replies += [await one.complete(), await two.complete(prompt=["a", "bc"])]
            assert (await one.http.get("/v1/organization/usage?start_time=0")).status_code == 503
            flaky.down = False
            vectors = await two.http.post("/v1/embeddings", json={"input": ["a", "b"]})
            ranks = await two.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
        await one.service.ledger.sync()
        flaky.lost_answers = 1
        with pytest.raises(StoreUnavailable):
            await one.service.ledger.archive.fold()

        for width in ("1h", "1d", "1mo"):
            counts = await one.counts(path="usage/completions", bucket_width=width)
            assert counts == told([reply.json()["usage"] for reply in replies])
        assert await one.counts(path="usage/embeddings") == [1, vectors.json()["usage"]["total_tokens"], 0]
        assert await one.counts(path="usage/rerank") == [1, ranks.json()["usage"]["total_tokens"], 0]


async def test_a_replica_on_part_of_a_gpu_counts_that_part(sqlite, monkeypatch):
    monkeypatch.setattr(Engine, "grant", Grant(footprint=Footprint(share=0.01)))
    async with server(sqlite, model={"gpus_per_replica": 1}) as api:
        began = time.monotonic()
        await api.complete(tokens=30)
        assert 0 < (await api.usage())[0]["gpu_seconds"] <= 0.01 * (time.monotonic() - began)


async def test_stored_work_that_another_gateway_resumes_counts_once(sqlite):
    model = {"slots": 8, "context_tokens": 4096}
    async with server(sqlite, model=model) as api:
        jobs = JobClient(api.service, api.http)
        streamed, whole = [await jobs.run(job_input(60, batch_size=size)) for size in (4, None)]
        response = (await api.respond(60, background=True, user="u")).json()["id"]
        batch = await api.start(
            [batch_line(name, tokens, user="u") for name, tokens in (("a", 1), ("b", 60))]
        )
        await api.until(batch, lambda batch: batch["request_counts"]["completed"])
        await eventually(lambda: jobs.take(streamed))
    async with server(sqlite, model=model | {"simulated": {"step_ms": 0}}) as api:
        assert 0 < (await api.counts())[2] < 240
        jobs = JobClient(api.service, api.http)
        usages = [
            (await jobs.until(one, "COMPLETED"))["output"][-1][-1]["usage"] for one in (streamed, whole)
        ]
        _, lines, _ = await api.finish(batch)
        await api.http.get(f"/v1/responses/{response}?stream=true")
        last = (await api.http.get(f"/v1/responses/{response}")).json()["usage"]

        assert await api.counts(batch=True, user_ids="u") == told(
            [one["response"]["body"]["usage"] for one in lines]
        )
        assert await api.counts(batch=False, user_ids="u") == [1, last["input_tokens"], last["output_tokens"]]
        assert await api.counts(user_ids="") == [
            2,
            *(sum(one[part] for one in usages) for part in ("input", "output")),
        ]


@pytest.mark.parametrize("was_written", [True, False])
async def test_a_job_counts_once_whether_or_not_an_unanswered_write_happened(
    sqlite, monkeypatch, was_written
):
    swap, failures = type(sqlite).swap, [StoreUnavailable("The answer was lost.")]
    failures[0].retry_after_s = 0

    async def unanswered_once(store, old, new, steps=()):
        fails = steps and failures
        swapped = (was_written or not fails) and await swap(store, old, new, steps)
        if fails:
            raise failures.pop()
        return swapped

    monkeypatch.setattr(type(sqlite), "swap", unanswered_once)
    async with server(sqlite) as api:
        jobs = JobClient(api.service, api.http)
        report = await jobs.until(await jobs.run(job_input(6)), "COMPLETED")
        await until(lambda: not api.stored.jobs.claims.runs)
        usage = report["output"][-1][-1]["usage"]
        assert await api.counts() == [1, usage["input"], usage["output"]]


async def test_in_an_outage_a_budget_holds_for_a_key_that_the_gateway_has_not_served(sqlite):
    flaky, live = Flaky(sqlite), {"shares": {"default": {"tokens_per_day": 5}}}
    async with server(flaky, live=live) as api:
        assert (await api.complete()).is_success
    async with server(flaky, live=live) as running:
        await until(lambda: running.service.ledger.budgets.spent("boss")["tokens_per_day"])
        flaky.down = True
        async with server(flaky, live=live) as restarted:
            assert [(await api.complete()).status_code for api in (running, restarted)] == [429, 503]


async def test_a_budget_holds_against_a_flood_a_batch_a_second_gateway_and_a_restart(connect):
    clock = Clock()
    async with server(await connect(), clock) as api:
        ann, bob = [await api.key(name, tokens_per_day=50, tokens_per_month=70) for name in ("ann", "bob")]
        assert "lower max_tokens" in (await api.complete(ann, 20, n=8)).text
        replies = await asyncio.gather(*(api.complete(ann, 8) for _ in range(20)))
        each = next(reply for reply in replies if reply.is_success).json()["usage"]["total_tokens"]
        assert sum(reply.is_success for reply in replies) == -(-50 // each)

        api.http.headers.update(bob)
        _, output, errors = await api.finish(await api.start([batch_line(name, 8) for name in range(10, 22)]))
        tokens = [line["response"]["body"]["usage"]["total_tokens"] for line in output]
        assert sum(tokens[1:]) < 50 <= sum(tokens)
        assert {line["error"]["code"] for line in errors} == {"insufficient_quota"}
        assert (await api.http.post("/v2/any/run", json={"input": job_input()})).status_code == 429
    async with server(await connect(), clock) as api:
        assert (await api.complete(ann)).json()["error"]["code"] == "insufficient_quota"
        clock.now += DAY_S
        assert (await api.complete(ann, 20)).is_success
        assert "again at 2027-02-01T00:00:00Z" in (await api.complete(ann)).text
        await api.http.patch("/keys/ann", json={"tokens_per_month": None})
        assert (await api.complete(ann)).is_success


async def test_what_one_gateway_has_reserved_holds_back_another_and_revoking_ends_both(connect, monkeypatch):
    monkeypatch.setattr(ledger, "WRITE_EVERY_S", 0.05)
    async with server(await connect(), model=ENDLESS) as one, server(await connect(), model=ENDLESS) as two:
        ann = await one.key("ann", tokens_per_day=90_000)
        first = asyncio.create_task(one.complete(ann, 90_000, stream=True))
        await until(lambda: one.running() and "ann" in two.service.keys.names)
        await eventually(lambda: one.usage(api_key_ids="ann"))  # an open stream is counted as it goes
        second = asyncio.create_task(two.complete(ann))
        await until(lambda: two.service.ledger.budgets.spent("ann")["tokens_per_day"])
        await asyncio.sleep(0.02)
        assert not second.done()

        await two.http.delete("/keys/ann")
        assert "was revoked while" in (await first).text
        assert (await second).status_code == 401
        assert not one.running()


async def test_a_budget_in_money_needs_prices(sqlite):
    live = {"prices": {"sim": {"input": 0, "output": 1e6}}, "shares": {"default": {"cost_per_month": 5}}}
    async with server(sqlite, live=live, more_models=[{"model": "free"}]) as api:
        assert "has no price" in (await api.complete(model="free")).text
        assert [(await api.complete()).status_code for _ in range(3)] == [200, 200, 429]
    settings = Settings(models=[{"model": "sim", "engine": "simulated"}], jobs={"store": "off"})
    for live, cause in (
        ({"prices": {"sin": {"input": 1}}}, "Did you mean 'sim'"),
        ({"prices": {"sim": {"input": 1}}}, "give 'output' too"),
        ({"shares": {"a": {"tokens_per_day": 1}}}, "needs a store"),
    ):
        with pytest.raises(ConfigError, match=cause):
            parse_live(live, settings)


async def test_with_no_store_a_budget_fails_closed():
    async with open_api(live={"shares": {"boss": {"tokens_per_day": 9}}}) as api:
        api.headers["authorization"] = "boss-secret"
        assert "no store" in (await ROUTES[0].post(api)).text
        assert (await api.get("/v1/organization/costs?start_time=0")).status_code == 503
        assert (await api.post("/keys", json={"name": "a"})).status_code == 503
        assert [key["source"] for key in (await api.get("/keys")).json()["data"]] == ["environment"]


async def test_users_are_bounded_and_safe_in_a_spreadsheet(sqlite, monkeypatch):
    monkeypatch.setattr(block, "MAX_USER_ROWS", 5)
    async with server(sqlite) as api:
        ann, users = await api.key("ann"), ["=1+1", " @a;-b", "é" * 999]
        for user in users[:2]:
            await api.complete(ann, 1, user=user)
        for tokens in range(2, 8):
            await api.complete(tokens=tokens, user=f"{users[2]}{tokens}")
        text = (await api.http.get(f"/v1/organization/usage.csv?start_time={NOON}")).content.decode(
            "utf-8-sig"
        )
        rows = {row["user_id"]: int(row["output_tokens"]) for row in csv.DictReader(io.StringIO(text))}
        assert (rows.pop("'=1+1"), rows.pop("' @a;'-b"), rows.pop("(others)")) == (1, 1, 2 + 3 + 4)
        assert sorted(rows.values()) == [5, 6, 7]
        assert max(len(user.encode()) for user in rows) <= 64

        for query in ("", "start_time=1e3", "start_time=1&bucket_width=1m", "start_time=1&project_ids[]=a"):
            assert (await api.http.get(f"/v1/organization/usage?{query}")).status_code == 400


async def test_old_periods_are_deleted(store):
    clock = Clock()
    async with server(store, clock) as api:
        for days in (0, 40, 400):
            clock.now += days * DAY_S
            await api.complete()
            await api.service.ledger.sync()
            await api.service.ledger._tidy()
        kept = map(Period.named, await store.tables().fields("sim-1/blocks"))
        assert sorted(period.width for period in kept) == ["1d"] * 2 + ["1h"] + ["1mo"] * 3
        assert len(await store.tables().fields("sim-1/spent")) == 2
        assert (await api.counts(bucket_width="1mo", limit=60))[0] == 3
