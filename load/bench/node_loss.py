"""What clients see when spot nodes are taken back, on a Ray cluster of several local nodes."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import perf_counter
from typing import Any

import psutil

from load.bench.child import ROOT, Child, child, progress
from load.bench.forebay import Config
from load.bench.result import Count, Figure, Result
from load.bench.stock_ray import StockRay, stock_ray
from load.bench.streams import all_at_once, finished, fresh_request
from load.client import Client
from load.fleet import model_status
from load.reply import Reply

_REPLICAS, _TOKENS = 3, 400
Replicas = list[dict[str, Any]]


class SpotCluster:
    """Three replicas, of which one must be on demand."""

    def __init__(self, ray: StockRay, config: Config, stack: AsyncExitStack) -> None:
        self.ray, self.config, self._stack = ray, config, stack
        self._nodes: list[Child] = []

    async def join(self, gpus: int, *, spot: bool) -> None:
        command = [sys.executable, "-P", ROOT / "tests/support/ray_node.py", f"--address={self.ray.address}"]
        command += [
            "--num-cpus=0",
            f"--num-gpus={gpus}",
            f"--resources={json.dumps({'accelerator_type:T4': 1})}",
        ]
        command += ["--object-store-memory=80000000", "--dashboard-agent-listen-port=0"]
        env = {**self.ray.env, "RAY_NODE_MARKET_TYPE": "spot" if spot else "on-demand"}
        self._nodes.append(node := await self._stack.enter_async_context(child("a node", command, env)))
        self._stack.callback(_kill, node)

        async def started() -> bool:
            return "Ray runtime started" in node.output

        await node.until("join", started)  # nodes that start together would choose the same sockets

    async def kill(self, node_id: str) -> None:
        """In a thread, or the clients on this event loop would count its time as a pause."""
        await asyncio.to_thread(_kill, next(node for node in self._nodes if node_id in node.output))

    async def until(self, what: str, holds: Callable[[Replicas], object]) -> Replicas:
        replicas: Replicas = []

        async def check() -> object:
            replicas[:] = (await model_status(Client(self.ray.url), "sim"))["replicas"]
            return holds(replicas)

        await self.ray.head.until(what, check)
        return replicas

    async def until_on_spot(self, count: int) -> Replicas:
        """Returns those replicas, once the fleet is whole."""
        wanted = [("running", number >= _REPLICAS - count) for number in range(_REPLICAS)]
        replicas = await self.until(
            f"run {count} replicas on spot nodes",
            lambda replicas: sorted((each["state"], each["spot"]) for each in replicas) == wanted,
        )
        return [each for each in replicas if each["spot"]]


@asynccontextmanager
async def spot_cluster() -> AsyncIterator[SpotCluster]:
    config = Config("sim-fixed.yaml")
    config.model.update(gpu=["L4", "T4"], spot=True, slots=16)
    config.scale(_REPLICAS, min_on_demand=1)
    async with stock_ray(config.document["applications"]) as ray, AsyncExitStack() as stack:
        cluster = SpotCluster(ray, config, stack)
        for gpus, spot in ((1, True), (1, True), (_REPLICAS, False)):
            await cluster.join(gpus, spot=spot)
        yield cluster


async def node_loss(streams: Count = 24, notice_s: Count = 5) -> Result:
    """The pause, and the text, when one spot node is drained with notice and another is killed with none."""
    async with spot_cluster() as cluster:
        return await lose_spot_nodes(cluster, streams, notice_s)


async def lose_spot_nodes(cluster: SpotCluster, streams: int, notice_s: int) -> Result:
    drained, killed = await cluster.until_on_spot(2)
    bodies, done = [fresh_request(_TOKENS + number) for number in range(streams)], asyncio.Event()
    replies: list[tuple[Reply, str]] = []
    with Client(cluster.ray.url, patience_s=120) as client:

        async def keep_streaming(body: dict[str, Any], text: str) -> None:
            while not done.is_set():
                replies.append((await client.stream(body), text))

        undisturbed = finished(await all_at_once(client, bodies))
        expected = [reply.text for reply in undisturbed]
        async with asyncio.TaskGroup() as clients:
            for body, text in zip(bodies, expected, strict=True):
                clients.create_task(keep_streaming(body, text))
            await cluster.until("load every replica", lambda replicas: all(it["running"] for it in replicas))
            notice_at = perf_counter()
            await cluster.ray.run(
                *("ray", "drain-node", f"--address={cluster.ray.address}", f"--node-id={drained['node']}"),
                *("--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=A rehearsal"),
                f"--deadline-remaining-seconds={notice_s}",
            )
            replicas = await cluster.until(
                "hear the notice", lambda found: any(it["deadline"] for it in found)
            )
            await asyncio.sleep(max(each["deadline"] or 0 for each in replicas) - time.time())
            replicas = await cluster.until("answer", bool)
            left = sum(each["running"] for each in replicas if each["id"] == drained["id"])
            await cluster.kill(drained["node"])
            gone_at = perf_counter() + 1
            await cluster.until_on_spot(1)
            await asyncio.sleep(gone_at - perf_counter())
            await cluster.until("load it", lambda found: any(it["spot"] and it["running"] for it in found))
            killed_at = perf_counter()
            await cluster.kill(killed["node"])
            await cluster.until_on_spot(0)
            progress(f"the killed node's replica was replaced after {perf_counter() - killed_at:.1f} s")
            done.set()
        events = (await client.get("/status"))["events"]

    def longest_pause_s(since: float, until: float) -> float:
        gaps = (pair for reply, _ in replies for pair in zip(reply.frame_times, reply.gaps_s, strict=False))
        return max((gap_s for at, gap_s in gaps if since - gap_s <= at <= until), default=0.0)

    migrations = [each for each in events if each["kind"] == "requests_migrated"]
    moved = [
        sum(it["requests"] for it in migrations if it["replica"] == each["id"]) for each in (drained, killed)
    ]
    lost = sum((reply.outcome, reply.text) != ("ok", text) for reply, text in replies)
    figures = [
        Figure("streams", len(replies)),
        Figure("streams lost or changed", lost, 0, 0, promise=True),
        Figure("no fault, longest pause of any stream, s", max(max(each.gaps_s) for each in undisturbed)),
        Figure("drained node, streams moved", moved[0], at_least=1),
        Figure("drained node, streams left at its deadline", left, 0, 0),
        Figure(
            "drained node, longest pause of any stream, s", longest_pause_s(notice_at, gone_at), at_most=0.5
        ),
        Figure("killed node, streams moved", moved[1], at_least=1),
        Figure("killed node, longest pause of any stream, s", longest_pause_s(killed_at, perf_counter())),
    ]
    return Result(figures)


def _kill(node: Child) -> None:
    if node.process.poll() is None:
        for process in [root := psutil.Process(node.process.pid), *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.process.wait()
