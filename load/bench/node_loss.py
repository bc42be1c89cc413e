"""What clients see when spot nodes are taken back, on a Ray cluster of several local nodes."""

import asyncio
import json
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import yaml

from load.bench.child import ROOT, Child, child
from load.bench.forebay import Config
from load.bench.result import Count, Figure, Result
from load.bench.stock_ray import StockRay, stock_ray
from load.bench.streams import all_at_once, finished, fresh_request
from load.client import Client
from load.fleet import model_status
from load.reply import Reply
from serve_app.cluster.launch.ports import reserve_port

_REPLICAS, _TOKENS = 3, 400
_AGENT_PORT = "52365"  # of a pod
Replicas = list[dict[str, Any]]


class SpotCluster:
    """Three replicas, of which one must be on demand."""

    def __init__(self, ray: StockRay, config: Config, notice_s: int, stack: AsyncExitStack) -> None:
        self.ray, self.config, self._notice_s, self._stack = ray, config, notice_s, stack
        self._agent_ports: dict[Child, int] = {}

    async def join(self, gpus: int, *, spot: bool) -> None:
        command = [sys.executable, "-P", ROOT / "tests/support/ray_node.py", f"--address={self.ray.address}"]
        command += [
            "--num-cpus=0",
            f"--num-gpus={gpus}",
            f"--resources={json.dumps({'accelerator_type:T4': 1})}",
        ]
        port = reserve_port()
        command += ["--object-store-memory=80000000", f"--dashboard-agent-listen-port={port}"]
        env = {**self.ray.env, "RAY_NODE_MARKET_TYPE": "spot" if spot else "on-demand"}
        env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = str(self._notice_s)
        node = await self._stack.enter_async_context(child("a node", command, env))
        self._agent_ports[node] = port
        self._stack.callback(_kill, node)

        async def started() -> bool:
            return "Ray runtime started" in node.output

        await node.until("join", started)  # nodes that start together would choose the same sockets

    async def kill(self, node_id: str) -> None:
        """In a thread, or the clients on this event loop would count its time as a pause."""
        await asyncio.to_thread(_kill, self._node(node_id))

    async def terminate(self, node_id: str) -> None:
        """Ray drains a node on SIGTERM, and ends it by the deadline."""
        (process := self._node(node_id).process).terminate()
        await asyncio.to_thread(process.wait, self._notice_s + 60)

    async def end_pod(self, notice_s: int, node_id: str) -> None:
        """As the kubelet does: the stop hook, then SIGTERM, and SIGKILL when the notice has run out."""
        node = self._node(node_id)
        *shell, script = _stop_hook()
        # Here the nodes share a machine, so the hook has to be told which is its own.
        script = re.sub(r"(?<=-seconds )\d+", f"{notice_s} --node-id {node_id}", script)
        script = script.replace(_AGENT_PORT, str(self._agent_ports[node]))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**self.ray.env, "RAY_ADDRESS": self.ray.address, "PATH": path, "no_proxy": "127.0.0.1"}
        async with child("the stop hook", [*shell, script], env) as hook:
            with suppress(TimeoutError):
                async with asyncio.timeout(notice_s):
                    await asyncio.to_thread(hook.process.wait)
                    await self.terminate(node_id)
            await self.kill(node_id)
            await asyncio.to_thread(_kill, hook)

    def _node(self, node_id: str) -> Child:
        return next(node for node in self._agent_ports if node_id in node.output)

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
async def spot_cluster(notice_s: int) -> AsyncIterator[SpotCluster]:
    """`notice_s` is how long a node lives after SIGTERM."""
    config = Config("sim-fixed.yaml")
    config.model.update(gpu=["L4", "T4"], spot=True, slots=16)
    config.scale(_REPLICAS, min_on_demand=1)
    async with stock_ray(config.document["applications"]) as ray, AsyncExitStack() as stack:
        cluster = SpotCluster(ray, config, notice_s, stack)
        for gpus, spot in ((1, True), (1, True), (_REPLICAS, False)):
            await cluster.join(gpus, spot=spot)
        yield cluster


