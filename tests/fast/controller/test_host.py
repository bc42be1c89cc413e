"""A real host and real workers, given orders by hand."""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest
from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.core.gpus import Footprint, Gpu
from serve_app.core.status import ReplicaStatus
from serve_app.engines.gpus import gpu_memory
from serve_app.engines.simulated import SimulatedEngine
from serve_app.host.fork_server import ForkServer
from serve_app.host.host import Host
from serve_app.host.worker import Channel, Worker
from serve_app.protocol.hosts import Group, HostReply, Order, Place, WorkerRecord
from tests.support.programs import ROOT
from tests.support.server import gone, wait_for


class InThisProcess:
    pid = os.getpid()

    def __init__(self, end):
        self._task = asyncio.create_task(self._run(end.dup()))

    async def _run(self, end):
        channel = await Channel.over(end)
        self.worker = Worker(await channel.receive(), channel)
        await self.worker.run()

    def is_alive(self):
        return not self._task.done()

    async def end(self):
        self._task.cancel()
        await asyncio.wait([self._task])
        with suppress(AttributeError):  # the system takes a dead process's memory back
            await self.worker._engine.close()


class Orders:
    """Stands where the controller does."""

    def __init__(self, folder, followers=()):
        self.gpu, self.release = Gpu("logical", str(folder)), False
        self.records, self.failures, self.events, self.processes = {}, [], [], {}
        self._orders, self._numbers, self._obeyed = [], itertools.count(1), 0
        self._told, self._heard = asyncio.Event(), asyncio.Event()
        place = Place(id="host", group=Group(1), gpu_ids=(self.gpu.id,))
        self.life = asyncio.create_task(Host(place, str(folder), self._fork, self._ask, followers).run())

    def give(self, kind, name, keep_weights=True, **simulated):
        settings = ModelSettings(model=name, engine="simulated", gpus_per_replica=1, simulated=simulated)
        footprint = Footprint(share=settings.simulated.gpu_share, sleeps=True)
        new = WorkerRecord(
            id=name, model=name, footprint=footprint, status=ReplicaStatus(id=name, state="starting")
        )
        record = replace(self.records.get(name, new), has_weights=keep_weights)
        self._orders.append(Order(number=next(self._numbers), kind=kind, worker=record, settings=settings))
        self._told.set()

    async def until(self, **states):
        async with asyncio.timeout(60):
            while self._orders or {id: each.state for id, each in self.records.items()} != states:
                self._heard.clear()
                await self._heard.wait()

    async def _fork(self, model, end):
        self.processes[model.name] = InThisProcess(end)
        return self.processes[model.name]

    async def _ask(self, method, *args):
        if method == "wait_for_orders":
            await self._told.wait()
            self._told.clear()
            return True
        (beat,) = args
        known = self.records | {each.id: each for each in beat.changed}
        self.records = {id: known[id] for id in beat.worker_ids}
        self.failures += beat.failures
        self.events += beat.events
        self._orders = [each for each in self._orders if each.number > beat.obeyed]
        self._heard.set()
        return HostReply(orders=list(self._orders), release=self.release)


@pytest.fixture
async def host(tmp_path):
    yield (orders := Orders(tmp_path))
    orders.release = True
    orders._told.set()
    await asyncio.wait_for(orders.life, 60)
    memory = gpu_memory(orders.gpu)
    assert memory.free_bytes == memory.total_bytes


async def asleep_and_awake(host, **first):
    host.give("start", "a", **first)
    await host.until(a="awake")
    host.give("sleep", "a")
    host.give("start", "b", sleep_s=0.05)
    await host.until(a="asleep", b="awake")


async def test_a_wake_waits_for_the_sleep_that_makes_room_and_both_are_timed(host):
    await asleep_and_awake(host)
    host.give("sleep", "b", keep_weights=False)
    host.give("wake", "a")
    await host.until(a="awake", b="asleep")  # the simulated engine fails on a GPU that is overfilled
    assert host.records["b"].took_s["sleep"] >= 0.05 and "wake" in host.records["a"].took_s
    assert not host.records["b"].has_weights


async def test_an_order_that_would_overfill_the_gpu_is_refused(host):
    await asleep_and_awake(host)
    host.give("wake", "a")
    host.give("start", "c", gpu_share=0.1)
    await host.until(a="asleep", b="awake")
    assert "c" not in host.processes and not host.failures


async def test_small_models_are_awake_together_and_a_crash_of_one_harms_no_other(host):
    for name in "ab":
        host.give("start", name, gpu_share=0.5)
    await host.until(a="awake", b="awake")
    await host.processes["a"].end()
    await host.until(b="awake")


async def test_a_sleeper_that_keeps_its_memory_is_stopped_before_the_next_one_starts(host, monkeypatch):
    monkeypatch.setattr(SimulatedEngine, "sleep", lambda self, keep_weights: asyncio.sleep(0))
    host.give("start", "a")
    await host.until(a="awake")
    host.give("sleep", "a")
    host.give("start", "b")
    await host.until(b="awake")
    assert "kept 100% of GPU logical" in host.events[0].message


async def test_a_failed_wake_ends_the_worker_and_is_no_failed_start(host):
    await asleep_and_awake(host, wake_error="The driver has gone.")
    host.give("stop", "b")
    host.give("wake", "a")
    await host.until()
    assert "could not wake. The driver has gone." in host.events[0].message and not host.failures


async def test_a_failed_start_is_reported_once_with_its_cause(host):
    host.give("start", "a", start_error="It is gated.")
    host.give("start", "b", gpu_share=1e-9)
    await host.until(b="awake")
    assert [(each.model, each.cause) for each in host.failures] == [("a", "It is gated.")]


_HOST = """
import asyncio, socket
from serve_app.host.fork_server import ForkServer

async def main():
    ours, theirs = socket.socketpair()
    server = ForkServer(("spawning",))
    print((await server.fork(theirs)).pid, flush=True)
    await asyncio.Future()

asyncio.run(main())
"""
_ONE_FORK = """
import os

def fork(forks=[os.fork]):
    if not forks:
        raise BlockingIOError
    return forks.pop()()

os.fork = fork
"""
_SPAWNING = """
import os, subprocess

os.register_at_fork(after_in_child=lambda: subprocess.Popen(["sleep", "600"], start_new_session=True))
"""


def test_a_hosts_death_leaves_no_process_even_of_a_frozen_worker(tmp_path):
    (tmp_path / "spawning.py").write_text(_SPAWNING)
    env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    with subprocess.Popen([sys.executable, "-c", _HOST], env=env, stdout=subprocess.PIPE) as host:
        try:
            worker = psutil.Process(int(host.stdout.readline()))
            wait_for(lambda: [each for each in worker.children() if each.name() == "sleep"], 30)
            processes = psutil.Process(host.pid).children(recursive=True)
            worker.send_signal(signal.SIGSTOP)
        finally:
            host.kill()
    assert len(processes) == 3
    wait_for(lambda: all(map(gone, processes)), 30)


async def test_a_fork_that_fails_harms_no_other_worker(tmp_path, monkeypatch):
    (tmp_path / "one_fork.py").write_text(_ONE_FORK)
    monkeypatch.syspath_prepend(tmp_path)
    server, (ours, theirs) = ForkServer(("one_fork",)), socket.socketpair()
    with ours, theirs, closing(server):
        first = await server.fork(theirs)
        for _ in range(2):
            with pytest.raises(StartFailed, match="could not make another process"):
                await server.fork(theirs)
        assert first.is_alive()
