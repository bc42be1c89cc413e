"""The faults that the benchmarks cause, and when a healthy replica had capacity in spite of them."""

import asyncio
import signal
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import groupby
from random import Random
from time import perf_counter
from typing import Any

import psutil

from load.bench.forebay import Forebay
from load.client import Client, LoadError

ALONE = ("kill", "freeze", "rescale")
IN_A_SWAP = ("mid-swap worker kill", "mid-swap host kill", "mid-swap controller kill")
TOGETHER = (*ALONE, "kill", "fleet pause", "rollout", "failing rollout", *IN_A_SWAP)
_SWAP_WAIT_S = 30


class Faults:
    def __init__(self, server: Forebay, chance: Random, replicas: int) -> None:
        self._server, self._chance, self._replicas = server, chance, replicas
        self.counts: Counter[str] = Counter()
        self.capacity: list[tuple[float, bool]] = []  # (perf_counter, whether a healthy replica had some)
        self._status: dict[str, Any] = {"replicas": []}  # the last that `watch_capacity` got
        self._struck: set[int] = set()  # pids; /status learns of these late
        self._paused: set[int] = set()
        self._process = cache(psutil.Process)  # which never signals a later owner of its pid

    async def one_at_a_time(self) -> None:
        while True:
            for fault in self._chance.sample(ALONE, len(ALONE)):
                await self._server.until("recover", lambda s: len(self._healthy(s)) == self._replicas)
                await asyncio.sleep(self._chance.uniform(1, 6))
                await self.cause(fault, sizes=(1, 2, 3))

    async def in_storms(self) -> None:
        """Up to three faults at once. The next wait only until some replica serves, not for recovery."""
        async with asyncio.TaskGroup() as causes:
            while True:
                faults = self._chance.sample(TOGETHER, len(TOGETHER))
                while faults:
                    await self._server.until("have a replica", self._healthy)
                    await asyncio.sleep(self._chance.uniform(0.5, 8))
                    for _ in range(min(self._chance.randint(1, 3), len(faults))):
                        causes.create_task(self.cause(faults.pop(), sizes=(3, 4)))

    async def cause(self, fault: str, sizes: Iterable[int] = ()) -> None:
        config = self._server.config
        if fault == "rescale":
            self._replicas = self._chance.choice([size for size in sizes if size != self._replicas])
            config.scale(self._replicas)
            self._server.apply_config()
        elif fault.endswith("rollout"):
            config.model["prefill_tokens"] += 1
            config.model["simulated"]["start_error"] = "A planned failure." if fault != "rollout" else None
            self._server.apply_config()
            config.model["simulated"]["start_error"] = None
        elif fault in IN_A_SWAP:
            if not await self._kill_in_a_swap(fault):
                return
        elif not (healthy := self._healthy(self._status)):
            return
        elif fault == "fleet pause":
            self.counts[fault] += 1
            await self.pause([each["pid"] for each in healthy], self._chance.uniform(5, 8))
            return
        else:
            self.strike(
                self._chance.choice(healthy)["pid"], signal.SIGKILL if fault == "kill" else signal.SIGSTOP
            )
        self.counts[fault] += 1

    async def _kill_in_a_swap(self, fault: str) -> bool:
        """Returns whether a worker was seen to sleep or wake in time."""
        deadline = perf_counter() + _SWAP_WAIT_S
        while perf_counter() < deadline:
            await asyncio.sleep(0.1)
            with suppress(LoadError, psutil.Error, StopIteration):
                status = await Client(self._server.url).get("/status")
                workers = (worker for host in status["hosts"] for worker in host["workers"])
                swapping = {each["id"] for each in workers if each["state"] in ("sleeping", "waking")}
                replicas = (each for model in status["models"] for each in model["replicas"])
                worker = self._process(next(each["pid"] for each in replicas if each["id"] in swapping))
                among, title = worker.parents(), ":Host-"
                if "controller" in fault:
                    among = self._process(self._server.child.process.pid).children(recursive=True)
                    title = "ray::ControllerActor"
                titled = (each for each in among if title in "".join(each.cmdline()[:1]))
                victim = worker if "worker" in fault else next(titled)
                self._struck.update(each.pid for each in victim.children(recursive=True))
                self.strike(victim.pid, signal.SIGKILL)
                return True
        return False

    def strike(self, pid: int, fault: signal.Signals) -> None:
        self._struck.add(pid)
        self._send([pid], fault)

    async def pause(self, pids: list[int], seconds: float) -> None:
        self._paused.update(pids)
        self._send(pids, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._send(set(pids) - self._struck, signal.SIGCONT)
            self._paused.difference_update(pids)

    def thaw(self) -> None:
        self._send(self._struck, signal.SIGCONT)

    async def watch_capacity(self) -> None:
        while True:
            with suppress(LoadError):
                self._status = await self._server.status()
                healthy = self._healthy(self._status)
                self.capacity.append(
                    (perf_counter(), any(each["running"] < each["slots"] for each in healthy))
                )
            await asyncio.sleep(0.25)

    def _send(self, pids: Iterable[int], fault: signal.Signals) -> None:
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                self._process(pid).send_signal(fault)

    def _healthy(self, status: dict[str, Any]) -> list[dict[str, Any]]:
        out = self._struck | self._paused
        return [each for each in status["replicas"] if each["state"] == "running" and each["pid"] not in out]


def longest_with_capacity(
    pauses: Iterable[tuple[float, float]], capacity: Iterable[tuple[float, bool]]
) -> float:
    """The longest stretch of one pause, a start and an end, during which every sample showed capacity."""
    runs = [[at for at, _ in run] for had, run in groupby(capacity, key=lambda sample: sample[1]) if had]
    overlaps = (min(end, run[-1]) - max(start, run[0]) for start, end in pauses for run in runs)
    return max(0.0, max(overlaps, default=0.0))