async def node_loss(streams: Count = 24, notice_s: Count = 5) -> Result:
    """The pause, and the text, when spot nodes go: by a pod's stop hook, with no notice, and by SIGTERM."""
    async with spot_cluster(notice_s) as cluster:
        return await lose_spot_nodes(cluster, streams, notice_s, lambda: cluster.join(1, spot=True))


async def lose_spot_nodes(
    cluster: SpotCluster, streams: int, hook_notice_s: int, bring_node: Callable[[], Awaitable[None]]
) -> Result:
    """`bring_node` adds a spot node, once the first two have gone."""
    bodies, done = [fresh_request(_TOKENS + number) for number in range(streams)], asyncio.Event()
    replies: list[tuple[Reply, str]] = []
    losses: dict[str, tuple[str, float, float]] = {}  # the replica, and from when until when

    async def keep_streaming(body: dict[str, Any], text: str) -> None:
        while not done.is_set():
            replies.append((await client.stream(body), text))

    async def lose(how: str, end: Callable[[str], Awaitable[None]], on_spot: int) -> None:
        replica, *_ = await cluster.until_on_spot(on_spot)
        await cluster.until("load every replica", lambda replicas: all(it["running"] for it in replicas))
        since = perf_counter()
        await end(replica["node"])
        await cluster.until_on_spot(on_spot - 1)
        losses[how] = replica["id"], since, perf_counter()

    await cluster.until_on_spot(2)
    with Client(cluster.ray.url, patience_s=120) as client:
        undisturbed = finished(await all_at_once(client, bodies))
        async with asyncio.TaskGroup() as clients:
            for body, reply in zip(bodies, undisturbed, strict=True):
                clients.create_task(keep_streaming(body, reply.text))
            await lose("stop hook", partial(cluster.end_pod, hook_notice_s), 2)
            await lose("no notice", cluster.kill, 1)
            await bring_node()
            await lose("SIGTERM", cluster.terminate, 1)
            done.set()
        events = (await client.get("/status"))["events"]

    gaps = [pair for reply, _ in replies for pair in zip(reply.frame_times, reply.gaps_s, strict=False)]
    lost = sum((reply.outcome, reply.text) != ("ok", text) for reply, text in replies)
    figures = [
        Figure("streams", len(replies)),
        Figure("streams lost or changed", lost, 0, 0, promise=True),
        Figure("no fault, longest pause of any stream, s", max(max(each.gaps_s) for each in undisturbed)),
    ]
    for how, (replica_id, since, until) in losses.items():
        own = [each for each in events if each["replica"] == replica_id]
        moved = sum(each["requests"] for each in own if each["kind"] == "requests_migrated")
        # Those that it still had when it ended were moved too late.
        late = sum(each["requests"] for each in own if "(died)" in each["message"])
        pause_s = max(gap_s for at, gap_s in gaps if since - gap_s <= at <= until)
        warned = how != "no notice"
        figures += [
            Figure(f"{how}, streams moved", moved),
            Figure(f"{how}, streams left when the node went", late, at_most=0 if warned else None),
            Figure(f"{how}, longest pause of any stream, s", pause_s, at_most=0.5 if warned else None),
        ]
    notices = sum(each["kind"] == "node_leaving" for each in events)
    return Result([*figures, Figure("notices heard", notices, 2, 2)])


def _stop_hook() -> list[str]:
    service = yaml.safe_load((ROOT / "deploy/kuberay/base/rayservice.yaml").read_bytes())
    pod = service["spec"]["rayClusterConfig"]["workerGroupSpecs"][-1]["template"]["spec"]
    return list(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"])


def _kill(node: Child) -> None:
    if node.process.poll() is None:
        for process in [root := psutil.Process(node.process.pid), *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.process.wait()
