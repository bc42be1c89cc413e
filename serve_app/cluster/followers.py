"""A host that spans nodes: Serve reserves a bundle on each, and an actor in each but the first follows it.

The host owns those actors, so they die with it, and their fork servers then end every process.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from serve_app.core.cpu_priority import give_way_to_engines
from serve_app.core.errors import StartFailed
from serve_app.core.gpus import Gpu
from serve_app.core.logs import start_logging
from serve_app.host.follower import Follower
from serve_app.host.fork_server import ForkServers
from serve_app.protocol.hosts import Group

_ASK_EVERY_S = 0.5
_SILENT_ASKS = 30


def placement_of(group: Group, labels: dict[str, str] | None) -> dict[str, Any]:
    """The options of its deployment. Ray grants all the bundles at once, or none."""
    bundle: dict[str, float] = {"GPU": group.node_gpus} if group.gpus else {"CPU": group.cpus or 1}
    if group.gpu:
        bundle[f"accelerator_type:{group.gpu}"] = 0.001  # what an actor's `accelerator_type` asks for
    return {
        "placement_group_bundles": [bundle] * group.nodes,
        "placement_group_strategy": "STRICT_SPREAD",
        "placement_group_bundle_label_selector": [labels] * group.nodes if labels else None,
    }


def gpu_folder() -> str:
    """The same for all actors of this node."""
    runtime = ray.get_runtime_context()
    return f"{runtime.get_temp_dir()}/{runtime.get_session_name()}/forebay-gpus/{runtime.get_node_id()}"


class FollowerActor(Follower):
    def __init__(self, engines: list[str]) -> None:
        start_logging()
        gpus = tuple(Gpu(str(id), gpu_folder()) for id in ray.get_gpu_ids())
        super().__init__(gpus, ray.util.get_node_ip_address(), ForkServers(engines).fork)
        give_way_to_engines()

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())


class Followers:
    """The host's end."""

    def __init__(self, group: Group, engines: list[str]) -> None:
        bundles, actor = ray.util.get_current_placement_group(), ray.remote(FollowerActor)
        self._actors: list[Any] = [
            actor.options(
                num_gpus=group.node_gpus,
                num_cpus=group.cpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(cast(Any, bundles), rank),
            ).remote(engines)
            for rank in range(1, group.nodes)
        ]
        self.each = [cast(Follower, _Remote(each)) for each in self._actors]

    async def nodes(self) -> tuple[str, ...]:
        return tuple(await asyncio.gather(*(each.node.remote() for each in self._actors)))

    async def until_lost(self) -> None:
        """Ray may take far longer to find that a node has vanished. Turns are counted, and not time."""
        while True:
            asking = asyncio.ensure_future(self.nodes())
            for _ in range(_SILENT_ASKS):
                await asyncio.sleep(_ASK_EVERY_S)
                if asking.done():
                    break
            if asking.cancel() or asking.exception():
                return


class _Remote:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        async def call(*args: Any) -> Any:
            try:
                return await getattr(self._actor, method).remote(*args)
            except ray.exceptions.RayError as error:
                raise StartFailed(str(getattr(error, "cause", None) or "The node is gone.")) from None

        return call
