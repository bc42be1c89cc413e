"""The target in `/status` and the metrics, and what the autoscaler keeps through restarts."""

import asyncio

from serve_app.controller.controller import Controller
from serve_app.gateway.jobs.learnt import keeping_learnt
from serve_app.gateway.jobs.sqlite_store import SqliteStore
from tests.support.fleet import Bench, make_request
from tests.support.local import until
from tests.support.metrics import scraped


def target_of(bench):
    return bench.gateway.status().models[0].first_token


async def with_one_late_request_of_four():
    bench = Bench(controller=Controller(), step_ms=0)
    await bench.pass_time(1)
    tasks = [bench.start(make_request())[0]]
    await bench.pass_time(4)
    await bench.add("a")
    tasks += [bench.start(make_request())[0] for _ in range(3)]
    await bench.pass_time(0.25)
    await asyncio.gather(*tasks)
    await bench.pass_time(25)
    return bench


async def test_status_and_metrics_give_the_target_the_share_that_missed_it_and_the_cause():
    bench = await with_one_late_request_of_four()

    target, samples = target_of(bench), scraped(bench.gateway.exposition())

    assert (target.first_token_s, target.miss_share, target.actual_miss_share) == (3, 0.05, 0.25)
    assert target.cause == "cold_start"
    assert {
        (each.name.removeprefix("forebay_first_token_"), each.labels.get("cause")): each.value
        for each in samples
        if each.name.startswith("forebay_first_token_") and each.value
    } == {
        ("target_seconds", None): 3,
        ("miss_target_ratio", None): 0.05,
        ("miss_ratio", None): 0.25,
        ("target_unreachable", "cold_start"): 1,
    }


async def test_a_new_controller_and_a_new_server_go_on_with_the_budget(tmp_path):
    store, bench = await SqliteStore.open(tmp_path / "jobs.db"), await with_one_late_request_of_four()
    before = target_of(bench)

    async with keeping_learnt(bench.gateway, store.tables()):
        bench.controller = Controller()
        await bench.pass_time(2)
    restarted = Bench(controller=Controller())
    await restarted.pass_time(20)  # the store opens after the first heartbeats
    async with keeping_learnt(restarted.gateway, store.tables()):
        await until(lambda: restarted.gateway.learnt)
        await restarted.pass_time(2)
    await store.close()

    assert target_of(restarted) == target_of(bench) == before


async def test_a_record_that_cannot_be_read_is_passed_over(caplog):
    bench = Bench(controller=Controller())

    bench.gateway.recall({"sim": b"[1, 2]", "removed": b""})
    await bench.pass_time(2)

    assert target_of(bench).actual_miss_share is None
    assert caplog.text.count("cannot read what it had learnt") == 1
