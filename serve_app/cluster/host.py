"""The host deployments' replica. Serve gives it GPUs, and the controller tells it what to run on them."""

import asyncio
import logging
import os

import ray
from ray import serve

from serve_app.cluster.controller_actor import ControllerClient
from serve_app.cluster.followers import Followers, gpu_folder
from serve_app.cluster.hooks.rollouts import own_deployment_config
from serve_app.cluster.rollout.code import require_protocol
from serve_app.core.background import in_background
from serve_app.core.cpu_priority import give_way_to_engines
from serve_app.core.errors import ConfigError
from serve_app.core.logs import start_logging
from serve_app.host.fork_server import ForkServers
from serve_app.host.host import Host
from serve_app.protocol.hosts import Group, Place

logger = logging.getLogger("forebay")


class HostReplica:
    async def __init__(self, group: Group, engines: list[str], code: str) -> None:  # type: ignore[misc]
        """`engines` are those that it is likely to run."""
        start_logging()
        require_protocol(code)
        context, runtime = serve.get_replica_context(), ray.get_runtime_context()
        _refuse_foreign_scaling(context.deployment)
        self._fork_servers = ForkServers(engines)
        followers = Followers(group, engines)
        give_way_to_engines()
        place = Place(
            id=context.replica_id.unique_id,
            group=group,
            node=runtime.get_node_id(),
            gpu_ids=tuple(map(str, ray.get_gpu_ids())),
            gpu_type=str(runtime.get_node_labels().get("ray.io/accelerator-type") or "") or None,
            address=ray.util.get_node_ip_address(),
            other_nodes=await followers.nodes(),
        )
        ask = ControllerClient(context.app_name, code).call
        self._host = Host(place, gpu_folder(), self._fork_servers.fork, ask, followers.each)
        if followers.each:
            in_background(_exit_with(followers))
        self._life = asyncio.create_task(self._live())

    async def __del__(self) -> None:
        """Serve wants it gone. Its workers serve on until the controller has replaced them."""
        if hasattr(self, "_life"):
            self._host.leaving = True
            await self._life

    async def _live(self) -> None:
        try:
            await self._host.run()
        finally:
            self._fork_servers.close()
            if not self._host.leaving:
                # Serve cannot be told which replica to stop. It drops this one's replacement instead.
                os._exit(0)


async def _exit_with(followers: Followers) -> None:
    """Serve then gives up the other nodes too, and reserves a whole group again."""
    await followers.until_lost()
    logger.error("A host exits because it has lost one of its nodes.")
    os._exit(1)


def _refuse_foreign_scaling(deployment: str) -> None:
    scaling = own_deployment_config().autoscaling_config
    if scaling is None or "group" not in scaling.policy.policy_kwargs:
        raise ConfigError(
            f"The config overrides the scaling of the deployment '{deployment}', which turns off "
            "Forebay's autoscaler. Remove that entry, and set bounds in the Gateway's user_config.scaling."
        )
