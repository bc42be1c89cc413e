"""A real host with two followers, and real workers in this process."""

import asyncio

import pytest

from serve_app.core.gpus import Gpu
from serve_app.engines.gpus import SimulatedMemory, gpu_memory
from serve_app.engines.simulated import SimulatedEngine
from serve_app.host.follower import Follower
from tests.fast.controller.test_host import InThisProcess, Orders


class OtherNode(Follower):
    def __init__(self, folder):
        self.gpu, self.process = Gpu("logical", str(folder)), None
        super().__init__((self.gpu,), "127.0.0.1", self._fork_here)

    async def _fork_here(self, model, end):
        self.process = InThisProcess(end)
        return self.process


def is_free(gpu):
    return (memory := gpu_memory(gpu)).free_bytes == memory.total_bytes


@pytest.fixture
async def group(tmp_path):
    others = [OtherNode(tmp_path / name) for name in "bc"]
    yield (host := Orders(tmp_path / "a", others)), others
    host.give("stop", "m")
    await host.until()
    host.life.cancel()
    assert all(is_free(node.gpu) for node in (host, *others))
    assert not any(node.process.is_alive() for node in others)


async def test_a_worker_has_a_process_on_each_node_and_none_starts_before_all_have_the_files(
    group, monkeypatch
):
    (host, others), downloading, downloaded = group, asyncio.Event(), asyncio.Event()

    async def fetch(engine):
        if engine.grant.span.rank == 2:
            downloading.set()
            await downloaded.wait()

    monkeypatch.setattr(SimulatedEngine, "fetch", fetch)
    host.give("start", "m")
    await downloading.wait()
    await asyncio.sleep(0.05)
    assert all(is_free(node.gpu) for node in (host, *others))

    downloaded.set()
    await host.until(m="awake")

    spans = [each.worker._engine.grant.span for each in (host.processes["m"], *(it.process for it in others))]
    assert [span.rank for span in spans] == [0, 1, 2]
    assert len({(span.leader_address, span.port) for span in spans}) == 1
    assert not any(is_free(node.gpu) for node in (host, *others))


@pytest.mark.parametrize("rank", [0, 1, 2])
async def test_the_death_of_any_process_ends_the_others(group, rank):
    host, others = group
    host.give("start", "m")
    await host.until(m="awake")
    processes = [host.processes["m"], *(node.process for node in others)]

    await processes[rank].end()
    await host.until()

    assert not any(each.is_alive() for each in processes)


async def test_a_start_that_fails_on_another_node_names_that_node_and_the_cause(group):
    host, others = group
    (squatter := SimulatedMemory()).take([others[1].gpu], 0.5)

    host.give("start", "m", startup_s=0.2)
    await host.until()
    squatter.free()

    (failure,) = host.failures
    assert failure.cause.startswith("On its node 3 of 3: Out of memory")
