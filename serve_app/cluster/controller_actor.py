"""The controller as a Ray actor on the head node: one for each application and version of Forebay's code."""

import asyncio
import gc
import inspect
import logging
import os
import time
from collections.abc import Collection
from typing import Any

import ray

from serve_app.cluster.hooks import earlier_workers
from serve_app.cluster.rollout.code import NAMESPACE, controller_name
from serve_app.cluster.rollout.watch import NOTICES_EVERY_S, WATCH_EVERY_S, ClusterWatch
from serve_app.controller.controller import Controller
from serve_app.core.background import every
from serve_app.core.logs import start_logging
from serve_app.protocol.heartbeats import POST_EVERY_S
from serve_app.protocol.version import VERSION
from serve_app.sizing.footprint import footprint

logger = logging.getLogger("forebay")

ON_HEAD = {"node:__internal_head__": 0.001}
_CALL_TIMEOUT_S = 5


class ControllerActor(Controller):
    def __init__(self, app_name: str, code: str) -> None:
        super().__init__(footprint)
        start_logging()
        self._deserted_s, self._refused = 0.0, False
        self._watch = watch = ClusterWatch(app_name, code, self)
        loops = (
            every(POST_EVERY_S, self._keep_time),
            every(WATCH_EVERY_S, watch.look),
            every(NOTICES_EVERY_S, watch.look_for_notices),
        )
        self._loops = [asyncio.get_event_loop().create_task(loop) for loop in loops]
        gc.freeze()  # or each full collection would walk all that Ray has imported

    async def take(self, version: str, method: str, *args: Any) -> Any:
        """A gateway's or host's message. To one of another protocol, the controller seems to be away."""
        if version == VERSION:
            self.now_s = time.monotonic()
            return await answer if inspect.isawaitable(answer := getattr(self, method)(*args)) else answer
        if not self._refused:
            self._refused = True
            logger.error("The controller speaks protocol %s, and a process of its own %s.", VERSION, version)
        return None

    def hosts_wanted(self, group: str, running: Collection[str] = (), at_hand: bool = False) -> int | None:
        if group.startswith(earlier_workers.PREFIX):
            return 0 if self._watch.has_changed_over else None
        return super().hosts_wanted(group, running, at_hand)

    def refuse_rollout(self, cause: str) -> bool:
        self.rollout.refuse(cause)
        return True

    async def _keep_time(self) -> None:
        for _ in self.tick_in_parts(time.monotonic()):
            await asyncio.sleep(0)
        self._deserted_s = self._deserted_s + POST_EVERY_S if self.deserted else 0
        if self._deserted_s > 60:
            os._exit(0)  # the application was deleted; whoever needs a controller makes a new one


def open_controller(app_name: str, code: str) -> Any:
    """Blocks. It makes one if there is none."""
    actor_class: Any = ray.remote(ControllerActor)
    return actor_class.options(
        name=controller_name(app_name, code),
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources=ON_HEAD,
        max_concurrency=100_000,  # each host keeps a call open
        enable_task_events=False,
    ).remote(app_name, code)


class ControllerClient:
    def __init__(self, app_name: str, code: str) -> None:
        self._app_name, self._code = app_name, code
        self._actor: Any = None

    async def call(self, method: str, *args: Any) -> Any:
        """None if the controller did not answer."""
        try:
            actor = self._actor or await asyncio.to_thread(open_controller, self._app_name, self._code)
            self._actor = actor
            return await asyncio.wait_for(actor.take.remote(VERSION, method, *args), _CALL_TIMEOUT_S)
        except (ray.exceptions.RayError, TimeoutError, ValueError) as error:
            if isinstance(error, ray.exceptions.RayTaskError):
                logger.error("The controller failed at %s: %s", method, error)
            self._actor = None
            return None
