"""The controller as a Ray actor on the head node: one for each application and version of Forebay's code."""

import asyncio
import logging
import os
import time
from typing import Any

import psutil
import ray

from serve_app.cluster.logs import start_logging
from serve_app.cluster.rollout.code import NAMESPACE, controller_name
from serve_app.cluster.rollout.watch import WATCH_EVERY_S, RolloutWatch
from serve_app.controller.controller import Controller
from serve_app.core.background import every
from serve_app.core.fleet_events import take_events
from serve_app.protocol.heartbeats import POST_EVERY_S
from serve_app.protocol.version import VERSION

logger = logging.getLogger("forebay")

ON_HEAD = {"node:__internal_head__": 0.001}
_CALL_TIMEOUT_S = 5


def process_age_s() -> float:
    return time.time() - psutil.Process().create_time()


class ControllerActor(Controller):
    def __init__(self, app_name: str, code: str = "") -> None:
        super().__init__()
        start_logging()
        self._deserted_s, self._refused = 0.0, False
        watch = RolloutWatch(app_name, code, self.rollout)
        loops = (every(POST_EVERY_S, self._keep_time), every(WATCH_EVERY_S, watch.look))
        self._loops = [asyncio.get_event_loop().create_task(loop) for loop in loops]

    def take(self, version: str, method: str, *args: Any) -> Any:
        """A gateway's or replica's message. To one of another protocol, the controller seems to be away."""
        if version == VERSION:
            return getattr(self, method)(*args)
        if not self._refused:
            self._refused = True
            logger.error("The controller speaks protocol %s, and a process of its own %s.", VERSION, version)
        return None

    def gateway_may_start(self) -> bool:
        return self.rollout.gateway_may_start()

    def replica_may_serve(self, model: str) -> bool:
        return self.rollout.replica_may_serve(model)

    def refuse_rollout(self, cause: str) -> bool:
        self.rollout.refuse(cause)
        return True

    async def _keep_time(self) -> None:  # being async also makes Ray run every call on this loop
        self.tick(time.monotonic())
        self._deserted_s = self._deserted_s + POST_EVERY_S if self.deserted else 0
        if self._deserted_s > 60:
            os._exit(0)  # the application was deleted; whoever needs a controller makes a new one


class ControllerClient:
    """Calls the controller, and makes a new one when there is none."""

    def __init__(self, app_name: str, code: str) -> None:
        self._app_name, self._code = app_name, code
        self._actor: Any = None

    async def call(self, method: str, *args: Any) -> Any:
        """None if the controller did not answer. This process's recorded events go along."""
        try:
            self._actor = actor = self._actor or await asyncio.to_thread(self._open)
            if events := take_events():
                actor.take.remote(VERSION, "post_events", events)
            return await asyncio.wait_for(actor.take.remote(VERSION, method, *args), _CALL_TIMEOUT_S)
        except (ray.exceptions.RayError, TimeoutError, ValueError):
            self._actor = None
            return None

    def _open(self) -> Any:
        actor_class: Any = ray.remote(ControllerActor)
        return actor_class.options(
            name=controller_name(self._app_name, self._code),
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            resources=ON_HEAD,
            enable_task_events=False,
        ).remote(self._app_name, self._code)
