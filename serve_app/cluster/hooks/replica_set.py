"""One model's replicas as Serve knows them. No request travels through Serve's handle."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import ray
from ray.serve._private.common import DeploymentID, DeploymentTargetInfo, ReplicaID
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace

logger = logging.getLogger("forebay")


class ReplicaSet:
    def __init__(self, deployment: DeploymentID, on_replicas: Callable[[set[str]], None]) -> None:
        """`on_replicas` is told the ids of those that may be given work, now and at each change."""
        self._deployment = deployment

        def tell(targets: DeploymentTargetInfo) -> None:
            on_replicas({replica.replica_id.unique_id for replica in targets.running_replicas})

        listeners: Any = {(LongPollNamespace.DEPLOYMENT_TARGETS, deployment): tell}
        serve_controller = ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
        loop = asyncio.get_running_loop()
        self._poll = LongPollClient(serve_controller, listeners, loop, f"Gateway:{deployment.name}")

    def kill(self, replica_id: str) -> None:
        """Blocks. Serve sees the death and starts a replacement."""
        name = ReplicaID(replica_id, self._deployment).to_full_id_str()
        try:
            ray.kill(ray.get_actor(name, SERVE_NAMESPACE))
        except ValueError:
            return  # already gone
        logger.warning("Killed replica %s, which had stopped responding.", replica_id)

    def close(self) -> None:
        self._poll.stop()
