"""Adapters on replicas: loading, slots, turns and migration."""

import asyncio
import shutil

import pytest
from msgspec.structs import replace

from load.bench.adapter_files import write_adapter
from serve_app.core.adapters import Adapter
from serve_app.core.errors import AdapterRefused, GenerationFailed, InvalidRequest
from serve_app.core.status import ReplicaStatus
from serve_app.engines.simulated import SimulatedEngine
from serve_app.models.adapter_files import read_adapter
from tests.support.fleet import Bench, make_request
from tests.support.local import until

ENDLESS = 90_000


@pytest.fixture
def version(tmp_path):
    def write(name, seed=None):
        folder = write_adapter(tmp_path / name, name if seed is None else seed)
        return Adapter(name, read_adapter(folder).digest(), str(folder))

    return write


def status(bench, name):
    bench.runners[name].describe(described := ReplicaStatus(id=name, state="running"))
    return described


async def run(bench, adapter, gateway=0):
    return await bench.start(make_request(max_tokens=2, adapter=adapter), gateway)[0]


async def hold(bench, adapter, gateway=0):
    task, ids = bench.start(make_request(max_tokens=ENDLESS, adapter=adapter), gateway)
    await until(lambda: ids)
    return task


async def test_an_adapter_returns_to_the_replica_that_has_it(version):
    bench = await Bench(lora=True, max_loras=1, max_cpu_loras=2).add("a", "b", "c")
    adapters = [version(str(n)) for n in range(6)]

    for adapter in adapters * 3:
        await run(bench, adapter)

    assert [status(bench, name).adapter_loads for name in "abc"] == [2, 2, 2]


async def test_a_popular_adapter_spreads_over_the_replicas(version):
    bench, adapter = await Bench(lora=True, slots=16).add("a", "b"), version("popular")

    tasks = [await hold(bench, adapter) for _ in range(14)]

    assert min(bench.running("a"), bench.running("b")) >= 2
    for task in tasks:
        task.cancel()


async def test_the_least_recently_used_makes_place_and_one_in_use_never_does(version):
    bench = await Bench(lora=True, max_loras=2, max_cpu_loras=3).add("a")
    busy, old, used, new = map(version, ("busy", "old", "used", "new"))
    stream = await hold(bench, busy)

    for adapter in (used, old, used, new):
        await run(bench, adapter)

    assert set(status(bench, "a").adapters) == {busy.digest, used.digest, new.digest}
    stream.cancel()


@pytest.mark.parametrize("gateway", [0, 1])
async def test_a_rare_adapter_gets_a_turn_and_holds_up_only_the_one_that_must_leave(version, gateway):
    bench = await Bench(lora=True, max_loras=2, gateways=2).add("a")
    stays, leaves, rare = map(version, ("stays", "leaves", "rare"))
    streams = [await hold(bench, adapter) for adapter in (leaves, stays, stays)]

    waiting, _ = bench.start(make_request(adapter=rare), gateway)
    await until(lambda: bench.demand(gateway).queued)
    await bench.pass_time(0.25)
    await until(lambda: not bench.pool().dispatcher.placements["a"].adapters.fits(leaves.digest))
    later, later_ids = bench.start(make_request(max_tokens=ENDLESS, adapter=leaves))

    assert await run(bench, None) and await run(bench, stays)
    assert not waiting.done() and not later_ids and bench.running("a") <= 3
    streams[0].cancel()
    assert len(await waiting) == 20
    await until(lambda: later_ids)
    for task in (*streams, later):
        task.cancel()


async def test_a_claim_lapses_when_its_request_has_gone(version):
    bench = await Bench(lora=True, max_loras=1).add("a")
    stream = await hold(bench, popular := version("popular"))
    waiting, _ = bench.start(make_request(adapter=version("rare")))
    await until(lambda: bench.demand().queued)
    await bench.pass_time(1)
    waiting.cancel()

    await bench.pass_time(3)

    assert await run(bench, popular)
    stream.cancel()


async def test_preemptible_work_gives_its_adapters_slot_to_a_live_request(version):
    bench = await Bench(lora=True, max_loras=1).add("a")
    request = make_request(max_tokens=ENDLESS, adapter=version("batch"), urgency="preemptible")
    preemptible, ids = bench.start(request)
    await until(lambda: ids)

    live, _ = bench.start(make_request(adapter=version("live")))
    await until(lambda: bench.demand().queued)
    await bench.pass_time(0.25)

    assert len(await live) == 20
    before = len(ids)
    await until(lambda: len(ids) > before)
    preemptible.cancel()


@pytest.mark.parametrize("change", ["none", "overwritten", "deleted", "overwritten once loaded"])
async def test_a_stream_migrates_on_the_weights_that_it_began_with_or_fails(version, change):
    bench = await Bench(lora=True).add(*"ab")
    request = make_request(max_tokens=60, adapter=(first := version("tuned")))
    if change == "overwritten once loaded":
        bench.list({"b"})
        await run(bench, first)
    bench.list({"a"})
    task, ids = bench.start(request)
    await until(lambda: ids)
    if change.startswith("overwritten"):
        version("tuned", seed=2)
    elif change == "deleted":
        shutil.rmtree(first.path)

    bench.list({"a", "b"})
    bench.kill("a")

    if change in ("overwritten", "deleted"):
        with pytest.raises(
            (GenerationFailed, InvalidRequest), match=r"'tuned'.*(overwritten|does not exist)"
        ):
            await task
    else:
        assert len(await task) == 60
    assert ids == (await bench.undisturbed(request))[: len(ids)]
    assert ids != (await bench.undisturbed(replace(request, adapter=None)))[: len(ids)] or len(ids) < 3


class Choosy(SimulatedEngine):
    refuses = waits_for = None

    async def load_adapter(self, digest, folder):
        if digest == self.refuses:
            raise AdapterRefused("it fits no layer.")
        if self.waits_for:
            await self.waits_for.wait()


async def test_an_adapter_that_the_engine_refuses_harms_nobody_else(version):
    bench, bad = await Bench(lora=True).add("a", engine_class=Choosy), version("bad")
    bench.engines["a"].refuses = bad.digest

    for _ in range(2):
        with pytest.raises(AdapterRefused, match="The adapter 'bad' is refused: it fits no layer"):
            await run(bench, bad)

    assert await run(bench, version("good")) and await run(bench, None)
    assert status(bench, "a").refused_adapters == {bad.digest: "it fits no layer."}


async def test_a_slow_load_is_no_hang_and_outlives_a_client_that_leaves(version):
    bench = await Bench({"recovery": {"stall_timeout_s": 1}}, lora=True).add("a", engine_class=Choosy)
    bench.engines["a"].waits_for = loaded = asyncio.Event()
    adapter = version("slow")
    (leaves, _), (stays, _) = (bench.start(make_request(adapter=adapter)) for _ in range(2))
    await until(lambda: bench.running("a") == 2)

    await bench.pass_time(3)
    leaves.cancel()
    loaded.set()

    assert len(await stays) == 20 and not bench.resumes("stalled")
    assert status(bench, "a").adapter_loads == 1
